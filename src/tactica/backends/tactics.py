"""What a back end offers the builder."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tactica.ir.dtypes import DType
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values
from tactica.plan.launches import Integer, Launch

from .specs import Spec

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
    error: str | None = None
    shared: int | None = None
    """The bytes of dynamic shared memory, where it is the compiler that decides them. So too `threads`."""
    threads: int | None = None


@dataclass(frozen=True)
class Direction(Integer[Size]):
    """An argument that may be 1, for a kernel to take its tiles from last to first. See `compiler.directions`."""


@dataclass(frozen=True)
class PendingLaunch:
    """A launch, with the source of its code if it is a kernel."""

    launch: Launch[Size]
    source: Source | None = None


@dataclass(frozen=True)
class Implementation:
    launches: tuple[PendingLaunch, ...]
    guard: Shape = ()
    scratch: Shape = ()
    has_second_output: bool = False
    """Whether it makes its GEMM's `second` too."""

    def guarded(self, *conditions: Size) -> Implementation:
        return replace(self, guard=(*self.guard, *conditions))


def joined(parts: Iterable[Implementation], scratch: Shape = ()) -> Implementation:
    """Launches that run one after another."""
    parts = list(parts)
    launches = tuple(pending for part in parts for pending in part.launches)
    return Implementation(launches, tuple(dict.fromkeys(size for part in parts for size in part.guard)), scratch)


@dataclass(frozen=True)
class Candidate:
    family: str
    settings: str
    """What tells it from the others of its family. It is the same for the same kernel in every build."""
    render: Callable[[], Implementation]
    is_library: bool = False
    """Whether it makes a `LibraryCall`, which the tuner must know without rendering it."""
    most_rows: int | None = None
    """Where it serves only part of the profile, the rows of a GEMM beyond which another must follow it."""
    is_untimed: bool = False
    """Whether it is for fewer rows than the tuner's point has, and is taken on trust for those."""

    @property
    def name(self) -> str:
        return f"{self.family} {self.settings}".rstrip()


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
    packs_weights = False
    """Whether its GEMMs read `ir.packed_weights`."""
    eight_bit_types: tuple[DType, ...] = ()
    """The types in which its fast GEMMs can read both operands."""
    notes: list[str]
    """What it lacks, and what that costs."""
    toolchain: str
    """The tools that it uses, with their versions."""

    def narrow_type(self, precision: str) -> DType | None:
        """The type in which it stores float32 tensors at a precision, if that is another."""
        return None

    @abstractmethod
    def generic(self, spec: Spec, options: KernelOptions) -> Implementation:
        """The kernel that holds for every shape. Only a primitive's has scratch, which no workspace limit binds."""

    @abstractmethod
    def candidates(self, spec: Spec, options: KernelOptions) -> list[Candidate]:
        """Faster ways, the most promising first."""

    def expect(self, count: int) -> None:  # noqa: B027
        """About so many kernels are being generated, so it may start its compilers meanwhile."""

    @abstractmethod
    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        """Calls `advance` for each that is done. One that fails does not stop the others."""

    def close(self) -> None:  # noqa: B027
        """Stop the processes that it started."""
