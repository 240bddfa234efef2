"""What a kernel must compute, over flat addresses and with no trace of the model. Equal specs share kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import MEAN, MEAN_SQUARE, MOMENT_BLOCK, ROW_STATISTICS, VARIANCE, KeyRanges, Window
from tactica.ir.dtypes import BOOL, F32, DType
from tactica.ir.packed_weights import PackedWeights
from tactica.ir.primitives import Operation
from tactica.ir.recurrence import Recurrence
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size

TRUE = scalars.const(1, BOOL)


@dataclass(frozen=True, repr=False)
class Slot:
    """One of a step's buffers, as a flat array."""

    index: int
    dtype: DType
    count: Size
    fixed: bool = False
    """Whether it holds weights, which nothing writes once the engine is loaded."""
    watched: bool = False
    """Whether the step must report a finite value that becomes infinite as it is stored here."""
    finite: bool = False
    """As `Tensor.is_finite`."""
    narrowed: bool = False
    """Whether the step stores float32 values here as float16, watched or not."""

    def __repr__(self) -> str:
        return f"b{self.index}"

    def load(self, address: Size, mask: Size = 1) -> Scalar:
        return scalars.load(self, (address,), mask).to(self.dtype.compute)


@dataclass(frozen=True)
class Store:
    """slot[address] = value, where the mask holds."""

    slot: Slot
    address: Size
    value: Scalar
    mask: Scalar = TRUE

    def rewritten(self, rewriter: rewrite.Rewriter) -> Store:
        return Store(self.slot, rewriter.size(self.address), rewriter.scalar(self.value), rewriter.scalar(self.mask))

    def at(self, point: Mapping[sizes.Atom, Size], mask: Size, known: Mapping[Scalar, Scalar] | None = None) -> Store:
        """At a point that exists only where the mask holds. `known` stands in for parts of its value."""
        store = self.rewritten(rewrite.Rewriter(point, replace=known, mask=mask))
        return replace(store, mask=store.mask & scalars.of_size(mask, BOOL))

    def with_result(self, result: Scalar, odd: Scalar | None = None) -> Store:
        """An epilogue, applied to a given result, and in a paired GEMM also to the next column's."""
        holes = [
            node for node in scalars.walk(self.value) if node.op == "operand" and node.detail not in ROW_STATISTICS
        ]
        filled = {hole: (odd if odd is not None and hole.detail == "odd" else result).to(hole.dtype) for hole in holes}
        return replace(self, value=rewrite.Rewriter(replace=filled).scalar(self.value))

    def roots(self) -> list[Scalar]:
        return [self.value, self.mask, *scalars.embedded(self.address)]


def extent(variable: Size) -> Size:
    return 1 if isinstance(variable, int) else sizes.extent_of(variable)


def moving(variables: Sequence[Size]) -> Shape:
    """Without those of extent 1, which are the constant 0."""
    return tuple(variable for variable in variables if not isinstance(variable, int))


def volume(variables: Shape) -> Size:
    return sizes.product(map(extent, variables))


def point_at(variables: Shape, position: Size) -> dict[sizes.Atom, Size]:
    """The value of each variable at a position in their row-major order."""
    return rewrite.binding(variables, sizes.unflatten(position, list(map(extent, variables))))


def position_of(variables: Shape) -> Size:
    return sizes.flatten(variables, list(map(extent, variables)))


@dataclass(frozen=True)
class LoopSpec:
    """A store at each point of `variables`, in any order, and for each at those of `serial`, in order."""

    variables: Shape
    """From the one that moves slowest in the output to the fastest."""
    store: Store
    serial: Shape = ()
    combine: str | None = None
    """The operation that joins the value with what is already stored."""
    active: Size = 1
    """The condition under which there is anything to do, since a variable of extent 0 or 1 leaves no trace."""
    extra_outputs: tuple[Store, ...] = ()
    """Further stores at the same points, each to a slot of its own."""

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.store, *self.extra_outputs

    def roots(self) -> list[Scalar]:
        return [root for store in self.stores for root in store.roots()]

    def rewritten(self, rewriter: rewrite.Rewriter) -> LoopSpec:
        store, *extra_outputs = (store.rewritten(rewriter) for store in self.stores)
        return replace(self, store=store, extra_outputs=tuple(extra_outputs))


@dataclass(frozen=True)
class Strided:
    """An operand. Its offset depends on the variables of the batch."""

    slot: Slot
    offset: Size
    shape: Shape
    strides: Shape

    def load(self, *indices: Size, mask: Size = 1) -> Scalar:
        return self.slot.load(self.offset + sizes.dot(indices, self.strides), mask)

    def rewritten(self, rewriter: rewrite.Rewriter) -> Strided:
        return replace(self, offset=rewriter.size(self.offset))


