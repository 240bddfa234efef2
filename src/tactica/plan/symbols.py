"""Which symbols a part of a plan depends on."""

from __future__ import annotations

from typing import Any

from tactica.ir.sizes import Expr


def symbols_in(root: Any) -> set[str]:
    """Looks through lists, tuples and dicts."""
    found: set[str] = set()
    pending = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, Expr):
            found.update(atom.args[0] for atom in item.free if atom.kind == "symbol")
        elif isinstance(item, (tuple, list, dict)):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return found
