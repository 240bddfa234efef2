"""`doctor`."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tactica
from tactica.backends.cpu.compiler import find_compiler
from tactica.backends.cuda import toolkit
from tactica.runtime import discovery
from tactica.runtime.files import cache_folder, others_can_write
from tactica.text import shell_words

_SECONDS = 120
_NO_GPU = "Engines run on the CPU, many times slower."
_GPU_FIX = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. Start a container with `--gpus all`."
_REINSTALL = "In tactica's checkout: pip install --force-reinstall ."
_OLDEST_FOR_CUDA_13 = 75
_OLDEST_FOR_TRITON = 80
_OF_CUDA_13 = ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cublas", "nvidia-cudnn-cu13")
_EXCLUSIVE = "in exclusive-process mode"


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    """"ok", "missing", "mismatched" or "broken"; or "unused" for what this machine has no use for."""
    found: str
    cost: str | None = None
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    """Whether a kernel runs on the device that was asked for: for "auto", on the GPU if there is a driver."""
    device: str | None
    """The one on which a kernel ran."""
    versions: dict[str, str]
    findings: list[Finding]


def _probe(name: str, device: str) -> tuple[bool, str]:
    """Whether it worked, and what it found or what went wrong."""
    path = os.pathsep.join(filter(None, (str(Path(tactica.__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", f"{__package__}.probes", name, device]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:  # With no cache, compilers really run.
            settings = {**os.environ, "PYTHONPATH": path, "TACTICA_CACHE": empty}
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, env=settings, cwd=empty
            )
    except subprocess.TimeoutExpired:
        return False, f"it hung for {_SECONDS} s"
    except OSError as error:
        return False, f"no process could be started to try it: {error}"
    with contextlib.suppress(ValueError, IndexError, TypeError):
        worked, text = json.loads(ended.stdout.splitlines()[-1])
        return worked, text
    last = (ended.stderr.strip().splitlines() or ["nothing was printed"])[-1][:300]
    return False, f"it crashed with exit status {ended.returncode}: {last}"


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _major(version: str) -> int:
    return int(re.match(r"\d*", version)[0] or 0)  # type: ignore[index]


def _driver_release() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text()):
            return f"{found[1]}, "
    return ""


def _clause(text: str) -> str:
    """What went wrong, without the advice that follows it."""
    return re.split(r"\. (?=[A-Z`])|\n", text.strip())[0].rstrip(".")[:300]


def _tried(name: str, probe: str, device: str, cost: str, fix: str) -> Finding:
    worked, text = _probe(probe, device)
    return Finding(name, "ok", text) if worked else Finding(name, "broken", _clause(text), cost, fix)


class _Gpu:
    def __init__(self, device: str) -> None:
        self._device, self._driver = device, discovery.driver_version()
        self._capability = 0
        self.runs = False

    @property
    def _extra(self) -> str:
        if Path("/etc/nv_tegra_release").exists():
            return "jetson"
        return discovery.extra_for(self._driver, self._capability)

    def _install(self, again: bool = False) -> str:
        """Installing an extra leaves CUDA 13's packages in place, and their libraries would be loaded first."""
        newer = [name for name in _OF_CUDA_13 if _installed(name)] if self._extra != "cuda13" else []
        removal = f"pip uninstall {' '.join(newer)}, and then " * bool(newer)
        flag = "--force-reinstall " * (again or bool(newer))
        return f'In tactica\'s checkout: {removal}pip install {flag}".[{self._extra}]"'

    def _newer_than_driver(self, version: str) -> bool:
        return self._driver is not None and _major(version) > self._driver // 1000

    def _bindings(self) -> Finding:
        version = _installed("cuda-bindings")
        if version is None:
            status = "missing" if self._driver else "unused"
            return Finding("CUDA bindings", status, "not installed", *[_NO_GPU, self._install()] * bool(self._driver))
        if self._newer_than_driver(version):
            found = f"{version}, which needs a driver for CUDA {_major(version)}"
            return Finding("CUDA bindings", "mismatched", found, "The GPU may not open.", self._install())
        return Finding("CUDA bindings", "ok" if self._driver else "unused", version)

    def _nvrtc(self) -> Finding:
        worked, text = _probe("nvrtc", self._device)
        cost = "No engine can be built for the GPU. Those built elsewhere still run."
        if self._driver is None:
            return Finding("NVRTC", "unused", text if worked else "not installed")
        if not worked:
            return Finding("NVRTC", "missing", _clause(text), cost, self._install())
        if self._newer_than_driver(text):
            return Finding(
                "NVRTC", "mismatched", f"{text}, whose kernels this driver cannot load", cost, self._install()
            )
        if _major(text) >= 13 and 0 < self._capability < _OLDEST_FOR_CUDA_13:
            return Finding("NVRTC", "mismatched", f"{text}, which has no code for this card", cost, self._install())
        return Finding("NVRTC", "ok", text)

    def _tool(self, name: str) -> Finding:
        tool, version = toolkit.TOOLS[name], toolkit.version(name)
        found = f"{tool.package} {version}" if version else "not installed"
        cost = f"Engines lose {tool.cost}."
        if self._driver is None or (name == "triton" and 0 < self._capability < _OLDEST_FOR_TRITON):
            return Finding(tool.title, "unused", found)
        if name in toolkit.disabled():
            return Finding(tool.title, "missing", f"{found}, turned off", cost, "unset TACTICA_DISABLE")
        full = self._extra in ("cuda12", "cuda13")
        upgrade = self._install() if full else f'pip install "{tool.package}>={".".join(map(str, tool.oldest))}"'
        if reason := toolkit.why_unusable(name):
            upgrade = "Update the driver." if "driver" in reason else upgrade
            return Finding(tool.title, "mismatched" if version else "missing", reason, cost, upgrade)
        if not self.runs:
            return Finding(tool.title, "unused", f"{found}, not tried")
        worked, text = _probe(name, self._device)
        if worked:
            return Finding(tool.title, "ok", f"{found}, {text}")
        return Finding(
            tool.title, "broken", f"{found}: {_clause(text)}", cost, self._install(True) if full else upgrade
        )

    def _card(self) -> Finding:
        if self._driver is None:
            return Finding("Card", "missing", "none can be seen without a driver")
        worked, text = _probe("card", self._device)
        if not worked:
            return Finding(
                "Card", "missing", _clause(text), _NO_GPU, self._install() if "packages" in text else _GPU_FIX
            )
        self._capability = int(found[1]) if (found := re.search(r"\(sm_(\d+)", text)) else 0
        return Finding("Card", "ok", text)

    def _trials(self, nvrtc: Finding) -> Iterator[Finding]:
        fix = nvrtc.fix or f"Update the driver, or install the packages again. {self._install(True)}"
        yield (kernel := _tried("GPU kernel", "kernel", self._device, _NO_GPU, fix))
        self.runs = kernel.status == "ok"
        cost = "Tactics are timed by the host's clock, so a slower one may win. TensorRT cannot build at all."
        yield _tried("Event timer", "timer", self._device, cost, "Update the driver; on a Jetson, JetPack.")

    def findings(self) -> Iterator[Finding]:
        if self._driver is None:
            fix = "If there is an NVIDIA card: sudo ubuntu-drivers install. Start a container with `--gpus all`."
            yield Finding("Driver", "missing", "no NVIDIA driver", _NO_GPU, fix)
        else:
            yield Finding("Driver", "ok", f"{_driver_release()}CUDA {self._driver // 1000}.{self._driver % 1000 // 10}")
        yield (card := self._card())
        yield self._bindings()
        yield (nvrtc := self._nvrtc())
        yield from self._trials(nvrtc) if card.status == "ok" else [Finding("Event timer", "unused", "not tried")]
        with ThreadPoolExecutor(1 if _EXCLUSIVE in card.found else None) as pool:
            yield from pool.map(self._tool, toolkit.TOOLS)


