"""The magnitudes that a tensor takes, gathered in one pass, and where to clip them."""

from __future__ import annotations

import numpy as np

_BINS = 4096
_LEVELS = 128
_CANDIDATE_STEP = 16
_CHUNK = 1 << 20


class Histogram:
    """Zeros are left out: every scale holds them exactly, and after a Relu they would outweigh all the rest."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._counts = np.zeros(_BINS, np.int64)
        self._width = 0.0

    def add(self, magnitudes: np.ndarray, binned: bool) -> None:
        self.peak = max(self.peak, float(magnitudes.max(initial=0)))
        if not binned or self.peak == 0:
            return
        self._width = self._width or self.peak / _BINS
        while self._width * _BINS < self.peak:  # Merging pairs of bins loses no count.
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), (0, _BINS // 2))
            self._width *= 2
        flat = magnitudes.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            part = flat[start : start + _CHUNK]
            bins = (part[part > 0].astype(np.float64) / self._width).astype(np.intp)
            self._counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)

    def percentile(self, percent: float) -> float:
        totals = np.cumsum(self._counts)
        return self._edge(int(np.searchsorted(totals, totals[-1] * percent / 100)) + 1)

    def entropy(self) -> float:
        """The limit at which 128 levels lose the least information, by Kullback-Leibler divergence."""
        if self.peak == 0:
            return 0.0
        used = int(np.flatnonzero(self._counts)[-1]) + 1
        # With one bin to a level nothing seems lost, however much is clipped, so start at two.
        ends = range(used, 2 * _LEVELS - 1, -_CANDIDATE_STEP)
        return self._edge(min(ends, key=self._divergence, default=used))

    def _edge(self, bins: int) -> float:
        return min(bins * self._width, self.peak)

    def _divergence(self, end: int) -> float:
        kept = self._counts[:end].astype(np.float64)
        clipped = kept.copy()
        clipped[-1] += self._counts[end:].sum()
        level, occupied = np.arange(end) * _LEVELS // end, clipped > 0
        spread = np.bincount(level, kept) / np.maximum(np.bincount(level, occupied), 1)
        # Both are shares of all the values, so that what is clipped counts as lost.
        total = clipped.sum()
        wanted, given = clipped[occupied] / total, np.maximum(spread[level][occupied], 0.5) / total
        return float(np.sum(wanted * np.log(wanted / given)))
