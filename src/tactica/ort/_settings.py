"""onnxruntime's settings for its own optimizer, threads and log. None changes a result, so they are only kept."""

from __future__ import annotations

import enum
import logging
from typing import Any

from tactica.errors import PluginError

_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = True
    enable_profiling = use_deterministic_compute = False
    execution_mode, graph_optimization_level = ExecutionMode.ORT_SEQUENTIAL, GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = intra_op_num_threads = log_verbosity_level = 0
    log_severity_level = -1
    logid = optimized_model_filepath = profile_file_prefix = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._dims: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The engine is built for that size alone."""
        self._dims[name] = size

    def register_custom_ops_library(self, path: str) -> None:
        raise PluginError(f"{path!r} holds operators for onnxruntime, which tactica cannot call. See tactica.plugin.")


class RunOptions:
    log_severity_level, log_verbosity_level, logid = -1, 0, ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def set_default_logger_severity(severity: int) -> None:
    logging.getLogger("tactica").setLevel(_LEVELS[severity])


def preload_dlls(*_: Any, **__: Any) -> None:
    """tactica finds CUDA's libraries by itself."""
