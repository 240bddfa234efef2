"""An engine's steps, told as TensorRT's layers."""

from __future__ import annotations

import json
import zlib
from typing import Any

from tactica.ir.values import Values
from tactica.plan.plan import Buffer, Plan, Segment, Step, nested
from tactica.runtime.binding import choose

from . import _native
from ._base import Sealed, item
from ._context import IExecutionContext
from ._enums import LayerInformationFormat, ProfilingVerbosity
from ._interface import OPT, EngineInterface
from ._logging import reported

_TYPE_NAMES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "float64": "FP64", "float8_e4m3fn": "FP8"}


def _tensor(name: str, buffer: Buffer, sizes: Values | None) -> dict[str, Any]:
    kind = _TYPE_NAMES.get(buffer.dtype.name, buffer.dtype.name.capitalize().replace("Uint", "UInt"))
    dims = sizes.all(buffer.shape) if sizes else [n if isinstance(n, int) else -1 for n in buffer.shape]
    return {"Name": name, "Location": "Device", "Dimensions": list(dims), "Format/Datatype": f"Row major linear {kind}"}


def _name(step: Step) -> str:
    return " + ".join(step.nodes) or step.kind


def _details(plan: Plan, tuned: dict[Segment, Values], has_shapes: bool) -> list[dict[str, Any]]:
    """`tuned` gives the sizes at which tactics are named. They are also shown if the caller has set them."""
    specs = zip((*plan.body.inputs, *plan.body.outputs), (*plan.inputs, *plan.outputs), strict=True)
    names = {buffer: spec.name for buffer, spec in specs}
    layers = []
    for segment in nested(plan.body.items):
        if not isinstance(segment, Segment):
            continue
        own = {*segment.results, *(buffer for buffer, _, _ in segment.lifetimes)}
        sizes = tuned.get(segment)
        for step in segment.steps:
            tactic = (choose(step, sizes) if sizes else step.tactics[0]).name
            tensors = {
                at: _tensor(
                    names.get(at) or plan.buffers[at].name or f"buffer {at}",
                    plan.buffers[at],
                    sizes if has_shapes else None,
                )
                for at in step.buffers
                if at in own or at in segment.reads
            }
            written = step.buffers[: step.written]
            layers.append(
                {
                    "Name": _name(step),
                    "LayerType": step.kind,
                    "Inputs": [tensor for at, tensor in tensors.items() if at not in written],
                    "Outputs": [tensor for at, tensor in tensors.items() if at in written],
                    "TacticName": tactic,
                    "TacticValue": f"0x{zlib.crc32(tactic.encode()):016x}",
                }
            )
    return layers


def _one_line(layer: Any) -> str:
    if isinstance(layer, str):
        return layer
    tensors = {side: [f"{t['Name']} {t['Dimensions']}" for t in layer[side]] for side in ("Inputs", "Outputs")}
    shown = layer | {side: "[" + ", ".join(listed) + "]" for side, listed in tensors.items()}
    return ", ".join(f"{key}: {value}" for key, value in shown.items())


class EngineInspector(Sealed):
    execution_context: IExecutionContext | None = None

    def __init__(self, engine: EngineInterface) -> None:
        self._owner, self._logger = engine, engine._logger

    def _layers(self) -> list[Any]:
        owner, context = self._owner, self.execution_context
        profile = context.active_optimization_profile if context else 0
        known = context._known_shapes() if context else None
        inferred = known or owner._infer(profile, OPT)
        sized = inferred.segments if inferred else []
        plan = sized[0][0] if sized else _native.plan_of(owner._engine, profile)
        if plan is None or owner.profiling_verbosity == ProfilingVerbosity.NONE:
            return []
        if owner.profiling_verbosity != ProfilingVerbosity.DETAILED:
            return list(map(_name, plan.steps()))
        return _details(plan, {segment: sizes for _, segment, sizes in sized}, known is not None)

    @reported("")
    def get_engine_information(self, format: Any) -> str:
        layers, bindings = self._layers(), self._owner._names
        if format == LayerInformationFormat.JSON:
            return json.dumps({"Layers": layers, "Bindings": bindings}, indent=2)
        return "\n".join(["Layers:", *map(_one_line, layers), "", "Bindings:", *bindings, ""])

    @reported("")
    def get_layer_information(self, layer_index: int, format: Any) -> str:
        layer = item(self._layers(), layer_index, "layer")
        return json.dumps(layer, indent=2) if format == LayerInformationFormat.JSON else _one_line(layer)
