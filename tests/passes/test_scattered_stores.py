import numpy as np
import pytest
from optimizing import CARD, half_precision, kinds, optimized
from support import check, model, noise


def head(fields, side=64, tail="y = Sigmoid(t)"):
    """A detector's: three planes of rows of `fields`."""
    body = f"c = Conv(x, w, b) r = Reshape(c, planes) t = Transpose<perm=[0,1,3,4,2]>(r) {tail}"
    weights = {
        "w": noise(3 * fields, 16, 1, 1) / 4,
        "b": noise(3 * fields),
        "planes": np.int64([1, 3, fields, side, -1]),
    }
    return model(f"(float[1,16,{side},{side}] x) => (float[?,?,?,?,?] y) {{ {body} }}", weights)


def test_rows_of_an_odd_length_are_stored_by_a_loop(device):
    graph = optimized(head(85), **CARD)
    assert kinds(graph) == ["LoopNest", "Conv", "LoopNest"]
    (conv,) = graph.contractions()
    assert (conv.output.shape, conv.store_mask) == ((1, 256, 64, 64), 1)
    check(head(85), {"x": noise(1, 16, 64, 64)}, **half_precision(device))


def test_what_leaves_the_epilogue_joins_its_readers():
    made = head(85, tail="s = Sigmoid(t) m = ReduceMax<axes=[4]>(s) y = Sub(s, m)")
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "Conv", "LoopNest"]


@pytest.mark.parametrize(("fields", "side"), [(84, 64), (85, 16)], ids=["even", "small"])
def test_other_heads_stay_in_the_epilogue(fields, side):
    assert kinds(optimized(head(fields, side), **CARD)) == ["LoopNest", "Conv"]


def test_a_transposed_result_stays_in_the_epilogue():
    made = model("(float[1,16,64,64] x) => (float[1,255,64,64] y) { y = Conv(x, w) }", {"w": noise(255, 16, 1, 1)})
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "Conv"]


def test_an_upsampled_result_stays_in_the_epilogue():
    body = "c = ConvTranspose<strides=[2,2]>(x, w, b) r = Relu(c) y = Conv(r, v)"
    weights = {"w": noise(16, 64, 2, 2), "b": noise(64), "v": noise(8, 64, 1, 1)}
    made = model(f"(float[1,16,48,48] x) => (float[?,?,?,?] y) {{ {body} }}", weights)
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "Conv", "Conv"]
