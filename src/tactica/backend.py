"""tactica as an `onnx.backend` module. It builds in fp32 and times nothing, unless the options say otherwise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tactica.api import build
from tactica.engine import Engine
from tactica.errors import DeviceError, ShapeError
from tactica.runtime.discovery import open_device

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TOLERANCES = ("rtol", "atol")


def _by_name(inputs: Sequence[Any] | Mapping[str, Any], names: list[str], taker: str) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping) and len(inputs) != len(names):
        raise ShapeError(f"the {taker} takes {len(names)} inputs, {names}, but was given {len(inputs)}.")
    return inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))


class _Prepared(base.BackendRep):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._result = base.namedtupledict("Outputs", [spec.name for spec in engine.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the one array of a model with one input."""
        listed = inputs if isinstance(inputs, (Mapping, list, tuple)) else [inputs]
        outputs = self.engine.run(_by_name(listed, [spec.name for spec in self.engine.inputs], "model"))
        return self._result(*(outputs[spec.name] for spec in self.engine.outputs))


def supports_device(device: str) -> bool:
    """Whether this machine has "CPU", "CUDA" or "CUDA:N"."""
    try:
        open_device(device.lower())
    except DeviceError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Every valid model is, on any device that is there."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
    """Build the model. `options` are those of `tactica.build`."""
    # ONNX's test runner hands a test's tolerances to the back end as well.
    own = {name: value for name, value in options.items() if name not in _TOLERANCES}
    return _Prepared(build(model, device=device.lower(), **{"precision": "fp32", "effort": 0, **own}))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Build the model and run it once."""
    return prepare(model, device, **options).run(inputs)


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        element = _type_of(value[0] if value else np.float32(0))
        element.tensor_type.ClearField("shape")
        return onnx.helper.make_sequence_type_proto(element)
    array = np.asarray(value)
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, of the newest opset by default. Its outputs' types are inferred, so `outputs_info` is unused."""
    inputs = _by_name(inputs, [name for name in node.input if name], "node")
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [onnx.helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    versions = (schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == node.domain)
    opsets = [onnx.helper.make_opsetid(node.domain, opset_version or max(versions, default=1))]
    return run_model(onnx.helper.make_model(graph, opset_imports=opsets), inputs, device, **options)
