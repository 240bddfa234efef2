"""What runs inside Triton Inference Server's Python backend."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

import tactica

from . import tensors
from .batching import BatchRunner, Result, Runner
from .tensors import Tensors


class TritonModel:
    """The base of the `TritonPythonModel` in a written model.py, which sets `engine_path`."""

    engine_path: str | os.PathLike[str]

    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils

        self._triton = triton_python_backend_utils
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        engine = tactica.load(self.engine_path, device)
        rows = json.loads(args["model_config"]).get("max_batch_size", 0)
        self._runner = BatchRunner(engine, rows) if rows > 1 else Runner(engine)
        self._batch_axes = int(rows > 0)

    def execute(self, requests: list[Any]) -> list[Any]:
        readable, results = {}, {}
        for at, request in enumerate(requests):
            try:
                readable[at] = self._inputs(request)
            except tactica.ShapeError as error:
                results[at] = Result(error=str(error), is_callers_fault=True)
        results.update(zip(readable, self._runner.run(list(readable.values())), strict=True))
        return [self._response(results[at]) for at in range(len(requests))]

    def _inputs(self, request: Any) -> Tensors:
        inputs = {}
        for spec in self._runner.engine.inputs:
            tensor = self._triton.get_input_tensor_by_name(request, spec.name).as_numpy()
            if tensor.dtype == object:
                texts = [tensors.text_of(raw, spec.name) for raw in tensor.flat]
                tensor = np.array(texts, object).reshape(tensor.shape)
            # Triton has no scalars, so config.pbtxt gives them an axis of size 1.
            is_scalar = spec.shape is not None and len(spec.shape) == self._batch_axes
            inputs[spec.name] = tensor.reshape(tensor.shape[:-1]) if is_scalar else tensor
        return inputs

    def _response(self, result: Result) -> Any:
        triton = self._triton
        if result.error is not None:
            code = triton.TritonError.INVALID_ARG if result.is_callers_fault else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(result.error, code))
        outputs = []
        for name, tensor in result.outputs.items():
            if tensors.datatype_of(tensor) == "BYTES":
                tensor = np.array(tensors.encoded_strings(tensor), object).reshape(tensor.shape)
            outputs.append(triton.Tensor(name, tensor[..., None] if tensor.ndim == self._batch_axes else tensor))
        return triton.InferenceResponse(outputs)
