import numpy as np
import pytest
from optimizing import kinds, optimized
from support import check, model, noise

INPUTS = {"q": noise(2, 5, 8), "k": noise(2, 8, 7), "v": noise(2, 7, 4)}
WEIGHTS = {"scale": np.float32(0.3), "bias": noise(5, 7), "flat": [10, 7], "back": [2, 5, 7]}


def attention(middle):
    signature = "(float[2,5,8] q, float[2,8,7] k, float[2,7,4] v) => (float[2,5,4] y)"
    return model(f"{signature} {{ s = MatMul(q, k) {middle} y = MatMul(p, v) }}", WEIGHTS)


@pytest.mark.parametrize(
    "middle",
    ["a = Mul(s, scale) b = Add(a, bias) p = Softmax(b)", "f = Reshape(s, flat) e = Softmax(f) p = Reshape(e, back)"],
)
def test_the_scores_are_never_stored(device, middle):
    found = kinds(optimized(attention(middle)))
    assert "Attention" in found and "MatMul" not in found
    check(attention(middle), INPUTS, device=device)


def test_a_softmax_over_the_queries_is_no_attention():
    assert "Attention" not in kinds(optimized(attention("p = Softmax<axis=1>(s)")))
