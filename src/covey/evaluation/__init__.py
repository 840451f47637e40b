"""Scoring a model outside a run: what is scored, and what its scores say."""
