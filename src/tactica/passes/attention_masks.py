"""Finds, from its mask, the keys that attention can skip and those for which it need not read the mask.

The ranges are computed by loops of their own, which the layers share and which are hoisted like any other. So one
mechanism serves causal, sliding-window and padding masks, whether they are computed, stored or given as an input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import QUERY_GROUP, Attention, KeyRanges
from tactica.ir.dtypes import BOOL, F16, F32, I32
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.scalars import Scalar, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor
from tactica.ir.weights import unnoticed

from .context import Context
from .magnitudes import upper_bound

_FEW_KEYS = 256
_HIDDEN, _HIDDEN_IN_FLOAT16 = -1e9, -6e4
"""A key is skipped where the mask is at most this, if its query has another key whose mask is above `_SEEN`."""
_SEEN = -1e3


class _Form(NamedTuple):
    """A score is `mask` plus, where `kept` holds, a function of the product: `scale` times it, if that is known."""

    scale: float | None
    mask: Scalar
    kept: Scalar
    softcap: float | None = None
    """See `Attention`."""

    @property
    def is_unmasked(self) -> bool:
        return self.mask.number == 0 and self.kept.number == 1


def _form(score: Scalar, with_product: set[Scalar], is_bias: Callable[[Scalar], bool]) -> _Form:
    inner = [arg for arg in score.args if arg in with_product]
    plain = _Form(1.0 if score.op == "operand" else None, scalars.const(0, F32), scalars.const(1, BOOL))
    if len(inner) != 1 or not (score.dtype.is_float and inner[0].dtype.is_float and score.dtype.bits >= 16):
        return plain
    found = _form(inner[0], with_product, is_bias)
    if score.op == "tanh" and found.scale and found.is_unmasked and not found.softcap:
        return found._replace(scale=1.0, softcap=found.scale)
    if len(score.args) == 1:
        return found if score.op == "cast" else plain
    other = score.args[-2 if score.args[-1] is inner[0] else -1]
    if score.op == "add" or (score.op == "sub" and inner[0] is score.args[0]):
        if is_bias(other):
            return found._replace(scale=None, softcap=None)
        return found._replace(mask=scalars.apply(score.op, found.mask, other.to(F32)))
    if score.op == "select":
        chosen = score.args[0] if inner[0] is score.args[1] else ~score.args[0]
        return found._replace(mask=select(chosen, found.mask, other.to(F32)), kept=found.kept & chosen)
    if score.op in ("mul", "div") and inner[0] is score.args[0] and 1e-20 < (other.number or 0) < 1e20:
        factor = other.number if score.op == "mul" else 1 / other.number
        return found._replace(scale=found.scale and found.scale * factor, mask=found.mask * factor)
    return plain


def _heads(op: Attention) -> frozenset[sizes.Atom]:
    return sizes.free_in([variable for variable in op.variables[:-2] if not isinstance(variable, int)][-1:])


def _hidden(op: Attention) -> float:
    return _HIDDEN_IN_FLOAT16 if any(node.dtype is F16 for node in scalars.walk(op.score)) else _HIDDEN


def _is_bias(op: Attention, term: Scalar) -> bool:
    """Whether a term is each head's own, as ALiBi's is, and too small to hide a key or to bring one back."""
    is_own = any(atom.kind == "index" and atom in term.free for atom in _heads(op))
    return is_own and upper_bound(term) <= _hidden(op) / _SEEN


def _range_loops(op: Attention, form: _Form, batch: Shape, query: Size) -> list[Op]:
    """One loop for each query's ranges, and one for those of each group of queries. See `_read` for its result."""
    count, shape = sizes.extent_of(op.key), tuple(map(sizes.extent_of, batch))
    rows, keys = 1 if isinstance(query, int) else sizes.extent_of(query), scalars.of_size(count, I32)
    is_visible, is_plain = ~(form.mask <= _hidden(op)), form.kept & scalars.equal(form.mask, 0)

    def of_query(*at: Size) -> Scalar:
        def over_keys(kind: str, test: Scalar, shift: int = 0, after: Scalar | None = None) -> Scalar:
            def term(key: Size) -> Scalar:
                holds, position = (
                    rewrite.substitute(test, (*batch, query, op.key), (*at[:-1], key)),
                    scalars.of_size(key, I32),
                )
                holds = holds if after is None else holds & (position > after)
                return select(holds, position + shift, keys if kind == "min" else 0)

            return loops.reduce(kind, [count], term)

        sees_any = over_keys("max", form.mask > _SEEN, 1) > 0
        begin, end = (
            select(sees_any, over_keys("min", is_visible), 0),
            select(sees_any, over_keys("max", is_visible, 1), keys),
        )
        plain_begin = over_keys("min", is_plain)
        return scalars.pick([begin, end, plain_begin, over_keys("min", ~is_plain, after=plain_begin)], at[-1])

    each = loops.loop((*shape, rows, 4), of_query, op.nodes[:1])

    def of_group(*at: Size) -> Scalar:
        def over_rows(kind: str, which: int) -> Scalar:
            def term(row: Size) -> Scalar:
                return each.output[(*at[:-2], sizes.minimum(at[-2] * QUERY_GROUP + row, rows - 1), which)]

            return loops.reduce(kind, [1 if rows == 1 else QUERY_GROUP], term)

        begin, end, plain_begin, plain_end = map(over_rows, ("min", "max", "max", "min"), range(4))
        return scalars.pick([begin, keys - end, plain_begin - begin, end - plain_end], at[-1])

    return [each, loops.loop((*shape, sizes.ceildiv(rows, QUERY_GROUP), 4), of_group, op.nodes[:1])]


