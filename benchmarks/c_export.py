"""Time the C export of a model beside Python's `context.run`, in one process and in turns, and compare their results.

Name an input again for another row. The first row's shapes are the opt of a model's profile, which spans all rows, and
each later row is a new shape for a context that has run the others. It exits with 1 if the results differ.
"""

import argparse
import ctypes
import faulthandler
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tactica
from tactica.cli.shapes import Dims, parse_shape_sets
from tactica.engine import plans_of
from tactica.export.project import Export
from tactica.text import format_dims
from tactica.tools.bench import on_device
from tactica.tools.samples import complete_inputs
from tactica.tools.timing import BufferedRun, wall_ms

Arrays = dict[str, np.ndarray[Any, Any]]
ROUND_MS = 20.0
BURST = 12  # A full launch queue would block the host.
MAX_RANK = 16
ERROR_LIMITS = {"fp32": 1e-4}
ERROR_LIMIT = 1e-2  # Where Python calls a library, the export rounds in other kernels.
_LISTS = """cmake_minimum_required(VERSION 3.16)
project(c_export C)
add_subdirectory(project)
add_executable(ready c_export.c)
add_library(timing MODULE c_export.c)
target_link_libraries(ready tactica_model ${CMAKE_DL_LIBS})
target_link_libraries(timing tactica_model ${CMAKE_DL_LIBS})
"""
_began = time.perf_counter()


def say(text: str) -> None:
    print(f"[{time.perf_counter() - _began:5.1f} s] {text}", flush=True)


class Shape(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), ("dims", ctypes.c_int64 * MAX_RANK))


class CRunner:
    """A context of the exported library."""

    def __init__(self, build: Path, weights: Path, engine: tactica.Engine, stream: int | None) -> None:
        self._library, self._outputs = ctypes.CDLL(str(build / "libtiming.so")), engine.outputs
        self._library.tactica_model_last_error.restype = ctypes.c_char_p
        self._library.tactica_model_last_warning.restype = ctypes.c_char_p
        loaded, self._context, self._stream = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(stream)
        ordinal = int(engine.device.partition(":")[2] or 0)
        self._check(self._library.tactica_model_load(os.fsencode(weights), ordinal, ctypes.byref(loaded)))
        self._check(self._library.tactica_model_create_context(loaded, ctypes.byref(self._context)))

    def _check(self, status: int) -> None:
        if status:
            raise SystemExit(f"The export failed: {self._library.tactica_model_last_error().decode()}")

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(getattr(self._library, f"tactica_model_{function}")(self._context, *arguments))

    def give(self, inputs: Arrays) -> None:
        for name, x in inputs.items():
            self._call("set_input_shape", name.encode(), ctypes.byref(Shape(x.ndim, x.shape)))
            self._call("upload", name.encode(), x.tobytes(), ctypes.c_size_t(x.nbytes))

    def enqueue(self, count: int) -> Sequence[float]:
        seconds = (ctypes.c_double * count)()
        self._check(self._library.enqueue_many(self._context, self._stream, count, seconds))
        return seconds[:]

    def synchronize(self) -> None:
        self._call("synchronize")

    def results(self) -> Arrays:
        found, shape = {}, Shape()
        for spec in self._outputs:
            self._call("result", spec.name.encode(), ctypes.byref(shape), None)
            y = found[spec.name] = np.empty(shape.dims[: shape.rank], spec.dtype.numpy)
            self._call("download", spec.name.encode(), ctypes.c_void_p(y.ctypes.data), ctypes.c_size_t(y.nbytes))
        return found

    def warning(self) -> str:
        return str(self._library.tactica_model_last_warning(self._context).decode())


