"""Triton versions of the kernels one folder up, under the same names. Imported only where Triton runs."""
