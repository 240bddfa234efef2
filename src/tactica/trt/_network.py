"""The network that a parser fills. Each ONNX node of the main graph is one layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tactica.errors import Error
from tactica.ir.interface import Range
from tactica.onnx_model import signature

from . import _model
from ._base import Sealed, item, required
from ._enums import DataType, LayerType, TensorFormat, TensorLocation, data_type, numpy_type
from ._layer_types import layer_type
from ._logging import ILogger, reported
from ._values import Dims, extents

if TYPE_CHECKING:
    import onnx

    from tactica.onnx_model.reader import Recipe

_LINEAR = 1 << TensorFormat.LINEAR


class ITensor(Sealed):
    name = ""
    allowed_formats = _LINEAR
    dynamic_range: tuple[float, float] | None = None
    is_execution_tensor = property(lambda self: True)

    def __init__(self, network: INetworkDefinition, name: str) -> None:
        self._network, self._logger, self._original = network, network._logger, name
        self._dtype: DataType | None = None
        self._shape: _model.Shape = None
        self.name = name

    @property
    def shape(self) -> Dims:
        return Dims._of(self._network._facts_of(self).shape if self._shape is None else self._shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if not self.is_network_input:
            raise Error(f"{self.name!r} is not an input, so its shape follows from theirs and cannot be set.")
        self._shape = tuple(None if extent < 0 else extent for extent in extents(shape))
        self._network._stale = True

    @property
    def dtype(self) -> DataType:
        return self._dtype or data_type(self._network._facts_of(self).dtype, self.name)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = required(dtype, DataType, "dtype")

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        return self._original in self._network._shape_inputs

    @property
    def location(self) -> Any:
        return TensorLocation.HOST if self.is_shape_tensor else TensorLocation.DEVICE

    @reported(False)
    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not -float("inf") < min <= max < float("inf"):
            raise Error(f"the range of {self.name!r} must be finite and in order, not {min} to {max}.")
        self.dynamic_range = (min, max)
        return True

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None


class ILayer(Sealed):
    name = ""
    metadata = ""
    type = property(lambda self: self._type)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    precision_is_set = property(lambda self: self._precision is not None)

    def __init__(self, network: INetworkDefinition, node: onnx.NodeProto, index: int) -> None:
        self._logger, self._type = network._logger, layer_type(node.op_type)
        self._inputs = [network._tensor(name) if name else None for name in node.input]
        self._outputs = [network._tensor(name) for name in node.output if name]
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}
        self.name = node.name or f"node_of_{next(iter(node.output), index)}"
        self._node = self.name

    @reported(None)
    def get_input(self, index: int) -> ITensor | None:
        return item(self._inputs, index, "input")

    @reported(None)
    def get_output(self, index: int) -> ITensor:
        return item(self._outputs, index, "output")

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, dtype: DataType) -> None:
        self._precision = required(dtype, DataType, "precision")

    def reset_precision(self) -> None:
        self._precision = None

    @reported(None)
    def set_output_type(self, index: int, dtype: DataType) -> None:
        item(self._outputs, index, "output")
        self._output_types[index] = required(dtype, DataType, "dtype")

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index) or item(self._outputs, index, "output").dtype

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)


class INetworkDefinition(Sealed):
    name = "Unnamed Network 0"
    flags = property(lambda self: self._flags)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    num_layers = property(lambda self: len(self._layers))
    has_implicit_batch_dimension = property(lambda self: False)

    def __init__(self, logger: ILogger, flags: int) -> None:
        self._logger, self._flags = logger, flags
        self._recipe: Recipe | None = None
        self._facts: dict[str, _model.Facts] = {}
        self._stale = False
        """Whether the shape of an input has been set since `_facts` were found."""
        self._shape_inputs: set[str] = set()
        self._tensors: dict[str, ITensor] = {}
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._layers: list[ILayer] = []

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._layers)

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    def get_flag(self, flag: Any) -> bool:
        return bool(self._flags >> flag & 1)

    @reported(None)
    def get_input(self, index: int) -> ITensor:
        return item(self._inputs, index, "input")

    @reported(None)
    def get_output(self, index: int) -> ITensor:
        return item(self._outputs, index, "output")

    @reported(None)
    def get_layer(self, index: int) -> ILayer:
        return item(self._layers, index, "layer")

    def mark_output(self, tensor: ITensor) -> None:
        if required(tensor, ITensor, "the output")._network is not self:
            raise Error(f"{tensor.name!r} belongs to another network.")
        if tensor not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if required(tensor, ITensor, "the output") in self._outputs:
            self._outputs.remove(tensor)

    def _tensor(self, name: str) -> ITensor:
        if name not in self._tensors:
            self._tensors[name] = ITensor(self, name)
        return self._tensors[name]

    def _fill(self, recipe: Recipe) -> None:
        self._facts, self._shape_inputs = _model.analyze(recipe)
        self._recipe, graph = recipe, recipe.model.graph
        self._inputs = [self._tensor(value.name) for value in graph.input]
        self._outputs = [self._tensor(name) for name in dict.fromkeys(value.name for value in graph.output)]
        self._layers = [ILayer(self, node, index) for index, node in enumerate(graph.node)]
        for node, layer in zip(graph.node, self._layers, strict=True):
            node.name = layer.name  # So that pins and the inspector know a nameless node as the script does.

    @reported(None)
    def _refresh(self, wanted: str) -> None:
        assert self._recipe is not None
        self._stale = False
        shapes = {tensor._original: tensor._shape for tensor in self._inputs if tensor._shape is not None}
        outputs = dict.fromkeys([*(tensor._original for tensor in self._outputs), wanted])
        self._facts = self._facts | _model.analyze(_model.reshaped(self._recipe, shapes, outputs))[0]

    def _facts_of(self, tensor: ITensor) -> _model.Facts:
        name = tensor._original
        if name not in self._facts or (self._stale and not tensor.is_network_input):
            self._refresh(name)
        return self._facts.get(name) or _model.Facts(numpy_type(DataType.FLOAT), None)

    def _is_quantized(self) -> bool:
        return any(layer.type in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) for layer in self._layers)

    def _check_profiles(self, profiles: list[tuple[dict[str, Range], dict[str, Range]]]) -> None:
        """Each has ranges of shapes and of values."""
        ports = signature.input_specs(self._to_onnx().graph)
        for shapes, values in profiles:
            signature.checked_profile(ports, shapes, values)

    def _to_onnx(self) -> onnx.ModelProto:
        if self._recipe is None:
            raise Error("the network is empty. Parse a model into it, and check that the parser returned True.")
        if not self._outputs:
            raise Error("the network has no outputs. Mark one with mark_output.")
        if both := [tensor.name for tensor in self._outputs if tensor.is_network_input]:
            raise Error(f"input {both[0]!r} is marked as an output too. Unmark it.")
        tensors, edits = self._tensors.values(), {}
        if twice := [name for name, count in Counter(tensor.name for tensor in tensors).items() if count > 1]:
            raise Error(f"two tensors are named {twice[0]!r}. Give each a name of its own.")
        for tensor in (*self._inputs, *self._outputs):
            if not tensor.allowed_formats & _LINEAR:
                raise Error(f"{tensor.name!r} does not allow TensorFormat.LINEAR, the only format that tactica takes.")
            check_addressable(tensor.name, tensor.dtype)
            self._facts.setdefault(tensor._original, self._facts_of(tensor))
            edits[tensor._original] = _model.Edit(numpy_type(tensor.dtype), tensor._shape)
        names = {tensor._original: tensor.name for tensor in tensors if tensor.name != tensor._original}
        outputs = [tensor._original for tensor in self._outputs]
        return _model.edited(self._recipe, self._facts, outputs, names, edits)


def check_addressable(name: str, dtype: DataType) -> None:
    if dtype.itemsize < 1:
        raise Error(
            f"{name!r} is {dtype}, which tactica does not pack two to a byte. Use tactica.build and engine.run."
        )
