"""What is proved of a model's tensors, for every input that it accepts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from tactica.errors import ModelError
from tactica.importer.convert import convert
from tactica.importer.symbols import NeedsExample
from tactica.ir.constraints import Origin
from tactica.ir.dtypes import DType
from tactica.ir.interface import Example, Profile
from tactica.ir.ops import Require
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape
from tactica.ir.tensors import Tensor
from tactica.onnx_model import graphs, reader, signature

from ..sizing import typed
from ..sizing.space import example_of


@dataclass(frozen=True)
class Facts:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    known: Mapping[Tensor, Sequence[Scalar]] = field(default_factory=dict)
    origins: Mapping[str, Origin] = field(default_factory=dict)

    def _of(self, value: ir.Value | None) -> Tensor | None:
        return self.tensors.get(value.name or "") if value else None

    def shape(self, value: ir.Value | None) -> Shape | None:
        return tensor.shape if (tensor := self._of(value)) else None

    def dtype(self, value: ir.Value | None) -> DType | None:
        return tensor.dtype if (tensor := self._of(value)) else None

    def elements(self, value: ir.Value | None) -> Sequence[Scalar] | None:
        """Of a small tensor that sizes alone decide."""
        return self.known.get(tensor) if (tensor := self._of(value)) else None


def _proved(model: onnx.ModelProto | None, call: Example) -> Facts:
    if model is None:
        return Facts()
    tensor_inputs = (value for value in graphs.real_inputs(model.graph) if value.type.HasField("tensor_type"))
    unranked = {value.name for value in tensor_inputs if graphs.declared_shape(value) is None}
    if (model := typed.before(model, lambda node: not unranked.isdisjoint(graphs.reads(node)))) is None:
        return Facts()
    recipe = reader.read(model)
    shapes = {**call.shapes, **dict.fromkeys(unranked, ())}
    # With an example, the importer takes no two dims to be equal, and allows each to be 0.
    imported = convert(recipe, Profile(), example_of(signature.input_specs(recipe.model.graph), shapes, call.values))
    ops = (op for graph in imported.graph.nested() for op in graph.ops)
    if doubts := [op.constraint.node for op in ops if isinstance(op, Require) and op.constraint.assumed]:
        # A rank or an axis was taken from the example, so nothing after that node is proved.
        def is_doubted(node: onnx.NodeProto) -> bool:
            return any(doubt.startswith(f"node {graphs.label(node)!r} (") for doubt in doubts)

        rest = typed.before(model, is_doubted)
        return _proved(None if rest is model else rest, call)
    tensors = {name: t for name, t in imported.tensors.items() if typed.is_plain(t) and name not in unranked}
    return Facts(tensors, imported.known, imported.symbols.origins)


def prove(model: onnx.ModelProto, call: Example) -> Facts:
    """`call` is any that suits the model. Raises `ModelError` if a node is not valid."""
    try:
        return _proved(typed.before(model, typed.is_unknown(model)), call)
    except NeedsExample as reason:
        raise ModelError(f"{reason}.") from None
