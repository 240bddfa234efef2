import numpy as np
from optimizing import CARD, ON_CARD, kinds, optimized
from support import check, model, noise


def test_a_narrow_layer_stores_the_padding_that_the_next_one_needs():
    text = "(float[2,32,5,5] x) => (float[2,32,5,5] y) { a = Conv(x, u, c) r = Sigmoid(a) y = Conv(r, w) }"
    made = model(text, {"u": noise(18, 32, 1, 1) / 6, "c": noise(18), "w": noise(32, 18, 1, 1)})
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "Conv", "Conv"]
    x = noise(2, 32, 5, 5)
    x[1, 3, 2, 2] = np.inf  # The added filters make NaN of it, which must not reach the next layer.
    check(made, {"x": x}, **ON_CARD)


def test_the_parts_of_an_odd_count_of_channels_start_on_whole_chunks():
    text = """(float[2,16,6,7] x) => (float[2,16,6,7] y) {
        a = Conv(x, u, c) q, v, gate = Split<axis=1>(a, parts) d = Conv<group=16, pads=[1,1,1,1]>(v, w)
        m = Mul(d, gate) y = Add(m, q) }"""
    weights = {"u": noise(33, 16, 1, 1) / 4, "c": noise(33), "w": noise(16, 1, 3, 3), "parts": np.array([16, 16, 1])}
    first, second = optimized(model(text, weights), **CARD).contractions()
    assert (first.store_mask, second.a.strides[3] % 8) == (1, 0)
    check(model(text, weights), {"x": noise(2, 16, 6, 7)}, **ON_CARD)
