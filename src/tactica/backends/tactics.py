"""What a back end offers the builder."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tactica.ir.dtypes import DType
from tactica.ir.sizes import Shape
from tactica.ir.values import Values

from .specs import LoopSpec, Spec

DEFAULT_GPU_EFFORT = 3
NAME = "KERNEL_NAME"
"""Stands in source text for the kernel's name, which is a hash of that text."""


@dataclass(frozen=True)
class Source:
    language: str
    label: str
    template: str
    options: tuple[Any, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return f"{self.label}_{hashlib.sha256(repr((self.template, self.options)).encode()).hexdigest()[:16]}"

    @property
    def text(self) -> str:
        return self.template.replace(NAME, self.name)


@dataclass(frozen=True)
class Compiled:
    blob: bytes = b""
    config: dict[str, Any] = field(default_factory=dict)
    """What the compiler adds to the call's."""
    error: str | None = None


@dataclass(frozen=True)
class PendingLaunch:
    """A call whose code is not compiled yet."""

    kind: str
    source: Source | None
    config: dict[str, Any]


@dataclass(frozen=True)
class Implementation:
    drafts: tuple[PendingLaunch, ...]
    guard: Shape = ()
    scratch: Shape = ()


def joined(parts: Iterable[Implementation], scratch: Shape = ()) -> Implementation:
    """Calls that run one after another."""
    parts = list(parts)
    drafts = tuple(draft for part in parts for draft in part.drafts)
    return Implementation(drafts, tuple(dict.fromkeys(size for part in parts for size in part.guard)), scratch)


@dataclass(frozen=True)
class Candidate:
    name: str
    """The family, then a space and the settings. It is the same for the same kernel in every build."""
    render: Callable[[], Implementation]


@dataclass(frozen=True)
class KernelOptions:
    """What kernels are made for."""

    point: Values
    """The sizes that matter most."""
    effort: int
    tf32: bool
    wide: bool
    """Whether to index with 64 bits, however small the tensors are at `point`."""


class Backend(ABC):
    default_effort: int
    tensor_cores = False
    eight_bit_types: tuple[DType, ...] = ()
    """Those in which its fast products can read both operands."""
    notes: list[str]
    """What it lacks, and what that costs."""
    toolchain: str
    """The tools that it uses, with their versions."""

    def narrow_type(self, precision: str) -> DType | None:
        """The type in which it stores float32 tensors at a precision, if that is another."""
        return None

    @abstractmethod
    def loop(self, spec: LoopSpec, setting: KernelOptions) -> Implementation:
        """A sound kernel for any loop, chosen without timing."""

    @abstractmethod
    def generic(self, spec: Spec, setting: KernelOptions) -> Implementation:
        """The kernel that holds for every shape and needs no workspace."""

    @abstractmethod
    def candidates(self, spec: Spec, setting: KernelOptions) -> list[Candidate]:
        """Faster ways, the most promising first."""

    @abstractmethod
    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        """Calls `advance` for each that is done. One that fails does not stop the others."""

    def close(self) -> None:  # noqa: B027
        """Stop the processes that it started."""
