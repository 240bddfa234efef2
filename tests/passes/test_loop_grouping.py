import numpy as np
from optimizing import CARD, ON_CARD, kinds, optimized
from support import check, model, noise

SIDE_BY_SIDE = """(float[A,16] x, float[B,8] z) => (float[A,16] e, float[8,B] t, float[2,16] y) {
    e = Exp(x) s = Tanh(z) t = Transpose(s) y = Gather(x, rows) }"""


def test_independent_loops_share_a_launch_and_each_keeps_to_its_own_size(device):
    made = model(SIDE_BY_SIDE, {"rows": np.array([-1, 0])})
    assert kinds(optimized(made, **CARD)) == ["LoopGroup"]
    runs = [{"x": noise(a, 16), "z": noise(b, 8)} for a, b in ((1, 9), (7, 1))]
    check(made, *runs, device=device, **(ON_CARD if device == "cpu" else {}))


def test_a_loop_stays_behind_what_it_reads():
    text = """(float[4,16] x) => (float[4,16] e, float[4,16] y) {
        e = Exp(x) m = ReduceMax(e, axes) y = Sub(x, m) }"""
    assert "LoopGroup" not in kinds(optimized(model(text, {"axes": np.array([0])}), **CARD))


def test_layers_share_the_rows_that_they_take_from_rotary_tables():
    text = """(float[1,4,1,16] x, int64[1,1] at) => (float[1,4,1,16] y) {
        a = RotaryEmbedding(x, cos, sin, at) b = MatMul(a, w) y = RotaryEmbedding(b, cos, sin, at) }"""
    graph = optimized(model(text, {"cos": noise(9, 8), "sin": noise(9, 8, seed=1), "w": noise(16, 16)}, 23))
    assert sum(any(body.checks for body in op.bodies()) for op in graph.ops) == 2
