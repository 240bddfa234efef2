"""Models whose form strains a code generator or the tuner."""

from support import check, model, noise


def test_a_reduction_over_many_short_axes_is_not_unrolled_whole(device):
    made = model("(float[3,6,6,5,3,4] x) => (float y) { y = ReduceSumSquare <keepdims=0> (x) }")
    check(made, {"x": noise(3, 6, 6, 5, 3, 4)}, device=device)


def test_a_guessed_size_grows_until_windows_fit(device):
    made = model("(float[1,8,T] x) => (float[1,8,?] y) { y = Conv <strides=[128]> (x, w) }", {"w": noise(8, 8, 256)})
    engine = check(made, {"x": noise(1, 8, 1000)}, device=device)
    assert set(engine.report.tactics) - {"generic"}
    assert not [line for line in engine.report.fallbacks if "No fast tactic" in line]