@dataclass(frozen=True)
class SecondOutput:
    """See `ir.contractions.SecondOutput`. The `loop` follows any kernel that does not make the `store` itself."""

    loop: LoopSpec
    store: Store
    is_moments: bool


@dataclass(frozen=True)
class GemmSpec:
    """result[*batch, row, column] = the dot product of a row of `a` and one of `b`, stored through an epilogue.

    In a convolution, a is [image, channel, *space] and b is [column, channel, *taps]; the batch is the group,
    and the rows are the images' output pixels. A plain GEMM is the same with no space.
    """

    batch: Shape
    row: Size
    column: Size
    rows: Size
    columns: Size
    a: Strided
    b: Strided
    window: Window
    space: Shape
    """The output's."""
    store: Store
    generic: LoopSpec
    is_paired: bool = False
    """See `ir.contractions.MatMul`."""
    is_unscaled: bool = False
    """Whether the result is yet to be normalized, so that the output's type may not hold it."""
    second: SecondOutput | None = None

    @property
    def k_extent(self) -> Size:
        return sizes.product(self.b.shape[1:])

    @property
    def taps(self) -> Shape:
        return self.b.shape[2:]

    @property
    def operands(self) -> tuple[Strided, ...]:
        return self.a, self.b

    def patch(self, row: Size, channel: Size, taps: Shape) -> Scalar:
        """The element of `a` that a row multiplies by the weight at a channel and tap."""
        image, *pixel = sizes.unflatten(row, (self.a.shape[0], *self.space))
        at = self.window.positions(pixel, taps)
        return self.a.load(image, channel, *at, mask=sizes.product(map(sizes.inside, at, self.a.shape[2:])))


@dataclass(frozen=True)
class NormedGemmSpec(GemmSpec):
    """A GEMM into which a norm was folded: its stores use statistics of the rows of `a`. See the IR's `MatMul`."""

    row_outputs: tuple[Store, ...] = ()
    moments: Slot | None = None

    def statistics(self) -> dict[Scalar, Scalar]:
        """Each operand that it uses, with the reduction that gives it."""
        return row_statistics(self.a, self.row, (self.store, *self.row_outputs), self.moments)


@dataclass(frozen=True)
class PackedGemmSpec:
    """A GEMM of packed weights. `gemm` reads them unpacked, from the first slot after the step's own."""

    gemm: GemmSpec
    weights: PackedWeights[Slot]
    generic: LoopSpec


