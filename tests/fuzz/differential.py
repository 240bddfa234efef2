"""Builds random graphs, runs each at four shapes, and holds the results to ONNX's reference and onnxruntime.

    python tests/fuzz/differential.py --graphs 500 --seed 0 --device cuda --processes 16

A seed decides a graph, and the profile, precision and workspace of its build, which most often simulates sm_90.
`--show SEED` cuts a failing graph down and prints it. To run a sample under NVIDIA's memory checker:

    compute-sanitizer --report-api-errors no python tests/fuzz/differential.py --worker --device cuda --graphs 20
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx
from fuzz_graph import INFINITE_RUN, session
from fuzz_steps import RUNS, random_graph

import tactica
from tactica.backends.cpu import backend as cpu
from tactica.backends.cpu import numpy_kernels
from tactica.passes import pipeline

_TOLERANCES = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 16e-2, "int8": 0.25, "fp8": 0.25}
"""Relative to a value's `scale`. TF32 has the digits of float16, and bfloat16 three bits fewer."""
SEEDS_PER_C_BUILD = 16
"""The others run their loops in NumPy, which checks each address and takes a fifth of the time."""
_SEEDS_PER_WORKER = 500
_SECONDS_PER_GRAPH = 900
_BOUNDS_CHECKS = """
def inside(array, address, mask):
    assert not (((address < 0) | (address >= array.size)) & (mask != 0)).any(), "an access outside its tensor"

def load(array, address, mask, kind, unchecked=load):
    inside(array, np.asarray(address), mask)
    return unchecked(array, address, mask, kind)

def store(array, address, value, mask, *rest, unchecked=store):
    inside(array, np.asarray(address), mask)
    unchecked(array, address, value, mask, *rest)
"""


@contextlib.contextmanager
def in_checked_numpy():
    """Runs the CPU's loops in NumPy, where every address that C would touch is held to its tensor."""
    checked = mock.patch.object(numpy_kernels, "PRELUDE", numpy_kernels.PRELUDE + _BOUNDS_CHECKS)
    with checked, mock.patch.object(cpu, "find_compiler", return_value=None):
        yield


@dataclass(frozen=True)
class Way:
    """How a graph is built. The last two apply to the CPU."""

    profile: str
    precision: str
    workspace: int | None
    simulate: str | None
    numpy: bool

    @classmethod
    def of(cls, seed):
        rng = random.Random(f"way {seed}")
        profile, precision = (
            rng.choice(["none", "tight", "wide"]),
            rng.choices(list(_TOLERANCES), [22, 4, 16, 6, 1, 1])[0],
        )
        workspace, simulates = rng.choice([None, None, 0]), rng.random() < 0.5 or precision != "fp32"
        return cls(profile, precision, workspace, "sm_90" if simulates else None, seed % SEEDS_PER_C_BUILD != 0)

    def applied(self):
        return in_checked_numpy() if self.numpy else contextlib.nullcontext()

    def profiles(self, inputs):
        ranges = {}
        for value in inputs if self.profile != "none" else ():
            shapes = np.array([value.arrays[run].shape for run in RUNS], int)
            low, high = shapes.min(0), shapes.max(0)
            if self.profile == "wide":
                low, high = np.where(low < high, np.minimum(low, 1), low), np.where(low < high, high * 8, high)
            ranges[value.name] = (low.tolist(), shapes[0].tolist(), high.tolist())
        return [ranges]


def difference(have, want, allowed, settled=True):
    """Unless the value is `settled`, only its finite elements count."""
    if (have.shape, have.dtype) != (want.shape, want.dtype):
        return f"is {have.dtype}{list(have.shape)}, not {want.dtype}{list(want.shape)}"
    wrong = have != want
    if want.dtype.kind == "f":
        wrong = ~np.isclose(have, want, rtol=0, atol=allowed) & (settled | np.isfinite(want))
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        return f"differs in {wrong.sum()} of {wrong.size} elements: at {where} it is {have[where]}, not {want[where]}"
    return None


