"""TensorRT's calibration cache, with lines of the same form for what else calibration decides.

    TRT-101600-MinMaxCalibration
    images: 3c010204

Each line is a tensor's name and the float32 bits of its range over 127. Names that no layer reads are skipped.

    NAME [channel 7], NAME [channel *]   the range of one channel, and of all the others
    NAME [zero point]                    the zero point plus 128, as an integer
    NAME [not int8], NAME [not fp8]      no value: the layers that read it stay in 16 bits
    [weights]                            a checksum of the weights on which the ranges depend
"""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tactica.errors import Error, log, os_errors
from tactica.runtime.files import read_if_present, replacing
from tactica.text import decode_text

from .settings import LARGEST_RANGE, OTHER_CHANNELS, Quantization

_ALGORITHMS = {"minmax": "MinMaxCalibration", "entropy": "EntropyCalibration2", "percentile": "LegacyCalibration"}
_VERSION = 101600
_INT8_STEPS = 127
_WEIGHTS = "[weights]"
_DETAIL = re.compile(r"(.*) \[(?:channel (\d+|\*)|not (int8|fp8)|(zero point))\]")
_REMEDY = "Remove it and calibrate again with data."


def _digits(peak: float) -> str:
    return struct.pack(">f", peak / _INT8_STEPS).hex()


def _range(digits: str) -> float:
    return float(struct.unpack(">f", bytes.fromhex(digits))[0]) * _INT8_STEPS


def as_cached(peak: float) -> float:
    """A range with no more digits than the cache keeps, so that a build from the cache is the same build."""
    return _range(_digits(peak))


def encode(method: str, quantization: Quantization, precision: str, checksum: int | None) -> bytes:
    """`checksum` is that of the weights on which the ranges depend. A name with a line break is left out."""
    lines = {name: _digits(peak) for name, peak in quantization.ranges.items()}
    for name, limits in quantization.channel_ranges.items():
        lines |= {f"{name} [channel {channel}]": _digits(peak) for channel, peak in limits.items()}
    lines |= {f"{name} [zero point]": f"{zero + 128:08x}" for name, zero in quantization.zero_points.items()}
    lines |= {f"{name} [not {precision}]": _digits(_INT8_STEPS) for name in quantization.unquantized}
    if checksum is not None:
        lines[_WEIGHTS] = f"{checksum:08x}"
    body = (f"{name}: {digits}\n" for name, digits in lines.items() if not {"\n", "\r"} & set(name))
    return "".join([f"TRT-{_VERSION}-{_ALGORITHMS[method]}\n", *body]).encode()


@dataclass(frozen=True)
class Cache:
    label: str
    method: str | None
    lines: dict[str, str]
    """Eight hex digits, by name."""

    def quantization(self, activations: Collection[str], precision: str, checksum: int | None) -> Quantization:
        if checksum is not None and int(self.lines.get(_WEIGHTS, f"{checksum:x}"), 16) != checksum:
            raise Error(f"{self.label} was calibrated with other weights, so its ranges are stale. Give data instead.")
        ranges, zero_points, unquantized = {}, {}, []
        channels: dict[str, dict[str, float]] = {}
        for name, digits in self.lines.items():
            peak, detail = _range(digits), _DETAIL.fullmatch(name)
            if name in activations:
                ranges[name] = peak if peak <= LARGEST_RANGE else 0.0  # A mask's range is infinite, and of no use.
            elif detail and detail[1] in activations:
                if detail[3] == precision:
                    unquantized.append(detail[1])
                elif detail[2] and precision == "int8":
                    channels.setdefault(detail[1], {})[detail[2]] = peak
                elif detail[4] and precision == "int8":
                    zero_points[detail[1]] = min(int(digits, 16) - 128, 0)
        if cut := [name for name, limits in channels.items() if OTHER_CHANNELS not in limits]:
            raise Error(f"{self.label} lacks the line '{cut[0]} [channel {OTHER_CHANNELS}]'. {_REMEDY}")
        return Quantization(ranges, channels, zero_points, tuple(unquantized))

    def is_only_for(self, activations: Collection[str]) -> bool:
        """Whether a new calibration of these activations leaves none of its lines unreplaced."""
        names = (detail[1] if (detail := _DETAIL.fullmatch(name)) else name for name in self.lines)
        return all(name == _WEIGHTS or name in activations for name in names)


def _parse(content: bytes, label: str) -> Cache:
    header, *rest = re.split(r"\r\n?|\n", decode_text(content).rstrip("\0"))
    if not header.startswith("TRT-"):
        raise Error(f"{label} is no calibration cache: its first line does not start with 'TRT-'. {_REMEDY}")
    lines = {}
    for number, line in enumerate(rest, 2):
        if not line.strip():
            continue
        name, colon, digits = line.rpartition(":")
        # TensorRT writes a scale of zero as one digit. Any other short one is a file that was cut.
        if not colon or not re.fullmatch(r"0|[0-9a-fA-F]{8}", digits.strip()):
            raise Error(f"line {number} of {label} is not a name, a colon and 8 hex digits: {line[:80]!r}. {_REMEDY}")
        lines[name] = digits.strip().zfill(8)
        if (scale := _range(lines[name]) / _INT8_STEPS) < 0 or math.isnan(scale):
            raise Error(f"line {number} of {label} gives {name[:80]!r} the scale {scale}. {_REMEDY}")
    algorithm = header.strip().rpartition("-")[2]
    return Cache(
        label, next((method for method, name in _ALGORITHMS.items() if algorithm[:6] == name[:6]), None), lines
    )


def read(source: bytes | str | os.PathLike[str] | None) -> Cache | None:
    """None if it is missing or empty."""
    if not isinstance(source, (str, os.PathLike)):
        return _parse(bytes(source), "the calibration cache") if source else None
    content = read_if_present(source, f"the calibration cache {os.fspath(source)!r}")
    return _parse(content, repr(os.fspath(source))) if content else None


def write(path: str | os.PathLike[str], content: bytes, activations: Collection[str]) -> None:
    """A cache that also has other tensors, as TensorRT's or another model's does, could not be made again here."""
    if (old := read(path)) and not old.is_only_for(activations):
        log.warning("%s has ranges of other tensors, so it is neither used nor replaced. The data is used.", old.label)
        return
    label = f"the calibration cache {os.fspath(path)!r}"
    with os_errors(f"cannot write {label}"), replacing(Path(path).expanduser()) as file:
        file.write(content)
