import pytest
from optimizing import kinds, optimized
from support import check, model, noise


def joined(first):
    body = "a = Conv(x, u) b = Conv(x, v) r = Relu(b) c = Concat<axis=1>(a, r) y = Conv(c, w)"
    weights = {"u": noise(first, 8, 1, 1), "v": noise(16, 8, 1, 1), "w": noise(8, first + 16, 3, 3)}
    return model(f"(float[N,8,6,6] x) => (float[N,8,4,4] y) {{ {body} }}", weights)


def test_convolutions_write_straight_into_their_concatenation(device):
    graph = optimized(joined(8))
    assert kinds(graph) == ["LoopNest", "Conv", "Conv", "Join", "Conv"]
    first, second, last = graph.contractions()
    assert [(op.output.whole, op.output.place.start) for op in (first, second)] == [(last.a, 0), (last.a, 8)]
    check(joined(8), {"x": noise(2, 8, 6, 6)}, device=device)


def test_pieces_that_would_be_misaligned_are_copied():
    assert "Join" not in kinds(optimized(joined(5)))


def test_the_growing_concatenations_of_a_dense_block_share_one_buffer(device):
    body = """a = Conv(x, u) b = Conv(a, u) ab = Concat<axis=1>(a, b) c = Conv(ab, v) abc = Concat<axis=1>(a, b, c)
        d = Conv(abc, w) abcd = Concat<axis=1>(abc, d) y = Conv(abcd, last)"""
    weights = {name: noise(8, width, 1, 1) for name, width in {"u": 8, "v": 16, "w": 24, "last": 32}.items()}
    made = model(f"(float[N,8,6,6] x) => (float[N,8,6,6] y) {{ {body} }}", weights)
    graph = optimized(made)
    *convs, last = graph.contractions()
    assert kinds(graph).count("LoopNest") == 1
    assert [(op.output.whole, op.output.place.start) for op in convs] == [(last.a, start) for start in (0, 8, 16, 24)]
    check(made, {"x": noise(2, 8, 6, 6)}, device=device)


@pytest.mark.parametrize(("side", "is_placed"), [(8, False), (128, True)])
def test_large_resizes_are_each_computed_only_for_their_own_channels(side, is_placed, device):
    made = model(
        """(float[1,8,4,4] x, float[1,8,6,6] z) => (y) {
        a = Conv(x, u) b = Conv(z, u)
        c = Resize<mode="linear">(a, "", "", size) d = Resize<mode="linear">(b, "", "", size)
        both = Concat<axis=1>(c, d) y = Conv(both, w) }""",
        {"u": noise(64, 8, 1, 1), "w": noise(8, 128, 1, 1), "size": [1, 64, side, side]},
    )
    assert ("Join" in kinds(optimized(made))) == is_placed
    check(made, {"x": noise(1, 8, 4, 4), "z": noise(1, 8, 6, 6)}, device=device)
