"""Plans as JSON. Decoding builds only the classes listed here, and runs nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

from tactica.ir import dtypes, numerics, sizes
from tactica.ir.constraints import Constraint, Origin
from tactica.ir.dtypes import DType
from tactica.ir.interface import TensorSpec
from tactica.ir.sizes import Atom, Expr

from . import launches, plan

_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (Constraint, Origin, TensorSpec, *vars(plan).values(), *vars(launches).values())
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
}


def encode(root: Any, blobs: dict[str, bytes]) -> Any:
    """What is used many times is written once, in a table. Blobs are moved to `blobs`."""
    table: list[Any] = []
    places: dict[int, int] = {}

    def entry(item: Any) -> Any:
        if isinstance(item, Atom):
            return ["atom", item.kind, visit(item.args), item.lo, item.hi]
        if isinstance(item, Expr):
            return ["expr", visit(item.terms)]
        return [type(item).__name__, *(visit(getattr(item, field.name)) for field in dataclasses.fields(item))]

    def visit(item: Any) -> Any:
        if isinstance(item, (tuple, list)):
            return [visit(part) for part in item]
        if isinstance(item, dict):
            if item and all(isinstance(value, bytes) for value in item.values()):
                blobs.update(item)
                return {"blobs": list(item)}
            return {"dict": {key: visit(value) for key, value in item.items()}}
        if isinstance(item, DType):
            return {"type": item.name}
        if isinstance(item, (Atom, Expr)) or dataclasses.is_dataclass(item):
            if id(item) not in places:
                table.append(entry(item))
                places[id(item)] = len(table) - 1
            return {"at": places[id(item)]}
        return item

    return {"root": visit(root), "table": table}


def decode(document: Any, blobs: dict[str, bytes]) -> Any:
    """The inverse of `encode`. Lists come back as tuples."""
    table: list[Any] = []

    def visit(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(visit, item))
        if not isinstance(item, dict):
            return item
        ((tag, value),) = item.items()
        if tag == "at":
            return table[value]
        if tag == "type":
            return dtypes.named(value)
        if tag == "blobs":
            return {key: blobs[key] for key in value}
        return {key: visit(part) for key, part in value.items()}

    for name, *encoded in document["table"]:
        fields = list(map(visit, encoded))
        if name == "atom":
            kind, args, low, high = fields
            parts = numerics.tree_sizes(args[0]) if kind == "host" else () if kind == "symbol" else args
            table.append(sizes.atom_of(sizes.make_atom(kind, args, low, high, parts)))
        elif name == "expr":
            table.append(sizes.polynomial(dict(fields[0])))
        else:
            names = (field.name for field in dataclasses.fields(_CLASSES[name]))
            table.append(_CLASSES[name](**dict(zip(names, fields, strict=True))))
    return visit(document["root"])
