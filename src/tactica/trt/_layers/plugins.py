"""TensorRT's plugin registry, which holds the standard plugins that tactica has built in."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import numpy_helper

from tactica.errors import Error
from tactica.importer.ops.vendor.catalog import DOMAIN, PLUGINS, BuiltInPlugin

from .._base import Sealed, required
from .._enums import PluginFieldType
from .records import ILayer, Setting
from .writer import Value, Writer


class PluginField(Sealed):
    name = ""
    data: Any = None
    type = PluginFieldType.UNKNOWN
    size = 0

    def __init__(self, name: str = "", data: Any = None, type: Any = PluginFieldType.UNKNOWN, size: int = -1) -> None:
        self.name, self.data, self.type = name, data, type
        self.size = size if size >= 0 else 0 if data is None else self._array().size

    def _array(self) -> np.ndarray[Any, Any]:
        data = self.data.encode() if isinstance(self.data, str) else self.data
        if isinstance(data, (bytes, bytearray)):
            is_number = self.type.name.startswith(("INT", "FLOAT"))
            return np.frombuffer(data, self.type.name.lower() if is_number else np.uint8)
        array = np.ravel(data)
        return array.view(np.uint8) if array.dtype.kind == "S" else array


class PluginFieldCollection(list[PluginField]):
    pass


class Plugin(Sealed):
    """One that a creator of the registry made. It stands for both IPluginV2 and IPluginV3."""

    plugin_namespace = ""
    plugin_type = plugin_name = property(lambda self: self._kind.name)
    plugin_version = property(lambda self: self._version)
    num_outputs = property(
        lambda self: self._kind.outputs({k: v[0] if v.size == 1 else v for k, v in self._fields.items()})
    )

    def __init__(self, kind: BuiltInPlugin, version: str, fields: Iterable[PluginField]) -> None:
        self._kind, self._version = kind, version
        self._fields = {field.name: field._array()[: field.size].copy() for field in fields if field.data is not None}


class PluginCreator(Sealed):
    plugin_namespace = ""
    name = property(lambda self: self._kind.name)
    plugin_version = property(lambda self: self._version)

    def __init__(self, kind: BuiltInPlugin, version: str) -> None:
        self._kind, self._version = kind, version

    @property
    def field_names(self) -> PluginFieldCollection:
        fields = self._kind.fields.items()
        return PluginFieldCollection(PluginField(name, None, PluginFieldType[kind.upper()]) for name, kind in fields)

    def create_plugin(self, name: str, field_collection: Iterable[PluginField], phase: Any = None) -> Plugin:
        return Plugin(self._kind, self._version, [required(f, PluginField, "a field") for f in field_collection])


class IPluginRegistry(Sealed):
    plugin_creator_list = all_creators = all_creators_recursive = property(lambda self: list(self._creators.values()))

    def __init__(self) -> None:
        self._creators = {(p.name, v): PluginCreator(p, v) for p in PLUGINS.values() for v in p.versions}

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> PluginCreator | None:
        return None if namespace else self._creators.get((name, version))

    def get_plugin_creator(self, type: str, version: str, plugin_namespace: str = "") -> PluginCreator | None:
        return self.get_creator(type, version, plugin_namespace)


@functools.cache
def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def built_in(plugin: Any) -> Plugin:
    if not isinstance(plugin, Plugin):
        raise Error(
            f"the plugin is a {type(plugin).__name__}, and not one from a creator of get_plugin_registry(). Build it "
            "from layers, or write it with tactica.plugin and parse a model that uses it."
        )
    return plugin


class IPluginV2Layer(ILayer):
    plugin = Setting(Plugin)

    def _write(self, w: Writer, *inputs: Value) -> list[str]:
        plugin = self.plugin
        names = w.node(plugin.plugin_type, inputs, len(self._outputs), DOMAIN, plugin_version=plugin.plugin_version)
        w.attributes({name: numpy_helper.from_array(array) for name, array in plugin._fields.items()})
        return names


class IPluginV3Layer(IPluginV2Layer):
    pass
