"""Runs a model with a runtime that is not tactica, and measures how far two results are apart."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tactica.errors import Error
from tactica.ir.constraints import format_shape
from tactica.onnx_model import graphs, model_files, structure

Runner: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]
REFERENCES = ("onnxruntime", "onnx")
_TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}
_OF_TYPE = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
_NOISE_FLOOR = 1e-3
"""A result whose root mean square is below this is measured against this, since its error is mostly cancellation."""


class Refused(Error):
    """A reference cannot run the model, or not with these inputs."""


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400].rstrip(".")


def _plain(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without what strict runtimes trip over: unsorted nodes, stale shapes, and dynamic dims written as 0 or -1."""
    made = graphs.part(model, model.graph.node, graphs.output_names(model))
    for value in made.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value <= 0:
                dim.Clear()
    for graph in graphs.nested(made.graph)[1:]:
        graph.ClearField("value_info")
    return made


def _onnxruntime(model: onnx.ModelProto) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise importing it reaches for the network.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if (threads := os.environ.get("TACTICA_THREADS", "")).isdecimal():
        options.intra_op_num_threads = int(threads)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source: str | bytes = os.path.join(folder, "model.onnx")
        if model_files.is_too_large(model):
            model_files.save(model, str(source))
        else:
            source = model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = graphs.output_names(model)
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _onnx_reference(model: onnx.ModelProto) -> Runner:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    def as_it_is(_: object, value: Any = None, **_attributes: Any) -> tuple[Any]:
        return (value,)

    # Its own Optional wraps the value in a list, which its OptionalGetElement does not take off.
    optional = type("Optional", (OpRun,), {"op_domain": "", "_run": as_it_is})
    evaluator, names = ReferenceEvaluator(model, new_ops=[optional]), graphs.output_names(model)
    return lambda inputs: dict(zip(names, evaluator.run(names, dict(inputs)), strict=True))


@contextlib.contextmanager
def reference_warnings() -> Iterator[None]:
    """Silence a reference's warnings, but raise where it drops imaginary parts, as ONNX's Resize does."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        yield


def runner(model: onnx.ModelProto, reference: str) -> Runner:
    """It ignores inputs that the model lacks. Both making and calling it raise `Refused`."""
    model = _plain(model)
    names = {value.name for value in model.graph.input}

    def guarded(work: Callable[[], Any]) -> Any:
        try:
            with reference_warnings():
                return work()
        except MemoryError:
            raise
        except Exception as error:  # Neither has one base class for its failures.
            raise Refused(f"{reference} cannot run it: {first_line(error)}") from None

    guarded(lambda: structure.check(model, lambda *_: True))  # A reference would expand function calls without bound.
    run = guarded(lambda: (_onnxruntime if reference == "onnxruntime" else _onnx_reference)(model))
    return lambda inputs: guarded(lambda: run({name: value for name, value in inputs.items() if name in names}))


def _steady(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    given, result = graphs.attributes(node), node.output[0]
    level = given.get("mean", 0.0) + given.get("scale", 1.0) / 4
    if "Uniform" in node.op_type:
        level = (3 * given.get("low", 0.0) + given.get("high", 1.0)) / 4
    shape = f"{result} shape"
    if node.input:
        yield helper.make_node("Shape", node.input, [shape])
    else:
        yield helper.make_node(
            "Constant", [], [shape], value=numpy_helper.from_array(np.array(given["shape"], np.int64))
        )
    dtype = helper.tensor_dtype_to_np_dtype(given.get("dtype", onnx.TensorProto.FLOAT))
    value = numpy_helper.from_array(np.array([level], dtype))
    if "dtype" in given or not node.input:
        yield helper.make_node("ConstantOfShape", [shape], [result], node.name, value=value)
    else:
        yield helper.make_node("ConstantOfShape", [shape], [f"{result} level"], value=value)
        yield helper.make_node("CastLike", [f"{result} level", node.input[0]], [result], node.name)


def without_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """With a fixed number for each draw of noise, so that what follows can be compared. It may be the same object."""

    def is_noise(node: onnx.NodeProto) -> bool:
        typed = not node.input or "dtype" in graphs.attributes(node) or graphs.opset(model) >= 15
        return graphs.is_standard(node) and node.op_type.startswith("Random") and typed and graphs.opset(model) >= 9

    if not any(map(is_noise, model.graph.node)):
        return model
    made = copy.deepcopy(model)
    del made.graph.node[:]
    made.graph.node.extend(new for node in model.graph.node for new in (_steady(node) if is_noise(node) else [node]))
    return made


def random_outputs(model: onnx.ModelProto) -> set[str]:
    calls = {f.name for f in model.functions if any(map(graphs.is_random, graphs.walk(f.node)))}
    nodes = graphs.in_order(model.graph.node)
    return graphs.downstream(nodes, lambda node: graphs.is_random(node) or node.op_type in calls)


def comparable(model: onnx.ModelProto, notes: list[str]) -> onnx.ModelProto:
    """`without_noise`, adding to the notes what that means for a comparison."""
    if (steady := without_noise(model)) is not model:
        notes.append("Random noise is replaced by a fixed number, so that the results can be compared.")
    if skipped := sorted(random_outputs(steady) & set(graphs.output_names(model))):
        notes.append(f"These outputs are random, and are not compared: {', '.join(map(repr, skipped))}.")
    return steady


def default_tolerance(model: onnx.ModelProto, precision: str) -> float:
    """For the coarser of the precision and the model's own types."""
    codes = {tensor.data_type for tensor in model.graph.initializer}
    codes |= {value.type.tensor_type.elem_type for value in model.graph.input}
    nodes = list(graphs.walk(model.graph.node))
    codes |= {graphs.attributes(node).get("to") for node in nodes if node.op_type == "Cast"}
    # A value that lands on the other side of a rounding step is off by a whole step.
    kinds = [precision, *(["bf16"] if any(node.op_type in _QUANTIZERS for node in nodes) else [])]
    return max(_TOLERANCES.get(kind, 1e-1) for kind in (*kinds, *(_OF_TYPE[code] for code in codes & _OF_TYPE.keys())))


