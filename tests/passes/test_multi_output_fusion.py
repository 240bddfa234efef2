"""Loops that are stored by the kernel whose result they rework."""

import numpy as np
import pytest
from optimizing import kinds, ops, optimized
from support import assert_close, check, model, noise, reference

import tactica

NORM = "n = LayerNormalization(x, g)"
WEIGHTS = {"g": noise(32), "w": noise(32, 32) / 4, "last": np.array([-1]), "first": np.array([-99])}
SIGNATURE = "(float[M,32] x, float[M,32] r) => (float[?,?] y)"


def steps_of(text, device, precision="fp32"):
    made = model(f"{SIGNATURE} {{ {text} }}", WEIGHTS)
    engine = tactica.load(tactica.build(made, device=device, precision=precision, effort=0).to_bytes(), device)
    for rows in (32, 1, 0, 7):
        inputs = {"x": noise(rows, 32), "r": noise(rows, 32, seed=1)}
        assert_close(engine.run(inputs), reference(made, inputs), 1e-4 if precision == "fp32" else 1e-2)
    return [(step.kind, step.written) for step in engine._plans[0].steps()]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_norm_also_stores_what_products_read_of_it(device, precision):
    text = f"{NORM} a = Add(n, r) b = Tanh(n) p = MatMul(n, w) q = MatMul(a, w) s = MatMul(b, w) y = Sum(p, q, s)"
    assert steps_of(text, device, precision) == [("loop", 3), *[("matmul", 1)] * 3]


def test_a_loop_that_needs_a_later_result_stays_behind_it(device):
    text = f"{NORM} p = MatMul(n, w) s = Softmax(p) a = Add(n, s) q = MatMul(a, w) y = Add(q, s)"
    assert steps_of(text, device) == [("loop", 1), ("matmul", 1), ("loop", 2), ("matmul", 1)]


def test_a_loop_that_reads_other_elements_keeps_its_own_kernel(device):
    text = f"{NORM} f = Slice(n, last, first, last, last) a = Tanh(f) p = MatMul(n, w) q = MatMul(a, w) y = Add(p, q)"
    assert steps_of(text, device) == [("loop", 1), ("loop", 1), ("matmul", 1), ("matmul", 1)]


def test_a_group_norm_finds_both_statistics_in_one_step(device):
    body = "c = Conv(x, w) n = GroupNormalization<num_groups=4>(c, g, g) y = Conv(n, w)"
    made = model(
        f"(float[N,16,H,5] x) => (float[N,16,H,5] y) {{ {body} }}", {"w": noise(16, 16, 1, 1), "g": noise(16)}, 21
    )
    graph = optimized(made)
    assert kinds(graph) == ["LoopNest", "Conv", "LoopNest", "LoopNest", "Conv"]
    assert [tensor.shape[1:] for tensor in ops(graph)[2].outputs] == [(4, 1, 1, 1)] * 2
    check(made, {"x": noise(2, 16, 7, 5)}, device=device)


def test_a_norm_stores_the_residual_sum_that_it_reads(device):
    body = "t = Tanh(x) s = Add(t, x) n = LayerNormalization(s, g) p = MatMul(n, w) y = Add(p, s)"
    made = model(f"(float[N,16] x) => (float[N,16] y) {{ {body} }}", {"w": noise(16, 16), "g": noise(16)})
    assert kinds(optimized(made)) == ["LoopNest", "MatMul"]
    check(made, {"x": noise(3, 16)}, device=device)
