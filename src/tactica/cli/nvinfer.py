"""The build that a config of DeepStream's nvinfer asks for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

import tactica
from tactica import trt
from tactica.compiler.batching import analyze_rows
from tactica.errors import UsageError, log
from tactica.ir.interface import Profile
from tactica.onnx_model import graphs, reader
from tactica.text import format_dims
from tactica.trt import _model

from . import nvinfer_file
from .nvinfer_file import Config
from .nvinfer_frames import frame_by_frame
from .results import check_target, default_engine
from .trtexec.specs import MIB, TYPES

_MODES = ("tf32", "int8", "fp16", "int8")
"""By network-mode. The last is "best"."""
_OTHER_MODELS = ("tlt-encoded-model", "uff-file", "model-file", "proto-file", "custom-network-config")


class _Raising(trt.ILogger):
    def log(self, severity: Any, msg: str) -> None:
        if severity <= self.ERROR:
            raise tactica.ModelError(msg.partition(": ")[2])


def _model_path(config: Config) -> str:
    if path := config.path("onnx-file"):
        return path
    other = next((f", only {key}, which is not ONNX" for key in _OTHER_MODELS if config.properties.get(key)), "")
    raise tactica.Error(f"{config.file!r} has no onnx-file{other}. Add one, or give the ONNX model as MODEL.")


def _precision(config: Config) -> dict[str, Any]:
    precision = _MODES[config.number("network-mode", 0, most=len(_MODES) - 1)]
    if config.switch("strongly-typed"):
        return {"precision": "tf32"}
    if precision != "int8":
        return {"precision": precision}
    cache = config.path("int8-calib-file")
    if cache and os.path.isfile(cache) and os.path.getsize(cache):
        return {"precision": "int8", "calibration": tactica.Calibration(cache=cache)}
    reason = f"{cache!r} is missing or empty" if cache else "the config has no int8-calib-file"
    log.warning("network-mode asks for INT8, but %s, so all but the model's own Q/DQ parts are in fp16.", reason)
    return {"precision": "fp16"}


def _pins(config: Config) -> dict[str, str]:
    pins = {}
    for node, kind, device in config.triples("layer-device-precision"):
        if device != "gpu":
            raise config.error("layer-device-precision", "but tactica runs only on the GPU. Write gpu for each layer.")
        if kind not in TYPES:
            raise config.error("layer-device-precision", f"where {kind!r} is no type. Use fp32, fp16 or int8.")
        if kind in ("fp32", "fp16", "bf16"):
            pins[node] = kind
    return pins


def _tensors(network: Any, side: str) -> list[Any]:
    return list(map(getattr(network, f"get_{side}"), range(getattr(network, f"num_{side}s"))))


def _set_output_types(network: Any, config: Config) -> None:
    outputs = {tensor.name: tensor for tensor in _tensors(network, "output")}
    for name, kind, layout in config.triples("output-io-formats"):
        if name not in outputs:
            raise config.error("output-io-formats", f"but the model's outputs are {', '.join(map(repr, outputs))}.")
        if kind not in TYPES or layout != "chw":
            raise config.error("output-io-formats", "but each entry needs a type such as fp16, and the format chw.")
        outputs[name].dtype = TYPES[kind]


def _item_dims(tensor: Any, config: Config, is_first: bool) -> tuple[int, ...]:
    """An input's dims after the batch."""
    key = next((key for key in ("infer-dims", "input-dims", "uff-input-dims") if config.numbers(key)), "infer-dims")
    dims, shape = config.numbers(key) if is_first else [], tensor.shape._extents
    order = config.number("network-input-order", 0, most=2)
    if dims:
        if key != "infer-dims" and len(dims) == 4:  # The older keys end in the order.
            order = dims.pop()
        if len(dims) != 3 or 0 in dims:
            raise config.error(key, "where CHANNELS;HEIGHT;WIDTH is expected, such as 3;640;640.")
        dims = [*dims[1:], dims[0]] if order == 1 else dims
    shown = f"input {tensor.name!r} is {format_dims(shape and [None if n < 0 else n for n in shape])}"
    if not dims:
        if not shape or -1 in shape[1:]:
            remedy = "Add infer-dims=CHANNELS;HEIGHT;WIDTH, or give" if is_first else "Give"
            raise tactica.ShapeError(f"{shown}, and the config does not fix its size. {remedy} --min, --opt and --max.")
        return tuple(shape[1:])
    if shape is not None and (len(shape) != 4 or any(n not in (-1, d) for n, d in zip(shape[1:], dims, strict=True))):
        raise config.error(key, f"but {shown}. Correct it, or network-input-order (0 for NCHW, 1 for NHWC).")
    return tuple(dims)


