"""Tensors, layers and their attributes, and how a change to one makes the shapes after it unknown again."""

from __future__ import annotations

import abc
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx

from tactica.errors import Error

from .._base import Sealed, Unavailable, item, required
from .._enums import DataType, LayerType, TensorFormat, TensorLocation, data_type, numpy_type
from .._logging import ILogger, reported
from .._model import Facts, Shape
from .._values import Dims, Permutation, Weights, extents
from .writer import Array, Value, Writer

LINEAR = 1 << TensorFormat.LINEAR
_KINDS = {f"I{kind.name.replace('_', '')}LAYER": kind for kind in LayerType}
"""A class is named for its kind, as ISoftMaxLayer is for SOFTMAX and IIfConditionalInputLayer for CONDITIONAL_INPUT."""


class Records(Sealed, abc.ABC):
    """A network, as far as its tensors and layers know it."""

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._tensors: dict[str, ITensor] = {}
        """By their keys, which never change."""
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._layers: list[ILayer] = []
        self._weight_names: dict[int, tuple[Array, str]] = {}
        """The names that `set_weights_name` gave, by the address of the weights, which it keeps alive."""

    @abc.abstractmethod
    def _facts_of(self, tensor: ITensor) -> Facts: ...

    @abc.abstractmethod
    def _shape_inputs(self) -> set[str]: ...

    @abc.abstractmethod
    def _changed(self, tensors: Iterable[ITensor]) -> None:
        """Forget the facts of these tensors, and of all that follow from them."""

    def _new_tensor(self, name: str, layer: ILayer | None = None) -> ITensor:
        key = name
        while key in self._tensors:
            key += "'"
        self._tensors[key] = tensor = ITensor(self, key, layer)
        tensor.name = name
        return tensor

    def _own(self, tensor: Any, role: str) -> ITensor:
        if required(tensor, ITensor, role)._network is not self:
            raise Error(f"{tensor.name!r} belongs to another network.")
        return tensor  # type: ignore[no-any-return]


class ITensor(Sealed):
    name = ""
    allowed_formats = LINEAR
    dynamic_range: tuple[float, float] | None = None
    is_execution_tensor = property(lambda self: True)

    def __init__(self, network: Records, key: str, layer: ILayer | None) -> None:
        self._network, self._logger, self._key, self._layer = network, network._logger, key, layer
        self._readers: list[ILayer] = []
        self._facts: Facts | None = None
        """None while they have to be worked out."""
        self._parsed: Facts | None = None
        """What they were when the model was parsed."""
        self._is_added_input = False
        self._dtype: DataType | None = None
        self._shape: Shape = None
        self._location: Any = None
        self._dimension_names: dict[int, str] = {}

    def _declared(self) -> Facts:
        """As layers see an input. A parsed one is cast to its own type, whatever type it is passed in."""
        parsed = self._parsed or Facts(numpy_type(DataType.FLOAT), None)
        dtype = numpy_type(self._dtype) if self._is_added_input and self._dtype else parsed.dtype
        return Facts(dtype, parsed.shape if self._shape is None else self._shape)

    @property
    def shape(self) -> Dims:
        return Dims._of(self._network._facts_of(self).shape if self._shape is None else self._shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if not self.is_network_input:
            raise Error(f"{self.name!r} is not an input, so its shape follows from theirs and cannot be set.")
        self._shape = tuple(None if extent < 0 else extent for extent in extents(shape))
        self._network._changed([self])

    @property
    def dtype(self) -> DataType:
        return self._dtype or data_type(self._network._facts_of(self).dtype, self.name)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = required(dtype, DataType, "dtype")
        if self._is_added_input or (self._layer is not None and self._layer._CONVERTS):
            self._network._changed([self])

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        return self.is_network_input and self._key in self._network._shape_inputs()

    @property
    def location(self) -> Any:
        return self._location or (TensorLocation.HOST if self.is_shape_tensor else TensorLocation.DEVICE)

    @location.setter
    def location(self, location: Any) -> None:
        self._location = required(location, TensorLocation, "location")

    def set_dimension_name(self, index: int, name: str) -> None:
        self._dimension_names[index] = name

    def get_dimension_name(self, index: int) -> str | None:
        return self._dimension_names.get(index)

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
    type: Any = property(lambda self: self._kind)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    precision_is_set = property(lambda self: self._precision is not None)

    _MOST_INPUTS: ClassVar[int] = 0
    """How many inputs `set_input` may bring it to."""
    _CONVERTS: ClassVar[bool] = False
    """Whether the type that is set for its output is a conversion, and not a matter of precision."""
    _write: Callable[..., str | Sequence[str]]
    """Takes a writer and its inputs, and gives its outputs. A ValueError says in a clause what is wrong with it."""

    def __init__(self, network: Records, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> None:
        self._start(network, _KINDS[type(self).__name__.upper().replace("IIF", "I")])
        for key, value in attributes.items():
            setattr(self, key, value)
        self._inputs: list[ITensor | None] = [network._own(tensor, "an input") for tensor in inputs]
        self.name = f"(Unnamed Layer* {len(network._layers)}) [{self._kind.name.title().replace('_', '')}]"
        stems = [f"{self.name}_output{f'_{at + 1}' * (outputs > 1)}" for at in range(outputs)]
        self._outputs: list[ITensor] = [network._new_tensor(stem, self) for stem in stems]
        self._join()

    def _start(self, network: Records, kind: Any) -> None:
        self._network, self._logger, self._kind, self._real = network, network._logger, kind, self
        self._inputs, self._outputs = [], []
        self._settings: dict[str, Any] = {}
        self._source: onnx.NodeProto | None = None
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}
        self._view: ILayer | None = None

    def _join(self) -> None:
        for tensor in self._reads():
            tensor._readers.append(self)
        self._network._layers.append(self)

    def _as_base(self) -> ILayer:
        """The layer as a network lists it. Its `type` is a LayerType, and scripts cast it by setting `__class__`."""
        if self._view is None:
            self._view = object.__new__(ILayer)
            self._view.__dict__ = self.__dict__
        return self._view

    def __dir__(self) -> list[str]:
        return [name for name in (super().__dir__() if self._source is None else dir(ILayer)) if name[0] != "_"]

    def _reads(self) -> list[ITensor]:
        return [tensor for tensor in self._inputs if tensor is not None]

    def _written(self, w: Writer, name_of: Callable[[ITensor], str]) -> list[str]:
        w.label = self.name
        try:
            values = [t and Value(name_of(t), self._network._facts_of(t)) for t in self._inputs]
            results = self._write(w, *values)
        except ValueError as error:
            raise error if isinstance(error, Error) else self._fault(str(error)) from None
        names = [results] if isinstance(results, str) else results
        return [w.Identity(name) if name in values else name for name in names]

    def _fault(self, clause: str) -> Error:
        given = ", ".join(f"{t.name!r} {Dims._of(t._facts.shape)}" for t in self._reads() if t._facts)
        return Error(f"layer {self.name!r} is not valid: {clause}. Its inputs are {given or 'none'}.")

    def _touch(self) -> None:
        self._network._changed(self._outputs)

    def _weight(self, w: Writer, role: str, array: Array, shape: Sequence[int], dtype: Any = None) -> str:
        named = self._network._weight_names.get(array.ctypes.data)
        return w.weight(named[1], "", array, shape, dtype) if named else w.weight(self.name, role, array, shape, dtype)

    @reported(None)
    def get_input(self, index: int) -> ITensor | None:
        return item(self._inputs, index, "input")

    @reported(None)
    def get_output(self, index: int) -> ITensor:
        return item(self._outputs, index, "output")

    @reported(None)
    def set_input(self, index: int, tensor: ITensor) -> None:
        self._network._own(tensor, "the input")
        if not 0 <= index < (most := max(len(self._inputs), self._real._MOST_INPUTS)):
            raise Error(f"layer {self.name!r} has no input {index}: it takes {most} at most, numbered from 0.")
        self._inputs += [None] * (index + 1 - len(self._inputs))
        self._connect(index, tensor)

    def _connect(self, index: int, tensor: ITensor | None) -> None:
        if (old := self._inputs[index]) is not None:
            old._readers.remove(self._real)
        if tensor is not None:
            tensor._readers.append(self._real)
        self._inputs[index] = tensor
        self._touch()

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
        if self._real._CONVERTS:
            self._touch()

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index) or item(self._outputs, index, "output").dtype

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        if self._output_types.pop(index, None) and self._real._CONVERTS:
            self._touch()


