"""onnxruntime's smaller contrib operators and ONNX's dropped ones, against onnxruntime or, where it has only a GPU
kernel, against NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from one_node import Fixed, agrees, built, giving, ints, one_node
from support import assert_close, needs_recent_reference, noise, reference


def levels(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def step(value, zero=0, dtype=np.uint8):
    return Fixed(value, np.float32), Fixed(zero, dtype)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


IMAGE = noise(2, 3, 6, 7)
BOXES = np.float32([[0, 0, 1, 1], [0.12, 0.21, 0.83, 0.67], [0.9, -0.3, 0.2, 1.2]])
EXPERIMENTAL = {
    "Affine": ([IMAGE], {"alpha": 2.0, "beta": 0.5}),
    "Scale": ([IMAGE], {"scale": 3.0}),
    "ScaledTanh": ([IMAGE], {"alpha": 1.7, "beta": 0.6}),
    "ParametricSoftplus": ([IMAGE * 60], {"alpha": 0.2, "beta": 5.0}),
    "ThresholdedRelu": ([IMAGE], {"alpha": 0.3}),
    "ImageScaler": ([IMAGE], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    "Crop": ([IMAGE], {"border": [1, 2, 3, 1]}),
    "Crop scaled": ([IMAGE], {"border": [1, 2, 0, 0], "scale": [2, 5]}),
    "DynamicSlice": ([IMAGE, ints(1), ints(-1), ints(3)], {}),
    "MeanVarianceNormalization": ([IMAGE], {"across_channels": 0, "normalize_variance": 1}),
    "MeanVarianceNormalization across": ([IMAGE], {"across_channels": 1, "normalize_variance": 0}),
}


@pytest.mark.parametrize("name", EXPERIMENTAL)
def test_dropped_operators(device, name):
    given, attributes = EXPERIMENTAL[name]
    agrees(device, name.split()[0], given, opset=8, **attributes)


def lstm_inputs(*per_weight):
    weights = [Fixed(levels(2, n, 16, dtype=np.int8, low=-60, high=60)) for n in (5, 4)]
    scales = step(0.004 + abs(noise(2, *per_weight)) / 500, np.zeros((2, *per_weight)), np.int8)
    return [noise(3, 2, 5), *weights, Fixed(noise(2, 32)), None, None, None, None, *scales, *scales]


def experts(*rows):
    """The input and the router's logits."""
    return [noise(*rows, 32), noise(int(np.prod(rows)), 4, seed=1)]