def fault(graph, outputs, way, device, effort):
    """What is wrong with the engine that gives these outputs, if anything is."""
    model, inputs = graph.model(outputs)
    try:
        with way.applied():
            options = {"effort": effort, "simulate": way.simulate if device == "cpu" else None}
            if way.precision in ("int8", "fp8"):
                options["calibration"] = [
                    {x.name: x.arrays[run] for x in inputs} for run in RUNS if run != INFINITE_RUN
                ]
            engine = tactica.build(model, way.profiles(inputs), device, way.precision, way.workspace, **options)
            if unfused := [note for note in engine.report.fallbacks if "left unfused" in note]:
                return unfused[0]
            for run in (*RUNS, RUNS[0]):
                given = {value.name: value.arrays[run].copy() for value in inputs}
                results = engine.run(given)
                if any(not np.array_equal(given[value.name], value.arrays[run]) for value in inputs):
                    return f"run {run} changed its inputs"
                for value in outputs:
                    have, allowed = results[value.name], _TOLERANCES[way.precision] * value.scale
                    if run == INFINITE_RUN and not value.known:
                        continue
                    found = difference(have, value.arrays[run], allowed, value.settled or run != INFINITE_RUN)
                    if found and not _onnxruntime_agrees(model, given, value.name, have, allowed):
                        return f"in run {run}, {value.name} {found}"
    except Exception as error:
        frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        return f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}: {error}"
    return None


def _onnxruntime_agrees(model, given, name, have, allowed):
    try:
        (want,) = session(model).run([name], given)
    except Exception:
        return False
    return difference(have, want, allowed) is None


def generated(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The reference warns of empty tensors.
        return random_graph(seed)


def check(seed, device="cpu", effort=0):
    return fault(*generated(seed), Way.of(seed), device, effort)


def show(seed, device, effort):
    (graph, outputs), way = generated(seed), Way.of(seed)
    for fewer in ([value] for value in graph.inner):
        if fault(graph, fewer, way, device, effort):
            outputs = fewer
            break
    for value in list(outputs):
        fewer = [other for other in outputs if other is not value]
        outputs = fewer if fewer and fault(graph, fewer, way, device, effort) else outputs
    model, inputs = graph.model(outputs)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        print(
            f"{tensor.name} = {array.tolist() if array.size < 9 and array.ndim < 2 else f'array{array.shape}'};",
            end=" ",
        )
    model.graph.ClearField("initializer")
    print("\n" + onnx.printer.to_text(model.graph))
    for value in (*inputs, *outputs):
        print(
            value.name, *(a.tolist() if a.dtype.kind != "f" and a.size == 1 else a.shape for a in value.arrays.values())
        )
    print(way, fault(graph, outputs, way, device, effort) or "It is right.", sep="\n")


def _work(seeds, options):
    """Check seeds in child processes, so that a crash or a hang costs only its own graph."""
    failed = 0
    while seeds:
        command = [sys.executable, __file__, "--worker", "--seed", str(seeds[0]), "--graphs", str(len(seeds))]
        command += ["--device", options.device, "--effort", str(options.effort)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                if found := json.loads(line):
                    print(f"seed {seeds[0]}: {found[:400]}", flush=True)
                    failed += 1
                seeds = seeds[1:]
        if seeds:
            print(f"seed {seeds[0]}: the process ended with status {child.returncode}", flush=True)
            failed, seeds = failed + 1, seeds[1:]
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first graph's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--effort", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--show", type=int, nargs="+", metavar="SEED")
    parser.add_argument("--worker", action="store_true", help="check in this process, and print a JSON line a graph")
    options = parser.parse_args()
    logging.getLogger("tactica").setLevel(logging.ERROR)
    pipeline.verify_each_pass = True
    seeds = range(options.seed, options.seed + options.graphs)
    with tempfile.TemporaryDirectory(prefix="tactica-fuzz-") as cache:
        os.environ.setdefault("TACTICA_CACHE", cache)
        if options.show:
            for seed in options.show:
                show(seed, options.device, options.effort)
            return 0
        if options.worker:
            for seed in seeds:
                signal.alarm(_SECONDS_PER_GRAPH)
                print(json.dumps(check(seed, options.device, options.effort)), flush=True)
            return 0
        each = min(_SEEDS_PER_WORKER, -(-len(seeds) // options.processes))
        with ThreadPoolExecutor(options.processes) as pool:
            shares = [seeds[at : at + each] for at in range(0, len(seeds), each)]
            failed = sum(pool.map(lambda share: _work(share, options), shares))
    print(f"{len(seeds) - failed} of {len(seeds)} graphs are right on {options.device}, from seed {options.seed}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
