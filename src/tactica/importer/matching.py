"""Which weight of one export of a model is which of another. Names and the order of nodes play no part."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tactica.errors import ModelError
from tactica.ir.weights import same_values
from tactica.onnx_model import graphs, structure
from tactica.onnx_model.graphs import Array
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.signature import input_specs

_LEARNING = {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu",
    "BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization",
}  # fmt: skip
_PARAMETER_NAME = re.compile(r"(weight|bias|gamma|beta|alpha|logit_scale)$")


def parameters(recipe: Recipe) -> set[str]:
    """The float weights that training is likely to change, as against constants of the model's formulas."""
    nodes = recipe.model.graph.node
    results = {name for node in nodes if node.op_type in _LEARNING for name in node.output}
    learning = (n for n in nodes if n.op_type in _LEARNING or (n.op_type == "Add" and results.intersection(n.input)))
    names = {name for node in learning for name in node.input}
    return {
        name
        for name, array in recipe.weights.items()
        if array.dtype.kind in "fV" and (name in names or _PARAMETER_NAME.search(name))
    }


def _label(node: onnx.NodeProto) -> str:
    return f"node {graphs.label(node)!r} ({node.op_type})"


def _differs(how: str) -> ModelError:
    return ModelError(f"the model is not of the engine's structure: {how}. Build a new engine from it.")


@dataclass(eq=False)
class _Scope:
    graph: onnx.GraphProto
    outer: _Scope | None = None
    weights: dict[str, Array] = field(default_factory=dict)
    counterpart: _Scope | None = None
    """For one of the engine's, the new model's that it was paired with."""

    def __post_init__(self) -> None:
        self.weights = self.weights or {t.name: numpy_helper.to_array(t) for t in self.graph.initializer}
        self.makers = {name: (node, at) for node in self.graph.node for at, name in enumerate(node.output) if name}
        self.inputs = [value.name for value in self.graph.input if value.name not in self.weights]

    def find(self, name: str) -> tuple[_Scope, str]:
        """Where a tensor comes from, seen through Identity, with which exporters merge equal weights."""
        scope, passed = self, set()
        while (scope, name) not in passed:
            passed.add((scope, name))
            if name in scope.makers and scope.makers[name][0].op_type == "Identity":
                name = next(iter(scope.makers[name][0].input), "")
            elif name in scope.makers or name in scope.weights or name in scope.inputs:
                return scope, name
            else:
                scope = scope.outer or scope
        raise _differs(f"nothing produces {name!r}")

    def constant(self, name: str) -> Array | None:
        if name in self.makers and (node := self.makers[name][0]).op_type == "Constant" and node.attribute:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto):
                return numpy_helper.to_array(value)
            if node.attribute[0].name.startswith(("value_float", "value_int")):
                return np.array(value, np.float32 if "float" in node.attribute[0].name else np.int64)
        return self.weights.get(name)

    def describe(self, name: str) -> str:
        if self.constant(name) is not None:
            return f"the constant {name!r}"
        return f"the result of {_label(self.makers[name][0])}" if name in self.makers else f"the input {name!r}"


