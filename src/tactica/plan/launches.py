"""One type for each kind of launch.

A plan holds launches whose sizes are expressions, as `CudaKernel[Size]`. `evaluated` gives the `CudaKernel[int]` of one
shape. A *slot* is a position among a step's buffers, which its tactic's scratch buffers follow.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from tactica.ir.dtypes import DType
from tactica.ir.sizes import Expr, Size
from tactica.ir.values import Values

S = TypeVar("S", bound=Size, covariant=True)


class Sized(Generic[S]):
    """A record whose fields may hold sizes."""


@dataclass(frozen=True)
class Pointer:
    slot: int


@dataclass(frozen=True)
class Integer(Sized[S]):
    """A float is passed as the integer that has its bits."""

    value: S
    bits: int = 64


@dataclass(frozen=True)
class Divisor(Sized[S]):
    """Passed as the 64-bit magic number m for which n // value is (2 * n * m) >> 64, for every n below 2**31."""

    value: S


@dataclass(frozen=True)
class FaultFlag:
    """The address of the int32 in which a kernel reports a fault."""


@dataclass(frozen=True)
class TmaDescriptor(Sized[S]):
    """A CUtensorMap, passed by value. Dims go from the contiguous one outward."""

    slot: int
    offset: S
    """In bytes, as are `strides`, which leave out the first dim."""
    dtype: DType
    dims: tuple[S, ...]
    strides: tuple[S, ...]
    box: tuple[int, ...]
    """A tile's extent on each dim. For im2col, its channels and its pixels."""
    swizzle: int
    corners: tuple[tuple[S, ...], tuple[S, ...]] | None = None
    """The lower and upper corners, which make it an im2col descriptor."""
    element_strides: tuple[int, ...] = ()
    """All 1 if empty."""


Argument: TypeAlias = Pointer | Integer[S] | Divisor[S] | FaultFlag | TmaDescriptor[S]


@dataclass(frozen=True)
class View(Sized[S]):
    """A strided tensor inside a slot. Its offset and strides count elements."""

    slot: int
    offset: S
    shape: tuple[S, ...]
    strides: tuple[S, ...]


@dataclass(frozen=True)
class Workspace:
    slot: int = 0
    nbytes: int = 0


class Launch(Sized[S]):
    """One kernel launch or library call."""

    kind: ClassVar[str]
    """What runs it. An engine file lists the kinds that its plans need."""


@dataclass(frozen=True, kw_only=True)
class Kernel(Launch[S]):
    """Runs code that the plan holds. A back end leaves these two fields to be filled in when its source is compiled."""

    name: str = ""
    """The entry point, which is named by a hash of its source."""
    code: str = field(default="", repr=False)
    """The blob that holds it, perhaps among others."""


@dataclass(frozen=True)
class CudaKernel(Kernel[S]):
    kind = "kernel"
    grid: tuple[S, ...]
    """The blocks on each of up to three axes."""
    threads: int
    arguments: tuple[Argument[S], ...]
    shared: S | int = 0
    """The bytes of dynamic shared memory."""
    dependent_launch: bool = False
    """Whether it may start before the kernel ahead has ended: programmatic dependent launch."""
    prefers_l1: bool = False
    """Whether it wants the L1 cache more than it wants the shared memory carveout of the kernels beside it."""
    cooperative: bool = False
    """Whether all its blocks must be resident at once. Where they do not fit, the step's next tactic is taken."""


@dataclass(frozen=True)
class CKernel(Kernel[S]):
    """A C function of (addresses, parameters, flag, begin, end). Threads share out the range of its tasks."""

    kind = "c"
    parameters: tuple[S, ...]
    tasks: S
    work: S
    """The rough count of operations in one task."""


@dataclass(frozen=True)
class NumpyKernel(Kernel[S]):
    """A `CKernel` written in NumPy, which takes arrays in the place of addresses."""

    kind = "numpy"
    parameters: tuple[S, ...]
    tasks: S
    work: S
    slots: tuple[tuple[int, S, DType], ...]
    """Each that it touches, with its length and type."""


@dataclass(frozen=True)
class BlasGemm(Launch[S]):
    """c[..., m, n] = a[..., m, k] @ b[..., k, n]"""

    kind = "blas"
    dtype: DType
    a: View[S]
    b: View[S]
    c: View[S]


class LibraryCall(Launch[S]):
    """Calls a library that may be missing, takes time to load, and may refuse a shape."""


@dataclass(frozen=True)
class CublasLtGemm(LibraryCall[S]):
    """c[batch, m, n] = a[batch, m, k] . b[batch, n, k]"""

    kind = "cublaslt"
    a: View[S]
    b: View[S]
    c: View[S]
    operand_type: DType
    result_type: DType
    tf32: bool
    algorithm: int
    """A position in the list that the library's heuristic gives."""
    workspace: Workspace = Workspace()


@dataclass(frozen=True)
class CudnnConvolution(LibraryCall[S]):
    kind = "cudnn"
    x: View[S]
    w: View[S]
    y: View[S]
    dtype: DType
    pads_before: tuple[S, ...]
    pads_after: tuple[S, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    exact: bool
    """Whether float32 operands must keep all their digits, which rules out the tensor cores."""
    algorithm: int
    """A position among the usable plans that the library's heuristic gives."""
    workspace: Workspace


_PLAIN = frozenset((int, str, bool, Pointer))
"""Most fields are of these types, so `_evaluated` saves itself a call for them."""


def _evaluated(item: Any, values: Callable[[Size], Size]) -> Any:
    kind = type(item)
    if kind is Expr:
        return values(item)
    if kind is tuple:
        return tuple([part if type(part) in _PLAIN else _evaluated(part, values) for part in item])
    if not isinstance(item, Sized):
        return item
    made = object.__new__(kind)
    vars(made).update({k: part if type(part) in _PLAIN else _evaluated(part, values) for k, part in vars(item).items()})
    return made


def substituted(launch: Launch[Size], change: Callable[[Size], Size]) -> Launch[Size]:
    """With each of its sizes changed."""
    found: Launch[Size] = _evaluated(launch, change)
    return found


def evaluated(launch: Launch[Size], values: Values) -> Launch[int]:
    found: Launch[int] = _evaluated(launch, values)
    return found


def expressions_in(root: Any) -> list[Expr]:
    """The sizes that are no constants, once each. Looks through lists, tuples and launches."""
    found: dict[Expr, None] = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, Expr):
            found[item] = None
        elif isinstance(item, (tuple, list)):
            pending.extend(item)
        elif isinstance(item, Sized):
            pending.extend(vars(item).values())
    return list(found)


def symbols_in(root: Any) -> set[str]:
    return {atom.args[0] for size in expressions_in(root) for atom in size.free if atom.kind == "symbol"}
