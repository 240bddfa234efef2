"""Calibration, and GEMMs of eight-bit operands."""

import struct

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cpu.backend import CpuBackend
from tactica.backends.specs import GemmSpec
from tactica.compiler import pipeline
from tactica.ir.dtypes import E4M3FN, F16, I8
from tactica.passes import pipeline as passes
from tactica.quantize.histogram import Histogram


def residual_network(seed=0):
    text = """(float[N,3,8,8] x) => (float[N,10] y) {
        stem = Conv<pads=[1,1,1,1]>(x, w0)
        a = Relu(stem)
        [inner] b = Conv<pads=[1,1,1,1]>(a, w1, bias)
        c = Relu(b)
        d = Conv(c, w2)
        e = Add(d, a)
        f = Relu(e)
        g = Conv<strides=[2,2]>(f, w2)
        h = Flatten(g)
        y = Gemm<transB=1>(h, w3)
    }"""
    shapes = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "bias": (16,), "w2": (16, 16, 1, 1), "w3": (10, 256)}
    return model(text, {name: noise(*shape, seed=seed) / 8 for name, shape in shapes.items()})


def batches(count=3):
    return [{"x": noise(4, 3, 8, 8, seed=seed)} for seed in range(count)]


def one_layer():
    return model('(float[N,32] "in: 0") => (float[N,8] y) { y = MatMul("in: 0", w) }', {"w": noise(32, 8)})


def build(made, calibration=None, precision="int8", device="cpu", **options):
    return tactica.build(made, device=device, precision=precision, calibration=calibration, effort=0, **options)


@pytest.fixture
def operand_types(monkeypatch):
    """Gives the CPU the GPU's eight-bit GEMMs, and collects the operand types of the GEMMs that builds then make."""
    monkeypatch.setattr(CpuBackend, "eight_bit_types", (I8, E4M3FN), raising=False)
    found, describe = [], pipeline.describe

    def watched(op, state):
        step = describe(op, state)
        if isinstance(step.spec, GemmSpec):
            found.append({step.spec.a.slot.dtype.name, step.spec.b.slot.dtype.name})
        return step

    monkeypatch.setattr(pipeline, "describe", watched)
    return found


