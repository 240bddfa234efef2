"""A range holds only for the weights that it was measured with."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from tactica.ir import dtypes
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe

from .comparison import reached
from .layers import Layer, find_layers
from .settings import Quantization

_POSITIVE_FLOATS = 1 << 30
"""Below it, a checksum is the bits of a valid scale, as every line of a cache must be."""


def checksum(recipe: Recipe, layers: Sequence[Layer]) -> int | None:
    """Of the float weights on which the layers' inputs depend, if there are any.

    It is a plain sum of their bits, so that another export, with other names or transposed weights, has the same.
    """
    nodes = graphs.in_order(recipe.model.graph.node, (layer.activation for layer in layers))
    arrays = [recipe.weights[name] for name in {n for node in nodes for n in graphs.reads(node)} & {*recipe.weights}]
    floats = [x for x in arrays if x.size > 1 and (dtype := dtypes.from_numpy(x.dtype)) and dtype.is_float]
    total = sum(int(x.view(f"u{x.itemsize}").sum(dtype=np.uint64)) for x in floats)
    return total % (_POSITIVE_FLOATS - 35) if floats else None  # A prime, so that the exponents' bits count too.


def without_stale_ranges(quantization: Quantization, recipe: Recipe, changed: Collection[str]) -> Quantization:
    """With those layers in 16 bits whose ranges, or whose smoothing, rest on a changed weight."""
    affected = reached(graphs.in_order(recipe.model.graph.node), changed)
    smoothed = quantization.channel_ranges
    affected.update(x.activation for x in find_layers(recipe) if x.weight_name in changed and x.activation in smoothed)
    unquantized = tuple(name for name in quantization.ranges if name in affected or name in quantization.unquantized)
    return dataclasses.replace(quantization, unquantized=unquantized)
