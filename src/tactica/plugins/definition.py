"""What is known of one plugin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Plugin:
    domain: str
    op_type: str
    module: str = ""
    """Where it was defined, as a user would name that to load it."""
    forms: dict[str, Callable[..., Any]] = field(default_factory=dict)
    outputs: Callable[..., Any] | None = None
    """Describes the results of its NumPy form."""

    @property
    def name(self) -> str:
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type
