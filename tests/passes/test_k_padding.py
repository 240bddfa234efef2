import numpy as np
import pytest
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise


def linear(k, rows=40):
    return model(f"(float[{rows},{k}] x) => (float[?,?] y) {{ t = Relu(x) y = MatMul(t, w) }}", {"w": noise(k, 48)})


@pytest.mark.parametrize(("k", "rows", "padded"), [(49, 40, 56), (196, 40, 200), (64, 40, 64), (49, 2, 49)])
def test_k_of_a_large_gemm_is_a_multiple_of_eight(k, rows, padded):
    (gemm,) = optimized(linear(k, rows), **CARD).contractions()
    assert [gemm.views[name].shape[-1] for name in "ab"] == [padded, padded]


def test_k_stays_without_tensor_cores():
    (gemm,) = optimized(linear(49)).contractions()
    assert gemm.views["a"].shape[-1] == 49


def test_padding_changes_no_result_even_beside_an_infinity():
    x = noise(40, 49)
    x[3, 48] = np.inf
    check(linear(49), {"x": x}, **ON_CARD)