def _batched(network: Any, config: Config) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model and its profile. A fixed batch is made dynamic, as nvinfer does, but frames never mix."""
    batch, inputs = config.number("batch-size", 1, least=1), _tensors(network, "input")
    dims = {tensor: _item_dims(tensor, config, tensor is inputs[0]) for tensor in inputs}
    own = [(tensor.shape._extents or [-1])[0] for tensor in inputs]
    fixed = next((size for size in own if size not in (-1, batch)), None)
    least = batch if not fixed and batch in own else 1
    profile = {tensor.name: ((least, *rest), (batch, *rest), (batch, *rest)) for tensor, rest in dims.items()}
    model = network._to_onnx()
    if least == batch and not fixed:
        return model, profile
    for value in model.graph.input:
        graphs.set_shape(value, (None, *profile[value.name][0][1:]))
    dependence = analyze_rows(reader.read(model), [Profile(profile)], profile).dependence
    exported = f"the model was exported for a batch of {fixed}, and batch-size is {batch}"
    if dependence is None:
        if fixed:
            log.warning("As %s, its batch dim is made dynamic.", exported)
        return model, profile
    if fixed not in (None, 1):
        raise tactica.ShapeError(
            f"{exported}, but {dependence}. Export it for a batch of 1, or set batch-size={fixed}."
        )
    for tensor, rest in dims.items():
        tensor.shape = (1, *rest)
    shapes = {tensor.name: tensor.shape._extents for tensor in (*inputs, *_tensors(network, "output"))}
    if loose := [name for name, shape in shapes.items() if shape is None or -1 in shape]:
        raise tactica.ShapeError(
            f"batch-size is {batch}, but {dependence}, and the size of output {loose[0]!r} may differ from frame to "
            "frame. Set batch-size=1, or give --min, --opt and --max to build the model as it is."
        )
    log.warning("The engine runs the frames of a batch one by one, which is slower: %s.", dependence)
    frame_by_frame(model, shapes)
    return model, profile


def _target(config: Config, model: str, given: str | None, precision: str) -> str:
    target = given or default_engine(f"{model}_b{config.number('batch-size', 1)}_{precision}.tactica.engine")
    kept = config.path("model-engine-file")
    if kept and os.path.realpath(kept) == os.path.realpath(target):
        raise UsageError(
            f"{target!r} is the config's model-engine-file, and nvinfer cannot load a tactica engine. "
            "Name another output with -o."
        )
    check_target(target, [config.file, model, *map(config.path, ("onnx-file", "int8-calib-file", "labelfile-path"))])
    return target


def prepare(
    path: str, model: str | None, target: str | None, device: str, keywords: Mapping[str, Any]
) -> tuple[reader.Recipe, str, str, dict[str, Any]]:
    """The model, target, device and keywords to build with. Those of the command line come before the config's."""
    config = nvinfer_file.read(path)
    if config.switch("enable-dla"):
        raise config.error("enable-dla", "but tactica cannot use the DLA. Set it to 0, to build for the GPU.")
    model = model or _model_path(config)
    found = {} if "precision" in keywords else _precision(config)
    if "calibration" in keywords and "precision" not in keywords:
        found["precision"] = _MODES[config.number("network-mode", 0)]
    if config.numbers("workspace-size"):
        found["workspace"] = config.number("workspace-size", 0) * MIB
    found = {**found, **keywords, "pins": {**_pins(config), **keywords.get("pins", {})}}
    if device == "auto" and (ordinal := config.number("gpu-id", 0)):
        device = f"cuda:{ordinal}"
    network = trt.Builder(_Raising()).create_network()
    network._fill(recipe := _model.read(model, None))
    target = _target(config, model, target, found["precision"])
    _set_output_types(network, config)
    if "profiles" in found:
        made = network._to_onnx()
    else:
        made, profile = _batched(network, config)
        found["profiles"] = [profile]
    if function := config.properties.get("engine-create-func-name"):
        log.warning("The native function %r is not called: the engine is built from the ONNX model alone.", function)
    log.warning(
        "nvinfer cannot load a tactica engine. DeepStream runs one through nvinferserver: see docs/migrating.md."
    )
    return replace(reader.read(made), sources=recipe.sources), target, device, found
