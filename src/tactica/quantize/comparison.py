"""Chooses the tensors and samples on which an eight-bit model is compared with fp32, and compares them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from tactica.ir import dtypes
from tactica.onnx_model import graphs

from .layers import Layer
from .samples import Arrays

_SPREAD_SAMPLES = 8
_FEW_VALUES = 16
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_DISCRETE = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "NonZero", "Unique", "Sign", "QuantizeLinear"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
    *("SequenceConstruct", "SequenceInsert", "SplitToSequence", "Optional", "ZipMap"),
}


class Runner(Protocol):
    def run(self, inputs: Mapping[str, Any]) -> Arrays: ...


def reached(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """The names, and the tensors that are computed from their values, not just their shapes. The nodes are sorted."""
    found = set(names)
    for node in nodes:
        if not found.isdisjoint(graphs.reads(node)) and graphs.operator(node) not in ("Shape", "Size"):
            found.update(node.output)
    return found


def _is_discrete(node: onnx.NodeProto) -> bool:
    casts = node.op_type == "Cast" and graphs.attributes(node).get("to") not in _FLOATS
    return casts or node.op_type in _DISCRETE or "NMS" in node.op_type


def compared_tensors(model: onnx.ModelProto, layers: Sequence[Layer]) -> list[str]:
    """The outputs, except that post-processing such as ArgMax or NMS is left out and its inputs are taken.

    Two close scores that change places would look like a large error, and a label has no distance at all.
    """
    outputs = graphs.output_names(model)
    nodes = graphs.in_order(model.graph.node, outputs)
    rounded = reached(nodes, (model.graph.node[layer.position].output[0] for layer in layers))
    upstream = {name for node in graphs.in_order(nodes, (layer.activation for layer in layers)) for name in node.output}

    def ends_comparison(node: onnx.NodeProto) -> bool:
        # Noise that is drawn inside a subgraph cannot be replayed.
        if any(graphs.is_random(inner) for graph in graphs.subgraphs(node) for inner in graphs.walk(graph.node)):
            return True
        is_last = upstream.isdisjoint(node.output) and not rounded.isdisjoint(node.output)
        return is_last and _is_discrete(node)

    tail = graphs.downstream(nodes, ends_comparison)
    before = (name for node in nodes if not tail.isdisjoint(node.output) for name in graphs.reads(node))
    inner = [name for name in before if name in rounded]
    return [name for name in dict.fromkeys((*outputs, *inner)) if name not in tail]


class Distance(NamedTuple):
    error: float
    cosine: float


def _flat(array: Any) -> graphs.Array:
    return np.asarray(array).astype(np.float64).reshape(-1)


def _finite_norm(array: Any) -> float:
    values = _flat(array)
    return float(np.linalg.norm(values[np.isfinite(values)]))


@dataclass(eq=False)
class Reference:
    """A sample, and what fp32 makes of it."""

    inputs: Arrays
    noise: Arrays
    """What the model's random nodes drew."""
    expected: Arrays
    norms: dict[str, float]
    """What each tensor's error is relative to."""

    def distances(self, results: Arrays) -> dict[str, Distance]:
        return {name: self._distance(name, results[name]) for name in self.expected if name in results}

    def _distance(self, name: str, got: Any) -> Distance:
        """Shapes must agree. So must the places of infinities and NaNs, which then do not count."""
        a, b = _flat(got), _flat(self.expected[name])
        finite = np.isfinite(b)
        if np.shape(got) != self.expected[name].shape or not np.array_equal(np.isfinite(a), finite):
            return Distance(np.inf, 0.0)
        a, b = a[finite], b[finite]
        apart, lengths = float(np.linalg.norm(a - b)), float(np.linalg.norm(a) * np.linalg.norm(b))
        if apart == 0:
            return Distance(0.0, 1.0)
        return Distance(apart / self.norms[name] if self.norms[name] else np.inf, float(a @ b) / (lengths or np.inf))


def worst(distances: Iterable[Mapping[str, Distance]]) -> dict[str, Distance]:
    found: dict[str, Distance] = {}
    for name, distance in (item for each in distances for item in each.items()):
        old = found.get(name, distance)
        found[name] = Distance(max(old.error, distance.error), min(old.cosine, distance.cosine))
    return found


def largest_error(distances: Mapping[str, Distance]) -> float:
    return max((distance.error for distance in distances.values()), default=0.0)


class References:
    """Keeps a few samples from a stream of any length: some evenly spread, the quietest and the loudest."""

    def __init__(self) -> None:
        self._spread: list[Reference] = []
        self._extremes: list[tuple[float, Reference]] = []
        self._seen, self._stride = 0, 1

    def add(self, inputs: Arrays, noise: Arrays, results: Arrays, loudness: float) -> None:
        arrays = {name: value for name, value in results.items() if isinstance(value, np.ndarray)}
        floats = {name: x for name, x in arrays.items() if (dtype := dtypes.from_numpy(x.dtype)) and dtype.is_float}
        reference = Reference(inputs, noise, floats, {name: _finite_norm(x) for name, x in floats.items()})
        if self._seen % self._stride == 0:
            self._spread.append(reference)
        if len(self._spread) > _SPREAD_SAMPLES:
            self._spread, self._stride = self._spread[::2], 2 * self._stride
        self._seen += 1
        ranked = sorted([*self._extremes, (loudness, reference)], key=lambda pair: pair[0])
        self._extremes = [ranked[0], ranked[-1]]

    def kept(self) -> list[Reference]:
        kept = list(dict.fromkeys((*self._spread, *(reference for _, reference in self._extremes))))
        for name in kept[0].expected if kept else ():
            # A lone score may be near zero by chance, so its error is relative to the usual size of the scores.
            usual = float(np.median([reference.norms[name] for reference in kept]))
            for reference in kept:
                if reference.expected[name].size < _FEW_VALUES:
                    reference.norms[name] = max(reference.norms[name], usual)
        return kept
