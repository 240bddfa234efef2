"""onnxruntime's Python API on tactica's engines: `import tactica.ort as ort`. See docs/frameworks.md."""

from ._binding import IOBinding, OrtValue
from ._install import install
from ._providers import get_all_providers, get_available_providers, get_device
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._settings import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    preload_dlls,
    set_default_logger_severity,
)

__version__ = "1.24.0"
"""That of the API, which libraries probe."""
__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
]
