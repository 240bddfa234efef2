"""What one call leaves behind for the next, and buffers that share memory."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica

TURNED = model("(float[64,64] x) => (float[64,64] y, float[64,64] z) { y = Transpose(x) z = Neg(x) }")
PICKED = model("(float[4] x, int64[3] i) => (float[3] y) { [pick] y = Gather(x, i) }")


@pytest.fixture(scope="module")
def turned(device):
    return tactica.build(TURNED, device=device, precision="fp32", effort=0)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_output_may_take_the_place_of_an_input(turned, on_device):
    context, x = turned.context(), noise(64, 64)
    move = context.to_device if on_device else np.copy
    for _ in range(3):  # Calls with separate buffers must not vouch for the ones that follow.
        context.run({"x": move(x)}, {"y": move(x), "z": move(x)})
    for name, other in ("yz", "zy"):
        shared = move(x)
        assert_close(context.run({"x": shared}, {name: shared, other: move(x)}), {"y": x.T, "z": -x}, 0)


@pytest.mark.parametrize("shift", [-4095, -4, 4, 4095])
def test_an_output_may_overlap_a_part_of_an_input(turned, shift):
    memory = noise(3 * 4096)
    x, y = (memory[start : start + 4096].reshape(64, 64) for start in (4096, 4096 + shift))
    wanted = {"y": x.T.copy(), "z": -x}
    assert_close(turned.context().run({"x": x}, {"y": y}), wanted, 0)


def test_outputs_that_overlap_each_other_are_refused(turned):
    context = turned.context()
    x, y, z = (context.to_device(noise(64, 64)) for _ in range(3))
    context.run({"x": x}, {"y": y, "z": z})
    with pytest.raises(tactica.ShapeError, match="outputs 'y' and 'z' overlap"):
        context.run({"x": x}, {"y": y, "z": y})


class Copying:
    shape = ()

    def __array__(self, dtype=None, copy=None):
        return np.zeros((), np.float32)


def test_a_buffer_that_numpy_can_only_copy_is_refused(device):
    context = tactica.build(model("(float x) => (float y) { y = Neg(x) }"), device=device, effort=0).context()
    for buffer in (np.float32(0), 0.0, Copying()):
        with pytest.raises(tactica.ShapeError, match="'y' must be a contiguous array that can be written"):
            context.run({"x": np.float32(2)}, {"y": buffer})
    assert context.run({"x": np.float32(2)}, {"y": np.zeros((), np.float32)})["y"] == -2


def test_strings_take_no_buffer(device):
    made = model("(int64[2] x) => (string[2] y) { y = Cast<to = 8>(x) }")
    with pytest.raises(tactica.ShapeError, match="'y' holds strings"):
        tactica.build(made, device=device, effort=0).context().run({"x": [1, 2]}, {"y": np.empty(2, object)})


def test_a_bad_index_is_named_by_its_own_run_even_if_that_fails_further_on(device):
    made = model(
        """(float[4] x, int64[3] i, float[3] b) => (float[?] y) {
            [pick] g = Gather(x, i)  c = Greater(g, zero)  k = Compress(g, c)  y = Add(k, b)
        }""",
        {"zero": np.float32(0)},
    )
    engine, inputs = tactica.build(made, device=device, effort=0), {"x": np.float32([-1, 1, 2, -1]), "b": noise(3) * 0}
    for runner in (engine, engine.context()):
        with pytest.raises(tactica.ShapeError, match=r"'pick'.* out of range"):
            runner.run({**inputs, "i": np.int64([1, 2, 9])})
        assert runner.run({**inputs, "i": np.int64([1, 2, 1])})["y"].tolist() == [1, 2, 1]


def test_a_result_of_a_bad_index_cannot_be_read_even_after_its_context_has_gone(device):
    context = tactica.build(PICKED, device=device, effort=0).context()
    inputs = {"x": context.to_device(noise(4)), "i": context.to_device(np.int64([0, 7, 1]))}
    with pytest.raises(tactica.ShapeError, match=r"'pick'.* out of range"):
        y = context.run(inputs)["y"]
        del context
        np.asarray(y)


def test_a_loops_rows_share_their_memory_from_trip_to_trip(device):
    made = model("""(float[K] x, int64 n, bool go) => (float[K] y, float[T,K] z) {
        y, z = Loop<body = b(int64 i, bool c, float[K] v) => (bool d, float[K] w, float[K] u) {
            d = Identity(c)  w = Tanh(v)  u = Neg(w)
        }>(n, go, x)
    }""")
    context = tactica.build(made, device=device, precision="fp32", effort=0).context()
    for trips in (1, 2, 3, 300):
        inputs = {"x": noise(64), "n": np.array(trips), "go": np.array(True)}
        assert_close(context.run(inputs), reference(made, inputs))
    assert sum(map(len, context._session.executor.pool._spare.values())) < 40
