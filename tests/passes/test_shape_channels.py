import numpy as np
import pytest
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise


def convolution(channels, filters, taps=3, stride=1):
    node = f"y = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>(x, w)"
    text = f"(float[N,{channels},H,W] x) => (float[?,?,?,?] y) {{ {node} }}"
    return model(text, {"w": noise(filters, channels, taps, taps)})


@pytest.mark.parametrize(("channels", "filters", "taps", "stride"), [(3, 16, 7, 2), (12, 8, 3, 1), (16, 5, 3, 2)])
def test_channels_come_in_multiples_of_eight(channels, filters, taps, stride):
    made = convolution(channels, filters, taps, stride)
    (conv,) = optimized(made, **CARD).contractions()
    assert [extent % 8 for extent in conv.views["b"].shape[:2]] == [0, 0]
    check(made, {"x": noise(2, channels, 13, 10)}, **ON_CARD)


def test_a_strided_stem_gets_a_stride_of_one():
    (conv,) = optimized(convolution(3, 16, 7, 2), **CARD).contractions()
    assert conv.window.strides == (1, 1)


def test_channels_stay_as_they_are_without_tensor_cores():
    (conv,) = optimized(convolution(3, 5)).contractions()
    assert conv.views["b"].shape == (5, 3, 3, 3)


@pytest.mark.xfail(strict=True, reason="the unfolded window has zero taps, and zero times infinity is NaN")
def test_an_infinity_reaches_only_its_own_outputs_of_a_stem():
    x = noise(1, 3, 9, 9)
    x[0, 0, 4, 4] = np.inf
    check(convolution(3, 8, 3, 2), {"x": x}, **ON_CARD)