@dataclass(frozen=True)
class Difference:
    output: str
    agrees: bool
    error: float | None
    """The relative L2 error. None for what must be equal, or cannot be measured."""
    detail: str


def _of_arrays(name: str, got: graphs.Array, wanted: graphs.Array, tolerance: float) -> Difference:
    if got.shape != wanted.shape:
        return Difference(
            name, False, None, f"its shape is {format_shape(got.shape)}, not {format_shape(wanted.shape)}"
        )
    if got.dtype != wanted.dtype and not {got.dtype.kind, wanted.dtype.kind} <= set("OUS"):
        return Difference(name, False, None, f"its type is {got.dtype}, not {wanted.dtype}")
    if wanted.dtype.kind == "c":  # As pairs of floats, along a last axis.
        got, wanted = (np.stack([z.real, z.imag], -1) for z in (got, wanted))
    if "float" not in wanted.dtype.name:
        wrong = np.asarray(got != wanted)
    else:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(wanted) & np.isfinite(got)
        wrong = ~finite & (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        if not wrong.any():
            # A mask's huge constants would hide every other error.
            scale = np.where(np.abs(wanted[finite]) > 1e9, np.abs(wanted[finite]), 1)
            gaps, sizes = (got[finite] - wanted[finite]) / scale, wanted[finite] / scale
            with np.errstate(over="ignore"):
                floor = _NOISE_FLOOR * max(gaps.size, 1) ** 0.5
                error = min(float(np.linalg.norm(gaps) / max(float(np.linalg.norm(sizes)), floor)), 1e300)
            return Difference(name, error <= tolerance, error, f"its relative error is {error:.1e}")
    if not wrong.any():
        return Difference(name, True, None, "it is equal")
    at = tuple(map(int, np.unravel_index(int(wrong.argmax()), wrong.shape)))
    first = f"the first is {got[at]} at {list(at)}, not {wanted[at]}"
    return Difference(name, False, None, f"{int(wrong.sum())} of its {wrong.size} values differ; {first}")


def difference(name: str, got: Any, wanted: Any, tolerance: float) -> Difference:
    if got is None or wanted is None:
        return Difference(name, got is wanted, None, "it is absent" if got is None else "it should be absent")
    if not isinstance(wanted, (list, tuple, Mapping)):
        return _of_arrays(name, np.asarray(got), np.asarray(wanted), tolerance)
    if isinstance(wanted, Mapping):
        if not isinstance(got, Mapping) or set(got) != set(wanted):
            return Difference(name, False, None, "its keys differ")
        got, wanted = (np.array([one[key] for key in wanted], np.float64) for one in (got, wanted))
        return _of_arrays(name, got, wanted, tolerance)
    if len(got) != len(wanted):
        return Difference(name, False, None, f"it holds {len(got)} items, not {len(wanted)}")
    parts = (difference(name, a, b, tolerance) for a, b in zip(got, wanted, strict=True))
    return max(parts, key=lambda d: (not d.agrees, d.error or 0), default=Difference(name, True, None, "it is empty"))


def differences(
    model: onnx.ModelProto, got: Mapping[str, Any], wanted: Mapping[str, Any], tolerance: float
) -> list[Difference]:
    """For each output that is not random."""
    skipped = random_outputs(model)
    return [difference(name, got[name], value, tolerance) for name, value in wanted.items() if name not in skipped]
