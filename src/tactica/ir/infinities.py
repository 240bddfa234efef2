"""Which scalar operations can make an infinity of values that float16 holds."""

from __future__ import annotations

import itertools
import math

from tactica.ir.contractions import MEAN_SQUARE, VARIANCE
from tactica.ir.scalars import Scalar

_UNBOUNDED = {"pow", "exp", "expm1", "log", "log1p", "tan", "sinh", "cosh", "atanh"}


def _is_positive(value: Scalar) -> bool:
    """Whether it is a folded norm's variance plus an epsilon, or the root of that."""
    if value.op == "sqrt":
        return _is_positive(value.args[0])
    return value.op == "add" and any(
        spread.op == "operand" and spread.detail in (VARIANCE, MEAN_SQUARE) and (epsilon.number or 0) > 0
        for spread, epsilon in itertools.permutations(value.args)
    )


def may_make_infinity(node: Scalar) -> bool:
    if node.op == "const":
        return not math.isfinite(node.number)
    if node.op == "div":
        return not node.args[1].number and not _is_positive(node.args[1])
    return node.op in _UNBOUNDED
