from optimizing import kinds, ops, optimized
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
