"""Which plugins a model uses."""

from __future__ import annotations

import onnx

from .definition import qualified
from .registry import PLUGINS, load_entry_points


def used_by(model: onnx.ModelProto) -> dict[str, str]:
    """The module of each, by its name."""
    load_entry_points()
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    called, names, pending = set(), set(), list(model.graph.node) if PLUGINS else []
    while pending:
        node = pending.pop()
        pending += [inner for attribute in node.attribute if attribute.HasField("g") for inner in attribute.g.node]
        if (key := (node.domain, node.op_type, node.overload)) not in functions:
            names.add(qualified(node.domain, node.op_type))
        elif key not in called:
            called.add(key)
            pending += functions[key].node
    return {name: PLUGINS[name].module for name in sorted(names.intersection(PLUGINS))}
