"""Finds the tools that make an engine fast, without importing the slow ones."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import re
from dataclasses import dataclass

from tactica.errors import DeviceError

from . import ptxas


@dataclass(frozen=True)
class Tool:
    title: str
    module: str
    package: str
    oldest: tuple[int, ...]
    cost: str
    """What an engine loses without it."""


TOOLS = {
    "triton": Tool(
        "Triton", "triton", "triton", (3, 6), "one family of fused GEMMs and attention, the only one for exact float32"
    ),
    "cublaslt": Tool("cuBLASLt", "nvmath", "nvmath-python", (1, 0), "the library's GEMMs"),
    "cudnn": Tool("cuDNN", "cudnn", "nvidia-cudnn-frontend", (1, 18), "the library's convolutions"),
}


def disabled() -> set[str]:
    """The tactic families that TACTICA_DISABLE names."""
    names = set(re.findall(r"[^\s,]+", os.environ.get("TACTICA_DISABLE", "").lower()))
    if unknown := sorted(names - {*TOOLS, "hopper", "mma"}):
        raise DeviceError(f"TACTICA_DISABLE holds {unknown[0]!r}. It takes any of {', '.join(TOOLS)}, hopper and mma.")
    return names


@functools.cache
def version(name: str) -> str | None:
    """The version of the Python package through which a tool is used."""
    try:
        return importlib.metadata.version(TOOLS[name].package) if importlib.util.find_spec(TOOLS[name].module) else None
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def why_unusable(name: str) -> str | None:
    """A clause, or None where the tool can be used."""
    found, tool = version(name), TOOLS[name]
    if name in disabled():
        return "it is turned off by TACTICA_DISABLE"
    if found is None:
        return f"{tool.package} is not installed"
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < tool.oldest:
        return f"{tool.package} {found} is older than {'.'.join(map(str, tool.oldest))}"
    if name == "triton" and ptxas.installed() and not ptxas.chosen():
        return f"{tool.package} {found} makes code that needs a newer driver"
    return None
