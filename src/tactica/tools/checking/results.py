"""What `check` finds, of a model or of an engine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from tactica.ir.interface import Profile, Range
from tactica.onnx_model.graphs import TensorInfo

from ..comparing import Difference
from ..sizing.relations import Relation
from .narrowing import Departure
from .profiles import Verdict

SIMULATED_CARD = "sm_90"
"""Stands in where there is no GPU, and nothing names another."""


@dataclass(frozen=True)
class Run:
    shapes: dict[str, tuple[int, ...]]
    ok: bool
    outputs: tuple[Difference, ...]
    failure: str | None


@dataclass(frozen=True)
class Reduced:
    nodes: tuple[str, ...]
    detail: str
    profile: Profile
    model: onnx.ModelProto = field(repr=False)
    inputs: Mapping[str, Any] = field(repr=False)


@dataclass
class Check:
    ok: bool = False
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    profiles: list[Verdict] = field(default_factory=list)
    proposed_profile: dict[str, Range] | None = None
    device: str | None = None
    simulated: str | None = None
    reference: str | None = None
    tolerance: float | None = None
    runs: list[Run] = field(default_factory=list)
    departure: Departure | None = None
    pins: dict[str, str] = field(default_factory=dict)
    """The pins that cure an engine's departure."""
    reduced: Reduced | None = None
