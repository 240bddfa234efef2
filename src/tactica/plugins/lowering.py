"""Lowers the nodes that plugins define."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tactica.errors import Error, PluginError
from tactica.importer import registry
from tactica.importer.builder import Builder
from tactica.importer.symbols import NeedsExample, Restart
from tactica.ir.ops import HostCall
from tactica.ir.tensors import Tensor

from . import values
from .definition import Plugin
from .launches import may_launch
from .values import Value

_T = TypeVar("_T")
_PREFERRED_FORMS = {True: ("kernel", "ops", "numpy"), False: ("ops", "numpy"), None: ("ops", "numpy", "kernel")}
"""By `Builder.is_for_gpu`. With no device in view, any form serves to find types and shapes."""
_TENSORRT_ATTRIBUTES = ("plugin_version", "plugin_namespace")


@contextlib.contextmanager
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def install(plugin: Plugin) -> None:
    registry.LOWERINGS[plugin.domain, plugin.op_type] = {0: partial(_lower, plugin)}


def _several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (tuple, list)) else [results]


def _stored(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"values": value.reshape(-1).tolist(), "shape": value.shape, "type": value.dtype.name}
    if isinstance(value, (list, tuple)):
        return list(map(_stored, value))
    if not isinstance(value, (int, float, str)):
        raise TypeError(f"its NumPy form cannot take a {type(value).__name__} as an attribute")
    return value


def _on_host(plugin: Plugin, g: Builder, given: list[Value | None], attributes: dict[str, Any]) -> list[Tensor]:
    present = [value for value in given if value is not None]
    if plugin.outputs is None and not present:
        raise ValueError("it has no input that its result could be like, so it needs `outputs`")
    described = _several(plugin.outputs(*given, **attributes)) if plugin.outputs else present[:1]
    if not all(isinstance(value, Value) for value in described):
        raise TypeError("its `outputs` must give tensors, such as ops.empty(shape, dtype)")
    outputs = [Tensor(value._tensor.dtype, value.shape) for value in described]
    payload = {
        "name": plugin.name,
        "module": plugin.module,
        "given": [value is not None for value in given],
        "attributes": {name: _stored(value) for name, value in attributes.items()},
        "types": [tensor.dtype.name for tensor in outputs],
    }
    arguments = list(map(values.filled, present))
    return g.add(HostCall(outputs=outputs, function="plugin", payload=payload, arguments=arguments)).outputs


def _wanted(function: Callable[..., Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Without those by which TensorRT finds a plugin, unless the function names them."""
    named = inspect.signature(function).parameters
    return {name: value for name, value in attributes.items() if name in named or name not in _TENSORRT_ATTRIBUTES}


def _lower(plugin: Plugin, g: Builder, /, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    form = next((form for form in _PREFERRED_FORMS[g.is_for_gpu] if form in plugin.forms), None)
    if form is None:
        raise PluginError(
            f"{g.node} needs the plugin {plugin.name}, which has only a GPU kernel. "
            "Build on a GPU, or give it a second form, 'ops' or 'numpy'."
        )
    function = plugin.forms[form]
    given, attributes = [Value(tensor) if tensor else None for tensor in inputs], _wanted(function, attributes)
    try:
        with _setting(values.builder, g), _setting(may_launch, form == "kernel"):
            inspect.signature(function).bind(*given, **attributes)
            if form == "numpy":
                return _on_host(plugin, g, given, attributes)
            return list(map(values.filled, _several(function(*given, **attributes))))
    except (Error, Restart, NeedsExample):
        raise
    except Exception as error:
        shown = ", ".join(f"{t.dtype}{list(map(g.symbols.hint, t.shape))}" for t in inputs if t) or "none"
        raise PluginError(
            f"the plugin {plugin.name} failed for {g.node}: {type(error).__name__}: {str(error).rstrip('.')}. "
            f"Its inputs are {shown}."
        ) from error
