"""GEMMs of many rows with packed weights: the weights are unpacked into scratch, for any family's GEMM to read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tactica.backends.specs import GemmSpec, LoopSpec, PackedGemmSpec, Store, Strided
from tactica.backends.tactics import Candidate, Implementation, PendingLaunch, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.packed_weights import TILE_COLUMNS, unpacked
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import substituted

from . import families
from .families import CUDA, Request

_MAX_SCRATCH_BYTES = 64 << 20
_MAX_SLICES = 32
_TURN = "slice"
_BESIDE_STREAMING = 1
"""How many to try where the rows are few enough to stream the packed weights."""


def _slices(gemm: GemmSpec) -> int:
    """How many equal slices of the columns take turns in the scratch, which a vocabulary would make too large."""
    nbytes = sizes.hi(gemm.b.slot.count) * gemm.b.slot.dtype.itemsize
    even = [n for n in range(2, _MAX_SLICES + 1) if sizes.divisible(gemm.columns, n * TILE_COLUMNS)]
    return next((n for n in (1, *even) if nbytes <= n * _MAX_SCRATCH_BYTES), max(even, default=1))


def _sliced(gemm: GemmSpec, width: int, first: Size) -> GemmSpec:
    """The GEMM of `width` columns from `first` on, whose weights alone fill the scratch."""
    step, k_extent = 1 + gemm.is_paired, gemm.k_extent
    slot, column, stored = (
        replace(gemm.b.slot, count=width * k_extent),
        sizes.index("n", width),
        sizes.index("n", width // step),
    )
    whole = sizes.index("n", gemm.columns // step)

    def from_slice(load: Scalar) -> Scalar:
        source, (address,), mask = load.detail
        return scalars.load(slot, (address - first * k_extent,), mask) if source == gemm.b.slot else load

    generic = gemm.generic.rewritten(
        rewrite.Rewriter(rewrite.binding([whole], [first // step + stored]), on_load=from_slice)
    )
    return replace(
        gemm,
        column=column,
        columns=width,
        b=Strided(slot, 0, (width, k_extent), (k_extent, 1)),
        store=gemm.store.rewritten(rewrite.Rewriter(rewrite.binding([gemm.column], [first + column]))),
        generic=replace(generic, variables=tuple(stored if v == whole else v for v in generic.variables)),
    )


def _render(unpacking: LoopSpec, inner: Candidate, turn: Size, count: int, request: Request) -> Implementation:
    """The slices share their kernels, which take `turn` as an argument."""
    gemm, slot = inner.render(), unpacking.store.slot
    both = joined([request.loop(unpacking), gemm], (slot.count * slot.dtype.itemsize, *gemm.scratch))
    turns = [rewrite.Rewriter(rewrite.binding([turn], [at])).size for at in range(count)]
    launches = (PendingLaunch(substituted(one.launch, size), one.source) for size in turns for one in both.launches)
    guard = dict.fromkeys(size(condition) for size in turns for condition in both.guard)
    return replace(both, launches=tuple(launches), guard=tuple(guard))


@CUDA.offers(PackedGemmSpec, order=80)
def _unpacked_first(spec: PackedGemmSpec, request: Request) -> Iterator[Candidate]:
    if any(not candidate.most_rows for candidate in request.ahead):
        return
    count, gemm = _slices(spec.gemm), spec.gemm
    width, turn = sizes.hi(gemm.columns) // count, sizes.symbol(_TURN, 0, count - 1) if count > 1 else 0
    gemm = _sliced(gemm, width, turn * width) if count > 1 else gemm
    column, k = sizes.index("x0", width), sizes.index("x1", gemm.k_extent)
    store = Store(gemm.b.slot, column * gemm.k_extent + k, unpacked(spec.weights, turn * width + column, k))
    options = replace(request.options, point=Values({**request.options.point.symbols, _TURN: 0}))
    own = replace(request, options=options, ahead=[])
    found = families.candidates(gemm, own)
    if any(not candidate.is_untimed for candidate in request.ahead):
        found = [one for one in found if one.family != "cuda" and not one.is_library][:_BESIDE_STREAMING] or found
    for inner in found:
        render = partial(_render, LoopSpec((column, k), store), inner, turn, count, own)
        yield replace(inner, settings=f"{inner.settings} unpacked", render=render)
