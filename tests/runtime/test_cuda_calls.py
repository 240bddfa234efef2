"""Calls with tensors that are already on the GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, model, noise, reference
from two_outputs import built, wanted

import tactica

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine():
    return built()


def test_repeated_calls_follow_changing_buffers_and_shapes(engine):
    torch = pytest.importorskip("torch")
    context, stream, calls = engine.context(), torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        for turn in range(24):
            x = noise((40, 7, 300)[turn % 3], 64, seed=turn, dtype=np.float16)
            given = torch.from_numpy(x).cuda()
            outputs = {"y": given.new_full((len(x), 32), np.nan), "z": torch.full_like(given, np.nan)}
            context.run({"x": given}, outputs, stream.cuda_stream)
            calls.append((x, given, outputs))
        for x, _, outputs in calls:
            assert_close({name: y.cpu().numpy() for name, y in outputs.items()}, wanted(x), 2e-3)
        _, given, outputs = calls[0]
        with pytest.raises(tactica.ShapeError, match="must be float16"):
            context.run({"x": given.float()}, outputs, stream.cuda_stream)
        with pytest.raises(tactica.ShapeError, match="'y' is"):
            context.run({"x": given}, calls[1][2], stream.cuda_stream)


def test_many_kernels_follow_buffers_that_come_back_and_buffers_that_do_not():
    torch = pytest.importorskip("torch")
    layers = " ".join(f"p{n} = MatMul(h{n}, w{n}) h{n + 1} = Add(p{n}, x)" for n in range(6))
    made = model(  # Its input is too large to be copied to a fixed place.
        f"(float16[2100,64] x) => (float16[2100,64] h6) {{ h0 = Relu(x) {layers} }}",
        {f"w{n}": noise(64, 64, seed=n, dtype=np.float16) / 16 for n in range(6)},
    )
    context = tactica.build(made, device="cuda", effort=0).context()
    sets = [[torch.empty(2100, 64, dtype=torch.float16, device="cuda") for _ in "xy"] for _ in range(12)]
    for turn, which in enumerate([0, 1, 2] * 4 + [0, 0, 3, 0, 3, 3] + list(range(12)) * 3):
        x, (given, buffer) = noise(2100, 64, seed=turn, dtype=np.float16), sets[which]
        context.run({"x": given.copy_(torch.from_numpy(x))}, {"h6": buffer.fill_(np.nan)}, 0)
        assert_close({"h6": buffer.cpu().numpy()}, reference(made, {"x": x}), 3e-3)
    (binding,) = context._session.executor._bindings.values()
    assert len(binding.program._kept) == 8


def test_few_kernels_follow_buffers_before_and_after_those_get_graphs_of_their_own():
    torch = pytest.importorskip("torch")
    context = built().context()
    sets = [[torch.empty(40, size, dtype=torch.float16, device="cuda") for size in (64, 32, 64)] for _ in range(5)]
    for turn, which in enumerate([0, 1, 2] * 12 + [3, 0, 0, 4, 4, 1, 3, 2]):
        x, (given, y, z) = noise(40, 64, seed=turn, dtype=np.float16), sets[which]
        context.run({"x": given.copy_(torch.from_numpy(x))}, {"y": y.fill_(np.nan), "z": z.fill_(np.nan)}, 0)
        assert_close({"y": y.cpu().numpy(), "z": z.cpu().numpy()}, wanted(x), 2e-3)
    (binding,) = context._session.executor._bindings.values()
    assert len(binding.program._kept) == 3


def test_results_stay_the_callers_and_their_memory_is_reused_after(engine):
    context, xs = engine.context(), [noise(40, 64, seed=seed, dtype=np.float16) for seed in range(6)]
    held = [context.run({"x": context.to_device(x)}) for x in xs]
    for x, outputs in zip(xs, held, strict=True):
        assert_close({name: y.numpy() for name, y in outputs.items()}, wanted(x), 2e-3)
    del held, outputs
    given = {"x": context.to_device(xs[0])}
    assert len({context.run(given)["y"]._array.address for _ in range(50)}) <= 4


@pytest.mark.parametrize("gives_buffers", [False, True])
@pytest.mark.parametrize("gives_stream", [False, True])
def test_a_repeated_call_skips_the_checks_whatever_it_leaves_out(engine, gives_buffers, gives_stream, monkeypatch):
    torch = pytest.importorskip("torch")
    context, calls = engine.context(), []
    for turn in range(8):
        x = noise((40, 7)[turn % 2], 64, seed=turn, dtype=np.float16)
        given = torch.from_numpy(x).cuda()
        buffers = {"y": given.new_full((len(x), 32), np.nan), "z": torch.full_like(given, np.nan)}
        calls.append((x, context.run({"x": given}, buffers if gives_buffers else None, 0 if gives_stream else None)))
        if turn == 3:  # The arena has stopped growing.
            monkeypatch.setattr(context._session, "_execute", None)
    for x, outputs in calls:
        assert_close({name: torch.from_dlpack(y).cpu().numpy() for name, y in outputs.items()}, wanted(x), 2e-3)


def test_its_own_arrays_skip_the_checks_unless_another_stream_made_them(engine, monkeypatch):
    torch = pytest.importorskip("torch")
    first, second, side = engine.context(), engine.context(), torch.cuda.Stream()
    for seed in range(4):
        x = noise(40, 64, seed=seed, dtype=np.float16)
        given = torch.from_numpy(x).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
        negated = first.run({"x": given}, stream=side.cuda_stream)["z"]
        assert_close({name: y.numpy() for name, y in second.run({"x": negated}).items()}, wanted(-x), 2e-3)
    second.run({"x": second.to_device(x)})
    monkeypatch.setattr(second._session, "_execute", None)
    outputs = second.run({"x": second.run({"x": second.to_device(x)})["z"]})
    assert_close({name: y.numpy() for name, y in outputs.items()}, wanted(-x), 2e-3)


def test_a_call_with_no_stream_waits_for_the_stream_that_makes_its_inputs(engine):
    torch = pytest.importorskip("torch")
    context, x = engine.context(), noise(40, 64, dtype=np.float16)
    source = torch.from_numpy(x).cuda()
    given = torch.zeros_like(source)
    for _ in range(3):
        context.run({"x": given})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        outputs = context.run({"x": given.copy_(source)})
    assert_close({name: y.numpy() for name, y in outputs.items()}, wanted(x), 2e-3)


@pytest.fixture
def on_cudnn(monkeypatch):
    """A model and its engine."""
    pytest.importorskip("cudnn")
    monkeypatch.setenv("TACTICA_DISABLE", "hopper,mma,triton,cublaslt")
    text = "(float[N,16,23,19] x) => (float[N,24,?,?] y) { c = Conv(x, w) y = MaxPool<kernel_shape=[2,2]>(c) }"
    made = model(text, {"w": noise(24, 16, 3, 3)})
    profile = {"x": ((1, 16, 23, 19), (5, 16, 23, 19), (9, 16, 23, 19))}
    engine = tactica.build(made, [profile], "cuda", "fp16", effort=0)
    assert "cudnn" in engine.report.tactics
    return made, engine


def test_a_librarys_plan_for_a_tuned_shape_is_made_at_load_and_serves_every_context(on_cudnn, monkeypatch):
    from tactica.runtime.cuda import cudnn

    (made, engine), inputs, planned = on_cudnn, {"x": noise(5, 16, 23, 19)}, []
    monkeypatch.setattr(cudnn, "_planned", lambda *arguments: planned.append(arguments))
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(engine.run, [inputs] * 32):
            assert_close(outputs, reference(made, inputs), 2e-3)
    assert planned == []


def output_of(script, *arguments):
    ended = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout, ended.stderr


def test_a_librarys_plans_end_quietly_and_still_serve_an_exit_handler(on_cudnn, tmp_path):
    on_cudnn[1].save(tmp_path / "engine")
    script = """
