"""Attention in its many forms, and the other operators of com.microsoft, against onnxruntime."""

import numpy as np
import pytest
from one_node import Fixed, agrees, built, by_the_standard, one_node
from support import needs_recent_reference, noise

import tactica

SIZES = [(2, 5), (3, 2)]


def ms(op):
    return f"com.microsoft::{op}"


def weights(*shape, seed=0):
    return Fixed(noise(*shape, seed=seed) / 3)


def levels(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def padding(batch, keys):
    return np.int32(np.arange(keys) < keys - np.arange(batch)[:, None] % 2)


def is_fused(engine):
    return engine.report.steps.get("attention") == 1


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (None, {"is_causal": 1, "left_window_size": 3}),
        (lambda n, s: noise(n, 1, s, s + 2) > -0.3, {}),
        (lambda n, s: noise(s, s + 3), {"softcap": 2.0, "is_causal": 1}),
    ],
)
def test_standard_attention_with_a_cache_is_one_kernel(device, mask, attributes):
    runs = [
        [noise(n, s, 32), noise(n, s, 16), noise(n, s, 16, seed=1), mask and mask(n, s), *noise(2, n, 2, 3, 8)]
        for n, s in SIZES
    ]
    settings = {"opset": 25, "q_num_heads": 4, "kv_num_heads": 2, "oracle": by_the_standard, **attributes}
    assert is_fused(agrees(device, "Attention", *runs, outputs=["y", "k", "v"], **settings))


@pytest.mark.parametrize(
    "mask",
    [
        padding,
        lambda n, s: padding(n, s).sum(1, np.int32),
        lambda n, s: np.int32([s] * n + [1] * n),
        lambda n, s: np.int32(noise(n, s, s) + 9 * np.eye(s) > 0),
    ],
)
def test_attention_with_each_kind_of_mask_is_one_kernel(device, mask):
    runs = [[noise(n, s, 12), weights(12, 40), weights(40), mask(n, s), None, noise(1, 2, s, s)] for n, s in SIZES]
    assert is_fused(agrees(device, ms("Attention"), *runs, num_heads=2, qkv_hidden_sizes=[16, 16, 8]))


def test_attention_decodes_from_its_past(device):
    shapes = [(2, 5, 0), (1, 1, 4), (2, 3, 2)]
    runs = [
        [noise(n, s, 12), weights(12, 48), weights(48), padding(n, s + p), noise(2, n, 2, p, 8)] for n, s, p in shapes
    ]
    assert is_fused(agrees(device, ms("Attention"), *runs, outputs=["y", "present"], num_heads=2, unidirectional=1))


def test_quantized_attention(device):
    w, scale, zero = Fixed(levels(16, 48, dtype=np.int8) // 2), Fixed(0.004, np.float32), Fixed(120, np.uint8)
    runs = [[levels(n, s, 16), w, weights(48), scale, scale, padding(n, s), zero] for n, s in SIZES]
    assert is_fused(agrees(device, ms("QAttention"), *runs, num_heads=2))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (lambda n, s: [noise(n, s, 16), noise(n, 7, 16), noise(n, 7, 8), weights(40), padding(n, 7)], {"scale": 0.2}),
        (lambda n, s: [noise(n, s, 16), *noise(2, n, 2, 7, 8), weights(48)], {}),
        (
            lambda n, s: [*noise(3, n, s, 16), None, None, noise(n, 1, s, s + 3), *noise(2, n, 2, 3, 8)],
            {"unidirectional": 1, "outputs": ["y", "k", "v"]},
        ),
    ],
)
def test_multi_head_attention_is_one_kernel(device, inputs, attributes):
    runs = [inputs(n, s) for n, s in SIZES]
    assert is_fused(agrees(device, ms("MultiHeadAttention"), *runs, num_heads=2, **attributes))


def test_packed_queries_keys_and_values_equal_separate_ones(device):
    packed = noise(2, 5, 2, 3, 8)
    separate = [np.ascontiguousarray(packed[:, :, :, k]).reshape(2, 5, 16) for k in range(3)]
    wanted = agrees(device, ms("MultiHeadAttention"), separate, num_heads=2).run(
        dict(zip(["x0", "x1", "x2"], separate, strict=True))
    )
    for inputs in [packed], [separate[0], packed[:, :, :, 1:].copy()]:
        agrees(device, ms("MultiHeadAttention"), inputs, num_heads=2, oracle=lambda *_: wanted)


