"""Gives an activation's outlier channels ranges of their own, as in SmoothQuant.

A transformer has a few channels that are many times larger than the rest. With one range, they leave the rest only a
few of int8's levels. So the quantizer divides each channel by its own range, and the weights take up the factors.
"""

from __future__ import annotations

import numpy as np

from tactica.ir.dtypes import I8
from tactica.onnx_model.graphs import Array

from .layers import Layer
from .settings import OTHER_CHANNELS

HEADROOM = 1.25
"""A channel's peak rests on fewer values than the tensor's, so new inputs exceed it more often."""
_ONE_OFF = 1.5
"""A peak this many times that of any other batch item is chance, and could fall on any channel next time."""
_MAX_RATIO = 64
_MIN_GAIN = 1.5
"""Smoothing adds a load to an epilogue, so it must divide the noise power by this much."""


class ChannelStatistics:
    def __init__(self, channels: int, axis: int) -> None:
        self._axis = axis
        self._peaks = np.zeros((2, channels), np.float32)
        """Each channel's second highest and highest peak, of different batch items."""
        self._energy = np.zeros(channels)
        self._count = 0

    def add(self, magnitudes: Array) -> None:
        if not magnitudes.size:
            return
        by_channel = np.moveaxis(magnitudes, self._axis, -1)
        items = by_channel.reshape(len(by_channel) if by_channel.ndim > 1 else 1, -1, len(self._energy))
        self._peaks = np.partition(np.concatenate([self._peaks, items.max(1)]), -2, axis=0)[-2:]
        self._energy += np.einsum("irc,irc->c", items, items, dtype=np.float64)
        self._count += items.shape[0] * items.shape[1]

    def channel_ranges(self, readers: list[Layer], levels: int) -> tuple[float, dict[str, float]] | None:
        """The tensor's range and its channels', or None if one range serves about as well.

        `levels` is how many of them a range spans.
        """
        second, peaks = self._peaks.astype(np.float64)
        top = float(peaks.max())
        if top == 0:
            return None
        one_offs = peaks[peaks > _ONE_OFF * second].max(initial=0)
        lowest = max(one_offs, _ONE_OFF * np.median(peaks[peaks > 0]), top / _MAX_RATIO)
        if lowest**2 * _MIN_GAIN > top**2:
            return None
        # The ordinary channels share one range, the floor. A lower one helps the activation and hurts the weights.
        floors = np.geomspace(lowest, top, 2 + int(2 * np.log2(top / lowest)))
        own = np.minimum(HEADROOM * peaks, top)
        candidates = np.maximum(own, floors[:, None])
        noise = np.sum([self._noise(layer, candidates, floors, own > lowest, levels) for layer in readers], axis=0)
        best = int(np.argmin(noise))
        if not noise[best] * _MIN_GAIN <= noise[-1]:
            return None
        outliers = {str(channel): float(own[channel]) for channel in np.flatnonzero(own > floors[best])}
        return top, {OTHER_CHANNELS: float(floors[best]), **outliers}

    def _noise(self, layer: Layer, candidates: Array, floors: Array, is_outlier: Array, levels: int) -> Array:
        """The power that rounding adds to a layer's output, for each row of channel ranges, up to a common factor."""
        weight = np.abs(np.moveaxis(layer.weight, layer.filter_axis, 0).astype(np.float32))
        weight = weight.reshape(len(weight), layer.channels, -1)
        from_activation = candidates**2 @ np.einsum("nct,nct->c", weight, weight, dtype=np.float64)
        largest = weight.max(2)
        ordinary, outliers = largest.max(1, where=~is_outlier, initial=0), largest[:, is_outlier]
        weight_ranges = [
            np.maximum(ordinary * floor, (outliers * ranges[is_outlier]).max(1, initial=0))
            for floor, ranges in zip(floors, candidates, strict=True)
        ]
        power = (self._energy / self._count / candidates**2).sum(1) * weight.shape[2]
        noise: Array = from_activation / levels**2 + power * np.square(weight_ranges).sum(1) / I8.largest**2
        return noise
