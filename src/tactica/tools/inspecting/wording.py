"""The words that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterator

from tactica.ir.constraints import format_shape
from tactica.onnx_model.graphs import TensorInfo
from tactica.text import format_bytes, profile_lines, state_lines

from .engines import EngineView, PlanView, Target
from .models import ModelView


def time_text(ms: float | None) -> str:
    return "" if ms is None else f"{ms * 1e3:.1f} us" if ms < 1 else f"{ms:.2f} ms"


def tensor_text(tensor: TensorInfo) -> str:
    return f"{tensor.name}: {tensor.form}" if tensor.name else tensor.form


def facts(view: ModelView | EngineView) -> Iterator[tuple[str, list[str]]]:
    """Each label, with its lines."""
    yield "Inputs", list(map(tensor_text, view.inputs))
    yield "Outputs", list(map(tensor_text, view.outputs))
    if isinstance(view, ModelView):
        yield "Made by", [f"{view.producer or 'an unnamed tool'}, IR version {view.ir_version}"]
        yield "Opsets", [", ".join(f"{domain} {version}" for domain, version in view.opsets.items())]
        counts = ", ".join(f"{count} {name}" for name, count in view.operators.items())
        yield "Operators", [f"{sum(view.operators.values())} nodes: {counts}"]
        yield "Unknown", [f"{', '.join(view.unknown_operators)}: tactica needs a plugin"] * bool(view.unknown_operators)
        yield "Weights", [f"{len(view.weights)} tensors, {view.parameters:,} values, {format_bytes(view.weight_bytes)}"]
        yield "Metadata", [f"{key}: {value[:100]}{'...' * (len(value) > 100)}" for key, value in view.metadata.items()]
        return
    yield "State", state_lines(view.state, view.capacity)
    for at, profile in enumerate(view.profiles):
        yield f"Profile {at}", profile_lines(profile, format_shape) or ["any shapes that the model takes"]
    limit = "no limit on the workspace" if view.workspace is None else f"a workspace of {format_bytes(view.workspace)}"
    yield "Built with", [f"precision {view.precision}, TF32 {'allowed' if view.tf32 else 'off'}, {limit}"]
    yield "Targets", [f"{t.architecture}: {_tuning(t)}" for t in view.targets]
    yield "File", [format_bytes(view.file_bytes)]


def _tuning(target: Target) -> str:
    calls = f", calls {' and '.join(target.libraries)}" if target.libraries else ""
    return (f"tuned on {target.tuned_on}" if target.tuned_on else "not tuned") + calls


def plan_facts(plan: PlanView) -> Iterator[tuple[str, list[str]]]:
    fused = sum(len(step.nodes) > 1 for step in plan.steps)
    yield "At", [", ".join(f"{name} {format_shape(shape)}" for name, shape in plan.shapes.items()) or "any shapes"]
    yield "Steps", [f"{len(plan.steps)}, of which {fused} fuse several nodes; {plan.steps_at_load} more at load"]
    timed = f"{time_text(plan.ms)}, the sum of the steps' own times, from {plan.times_from}"
    yield "Time", [timed if plan.times_from else "not measured: it was not tuned, and was not run here (--measure)"]
    yield "Memory", [f"{format_bytes(plan.weight_bytes)} of weights, {format_bytes(plan.arena_bytes)} of arena"]
