import numpy as np
import pytest
from optimizing import CARD, ON_CARD, kinds, optimized
from support import check, model, noise

import tactica
from tactica.ir.contractions import Attention
from tactica.ir.tensors import Phase

KEYS = 300
LOWEST = np.finfo(np.float32).min
ROWS, COLUMNS = np.arange(KEYS)[:, None], np.arange(KEYS)
INPUTS = {name: noise(2, 3, KEYS, 8, seed=seed) for seed, name in enumerate("qkv")}


def attention(scores, mask="", **weights):
    heads = f"float[2,3,{KEYS},8]"
    body = f"t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t) s = Mul(p, c) {scores} a = Softmax(z) y = MatMul(a, v)"
    return model(
        f"({heads} q, {heads} k, {heads} v{mask}) => ({heads} y) {{ {body} }}", {"c": np.float32(0.3), **weights}
    )


def attention_of(made):
    (op,) = [op for op in optimized(made, **CARD).ops if isinstance(op, Attention)]
    return op


def given(seen, hidden):
    return np.where(seen, 0, hidden).astype(np.float32) + np.zeros((2, 1, KEYS, KEYS), np.float32)


def test_a_score_with_no_mask_is_only_scaled():
    op = attention_of(attention("z = Div(s, c)"))
    assert (op.scale, op.key_ranges) == (pytest.approx(1), None)


def test_a_bias_for_each_head_is_not_looked_through():
    op = attention_of(attention("z = Add(s, m)", m=noise(3, KEYS, KEYS)))
    assert (op.scale, op.key_ranges) == (None, None)


@pytest.mark.parametrize(
    ("bias", "skips"), [(noise(3, 1, KEYS) * 50, True), (given(COLUMNS > 9, LOWEST)[0, 0] + noise(3, 1, 1), False)]
)
def test_a_small_bias_for_each_head_leaves_the_mask_its_ranges(bias, skips):
    made = attention("b = Add(s, bias) z = Add(b, m)", bias=bias, m=given(COLUMNS <= ROWS, LOWEST)[0, 0])
    assert (attention_of(made).scale, bool(attention_of(made).key_ranges)) == (None, skips)
    check(made, INPUTS, **ON_CARD)


def test_the_ranges_of_a_stored_mask_are_found_at_load():
    made = attention("z = Where(seen, s, hidden)", seen=COLUMNS <= ROWS, hidden=LOWEST)
    assert attention_of(made).key_ranges.begin.detail.source.phase is Phase.WEIGHTS
    check(made, INPUTS, **ON_CARD)


MASKS = {
    "causal": given(COLUMNS <= ROWS, -np.inf),
    "window": given(abs(COLUMNS - ROWS) < 40, LOWEST),
    "left-padded": given((COLUMNS <= ROWS) & (COLUMNS >= 100), LOWEST),  # The first queries weigh all keys alike.
    "holes": given(noise(2, 1, KEYS, KEYS) > 0, -1e9),
    "weak": given(COLUMNS <= ROWS, -3),
    "bias": noise(2, 1, KEYS, KEYS),
}


def test_a_mask_that_comes_as_an_input_may_be_of_any_form(device):
    made = attention("z = Add(s, m)", f", float[2,1,{KEYS},{KEYS}] m")
    assert attention_of(made).key_ranges
    settings = ON_CARD if device == "cpu" else {"device": device, "precision": "fp16", "tolerance": 1e-2}
    check(made, *(INPUTS | {"m": mask} for mask in MASKS.values()), **settings)


CAPPED = "d = Div(s, cap) h = Tanh(d) e = Mul(h, cap)"


@pytest.mark.parametrize(
    ("scores", "scale", "softcap"),
    [
        (f"{CAPPED} z = Identity(e)", 2, 0.15),
        (f"{CAPPED} z = Add(e, m)", 2, 0.15),
        (f"{CAPPED} f = Tanh(e) z = Add(f, m)", None, None),
        ("b = Add(s, m) h = Tanh(b) z = Mul(h, cap)", None, None),
    ],
)
def test_a_softcap_before_the_mask_leaves_plain_keys_plain(scores, scale, softcap, device):
    made = attention(scores, cap=np.float32(2), m=MASKS["causal"][0, 0])
    assert (attention_of(made).scale, attention_of(made).softcap) == pytest.approx((scale, softcap))
    check(made, INPUTS, **ON_CARD if device == "cpu" else {"device": device, "precision": "fp16", "tolerance": 3e-3})


def test_hidden_keys_are_outside_the_ranges():
    made = attention("z = Add(s, m)", f", float[2,1,{KEYS},{KEYS}] m")
    engine = tactica.build(made, device="cpu", simulate="sm_90", precision="fp16")
    poisoned = INPUTS["k"].copy()
    poisoned[:, :, 128:] = np.nan
    y = engine.run(INPUTS | {"k": poisoned, "m": MASKS["causal"]})["y"]
    assert np.isfinite(y[:, :, :128]).all() and np.isnan(y[:, :, 128:]).all()


def test_layers_share_the_ranges_of_one_mask():
    again = "z0 = Add(s, m) a0 = Softmax(z0) o = MatMul(a0, v) p1 = MatMul(o, t) z = Add(p1, m)"
    first, second = optimized(attention(again, f", float[2,1,1,{KEYS}] m"), **CARD).contractions()
    assert first.key_ranges.begin.detail.source is second.key_ranges.begin.detail.source


def test_a_stored_mask_that_hides_nothing_is_dropped():
    made = attention("z = Where(seen, s, hidden)", seen=np.ones((2, 3, 1, KEYS), bool), hidden=LOWEST)
    assert attention_of(made).scale == pytest.approx(0.3)


def test_relative_positions_make_a_bias():
    relative = "r = MatMul(q, table) g = GatherElements<axis=3>(r, at) z = Add(s, g)"
    at = np.broadcast_to(np.clip(ROWS - COLUMNS + 8, 0, 15), (2, 3, KEYS, KEYS))
    made = attention(relative, table=noise(8, 16), at=at)
    assert "Attention" in kinds(optimized(made, **CARD))
    check(made, INPUTS)
