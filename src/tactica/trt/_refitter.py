"""Gives an engine new weights."""

from __future__ import annotations

import functools
import os
from typing import Any

from tactica.compiler.refit import recipe_of
from tactica.engine import plans_of
from tactica.errors import Error

from . import _model, _native
from ._base import Sealed, address_of, required
from ._engine import ICudaEngine
from ._enums import ErrorCode, TensorLocation, WeightsRole, data_type
from ._logging import ILogger, reported
from ._parser import ErrorList
from ._values import Weights

_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (WeightsRole.KERNEL, WeightsRole.BIAS)),
    **dict.fromkeys(
        ("LayerNormalization", "GroupNormalization", "InstanceNormalization"), (WeightsRole.SCALE, WeightsRole.SHIFT)
    ),
}
"""Of a node's second and third inputs."""


def _layer_and_role(name: str) -> tuple[str, Any]:
    """An added layer's weight is named after the layer and the role."""
    layer, _, role = name.rpartition(" ")
    return (layer, WeightsRole[role]) if layer and role in WeightsRole.__members__ else (name, WeightsRole.CONSTANT)


class Refitter(Sealed):
    """Weights have their ONNX names and layouts. Any of them may be given alone, so none is ever missing."""

    max_threads = os.cpu_count() or 1
    weights_validation = True
    logger = property(lambda self: self._logger)

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        self._engine = required(engine, ICudaEngine, "engine")._engine
        self._logger = required(logger, ILogger, "logger")
        self._given: dict[str, Weights] = {}

    def get_all_weights(self) -> list[str]:
        frozen = self._engine.frozen_weights
        return [name for name in self._engine.weights if name not in frozen]

    def get_missing_weights(self) -> list[str]:
        return []

    def _present(self, name: str) -> Any:
        if name not in self._engine.weights:
            raise Error(f"the engine has no weight {name!r}. get_all_weights lists those that it has.")
        return self._engine.weights[name]

    @reported(False)
    def set_named_weights(self, name: str, weights: Any, location: Any = TensorLocation.HOST) -> bool:
        """Memory that is given by address is read at the refit, wherever it is."""
        present, given = self._present(name), weights if isinstance(weights, Weights) else Weights(weights)
        if (given.dtype, given.size) != (data_type(present.dtype, name), present.size):
            raise Error(
                f"the weight {name!r} is {present.size} of {data_type(present.dtype, name)}, "
                f"but the new one is {given.size} of {given.dtype}."
            )
        if given._array.ndim > 1 and given._array.squeeze().shape != present.squeeze().shape:
            raise Error(f"the weight {name!r} is {present.shape}, but the new one is {given._array.shape}.")
        self._given[name] = given
        return True

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._given.pop(weights_name, None) is not None

    @reported(None)
    def get_named_weights(self, weights_name: str) -> Any:
        given = self._given.get(weights_name)
        return self._present(weights_name).reshape(-1).copy() if given is None else given.numpy()

    @reported(None)
    def get_weights_prototype(self, weights_name: str) -> Weights | None:
        return Weights(self._present(weights_name))

    @functools.cached_property
    def _by_role(self) -> dict[tuple[str, Any], str]:
        names = dict.fromkeys(self.get_all_weights())
        found = {
            (node.name, role): name
            for node in recipe_of(plans_of(self._engine).contents).model.graph.node
            for role, name in zip(_ROLES.get(node.op_type, ()), node.input[1:], strict=False)
            if name in names
        }
        in_layers = set(found.values())
        return found | {_layer_and_role(name): name for name in names if name not in in_layers}

    def get_all(self) -> tuple[list[str], list[Any]]:
        return [layer for layer, _ in self._by_role], [role for _, role in self._by_role]

    def get_missing(self) -> tuple[list[str], list[Any]]:
        return [], []

    @reported(False)
    def set_weights(self, layer_name: str, role: Any, weights: Any) -> bool:
        name = self._by_role.get((layer_name, role), layer_name if role == WeightsRole.CONSTANT else None)
        if name is None:
            raise Error(f"no layer {layer_name!r} has weights as {role}. See get_all, or use set_named_weights.")
        return self.set_named_weights(name, weights)

    @reported(False)
    def refit_cuda_engine(self) -> bool:
        present = self._engine.weights
        if self._given:
            self._engine.refit({name: new.numpy().reshape(present[name].shape) for name, new in self._given.items()})
        return True

    @reported(False)
    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        """It waits for the stream, and for the refit."""
        _native.Space(self._engine).wait(address_of(stream_handle))
        return self.refit_cuda_engine()


class OnnxParserRefitter(ErrorList):
    """The engine has the model's weights as soon as one of its calls succeeds."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = required(refitter, Refitter, "refitter")

    @reported(False)
    def refit_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._refit(os.fsdecode(model), None)

    @reported(False)
    def refit_from_bytes(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        return self._refit(bytes(memoryview(model)), path or os.curdir)

    def _refit(self, model: str | bytes, path: str | os.PathLike[str] | None) -> bool:
        with self._noting(ErrorCode.REFIT_FAILED):
            self._refitter._engine.refit(_model.whole(_model.read(model, path)))
        self._refitter._given.clear()
        return True
