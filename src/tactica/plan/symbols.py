"""Which sizes and symbols a part of a plan depends on."""

from __future__ import annotations

from typing import Any

from tactica.ir.sizes import Expr

from .launches import Sized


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
