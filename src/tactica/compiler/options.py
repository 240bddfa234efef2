"""The settings of a build that an engine file keeps, so that it can be built again for another device."""

from __future__ import annotations

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

from tactica.errors import Error
from tactica.ir.interface import DimRange, Profile, Range
from tactica.ir.state import State
from tactica.quantize.settings import Quantization

from .pins import checked_pins

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
MAX_EFFORT = 5


def _is_count(value: Any, most: float) -> bool:
    return value is None or (hasattr(value, "__index__") and not isinstance(value, bool) and 0 <= value <= most)


@dataclass(frozen=True)
class Options:
    """A new field needs a default that means what engines without it meant."""

    profiles: tuple[Profile, ...]
    precision: str = "tf32"
    workspace: int | None = None
    effort: int | None = None
    pins: tuple[tuple[str, str], ...] = ()
    large_tensors: tuple[str, ...] = ()
    large_nodes: tuple[str, ...] = ()
    """With `large_tensors`, what real inputs showed to need float32."""
    all_large: bool = False
    """Whether every tensor is taken to be large, after an overflow that could not be traced to one."""
    nonfinite: bool = False
    """Whether a run has met an infinity or NaN where a pass had assumed that there is none."""
    plugins: dict[str, str] = dataclasses.field(default_factory=dict)
    """The module of each plugin that the model uses, by "domain::Op"."""
    ranges: dict[str, float] = dataclasses.field(default_factory=dict)
    channel_ranges: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    zero_points: dict[str, int] = dataclasses.field(default_factory=dict)
    unquantized: tuple[str, ...] = ()
    """With the three before it, the fields of a `Quantization`."""
    fuse: bool = True
    simulate: str | None = None
    """The card whose types and rounding a plan for the CPU has."""
    state: State | None = None
    tf32: bool = True

    @property
    def quantization(self) -> Quantization:
        return Quantization(self.ranges, self.channel_ranges, self.zero_points, self.unquantized)

    def quantized(self, quantization: Quantization) -> Options:
        return dataclasses.replace(self, **vars(quantization))

    @property
    def storage(self) -> str:
        """The precision of all that is not an 8-bit GEMM or convolution."""
        return "fp16" if self.precision in ("int8", "fp8") else self.precision

    @property
    def uses_tf32(self) -> bool:
        """Whether a GEMM of float32 that no pin decides may round its operands."""
        return self.tf32 and self.precision != "fp32"

    @property
    def uses_fp16(self) -> bool:
        return "fp16" in (self.storage, *dict(self.pins).values())

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise Error(f"unknown precision {self.precision!r}. Use one of {', '.join(PRECISIONS)}.")
        if not _is_count(self.workspace, float("inf")):
            raise Error(f"the workspace is a whole number of bytes, at least 0, not {self.workspace!r}.")
        if not _is_count(self.effort, MAX_EFFORT):
            raise Error(f"the effort is a whole number from 0 to {MAX_EFFORT}, not {self.effort!r}.")
        for name in ("workspace", "effort"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, operator.index(getattr(self, name)))
        object.__setattr__(self, "pins", checked_pins(self.pins))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Options:
        """Raises ValueError, TypeError, LookupError or AttributeError for what no build would have written."""
        profiles = tuple(map(_profile, stored["profiles"]))
        if not profiles:
            raise ValueError("there is no profile")
        return cls(
            profiles,
            **{name: stored[name] for name in ("precision", "workspace", "effort", "pins") if name in stored},
            nonfinite=bool(stored.get("nonfinite")),
            all_large=bool(stored.get("all_large")),
            large_tensors=tuple(map(str, stored.get("large_tensors", ()))),
            large_nodes=tuple(map(str, stored.get("large_nodes", ()))),
            plugins={name: str(module) for name, module in stored.get("plugins", {}).items()},
            ranges={name: float(limit) for name, limit in stored.get("ranges", {}).items()},
            channel_ranges={
                name: {channel: float(limit) for channel, limit in limits.items()}
                for name, limits in stored.get("channel_ranges", {}).items()
            },
            zero_points={name: int(level) for name, level in stored.get("zero_points", {}).items()},
            unquantized=tuple(map(str, stored.get("unquantized", ()))),
            fuse=bool(stored.get("fuse", True)),
            tf32=bool(stored.get("tf32", True)),
            simulate=stored.get("simulate"),
            state=State.from_json(stored["state"]) if stored.get("state") else None,
        )


def _profile(stored: dict[str, Any]) -> Profile:
    usual = {name: tuple(map(operator.index, shape)) for name, shape in stored.get("usual", {}).items()}
    shapes, values = ({name: _range(three) for name, three in stored[key].items()} for key in ("shapes", "values"))
    dims = {name: tuple(three and _dim(*three) for three in axes) for name, axes in stored.get("dims", {}).items()}
    return Profile(shapes, values, dims, usual)


def _dim(low: int, best: int, high: int) -> DimRange:
    if not 0 <= operator.index(low) <= operator.index(best) <= operator.index(high):
        raise ValueError("the range of a dim is out of order")
    return low, best, high


def _range(three: Any) -> Range:
    low, best, high = (tuple(map(operator.index, point)) for point in three)
    if not all(a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
        raise ValueError("a range is out of order")
    return low, best, high