def packed_layer(n, k, bits, blocks=()):
    return [Fixed(levels(4, n, k * bits // 8)), Fixed(abs(noise(4, n, *blocks)) / 2**bits), Fixed(noise(4, n))]


SWIGLU = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
GPT_OSS = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}
TABLE = [np.int64([[0, -1], [3, 9]]), Fixed(noise(5, 3))]
CONTRIB = {
    "CropAndResize": ([IMAGE, BOXES, np.int32([1, 0, 1]), Fixed([4, 3], np.int32)], {"extrapolation_value": 7.0}),
    "CropAndResize nearest": ([IMAGE, BOXES, np.int32([1, 0, 1]), Fixed([1, 3], np.int32)], {"mode": "nearest"}),
    "Inverse": ([noise(3, 4, 4)], {}),
    "Inverse large": ([noise(2, 9, 9) * (1 - np.eye(9, dtype="f"))], {}),
    "CDist": ([noise(4, 5), noise(3, 5)], {"metric": "euclidean"}),
    "ExpandDims": ([IMAGE, Fixed(-2, np.int32)], {}),
    "GatherND": ([IMAGE, np.int32([[1, 2], [0, 1]])], {}),
    "Pad": ([IMAGE, ints(0, 0, 1, 2, 0, 0, 2, 1)], {"mode": "reflect"}),
    "Range": ([Fixed(2, np.int32), Fixed(7, np.int32)], {}),
    "Unique": ([np.float32([3, 1, 3, 2, 1])], {"outputs": ("y", "at", "counts")}),
    "UnfoldTensor": ([IMAGE], {"dim": 2, "size": 3, "step": 2}),
    "NhwcMaxPool": ([levels(1, 6, 7, 3)], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}),
    "ConvTransposeWithDynamicPads": ([IMAGE, Fixed(noise(3, 2, 3, 3)), ints(1, 0, 1, 1)], {"strides": [2, 2]}),
    "MatMulInteger16": ([levels(3, 9, dtype=np.int16, low=-9000, high=9000), levels(9, 2, dtype=np.int16)], {}),
    "QLinearWhere": (
        [noise(9) > 0, levels(2, 9), *step(0.1, 9), levels(9), *step(0.03, 200), *step(0.13, 70)],
        {},
    ),
    "QLinearConv": (
        [levels(1, 5, 5, 3), *step(0.02, 120), Fixed(levels(4, 3, 2, 2)), *step(0.01, 128), *step(0.1, 128)],
        {"channels_last": 1},
    ),
    "DynamicQuantizeLSTM": (lstm_inputs(), {"hidden_size": 4, "direction": "bidirectional", "tolerance": 0.02}),
    "DynamicQuantizeLSTM by column": (
        lstm_inputs(16),
        {"hidden_size": 4, "direction": "bidirectional", "tolerance": 0.02, "outputs": ("y", "h", "c")},
    ),
    "GatherBlockQuantized": ([Fixed(levels(5, 24)), TABLE[0] % 5, TABLE[1], Fixed(levels(5, 2))], {"block_size": 16}),
    "GatherBlockQuantized bytes": ([Fixed(levels(5, 48)), TABLE[0] % 5, TABLE[1]], {"block_size": 16, "bits": 8}),
    "GatherBlockQuantized uint4": (
        [Fixed(levels(5, 40, high=16), ml_dtypes.uint4), np.int32([-2, 1]), TABLE[1]],
        {"block_size": 16},
    ),
    "MatMulBnb4": (
        [noise(2, 24), Fixed(levels(60)), Fixed(noise(8))],
        {"K": 24, "N": 5, "block_size": 16, "quant_type": 0},
    ),
    "MatMulBnb4 nf4": (
        [noise(2, 24), Fixed(levels(60)), Fixed(noise(8))],
        {"K": 24, "N": 5, "block_size": 16, "quant_type": 1},
    ),
    "MoE": ([*experts(5), Fixed(noise(4, 8, 32)), None, Fixed(noise(4, 32, 8))], {"k": 2, "activation_type": "gelu"}),
    "MoE gated": ([*experts(2, 3), *(Fixed(noise(4, *n)) for n in ((16, 32), [16], (32, 8), [32]))], GPT_OSS),
    "QMoE": ([*experts(3), *packed_layer(64, 32, 8), *packed_layer(32, 32, 8)], {**SWIGLU, "expert_weight_bits": 8}),
    "QMoE blocks": (
        [*experts(3), *packed_layer(64, 32, 4, [2]), *packed_layer(32, 32, 4, [2])],
        {**GPT_OSS, "block_size": 16},
    ),
}


@needs_recent_reference
@pytest.mark.parametrize("name", CONTRIB)
def test_contrib_operators(device, name):
    given, settings = CONTRIB[name]
    agrees(device, f"com.microsoft::{name.split()[0]}", given, **settings)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax_follows_the_opset_that_it_names(device, opset):
    made, (inputs,) = one_node(
        "com.microsoft::QLinearSoftmax", [levels(2, 3, 4), *step(0.03, 99), *step(1 / 256)], axis=1
    )
    made.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    assert_close(built(made, device).run(inputs), reference(made, inputs))


def group_norm(x, groups):
    parts = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    return ((parts - parts.mean((1, 3), keepdims=True)) / np.sqrt(parts.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    )


def t5_bias(table):
    distance = np.arange(12) - np.arange(3)[:, None]
    far = np.minimum(2 + np.int64(np.log(np.maximum(abs(distance), 1) / 2) / np.log(10 / 2) * 2), 3)
    return table.reshape(2, 8)[None, :, np.where(abs(distance) < 2, abs(distance), far) + 4 * (distance > 0)]


def gated_bias(q, q_bias, positions, w, bias, gain):
    heads = (q + q_bias).reshape(2, 3, 2, 4).transpose(0, 2, 1, 3)
    u, r = np.split(1 / (1 + np.exp(-(heads @ w + bias).reshape(2, 2, 3, 2, 3).sum(-1))), 2, -1)
    return (u * (r * gain - 1) + 2) * positions


def as_pairs(z):
    return np.float32(np.stack([z.real, z.imag], -1))


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


BY_NUMPY = {
    "SkipGroupNorm": (
        [noise(2, 3, 4, 6), noise(6), noise(6, seed=1), noise(2, 1, 1, 6), noise(6, seed=2)],
        {"groups": 2, "activation": 0},
        lambda x, scale, shift, skip, bias: group_norm(x + skip + bias, 2) * scale + shift,
    ),
    "NhwcFusedConv": (
        [noise(1, 3, 4, 2), noise(5, 3, 4, 2), noise(5), noise(1, 1, 1, 5)],
        {"activation": "Relu"},
        lambda x, w, bias, skip: np.maximum((x * w).sum((1, 2, 3)) + bias + skip, 0),
    ),
    "BiasSoftmax": (
        [noise(2, 3, 4), noise(2, 1, 4)],
        {"axis": 2, "is_inner_broadcast": 1},
        lambda x, bias: softmax(x + bias),
    ),
    "BiasDropout": ([noise(2, 4), noise(4), noise(2, 4, seed=1)], {}, lambda x, bias, rest: x + bias + rest),
    "GemmFastGelu": (
        [noise(2, 4), noise(4, 3)],
        {},
        lambda x, w: (y := x @ w) / 2 * (1 + np.tanh(0.7978846 * (y + 0.044715 * y**3))),
    ),
    "ComplexMulConj": ([noise(3, 4, 2), noise(4, 2)], {}, lambda a, b: as_pairs(as_complex(a) * as_complex(b).conj())),
    "Rfft": ([noise(2, 3, 4)], {"signal_ndim": 2}, lambda x: as_pairs(np.fft.rfft2(x))),
    "Irfft": ([noise(2, 3, 2)], {"signal_ndim": 2}, lambda x: np.float32(np.fft.irfft2(as_complex(x)))),
    "RelativePositionBias": ([noise(8, 2), ints(3), ints(12)], {"max_distance": 10, "is_bidirectional": 1}, t5_bias),
    "GatedRelativePositionBias": (
        [noise(2, 3, 8), noise(8), noise(1, 2, 3, 3), noise(4, 6), noise(6), noise(1, 2, 1, 1)],
        {"num_heads": 2},
        gated_bias,
    ),
    "GemmaRotaryEmbedding": (
        [noise(2, 3, 4), *(noise(2, 2, 3, 4, seed=k) for k in range(4))],
        {},
        lambda angles, q, turned, *_: q * np.cos(angles[:, None]) + turned * np.sin(angles[:, None]),
    ),
    "QLinearReduceMean": (
        [levels(2, 5), *step(0.5, 10), *step(1.0, 3)],
        {"axes": [-1], "keepdims": 0},
        lambda x: np.uint8(np.rint((x.mean(1) - 10) / 2) + 3),
    ),
    "GatherBlockQuantized": (
        [Fixed(levels(5, 48, high=7), ml_dtypes.int4), *TABLE],
        {"block_size": 16},
        lambda at: (levels(5, 48, high=7) * np.repeat(noise(5, 3), 16, 1))[at % 5] * (at < 5)[..., None],
    ),
}


@pytest.mark.parametrize("name", BY_NUMPY)
def test_contrib_operators_that_onnxruntime_cannot_check(device, name):
    given, attributes, function = BY_NUMPY[name]
    agrees(device, f"com.microsoft::{name}", given, oracle=giving(function), **attributes)
