"""An export for a GPU. Where there is none, these run on the emulator."""

import importlib.util
import os
import subprocess
from pathlib import Path

import emulator
import numpy as np
import pytest
from projects import MIXED_CALLS, SANITIZERS, Runner, build, export, mixed_call, mixed_engine, needs
from support import assert_close, model, noise, reference

import tactica
from tactica.plan.launches import TmaDescriptor
from tactica.plan.plan import ReadCounts
from tactica.runtime.discovery import driver_version

_ASAN = {"ASAN_OPTIONS": "protect_shadow_gap=0:detect_leaks=0"}  # The driver maps memory there, and keeps some.


def built(engine, folder, environment=os.environ, **options):
    export(engine, folder / "project", **options)
    build(folder / "project", folder / "build", flags=SANITIZERS)
    return Runner([folder / "build" / "run"], {**environment, **_ASAN})


def network():
    """A convolution, a GEMM, a recurrent layer with state, and an index."""
    return model(
        """(float[n, 64, 8, 8] x, int64[2] picks, float[1, 2, 64] h) => (float[n, 2] y, float[1, 2, 64] h2) {
          c = Conv <pads = [1, 1, 1, 1]> (x, filters) r = Relu(c) flat = Reshape(r, rows)
          m = MatMul(flat, w) t = ReduceMean <keepdims = 0> (m, one) y = Gather <axis = 1> (t, picks)
          steps = Reshape(t, pairs) all, h2 = RNN <hidden_size = 64> (steps, rw, rr, "", "", h) }""",
        {
            "filters": noise(64, 64, 3, 3) / 24,
            "w": noise(64, 64) / 8,
            "rw": noise(1, 64, 32) / 6,
            "rr": noise(1, 64, 64) / 8,
            "rows": [-1, 64, 64],
            "pairs": [-1, 2, 32],
            "one": [1],
        },
    )


@pytest.mark.gpu
def test_half_precision_with_state_gives_the_bits_of_python(tmp_path, monkeypatch):
    from tactica.backends.cuda.recurrent import kernels

    ways = kernels.partitions
    monkeypatch.setattr(kernels, "partitions", lambda *given: [one for one in ways(*given) if one.exchange == "grid"])
    engine = tactica.build(network(), None, "cuda", "fp16", effort=0, state={"h": "h2"})
    launches = list(engine._plans[0].launches())
    if engine.targets[0] == "sm_90":
        maps = [one for launch in launches for one in launch.arguments if isinstance(one, TmaDescriptor)]
        assert {one.corners is None for one in maps} == {True, False}
        assert any(one.dependent_launch for one in launches) and any(one.cooperative for one in launches)
    runner, context = built(engine, tmp_path), engine.context()
    # The second call builds a graph. The third outgrows the arena, so the last updates that graph.
    calls = [{"x": noise(n, 64, 8, 8, seed=at), "picks": np.array([at, -1])} for at, n in enumerate((1, 1, 3, 1))]
    for call, got in zip(calls, runner.results(tmp_path, calls, ["y"]), strict=True):
        assert_close(got, context.run(call), 0)
    assert "float16 overflowed" in runner.failure(tmp_path, [calls[0] | {"x": calls[0]["x"] * 1e6}])
    assert "index that is out of range" in runner.failure(tmp_path, [calls[0] | {"picks": np.array([0, 64])}])
    assert "there is no device cuda:99" in runner.failure(tmp_path, [], "--device", 99)


@pytest.mark.gpu
def test_eight_bits_give_the_bits_of_python(tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "cublaslt,cudnn")
    text = """(float[n,32,12,12] x) => (float[n,32,12,12] y) {
        a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = Conv<group=8, pads=[1,1,1,1]>(b, v) y = Conv(c, w) }"""
    made = model(text, {"u": noise(32, 32, 3, 3) / 17, "v": noise(32, 4, 3, 3) / 6, "w": noise(32, 32, 1, 1) / 6})
    calls = [{"x": noise(n, 32, 12, 12, seed=n)} for n in (2, 2, 3, 1)]
    engine = tactica.build(made, None, "cuda", "int8", effort=0, calibration=calls[:1])
    assert any(buffer.dtype.name == "int8" for buffer in engine._plans[0].buffers)
    for call, got in zip(calls, built(engine, tmp_path).results(tmp_path, calls, ["y"]), strict=True):
        assert_close(got, engine.run(call), 0)


@pytest.mark.gpu
def test_branches_side_by_side_give_the_bits_of_python(tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "cublaslt,cudnn")
    text = """(float[n,16,9,9] x) => (float[n,16,9,9] y) {
        t = Tanh(x) a = Conv(t, u) b = Conv<pads=[1,1,1,1]>(t, w) both = Concat<axis=1>(a, b) y = Conv(both, v) }"""
    made = model(text, {"u": noise(16, 16, 1, 1), "w": noise(16, 16, 3, 3), "v": noise(16, 32, 1, 1)})
    engine = tactica.build(made, None, "cuda", "fp16", effort=0)
    assert any(step.overlaps for step in engine._plans[0].steps())
    calls = [{"x": noise(2, 16, 9, 9, seed=seed)} for seed in range(3)]
    for call, got in zip(calls, built(engine, tmp_path).results(tmp_path, calls, ["y"]), strict=True):
        assert_close(got, engine.run(call), 0)


