"""Which symbols a part of a plan depends on."""

from __future__ import annotations

from typing import Any

from tactica.ir.sizes import Expr

from .launches import Sized


def symbols_in(root: Any) -> set[str]:
    """Looks through lists, tuples and launches."""
    found: set[str] = set()
    pending = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, Expr):
            found.update(atom.args[0] for atom in item.free if atom.kind == "symbol")
        elif isinstance(item, (tuple, list)):
            pending.extend(item)
        elif isinstance(item, Sized):
            pending.extend(vars(item).values())
    return found
