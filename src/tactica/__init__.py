"""tactica turns an ONNX model into a tuned engine, and runs it."""

import importlib
from typing import TYPE_CHECKING

from tactica.api import build, load
from tactica.engine import Engine
from tactica.errors import DeviceError, EngineFileError, Error, ModelError, PluginError, ShapeError
from tactica.plugins.registry import load_plugins, plugin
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
    "ModelError",
    "PluginError",
    "ShapeError",
    "StepTime",
    "build",
    "load",
    "load_plugins",
    "plugin",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "ops":  # It imports ONNX, which running an engine has no need of.
            raise AttributeError(f"module 'tactica' has no attribute {name!r}")
        return importlib.import_module("tactica.ops")
