"""Finds the types and shapes of a network's tensors. Each layer is imported once, until it or one before it changes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

import tactica
from tactica.importer.incremental import IncrementalImport
from tactica.onnx_model.reader import Recipe

from .._model import Facts
from .control import Boundary
from .records import ILayer, ITensor, in_order
from .writer import OPSETS, Value, Writer

_ADDED = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(*entry) for entry in OPSETS.items()])


def _needs(layer: ILayer) -> list[ITensor]:
    return layer._typed_by() if isinstance(layer, Boundary) else layer._reads()


class Inference:
    def __init__(self, recipe: Recipe | None, taken: Iterable[str]) -> None:
        tactica.load_plugins()
        self.imported, self._w, self._parsed = IncrementalImport(), Writer(taken), recipe.model if recipe else _ADDED
        self.names: dict[ITensor, str] = {}
        """What each tensor that has been imported is called there."""
        self.imported.add_weights(recipe.weights if recipe else {})
        self._weights = recipe.weights if recipe else {}

    def find(self, tensors: Iterable[ITensor]) -> None:
        """Give them their `_facts`. Raises Error, or NeedsExample where only a run can tell."""
        for tensor in in_order(tensors, self.names.__contains__, _needs):
            layer = tensor._layer
            names = [self._given(tensor)] if layer is None else self._imported(layer)
            for output, name in zip([tensor] if layer is None else layer._outputs, names, strict=True):
                self.names[output], output._facts = name, Facts(*self.imported.form(name))

    def forget(self, tensors: Iterable[ITensor]) -> bool:
        """False if what it learned from them cannot be undone."""
        dropped = [self.names.pop(tensor) for tensor in tensors if tensor in self.names]
        return not (dropped and self.imported.has_tied_dims)

    def _given(self, tensor: ITensor) -> str:
        if tensor._key not in self._weights:
            facts = tensor._declared()
            self.imported.add_input(tensor._key, facts.dtype, facts.shape)
        return tensor._key

    def _imported(self, layer: ILayer) -> list[str]:
        w = self._w
        w.nodes, w.weights = [], {}
        if isinstance(layer, Boundary):
            try:
                inputs = [Value(tensor.name, tensor._network._facts_of(tensor)) for tensor in layer._typed_by()]
                facts = layer._facts(lambda tensor: self.imported.integer(self.names[tensor]), *inputs)
            except ValueError as error:
                raise layer._fault(str(error)) from None
            self.imported.add_unknown(name := w.unique(layer.name), facts.dtype, facts.shape or ())
            return [name]
        names = layer._written(w, self.names.__getitem__)
        self.imported.add_weights(w.weights)
        self.imported.add_nodes(w.nodes, _ADDED if layer._source is None else self._parsed)
        return names
