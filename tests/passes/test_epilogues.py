import pytest
from optimizing import kinds, optimized
from support import check, model, noise


@pytest.mark.parametrize(
    ("tail", "wanted"),
    [
        ("a = Add(p, b) r = Relu(a) y = Add(r, x)", ["MatMul"]),
        ("t = Transpose(p) y = Tanh(t)", ["MatMul"]),
        ("t = Transpose(p) y = Add(p, t)", ["MatMul", "LoopNest"]),
        ("y = Softmax(p)", ["MatMul", "LoopNest"]),
    ],
)
def test_a_loop_that_reads_each_result_once_joins_the_gemm(device, tail, wanted):
    made = model(f"(float[8,8] x) => (float[8,8] y) {{ p = MatMul(x, w) {tail} }}", {"w": noise(8, 8), "b": noise(8)})
    assert kinds(optimized(made)) == wanted
    check(made, {"x": noise(8, 8, seed=1)}, device=device)