@pytest.mark.parametrize(
    "attributes",
    [{}, pytest.param({"do_rotary": 1, "local_window_size": 3}, marks=needs_recent_reference), {"smooth_softmax": 1}],
    ids=str,
)
def test_grouped_attention_over_a_prompt_and_then_tokens(device, attributes):
    tables = [weights(20, 8), weights(20, 8, seed=1)] if attributes.get("do_rotary") else []

    def inputs(count, past, last_keys):
        cache, total = noise(2, 2, 2, past, 16), np.array(max(last_keys) + 1, np.int32)
        return [noise(2, count, 128), None, None, *cache, np.int32(last_keys), total, *tables]

    runs = inputs(5, 0, [4, 4]), inputs(1, 5, [5, 3])
    settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": ["y", "k", "v"], **attributes}
    assert is_fused(agrees(device, ms("GroupQueryAttention"), *runs, **settings))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (lambda n, s: [noise(n, s, 16), np.array([3])], {}),
        (lambda n, s: [noise(n, 3, s, 8), levels(n, s, dtype=np.int64) % 20], {"interleaved": 1}),
        (lambda n, s: [noise(n, s, 24), np.array([0])], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(device, inputs, attributes):
    runs = [[*inputs(n, s), weights(20, 4), weights(20, 4, seed=1)] for n, s in SIZES]
    agrees(device, ms("RotaryEmbedding"), *runs, **attributes)


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [weights(16)], {}),
        ("FastGelu", [weights(16)], {}),
        ("QuickGelu", [], {"alpha": 1.5}),
        ("FusedMatMul", [weights(6, 16)], {"transB": 1, "alpha": 0.5}),
        ("FusedConv", [weights(4, 1, 3)], {"activation": "Clip", "activation_params": [0.0, 0.5]}),
        ("DynamicQuantizeMatMul", [Fixed(levels(16, 6)), weights(6), Fixed(levels(6)), weights(6, seed=1)], {}),
    ],
)
def test_fused_activations_and_products(device, op, others, attributes):
    agrees(device, ms(op), *([noise(n, 1, 16), *others] for n, _ in SIZES), **attributes)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms(device, op):
    parameters = [weights(16, seed=k) for k in range(2 if "Simplified" in op else 3)]
    runs = [[noise(n, s, 16), noise(n, s, 16, seed=1), *parameters] for n, s in SIZES]
    agrees(device, ms(op), *runs, outputs=["y", "", "", "sum"], epsilon=1e-5)


def test_embeddings_with_their_norm(device):
    tables = [weights(rows, 16) for rows in (30, 6, 2)]

    def inputs(n, s):
        ids = levels(n, s, dtype=np.int32)
        return [ids % 30, ids % 2, *tables, weights(16), weights(16, seed=1), padding(n, s)]

    engine = agrees(
        device, ms("EmbedLayerNormalization"), *(inputs(*size) for size in SIZES), outputs=["y", "n", "sum"]
    )
    with pytest.raises(tactica.ShapeError, match="at most 6 tokens"):
        engine.run(one_node("Any", inputs(1, 7))[1][0])


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [
        (4, None),
        (4, Fixed(levels(6, 2))),
        (4, weights(6, 3, seed=2)),
        (8, Fixed(levels(6, 3))),
        pytest.param(2, None, marks=needs_recent_reference),
    ],
)
def test_products_with_packed_weights(device, bits, zeros):
    runs = [[noise(n, s, 40), Fixed(levels(6, 3, 2 * bits)), weights(6, 3), zeros, None, weights(6)] for n, s in SIZES]
    agrees(device, ms("MatMulNBits"), *runs, K=40, N=6, bits=bits, block_size=16)


SCALED = [Fixed(0.031, np.float32), Fixed(120, np.uint8)]
RESCALED = [Fixed(0.0473, np.float32), Fixed(101, np.uint8)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", [levels(2, 9), *SCALED, levels(9, seed=1), *SCALED, *RESCALED], {}),
        ("QLinearMul", [levels(2, 9), *SCALED, levels(9, seed=1), *SCALED, *RESCALED], {}),
        ("QLinearSigmoid", [levels(2, 9), *SCALED, *RESCALED], {}),
        ("QLinearGlobalAveragePool", [levels(2, 3, 3, 4), *SCALED, *RESCALED], {"channels_last": 1}),
        ("QLinearConcat", [*RESCALED, levels(2, 3), *SCALED, levels(2, 5), *RESCALED], {"axis": 1}),
        (
            "QGemm",
            [levels(2, 9), *SCALED, levels(4, 9), *SCALED, Fixed([5, -900, 70, 0], np.int32), *RESCALED],
            {"transB": 1},
        ),
    ],
)
def test_quantized_operators(device, op, inputs, attributes):
    agrees(device, ms(op), inputs, **attributes)


def test_long_integer_products_are_exact(device):
    a, b = levels(3, 3000) | 128, levels(3000, 5, seed=1) | 128
    agrees(device, "MatMulInteger", [a, Fixed(b), Fixed(3, np.uint8)], oracle=by_the_standard)


def test_a_form_that_is_not_supported_is_named():
    inputs = [*noise(3, 1, 1, 16), None, None, None, *noise(2, 1, 2, 3, 8), np.int32([1])]
    with pytest.raises(tactica.ModelError, match="does not support its past_sequence_length"):
        built(one_node(ms("MultiHeadAttention"), inputs, num_heads=2)[0], "cpu")


def test_log_softmax_keeps_a_probability_that_is_nearly_one(device):
    made, (inputs,) = one_node("LogSoftmax", [np.float32([[0, -30, -30], [5, 5, -np.inf]])])
    wanted = [[-2 * np.exp(-30), -30, -30], [-np.log(2), -np.log(2), -np.inf]]
    np.testing.assert_allclose(built(made, device).run(inputs)["y"], wanted, rtol=1e-5)
