"""Tries one thing, and prints what came of it. Each runs in a process of its own, since a bad library may crash it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tactica
from tactica.errors import log
from tactica.runtime.discovery import open_device
from tactica.tools.samples import one_node

_FAMILIES = ("triton", "cublaslt", "cudnn", "hopper", "mma")
_PAUSE = 0.02


def _card(device: str) -> str:
    card = open_device(device)
    return card.description + ", in exclusive-process mode" * card.is_exclusive


def _nvrtc(device: str) -> str:
    """The version of the one that a build would take."""
    from tactica.backends.cuda import nvrtc

    capability = None
    with contextlib.suppress(tactica.DeviceError):
        capability = getattr(open_device(device), "capability", None)
    return "{}.{}".format(*nvrtc.choose(capability).version)


def _computes(device: str, operator: str, wanted: Callable[..., Any], *shapes: tuple[int, ...]) -> tactica.Engine:
    """Builds and runs one node, on small whole numbers, which every precision gets exactly."""

    rng = np.random.default_rng(0)
    inputs = {name: rng.integers(-2, 3, shape).astype(np.float16) for name, shape in zip("ab", shapes, strict=True)}
    model = one_node(operator, np.float16, dict(zip(inputs, shapes, strict=True)), None)
    engine = tactica.build(model, device=device, precision="fp16", effort=0)
    if not np.array_equal(engine.run(inputs)["result"], wanted(*(a.astype(np.float32) for a in inputs.values()))):
        raise tactica.DeviceError(f"a {operator} gave a wrong result")
    return engine


def _kernel(device: str) -> str:
    engine = _computes(device, "Add", np.add, (1000,), (1000,))
    return f"compiled, ran and gave the right result on {engine.device}"


def _timer(device: str) -> str:
    def pause() -> None:
        queue.synchronize()
        time.sleep(_PAUSE)

    with open_device(device).spare_queue() as queue:
        began = time.perf_counter()
        measured = queue.event_time(pause)
        actual = (time.perf_counter() - began) * 1e3
    if measured is None or not _PAUSE * 1e3 / 2 <= measured <= actual * 2:
        raise tactica.DeviceError(f"it gave {measured} ms for {actual:.1f} ms")
    return f"measured {measured:.1f} ms for a pause of {_PAUSE * 1e3:.0f} ms"


def _convolved(image: Any, weight: Any) -> Any:
    return np.einsum("nchwij,kcij->nkhw", np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3)), weight)


def _library_version(family: str) -> str:
    if family == "cublaslt":
        from nvmath.bindings import cublasLt

        number = cublasLt.get_version()
    else:
        number = sys.modules["cudnn"].backend_version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _family(family: str, device: str) -> str:
    os.environ["TACTICA_DISABLE"] = ",".join(other for other in _FAMILIES if other != family)
    if family == "cudnn":
        engine = _computes(device, "Conv", _convolved, (1, 32, 18, 18), (32, 32, 3, 3))
    else:
        engine = _computes(device, "MatMul", np.matmul, (128, 128), (128, 128))
    report = engine.report
    assert report is not None
    if family not in report.tactics or _complaints:
        raise tactica.DeviceError(next(iter([*report.passed_over, *_complaints]), "none of its kernels was used"))
    return "ran a kernel" if family == "triton" else f"library {_library_version(family)}, ran a kernel"


def _note_complaint(record: logging.LogRecord) -> bool:
    """A library that refuses a call is only warned of, and another tactic runs."""
    if "cannot run" in record.getMessage():
        _complaints.append(record.getMessage())
    return False


_complaints: list[str] = []
_PROBES: dict[str, Callable[[str], str]] = {"card": _card, "nvrtc": _nvrtc, "kernel": _kernel, "timer": _timer}
_PROBES |= {family: partial(_family, family) for family in _FAMILIES}


def main(name: str, device: str) -> None:
    log.addFilter(_note_complaint)
    try:
        outcome = [True, _PROBES[name](device)]
    except Exception as error:
        outcome = [False, str(error) or type(error).__name__]
    print("\n" + json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
