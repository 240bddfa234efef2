"""What is known of one plugin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


def qualified(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"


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
        return qualified(self.domain, self.op_type)
