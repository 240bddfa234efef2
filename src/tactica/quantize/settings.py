"""What an eight-bit build is given, what it decides, and what it reports."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tactica.errors import Error
from tactica.inputs.images import Images

METHODS = ("minmax", "entropy", "percentile")
LARGEST_RANGE = 3e38
OTHER_CHANNELS = "*"


@dataclass(frozen=True)
class Calibration:
    """Where an int8 or fp8 build gets the range of each activation.

    data        an iterable of {input name: array}, which is read once, a folder of .npz or .npy files, or `Images`
    method      "minmax", "entropy" or "percentile"
    percentile  the share of the values, in percent, that the "percentile" method keeps in range
    cache       TensorRT's calibration cache: its bytes, or a path. It is read only if there is no data. With data,
                the path is written.
    ranges      the largest magnitude by tensor name. These come before the data and the cache.
    max_error   the relative error against fp32 that an output may have on the data. Layers are kept in 16 bits until
                it holds. At 0.1, the cosine similarity is at least 0.995.
    """

    data: Iterable[Any] | Images | str | os.PathLike[str] | None = None
    method: str = "minmax"
    percentile: float = 99.99
    cache: bytes | str | os.PathLike[str] | None = None
    ranges: Mapping[str, float] | None = None
    max_error: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in METHODS:
            raise Error(f"unknown calibration method {self.method!r}. Use one of {', '.join(METHODS)}.")
        if not isinstance(self.percentile, numbers.Real) or not 0 < float(self.percentile) <= 100:
            raise Error(f"the percentile is a number above 0 and up to 100, not {self.percentile!r}.")
        if not isinstance(self.max_error, numbers.Real) or not float(self.max_error) > 0:
            raise Error(f"max_error is a relative error above 0, such as 0.1, not {self.max_error!r}.")
        if not isinstance(self.data, (Iterable, Images, os.PathLike, type(None))) or isinstance(self.data, bytes):
            raise Error(f"calibration data is an iterable of inputs or a folder, not {type(self.data).__name__}.")
        if not isinstance(self.cache, (bytes, bytearray, memoryview, str, os.PathLike, type(None))):
            raise Error(f"a calibration cache is bytes or a path, not {type(self.cache).__name__}.")
        if not isinstance(self.ranges, (Mapping, type(None))):
            raise Error(f"calibration ranges are a dict by tensor name, not {type(self.ranges).__name__}.")
        for name, peak in (self.ranges or {}).items():
            if not isinstance(peak, numbers.Real) or not 0 <= float(peak) <= LARGEST_RANGE:
                raise Error(f"the range of {name!r} is its largest magnitude, a finite number from 0, not {peak!r}.")


@dataclass(frozen=True)
class Quantization:
    """What calibration decided, by the name of each activation. An engine file keeps it."""

    ranges: dict[str, float] = field(default_factory=dict)
    """The largest magnitude that the activation can hold."""
    channel_ranges: dict[str, dict[str, float]] = field(default_factory=dict)
    """For a smoothed activation, the range of each outlier channel by its number, and that of `OTHER_CHANNELS`."""
    zero_points: dict[str, int] = field(default_factory=dict)
    """For an activation that is hardly ever negative, the level that stands for zero."""
    unquantized: tuple[str, ...] = ()
    """The activations whose layers stay in 16 bits."""


@dataclass
class CalibrationReport:
    method: str
    ranges: dict[str, float]
    """The largest magnitude of each activation that a quantizable layer reads."""
    samples: int = 0
    """How many the ranges were measured on; 0 where they were all given."""
    compared: int = 0
    """How many the error was measured on."""
    cosine: dict[str, float] = field(default_factory=dict)
    """The similarity of each float output to fp32's, on the sample where it is lowest."""
    relative_error: dict[str, float] = field(default_factory=dict)
    """The norm of the difference over that of fp32's output, on the sample where it is highest."""
    kept_in_16_bits: list[str] = field(default_factory=list)
    """The nodes that are not quantized, so that the outputs hold."""
    harm: dict[str, float] = field(default_factory=dict)
    """The outputs' relative error with one activation alone quantized. It is measured only if all together fail."""
    eight_bit_share: float | None = None
    """The share of the quantizable layers' FLOPs that runs in eight bits. None without data."""

    cache = b""  # With no annotation it is no field, and stays out of the report's JSON.
    """What calibration decided, as TensorRT's calibration cache."""

    def __str__(self) -> str:
        source = f"by {self.method} on {self.samples} samples" if self.samples else "from given ranges"
        parts = [f"{len(self.ranges)} tensors calibrated {source}"]
        if self.kept_in_16_bits:
            share = (
                "" if self.eight_bit_share is None else f", leaving {self.eight_bit_share:.0%} of the FLOPs in eight"
            )
            parts.append(f"16 bits kept for {len(self.kept_in_16_bits)} of the layers{share}")
        errors = [
            f"{name!r} has cosine {cosine:.5f} and relative error {self.relative_error[name]:.2g}"
            for name, cosine in self.cosine.items()
        ]
        parts.append(f"against fp32, {', '.join(errors)}" if errors else "the error against fp32 was not measured")
        return "; ".join(parts)
