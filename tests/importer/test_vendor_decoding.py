"""TensorRT 11's operators for language models, against plain NumPy."""

import numpy as np
import pytest
from one_node import agrees, built, giving, one_node
from support import noise

import tactica


def attended(q, k, v, ahead=None, scale=1.0, added=0.0):
    """For one sequence, as [head, position, feature]."""
    k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
    weights = np.exp(q @ k.transpose(0, 2, 1) * scale + added)
    weights = weights if ahead is None else np.tril(weights, ahead)
    return np.float32(weights / weights.sum(-1, keepdims=True) @ v)


def in_form(sequences, is_packed):
    """The tensor and its lengths. Packed ones end in a token of no sequence."""
    lengths = [x.shape[1] for x in sequences]
    if is_packed:
        return np.concatenate([*sequences, sequences[0][:, :1]], 1).transpose(1, 0, 2).copy(), np.int32(
            [0, *lengths]
        ).cumsum(dtype=np.int32)
    return np.stack([np.pad(x, [(0, 0), (0, max(lengths) - x.shape[1]), (0, 0)]) for x in sequences]), np.int32(lengths)


@pytest.mark.parametrize(
    ("packed_q", "packed_kv", "causal"),
    [(0, 0, "lower_right"), (1, 0, "lower_right"), (0, 1, "none"), (1, 1, "upper_left")],
)
def test_attention_keeps_to_each_sequence(device, packed_q, packed_kv, causal):
    qs = [noise(4, n, 8, seed=at) for at, n in enumerate((3, 1, 2) if packed_q else (2, 2, 2))]
    ks, vs = ([noise(2, n, 8, seed=seed) for n in (4, 6, 2)] for seed in (5, 6))
    ys = [
        attended(q, k, v, {"none": None, "upper_left": 0, "lower_right": k.shape[1] - q.shape[1]}[causal])
        for q, k, v in zip(qs, ks, vs, strict=True)
    ]
    (q, starts), (k, ends), forms = in_form(qs, packed_q), in_form(ks, packed_kv), ("padded_bhnd", "packed_nhd")
    made, (inputs,) = one_node(
        "trt::TRT_Attention", (q, k, in_form(vs, packed_kv)[0], None, starts if packed_q else None, ends),
        query_form=forms[packed_q], kv_form=forms[packed_kv], causal_kind=causal,
    )  # fmt: skip
    real = slice(-1 if packed_q else None)
    np.testing.assert_allclose(built(made, device).run(inputs)["y"][real], in_form(ys, packed_q)[0][real], atol=1e-5)


def test_attentions_first_form_scales_and_has_its_lengths_last(device):
    def expected(q, k, v, mask, lengths):
        own = zip(q, k, v, lengths, strict=True)
        return np.stack([attended(a, b[:, :n], c[:, :n], 0, 8**-0.5, mask[:, :n]) for a, b, c, n in own])

    given = *(noise(2, 2, 4, 8, seed=seed) for seed in range(3)), noise(4, 4), None, None, None, np.int32([4, 2])
    agrees(device, "TRT_Attention", given, oracle=giving(expected), is_causal=1)


@pytest.mark.parametrize("is_packed", [0, 1])
def test_a_cache_is_written_from_each_sequences_index(device, is_packed):
    cache, starts = noise(3, 2, 6, 4), np.int32([1, 0, 4])
    news = [noise(2, n, 4, seed=at) for at, n in enumerate((3, 0, 2) if is_packed else (2, 2, 2))]
    wanted, (update, lengths) = cache.copy(), in_form(news, is_packed)
    for own, start, new in zip(wanted, starts, news, strict=True):
        own[:, start : start + new.shape[1]] = new
    engine = agrees(
        device, "TRT_KVCacheUpdate", (cache, update, starts, lengths if is_packed else None),
        oracle=giving(lambda *_: wanted), update_form="packed_nhd" if is_packed else "padded_bhnd",
    )  # fmt: skip
    with pytest.raises(tactica.Error, match="out of range"):
        engine.run({"x0": cache, "x1": update, "x2": starts + 1} | ({"x3": lengths} if is_packed else {}))


@pytest.mark.parametrize("silu", [0, 1])
def test_a_mixture_of_the_given_experts(device, silu):
    def expected(x, chosen, shares, gate, up, down, *biases):
        a, b = (
            np.einsum("bsh,bskhi->bski", x, w[chosen]) + c[chosen] for w, c in zip((gate, up), biases, strict=False)
        )
        hidden = (a / (1 + np.exp(-a)) if silu else a) * b
        return ((np.einsum("bski,bskih->bskh", hidden, down[chosen]) + biases[2][chosen]) * shares[..., None]).sum(2)

    chosen = np.random.default_rng(0).integers(0, 4, (2, 3, 2), np.int32)
    shapes = (2, 3, 2), (4, 6, 5), (4, 6, 5), (4, 5, 6), (4, 5), (4, 5), (4, 6)
    given = noise(2, 3, 6), chosen, *(noise(*shape, seed=at) for at, shape in enumerate(shapes))
    agrees(device, "TRT_MoE", given, oracle=giving(expected), activation_type=silu)
