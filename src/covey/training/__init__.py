"""What training any model takes: an optimiser, a memory plan, compiled layers."""
