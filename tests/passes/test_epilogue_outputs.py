import numpy as np
import pytest
from optimizing import CARD, half_precision, kinds, optimized
from support import check, model, noise

WEIGHTS = {"u": noise(16, 16) / 4, "w": noise(16, 16, seed=1) / 4, "g": noise(16), "axis": np.array([1])}


def residual(branch, rows=70, kind="float"):
    """`x` is read by the branch that makes `a`, and again by the sum."""
    body = f"x = MatMul(t, u) {branch} p = MatMul(a, w) y = Add(p, x)"
    weights = {name: x.astype("f2") if kind == "float16" and x.dtype.kind == "f" else x for name, x in WEIGHTS.items()}
    return model(f"({kind}[{rows},16] t) => ({kind}[{rows},16] y) {{ {body} }}", weights)


@pytest.mark.parametrize("branch", ["a = LeakyRelu(x)", "s = Mul(x, g) a = Relu(s)", "s = Sigmoid(x) a = Mul(s, t)"])
def test_an_activation_of_a_residual_stream_is_a_second_output(branch, device):
    assert kinds(optimized(residual(branch), **CARD)) == ["LoopNest", "MatMul", "MatMul"]
    check(residual(branch), {"t": noise(70, 16)}, **half_precision(device))


def test_a_float16_model_s_tensor_is_rounded_before_its_second_output(device):
    made = residual("f = Floor(x) a = Sub(x, f)", kind="float16")
    t = np.zeros((70, 16), "f2")
    t[:, 0] = 40_000 / abs(WEIGHTS["u"][0]).max() * np.linspace(0.2, 0.25, 70)
    check(made, {"t": t}, **half_precision(device))


@pytest.mark.parametrize(
    ("branch", "rows"),
    [("a = LeakyRelu(x)", 8), ("a = Softmax(x)", 70), ("q = MatMul(x, w) m = ReduceMax(q, axis) a = Sub(x, m)", 70)],
)
def test_few_rows_a_reduction_or_a_later_input_keep_their_loop(branch, rows, device):
    made = residual(branch, rows)
    assert not any(op.second for op in optimized(made, **CARD).contractions())
    check(made, {"t": noise(rows, 16)}, **half_precision(device))
