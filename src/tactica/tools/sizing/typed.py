"""Types as much of a model as can be, where it has operators that tactica does not know."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from tactica.errors import ModelError
from tactica.importer import registry
from tactica.importer.symbols import NeedsExample
from tactica.ir.tensors import Tensor
from tactica.onnx_model import graphs, reader, structure
from tactica.onnx_model.graphs import TensorInfo

from .relations import Relations
from .space import Shapes, Space

Test: TypeAlias = Callable[[onnx.NodeProto], bool]


def is_unknown(model: onnx.ModelProto) -> Test:
    """Tells the nodes that neither tactica nor the model defines, such as TensorRT's plugins."""
    functions, opsets = structure.functions_of(model), graphs.opsets_of(model.opset_import)
    for function in model.functions:
        opsets = graphs.opsets_of(function.opset_import) | opsets

    def test(node: onnx.NodeProto) -> bool:
        domain, op_type, _ = key = structure.call_key(node)
        return key not in functions and not registry.is_known(domain, op_type, opsets.get(domain, 1))

    return test


def before(model: onnx.ModelProto, test: Test) -> onnx.ModelProto | None:
    """What depends on no node that passes the test, if anything does. It keeps every input."""
    if not any(map(test, graphs.walk(model.graph.node))):
        return model
    outputs = graphs.output_names(model)
    nodes = graphs.in_order(model.graph.node, outputs)
    lost = graphs.downstream(nodes, test)
    kept, others = [n for n in nodes if lost.isdisjoint(n.output)], [n for n in nodes if not lost.isdisjoint(n.output)]
    if not (ends := graphs.frontier(kept, others, outputs)):
        return None
    made = graphs.part(model, kept, ends)
    del made.graph.input[:]
    made.graph.input.extend(graphs.real_inputs(model.graph))
    return made


def is_plain(tensor: Tensor) -> bool:
    """Not text, a container, or a value whose rank depends on a branch."""
    return type(tensor) is Tensor and tensor.dtype.kind != "object"


@dataclass(frozen=True)
class NodeInfo:
    name: str
    operator: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


class Described:
    """Each tensor's type and shape: worked out where it can be, and otherwise as the file records it."""

    def __init__(self, model: onnx.ModelProto, shapes: Shapes | None = None) -> None:
        graph = model.graph
        self._recorded = {v.name: TensorInfo.declared(v) for v in (*graph.value_info, *graph.output, *graph.input)}
        for tensor in graph.initializer:
            self._recorded[tensor.name] = TensorInfo(
                tensor.name, graphs.type_name(tensor.data_type), tuple(tensor.dims)
            )
        self.relations: Relations | None = None
        self.failure: str | None = None
        """A sentence on why nothing could be worked out."""
        try:
            if (known := before(model, is_unknown(model))) is not None:
                self.relations = Relations(Space(reader.read(known), shapes))
        except (ModelError, NeedsExample) as error:
            self.failure = f"{str(error).rstrip('.')}."

    def info(self, name: str) -> TensorInfo:
        tensor = self.relations and self.relations.space.imported.tensors.get(name)
        if self.relations and tensor and is_plain(tensor):
            return TensorInfo(name, tensor.dtype.name, self.relations.formulas.shape(tensor.shape))
        return self._recorded.get(name, TensorInfo(name, "unknown", None))

    def infos(self, names: Iterable[str]) -> tuple[TensorInfo, ...]:
        return tuple(self.info(name) for name in names if name)
