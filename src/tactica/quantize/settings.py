"""What an eight-bit build is given, what it reports, and TensorRT's calibration cache."""

from __future__ import annotations

import math
import numbers
import os
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tactica.errors import Error
from tactica.inputs.images import Images
from tactica.text import decode_text

_CACHE_NAMES = {"minmax": "MinMaxCalibration", "entropy": "EntropyCalibration2", "percentile": "LegacyCalibration"}
_CACHE_VERSION = 101600
_INT8_STEPS = 127
_LARGEST_RANGE = 3e38


@dataclass(frozen=True)
class Calibration:
    """Where an int8 or fp8 build gets the range of each activation.

    data        an iterable of {input name: array}, which is read once, a folder of .npz or .npy files, or `Images`
    method      "minmax", "entropy" or "percentile"
    percentile  the share of the values, in percent, that the "percentile" method keeps in range
    cache       TensorRT's calibration cache: its bytes, or a path, which is read if it exists and else written
    ranges      the largest magnitude by tensor name. These come first, then the cache, then the data.
    """

    data: Iterable[Any] | Images | str | os.PathLike[str] | None = None
    method: str = "minmax"
    percentile: float = 99.99
    cache: bytes | str | os.PathLike[str] | None = None
    ranges: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in _CACHE_NAMES:
            raise Error(f"unknown calibration method {self.method!r}. Use one of {', '.join(_CACHE_NAMES)}.")
        if not isinstance(self.percentile, numbers.Real) or not 0 < float(self.percentile) <= 100:
            raise Error(f"the percentile is a number above 0 and up to 100, not {self.percentile!r}.")
        if not isinstance(self.data, (Iterable, Images, os.PathLike, type(None))) or isinstance(self.data, bytes):
            raise Error(f"calibration data is an iterable of inputs or a folder, not {type(self.data).__name__}.")
        if not isinstance(self.cache, (bytes, bytearray, memoryview, str, os.PathLike, type(None))):
            raise Error(f"a calibration cache is bytes or a path, not {type(self.cache).__name__}.")
        if not isinstance(self.ranges, (Mapping, type(None))):
            raise Error(f"calibration ranges are a dict by tensor name, not {type(self.ranges).__name__}.")
        for name, peak in (self.ranges or {}).items():
            if not isinstance(peak, numbers.Real) or not 0 <= float(peak) <= _LARGEST_RANGE:
                raise Error(f"the range of {name!r} is its largest magnitude, a finite number from 0, not {peak!r}.")


@dataclass
class CalibrationReport:
    method: str
    ranges: dict[str, float]
    """The largest magnitude that each quantized activation can hold."""
    samples: int = 0
    """How many the ranges were measured on; 0 where they were all given."""
    compared: int = 0
    """How many the error was measured on."""
    cosine: dict[str, float] = field(default_factory=dict)
    """The similarity of each float output to fp32's, on the sample where it is lowest."""
    relative_error: dict[str, float] = field(default_factory=dict)
    """The length of the difference over that of fp32's output, on the sample where it is highest."""

    @property
    def cache(self) -> bytes:
        """The ranges as TensorRT's calibration cache. It cannot hold a name with a line break."""
        scales = ((name, struct.pack(">f", peak / _INT8_STEPS).hex()) for name, peak in self.ranges.items())
        lines = [f"{name}: {scale}\n" for name, scale in scales if not {"\n", "\r"} & set(name)]
        return "".join([f"TRT-{_CACHE_VERSION}-{_CACHE_NAMES[self.method]}\n", *lines]).encode()

    def __str__(self) -> str:
        source = f"by {self.method} on {self.samples} samples" if self.samples else "from given ranges"
        errors = [
            f"{name!r} has cosine {cosine:.5f} and relative error {self.relative_error[name]:.2g}"
            for name, cosine in self.cosine.items()
        ]
        against = f"against fp32, {', '.join(errors)}" if errors else "the error against fp32 was not measured"
        return f"{len(self.ranges)} tensors calibrated {source}; {against}"


def as_cached(peak: float) -> float:
    """A range with no more digits than the cache keeps, so that a build from the cache is the same build."""
    return float(struct.unpack(">f", struct.pack(">f", peak / _INT8_STEPS))[0]) * _INT8_STEPS


def parse_cache(content: bytes, label: str) -> tuple[str | None, dict[str, float]]:
    """The method, if it is a known one, and the ranges."""
    header, *lines = re.split(r"\r\n?|\n", decode_text(content).rstrip("\0"))
    remedy = "Remove it and calibrate again with data."
    if not header.startswith("TRT-"):
        raise Error(f"{label} is no calibration cache: its first line does not start with 'TRT-'. {remedy}")
    ranges = {}
    for number, line in enumerate(lines, 2):
        if not line.strip():
            continue
        name, colon, digits = line.rpartition(":")
        # TensorRT writes a scale of zero as one digit. Any other short one is a file that was cut.
        if not colon or not re.fullmatch(r"0|[0-9a-fA-F]{8}", digits.strip()):
            raise Error(f"line {number} of {label} is not a name, a colon and 8 hex digits: {line[:80]!r}. {remedy}")
        (scale,) = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))
        if scale < 0 or math.isnan(scale):
            raise Error(f"line {number} of {label} gives {name[:80]!r} the scale {scale}. {remedy}")
        # Masks have infinite ranges, which no product can use.
        ranges[name] = scale * _INT8_STEPS if scale * _INT8_STEPS <= _LARGEST_RANGE else 0.0
    algorithm = header.strip().rpartition("-")[2]
    return next((method for method, known in _CACHE_NAMES.items() if algorithm[:6] == known[:6]), None), ranges