class PythonRunner:
    """A context whose inputs and outputs lie on the device."""

    def __init__(self, engine: tactica.Engine, stream: int | None) -> None:
        self._context, self._stream = engine.context(), stream
        self.synchronize = self._context.synchronize

    def give(self, inputs: Arrays, outputs: Arrays) -> None:
        context = self._context
        self._run = BufferedRun(context, on_device(context, inputs), on_device(context, outputs), self._stream)

    def enqueue(self, count: int) -> Sequence[float]:
        return [wall_ms(self._run) / 1e3 for _ in range(count)]


Runner = CRunner | PythonRunner


class Timed(NamedTuple):
    ms: float
    """For each call, until the device has done them all."""
    host_ms: float


def timed(runner: Runner, count: int) -> Timed:
    began = time.perf_counter()
    seconds = runner.enqueue(count)
    runner.synchronize()
    return Timed((time.perf_counter() - began) * 1e3 / count, statistics.median(seconds) * 1e3)


def in_turns(runners: Sequence[Runner], rounds: int, sample: Callable[[Runner], float]) -> list[float]:
    """Each runner's median. They take turns to go first, so that a drift of the clocks falls on both alike."""
    samples: dict[Runner, list[float]] = {runner: [] for runner in runners}
    for turn in range(rounds):
        for runner in runners[:: -1 if turn % 2 else 1]:
            samples[runner].append(sample(runner))
    return [statistics.median(own) for own in samples.values()]


def error_between(got: Arrays, wanted: Arrays) -> float:
    """The worst output's relative L2 error. It is infinite for a wrong shape, or a NaN that only one has."""
    errors = [0.0]
    for name, y in wanted.items():
        if got[name].shape != y.shape:
            return math.inf
        a, b = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got[name], y))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        errors.append(float(np.linalg.norm(a[differs] - b[differs]) / (np.linalg.norm(b[np.isfinite(b)]) or 1)))
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def measure_row(c: CRunner, python: PythonRunner, inputs: Arrays, wanted: Arrays, rounds: int, on_gpu: bool) -> float:
    """Prints the times at one set of shapes, and gives the error."""

    def show(title: str, pair: Sequence[float], unit: str = "ms") -> None:
        say(f"  {title:<34} C {pair[0]:9.4f} {unit}   Python {pair[1]:9.4f} {unit}   {pair[0] / pair[1]:.3f}x")

    say(",".join(f"{name}:{format_dims(x.shape)}" for name, x in inputs.items()))
    c.give(inputs)
    python.give(inputs, wanted)
    both = c, python
    errors = []
    for title in ("first call", "second call"):  # The first launches directly, and the second builds a graph.
        calls = [timed(runner, 1) for runner in both]
        errors.append(error_between(c.results(), wanted))
        show(f"{title}, until done", [one.ms for one in calls])
        if on_gpu:
            show(f"{title}, host time", [one.host_ms for one in calls])
    say(f"  relative error of C from Python: {errors[0]:.1e} in the first call, {errors[1]:.1e} in the second")
    alone = in_turns(both, 3 * rounds if on_gpu else rounds, lambda runner: timed(runner, 1).ms)
    show("latency of one call and its wait", alone)
    if on_gpu:
        count = min(math.ceil(ROUND_MS / min(alone)), 200)
        show("latency back to back", in_turns(both, rounds, lambda runner: timed(runner, count).ms))
        burst = min(BURST, count)
        show("host time", in_turns(both, rounds, lambda runner: timed(runner, burst).host_ms * 1e3), "us")
    return max(*errors, error_between(c.results(), wanted))


def open_engine(args: argparse.Namespace, rows: list[dict[str, Dims]], folder: Path) -> tuple[tactica.Engine, Path]:
    if args.model.suffix != ".onnx":
        return tactica.load(args.model, args.device), args.model
    profile = {}
    for name, opt in rows[0].items():
        axes = list(zip(*(row[name] for row in rows), strict=True))
        profile[name] = tuple(map(min, axes)), opt, tuple(map(max, axes))
    engine = tactica.build(args.model, [profile] if profile else None, args.device, args.precision, effort=args.effort)
    engine.save(path := folder / "model.engine")
    return engine, path


