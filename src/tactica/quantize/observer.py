"""Chooses how one activation is quantized, from the values that it takes on the samples."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tactica.onnx_model.graphs import Array

from .histogram import Histogram
from .layers import Layer, shared_channel_axis
from .settings import Calibration
from .smoothing import HEADROOM, ChannelStatistics

_ONE_SIDED = 0.25
"""The most that the negative values may reach, as a share of the range, for a zero point to be worth its cost."""


class Ranges(NamedTuple):
    peak: float
    channels: dict[str, float]
    zero_point: int


class Observer:
    """fp8 has an exponent, so it needs neither smoothing nor a zero point."""

    def __init__(self, readers: list[Layer], settings: Calibration, is_int8: bool) -> None:
        self._readers, self._settings, self._histogram = readers, settings, Histogram()
        axis = shared_channel_axis(readers) if is_int8 else None
        self._channels = None if axis is None else ChannelStatistics(readers[0].channels, axis)
        # A convolution pads with zeros, so a zero point would need a correction for each pixel.
        self._may_shift = is_int8 and all(layer.weight.ndim == 2 for layer in readers)
        self._negative_peak = 0.0
        self.elements = 0

    def add(self, values: Array) -> None:
        magnitudes = np.abs(values)
        self.elements += values.size
        self._negative_peak = max(self._negative_peak, -float(values.min(initial=0)))
        self._histogram.add(magnitudes, self._settings.method != "minmax")
        if self._channels:
            self._channels.add(magnitudes)

    def _zero_point(self, smallest_range: float) -> int:
        """After GELU or ReLU, the levels below zero would go to waste. Using them halves the step."""
        share = HEADROOM * self._negative_peak / smallest_range if smallest_range else math.inf
        return math.ceil((127 * share - 128) / (1 + share)) if self._may_shift and share <= _ONE_SIDED else 0

    def ranges(self) -> Ranges:
        """Outlier channels are signal, so an activation that is smoothed is not clipped, whatever the method."""
        histogram, method = self._histogram, self._settings.method
        levels = 127 - self._zero_point(histogram.peak)
        if smoothed := self._channels and self._channels.channel_ranges(self._readers, levels):
            peak, channels = smoothed
            return Ranges(peak, channels, self._zero_point(min(channels.values())))
        if method == "percentile":
            peak = histogram.percentile(self._settings.percentile)
        else:
            peak = histogram.entropy() if method == "entropy" else histogram.peak
        return Ranges(peak, {}, self._zero_point(peak))
