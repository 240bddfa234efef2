from optimizing import kinds, ops, optimized
from support import check, model, noise

from tactica.ir.tensors import Phase

POSITIONS = "n = Size(x) r = Range(zero, n, one) f = Cast<to=1>(r) s = Sin(f) y = Add(x, s)"


def test_work_on_weights_alone_is_done_at_load():
    made = model("(float[4,4] x) => (float[4,4] y) { p = MatMul(w, w) y = Add(x, p) }", {"w": noise(4, 4)})
    graph = optimized(made)
    assert "MatMul" in kinds(graph, Phase.WEIGHTS) and kinds(graph) == ["LoopNest"]
    check(made, {"x": noise(4, 4)})


def test_work_on_shapes_alone_is_done_once_for_each_shape():
    made = model(f"(float[N] x) => (float[N] y) {{ {POSITIONS} }}", {"zero": 0, "one": 1})
    assert kinds(optimized(made), Phase.SHAPE) == ["LoopNest"]
    check(made, {"x": noise(5)}, {"x": noise(9)}, {"x": noise(5, seed=1)})


def test_an_output_is_written_by_every_run():
    assert kinds(optimized(model("() => (y) { y = Exp(w) }", {"w": noise(99)}))) == ["LoopNest"]


def test_work_done_ahead_comes_first_so_that_a_reader_can_move_up():
    text = """(float[M,32] x) => (float[M,32] y) {
        n = LayerNormalization(x, g)  p = MatMul(n, w)
        c = Size(x)  f = Cast<to=1>(c)  e = Mul(f, g)  s = Sin(e)
        a = Add(n, s)  q = MatMul(a, w)  y = Add(p, q) }"""
    made = model(text, {"g": noise(32), "w": noise(32, 32)})
    assert [len(op.outputs) for op in ops(optimized(made))] == [2, 1, 1]
    check(made, {"x": noise(3, 32)})