def row_statistics(a: Strided, row: Size, stores: Sequence[Store], moments: Slot | None) -> dict[Scalar, Scalar]:
    used = {node.detail for node in scalars.walk(*(store.value for store in stores)) if node.op == "operand"}
    if used.isdisjoint((MEAN, VARIANCE, MEAN_SQUARE)):
        return {}

    def mean(name: str, term: Callable[[Scalar], Scalar]) -> Scalar:
        k = sizes.index(name, a.shape[1])
        return scalars.reduce("add", [k], term(a.load(row, k))) / scalars.of_size(a.shape[1], F32)

    if moments:
        block = sizes.index("s0", a.shape[1] // MOMENT_BLOCK)
        sums = (
            scalars.reduce("add", moving([block]), moments.load((block * a.shape[0] + row) * 2 + i)) for i in range(2)
        )
        centre, square = (total / scalars.of_size(a.shape[1], F32) for total in sums)
        # This loses digits where the mean is far from 0, but fewer than 16-bit values have lost by then.
        variance = scalars.maximum(square - centre * centre, 0)
    else:
        centre, square = mean("s0", lambda x: x), mean("s2", lambda x: x * x)
        variance = mean("s1", lambda x: (x - centre) * (x - centre))
    values = {MEAN: centre, VARIANCE: variance, MEAN_SQUARE: square}
    return {scalars.operand(name, F32): value for name, value in values.items() if name in used}


@dataclass(frozen=True)
class AttentionSpec:
    """See `ir.contractions.Attention`. Each of q, k and v is [position, feature]."""

    batch: Shape
    row: Size
    column: Size
    key: Size
    q: Strided
    k: Strided
    v: Strided
    score: Scalar
    zero_nans: bool
    store: Store
    generic: LoopSpec
    scale: float | None = None
    key_ranges: KeyRanges | None = None
    softcap: float | None = None

    @property
    def operands(self) -> tuple[Strided, ...]:
        return self.q, self.k, self.v

    @property
    def is_causal(self) -> bool:
        """Whether the keys that a query visits depend on its position, so that later queries likely take longer."""
        return any(sizes.free(self.row) & end.free for end in self.key_ranges or ())

    def scored(self, product: Scalar) -> Scalar:
        return replace(self.store, value=self.score).with_result(product).value


@dataclass(frozen=True)
class PrimitiveSpec:
    """See `ir.primitives`."""

    operation: Operation
    outputs: tuple[Slot, ...]
    inputs: tuple[Slot, ...]


@dataclass(frozen=True)
class RecurrenceSpec(PrimitiveSpec):
    """See `ir.recurrence`."""

    operation: Recurrence
    weights: Slot
    stores: tuple[Store, ...]
    """The store made at each time step, and then those made after the last."""
    is_watched: bool
    """Whether it multiplies float32 states as float16, and must report one that is too large."""


Spec: TypeAlias = LoopSpec | GemmSpec | PackedGemmSpec | AttentionSpec | PrimitiveSpec


def as_loop(spec: LoopSpec | GemmSpec | PackedGemmSpec | AttentionSpec) -> LoopSpec:
    return spec if isinstance(spec, LoopSpec) else spec.generic


def second_output(spec: Spec) -> SecondOutput | None:
    return spec.second if isinstance(spec, GemmSpec) else None


def epilogue_stores(store: Store, second: SecondOutput | None) -> list[Store]:
    """What an epilogue stores for each result. Moments are summed over several, and so are not among them."""
    return [store, second.store] if second and not second.is_moments else [store]


def stores_of(spec: LoopSpec | GemmSpec | PackedGemmSpec | AttentionSpec) -> tuple[Store, ...]:
    second = second_output(spec)
    return (*as_loop(spec).stores, *(second.loop.stores if second else ()))


def slots_of(spec: Spec) -> list[Slot]:
    if isinstance(spec, PrimitiveSpec):
        found = {*spec.outputs, *spec.inputs}
    else:
        stores = stores_of(spec)
        loads = scalars.loads(*(root for store in stores for root in store.roots()))
        found = {*(store.slot for store in stores), *(load.detail.source for load in loads)}
        if isinstance(spec, (GemmSpec, AttentionSpec)):
            found |= {operand.slot for operand in spec.operands}
    return sorted(found, key=lambda slot: slot.index)


class Scratch:
    """Hands out a tactic's temporaries, whose slots follow those of its spec."""

    def __init__(self, spec: Spec) -> None:
        self.first = slots_of(spec)[-1].index + 1
        self.sizes: Shape = ()
        """In bytes."""

    def take(self, dtype: DType, count: Size) -> Slot:
        self.sizes += (count * dtype.itemsize,)
        return Slot(self.first + len(self.sizes) - 1, dtype, count)


def split_contiguous(spec: LoopSpec) -> tuple[Shape, Shape]:
    """Its variables without and with the last, if the store's address steps by one along that."""
    form = sizes.linear(spec.store.address, spec.variables[-1:])
    return (spec.variables[:-1], spec.variables[-1:]) if form and form[1] == (1,) else (spec.variables, ())


def flat_batch(batch: Shape) -> tuple[Size, rewrite.Rewriter]:
    """One variable in place of several, and what puts it there."""
    flat = sizes.index("batch", volume(batch))
    return flat, rewrite.Rewriter(point_at(batch, flat))


def outer_reductions(*roots: Scalar) -> list[Scalar]:
    """The reductions that need no other reduction's variables."""
    found = [node for node in scalars.walk(*roots) if node.op == "reduce"]
    bound = {sizes.atom_of(variable) for node in found for variable in node.detail.variables}
    return [node for node in found if bound.isdisjoint(node.free)]


def rows_and_across(spec: LoopSpec) -> tuple[Shape, Shape]:
    """The variables that its reductions depend on, and the others."""
    used = frozenset().union(*(node.free for node in outer_reductions(*spec.roots())))
    rows = tuple(variable for variable in spec.variables if sizes.free(variable) <= used)
    return rows, tuple(variable for variable in spec.variables if variable not in rows)


def work_per_point(spec: LoopSpec, among: Shape) -> Size:
    """Roughly the operations for one point of `among`, some of the spec's variables."""
    known = sizes.free_in(among)
    counts: dict[frozenset[sizes.Atom], int] = {}
    for node in scalars.walk(*spec.roots()):
        repeated = frozenset(atom for atom in node.free - known if atom.kind == "index")
        counts[repeated] = counts.get(repeated, 0) + 1
    inner = volume(tuple(v for v in (*spec.variables, *spec.serial) if v not in among))
    return inner + sizes.total(sizes.product(atom.args[1] for atom in atoms) * n for atoms, n in counts.items())
