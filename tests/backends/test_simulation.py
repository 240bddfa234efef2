"""`simulate` gives a card's storage types and operand rounding on the CPU."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica

X, W, V = noise(8, 32), noise(32, 32, seed=1), noise(32, 16, seed=2)
TWO_LAYERS = model(
    "(float[N,32] x) => (float[N,16] y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v) }", {"w": W, "v": V}
)


def in_tf32(array):
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, fraction)) / 2048, exponent).astype(np.float32)


ROUNDINGS = {
    "fp32": lambda array: array,
    "tf32": in_tf32,
    "fp16": lambda array: array.astype(np.float16).astype(np.float32),
    "bf16": lambda array: array.astype(ml_dtypes.bfloat16).astype(np.float32),
}


@pytest.mark.parametrize(
    ("card", "precision", "rounding"),
    [*(("sm_90", name, name) for name in ROUNDINGS), ("sm_75", "tf32", "fp32"), ("sm_75", "bf16", "fp32")],
)
def test_operands_are_rounded_as_the_card_rounds_them(card, precision, rounding):
    rounded = ROUNDINGS[rounding]
    wanted = rounded(np.maximum(rounded(X) @ rounded(W), 0)) @ rounded(V)
    engine = tactica.build(TWO_LAYERS, precision=precision, simulate=card)
    assert engine.device == "cpu"
    assert_close(engine.run({"x": X}), {"y": wanted}, 5e-5)


@pytest.mark.parametrize(
    ("settings", "rounding"),
    [({}, "tf32"), ({"tf32": False}, "fp32"), ({"tf32": False, "pins": {"*": "tf32"}}, "tf32")],
)
def test_what_float16_cannot_hold_uses_tf32_only_if_it_may(settings, rounding):
    made, x = model("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", {"w": W}), X * 1e6
    engine = tactica.build(made, precision="fp16", simulate="sm_90", sample_inputs={"x": x}, **settings)
    rounded = ROUNDINGS[rounding]
    assert_close({"y": engine.run({"x": x})["y"] / 1e6}, {"y": rounded(x) @ rounded(W) / 1e6}, 5e-5)


def test_attention_rounds_its_softmax():
    made = model(
        "(float[8,32] q, float[32,32] k, float[32,16] v) => (float[8,16] y)"
        "{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"
    )
    rounded, inputs = ROUNDINGS["bf16"], {"q": X / 4, "k": W, "v": V}
    scores = rounded(X / 4) @ rounded(W)
    weights = rounded(np.exp(scores - scores.max(1, keepdims=True)))
    got = tactica.build(made, precision="bf16", simulate="sm_90").run(inputs)
    assert_close(got, {"y": weights @ rounded(V) / weights.sum(1, keepdims=True)}, 5e-5)


def test_tf32_keeps_infinities_and_nan():
    x = X.copy()
    x[0, 0], x[1, 0], x[2, 0] = np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)
    made = model("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", {"w": W})
    assert_close(tactica.build(made, simulate="sm_90").run({"x": x}), reference(made, {"x": x}), 1e-3)


@pytest.mark.parametrize(
    ("card", "precision", "operand"),
    [("sm_90", "int8", "int8"), ("sm_90", "fp8", "float8_e4m3fn"), ("sm_80", "fp8", "float16")],
)
def test_products_read_eight_bits_where_the_card_has_them(card, precision, operand):
    engine = tactica.build(TWO_LAYERS, precision=precision, calibration=[{"x": X}], simulate=card)
    (plan,) = engine._plans
    assert {plan.buffers[step.buffers[1]].dtype.name for step in plan.steps() if step.kind == "matmul"} == {operand}
    assert_close(engine.run({"x": X}), reference(TWO_LAYERS, {"x": X}), 0.1)


def test_a_plan_that_is_compiled_later_simulates_too():
    engine = tactica.build(TWO_LAYERS, precision="bf16", simulate="sm_90")
    wanted = engine.run({"x": X})
    engine._plan_set.planned = engine._plan_set.planned._replace(plans=(None,))
    assert_close(tactica.load(engine.to_bytes(), "cpu").run({"x": X}), wanted, 0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"simulate": "h100"}, "'h100'.*sm_90"),
        ({"simulate": True}, "True.*sm_90"),
        ({"simulate": "sm_90", "device": "cuda"}, "on the CPU.*'cuda'"),
    ],
)
def test_a_simulation_that_cannot_be_had_is_refused(options, complaint):
    with pytest.raises(tactica.DeviceError, match=complaint):
        tactica.build(TWO_LAYERS, **options)


@pytest.mark.parametrize(
    ("flags", "least"), [(["--simulate", "sm_90"], 1e-3), (["--simulate", "sm_75"], 0), ([], 1e-3)]
)
def test_check_simulates_a_card_where_there_is_none(flags, least, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tactica.runtime.discovery.driver_version", lambda: None)
    onnx.save(TWO_LAYERS, tmp_path / "m.onnx")
    ended = cli("check", tmp_path / "m.onnx", "--run", "--precision", "bf16", "--json", *flags)
    report = json.loads(ended.out)
    assert report["simulated"] == (flags[1] if flags else "sm_90")
    assert least <= report["runs"][0]["outputs"][0]["error"] < (2e-2 if least else 1e-5)
