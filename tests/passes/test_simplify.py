from optimizing import kinds, optimized
from support import check, model, noise


def test_views_become_indices_even_where_nothing_fuses():
    text = "(float[4,6] x) => (y) { t = Transpose(x) u = Transpose(t) f = Flatten<axis=0>(u) y = Exp(f) }"
    assert kinds(optimized(model(text), fuse=False)) == ["LoopNest"]


def test_a_common_subexpression_is_computed_once():
    made = model("(float[4,6] x) => (float[4,6] y) { a = Exp(x) b = Exp(x) y = Add(a, b) }")
    assert len(optimized(made, fuse=False).ops) == 2
    check(made, {"x": noise(4, 6)})


def test_a_result_that_nothing_reads_is_not_computed():
    made = model("(float[4,6] x) => (y) { p = MatMul(x, w) y = Shape(p) }", {"w": noise(6, 3)})
    assert kinds(optimized(made)) == ["LoopNest"]
