"""The layer that stands for one node of a parsed model."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from tactica.onnx_model import graphs

from .layer_types import layer_type
from .records import ILayer, ITensor, Records
from .writer import Writer


class ParsedLayer(ILayer):
    """Its tensors keep their names in the model as their keys, since its subgraphs read them by those."""

    def __init__(self, network: Records, node: onnx.NodeProto, tensor: Callable[[str], ITensor]) -> None:
        self._start(network, layer_type(node.op_type))
        # A nameless node takes the layer's name, so that pins and the inspector know it as the script does.
        self.name = node.name = node.name or f"node_of_{next(iter(node.output), len(network._layers))}"
        self._source = self._node = node
        self._inputs = [tensor(name) if name else None for name in node.input]
        self._captured = [tensor(name) for name in graphs.reads(node) if name not in node.input]
        self._outputs = [tensor(name) for name in node.output if name]
        for output in self._outputs:
            output._layer = self
        self._join()

    def _reads(self) -> list[ITensor]:
        return [*super()._reads(), *self._captured]

    def _written(self, w: Writer, name_of: Callable[[ITensor], str]) -> list[str]:
        node = onnx.NodeProto()
        node.CopyFrom(self._node)
        node.input[:] = ["" if tensor is None else name_of(tensor) for tensor in self._inputs]
        w.nodes.append(node)
        return [tensor._key for tensor in self._outputs]