@pytest.mark.parametrize(
    ("precision", "method"), [("int8", "minmax"), ("int8", "entropy"), ("int8", "percentile"), ("fp8", "minmax")]
)
def test_the_reported_error_is_the_real_one(device, precision, method):
    made = residual_network()
    engine = build(made, tactica.Calibration(iter(batches()), method), precision, device)
    pairs = [(engine.run(batch)["y"].ravel(), reference(made, batch)["y"].ravel()) for batch in batches()]
    errors = [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    report = engine.report.calibration
    assert (list(report.ranges), report.samples, report.compared) == (["a", "c", "f", "h"], 3, 3)
    assert report.relative_error["y"] == pytest.approx(max(errors), abs=1e-4)
    assert 0.99 < report.cosine["y"] < 1


def test_calibrated_int8_saturates(device):
    made = model("(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", {"w": np.eye(32, dtype=np.float32)})
    x = np.resize(np.float32([0, 1e30, -1e30, 300, -300, 2.5, -1.5, 0]), (4, 32))
    got = build(made, tactica.Calibration(ranges={"x": 127}), device=device).run({"x": x})
    assert_close(got, {"y": np.resize(np.float32([0, 127, -128, 127, -128, 2, -2, 0]), (4, 32))}, 1e-6)


def test_int8_rounds_activations_by_tensor_and_weights_by_column():
    x, w = noise(5, 32), noise(32, 8)
    step, steps = np.float32(2 / 127), np.abs(w).max(0) / 127
    wanted = (np.clip(np.rint(x / step), -128, 127) * step) @ (np.rint(w / steps) * steps)
    assert_close(build(one_layer(), tactica.Calibration(ranges={"in: 0": 2})).run({"in: 0": x}), {"y": wanted})


@pytest.mark.parametrize(("precision", "stored"), [("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_eight_bit_gemms_equal_the_simulation(request, precision, stored):
    made, settings = residual_network(), tactica.Calibration(ranges={"a": 3, "c": 3, "f": 4, "h": 2})
    simulated = build(made, settings, precision)
    assert any(f"no {stored} kernels" in line for line in simulated.report.fallbacks)
    operand_types = request.getfixturevalue("operand_types")
    engine = build(made, settings, precision)
    assert operand_types == [{"float32"}, *[{stored}] * 4]
    # A sum that differs in its last bit may round to the next level.
    assert_close(engine.run(batches()[0]), simulated.run(batches()[0]), 5e-3)
    if precision == "int8":  # The rest is in the epilogues.
        assert engine.report.steps.get("loop", 0) <= 1


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_scales_are_folded_into_the_weights(device, operand_types, monkeypatch, precision):
    monkeypatch.setattr(CpuBackend, "narrow_type", lambda self, precision: F16)
    made, settings = residual_network(), tactica.Calibration(ranges={"a": 3, "c": 3, "f": 4, "h": 2})
    folded = build(made, settings, precision, device)
    monkeypatch.setattr(passes, "MEMORY", [run for run in passes.MEMORY if run is not passes.fold_scales])
    plain = build(made, settings, precision, device)
    reads = [[len(step.buffers) for step in e._plans[0].steps() if step.kind == "conv"] for e in (folded, plain)]
    assert all(few <= many for few, many in zip(*reads, strict=True)) and sum(reads[0]) < sum(reads[1])
    assert_close(folded.run(batches()[0]), plain.run(batches()[0]), 5e-3)


@pytest.mark.parametrize(("also", "stored"), [("", "int8"), (", float[N,16,4,4] p", "float32")])
def test_a_pool_reads_bytes_unless_its_own_result_is_wanted(operand_types, also, stored):
    text = f"""(float[N,3,8,8] x) => (float[N,16,4,4] y{also}) {{
        a = Conv<pads=[1,1,1,1]>(x, u)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)
        y = Conv(p, w)
    }}"""
    made = model(text, {"u": noise(16, 3, 3, 3) / 4, "w": np.eye(16, dtype=np.float32)[..., None, None]})
    inputs = batches()[0]
    engine = build(made, tactica.Calibration(ranges={"p": 2}))
    plan = engine._plans[0]
    first = next(step for step in plan.steps() if step.kind == "conv")
    assert plan.buffers[first.buffers[0]].dtype.name == stored
    levels = np.clip(np.rint(reference(made, inputs)["y"] * 127 / 2), -128, 127)
    assert_close({"y": engine.run(inputs)["y"]}, {"y": np.float32(levels * 2 / 127)})


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(9), np.int16(-3), np.zeros((), E4M3FN.numpy)], ids=repr)
def test_quantizing_saturates_and_dequantizing_keeps_every_level(device, zero):
    text = (
        "(float[N,16] x) => (float[N,16] y) { q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero) }"
    )
    made = model(text, {"step": np.float32(0.5), "zero": zero}, opset=21)
    made.graph.output.append(onnx.helper.make_empty_tensor_value_info("q"))
    x = np.arange(-1200, 1200, dtype=np.float32).reshape(-1, 16) / 4
    x[0, :3] = np.inf, -np.inf, np.nan
    if zero.dtype.kind in "iu":
        limits = np.iinfo(zero.dtype)
        levels = np.clip(np.rint(np.where(np.isnan(x), -np.inf, x) * 2) + zero, limits.min, limits.max)
    else:
        levels = np.clip(x * 2, -448, 448).astype(zero.dtype).astype(np.float32)
    got = tactica.build(made, device=device, precision="fp32", effort=0).run({"x": x})
    np.testing.assert_array_equal(got["q"].astype(np.float32), levels)
    np.testing.assert_array_equal(got["y"], (levels - np.float32(zero)) / 2)


def test_merged_projections_keep_their_own_scales(operand_types):
    text = """(float[N,32] x) => (float[N,16] y) {
        q = MatMul(x, u)
        r = Add(q, bias)
        k = MatMul(x, v)
        y = Mul(r, k)
    }"""
    made, inputs = (
        model(text, {"u": noise(32, 16), "v": noise(32, 16, seed=1) / 100, "bias": noise(16)}),
        {"x": noise(9, 32)},
    )
    engine = build(made, [inputs])
    assert operand_types[-2:] == [{"float32"}, {"int8"}]
    assert_close(engine.run(inputs), reference(made, inputs), 0.02)


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.uint8(30)], ids=repr)
@pytest.mark.parametrize(
    ("node", "shape", "axis"),
    [("Conv<pads=[1,0,2,1], strides=[2,1]>", (8, 16, 3, 2), 0), ("Conv", (8, 16, 2, 2), 0), ("MatMul", (32, 8), 1)],
)
def test_explicit_quantization_reaches_the_gemm(device, operand_types, zero, node, shape, axis):
    text = f"""(float[N,16,H,32] x) => (float[?,?,?,?] y) {{
        q = QuantizeLinear(x, step, zero)
        a = DequantizeLinear(q, step, zero)
        b = DequantizeLinear<axis={axis}>(w, steps, zeros)
        y = {node}(a, b)
    }}"""
    weights = {"step": np.float32(0.02), "zero": zero, "steps": abs(noise(8)), "zeros": np.zeros(8, np.int8)}
    made = model(text, {**weights, "w": np.int8(noise(*shape) * 30)})
    engine = tactica.build(made, device=device, precision="fp32", effort=0)
    assert operand_types == [{"int8"}]
    for inputs in {"x": noise(2, 16, 5, 32)}, {"x": noise(1, 16, 2, 32)}:
        assert_close(engine.run(inputs), reference(made, inputs), 1e-5)


