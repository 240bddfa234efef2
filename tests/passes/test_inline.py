import pytest
from optimizing import kinds, optimized
from support import check, model, noise


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        ("a = Exp(x) b = Neg(a) y = Add(a, b)", 1),
        ("a = Add(x, x) y = LayerNormalization(a, g)", 1),
        ("m = ReduceSum(x, rows) e = Exp(m) y = Add(x, e)", 2),  # Each row would repeat the sums of the columns.
    ],
)
def test_loops_are_computed_in_their_readers_unless_that_repeats_work(device, body, kernels):
    made = model(f"(float[5,32] x) => (float[5,32] y) {{ {body} }}", {"g": noise(32), "rows": [0]})
    assert kinds(optimized(made)) == ["LoopNest"] * kernels
    check(made, {"x": noise(5, 32)}, device=device)
