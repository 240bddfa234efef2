"""What needs the digits of float32 keeps them at every precision, and nothing else pays for that."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica


def build(made, device, precision="fp16", **options):
    simulate = "sm_90" if device == "cpu" else None
    return tactica.build(made, device=device, precision=precision, effort=0, simulate=simulate, **options)


def operand_types(engine):
    (plan,) = engine._plans
    return {
        step.nodes[0]: plan.buffers[step.buffers[step.written]].dtype.name for step in plan.steps() if step.flops != 0
    }


WEIGHTS = {
    "w": noise(32, 32) / 6,
    "v": noise(32, 32, seed=1) / 6,
    "bands": np.float32([0.8 ** np.arange(32)]),
    "table": noise(50, 32) * 150,
    "zero": np.int64(0),
    "one": np.int64(1),
    "axes": np.int64([0]),
    "two": np.float32(2),
    "count": np.int64(5000),
}
WIDE = np.random.default_rng(0).integers(-30000, 30000, (40, 32))
# Each is (inputs, body), and ends with a GEMM that is as narrow as any other.
CASES = {
    "positions as data": (
        {"p": np.arange(29960, 30000)[:, None]},
        "f = Cast<to = 1>(p)  a = MatMul(f, bands)  h = Sin(a)",
    ),
    "a table of positions": (
        {"x": noise(5000, 32)},
        """r = Range(zero, count, one)  f = Cast<to = 1>(r)  c = Constant<value_ints = [1]>()  u = Unsqueeze(f, c)
        a = MatMul(u, bands)  s = Cos(a)  h = Mul(s, x)""",
    ),
    "coordinates": ({"x": noise(40, 1) * 500}, "a = MatMul(x, bands)  b = Mul(a, two)  h = Cos(b)"),
    "a remainder": ({"x": noise(40, 1) * 500}, "a = MatMul(x, bands)  h = Mod<fmod = 1>(a, two)"),
    "a floor": ({"x": noise(40, 1) * 500}, "a = MatMul(x, bands)  f = Floor(a)  h = Sub(a, f)"),
    **{
        f"an oscillator of {length} frames": (
            {"x": noise(length, 32) * 100},
            "a = MatMul(x, w)  b = MatMul(a, v)  c = CumSum(b, zero)  h = Sin(c)",
        )
        for length in (12, 600)
    },
    "samples": ({"p": WIDE.astype(np.int16)}, "f = Cast<to = 1>(p)  a = MatMul(f, w)  b = Mul(a, a)  h = Log(b)"),
    "squares of embeddings": (
        {"p": np.arange(40)},
        "e = Gather(table, p)  a = MatMul(e, w)  s = Pow(a, two)  m = ReduceMean(s)  r = Sqrt(m)  h = Div(a, r)",
    ),
    "a dynamic quantizer": (
        {"x": noise(40, 32)},
        "a = MatMul(x, w)  b = MatMul(a, v)  q, s, z = DynamicQuantizeLinear(b)  h = DequantizeLinear(q, s, z)",
    ),
}


def typed(name, array):
    kind = {"float32": "float"}.get(array.dtype.name, array.dtype.name)
    return f"{kind}[{','.join(map(str, array.shape))}] {name}"


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", CASES)
def test_digits_are_kept_where_an_error_would_grow(name, precision, device):
    inputs, body = CASES[name]
    signature = ", ".join(typed(*pair) for pair in inputs.items())
    made = model(f"({signature}) => (float[?,32] y) {{ {body}  [last] y = MatMul(h, v) }}", WEIGHTS)
    engine = build(made, device, precision)
    plans = engine._plans
    assert_close(engine.run(inputs), reference(made, inputs), 1.5e-3)
    assert engine._plans is plans
    assert operand_types(engine)["last"] == {"fp16": "float16", "tf32": "float32"}[precision]


DURATIONS = model(
    """(float[200,32] x) => (float[?,32] y) {
        [encode] a = MatMul(x, w)  [predict] b = MatMul(a, v)  s = Abs(b)  [round] c = Ceil(s)
        t = ReduceSum<keepdims = 0>(c)  [total] n = Cast<to = 7>(t)  r = Range(zero, n, one)  i = Mod(r, rows)
        g = Gather(x, i)  [decode] y = MatMul(g, w) }""",
    WEIGHTS | {"rows": np.int64(200)},
)


def test_all_that_decides_a_size_by_rounding_is_exact_and_reported(device):
    inputs = {"x": noise(200, 32) * 8}
    engine = build(DURATIONS, device)
    assert_close(engine.run(inputs), reference(DURATIONS, inputs), 1.5e-3)
    assert operand_types(engine) == {"encode": "float32", "predict": "float32", "decode": "float16"}
    assert any("'encode', 'predict'" in line and "pin" in line for line in engine.report.fallbacks)
    assert operand_types(build(DURATIONS, device, pins={"encode": "fp16"}))["encode"] == "float16"


@pytest.mark.parametrize(
    "step",
    [
        "s = Sin(b)  q = Mul(s, s)  h = Add(b, q)",
        "n = LayerNormalization(b, bands)  s = Sin(n)  h = Add(n, s)",
        "m = Cast<to = 1>(mask)  h = Mul(b, m)",
        "m = ArgMax<axis = 1>(b)  h = Gather(v, m)",
        "e = Exp(b)  h = Add(a, e)",
    ],
)
def test_deep_gemms_stay_narrow(step):
    made = model(
        f"(float[8,32] x, int64[8,1] mask) => (y) {{ a = MatMul(x, w)  b = MatMul(a, v)  {step}  y = MatMul(h, w) }}",
        WEIGHTS,
    )
    assert list(operand_types(build(made, "cpu")).values()) == ["float16"] * 3


def test_embeddings_that_their_first_weights_take_out_of_range_are_wide_from_the_start(device):
    made = model(
        "(int64[40] p) => (float[40,32] y) { e = Gather(table, p)  a = MatMul(e, large)  y = MatMul(a, v) }",
        WEIGHTS | {"large": noise(32, 32) * 60},
    )
    engine, inputs = build(made, device), {"p": np.arange(40)}
    plans = engine._plans
    assert_close(engine.run(inputs), reference(made, inputs), 1.5e-3)
    assert engine._plans is plans


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("float16", "t = Mul(x, x)"),
        ("float16", "t = MatMul(x, x)"),
        ("float", "t = Identity(x)"),
        ("float", "t = MatMul(x, w)"),
    ],
)
@pytest.mark.parametrize("test", ["Equal", "GreaterOrEqual"])
def test_a_tensor_equals_its_own_maximum_somewhere(kind, body, test, device):
    made = model(
        f"({kind}[32,32] x) => (y, z) {{ {body}  m = ReduceMax(t, axes)  y = {test}(t, m)  z = MatMul(m, x) }}", WEIGHTS
    )
    x = noise(32, 32, dtype={"float": np.float32}.get(kind, kind))
    assert build(made, device).run({"x": x})["y"].any(0).all()
