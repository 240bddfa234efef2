import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.ir import sizes
from tactica.ir.values import Evaluator, Values
from tactica.runtime import binding
from tactica.runtime.context import session_of


@pytest.fixture
def bindings(monkeypatch):
    """Gains each binding that is made."""
    made, begin = [], binding.Binding.__init__
    monkeypatch.setattr(binding.Binding, "__init__", lambda self, *a: made.append(self) or begin(self, *a))
    return made


def attention():
    return model(
        """(float[batch, length, 64] x, bool[batch, 1, 1, length] mask) => (float[batch, length, 64] y) {
        shape = Shape <start = 1, end = 2> (x) count = Squeeze(shape) steps = Range(zero, count, one)
        rows = Gather(table, steps) waves = Sin(rows) placed = Add(x, waves)
        q = MatMul(placed, wq) k = MatMul(placed, wk) q4 = Reshape(q, heads) k4 = Reshape(k, heads)
        qt = Transpose <perm = [0, 2, 1, 3]> (q4) kt = Transpose <perm = [0, 2, 3, 1]> (k4)
        vt = Transpose <perm = [0, 2, 1, 3]> (k4) scores = MatMul(qt, kt) masked = Where(mask, scores, low)
        weights = Softmax(masked) mixed = MatMul(weights, vt) back = Transpose <perm = [0, 2, 1, 3]> (mixed)
        flat = Reshape(back, joined) y = MatMul(flat, wq) }""",
        {"zero": 0, "one": 1, "heads": [0, 0, 2, 32], "joined": [0, 0, 64], "low": np.float32(-np.inf)}
        | {"table": noise(200, 64), "wq": noise(64, 64) / 16, "wk": noise(64, 64, seed=1) / 16},
    )


@pytest.mark.parametrize("is_idle", [False, True])
def test_new_shapes_share_a_binding_and_give_the_bits_of_their_own(device, bindings, monkeypatch, is_idle):
    made = attention()
    engine = tactica.build(made, {"batch": (1, 2, 4), "length": (2, 40, 200)}, device, "fp16", effort=0)
    context, shapes = engine.context(), [(2, 40), (1, 9), (3, 131), (2, 64), (1, 65), (4, 17), (1, 9), (2, 3), (1, 200)]
    calls = [{"x": noise(b, n, 64), "mask": np.arange(n) < np.full((b, 1, 1, 1), n - 1)} for b, n in shapes]
    monkeypatch.setattr(session_of(context).executor.queue, "is_idle", lambda: is_idle, raising=False)
    bindings.clear()
    results = [np.asarray(context.run({k: context.to_device(x) for k, x in call.items()})["y"]) for call in calls]
    assert len(bindings) <= 3
    for call, result in zip(calls, results, strict=True):
        assert_close({"y": result}, reference(made, call), 5e-3)
        np.testing.assert_array_equal(result, engine.context().run(call)["y"])


def test_a_shared_binding_grows_and_still_checks_constraints(device, bindings):
    made = model(
        "(float[n] x, float[m] z) => (float[?] y) { e = Softmax(x) r = Reshape(e, s) y = MatMul(r, z) }", {"s": [-1, 2]}
    )
    context = tactica.build(made, None, device, "fp32", effort=0).context()
    bindings.clear()
    for count in (4, 6, 8, 700_000, 10, 700_002, 12):
        call = {"x": noise(count), "z": noise(2)}
        assert_close(context.run(call), reference(made, call))
    first, *shared = bindings
    assert len(shared) <= 3 and first in session_of(context).executor._bindings.values()
    with pytest.raises(tactica.ShapeError, match="Reshape"):
        context.run({"x": noise(7), "z": noise(2)})


def test_shapes_that_keep_coming_get_bindings_of_their_own(device, bindings):
    context = tactica.build(model("(float[n] x) => (float[n] y) { y = Neg(x) }"), device=device, effort=0).context()
    bindings.clear()
    for counts, made in [([1, 2, 3, 4], 2), ([4, 4], 3), ([2, 3] * 20, 3), ([2, 3] * 20, 5)]:
        for count in counts:
            assert_close(context.run({"x": noise(count)}), {"y": -noise(count)})
        assert len(bindings) == made


@pytest.mark.gpu
def test_images_of_new_sizes_resize_a_convolutions_tensor_maps(bindings):
    made = model(
        """(float[n, 64, h, w] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, k) b = Relu(a) y = Conv <strides = [2, 2]> (b, k) }""",
        {"k": noise(64, 64, 3, 3) / 24},
    )
    profile = {"x": ((1, 64, 4, 4), (1, 64, 12, 12), (3, 64, 24, 24))}
    context = tactica.build(made, profile, "cuda", "fp16", effort=0).context()
    bindings.clear()
    for batch, height, width in [(1, 12, 12), (2, 9, 13), (1, 20, 7), (3, 8, 8), (1, 5, 17), (2, 14, 11)]:
        call = {"x": noise(batch, 64, height, width)}
        assert_close(context.run(call), reference(made, call), 3e-3)
    assert len(bindings) <= 3


def test_counts_found_at_run_time_share_a_binding(device, bindings):
    made = model(
        "(float[64] x) => (float[?] y) { i = NonZero(x) j = Squeeze(i, a) g = Gather(x, j) y = Softmax(g) }", {"a": [0]}
    )
    context = tactica.build(made, None, device, "fp32", effort=0).context()
    for turn, count in enumerate((5, 9, 0, 7, 64, 1, 30, 0, 31, 2)):
        if turn == 4:
            bindings.clear()
        call = {"x": noise(64) * (np.arange(64) < count)}
        assert_close(context.run(call), reference(made, call))
    assert not bindings


def test_generated_python_agrees_with_the_interpreter():
    a, b = sizes.symbol("a", -50, 50), sizes.symbol("b", -50, 50)
    wanted = [
        a,
        a * b - 3 * a + 7,
        a // b,
        a % b,
        sizes.minimum(a, b) * sizes.maximum(a, 2 - b),
        sizes.ge(a, b) - sizes.eq(a, 3),
    ]
    evaluator = Evaluator(wanted)
    for point in ({"a": x, "b": y} for x in range(-5, 6) for y in range(-4, 5)):
        assert evaluator.numbers(point) == Values(point).all(wanted)
