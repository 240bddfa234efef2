"""What only feeds a slice is computed only there."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.ir.values import Values

LAYER = """
    q = MatMul(x, u)
    t = Transpose<perm=[0,2,1]>(x)
    s = MatMul(q, t)
    b = Add(s, bias)
    a = Softmax(b)
    o = MatMul(a, x)
    r = Add(o, x)
    n = LayerNormalization(r, g)
    h = MatMul(n, w)
    z = Tanh(h)
"""
WEIGHTS = {"u": noise(32, 32) / 32, "w": noise(32, 64) / 6, "g": noise(32)}
SHAPES = [(8, 40), (1, 9), (3, 23), (16, 64)]


def work_and_check(tail, weights, device, precision="fp32", outputs="y"):
    """The operations of the plan's products at opt, once it has been right at each shape."""
    results = ", ".join(f"float[] {name}" for name in outputs)
    text = f"(float[B,S,32] x, float[B,S,S] bias) => ({results}) {{ {LAYER} {tail} }}"
    made = model(text, WEIGHTS | {name: np.array(value) for name, value in weights.items()})
    runs = [{"x": noise(batch, length, 32), "bias": noise(batch, length, length)} for batch, length in SHAPES]
    profile = {name: [runs[at][name].shape for at in (1, 0, 3)] for name in runs[0]}
    engine = tactica.build(made, [profile], device, precision, effort=0)
    for inputs in runs:
        assert_close(engine.run(inputs), reference(made, inputs), 1e-4 if precision == "fp32" else 1e-2)
    (plan,) = engine._plans
    opt = Values({symbol: runs[0][at.input].shape[at.position] for symbol, at in plan.origins.items()})
    return sum(opt(step.flops) for step in plan.steps())


def work(batch=8, rows=40, columns=64):
    return 2 * batch * rows * (32 * 32 + 40 * 64 + 32 * columns)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("token", [0, 5, -1])
def test_one_token_is_taken_through_a_whole_layer(device, precision, token):
    assert work_and_check("y = Gather<axis=1>(z, at)", {"at": token}, device, precision) == work(rows=1)


@pytest.mark.parametrize(
    ("axes", "starts", "ends", "steps", "most"),
    [
        ([2], [3], [19], [1], work(columns=16)),
        ([2], [60], [0], [-7], work(columns=9)),
        ([1, 2], [0, 8], [1, 16], [1, 1], work(rows=1, columns=8)),
        ([0], [0], [1], [1], work(batch=1)),
        ([1], [1], [99], [5], work()),
        ([1], [30], [32], [1], work()),  # Some shapes have no such rows.
    ],
)
def test_slices_of_any_axis(device, axes, starts, ends, steps, most):
    weights = {"axes": axes, "starts": starts, "ends": ends, "steps": steps}
    assert work_and_check("y = Slice(z, starts, ends, axes, steps)", weights, device) <= most


def test_a_tensor_that_is_also_wanted_whole_is_computed_once(device):
    assert work_and_check("y = Gather<axis=1>(z, at)", {"at": 0}, device, outputs="yz") == work()


def test_readers_of_different_slices_are_both_served(device):
    tail = "c = Gather<axis=1>(z, first) d = Gather<axis=1>(z, last) y = Sub(c, d)"
    assert work_and_check(tail, {"first": 0, "last": -1}, device) == work()
