"""Marks each step with an NVTX range, for Nsight, where TACTICA_NVTX is 1."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from tactica.errors import DeviceError

from .device import PreparedLaunch, Program


def are_wanted() -> bool:
    return os.environ.get("TACTICA_NVTX", "0") not in ("", "0")


@functools.cache
def _markers() -> tuple[Callable[[str], Any], Callable[[], Any]]:
    """The functions that open and close a range."""
    try:
        nvtx = importlib.import_module("nvtx")
    except ImportError:
        raise DeviceError("TACTICA_NVTX is set, but the package `nvtx` is missing. Install it with pip.") from None
    return nvtx.push_range, nvtx.pop_range


class RangedProgram(Program):
    """It makes no CUDA graph, since a range marks only what the host launches inside it."""

    def __init__(self, steps: Sequence[tuple[str, Sequence[PreparedLaunch]]]) -> None:
        super().__init__([launch for _, launches in steps for launch in launches])
        self._steps, self._markers = steps, _markers()

    def run(self) -> None:
        push, pop = self._markers
        for name, launches in self._steps:
            push(name)
            try:
                for launch in launches:
                    launch.run()
            finally:
                pop()
