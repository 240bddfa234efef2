"""Which plugins a model uses."""

from __future__ import annotations

import onnx

from tactica.onnx_model import graphs, structure

from .registry import PLUGINS, load_entry_points


def used_by(model: onnx.ModelProto) -> dict[str, str]:
    """The module of each, by its name."""
    load_entry_points()
    functions = structure.functions_of(model)
    called, names, pending = set(), set(), list(model.graph.node) if PLUGINS else []
    while pending:
        for node in graphs.walk([pending.pop()]):
            if (key := structure.call_key(node)) not in functions:
                names.add(graphs.operator(node))
            elif key not in called:
                called.add(key)
                pending += functions[key].node
    return {name: PLUGINS[name].module for name in sorted(names.intersection(PLUGINS))}
