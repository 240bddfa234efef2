import pytest
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise


def across_tokens(tokens, channels):
    text = f"""(float[N,{tokens},{channels}] x) => (float[N,{tokens},{channels}] y) {{
        t = Transpose<perm=[0,2,1]>(x) p = MatMul(t, w) b = Add(p, c) u = Transpose<perm=[0,2,1]>(b) y = Add(u, x) }}"""
    return model(text, {"w": noise(tokens, tokens) / 7, "c": noise(tokens)})


@pytest.mark.parametrize(("tokens", "channels", "is_swapped"), [(49, 64, True), (48, 37, False), (24, 64, False)])
def test_the_columns_are_what_is_contiguous_in_the_result(tokens, channels, is_swapped):
    made = across_tokens(tokens, channels)
    (gemm,) = optimized(made, **CARD).contractions()
    assert (gemm.shape[-2] == tokens) is is_swapped
    check(made, *({"x": noise(n, tokens, channels)} for n in (3, 1)), **ON_CARD)
