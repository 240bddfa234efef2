"""Which plugins a model uses."""

from __future__ import annotations

import onnx

from tactica.onnx_model import graphs, structure

from .definition import qualified
from .registry import PLUGINS, load_entry_points


def used_by(model: onnx.ModelProto) -> dict[str, str]:
    """The module of each, by its name."""
    load_entry_points()
    functions = structure.functions_of(model)
    called, names, pending = set(), set(), list(model.graph.node) if PLUGINS else []
    while pending:
        for node in graphs.walk([pending.pop()]):
            if (key := structure.call_key(node)) not in functions:
                names.add(qualified(node.domain, node.op_type))
            elif key not in called:
                called.add(key)
                pending += functions[key].node
    return {name: PLUGINS[name].module for name in sorted(names.intersection(PLUGINS))}