import ctypes, numpy, sys, tactica
context, inputs = tactica.load(sys.argv[1], "cuda").context(), {"x": numpy.ones((5, 16, 23, 19), "f4")}
first = context.run(inputs)["y"]
"""
    leak = "ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))"
    assert output_of(script + leak, tmp_path / "engine") == ("", "")
    handler = "import atexit; atexit.register(lambda: print((context.run(inputs)['y'] == first).all()))"
    assert output_of(handler + script, tmp_path / "engine")[0] == "True\n"


@pytest.mark.parametrize("power", [42, 44, 62])
def test_more_blocks_than_a_gpu_launches_is_an_error_and_the_context_goes_on(power):
    made = model("(float[1] x, int64[2] shape) => (y) { [spread] y = Expand(x, shape) }")
    context, x = tactica.build(made, device="cuda", effort=0).context(), np.float32([3])
    with pytest.raises(tactica.DeviceError, match=f"'spread' .* at most 2,147,483,647. .* {4 * 2**power:,} bytes"):
        context.run({"x": x, "shape": np.int64([2 ** (power // 2)] * 2)})
    assert context.run({"x": x, "shape": np.int64([1, 2])})["y"].tolist() == [[3, 3]]


def test_memory_that_outlives_the_modules_ends_quietly():
    script = """
import os, numpy, tactica.runtime.cuda.device as module
os.kept = module, module.open_gpu(0).allocate(64)
numpy.kept = os.kept
"""
    assert output_of(script) == ("", "")


def test_steps_carry_ranges_when_asked(engine, monkeypatch):
    events = []
    monkeypatch.setitem(
        sys.modules, "nvtx", SimpleNamespace(push_range=events.append, pop_range=lambda: events.append(0))
    )
    monkeypatch.setenv("TACTICA_NVTX", "1")
    x, context = noise(40, 64, dtype=np.float16), engine.context()
    assert_close(context.run({"x": x}), wanted(x), 2e-3)
    assert events == ["MatMul -> p", 0, "Neg -> z", 0]
