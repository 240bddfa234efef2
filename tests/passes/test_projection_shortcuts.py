import numpy as np
import pytest
from optimizing import CARD, half_precision, kinds, optimized
from support import check, model, noise

from tactica.ir.dtypes import F32
from tactica.passes import projection_shortcuts
from tactica.passes.context import Policy


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(projection_shortcuts, "_LEAST_SAVED", 1)


def bottleneck(shortcut="", dims="2,16,9,11", outputs="y", taps=1, kind="float"):
    stride = "strides=[2,2]," if "strides" in shortcut else ""
    body = f"""t = Tanh(x) c = Conv<{stride} pads=[1,1,1,1]>(t, u) r = Relu(c) long = Conv(r, v, b)
        short = Conv{shortcut}(t, w, d) s = Add(long, short) y = Relu(s)"""
    weights = {"u": noise(8, 16, 3, 3) / 12, "v": noise(48, 8, 1, 1) / 3, "w": noise(48, 16, taps, taps) / 4}
    weights |= {"b": noise(48), "d": noise(48, seed=1)}
    weights = {name: array.astype(np.float32 if kind == "float" else kind) for name, array in weights.items()}
    results = ", ".join(f"{kind}[?,48,?,?] {name}" for name in outputs.split())
    return model(f"({kind}[{dims}] x) => ({results}) {{ {body} }}", weights)


def depths(made, **settings):
    return [op.views["b"].shape[1] for op in optimized(made, **CARD, **settings).contractions()]


@pytest.mark.parametrize("dims", ["2,16,9,11", "N,16,H,W"])
@pytest.mark.parametrize("shortcut", ["", "<strides=[2,2]>"])
def test_a_shortcut_joins_the_convolution_that_it_is_added_to(shortcut, dims, device, at_any_size):
    made = bottleneck(shortcut, dims)
    assert depths(made) == [16, 24]
    check(made, {"x": noise(2, 16, 9, 11)}, **half_precision(device))


def test_a_model_in_float16_is_merged_too(device, at_any_size):
    made = bottleneck(kind="float16")
    assert depths(made) == [16, 24]
    check(made, {"x": noise(2, 16, 9, 11).astype(np.float16)}, **half_precision(device))


def test_both_inputs_are_written_in_place(at_any_size):
    assert kinds(optimized(bottleneck(), **CARD)) == ["LoopNest", "Conv", "Join", "Conv"]


@pytest.mark.parametrize(
    "settings", [{"outputs": "y short"}, {"shortcut": "<pads=[1,1,1,1]>", "taps": 3}], ids=["also returned", "3x3"]
)
def test_other_sums_are_left_alone(settings, at_any_size):
    assert len(depths(bottleneck(**settings))) == 3


@pytest.mark.parametrize("pads", ["[1,1,0,0]", "[0,0,1,1]"])
def test_padding_stays_zero(pads, device, at_any_size):
    body = f"t = Tanh(x) p = Conv<pads={pads}>(t, w) q = Conv<pads={pads}>(t, v) y = Add(p, q)"
    weights = {"w": noise(48, 8, 1, 1), "v": noise(48, 8, 1, 1, seed=1)}
    made = model(f"(float[2,8,5,5] x) => (float[2,48,6,6] y) {{ {body} }}", weights)
    check(made, {"x": noise(2, 8, 5, 5)}, **half_precision(device))


def test_a_pinned_convolution_keeps_its_own_type(at_any_size):
    assert len(depths(bottleneck(), precision=Policy(pinned={"Conv -> short": F32}))) == 3


def test_only_a_large_result_is_worth_it():
    assert [len(depths(bottleneck(dims=f"{batch},16,56,56"))) for batch in (1, 32)] == [3, 2]


@pytest.mark.parametrize("second", ["t", "x", "j"], ids=["the same", "an input", "a concatenation"])
def test_an_operand_that_cannot_move_is_copied(second, device, at_any_size):
    body = f"""t = Tanh(x) a, b = Split<axis=1, num_outputs=2>(t) j = Concat<axis=1>(b, a)
        p = Conv(t, w) q = Conv({second}, v) s = Add(p, z) y = Add(s, q)"""
    weights = {"w": noise(48, 16, 1) / 4, "v": noise(48, 16, 1, seed=1) / 4}
    made = model(f"(float[2,16,9] x, float[2,48,9] z) => (float[2,48,9] y) {{ {body} }}", weights, opset=18)
    assert depths(made) == [32]
    check(made, {"x": noise(2, 16, 9), "z": noise(2, 48, 9)}, **half_precision(device))


def test_an_overflow_in_one_operand_gives_the_right_result(device, at_any_size):
    body = "c = Conv(x, u) t = Tanh(c) d = Conv(x, u2) p = Conv(t, w) q = Conv(d, v) y = Add(p, q)"
    weights = {"u": noise(8, 8, 3), "u2": 20 * noise(8, 8, 3), "w": noise(48, 8, 1), "v": noise(48, 8, 1, seed=1) / 99}
    made = model(f"(float[2,8,9] x) => (float[2,48,7] y) {{ {body} }}", weights)
    assert depths(made)[-1] == 16
    check(made, {"x": 2000 * noise(2, 8, 9)}, **half_precision(device))


@pytest.mark.parametrize(("links", "addend"), [(600, "z"), (40, "s{}")], ids=["long", "doubling"])
def test_a_chain_of_sums_is_followed_only_so_far(links, addend, at_any_size):
    chain = " ".join(f"s{n + 1} = Add(s{n}, {addend.format(n)})" for n in range(links))
    body = f"t = Tanh(x) p = Conv(t, w) q = Conv(t, v) s0 = Add(p, q) {chain}"
    weights = {"w": noise(48, 8, 1), "v": noise(48, 8, 1, seed=1)}
    made = model(f"(float[2,8,9] x, float[2,48,9] z) => (float[2,48,9] s{links}) {{ {body} }}", weights)
    check(made, {"x": noise(2, 8, 9), "z": noise(2, 48, 9)}, simulate="sm_90")
