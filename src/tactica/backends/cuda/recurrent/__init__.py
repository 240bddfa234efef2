"""Kernels that take a recurrent layer through all its steps in one launch."""
