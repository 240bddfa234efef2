"""Measures the harm of quantizing each layer, and finds a cheap set to keep in 16 bits.

One engine serves the whole search: each quantizer in it has a switch, so a trial is a run and not a build.
"""

from __future__ import annotations

import bisect
import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from tactica.ir.dtypes import DType
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe
from tactica.report import Progress, counter

from .comparison import Distance, Reference, Runner, largest_error, worst
from .layers import Layer
from .quantizers import Inserter
from .settings import Quantization

_SAMPLES_FOR_HARM = 2


def _for_comparison(recipe: Recipe, reference: Reference) -> Recipe:
    """The model with the compared tensors as its outputs, and with inputs in place of its random nodes."""
    model = copy.deepcopy(recipe.model)
    graph = model.graph
    drawn = [graphs.value_info(name, array.dtype, [None] * array.ndim) for name, array in reference.noise.items()]
    nodes = [node for node in graph.node if reference.noise.keys().isdisjoint(node.output)]
    outputs = [onnx.ValueInfoProto(name=name) for name in reference.expected]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, [*graph.input, *drawn], outputs))
    return dataclasses.replace(recipe, model=model)


class Search:
    """`flops` is the work of the layers that read each activation."""

    def __init__(
        self,
        recipe: Recipe,
        layers: list[Layer],
        quantization: Quantization,
        dtype: DType,
        references: Sequence[Reference],
        flops: Mapping[str, float],
        progress: Progress | None,
    ) -> None:
        inserter = Inserter(recipe, quantization, dtype, switched=True)
        self._recipe = _for_comparison(inserter.insert(layers), references[0])
        self._switches = inserter.switches
        self._references, self._flops, self._progress = list(references), flops, progress
        self._engine: Runner | None = None
        self._trials: dict[tuple[frozenset[str], Reference], dict[str, Distance]] = {}
        self.harm: dict[str, float] = {}
        """The error that each activation's layers cause alone."""

    def _trial(self, unquantized: Collection[str], reference: Reference) -> dict[str, Distance]:
        key = frozenset(unquantized), reference
        if key not in self._trials:
            assert self._engine is not None
            switches = {switch: np.array(name not in key[0]) for name, switch in self._switches.items()}
            self._trials[key] = reference.distances(self._engine.run(reference.inputs | reference.noise | switches))
        return self._trials[key]

    def _holds(self, unquantized: Collection[str], limit: float) -> bool:
        # Independent errors add as squares. That estimate is smooth, where a trial may pass by luck.
        if math.hypot(*(harm for name, harm in self.harm.items() if name not in unquantized)) > limit:
            return False
        return all(largest_error(self._trial(unquantized, reference)) <= limit for reference in self._references)

    def _measure_harm(self) -> None:
        # With the worst samples first, a trial that fails mostly does so on its first run.
        self._references.sort(key=lambda reference: -largest_error(self._trial((), reference)))
        advance = counter(self._progress, "Measuring each layer's harm", len(self._switches))
        for name in self._switches:
            others = self._switches.keys() - {name}
            errors = [largest_error(self._trial(others, one)) for one in self._references[:_SAMPLES_FOR_HARM]]
            self.harm[name] = math.hypot(*errors) / math.sqrt(len(errors))
            advance()

    def _cheapest(self, limit: float) -> list[str]:
        if self._holds((), limit):
            return []
        if not self.harm:
            self._measure_harm()
        # This order removes the most squared error for each FLOP given up.
        ranked = sorted(self.harm, key=lambda name: -self.harm[name] / math.sqrt(max(self._flops[name], 1)))
        count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: self._holds(ranked[:n], limit))
        # The last one taken may do more than was needed, and let the least harmful of the others go back.
        kept = sorted(ranked[:count], key=lambda name: -self.harm[name])
        return kept[: bisect.bisect_left(range(len(kept)), True, key=lambda n: self._holds(kept[:n], limit))]

    def choose(self, limit: float, in_fp32: Callable[[Recipe], Runner]) -> tuple[list[str], dict[str, Distance]]:
        """The activations to leave unquantized so that the error is within the limit, and the distances then."""
        self._engine = in_fp32(self._recipe)
        try:
            kept = self._cheapest(limit)
            return kept, worst(self._trial(kept, reference) for reference in self._references)
        finally:
            self._engine = None  # It holds the weights twice, and the real engine needs the room.
