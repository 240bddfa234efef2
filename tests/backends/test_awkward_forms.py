"""Models whose form strains a code generator or the tuner."""

import pytest
from support import check, model, noise


def test_a_reduction_over_many_short_axes_is_not_unrolled_whole(device):
    made = model("(float[3,6,6,5,3,4] x) => (float y) { y = ReduceSumSquare <keepdims=0> (x) }")
    check(made, {"x": noise(3, 6, 6, 5, 3, 4)}, device=device)


def test_a_guessed_size_grows_until_windows_fit(device):
    made = model("(float[1,8,T] x) => (float[1,8,?] y) { y = Conv <strides=[128]> (x, w) }", {"w": noise(8, 8, 256)})
    engine = check(made, {"x": noise(1, 8, 1000)}, device=device)
    assert set(engine.report.tactics) - {"generic"}
    assert not [line for line in engine.report.fallbacks if "No fast tactic" in line]


@pytest.mark.parametrize(
    "rest", ["y = MatMul(f, u)", "y = MatMul(u, f)", "s = MatMul(u, f) p = Softmax(s) y = MatMul(p, f)"]
)
def test_a_gemm_may_read_a_reversed_batch(device, rest):
    text = (
        f"(float[B,16,16] x, float[B,16,16] u) => (float[B,16,16] y) {{ f = Slice(x, back, end, axis, back) {rest} }}"
    )
    made = model(text, {"back": [-1], "end": [-(2**62)], "axis": [0]})
    check(made, *({"x": noise(n, 16, 16), "u": noise(n, 16, 16, seed=1)} for n in (3, 1)), device=device)


@pytest.mark.parametrize("rest", ["b = Add(x, three) y = Concat<axis=0>(a, b)", "s = Squeeze(x, axis) y = Add(a, s)"])
def test_a_dim_with_no_profile_may_have_to_be_one(device, rest):
    made = model(
        f"(float[N] x) => (float[?] y) {{ a = Add(x, five) {rest} }}",
        {"five": noise(5), "three": noise(3), "axis": [0]},
    )
    check(made, {"x": noise(1)}, device=device)


def test_a_dim_with_no_profile_may_have_to_be_zero(device):
    made = model("(float[N,6] x) => (float[0,2,3] y) { y = Reshape<allowzero=1>(x, shape) }", {"shape": [0, 2, 3]})
    check(made, {"x": noise(0, 6)}, device=device)
