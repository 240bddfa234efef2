"""Kernels for work whose addresses or order depend on data: sorts, scans, suppression, scatters and gathers."""
