import numpy as np
from optimizing import CARD, kinds, ops, optimized
from support import check, model, noise

MADE = model(
    """(float[N,8,H,W] x) => (float[?,?,?,?] y) {
        a = Conv(x, w)  p = MaxPool<kernel_shape=[2,2]>(a)  q = AveragePool<kernel_shape=[2,2]>(p)  y = Conv(q, w) }""",
    {"w": noise(8, 8, 3, 3)},
)


def test_feature_maps_stay_channels_last_from_one_convolution_to_the_next(device):
    graph = optimized(MADE)
    assert kinds(graph) == ["LoopNest", "Conv", "LoopNest", "LoopNest", "Conv"]
    assert [op.output.axis_order for op in ops(graph)[:-1]] == [[0, 2, 3, 1]] * 4
    check(MADE, {"x": noise(2, 8, 9, 8)}, device=device)


def test_a_layout_passes_through_a_group_norms_reshapes():
    made = model(
        """(float[2,16,6,6] x) => (float[2,16,6,6] y) {
            c = Conv(x, w) g = Reshape(c, groups) n = InstanceNormalization(g, one, one) r = Reshape(n, whole)
            s = Mul(r, gain) p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(s) d = Sub(p, s) y = Conv(d, w) }""",
        {"w": noise(16, 16, 1, 1), "one": noise(1), "gain": noise(16, 1, 1)}
        | {"groups": np.array([2, 1, -1]), "whole": np.array([2, 16, 6, 6])},
    )
    images = [op.output for op in ops(optimized(made, **CARD))[:-1] if op.output.shape == (2, 16, 6, 6)]
    assert len(images) > 3 and {image.inner_axis for image in images} == {1}


def test_a_gate_that_is_broadcast_does_not_decide_the_layout():
    made = model(
        """(float[2,16,6,6] x, float[2,40,6,6] gates) => (float[2,16,1,1] y, float[2,16,6,6] z) {
            c = Conv(x, w) z = Sin(c) gate = Slice(gates, one, two, one) m = Mul(c, gate) s = Tanh(m)
            a = GlobalAveragePool(s) b = GlobalMaxPool(s) y = Add(a, b) }""",
        {"w": noise(16, 16, 1, 1), "one": np.array([1]), "two": np.array([2])},
    )
    graph = optimized(made, fuse=False, **CARD)
    assert [op.output.inner_axis for op in ops(graph) if op.output.name == "m"] == [1]
