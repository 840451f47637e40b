"""Scoring responses, in worker processes."""
