import pytest
from optimizing import CARD, ON_CARD, kinds, optimized
from support import check, model, noise


def mixing(heads, outputs):
    text = f"(float[2,{heads},20,24] x) => (float[2,{outputs},20,24] y) "
    text += "{ t = Transpose<perm=[0,2,3,1]>(x) p = MatMul(t, w) y = Transpose<perm=[0,3,1,2]>(p) }"
    return model(text, {"w": noise(heads, outputs)})


@pytest.mark.parametrize(("heads", "outputs"), [(4, 4), (12, 3), (1, 16)])
def test_a_mix_of_a_few_heads_is_one_loop(heads, outputs):
    assert kinds(optimized(mixing(heads, outputs), **CARD)) == ["LoopNest"]
    check(mixing(heads, outputs), {"x": noise(2, heads, 20, 24)}, **ON_CARD)


@pytest.mark.parametrize(("heads", "outputs"), [(8, 8), (20, 4), (12, 64)])
def test_what_the_tensor_cores_can_use_stays_a_gemm(heads, outputs):
    assert "MatMul" in kinds(optimized(mixing(heads, outputs), **CARD))
