import numpy as np
import pytest
from optimizing import CARD, ON_CARD, half_precision, kinds, optimized
from support import check, model, noise

from tactica.passes import channels as channels_pass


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


def with_an_infinity(channels):
    x = noise(2, channels, 15, 15)
    x[0, 0, 6, 6] = np.inf
    return {"x": x}


@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (3, 3, 2), (1, 6, 4), (5, 1, 2)])
def test_an_infinity_reaches_only_its_own_outputs_of_a_stem(device, channels, taps, stride):
    card = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    made = convolution(channels, 16, taps, stride)
    engine = check(made, with_an_infinity(channels), precision="tf32", tolerance=1e-2, **card)
    assert set(engine.report.tactics) - {"generic"}


@pytest.mark.parametrize(("value", "precision"), [(np.inf, "fp16"), (np.nan, "bf16")])
def test_in_16_bits_a_stem_is_rebuilt_once_for_what_is_not_finite(value, precision, device, caplog):
    card = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    x = noise(2, 3, 15, 15)
    finite, x[0, 0, 6, 6] = {"x": x.copy()}, value
    check(convolution(3, 8, 3, 2), finite, {"x": x}, {"x": x}, precision=precision, tolerance=1e-2, **card)
    assert caplog.text.count("rebuilt without the fast paths") == 1


@pytest.mark.parametrize(("height", "filters"), [(16, 128), (18, 64)], ids=["even", "odd"])
def test_a_large_stem_makes_two_lines_at_once(height, filters, device, monkeypatch):
    monkeypatch.setattr(channels_pass, "_LEAST_PAIRED_RESULTS", 1)
    body = "c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w, b) r = Relu(c) y = MaxPool<kernel_shape=[2,2]>(r)"
    weights = {"w": noise(64, 3, 7, 7) / 12, "b": noise(64)}
    made = model(f"(float[N,3,{height},W] x) => (float[?,?,?,?] y) {{ {body} }}", weights)
    graph = optimized(made, **CARD)
    assert kinds(graph) == ["LoopNest", "Conv", "LoopNest"]
    assert graph.contractions()[0].shape[1] == filters
    x = noise(2, 3, height, 21)
    finite, x[0, 0, 6, 6] = {"x": x.copy()}, np.inf
    check(made, finite, {"x": x}, **half_precision(device))
