"""The operators of hybrid and multimodal decoders, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from one_node import Fixed, agrees, giving, one_node
from support import noise, reference

pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32), reason="older onnxruntimes lack some of these"
)
SIZES = [(2, 5), (3, 1)]


def holds(device, op, inputs, **settings):
    return agrees(device, f"com.microsoft::{op}", *(inputs(n, s) for n, s in SIZES), **settings)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (lambda n, s: [noise(n, 6, s), Fixed(noise(6, 1, 4))], {}),
        (lambda n, s: [noise(n, 6, s), Fixed(noise(6, 1, 4)), Fixed(noise(6)), noise(n, 6, 3)], {"activation": "silu"}),
        (
            lambda n, s: [noise(n, s, 2, 3), Fixed(noise(6, 1, 3)), None, noise(n, 4, 2, 3)],
            {"channels_last": 1, "dilation": 2},
        ),
    ],
)
def test_causal_convolution(device, inputs, attributes):
    holds(device, "CausalConvWithState", inputs, outputs=("y", "state"), **attributes)


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "betas"),
    [
        ("linear", (4, 2, 2), 0, 0),
        ("gated", (2, 2, 2), 8, 0),
        ("delta", (2, 2, 2), 0, 1),
        ("gated_delta", (2, 2, 4), 4, 4),
    ],
)
def test_linear_attention(device, rule, heads, decays, betas):
    def inputs(n, s):
        given = [
            noise(n, s, count * width, seed=at) / 2
            for at, (count, width) in enumerate(zip(heads, (4, 4, 3), strict=True))
        ]
        gates = [sign * np.abs(noise(n, s, count)) if count else None for sign, count in ((-1, decays), (1, betas))]
        return [*given, None if rule == "linear" else noise(n, heads[2], 4, 3), *gates]

    settings = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, "scale": betas / 8}
    holds(device, "LinearAttention", inputs, outputs=("y", "state"), **settings)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        (
            "LinearAttentionGate",
            lambda n, s: [noise(n, s, 4), noise(4), noise(4, seed=1), noise(n, s, 4, seed=1)],
            {"outputs": "ab"},
        ),
        ("GatedRMSNorm", lambda n, s: [noise(n, s, 12), noise(4), noise(n, s, 12, seed=1)], {"epsilon": 0.1}),
        ("GatedRMSNorm", lambda n, s: [noise(n, s, 4), noise(4), noise(n, s, 4, seed=1)], {"activation": "sigmoid"}),
        ("GatedAdd", lambda n, s: [noise(n, s, 4), noise(n, s, 4, seed=1), noise(n, s, 1)], {}),
    ],
)
def test_gates(device, op, inputs, attributes):
    holds(device, op, inputs, **attributes)


def test_a_gate_may_be_projected(device):  # onnxruntime has this form only on a GPU.
    def inputs(n, s):
        return [noise(n, s, 4), noise(n, s, 4, seed=1), noise(n, s, 6), noise(6, 1)]

    holds(device, "GatedAdd", inputs, oracle=giving(lambda x, y, gate, w: x + y / (1 + np.exp(-gate @ w))))


@pytest.mark.parametrize("attributes", [{"scale": 0.5}, {"mrope_layout": 1, "interleaved": 1}], ids=str)
def test_multimodal_rotary_embedding(device, attributes):
    def inputs(n, s):
        positions = np.random.default_rng(0).integers(0, 20, (3, n, s))
        return [noise(n, s, 40), positions, Fixed(noise(20, 8)), Fixed(noise(20, 8, seed=1))]

    holds(
        device, "MRotaryEmbedding", inputs, mrope_section=[4, 3, 1], num_heads=2, rotary_embedding_dim=16, **attributes
    )


def grouped(count, past):
    cache, total = noise(2, 2, 2, past, 16), np.array(past + count, np.int32)
    new = [noise(2, count, width, seed=at) for at, width in enumerate((64, 32, 32))]
    tables = Fixed(noise(20, 8) / 2), Fixed(noise(20, 8, seed=1) / 2)
    return [*new, *cache, np.int32([total - 1] * 2), total, *tables, np.arange(2 * count).reshape(2, count) + 7]


GROUPED = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": ["y", "k", "v"]}


def test_grouped_attention_takes_positions(device):
    agrees(device, "com.microsoft::GroupQueryAttention", grouped(5, 0), grouped(1, 5), **GROUPED)


def test_grouped_attention_normalizes_before_it_rotates(device):
    gains = noise(16), noise(16, seed=1)

    def on_normalized_inputs(_, inputs):
        given = grouped(5, 0)
        for at, gain in enumerate(gains):
            heads = given[at].reshape(2, 5, -1, 16)
            given[at] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.25) * gain).reshape(2, 5, -1)
        made, (inputs,) = one_node("com.microsoft::GroupQueryAttention", given, **GROUPED)
        return reference(made, inputs)

    given = [*grouped(5, 0), *[None] * 4, *map(Fixed, gains)]
    agrees(
        device,
        "com.microsoft::GroupQueryAttention",
        given,
        oracle=on_normalized_inputs,
        qk_norm_epsilon=0.25,
        **GROUPED,
    )