class Setting:
    """An attribute of a layer.

    `kind` checks and converts what is assigned. `default` may be a function of the layer. Assigning disconnects the
    input `replaces`, which would override it.
    """

    def __init__(self, kind: Any, default: Any = None, replaces: int | None = None) -> None:
        self._kind, self._default, self._replaces = kind, default, replaces

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _check(self, layer: ILayer) -> None:
        if layer._source is not None:
            raise Unavailable(f"layer {layer.name!r} is an ONNX node, which has no {self._name}. Edit the model.")

    def __get__(self, layer: ILayer | None, owner: type | None = None) -> Any:
        if layer is None:
            return self
        if layer._source is not None and self._name == "type":
            return layer._kind
        self._check(layer)
        value = layer._settings.get(self._name, self._default)
        value = value(layer) if callable(value) else value
        if self._kind in (Dims, Permutation):
            return Dims._of(None) if value is None else self._kind(value)
        return value

    def __set__(self, layer: ILayer, value: Any) -> None:
        self._check(layer)
        layer._settings[self._name] = self._converted(value)
        if self._replaces is not None and self._replaces < len(layer._inputs):
            layer._connect(self._replaces, None)
        layer._touch()

    def _converted(self, value: Any) -> Any:
        if self._kind in (Dims, Permutation):
            return extents(value)
        if self._kind is int:
            return operator.index(value)
        if self._kind is float and not isinstance(value, numbers.Real):
            return float(np.asarray(value).item())
        if self._kind in (float, bool) or not isinstance(self._kind, type):
            return self._kind(value)
        return required(value, self._kind, self._name)


def flat(given: Any) -> Array:
    """Flat, and empty for none. As in TensorRT, an array is not copied, and is read at the build."""
    if given is None:
        return np.empty(0, np.float32)
    if not isinstance(given, (Weights, np.ndarray, np.generic)):
        raise TypeError(f"weights are a NumPy array or a Weights, not a {type(given).__name__}.")
    array = given.numpy() if isinstance(given, Weights) else np.asarray(given).reshape(-1)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def in_order(
    tensors: Iterable[ITensor], is_done: Callable[[ITensor], bool], needs: Callable[[ILayer], Iterable[ITensor]]
) -> Iterator[ITensor]:
    """Each tensor that is not done, after those that it needs. The caller does it before it asks for the next."""
    pending, begun = [(tensor, False) for tensor in reversed(list(tensors))], set[ITensor]()
    while pending:
        tensor, is_ready = pending.pop()
        if is_done(tensor):
            continue
        if is_ready or tensor._layer is None:
            yield tensor
        elif tensor in begun:
            raise Error(f"layer {tensor._layer.name!r} needs its own result. Use add_loop for what repeats.")
        else:
            begun.add(tensor)
            pending += [(tensor, True), *((earlier, False) for earlier in reversed(list(needs(tensor._layer))))]
