"""A network: the layers of a parsed model, one for each node of its main graph, and those that a script adds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from tactica.errors import Error
from tactica.importer.symbols import NeedsExample
from tactica.onnx_model.reader import Recipe

from . import _model
from ._base import item, required
from ._enums import LayerType, is_shape_type, numpy_type
from ._layers.assembly import assemble
from ._layers.inference import Inference
from ._layers.methods import Methods
from ._layers.parsed import ParsedLayer
from ._layers.records import LINEAR, ILayer, ITensor, flat
from ._logging import ILogger, reported
from ._model import Facts


class INetworkDefinition(Methods):
    name = "Unnamed Network 0"
    flags = property(lambda self: self._flags)
    builder = property(lambda self: self._builder)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    num_layers = property(lambda self: len(self._layers))
    has_implicit_batch_dimension = property(lambda self: self._implicit_batch > 1)

    def __init__(self, builder: Any, logger: ILogger, flags: int) -> None:
        super().__init__(logger)
        self._builder, self._flags = builder, flags
        self._recipe: Recipe | None = None
        self._parsed_shape_inputs: set[str] = set()
        self._inference: Inference | None = None

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[ILayer]:
        return iter([layer._as_base() for layer in self._layers])

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]._as_base()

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
        return item(self._layers, index, "layer")._as_base()

    def mark_output(self, tensor: ITensor) -> None:
        if self._own(tensor, "the output") not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if required(tensor, ITensor, "the output") in self._outputs:
            self._outputs.remove(tensor)

    @reported(None)
    def remove_tensor(self, tensor: ITensor) -> None:
        if self._own(tensor, "the tensor")._readers or tensor.is_network_output or not tensor.is_network_input:
            raise Error(f"{tensor.name!r} is in use. Only an input that no layer reads can be removed.")
        self._inputs.remove(tensor)

    def set_weights_name(self, weights: Any, name: str) -> bool:
        array = flat(weights)
        held = (value for layer in self._layers for value in layer._settings.values() if isinstance(value, type(array)))
        if is_held := bool(array.size) and any(value.ctypes.data == array.ctypes.data for value in held):
            self._weight_names[array.ctypes.data] = array, name
        return is_held

    def mark_weights_refittable(self, name: str) -> bool:
        """All weights are."""
        named = {name for _, name in self._weight_names.values()}
        return name in named or (self._recipe is not None and name in self._recipe.weights)

    are_weights_marked_refittable = mark_weights_refittable

    # Parsing

    def _fill(self, recipe: Recipe) -> None:
        facts, self._parsed_shape_inputs = _model.analyze(recipe)
        self._recipe, graph = recipe, recipe.model.graph

        def tensor(name: str) -> ITensor:
            return self._tensors.get(name) or self._new_tensor(name)

        self._inputs = [tensor(value.name) for value in graph.input]
        self._outputs = [tensor(name) for name in dict.fromkeys(value.name for value in graph.output)]
        for node in graph.node:
            ParsedLayer(self, node, tensor)
        for name in recipe.weights:  # An added tensor must not take its key.
            tensor(name)
        for name, made in self._tensors.items():
            made._facts = made._parsed = facts.get(name)

    # Types and shapes

    def _changed(self, tensors: Iterable[ITensor]) -> None:
        pending, stale = list(tensors), set[ITensor]()
        while pending:
            if (tensor := pending.pop()) not in stale:
                stale.add(tensor)
                tensor._facts = None
                pending += [output for reader in tensor._readers for output in reader._outputs]
        if self._inference and not self._inference.forget(stale):
            self._inference = None

    def _infer(self, tensors: Iterable[ITensor]) -> Inference:
        self._inference = self._inference or Inference(self._recipe, self._tensors)
        try:
            self._inference.find(tensors)
        except NeedsExample as reason:
            if self._recipe is None:
                raise Error(f"{reason}. Make the input that decides its rank or its axes a constant.") from None
        return self._inference

    @reported(None)
    def _infer_shape(self, tensor: ITensor) -> None:
        self._infer([tensor])

    def _facts_of(self, tensor: ITensor) -> Facts:
        if tensor._facts is None:
            if tensor._layer is None:
                return tensor._declared()
            self._infer_shape(tensor)
        return tensor._facts or Facts(tensor._declared().dtype, None)

    @reported(set())
    def _shape_inputs(self) -> set[str]:
        if all(layer._source is not None for layer in self._layers):
            return self._parsed_shape_inputs
        valued = self._infer(self._outputs).imported.valued_inputs
        return {t._key for t in self._inputs if t._key in valued and is_shape_type(t._declared().dtype)}

    # Building

    @property
    def _implicit_batch(self) -> int:
        """The most items in a batch that the shapes do not show, as TensorRT 8 has with no flags; else 0."""
        is_fixed = all(None not in (tensor._shape or ()) for tensor in self._inputs)
        return self._builder._max_batch_size if not self._flags and self._recipe is None and is_fixed else 0

    def _is_quantized(self) -> bool:
        return any(layer._kind in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) for layer in self._layers)

    def _check(self) -> None:
        if self._recipe is None and not self._layers:
            raise Error("the network is empty. Add layers, or parse a model and check that the parser returned True.")
        if not self._outputs:
            raise Error("the network has no outputs. Mark one with mark_output.")
        if both := [tensor.name for tensor in self._outputs if tensor.is_network_input]:
            raise Error(f"input {both[0]!r} is marked as an output too. Unmark it, or mark an identity layer's output.")
        if any(layer._source is None for layer in self._layers):
            self._infer(self._outputs)
        for tensor in (*self._inputs, *self._outputs):
            if not tensor.allowed_formats & LINEAR:
                raise Error(f"{tensor.name!r} does not allow TensorFormat.LINEAR, the only format that tactica takes.")
            if tensor.dtype.itemsize < 1:
                reason = f"{tensor.name!r} is {tensor.dtype}, which tactica does not pack two to a byte"
                raise Error(f"{reason}. Use tactica.build and engine.run.")

    def _to_onnx(self) -> onnx.ModelProto:
        self._check()
        recipe, written = assemble(self, self._recipe)
        # A constant layer's output is its weight, which keeps its own name.
        constants = recipe.weights.keys() - self._tensors.keys()
        names = {name: tensor.name for tensor, name in written.items() if name not in constants}
        if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
            raise Error(f"two tensors are named {twice[0]!r}. Give each a name of its own.")
        for tensor, name in written.items():
            if tensor._parsed is not None and name != tensor._key:  # It passes through an assertion.
                names[tensor._key] = f"{tensor._key} (unchecked)"
        graph_io = {written[tensor]: tensor for tensor in (*self._inputs, *self._outputs)}
        facts = {name: self._facts_of(tensor) for name, tensor in graph_io.items()}
        wanted = {name: Facts(numpy_type(tensor.dtype), tensor._shape) for name, tensor in graph_io.items()}
        renamed = {name: new for name, new in names.items() if name != new}
        return _model.edited(recipe, facts, [written[tensor] for tensor in self._outputs], renamed, wanted)
