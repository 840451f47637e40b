"""The roles of a language model."""