def _read(margins: Tensor, at: Shape, count: Size) -> KeyRanges:
    """The ranges are stored as margins, so that the small integers of the tuner's data make wide and nested ones."""
    begin, after, plain_before, plain_after = (margins[(*at, which)] for which in range(4))
    end = scalars.of_size(count, I32) - after
    return KeyRanges(begin, end, begin + plain_before, end - plain_after)


def _is_worthwhile(op: Attention, used: frozenset[sizes.Atom], context: Context) -> bool:
    """Whether there are keys enough to skip, and the heads share the mask, so that looking through it costs little."""
    query, count = op.variables[-2], sizes.extent_of(op.key)
    if not sizes.free(op.key) <= used or any(atom.kind == "index" for atom in _heads(op) & used):
        return False
    return (sizes.hi(count) if sizes.free(query) <= used else context.hint(count)) > _FEW_KEYS


def find_key_ranges(graph: Graph, context: Context) -> None:
    """Give each attention its `scale`, and where it pays its `key_ranges`."""
    additions: dict[Op, list[Op]] = {}
    known: dict[object, Tensor] = {}
    for op in graph.ops if context.tensor_cores else ():
        if not isinstance(op, Attention):
            continue
        form = _form(op.score, scalars.fed_by_operands(op.score), partial(_is_bias, op))
        if form.is_unmasked:
            op.scale, op.softcap = form.scale, form.softcap
            continue
        used, count = form.mask.free | form.kept.free, sizes.extent_of(op.key)
        if (context.narrow is None and op.q.dtype is F32) or not _is_worthwhile(op, used, context):
            continue
        *batch, query = (v if not isinstance(v, int) and sizes.atom_of(v) in used else 0 for v in op.variables[:-1])
        variables = tuple(variable for variable in (*batch, query, op.key) if variable != 0)
        named = [sizes.index(f"x{axis}", sizes.extent_of(variable)) for axis, variable in enumerate(variables)]
        alike = query != 0, *(rewrite.substitute(part, variables, named) for part in (form.mask, form.kept))
        moving = tuple(variable for variable in batch if variable != 0)
        if alike not in known:
            additions[op] = _range_loops(op, form, moving, query)
            known[alike] = additions[op][-1].output
        ranges, key = _read(known[alike], (*moving, query // QUERY_GROUP), count), scalars.of_size(op.key, I32)
        score = select((key >= ranges.begin) & (key < ranges.end), op.score.to(F32), -math.inf)
        if form.scale:
            product = next(node for node in scalars.walk(op.score) if node.op == "operand")
            product = scalars.apply("tanh", product * form.softcap) if form.softcap else product
            score = select((key >= ranges.plain_begin) & (key < ranges.plain_end), product * form.scale, score)
        op.score, op.scale, op.softcap, op.key_ranges = score, form.scale, form.softcap, ranges
    graph.insert_before(additions)


def fold_uniform_masks(graph: Graph, context: Context) -> None:
    """An export for fixed shapes often stores a mask that is true, or false, everywhere."""
    for tensor in graph.captures():
        if tensor.dtype is BOOL and tensor.data is not None and tensor.data.size > 1:
            stored = unnoticed(tensor.data)
            if stored.all() or not stored.any():
                value = scalars.const(tensor.data.all(), BOOL)  # This read is noticed, so a refit cannot change it.
                for op in tensor.users:
                    loads = (load for load in scalars.loads(*op.bodies()) if load.detail.source is tensor)
                    folded = {load: select(load.detail.mask, value, 0) for load in loads if not load.children}
                    op.map_bodies(rewrite.Rewriter(replace=folded).scalar)
