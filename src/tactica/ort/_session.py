"""InferenceSession."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from tactica.engine import Engine
from tactica.errors import ShapeError, log
from tactica.ir.interface import Example, TensorSpec
from tactica.onnx_model import reader, signature, wire
from tactica.runtime.dlpack import DeviceArray
from tactica.runtime.profiles import misfit

from ._binding import IOBinding, OrtValue, type_name, unwrapped
from ._engines import cached_engine
from ._providers import Providers
from ._settings import RunOptions, SessionOptions


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_text(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({type_name(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return f"tensor({type_name(kind.tensor_type.elem_type)})"


def _declared(value: onnx.ValueInfoProto) -> NodeArg:
    dims = value.type.tensor_type.shape.dim
    return NodeArg(value.name, _type_text(value.type), [max(dim.dim_value, 0) or dim.dim_param or None for dim in dims])


def _inferred(spec: TensorSpec) -> NodeArg:
    code = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype.numpy)
    return NodeArg(spec.name, f"tensor({type_name(code)})", list(spec.shape or ()))


class InferenceSession:
    """A model with dynamic dims and no profile is built at its first run, and tuned for that run's shapes."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        self._recipe = reader.read(path_or_bytes)  # Its file may be gone by the first run.
        self._graph, self._specs = self._recipe.model.graph, signature.input_specs(self._recipe.model.graph)
        self._options, self._lock = sess_options or SessionOptions(), threading.Lock()
        self._model_path: str | None = None
        """Optimum reads it."""
        if isinstance(path_or_bytes, (str, os.PathLike)):
            self._model_path, model = os.fspath(path_or_bytes), reader.skim(path_or_bytes) or self._recipe.model
        else:
            model = wire.parse(memoryview(path_or_bytes))[0]
        properties = {entry.key: entry.value for entry in model.metadata_props}
        texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        self._metadata = ModelMetadata(*texts, model.model_version, properties)
        for ignored in ("optimized_model_filepath", "enable_profiling"):
            if getattr(self._options, ignored):
                log.warning("%s has no effect in tactica. See `engine.save` and `tactica bench --profile`.", ignored)
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        chosen = Providers(providers, provider_options)
        named = {dim for value in self._graph.input for dim in signature.dynamic_dims(value).values()}
        fixed = {dim: (size,) * 3 for dim, size in self._options._dims.items() if dim in named}
        profiles, options = [fixed | one for one in chosen.profiles() or [{}]], chosen.build_options()
        with self._lock:
            self._providers, self._profiles, self._build_options = chosen, profiles, options
            self._engine: Engine | None = None
        if chosen.profiles() or not named:
            self._engine_for({})

    def _engine_for(self, inputs: Mapping[str, Any]) -> Engine:
        with self._lock:
            if self._engine is None:
                shapes = {name: tuple(value.shape) for name, value in inputs.items() if hasattr(value, "shape")}
                usual = {
                    spec.name: shapes[spec.name]
                    for spec in self._specs
                    if spec.shape and spec.name in shapes and not misfit([spec], Example(shapes, {}))
                }
                folder = self._providers.cache_folder
                self._engine = cached_engine(self._recipe, self._profiles, usual, self._build_options, folder)
            return self._engine

    @property
    def engine(self) -> Engine:
        """tactica's own engine, with its `report` and `save`."""
        return self._engine_for({})

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_declared, self._graph.input))

    def get_outputs(self) -> list[NodeArg]:
        return [
            _declared(value) if value.type.WhichOneof("value") else _inferred(self.engine.outputs[at])
            for at, value in enumerate(self._graph.output)
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none: weights change by `engine.refit`."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers.options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(own) for name, own in self._providers.options.items()}

    def disable_fallback(self) -> None:
        """A session never moves to another provider by itself."""

    def _checked(self, names: Sequence[str] | None) -> Sequence[str]:
        known = [value.name for value in self._graph.output]
        if unknown := [name for name in names or () if name not in known]:
            raise ShapeError(f"the model has no output {unknown[0]!r}. Its outputs are: {', '.join(map(repr, known))}.")
        return names or known

    def _results(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        names, inputs = self._checked(names), {name: unwrapped(value) for name, value in feed.items()}
        results = (self._engine or self._engine_for(inputs)).run(inputs)
        return [results[name] for name in names]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        return [x.numpy() if isinstance(x, DeviceArray) else x for x in self._results(output_names, input_feed)]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._results(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """It waits for the results."""
        iobinding._run(self._engine or self._engine_for(iobinding._inputs), self._providers.stream)
