"""The hot operations. Each file holds one in plain torch, and hands it to `triton/` where Triton runs."""
