"""Kernels for sm_90, whose TMA unit feeds its tensor cores."""
