import numpy as np
import pytest
from optimizing import CARD, half_precision, kinds, ops, optimized
from support import check, model, noise

WEIGHTS = {
    "u": noise(32, 32) / 6,
    "w": noise(32, 32, seed=1) / 6,
    "wide": noise(32, 64) / 6,
    "g": noise(32),
    "b": noise(32, seed=1),
    "c": noise(32, seed=2),
    "last": np.array([-1]),
    "two": np.float32(2),
    "epsilon": np.float32(1e-6),
}
CENTRED = "m = ReduceMean(x, last) d = Sub(x, m) e = Pow(d, two)"
SCALED = "v = ReduceMean(e, last) ve = Add(v, epsilon) r = Sqrt(ve) q = Div(d, r)"
NORMS = {
    "LayerNormalization": "n = LayerNormalization(x, g, b)",
    "LayerNorm spelled out": f"{CENTRED} {SCALED} h = Mul(q, g) n = Add(h, b)",
    "RMSNorm spelled out": f"d = Identity(x) e = Mul(x, x) {SCALED} n = Mul(g, q)",
    "no gain": f"{CENTRED} {SCALED} n = Identity(q)",
}
INPUTS = {"t": noise(3, 5, 32)}, {"t": noise(1, 5, 32) + 3}


def normed(norm, tail="p = MatMul(n, w) y = Add(p, c)", **weights):
    return model(f"(float[N,5,32] t) => (float[N,5,32] y) {{ x = MatMul(t, u) {norm} {tail} }}", WEIGHTS | weights)


def hold(made, device, *inputs):
    check(made, *(inputs or INPUTS), **half_precision(device))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_joins_the_gemm_that_reads_it(name, device):
    assert kinds(optimized(normed(NORMS[name]), **CARD)) == ["LoopNest", "MatMul", "MatMul"]
    hold(normed(NORMS[name]), device)


@pytest.mark.parametrize(
    ("tail", "gemms"),
    [
        ("p = MatMul(n, w) a = Relu(p) o = MatMul(a, u) y = Add(o, n)", 3),
        ("p = MatMul(n, wide) l, k = Split<axis=2, num_outputs=2>(p) s = Sigmoid(k) y = Mul(l, s)", 2),
    ],
)
def test_with_a_residual_sum_or_a_gate(tail, gemms, device):
    made = normed(NORMS["LayerNormalization"], tail)
    assert kinds(optimized(made, **CARD)) == ["LoopNest", *["MatMul"] * gemms]
    hold(made, device)


def test_tiny_gains_do_not_underflow_in_the_weights(device):
    tail = "p = MatMul(n, w) y = Mul(p, large)"
    hold(
        normed(NORMS["RMSNorm spelled out"], tail, g=noise(32) * 1e-3, w=noise(32, 32) * 1e-3, large=np.float32(1e6)),
        device,
    )


@pytest.mark.parametrize(
    ("norm", "tail"),
    [
        ("m = ReduceMax(x, last) n = Sub(x, m)", "y = MatMul(n, w)"),
        ("l = LayerNormalization(x, g, b) n = Relu(l)", "y = MatMul(n, w)"),
        ("n = LayerNormalization(x, g, b)", "p = MatMul(n, w) y = Add(p, n)"),
    ],
)
def test_what_cannot_be_folded_stays_a_step(norm, tail, device):
    assert kinds(optimized(normed(norm, tail), **CARD)) == ["LoopNest", "MatMul", "LoopNest", "MatMul"]
    hold(normed(norm, tail), device)


@pytest.mark.parametrize(
    ("name", "rows", "columns", "folds"),
    [
        ("LayerNormalization", 128, 32, False),
        ("LayerNormalization", 1 << 15, 32, True),
        ("LayerNormalization", 1 << 15, 2048, False),
        ("RMSNorm spelled out", 128, 2048, True),
    ],
)
def test_a_norm_is_folded_only_where_that_pays(name, rows, columns, folds):
    """The GEMM before it has more columns, and so leaves no sums."""
    text = f"(float[{rows},32] t) => (y, k) {{ z = MatMul(t, wide) x, k = Split<axis=1, num_outputs=2>(z) "
    text += f"{NORMS[name]} y = MatMul(n, w) }}"
    graph = optimized(model(text, WEIGHTS | {"w": noise(32, columns)}), **CARD)
    assert any(body.reduces for op in ops(graph) for body in op.bodies()) != folds


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("tail", ["y = MatMul(n, w)", "p = MatMul(n, w) a = Relu(p) o = MatMul(a, u) y = Add(o, n)"])
def test_with_many_rows_the_gemm_before_leaves_the_sums(name, tail, device):
    made = model(f"(float[3,50,32] t) => (float[3,50,32] y) {{ x = MatMul(t, u) {NORMS[name]} {tail} }}", WEIGHTS)
    _, before, after, *rest = ops(optimized(made, **CARD))
    assert before.second.is_moments
    assert after.moments is before.outputs[1]
    assert len(rest) == tail.count("MatMul") - 1
    hold(made, device, {"t": noise(3, 50, 32)}, {"t": noise(3, 50, 32) + 3}, {"t": np.zeros((3, 50, 32), "f")})


@pytest.mark.parametrize(("rows", "columns", "folds"), [(1 << 16, 128, True), (1 << 16, 256, False), (128, 256, True)])
def test_a_layer_norm_stays_a_step_before_a_long_gemm_that_is_far_wider(rows, columns, folds):
    text = f"(float[{rows},32] t) => (y) {{ x = MatMul(t, u) {NORMS['LayerNormalization']} y = MatMul(n, w) }}"
    graph = optimized(model(text, WEIGHTS | {"w": noise(32, columns)}), **CARD)
    assert (ops(graph)[-1].moments is not None) == folds


def test_rows_of_one_value_give_the_bias(device):
    text = "(float[70,32] t) => (float[70,32] y) { x = MatMul(t, u) n = LayerNormalization(x, g, b) y = MatMul(n, w) }"
    hold(model(text, WEIGHTS | {"u": np.full((32, 32), 1 / 31, "f")}), device, {"t": noise(70, 32) + 1})
