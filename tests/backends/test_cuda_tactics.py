"""Every tactic that the tuner tries must compile, run and agree with the generic kernel."""

import dataclasses

import numpy as np
import pytest
from cuda_cases import CASES
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cuda.backend import CudaBackend
from tactica.backends.cuda.hopper import attention_tilings
from tactica.backends.cuda.hopper.attention_tilings import Tiling
from tactica.backends.cuda.mma import kernels
from tactica.backends.cuda.mma.kernels import AttentionTiling
from tactica.backends.cuda.target import Target
from tactica.runtime.discovery import open_device

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 5e-3, "bf16": 3e-2}
ATTENTION = ("attention-64", "attention-32-padded", "attention-window", "attention-stored-bias")
SAMPLE = ("product-few-rows", "conv-strided", "attention-32-padded")


def hold(name, precision, effort=2):
    case = CASES[name]
    made = case.model()
    engine = tactica.build(made, case.profiles(), "cuda", precision, effort=effort)
    assert engine.report.passed_over == []
    for run in range(len(case.shapes)):
        wanted = reference(made, case.inputs(run))
        for _ in range(3):  # The first run launches directly, and the later ones replay a graph.
            assert_close(engine.run(case.inputs(run)), wanted, TOLERANCES[precision])
    return engine


@pytest.mark.parametrize("name", CASES)
def test_the_first_choices_are_right(name):
    hold(name, "fp16", effort=0)


@pytest.mark.parametrize("name", CASES)
def test_every_tactic_is_right_in_fp16(name):
    assert hold(name, "fp16").report.timed


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("name", SAMPLE)
def test_other_precisions(name, precision):
    hold(name, precision)


@pytest.mark.parametrize(
    "disabled", ["hopper,mma,cublaslt,cudnn", "hopper,mma,triton", "hopper,mma,triton,cublaslt,cudnn"]
)
@pytest.mark.parametrize("name", SAMPLE)
def test_each_family_stands_alone(name, disabled, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    assert not set(hold(name, "fp16").report.tactics) & set(disabled.split(","))


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(1, 64, 3, persistent=True),
        Tiling(4, 48, 2, persistent=True),
        Tiling(2, 208, 2, persistent=True),
        Tiling(1, 64, 2, split_kv=4),
        Tiling(3, 32, 2, split_kv=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_that_is_persistent_or_splits_its_keys(name, tiling, monkeypatch):
    """With two SMs, each block takes many tiles. At the later shapes, some blocks of a cluster get no key."""
    if open_device("cuda").capability != 90:
        pytest.skip("it needs Hopper")
    target = dataclasses.replace(Target.named("sm_90"), processors=2)
    monkeypatch.setattr(CudaBackend, "for_device", lambda device: CudaBackend(target))
    monkeypatch.setattr(attention_tilings, "ranked", lambda *_: [tiling])
    assert hold(name, "fp16", effort=0).report.tactics["hopper"] == 1


@pytest.mark.parametrize("tiling", [AttentionTiling(1, 32, 4), AttentionTiling(4, 48, 2)], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_mma_attention_that_splits_its_keys(name, tiling, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "hopper,triton")
    monkeypatch.setattr(kernels, "attention_tilings", lambda *_: [tiling])
    assert hold(name, "fp16", effort=0).report.tactics["mma"] == 1


def test_mma_rounds_to_tf32_and_keeps_nan(monkeypatch):
    """Each operand is three quarters of a step above 1, which truncation would take back to 1."""
    if open_device("cuda").capability < 80:
        pytest.skip("TF32 needs sm_80")
    monkeypatch.setenv("TACTICA_DISABLE", "hopper,triton,cublaslt,cudnn")
    x = np.full((64, 64), 1 + 0.75 * 2**-10, np.float32)
    made = model("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }", {"w": x})
    engine = tactica.build(made, device="cuda", precision="tf32", effort=0)
    wanted = np.full_like(x, 64 * (1 + 2**-10) ** 2)
    x[0, 0], wanted[0] = np.uint32(0x7FFFFFFF).view(np.float32), np.nan
    assert engine.report.tactics == {"mma": 1}
    assert_close(engine.run({"x": x}), {"y": wanted}, 1e-5)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_an_infinity_stays_in_its_group(width):
    layer = f"c = Conv<group={16 // width}, pads=[1,1,1,1]>(x, w)"
    made = model(f"(float[1,16,9,9] x) => (float[1,16,9,9] y) {{ {layer} y = Tanh(c) }}", {"w": noise(16, width, 3, 3)})
    x = noise(1, 16, 9, 9) / 4
    x[0, 0, 1, 1], x[0, 15, 7, 7], x[0, 3, 4, 6] = np.inf, -np.inf, np.inf
    engine = tactica.build(made, device="cuda", precision="fp16", effort=0)
    assert "mma" in engine.report.tactics
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), 5e-3)


@pytest.mark.parametrize("card", ["sm_75", "sm_86"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("product", "conv", "attention"))])
def test_the_kernels_of_older_cards(name, card, monkeypatch):
    target = dataclasses.replace(Target.named(card), as_ptx=True)
    if target.capability > open_device("cuda").capability:
        pytest.skip("PTX runs only on a card at least as new")
    monkeypatch.setattr(CudaBackend, "for_device", lambda device: CudaBackend(target))
    monkeypatch.setenv("TACTICA_DISABLE", "triton,cublaslt,cudnn")
    hold(name, "fp16", effort=1)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("disabled", ["", "hopper"])
def test_long_eight_bit_products_lose_no_more_than_their_rounding(precision, disabled, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    # Sums of positive terms show an accumulator that truncates.
    made = model("(float[300,4096] x) => (float[300,128] y) { y = MatMul(x, w) }", {"w": abs(noise(4096, 128)) / 64})
    inputs = {"x": abs(noise(300, 4096))}
    engine = tactica.build(made, device="cuda", precision=precision, calibration=[inputs], effort=2)
    assert engine.report.passed_over == []
    assert_close(engine.run(inputs), reference(made, inputs), 1e-2)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("disabled", ["", "hopper"])
def test_products_that_store_eight_bits_are_tuned(precision, disabled, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    text = """(float[2,64,20,20] x) => (float[2,64,20,20] y) {
        a = Conv<pads=[1,1,1,1]>(x, u, bias)
        b = Relu(a)
        c = Conv(b, w)
        d = Add(c, x)
        e = Relu(d)
        y = Conv(e, w)
    }"""
    made = model(text, {"u": noise(64, 64, 3, 3) / 24, "w": noise(64, 64, 1, 1) / 8, "bias": noise(64)})
    inputs = {"x": noise(2, 64, 20, 20)}
    engine = tactica.build(made, device="cuda", precision=precision, calibration=[inputs], effort=2)
    assert engine.report.passed_over == []
    simulated = tactica.build(made, device="cpu", precision=precision, calibration=[inputs])
    assert_close(engine.run(inputs), simulated.run(inputs), 2e-2)


@pytest.mark.parametrize("slope", [1, 1.702])
def test_silu_keeps_its_tail(slope):
    """A trained network may scale up a channel whose SiLU is always far below zero."""
    text = """(float16[N] x) => (float16[N] y) {
        f = Cast<to=1>(x) s = Mul(f, c) g = Sigmoid(s) p = Mul(f, g) y = Cast<to=10>(p) }"""
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    got = tactica.build(model(text, {"c": np.float32(slope)}), None, "cuda", "fp16", effort=0).run({"x": x})["y"]
    half = x.astype(np.float64) / 2
    np.testing.assert_allclose(got, half + half * np.tanh(slope * half), rtol=1e-3, atol=1e-4)
