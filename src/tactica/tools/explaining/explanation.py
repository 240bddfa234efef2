"""`explain`."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import onnx

import tactica
from tactica.errors import Error, ShapeError, os_errors
from tactica.onnx_model import graphs, model_files, signature

from ..checking import profiles as profiling
from ..sizing import typed
from ..sizing.relations import Relations
from . import rules, verdict
from .nodes import Finder
from .records import records
from .rules import Strength
from .settings import Ranges, Settings, build_command
from .suspects import Suspects
from .verdict import Attempt, Evidence, Verdict

_CONFIDENCE = {Strength.PROOF: "high", Strength.SIGN: "medium", Strength.HINT: "low"}
_ASK_FOR_MORE = "Run it again with --verbose (in Python, trt.Logger.VERBOSE), and explain the whole log."
_SHAPE_OUTSIDE = re.compile(r"(?:Supplied binding dimension|Set dimensions are) \[([\d, ]{1,200})\]")
_NOT_THE_MODEL = ("TensorRT could not load", "The engine")
_IN_TACTICA = {
    "version-mismatch": "tactica builds from the ONNX model, not from a TensorRT engine. Its engines load under every "
    "later release and on other GPUs.",
    "platform": "`tactica doctor` shows whether this machine's driver and libraries work.",
}


@dataclass
class Explanation:
    failed: str | None
    """What failed. None if the log shows no failure."""
    cause: str
    confidence: str
    """"high" where a message states the cause, "medium" where one points to it, "low" for a guess, or "none"."""
    explanation: str
    evidence: list[Evidence]
    fixes: list[str]
    """Under TensorRT."""
    layer: str | None = None
    tensorrt_version: str | None = None
    command: str = ""
    nodes: list[typed.NodeInfo] = field(default_factory=list)
    relations: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _opened(log: Any) -> Iterator[tuple[IO[Any], str]]:
    if isinstance(log, (bytes, bytearray)):
        yield io.BytesIO(log), "the log"
    elif hasattr(log, "read"):
        yield log, "the log"
    elif not isinstance(log, (str, os.PathLike)):
        raise Error(f"a log is a path, bytes or an open file, not {type(log).__name__}.")
    elif isinstance(log, str) and "\n" in log:
        yield io.StringIO(log), "the log"
    else:
        with os_errors(f"cannot read the log {os.fspath(log)!r}"), open(log, "rb") as file:
            yield file, repr(os.fspath(log))


def _without_a_verdict(attempt: Attempt) -> str:
    if attempt.passed:
        return "The log ends in success."
    if not attempt.failed:
        return "The log holds no error of TensorRT's. It may be cut short, or the process may have been killed."
    if attempt.failure == rules.NO_IMPLEMENTATION:
        return (
            "Every tactic for this layer failed, and the log does not say why. Too little workspace, dynamic shapes "
            "and driver faults all end in this same message."
        )
    return "None of the log's messages is one whose cause is known."


def _from_log(attempt: Attempt, found: Verdict | None) -> Explanation:
    reasons = found.sighting.evidence if found else [attempt.first_error] if attempt.first_error else []
    layer = next(filter(None, map(attempt.layers.get, (*rules.FAILURES, None))), None)
    failed = attempt.failure or "TensorRT reported an error" if attempt.failed else None
    if failed == rules.NO_IMPLEMENTATION:
        failed = f"{failed} {layer or 'a layer'}"
    lines = {line.line: line for line in (*attempt.failures.get(attempt.failure or "", ())[:1], *reasons)}
    evidence = [lines[number] for number in sorted(lines)]
    if found is None:
        fixes = [] if attempt.passed else [_ASK_FOR_MORE]
        return Explanation(failed, "unknown", "none", _without_a_verdict(attempt), evidence, fixes, layer)
    rule, is_thin = found.sighting.rule, found.strength is Strength.HINT
    meaning = rule.meaning + " The evidence is thin, so take this as a guess." * (is_thin and rule.cause != "unknown")
    fixes = [*rule.fixes, *[_ASK_FOR_MORE] * is_thin]
    confidence = "none" if is_thin and rule.cause == "unknown" else _CONFIDENCE[found.strength]
    return Explanation(failed, rule.cause, confidence, meaning, evidence, fixes, layer)


def _note_refused_shape(result: Explanation) -> None:
    """With the same profile, tactica would refuse the same shape."""
    found = next(filter(None, (_SHAPE_OUTSIDE.search(line.text) for line in result.evidence)), None)
    if result.cause == "profile" and found:
        shape = "x".join(re.findall(r"\d+", found[1]))
        result.notes.append(f"Widen --min or --max to cover {shape}, or leave them out: then tactica takes any size.")


def _deepstream_profiles(settings: Settings, graph: onnx.GraphProto) -> list[Ranges]:
    """DeepStream varies only the batch."""
    ranges: Ranges = {}
    for value in graphs.real_inputs(graph):
        first, *rest = graphs.declared_shape(value) or (0,)
        if settings.batch and isinstance(first, str) and all(isinstance(dim, int) for dim in rest):
            ranges[value.name] = tuple((batch, *map(int, rest)) for batch in (1, settings.batch, settings.batch))
    return [ranges] if ranges else []


def _objections(relations: Relations, profiles: list[Ranges]) -> Iterator[tuple[str, str]]:
    """Each with its cause."""
    try:
        checked = [signature.checked_profile(relations.space.specs, ranges, None) for ranges in profiles]
    except ShapeError as error:
        yield "profile", f"The log's profile does not suit this model: {error}"
        return
    for found in profiling.verdicts(relations, checked):
        if not found.ok:
            yield "shape-mismatch", f"The log's {found.point} shapes do not suit this model: {found.objection}"


def _from_model(result: Explanation, cause: str, confidence: str, text: str, fix: str) -> None:
    """A finding in the model takes the place of a guess, and of no cause. The first one stays."""
    if not result.failed or result.confidence not in ("none", "low"):
        return
    if confidence == "low" and result.cause not in ("unknown", "tensorrt-bug"):
        result.notes.append(text)
        return
    result.cause, result.confidence, result.fixes = cause, confidence, [fix, _ASK_FOR_MORE]
    result.explanation = f"The log does not state the cause, but the model shows a likely one. {text}"


def _with_model(result: Explanation, source: graphs.Source, settings: Settings) -> list[Ranges]:
    tactica.load_plugins()
    model = model_files.load(source).model
    profiles = settings.ranges() or _deepstream_profiles(settings, model.graph)
    nodes, doubt = Finder(model.graph).find(result.layer) if result.layer else ([], None)
    result.notes += filter(None, [doubt])
    shapes = typed.Described(model, {name: three[1] for name, three in profiles[0].items()} if profiles else None)
    for node in nodes:
        inputs, outputs = shapes.infos(node.input), shapes.infos(node.output)
        result.nodes.append(typed.NodeInfo(graphs.label(node), graphs.operator(node), inputs, outputs))
    if unknown := {graphs.operator(n) for n in filter(typed.is_unknown(model), graphs.walk(model.graph.node))}:
        result.notes.append(f"tactica has no {' or '.join(sorted(unknown))} either. Define it, and add --plugin.")
    if shapes.failure:
        result.notes.append(f"tactica cannot work out this model's shapes: {shapes.failure}")
    if relations := shapes.relations:
        result.relations = [relation.text for relation in relations.all()]
        for cause, text in _objections(relations, profiles):
            result.notes.append(text)
            _from_model(result, cause, "medium", text, "`tactica check model.onnx` proposes shapes that suit it.")
        if result.cause == "dynamic-shape" and result.confidence == "low" and not relations.space.origins:
            result.cause, result.confidence = "unknown", "none"
            result.explanation += " But this model's inputs have fixed shapes, so that guess does not fit."
    if result.failed and not result.failed.startswith(_NOT_THE_MODEL):
        suspects = Suspects(model, shapes)
        if blamed := suspects.among(nodes):
            _from_model(result, blamed[0].cause, "medium", *blamed[0][1:])
        elif shapes.failure:
            cause = "unsupported-type" if "type" in shapes.failure else "invalid-model"
            _from_model(result, cause, "medium", shapes.failure[:1].upper() + shapes.failure[1:], "Export it again.")
        elif anywhere := suspects.among(model.graph.node):
            _from_model(result, anywhere[0].cause, "low", *anywhere[0][1:])
    return profiles


def explain(log: str | os.PathLike[str] | bytes | IO[Any], model: graphs.Source | None = None) -> Explanation:
    """Say why a TensorRT, trtexec or DeepStream run failed.

    log    a path, an open file, bytes, or text of several lines
    model  the ONNX model that it is of, to find the nodes that the log names and their shapes
    """
    with _opened(log) as (stream, label):
        last, earlier = verdict.scan(records(stream, label))
    # DeepStream fails to load an engine and then builds one, so what failed earlier counts only if nothing followed.
    attempt = earlier if earlier and not (last.failed or last.passed) else last
    found = None if attempt.passed else verdict.weigh(attempt)
    result = _from_log(attempt, found)
    if earlier and attempt is last and (before := verdict.weigh(earlier)):
        line, cause = before.sighting.evidence[0].line, before.sighting.rule.cause
        if found and found.sighting.rule.cause == "bad-file" and cause not in ("unknown", "bad-file"):
            result = _from_log(earlier, before)
            result.notes.append(f"It could not build a new engine either (line {found.sighting.evidence[0].line}).")
        elif cause != "bad-file":
            result.notes.append(f"An earlier attempt failed at line {line}. {before.sighting.rule.meaning}")
    settings, profiles = attempt.settings, attempt.settings.ranges()
    if model is not None:
        profiles = _with_model(result, model, settings)
    elif result.layer and "ForeignNode" in result.layer:
        result.notes.append("Give the model too, to see the nodes that this ForeignNode stands for.")
    if result.cause == "unsupported-op" and model is None:
        result.notes.append("tactica has the standard operators. Give the model too, to see whether it lacks any.")
    if settings.batch and not profiles and model is None:
        result.notes.append(f"The batch size was {settings.batch}. Give the model too, to get that into the command.")
    path = os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
    result.tensorrt_version = settings.version
    result.command = build_command(settings, path, profiles)
    _note_refused_shape(result)
    result.notes += [*settings.left_out(), *filter(None, [_IN_TACTICA.get(result.cause)])]
    return result
