"""Float16 gives no infinity or NaN where float32 gives none, and still uses 16 bits where it safely can."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.compiler.pins import Pins
from tactica.importer.convert import convert
from tactica.ir.dtypes import F16
from tactica.ir.interface import Profile
from tactica.ir.values import Values
from tactica.onnx_model import reader
from tactica.passes.context import Context
from tactica.passes.pipeline import optimize


def dense(body, **weights):
    named = {"w": noise(16, 16) / 4, "v": noise(16, 16, seed=1) / 4, **weights}
    return model(f"(float[N,16] x) => (float[N,16] y) {{ {body} }}", {k: np.float32(v) for k, v in named.items()})


def build(made, device, precision="fp16", **options):
    simulate = "sm_90" if device == "cpu" else None
    return tactica.build(made, device=device, precision=precision, effort=0, simulate=simulate, **options)


def operand_types(engine):
    """The type in which each product reads its operands, by its node."""
    (plan,) = engine._plans
    products = (step for step in plan.steps() if step.kind == "matmul")
    return {step.nodes[0]: plan.buffers[step.buffers[step.written]].dtype.name for step in products}


def assert_holds_at_once(engine, made, inputs, tolerance):
    """With no overflow to rebuild the engine."""
    before = engine._plans
    assert_close(engine.run(inputs), reference(made, inputs), tolerance)
    assert engine._plans is before


X = {"x": noise(8, 16)}
CHAIN = dense(
    '["/body/first"] a = MatMul(x, w)  r = Relu(a)  ["/body/second"] b = MatMul(r, v)  ["/head"] y = MatMul(b, w)'
)


def test_ordinary_products_are_all_narrow(device):
    engine = build(CHAIN, device, sample_inputs=X)
    assert set(operand_types(engine).values()) == {"float16"}
    assert engine.report.kept_wide == []
    assert_close(engine.run(X), reference(CHAIN, X), 3e-3)


@pytest.mark.parametrize(
    "step",
    [
        'r = Resize<mode = "linear">(c, "", twice)',
        'r = Resize<mode = "cubic">(c, "", twice)',
        'r = Resize<mode = "linear", antialias = 1>(c, "", half)',
        "g = Transpose<perm = [0, 2, 3, 1]>(x)  r = GridSample(c, g)",
        "g = GlobalAveragePool(c)  s = Sigmoid(g)  r = Mul(c, s)",
        "r = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c)",
        "r = InstanceNormalization(c, gain, gain)",
        "r = LpNormalization<axis = 1>(c)",
        "r = LRN<size = 3>(c)",
        "s = Sigmoid(c)  r = Mul(c, s)",
        "r = Mish(c)",
        "r = Elu(c)",
        "r = Softmax<axis = 1>(c)",
        "r = LogSoftmax<axis = 1>(c)",
        "r = ReduceSum(c, last)",
    ],
)
def test_common_layers_raise_no_false_alarm(step):
    weights = {"w": noise(2, 2, 1, 1), "gain": noise(2), "last": np.int64([1])}
    weights |= {"twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.5, 0.5])}
    second = noise(2, 1 if "ReduceSum" in step else 2, 1, 1)
    made = model(
        f"(float[N,2,H,W] x) => (float y) {{ c = Conv(x, w)  {step}  y = Conv(r, v) }}", weights | {"v": second}
    )
    imported = convert(reader.read(made), Profile())
    optimize(imported.graph, Context(Values(imported.symbols.hints), F16))
    assert [op.operand_type for op in imported.graph.contractions()] == [F16, F16]


HAZARDS = {
    "a power of e": (dense("a = MatMul(x, w)  s = Mul(a, k)  e = Exp(s)  y = MatMul(e, v)", k=6), 1),
    "a square": (dense("a = MatMul(x, w)  s = Mul(a, a)  y = MatMul(s, v)"), 300),
    "a large factor": (dense("s = Mul(x, k)  a = MatMul(s, w)  r = Relu(a)  y = MatMul(r, v)", k=1e5), 1),
    "large weights": (dense("a = MatMul(x, w)  y = MatMul(a, v)", w=noise(16, 16) * 1e5), 1),
    "tiny weights": (dense("a = MatMul(x, w)  y = MatMul(a, v)", w=noise(16, 16) * 1e-9), 1),
    "a reciprocal": (dense("a = Reciprocal(x)  y = MatMul(a, v)"), 1e-5),
    "a variance": (
        dense(
            "a = MatMul(x, w)  s = Mul(a, a)  m = ReduceMean(s)  d = Sqrt(m)  n = Div(a, d)  y = MatMul(n, v)",
        ),
        1000,
    ),
    "a row that is all masked": (
        dense(
            "a = MatMul(x, w)  m = Add(a, k)  p = Softmax(m)  q = Softmax<axis = 0>(m)  y = Add(p, q)", k=[-3e38] * 16
        ),
        1,
    ),
    "a small scale": (
        dense("a = MatMul(x, w)  m = ReduceMax(a)  s = Mul(m, k)  t = Mul(s, k)  y = Div(a, t)", k=[2e-4] * 16),
        1,
    ),
    "the logarithm of a probability": (
        dense(
            "a = MatMul(x, w)  p = Softmax(a)  b = MatMul(p, v)  l = Log(p)  t = Mul(l, b)  y = Add(t, l)",
        ),
        8,
    ),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_what_a_formula_takes_out_of_range_stays_wide_with_no_samples(hazard, device):
    made, scale = HAZARDS[hazard]
    inputs = {"x": X["x"] * np.float32(scale)}
    assert np.isfinite(reference(made, inputs)["y"]).all()
    assert_holds_at_once(build(made, device), made, inputs, 2e-2)


def test_a_product_that_is_kept_wide_is_reported_and_a_pin_narrows_it(device):
    made = dense('a = MatMul(x, w)  ["grow"] e = Exp(a)  ["mix"] y = MatMul(e, v)')
    report = build(made, device).report
    assert report.kept_wide == ["node 'mix' reads values from 'grow' that float16 may not hold"]
    assert any("'mix'" in line and "pin" in line for line in report.fallbacks)
    assert operand_types(build(made, device, pins={"mix": "fp16"}))["mix"] == "float16"


# No weight is extreme, so only real inputs show that `b` is.
GROWING = dense(
    '["up"] a = MatMul(x, w)  ["higher"] b = MatMul(a, w)  ["down"] c = MatMul(b, v)  t = Softsign(c)'
    '  ["last"] y = MatMul(t, u)',
    w=noise(16, 16) * 60,
    v=noise(16, 16, seed=1) / 2000,
    u=noise(16, 16, seed=2),
)


def test_samples_find_what_overflows_and_say_which(device, caplog):
    engine = build(GROWING, device, sample_inputs=iter([{"x": X["x"] / 1000}, X]))
    assert_holds_at_once(engine, GROWING, X, 1e-2)
    (line,) = engine.report.kept_wide
    assert line.startswith("tensor 'b' of node 'higher' reaches 1.")
    assert line in caplog.text
    assert operand_types(engine) == {"up": "float16", "higher": "float16", "down": "float32", "last": "float16"}


def test_what_samples_found_outlives_the_plan(device):
    engine = build(GROWING, device, sample_inputs=X)
    engine._plan_set.planned = engine._plan_set.planned._replace(plans=(None,))
    assert_holds_at_once(tactica.load(engine.to_bytes(), device), GROWING, X, 1e-2)


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,4,16] x) => (float[N,4,16] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, v) }",
        "(float[N,4,16] x) => (float[N,4,16] y) { s = Mul(x, big)  t = Mul(s, big)  y = MatMul(t, v) }",
        """(float[N,4,16] x) => (float[N,4,16] y) {
            y = Loop(one, "", x) <body = b (int64 i, bool c, float[N,4,16] h) => (bool d, float[N,4,16] o) {
                d = Identity(c)  a = MatMul(h, w)  g = MatMul(a, w)  o = MatMul(g, v) }> }""",
    ],
    ids=["unnamed", "a loop", "in a body"],
)
def test_samples_reach_every_kind_of_tensor(text, device):
    weights = {"w": noise(16, 16) * 60, "v": noise(16, 16, seed=1) / 2000, "big": np.float32([300] * 16)}
    made, inputs = model(text, weights | {"one": np.int64(1)}), {"x": noise(2, 4, 16)}
    assert build(made, device).report.kept_wide == []
    assert_holds_at_once(build(made, device, sample_inputs=inputs), made, inputs, 1e-2)


def test_a_large_input_is_read_wide_by_a_convolution(device):
    made = model("(float[1,3,8,8] x) => (float[1,5,6,6] y) { y = Conv(x, w) }", {"w": noise(5, 3, 3, 3)})
    inputs = {"x": noise(1, 3, 8, 8) * 1e5}
    engine = build(made, device, sample_inputs=inputs)
    assert any(line.startswith("tensor 'x' reaches") for line in engine.report.kept_wide)
    assert_close(engine.run(inputs), reference(made, inputs), 2e-3)


@pytest.mark.parametrize(
    ("samples", "complaint"),
    [
        ([], "at least one"),
        ("inputs.npz", "dict from input name"),
        ([X, {"z": noise(1)}], "sample 1 .*'z' is not an input"),
    ],
)
def test_samples_that_cannot_be_run_are_refused(samples, complaint):
    with pytest.raises(tactica.Error, match=complaint):
        build(CHAIN, "cpu", sample_inputs=samples)


@pytest.mark.parametrize(
    ("precision", "pins", "wanted"),
    [
        ("fp16", {"/head": "fp32"}, ["float16", "float16", "float32"]),
        ("fp16", {"/body": "tf32"}, ["float32", "float32", "float16"]),
        ("fp16", {"/body/second": "fp16", "*": "fp32"}, ["float32", "float16", "float32"]),
        ("fp32", {"*/f*": "fp16"}, ["float16", "float32", "float32"]),
    ],
)
def test_pins_decide_what_a_node_reads(precision, pins, wanted, device):
    engine = build(CHAIN, device, precision, pins=pins)
    assert [operand_types(engine)[node] for node in ("/body/first", "/body/second", "/head")] == wanted
    assert_close(engine.run(X), reference(CHAIN, X), 3e-3)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_nodes_pinned_to_fp32_are_as_exact_as_fp32(precision, device):
    assert_close(build(CHAIN, device, precision, pins={"*": "fp32"}).run(X), reference(CHAIN, X), 2e-6)


def test_a_name_is_not_read_as_a_pattern_only():
    assert Pins([("a[0]", "fp32")]).of("a[0]") == "fp32"


@pytest.mark.parametrize(
    ("pins", "complaint"),
    [
        ({"/haed": "fp32"}, "'/haed' matches no node.*'/head'"),
        ({"/head": "float"}, "'/head' is pinned to 'float'"),
        ({3: "fp32"}, "a pin is for a node's name"),
        (["/head"], "maps node names"),
    ],
)
def test_a_wrong_pin_is_refused(pins, complaint):
    with pytest.raises(tactica.Error, match=complaint):
        build(CHAIN, "cpu", pins=pins)
