"""Types and shapes for a graph that is still being written: each node is lowered once, as it comes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tactica.ir.interface import Profile, TensorSpec
from tactica.ir.tensors import Tensor

from .builder import Builder, Node
from .convert import lower_more, type_of, weight
from .symbols import Symbols

_Shape = tuple[int | None, ...]


class _Builder(Builder):
    """Never starts again when two dims turn out to be equal, since that only simplifies a plan."""

    def begin(self, node: Node) -> None:
        self.node = node

    @property
    def must_restart(self) -> bool:
        return False


class IncrementalImport:
    def __init__(self) -> None:
        self._g = _Builder(Symbols(Profile(), trusts_guesses=False))
        self._tensors: dict[str, Tensor] = {}

    @property
    def has_tied_dims(self) -> bool:
        """Whether a node has taught it something of an input's dim, which would outlast that node's replacement."""
        return bool(self._g.symbols.aliases)

    @property
    def valued_inputs(self) -> set[str]:
        """The inputs whose values decide shapes."""
        return {origin.input for origin in self._g.symbols.origins.values() if origin.is_value}

    def add_input(self, name: str, dtype: np.dtype[Any], shape: _Shape | None) -> None:
        """Raises `NeedsExample` if the rank is unknown."""
        spec = TensorSpec(name, type_of(repr(name), dtype), shape)
        self._tensors[name] = Tensor(spec.dtype, self._g.symbols.input_shape(spec)[0], name)
        self._g.graph.inputs.append(self._tensors[name])

    def add_unknown(self, name: str, dtype: np.dtype[Any], shape: _Shape) -> None:
        """A tensor whose values only a run finds."""
        dims = tuple(self._g.symbols.fresh() if extent is None else extent for extent in shape)
        self._tensors[name] = Tensor(type_of(repr(name), dtype), dims, name)

    def add_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            self._tensors[name] = weight(name, array)

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], model: onnx.ModelProto) -> None:
        """`model` gives the opsets and the functions. A name that is produced again takes its new meaning."""
        self._tensors.update(lower_more(self._g, model, nodes, self._tensors))

    def form(self, name: str) -> tuple[np.dtype[Any], _Shape]:
        tensor = self._tensors[name]
        return tensor.dtype.numpy, tuple(n if isinstance(n, int) else None for n in tensor.shape)

    def integer(self, name: str) -> int | None:
        """The one element of a tensor, if it is the same in every run."""
        try:
            size = self._g.size(self._tensors[name])
        except ValueError:
            return None
        return size if isinstance(size, int) else None
