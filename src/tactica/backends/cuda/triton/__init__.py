"""Kernels that Triton compiles ahead of time."""