@pytest.mark.gpu
def test_control_flow_gives_the_bits_of_python(tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "cublaslt,cudnn")  # An export has other kernels in their place.
    engine = mixed_engine((1, 200), device="cuda")
    runner, calls = built(engine, tmp_path), [MIXED_CALLS[at] for at in (0, 2, 3, 0)]
    for call, got in zip(calls, runner.results(tmp_path, calls, [spec.name for spec in engine.outputs]), strict=True):
        assert_close(got, engine.run(call), 0)
    assert "run on an untuned plan" in runner.attempt(tmp_path, [mixed_call(1)]).stderr
    assert "cannot run at this shape" in runner.failure(tmp_path, [mixed_call(3, count=2**45)])


@pytest.mark.gpu
def test_counts_on_the_device_give_the_bits_and_the_errors_of_python(tmp_path):
    """The host reads the first count, for an output and a branch. A kernel reports a bad second one."""
    made = model(
        """(float[n] x, float[n] z) => (float[?, 2] y, float[1, 2] sums) {
          p = Greater(x, zero) a = Compress(x, p) pairs = Reshape(a, shape) y = Softmax(pairs)
          many = Size(a) few = Less(many, nine)
          w = If(few) <then_branch = t () => (float[n] same) { same = Identity(z) },
                       else_branch = e () => (float[n] more) { peak = ReduceMax(a) more = Mul(z, peak) }>
          q = Greater(z, zero) b = Compress(w, q) rows = Reshape(b, shape) sums = ReduceSum(rows, first) }""",
        {"zero": np.float32(0), "nine": 9, "shape": [-1, 2], "first": [0]},
    )
    engine = tactica.build(made, {"n": (1, 100, 300)}, "cuda", "fp32", effort=0)
    assert engine._plans[0].reported and any(isinstance(item, ReadCounts) for item in engine._plans[0].body.items)

    def call(length, *counts):
        signs = (np.where(np.arange(length) < count, 1, -1).astype(np.float32) for count in counts)
        return dict(zip("xz", (np.abs(noise(length)) * sign for sign in signs), strict=True))

    runner, calls = built(engine, tmp_path), [call(100, 20, 6), call(100, 0, 0), call(300, 300, 2), call(100, 4, 90)]
    for given, got in zip(calls, runner.results(tmp_path, calls, ["y", "sums"]), strict=True):
        assert_close(got, engine.run(given), 0)
        assert_close(got, reference(made, given))
    for bad in (call(100, 7, 2), call(100, 2, 11)):
        with pytest.raises(tactica.ShapeError, match="Reshape") as raised:
            engine.run(bad)
        assert runner.failure(tmp_path, [bad]) == str(raised.value)


@pytest.mark.gpu
def test_it_exports_for_a_card_that_is_absent(tmp_path):
    if not emulator.is_active():
        pytest.skip("only the emulator can be another card")
    made, inputs = (
        model("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", {"w": noise(32, 32)}),
        noise(5, 32),
    )
    runner = built(tactica.build(made, None, "cpu", "fp16"), tmp_path, target="sm_87")
    assert "exported for sm_87, and this GPU is" in runner.failure(tmp_path, [])
    runner.environment |= emulator.Machine.named("sm_87").variables()
    for got in runner.results(tmp_path, [{"x": inputs}] * 2, ["y"]):
        assert_close(got, reference(made, {"x": inputs}), 1e-2)
    for setting, words in (("memory_bytes=4096", "the GPU is out of memory"), ("driver=11040", "driver may be older")):
        runner.environment |= emulator.Machine.named(f"sm_87,{setting}").variables()
        assert words in runner.failure(tmp_path, [{"x": inputs}])


def test_the_drivers_declarations_match_nvidias_header(tmp_path):
    """The emulator has declarations of its own, so it cannot show this."""
    if not (triton := importlib.util.find_spec("triton") if not emulator.is_active() else None):
        pytest.skip("cuda.h comes with Triton")
    export(
        tactica.build(model("(float[4] x) => (float[4] y) { y = Relu(x) }"), None, "cpu"),
        tmp_path / "p",
        target="sm_90",
    )
    folders = (
        Path(triton.origin).parent / "backends" / "nvidia" / "include",
        tmp_path / "p" / "support",
        tmp_path / "p" / "include",
    )
    check = Path(__file__).with_name("driver_check.c")
    subprocess.run([*needs("cc"), "-fsyntax-only", *(f"-I{folder}" for folder in folders), check], check=True)


def test_a_new_stream_with_the_handle_of_a_destroyed_one_waits_for_its_work(tmp_path):
    """The emulator neither reuses handles nor lets streams race, so the driver is a mock."""
    if emulator.is_active():
        pytest.skip("it needs no driver")
    engine = tactica.build(model("(float[4] x) => (float[4] x) {}"), None, "cpu")
    export(engine, project := tmp_path / "p", target="sm_90")
    sources = Path(__file__).with_name("stream_reuse.c"), project / "support/cuda.c", project / "support/errors.c"
    flags = f"-I{project}/support", f"-I{project}/include", "-ffunction-sections", "-Wl,--gc-sections"
    subprocess.run([*needs("cc"), *flags, *sources, "-o", tmp_path / "check"], check=True)
    assert subprocess.check_output(tmp_path / "check", text=True).split() == ["0", "0", "1", "2"]


@pytest.mark.skipif(driver_version() is not None, reason="the tests run on this GPU")
def test_on_the_emulator():
    needs("cmake", "cc")
    assert "6 passed" in emulator.python("sm_90,processors=16", "-m", "pytest", "-qx", "-pno:cacheprovider", __file__)
