import numpy as np
import pytest
from optimizing import CARD, ON_CARD, kinds, optimized
from support import check, model, noise

from tactica.ir import scalars
from tactica.ir.dtypes import F16, F32
from tactica.ir.tensors import Phase

INPUTS = {
    name: noise(2, 3, length, 8, seed=at) for at, (name, length) in enumerate(zip("qkv", (45, 61, 61), strict=True))
}


def attention(bias="", more="", **weights):
    body = f"t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) {bias} z = Add(s, m) a = Softmax(z) y = MatMul(a, v)"
    given = "float[2,3,45,8] q, float[2,3,61,8] k, float[2,3,61,8] v"
    return model(f"({given}{more}) => (float[2,3,45,8] y) {{ {body} }}", weights)


def biases(made):
    (op,) = optimized(made, **CARD).contractions()
    return [load.detail.source for load in scalars.loads(op.score)]


@pytest.mark.parametrize(("offset", "dtype"), [(0, F16), (3000, F32)])
def test_a_stored_bias_is_packed_at_load_and_narrowed_only_if_small(offset, dtype):
    made = attention(m=noise(3, 45, 61) + np.float32(offset))
    (bias,) = biases(made)
    assert (bias.shape, bias.phase, bias.stored_as) == ((3, 3, 4, 8, 4, 2, 2, 2), Phase.WEIGHTS, dtype)
    check(made, INPUTS, **ON_CARD)


def test_a_computed_bias_is_stored_packed_in_the_first_place():
    made = attention("m = Sin(b)", ", float[2,3,45,61] b")
    assert [bias.rank for bias in biases(made)] == [9]
    assert kinds(optimized(made, **CARD)).count("LoopNest") <= 4
    check(made, INPUTS | {"b": noise(2, 3, 45, 61)}, **ON_CARD)


def test_an_input_that_is_read_once_is_not_copied():
    assert [bias.rank for bias in biases(attention(more=", float[2,3,45,61] m"))] == [4]


def test_a_bias_that_the_scores_spread_is_not_stored_whole():
    spread = "e = Sin(b) w = Expand(e, wide) m = Reshape(w, flat)"
    made = model(
        f"""(float[2,48,8] q, float[2,64,8] k, float[2,48,8,1] b) => (float[2,48,8] y) {{
            t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) {spread} z = Add(s, m) a = Softmax(z)
            y = MatMul(a, k) }}""",
        {"wide": np.array([2, 48, 8, 8]), "flat": np.array([2, 48, 64])},
    )
    assert [bias.numel for bias in biases(made)] == [2 * 48 * 8]


def test_relative_positions_by_row_and_by_column_are_added_in_the_kernel():
    made = model(
        """(float[2,64,8] q, float[2,64,8] k) => (float[2,64,8] y) {
            t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) h = MatMul(q, u) w = MatMul(q, v)
            rows = Unsqueeze(h, last) columns = Unsqueeze(w, before) both = Add(rows, columns) m = Reshape(both, flat)
            z = Add(s, m) a = Softmax(z) y = MatMul(a, k) }""",
        {"u": noise(8, 8), "v": noise(8, 8, seed=1), "last": [3], "before": [2], "flat": [2, 64, 64]},
    )
    assert max(op.output.numel for op in optimized(made, **CARD).ops) < 2 * 64 * 64
    check(made, {"q": noise(2, 64, 8) / 2, "k": noise(2, 64, 8, seed=1)}, **ON_CARD)
