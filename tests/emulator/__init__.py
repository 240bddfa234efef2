"""A test double of the CUDA driver that runs kernels on the CPU. docs/emulator.md says how to use it."""

from .machine import Machine
from .session import activate, environment, forget_faults, include_children, is_active, python

__all__ = ["Machine", "activate", "environment", "forget_faults", "include_children", "is_active", "python"]
