"""Time the host's side of `context.run` with the tensors of PyTorch, CuPy, JAX and tactica itself.

A library that is not installed is named and left out. The last result of each series must equal that of a run with
NumPy arrays.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import measure, models, report
from benchmarks.export import export
from benchmarks.runners import build_engine
from benchmarks.workloads import ALL, MODELS, Workload

MASKED = Workload("bert_base_masked-b1", "BERT-base x128 with a mask, 1", "bert_base_masked", (1, 128))
WORKLOADS = {work.name: work for work in (*ALL, MASKED)}
Arrays = dict[str, np.ndarray[Any, Any]]
ROUNDS = 21
SETS = {"Same": 1, "Three": 3, "New": measure.HOST_CALLS}


class Caller(NamedTuple):
    to_gpu: Callable[[Any], Any]
    to_host: Callable[[Any], Any]
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    can_be_written: bool = True


def callers(context: Any) -> dict[str, Caller]:
    pytorch = Caller(lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy())
    found = {
        "PyTorch": pytorch,
        "PyTorch, on a side stream": pytorch._replace(scope=partial(torch.cuda.stream, torch.cuda.Stream())),
        "tactica": Caller(context.to_device, np.asarray),
    }
    if importlib.util.find_spec("cupy"):
        import cupy

        found["CuPy"] = Caller(cupy.asarray, cupy.asnumpy)
    if importlib.util.find_spec("jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        jax.config.update("jax_enable_x64", True)  # for token numbers
        found["JAX"] = Caller(lambda x: jax.numpy.asarray(x).block_until_ready(), np.asarray, can_be_written=False)
    if missing := {"CuPy", "JAX"} - set(found):
        print(f"Not installed: {', '.join(sorted(missing))}")
    return found


class Series:
    """Calls of one context that go round so many sets of buffers."""

    def __init__(self, context: Any, caller: Caller, inputs: Arrays, outputs: Arrays | None, sets: int) -> None:
        self.context, self.caller, self.gives_outputs = context, caller, outputs is not None
        self.latest: dict[str, Any] = {}  # as in a caller's loop, which holds one result while it asks for the next
        self.microseconds: list[float] = []

        def on_gpu(arrays: Arrays | None) -> dict[str, Any] | None:
            return arrays and {name: caller.to_gpu(x) for name, x in arrays.items()}

        with caller.scope():
            self.calls = [partial(self.call, on_gpu(inputs), on_gpu(outputs)) for _ in range(sets)]

    def call(self, given: dict[str, Any], buffers: dict[str, Any] | None) -> None:
        self.latest.update(self.context.run(given, buffers))

    def time(self) -> None:
        with self.caller.scope():
            self.microseconds.append(measure.host_microseconds(self.calls, "cuda"))

    def checked_median(self, wanted: Arrays) -> str:
        for name, y in self.latest.items():
            np.testing.assert_array_equal(self.caller.to_host(y) if self.gives_outputs else y.numpy(), wanted[name])
        return f"{np.median(self.microseconds):.0f}"


def rows_of(name: str, folder: Path) -> list[list[str]]:
    work = WORKLOADS[name]
    model = MODELS[work.model]
    path = export(model, models.create(model.name), folder)
    job = {"device": "cuda", "build_options": {"effort": 0}}
    engine, _ = build_engine(model, path, [work.shape] * 3, work.precision, job)
    inputs = {key: x.numpy() for key, x in models.make_inputs(model, work.shape).items()}
    wanted = engine.run(inputs)
    table = {
        title: [
            Series(engine.context(), caller, inputs, outputs, sets) if caller.can_be_written or not outputs else None
            for outputs in ({key: np.zeros_like(y) for key, y in wanted.items()}, None)
            for sets in SETS.values()
        ]
        for title, caller in callers(engine.context()).items()
    }
    # Interleaved, since a shared host's speed can change by half from one second to the next.
    for series in [one for row in table.values() for one in row if one] * ROUNDS:
        series.time()
    return [
        [work.title, title, *(one.checked_median(wanted) if one else "" for one in row)] for title, row in table.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.callers", description=__doc__)
    usual = ["resnet50-b1", "rife_lite-b1", MASKED.name]
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=usual)
    parser.add_argument("--models", type=Path, metavar="DIR", help="keep ONNX files here, and reuse those present")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in args.only for row in rows_of(name, args.models or Path(scratch))]
    print(report.markdown(["Model", "Tensors", *SETS, *(f"{name}, inputs only" for name in SETS)], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