def _setting(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.from_array(numpy_helper.to_array(value))
    return repr(value)


class _Matcher:
    """Walks both graphs back from their outputs, side by side."""

    def __init__(self, old: Recipe, new: Recipe) -> None:
        theirs = _Scope(new.model.graph, weights=new.weights)
        self._top = _Scope(old.model.graph, weights=old.weights, counterpart=theirs)
        self._pending = [(self._top, v.name, theirs, v.name, f"output {v.name!r}") for v in old.model.graph.output]
        self._done: set[tuple[Any, ...]] = set()
        self.found: dict[str, Array] = {}

    def run(self) -> dict[str, Array]:
        while self._pending:
            old, old_name, new, new_name, reader = self._pending.pop()
            pair = (*old.find(old_name), *new.find(new_name))
            if pair not in self._done:
                self._done.add(pair)
                self._tensors(*pair, reader)
        return self.found

    def _tensors(self, old: _Scope, old_name: str, new: _Scope, new_name: str, reader: str) -> None:
        before, after = old.constant(old_name), new.constant(new_name)
        if before is not None and after is not None:
            if old is self._top and old_name in old.weights:
                if not same_values(self.found.setdefault(old_name, after), after):
                    raise _differs(
                        f"several nodes of the engine share the weight {old_name!r}, but in the model {reader} has "
                        "one of its own. Exporters merge weights that are equal, as they often are before training"
                    )
            elif not same_values(before, after):
                raise _differs(f"the constant {old_name!r} that {reader} reads has changed, and is part of the graph")
        elif before is None and after is None and old_name in old.makers and new_name in new.makers:
            self._nodes(old, *old.makers[old_name], new, *new.makers[new_name])
        elif not self._same_input(old, old_name, new, new_name):
            raise _differs(f"{reader} reads {new.describe(new_name)}, and in the engine {old.describe(old_name)}")

    def _same_input(self, old: _Scope, old_name: str, new: _Scope, new_name: str) -> bool:
        if old.counterpart is not new or old_name not in old.inputs or new_name not in new.inputs:
            return False
        return old_name == new_name if old is self._top else old.inputs.index(old_name) == new.inputs.index(new_name)

    def _nodes(self, old: _Scope, ours: Any, our_output: int, new: _Scope, theirs: Any, their_output: int) -> None:
        def form(node: onnx.NodeProto, output: int) -> tuple[Any, ...]:
            given = [at for at, name in enumerate(node.input) if name]
            # Split divides its input by the number of its outputs.
            parts = len(node.output) if node.op_type == "Split" else None
            return structure.call_key(node), given, output, parts

        if form(ours, our_output) != form(theirs, their_output):
            raise _differs(f"it has {_label(theirs)} where the engine has {_label(ours)}, or joins it otherwise")
        reader = _label(theirs)
        before, after = ({attribute.name: attribute for attribute in node.attribute} for node in (ours, theirs))
        for name in sorted({*before, *after}):
            a, b = before.get(name), after.get(name)
            if a is not None and b is not None and a.HasField("g") and b.HasField("g"):
                self._bodies(_Scope(a.g, old), _Scope(b.g, new), reader)
            elif a is None or b is None or _setting(a) != _setting(b):
                raise _differs(f"the attribute {name!r} of {reader} has changed")
        self._pending += [(old, a, new, b, reader) for a, b in zip(ours.input, theirs.input, strict=False) if a]

    def _bodies(self, old: _Scope, new: _Scope, reader: str) -> None:
        if (len(old.inputs), len(old.graph.output)) != (len(new.inputs), len(new.graph.output)):
            raise _differs(f"the body of {reader} has other inputs or outputs")
        old.counterpart = new
        self._pending += [
            (old, a.name, new, b.name, reader) for a, b in zip(old.graph.output, new.graph.output, strict=True)
        ]


def matched_weights(old: Recipe, new: Recipe) -> dict[str, Array]:
    """The new model's weights under the old one's names. Raises ModelError if anything else differs."""

    def facts(model: onnx.ModelProto) -> dict[str, Any]:
        return {
            "inputs": sorted(f"{spec.name!r} {spec.dtype} {spec.dims}" for spec in input_specs(model.graph)),
            "outputs": sorted(repr(value.name) for value in model.graph.output),
            "opsets": [str(entry.version) for entry in model.opset_import if entry.domain in ("", "ai.onnx")][:1],
        }

    ours, theirs = facts(old.model), facts(new.model)
    for what in ours:
        if ours[what] != theirs[what]:
            raise _differs(f"its {what} are {', '.join(theirs[what])}, and the engine's are {', '.join(ours[what])}")
    defined = structure.functions_of(new.model)
    for key, function in structure.functions_of(old.model).items():
        if defined.get(key) != function:
            raise _differs(f"its function {function.name!r} has changed")
    return _Matcher(old, new).run()
