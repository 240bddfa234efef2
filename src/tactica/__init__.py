"""tactica turns an ONNX model into a tuned engine, and runs it."""

import concurrent.futures.thread  # noqa: F401  # filelock needs it, and it fails once the main thread has ended.
import importlib
from typing import TYPE_CHECKING

from tactica.errors import DeviceError, EngineFileError, Error, ModelError, PluginError, ShapeError

if TYPE_CHECKING:
    from tactica.api import build, load
    from tactica.engine import Engine
    from tactica.inputs.images import Images
    from tactica.plugins.registry import load_plugins, plugin
    from tactica.pytorch.modules import compile
    from tactica.quantize.settings import Calibration
    from tactica.report import BuildReport
    from tactica.runtime.context import Context, StepTime
    from tactica.runtime.dlpack import DeviceArray

__version__ = "0.1.0"
__all__ = [
    "BuildReport",
    "Calibration",
    "Context",
    "DeviceArray",
    "DeviceError",
    "Engine",
    "EngineFileError",
    "Error",
    "Images",
    "ModelError",
    "PluginError",
    "ShapeError",
    "StepTime",
    "build",
    "compile",
    "load",
    "load_plugins",
    "plugin",
]
# Each name is imported on first use, so that `tactica --help` and a build's child processes start quickly.
_HOMES = {
    "build": "api",
    "load": "api",
    "compile": "pytorch.modules",
    "Engine": "engine",
    "Images": "inputs.images",
    "load_plugins": "plugins.registry",
    "plugin": "plugins.registry",
    "Calibration": "quantize.settings",
    "BuildReport": "report",
    "Context": "runtime.context",
    "StepTime": "runtime.context",
    "DeviceArray": "runtime.dlpack",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return importlib.import_module("tactica.ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'tactica' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tactica.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