def test_dynamic_quantization_reaches_the_gemm(device, operand_types):
    text = """(float[N,64] x) => (int32[N,8] y) {
        q, step, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero, zeros)
    }"""
    made, inputs = model(text, {"w": np.int8(noise(64, 8) * 15), "zeros": np.zeros(8, np.int8)}), {"x": noise(3, 64)}
    assert_close(build(made, device=device).run(inputs), reference(made, inputs))
    assert operand_types == [{"int8"}]


def test_a_pinned_node_is_not_quantized(operand_types):
    build(residual_network(), tactica.Calibration(ranges=dict.fromkeys("acfh", 3)), pins={"inner": "fp32"})
    assert operand_types == [{"float32"}] * 2 + [{"int8"}] * 3


def test_the_cache_is_written_and_then_gives_the_same_engine(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", noise(4, 32, seed=number))
    cache, peak = tmp_path / "table", max(float(abs(noise(4, 32, seed=seed)).max()) for seed in range(2))
    first = build(one_layer(), tactica.Calibration(tmp_path, cache=cache))
    assert cache.read_text() == f"TRT-101600-MinMaxCalibration\nin: 0: {struct.pack('>f', peak / 127).hex()}\n"
    assert build(one_layer(), tactica.Calibration(cache=cache)).to_bytes() == first.to_bytes()


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_a_cache_from_tensorrt_is_read_loosely(line_end):
    cache = b"TRT-8XXX-EntropyCalibration2\r\n(Unnamed Layer* 4) [Shuffle]_output: 7f800000\r\nin: 0: 3C010204\r\n\0"
    report = build(one_layer(), tactica.Calibration(cache=cache.replace(b"\r\n", line_end))).report.calibration
    assert (report.method, report.ranges) == ("entropy", {"in: 0": pytest.approx(1)})


def test_nodes_without_a_range_are_named():
    engine = build(residual_network(), tactica.Calibration(ranges=dict.fromkeys("cfh", 3)))
    assert any("no range" in line and "'inner'" in line for line in engine.report.fallbacks)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs the range of each activation"),
        ({"cache": "missing.cache"}, "no cache at 'missing.cache'"),
        ({"data": []}, "data is empty"),
        ({"data": "."}, "holds no .npz or .npy"),
        ({"data": "nowhere"}, "cannot read the folder 'nowhere'"),
        ({"data": [noise(2, 32), noise(2, 31)]}, "sample 2 does not suit"),
        ({"data": [noise(2, 32) * np.inf]}, "NaN or infinite"),
        ({"data": [("image", "label")]}, "is a tuple"),
        ({"data": 5}, "not int"),
        ({"method": "kl"}, "unknown calibration method"),
        ({"percentile": 101}, "up to 100"),
        ({"ranges": {"in: 0": float("nan")}}, "a finite number"),
        ({"cache": b"<html>"}, "no calibration cache"),
        ({"cache": b"TRT-8602-MinMaxCalibration\nin: 0: 3c01"}, "line 2"),
        ({"cache": b"TRT-8602-MinMaxCalibration\nimages: 3c010204"}, "another model's"),
    ],
)
def test_scales_are_never_made_up(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tactica.Error, match=message):
        build(one_layer(), tactica.Calibration(**settings))


def test_calibration_is_refused_at_other_precisions():
    with pytest.raises(tactica.Error, match="int8 and fp8, not 'fp16'"):
        build(one_layer(), [noise(2, 32)], "fp16")


def test_a_histogram_that_grows_clips_only_the_outliers():
    histogram, values = Histogram(), abs(noise(200_000))
    for part in np.zeros(10**6, np.float32), values[:10], values[10:], np.float32([40]):
        histogram.add(part, binned=True)
    assert histogram.peak == 40
    assert histogram.percentile(99.9) == pytest.approx(np.percentile(values, 99.9), abs=0.03)
    assert 3 < histogram.entropy() < 8