def compile_project(folder: Path) -> Path:
    (folder / "CMakeLists.txt").write_text(_LISTS)
    shutil.copy(Path(__file__).with_suffix(".c"), folder)
    cmake = shutil.which("cmake") or shutil.which("cmake", path=os.path.dirname(sys.executable)) or "cmake"
    build, jobs = folder / "build", len(os.sched_getaffinity(0))
    configure = "-S", folder, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *["-GNinja"] * bool(shutil.which("ninja"))
    for arguments in (configure, ("--build", build, "-j", jobs, "--target", "ready", "timing")):
        ended = subprocess.run([cmake, *map(str, arguments)], capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(ended.stdout + ended.stderr)
    return build


def show_sizes(build: Path, weights: Path) -> None:
    support = sum(path.stat().st_size for path in build.glob("project/**/tactica_model.dir/support/*.o"))
    whole = (build / "project" / "libtactica_model.so").stat().st_size
    say(
        f"The support library's objects take {support / 1e3:.0f} KB, the library with its plans {whole / 1e3:.0f} KB, "
        f"and the weights {weights.stat().st_size / 1e6:.1f} MB."
    )


def show_load(build: Path, weights: Path, device: str) -> None:
    ended = subprocess.run([build / "ready", weights, device], capture_output=True, text=True)
    if ended.returncode:  # A card in exclusive mode admits no second process, and the other figures still count.
        say(f"A new process could not load it (status {ended.returncode}): {ended.stderr}")
        return
    opening, loading = map(float, ended.stdout.split())
    after = "" if device == "cpu" else f" after its CUDA context, which took {opening:.3f} s"
    say(f"A new process is ready in {loading:.3f} s{after}.")


def new_stream() -> int:
    from tactica.runtime.cuda.driver import check, cu

    return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def measure(args: argparse.Namespace, folder: Path) -> int:
    rows = parse_shape_sets(args.shapes, "SHAPES")
    engine, path = open_engine(args, rows, folder)
    if plans_of(engine).state:
        raise SystemExit("An engine with state gives other results at each call. Time it with the export's `run`.")
    calls = [complete_inputs(engine.inputs, engine.profiles, row) for row in rows]
    say(f"The engine is for {engine.device}, in {engine.precision}.")
    on_gpu = engine.device != "cpu"
    Export(path, "model", plans_of(engine).device.architecture if on_gpu else "cpu").write(folder / "project")
    say("Exported.")
    build, weights = compile_project(folder), folder / "project" / "tactica_model.weights"
    show_sizes(build, weights)
    show_load(build, weights, engine.device)
    stream, worst = new_stream() if on_gpu else None, 0.0
    c, python = CRunner(build, weights, engine, stream), PythonRunner(engine, stream)
    for inputs in calls:
        wanted = engine.context().run(inputs)  # In a context of its own, so that the shape is new to the timed one.
        worst = max(worst, measure_row(c, python, inputs, wanted, args.rounds, on_gpu))
        if c.warning():
            say(f"  the export's latest warning: {c.warning()}")
    limit = ERROR_LIMITS.get(engine.precision, ERROR_LIMIT)
    say(f"The worst error is {worst:.1e}, {'within' if worst <= limit else 'OUTSIDE'} the limit of {limit:.0e}.")
    return int(worst > limit)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.c_export", description=__doc__)
    parser.add_argument("model", type=Path, help="an .onnx file to build, or an engine")
    parser.add_argument("shapes", nargs="*", metavar="SHAPES", help="such as x:1x3x224x224 (default: opt)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16", help="for an .onnx file (default: fp16)")
    parser.add_argument("--effort", type=int, help="for an .onnx file; 0 builds soonest")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the engine, the project and its build here")
    args = parser.parse_intermixed_args()
    faulthandler.enable()  # A crash in the library then says which call it was.
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        return measure(args, folder)


if __name__ == "__main__":
    sys.exit(main())