def _compiler() -> Finding:
    if compiler := find_compiler():
        return Finding("C compiler", "ok", compiler.version)
    cost = "On the CPU, loops run in NumPy, many times slower. The GPU does not need it."
    if chosen := os.environ.get("CC"):
        return Finding("C compiler", "broken", f"CC is {chosen!r}, which compiles nothing", cost, "unset CC")
    fixes = {"darwin": "xcode-select --install", "win32": "winget install LLVM.LLVM"}
    return Finding(
        "C compiler", "missing", "none that works", cost, fixes.get(sys.platform, "sudo apt install gcc libc6-dev")
    )


def _cache() -> Finding:
    folder = cache_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cost, fix = "Every build compiles and times everything again.", "export TACTICA_CACHE=/a/writable/folder"
        return Finding("Cache", "broken", f"{folder}: {error.strerror}", cost, fix)
    if others_can_write(folder):
        cost, fix = "Every build compiles everything again.", shell_words(["chmod", "go-w", str(folder)])
        return Finding("Cache", "broken", f"{folder}: another user can write to it", cost, fix)
    return Finding("Cache", "ok", str(folder))


def doctor(device: str = "auto") -> Diagnosis:
    """Say what this machine has, try each part, and say what any fault costs and what fixes it."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise tactica.DeviceError(f"unknown device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    card = device if ":" in device else "cuda:0"
    gpu = _Gpu(card)
    on_cpu = _tried("CPU kernel", "kernel", "cpu", "No engine runs on the CPU.", _REINSTALL)
    findings = [*(() if device == "cpu" else gpu.findings()), _compiler(), on_cpu, _cache()]
    wants_gpu = device != "cpu" and (device != "auto" or discovery.driver_version() is not None)
    versions = {"tactica": tactica.__version__, "Python": platform.python_version(), "system": platform.platform()}
    versions |= {name: found for name in ("numpy", "onnx", "onnxruntime") if (found := _installed(name))}
    working = card if gpu.runs else "cpu" if on_cpu.status == "ok" else None
    return Diagnosis(working == (card if wants_gpu else "cpu"), working, versions, findings)
