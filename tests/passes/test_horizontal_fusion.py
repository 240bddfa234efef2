import pytest
from optimizing import optimized
from support import check, model, noise

WEIGHTS = {"u": noise(4, 8), "w": noise(4, 16), "b": noise(8), "c": noise(16)}


def projections(outputs):
    body = "p = MatMul(x, u) q = MatMul(x, w) y = Add(p, b) z = Add(c, q) t = Tanh(q)"
    return model(f"(float[N,4] x) => ({', '.join(f'float[N,?] {name}' for name in outputs)}) {{ {body} }}", WEIGHTS)


@pytest.mark.parametrize("outputs", ["yz", "pyz", "yzt"], ids=["biased", "also returned bare", "also read bare"])
def test_gemms_of_one_input_become_one_and_each_keeps_its_own_bias(device, outputs):
    (gemm,) = optimized(projections(outputs)).contractions()
    assert gemm.shape[1] == 24
    check(projections(outputs), {"x": noise(3, 4)}, device=device)


def test_gemms_of_different_inputs_stay_apart():
    made = model("(float[N,4] x) => (y, z) { e = Exp(x) y = MatMul(x, u) z = MatMul(e, w) }", WEIGHTS)
    assert len(optimized(made).contractions()) == 2
