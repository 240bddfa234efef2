import pytest
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise

WEIGHTS = {"w": noise(32, 48) / 6, "u": noise(32, 24) / 6, "v": noise(32, 24, seed=1) / 6, "c": noise(48)}
HALVES = "p = MatMul(x, w) s = Add(p, c) a, b = Split<axis=2, num_outputs=2>(s)"


def gated(body, outputs="float[N,5,24] y"):
    return model(f"(float[N,5,32] x) => ({outputs}) {{ {body} }}", WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        f"{HALVES} g = Sigmoid(b) y = Mul(a, g)",
        f"{HALVES} y = Sub(b, a)",
        "a = MatMul(x, u) b = MatMul(x, v) g = Sigmoid(a) h = Mul(a, g) y = Mul(h, b)",
    ],
)
def test_a_gate_joins_its_gemm(body):
    graph = optimized(gated(body), **CARD)
    (gemm,) = graph.contractions()
    assert gemm.is_paired and gemm.outputs == list(graph.outputs)
    check(gated(body), {"x": noise(3, 5, 32)}, {"x": noise(1, 5, 32)}, **ON_CARD)


def test_halves_that_are_needed_elsewhere_are_stored():
    made = gated(f"{HALVES} y = Mul(a, b) z = ReduceMax(a)", "float[N,5,24] y, float[1,1,1] z")
    assert not optimized(made, **CARD).contractions()[0].is_paired
    check(made, {"x": noise(3, 5, 32)}, **ON_CARD)
