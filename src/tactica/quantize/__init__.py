"""Calibrates an eight-bit build, and chooses what stays in 16 bits."""
