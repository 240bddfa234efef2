"""Stores attention's biases and masks in the order of the tensor cores' fragments.

Row by row, one load of a warp would touch eight cache lines for 128 bytes, and those loads would outlast the softmax.
"""

from __future__ import annotations

from collections import Counter

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import SCORE_BLOCK, Attention
from tactica.ir.dtypes import F16, F32
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .magnitudes import upper_bound
from .simplify import fingerprint

_SMALL_BIAS = 64
"""Below it float16 moves a score no further than the rounding of Q and K does."""
_READS_FOR_A_COPY = 4
_SCORES_FOR_A_LAUNCH = 1 << 21
_MAX_GROWTH = 2
_SMALL_TABLE = 1 << 22


def _place(query: Size, key: Size) -> Shape:
    """The block, then the lane of the warp, and then that thread's eight scores."""
    blocks = query // SCORE_BLOCK, key // SCORE_BLOCK
    return *blocks, query % 8, key // 2 % 4, key // 8 % 2, query // 8 % 2, key % 2


def _packed(op: Attention, load: Scalar, batch: Shape) -> LoopNest:
    query, key = op.variables[-2], op.key
    rows, keys = sizes.extent_of(query), sizes.extent_of(key)

    source = load.detail.source
    # The inliner would take the padding for repeated work, and keep the loop that makes the bias.
    value = loops.expand(load, lambda loop: _is_own(source) and not loop.body.reduces and source.phase is Phase.RUN)

    def element(*at: Size) -> Scalar:
        *outer, band, block, row, quad, right, lower, odd = at
        i, j = band * SCORE_BLOCK + lower * 8 + row, block * SCORE_BLOCK + right * 8 + quad * 2 + odd
        point = (*outer, sizes.minimum(i, rows - 1), sizes.minimum(j, keys - 1))
        return rewrite.substitute(value, (*batch, query, key), point)

    blocks = (sizes.ceildiv(extent, SCORE_BLOCK) for extent in (rows, keys))
    return loops.loop(
        (*map(sizes.extent_of, batch), *blocks, 8, 4, 2, 2, 2),
        element,
        (*(source.producer.nodes if source.producer else ()), *op.nodes[:1]),
    )


def _is_own(source: Tensor) -> bool:
    """Whether a loop makes it for attention alone."""
    return (
        isinstance(source.producer, LoopNest)
        and not source.is_plain
        and all(isinstance(user, Attention) for user in source.users)
    )


def _biases(op: Attention, context: Context) -> list[Scalar]:
    query = op.variables[-2]
    if op.operand_type.bits != 16 or context.hint(op.shape[-2]) <= SCORE_BLOCK or isinstance(op.key, int):
        return []
    both = {sizes.atom_of(query), sizes.atom_of(op.key)}
    return [load for load in scalars.loads(op.score) if both <= load.free and not load.children]


def _pays(op: Attention, source: Tensor, copy: LoopNest, reads: int, context: Context) -> bool:
    count, own = context.hint.all((copy.output.numel, source.numel))
    if count > max(_MAX_GROWTH * own, _SMALL_TABLE * (source.phase is Phase.WEIGHTS)):
        return False  # The scores spread a smaller tensor, as with relative positions by row and by column.
    if op.key_ranges:  # Few of its tiles read the mask, so only a copy that is made at load is worth having.
        return source.phase is Phase.WEIGHTS
    is_reread = reads >= max(_READS_FOR_A_COPY * own, _SCORES_FOR_A_LAUNCH)
    return source.phase is not Phase.RUN or _is_own(source) or is_reread


def pack_biases(graph: Graph, context: Context) -> None:
    """Give each thread's part of a 16x16 block of scores neighbouring addresses, and each warp one run of memory."""
    found = {op: _biases(op, context) for op in graph.ops if isinstance(op, Attention) and context.tensor_cores}
    reads: Counter[Tensor] = Counter()
    for op, loads in found.items():
        for load in loads:
            reads[load.detail.source] += context.hint(sizes.product(op.shape[:-1]) * sizes.extent_of(op.key))
    known: dict[object, Tensor] = {}
    additions: dict[Op, list[Op]] = {}
    for op, loads in found.items():
        replacements = {}
        for load in loads:
            source = load.detail.source
            batch = tuple(v for v in op.variables[:-2] if v != 0 and sizes.atom_of(v) in load.free)
            copy = _packed(op, load, batch)
            if not _pays(op, source, copy, reads[source], context):
                continue
            packed = known.setdefault(fingerprint(copy), copy.output)
            if packed is copy.output:
                additions.setdefault(op, []).append(copy)
                is_small = op.operand_type is F16 and load.dtype is F32 and upper_bound(load) <= _SMALL_BIAS
                packed.storage = F16 if is_small and source not in context.precision.wide else source.storage
                packed.inner_axis, packed.is_stored = packed.rank - 1, True
            replacements[load] = packed[(*batch, *_place(op.variables[-2], op.key))]
        if replacements:
            op.score = rewrite.Rewriter(replace=replacements).scalar(op.score)
    graph.insert_before(additions)
