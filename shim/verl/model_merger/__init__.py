"""`python -m verl.model_merger merge`."""
