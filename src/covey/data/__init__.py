"""Reading, preparing and ordering prompts."""
