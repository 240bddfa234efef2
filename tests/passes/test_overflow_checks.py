"""A GEMM reports the overflow of its operand only where it cannot miss one."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.engine import plans_of

FAMILIES = ["hopper", "mma", "triton", "cublaslt", "cuda"]
# No weight is extreme, and each column of `down` has both signs.
WEIGHTS = {"up": noise(64, 256) * 30, "down": noise(256, 64, seed=1) / 2000, "u": noise(64, 64, seed=2) / 8}


def feed_forward(between="o = Add(d, p)", activation="h = Relu(w)", **weights):
    layers = f"p = MatMul(x, u)  w = MatMul(p, up)  {activation}  d = MatMul(h, down)  {between}  y = MatMul(o, u)"
    return model(f"(float[70,64] x) => (float[70,64] y) {{ {layers} }}", WEIGHTS | weights)


def build(made, device):
    simulate = "sm_90" if device == "cpu" else None
    return tactica.build(made, device=device, precision="fp16", simulate=simulate, effort=0)


def is_deferred(engine):
    (plan,) = engine._plans
    return plan.assumes_finite


def assert_mended(engine, made, peak):
    """Scales the last row until `h` reaches `peak`, while all that follows it stays far within float16."""
    x = noise(70, 64)
    before = plans_of(engine).version
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), 1e-2)
    assert plans_of(engine).version == before
    x[69] *= peak / (x[69] @ WEIGHTS["u"] @ WEIGHTS["up"]).max()
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), 1e-2)
    assert plans_of(engine).version == before + 1


PEAKS = pytest.mark.parametrize("peak", [66_000, 2e6], ids=["one-infinity", "so-many-that-the-row-is-all-nan"])


@PEAKS
def test_the_reader_reports_the_overflow(peak, device):
    made = feed_forward()
    engine = build(made, device)
    assert is_deferred(engine)
    assert_mended(engine, made, peak)


@pytest.mark.gpu
@PEAKS
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_reports_it(family, peak, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", ",".join(set(FAMILIES) - {family, "cuda"}))
    test_the_reader_reports_the_overflow(peak, "cuda")


@pytest.mark.gpu
def test_an_activation_does_not_hide_the_overflow_of_a_librarys_own_float16_result(monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "hopper,mma,triton")
    made = feed_forward("o = Neg(d)", "a = Abs(w)  r = Sqrt(a)  s = Div(r, by)  h = Tanh(s)", by=np.float32(600))
    engine, inputs = build(made, "cuda"), {"x": noise(70, 64) * 500}
    assert is_deferred(engine)
    assert_close(engine.run(inputs), reference(made, inputs), 1e-2)


@pytest.mark.parametrize(
    "between",
    [
        "o = Relu(d)",
        "o = Tanh(d)",
        "n = IsNaN(d)  o = Where(n, p, d)",
        "s = Slice(h, zero, width, one)  t = Tanh(s)  o = Add(d, t)",
    ],
)
def test_the_store_keeps_its_check_where_a_reader_could_hide_it(between, device):
    made = feed_forward(between, zero=np.int64([0]), width=np.int64([64]), one=np.int64([1]))
    engine = build(made, device)
    assert not is_deferred(engine)
    assert_mended(engine, made, 66_000)


def test_a_nan_of_the_models_own_costs_one_rebuild_and_the_store_checks_again(device, caplog):
    made, inputs = feed_forward(), {"x": noise(70, 64)}
    inputs["x"][3, 5] = np.nan
    engine = build(made, device)
    for _ in range(2):
        assert_close(engine.run(inputs), reference(made, inputs), 1e-2)
    assert caplog.text.count("being rebuilt") == 1
    assert engine.report.kept_wide == []
    assert not is_deferred(engine)
    assert_mended(engine, made, 2e6)
