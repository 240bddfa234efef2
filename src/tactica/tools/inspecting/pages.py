"""Writes the page. Whatever comes from a model goes in as JSON, which the script shows only as text."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from tactica.onnx_model.graphs import TensorInfo
from tactica.text import format_bytes

from . import wording
from .engines import EngineView, PlanView, Step
from .models import ModelView
from .wording import tensor_text, time_text


def _box(role: str, title: str, note: str, after: Iterable[int], details: Any, **more: Any) -> dict[str, Any]:
    shown = [[label, lines] for label, lines in details if lines]
    return {"role": role, "title": title, "note": note, "after": sorted(set(after)), "details": shown, **more}


def _shape(tensors: Sequence[TensorInfo]) -> str:
    """Of the first, as a box shows it."""
    shape = tensors[0].shape if tensors else None
    return "" if shape is None else " \u00d7 ".join(map(str, shape)) or "scalar"


def _io_box(role: str, tensor: TensorInfo, after: Iterable[int] = ()) -> dict[str, Any]:
    details = [(role.capitalize(), [tensor_text(tensor)])]
    return _box(role, tensor.name, "", after, details, rows=[[tensor.form, ""]], weight=None)


def _model_graph(view: ModelView) -> dict[str, Any]:
    boxes = [_io_box("input", tensor) for tensor in view.inputs]
    places = {tensor.name: at for at, tensor in enumerate(view.inputs)}
    weights = {weight.name: weight.bytes for weight in view.weights}
    constants = [node for node in view.nodes if node.operator == "Constant"]
    values = {n.outputs[0].name: next(iter(n.attributes.values()), "") for n in constants if n.outputs}
    for node in (node for node in view.nodes if node.operator != "Constant"):
        held = sum(weights.get(tensor.name, 0) for tensor in node.inputs)
        details = [
            ("Node", [node.name]),
            ("Inputs", [f"{t.name}: {values[t.name]}" if t.name in values else tensor_text(t) for t in node.inputs]),
            ("Outputs", list(map(tensor_text, node.outputs))),
            ("Attributes", [f"{name} = {value}" for name, value in node.attributes.items()]),
        ]
        after = [places[tensor.name] for tensor in node.inputs if tensor.name in places]
        places.update((tensor.name, len(boxes)) for tensor in node.outputs)
        note = format_bytes(held) if held >= 1024 else ""
        shown = {"rows": [["", node.name]], "shape": _shape(node.outputs)}
        boxes.append(_box("node", node.operator, note, after, details, weight=held, **shown))
    boxes += [_io_box("output", t, [places[t.name]] if t.name in places else []) for t in view.outputs]
    return {
        "title": "model",
        "measure": "bytes of weights",
        "ranking": "Most weights",
        "facts": [],
        "boxes": boxes,
        "elsewhere": [[node.operator, node.name] for node in constants],
        "why_elsewhere": "a constant, shown with the nodes that read it",
    }


def _step_details(step: Step, total: float | None, operators: dict[str, str]) -> list[tuple[str, list[str]]]:
    share = f", {step.ms / total:.1%} of the whole" if step.ms and total and step.when.startswith("every") else ""
    figures = {"written": step.output_bytes, "moved": step.moved_bytes, "of scratch": step.scratch_bytes}
    return [
        ("Step", [f"{step.kind} in {step.precision}" if step.precision else step.kind, step.when]),
        ("Time", [time_text(step.ms) + share] if step.ms is not None else []),
        ("Tactic", [step.tactic + (f": {time_text(step.tuned_ms)} when tuned" if step.tuned_ms else "")]),
        ("It beat", [f"{candidate.tactic}: {time_text(candidate.ms) or 'failed'}" for candidate in step.beaten]),
        ("At other shapes", step.other_tactics),
        ("Fused nodes", [f"{name} ({operators[name]})" if name in operators else name for name in step.nodes]),
        ("Memory", [f"{format_bytes(count)} {what}" for what, count in figures.items() if count]),
        ("Arithmetic", [f"{step.flops:,} operations"] if step.flops else []),
        ("Reads", list(map(tensor_text, step.inputs))),
        ("Writes", list(map(tensor_text, step.outputs))),
    ]


def _plan_graph(view: EngineView, title: str, plan: PlanView) -> dict[str, Any]:
    boxes, first = [_io_box("input", tensor) for tensor in view.inputs], len(view.inputs)
    inputs = {tensor.name: at for at, tensor in enumerate(view.inputs)}
    order = {name: at for at, name in enumerate(view.operators)}
    for step in plan.steps:
        after = [*(first + at for at in step.after), *(inputs[t.name] for t in step.inputs if t.name in inputs)]
        weight = (step.ms if plan.times_from else step.moved_bytes) if step.when.startswith("every") else None
        note = time_text(weight) if plan.times_from else format_bytes(weight) if weight else ""
        rows = [[view.operators.get(name, ""), name] for name in sorted(step.nodes, key=lambda n: order.get(n, 0))]
        details = _step_details(step, plan.ms, view.operators)
        name = " \u00b7 ".join(filter(None, (step.kind, step.precision)))
        shown = {"rows": rows, "shape": _shape(step.outputs), "name": step.name}
        boxes.append(_box("node", name, note, after, details, weight=weight, **shown))
    boxes += [_io_box("output", t, (first + at for at in plan.results.get(t.name, ()))) for t in view.outputs]
    in_steps = {name for step in plan.steps for name in step.nodes}
    return {
        "title": title,
        "measure": "time" if plan.times_from else "bytes moved (no step was timed)",
        "ranking": "Slowest steps" if plan.times_from else "Most bytes moved",
        "facts": list(wording.plan_facts(plan)),
        "boxes": boxes,
        "elsewhere": [[operator, name] for name, operator in view.operators.items() if name not in in_steps],
        "why_elsewhere": "costs no step: a view, a constant, or worked out at load or on the host",
    }


def _graphs(view: ModelView | EngineView) -> Sequence[dict[str, Any]]:
    if isinstance(view, ModelView):
        return [_model_graph(view)]
    plans = [(f"{t.architecture}, profile {plan.profile}", plan) for t in view.targets for plan in t.plans]
    return [_plan_graph(view, title, plan) for title, plan in plans]


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(view: ModelView | EngineView, title: str) -> str:
    folder = resources.files(__package__).joinpath("page")
    parts = {name: folder.joinpath(name).read_text("utf-8") for name in ("style.css", "dagre.min.js")}
    parts["script"] = "\n".join(folder.joinpath(name).read_text("utf-8") for name in ("layout.js", "viewer.js"))
    facts = [pair for pair in (*wording.facts(view), ("Notes", view.notes)) if pair[1]]
    data = json.dumps({"title": title, "facts": facts, "graphs": _graphs(view)}, separators=(",", ":"))
    # The browser is told to run these scripts and no others, and to fetch nothing.
    scripts = " ".join(_digest(parts[name]) for name in ("dagre.min.js", "script"))
    parts["policy"] = f"default-src 'none'; script-src {scripts}; style-src {_digest(parts['style.css'])}"
    parts["data"] = data.replace("<", "\\u003c")
    return re.sub(r"\{\{([\w.]+)\}\}", lambda found: parts[found[1]], folder.joinpath("page.html").read_text("utf-8"))
