import pytest
from optimizing import CARD, half_precision, kinds, optimized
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


@pytest.mark.parametrize(("channels", "side", "steps"), [(80, 9, 1), (8, 9, 1), (8, 400, 2)])
def test_a_group_norm_that_a_block_can_hold_is_one_step(channels, side, steps, device):
    body = "c = Conv(x, w) n = GroupNormalization<num_groups=4>(c, g, g) a = Relu(n) y = Conv(a, w)"
    weights = {"w": noise(channels, channels, 1, 1) / channels**0.5, "g": noise(channels)}
    made = model(f"(float[2,{channels},{side},{side}] x) => (float[2,?,?,?] y) {{ {body} }}", weights, 21)
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "Conv", *["LoopNest"] * steps, "Conv"]
    check(made, {"x": noise(2, channels, side, side) + 1}, **half_precision(device))
