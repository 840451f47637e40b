"""Language models: sampling from them, and training them."""
