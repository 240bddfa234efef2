"""Finds the keys that a causal mask hides from a query, so that attention can stop before them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tactica.backends.specs import AttentionSpec
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import F32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size

_HIDES = -1e3
"""Half of a score below this is so far above it that e to their difference is 0 in float32."""
_ABSORBS = -1e30
"""Adding anything of a score's size to a value below this leaves it below its half."""


@dataclass(frozen=True)
class CausalBound:
    first: Size
    """In terms of the spec's `row`, with which it never falls. It may lie outside the keys."""
    negligible_above: float
    """Those keys add nothing to a query that has seen a score above this. One that has not must see them too."""


def causal_bound(spec: AttentionSpec) -> CausalBound | None:
    score = spec.scored(scalars.operand("score", F32))
    held = (size for node in scalars.walk(score) for size in scalars.own_sizes(node))
    for test in dict.fromkeys(atom for size in held for atom in sizes.atoms(size) if atom.kind == "ge0"):
        form = sizes.linear(test.args[0], [spec.row, spec.key])
        if form is None or sizes.varying(form[0]):
            continue
        rest, (by_row, by_key) = form
        if by_key not in (1, -1) or not sizes.nonnegative(-by_key * by_row):
            continue
        # Whichever way the test is written, it has one result from some key on.
        start = rest + by_row * spec.row
        first = -start if by_key == 1 else start + 1
        ceiling = _ceiling(rewrite.substitute(score, [spec.key], [first + sizes.symbol("beyond")]))
        if ceiling <= _HIDES:
            return CausalBound(first, max(ceiling, _ABSORBS) / 2)
    return None


def _ceiling(value: Scalar, depth: int = 12) -> float:
    """No less than it can be, if its other terms are finite."""
    if value.op == "const":
        return math.inf if math.isnan(value.number) else float(value.number)
    if not depth or not value.dtype.is_float or (value.op == "cast" and value.dtype.bits < 32):
        return math.inf
    if value.op == "mul" and (factor := value.args[1].number) is not None and 0 < factor < math.inf:
        return float(_ceiling(value.args[0], depth - 1) * factor)
    if value.op not in ("select", "max", "add", "cast"):
        return math.inf
    ceilings = [_ceiling(arg, depth - 1) for arg in value.args[value.op == "select" :]]
    if value.op != "add":
        return max(ceilings)
    return min(ceilings) / 2 if min(ceilings) <= _ABSORBS else sum(ceilings)
