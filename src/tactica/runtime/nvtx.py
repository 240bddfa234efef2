"""Marks each step with an NVTX range, for Nsight, where TACTICA_NVTX is 1."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence

from tactica.errors import DeviceError

from .device import PreparedLaunch, Program


def are_wanted() -> bool:
    return os.environ.get("TACTICA_NVTX", "0") not in ("", "0")


class RangedProgram(Program):
    """It makes no CUDA graph, since a range marks only what the host launches inside it."""

    def __init__(self, steps: Sequence[tuple[str, Sequence[PreparedLaunch]]]) -> None:
        super().__init__([launch for _, launches in steps for launch in launches])
        try:
            self._steps, self._nvtx = steps, importlib.import_module("nvtx")
        except ImportError:
            raise DeviceError("TACTICA_NVTX is set, but the package `nvtx` is missing. Install it with pip.") from None

    def run(self) -> None:
        for name, launches in self._steps:
            self._nvtx.push_range(name)
            try:
                for launch in launches:
                    launch.run()
            finally:
                self._nvtx.pop_range()
