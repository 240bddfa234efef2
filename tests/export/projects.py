"""Models that reach all of an export, and how to build and run their projects."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import model, noise

import tactica
from tactica.export.project import Export

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ODD_NAME = 'a/../b "%s" \\ ??/ */ ${x} @KERNELS@ é\n#error'


def needs(*programs):
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    if sys.platform != "linux" or not all(found := [shutil.which(name, path=path) for name in programs]):
        pytest.skip(f"needs Linux with {', '.join(programs)}")
    return found


def cmake(*arguments):
    ended = subprocess.run([needs("cmake", "cc")[0], *map(str, arguments)], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "warning:" not in ended.stderr, ended.stderr


def build(source, folder, *settings, flags=""):
    cmake("-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Debug", f"-DCMAKE_C_FLAGS=-Wall {flags}", *settings)
    cmake("--build", folder, "-j", 2)


def export(engine, folder, **options):
    engine.save(path := folder.with_suffix(".engine"))
    Export(path, **options).write(folder)


@dataclass
class Runner:
    """The `run` program of a project."""

    command: list
    environment: dict = field(default=None, repr=False)

    def attempt(self, folder, calls, *flags):
        words = []
        for at, call in enumerate(calls):
            words += ["--then"] * (at > 0) + ["-o", folder / f"out{at}"] + ["--reset"] * ("reset" in call)
            for number, name in enumerate(name for name in call if name != "reset"):
                np.save(path := folder / f"in{at}-{number}.npy", call[name])
                words += ["--input", f"{name}={path}"]
        command = list(map(str, [*self.command, *words, *flags]))
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def results(self, folder, calls, names):
        ended = self.attempt(folder, calls)
        assert (ended.returncode, ended.stdout + ended.stderr) == (0, "")
        files = {name: name.replace("%", "%25").replace("/", "%2F") + ".npy" for name in names}
        return [{name: np.load(folder / f"out{at}" / files[name]) for name in names} for at in range(len(calls))]

    def failure(self, folder, calls, *flags):
        ended = self.attempt(folder, calls, *flags)
        assert ended.returncode == 1 and ended.stderr.startswith("error: "), ended.stderr
        return ended.stderr.removeprefix("error: ").strip()


def mixed():
    """Dynamic shapes, GEMMs, sizes from floats, values and data, If, Loop, and an output that is only passed on.

    One row changes a rank, which takes a plan of its own.
    """
    made = model(
        """(float[n, 8] x, int64[k] picks, int64[1] count, float[m] extra) => (float[n, 200] y, int64[2, ?] where,
        float[?, 8] chosen, float[?, 8] rows, float[8] total, float[n, ?] branch, float[?] filled, float[?, 8] scaled,
        float[m] same, float[m] sum, int64[?] dims) {
          wide = MatMul(x, w1) active = Relu(wide) product = MatMul(active, w2) y = Softmax(product)
          positive = Greater(x, zero) where = NonZero(positive)
          chosen = Gather(x, picks)
          trips = Size(picks) start = ReduceMax <keepdims = 0> (x, first)
          total, rows = Loop(trips, yes, start) <body = trip (int64 i, bool go, float[8] so_far) =>
              (bool again, float[8] next, float[8] row) {
            again = Identity(go) row = Tanh(so_far) next = Add(so_far, row) }>
          mean = ReduceMean <keepdims = 0> (x) is_high = Greater(mean, zero)
          branch = If(is_high) <then_branch = a () => (float[n, 16] twice) { twice = Concat <axis = 1> (x, x) },
                                else_branch = b () => (float[n, 8] minus) { minus = Neg(x) }>
          height = Shape <end = 1> (x) is_single = Equal(height, last)
          squeezed = If(is_single) <then_branch = c () => (float[8] lone) { lone = Squeeze(x, first) },
                                    else_branch = d () => (float[n, 8] many) { many = Identity(x) }>
          dims = Shape(squeezed)
          filled = Expand(mean, count)
          scaled = Resize(x, "", scales)
          same = Identity(extra) column = ReduceSum <keepdims = 0> (x, last) sum = Add(extra, column) }""",
        {
            "w1": noise(8, 300) / 3,
            "w2": noise(300, 200) / 17,
            "zero": np.float32(0),
            "yes": np.array(True),
            "first": [0],
            "last": [1],
            "scales": np.float32([1.7, 1]),
        },
    )
    for node in made.graph.node:
        node.name = ODD_NAME + node.output[0]
        node.output[:] = [ODD_NAME if name == "chosen" else name for name in node.output]
    made.graph.output[2].name = ODD_NAME
    return made


def mixed_engine(*row_ranges, device="cpu"):
    profiles = [
        {"x": ((low, 8), (high, 8), (high, 8)), "picks": ((0,), (3,), (9,)), "extra": ((1,), (high,), (high,))}
        for low, high in row_ranges
    ]
    return tactica.build(mixed(), profiles, device, "fp32", effort=0, value_ranges={"count": ([0], [4], [2**47])})


def mixed_call(rows, picks=(0,), count=3, shift=0.0):
    x = noise(rows, 8) + np.float32(shift)
    return {"x": x, "picks": np.array(picks, np.int64), "count": np.array([count]), "extra": noise(rows)}


MIXED_CALLS = [
    mixed_call(3, (2, -1, 0), shift=1),
    mixed_call(1, (), count=0, shift=-9),
    mixed_call(150, range(9), shift=-1),
    mixed_call(3, (1, 1, 1), shift=-1),
]
