"""Models whose form strains a code generator or the tuner."""

import numpy as np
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


def test_a_dim_with_no_profile_may_have_to_be_zero_under_padding(device):
    made = model("(float[N] x) => (float[2] y) { p = Pad(x, ends) y = Add(p, z) }", {"ends": [0, 2], "z": noise(2)})
    check(made, {"x": noise(0)}, device=device)


def test_a_dim_that_is_one_at_opt_may_broadcast_against_a_size_that_an_input_gives(device):
    made = model(
        """(float[2,4] x, int64[1] before, float[?,4] z, int64[?,1] at) => (y) {
            ends = Concat<axis=0>(before, rest) p = Pad(x, ends) s = Add(p, z) y = GatherElements<axis=1>(s, at) }""",
        {"rest": [0, 0, 0]},
    )
    profile = {"z": ((1, 4), (1, 4), (9, 4)), "at": ((1, 1), (3, 1), (9, 1))}
    given = {"x": noise(2, 4), "before": np.int64([1]), "at": np.int64([[3], [0], [2]])}
    check(made, *({**given, "z": noise(rows, 4, seed=1)} for rows in (1, 3)), device=device, profiles=profile)
