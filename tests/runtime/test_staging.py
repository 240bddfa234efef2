"""Inputs that many steps read, given at ever new addresses."""

import ctypes

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.runtime.device import PreparedLaunch
from tactica.runtime.staging import AddressTracker

MIB = 1 << 20


class HostBatchedCopy(PreparedLaunch):
    """The CPU has no need of one, but with it the same decisions and wiring can be tested there."""

    def __init__(self, spans):
        self.spans = spans

    def point_at(self, addresses):
        *self.sources, self.target = addresses

    def run(self):
        for source, (start, end) in zip(self.sources, self.spans, strict=True):
            ctypes.memmove(self.target + start, source, end - start)


def layered(layers):
    body = " ".join(
        f"p{n} = MatMul(h{n}, w{n}) q{n} = Add(p{n}, x) h{n + 1} = Where(keep, q{n}, p{n})" for n in range(layers)
    )
    weights = {f"w{n}": noise(64, 64, seed=n) / 16 for n in range(layers)}
    return model(f"(float[M,64] x, bool[M,1] keep) => (float[M,64] h{layers}) {{ h0 = Relu(x) {body} }}", weights)


class Calls:
    def __init__(self, made, device, most=40):
        self.made, self.device, self.turn, self.buffers = made, device, 0, {}
        profile = {"x": ((1, 64), (most, 64), (most, 64)), "keep": ((1, 1), (most, 1), (most, 1))}
        self.context = tactica.build(made, [profile], device, effort=0).context()
        if device == "cpu":
            self.context._queue.batched_copy = HostBatchedCopy

    def inputs(self, rows, which):
        """New values, and a set of buffers that holds them."""
        self.turn += 1
        values = {"x": noise(rows, 64, seed=self.turn), "keep": noise(rows, 1, seed=self.turn + 99) > 0}
        given = self.buffers.setdefault((rows, which), {name: self.context.to_device(x) for name, x in values.items()})
        for name, x in values.items():
            if self.device == "cpu":
                given[name][...] = x
            else:
                with self.context._queue.on(0) as queue:
                    queue.upload(given[name]._array.address, x)
        return values, given

    def is_staged(self, rows, which):
        values, given = self.inputs(rows, which)
        buffer = self.buffers.setdefault(rows, self.context.to_device(np.empty((rows, 64), np.float32)))
        outputs = self.context.run(given, {self.made.graph.output[0].name: buffer})
        assert_close({name: np.asarray(y) for name, y in outputs.items()}, reference(self.made, values), 3e-3)
        return next(reversed(self.context._session.executor._bindings.values())).staging_copy is not None


def test_its_steps_stop_following_them_and_still_read_their_latest_values(device):
    calls = Calls(layered(6), device)
    assert [calls.is_staged(37, which) for which in (*range(14), 0, 0, 0)] == [False] * 8 + [True] * 9
    (binding,) = calls.context._session.executor._bindings.values()
    assert sum(bool(one.uses & 0b11) for one in binding._movable) == 1


def test_shapes_take_turns_with_one_place(device):
    calls = Calls(layered(6), device)
    assert [calls.is_staged(40, which) for which in range(9)][-1]
    held = calls.context._session.executor._staging.nbytes
    turns = [3, 3, 16, 16, *[3, 40, 16] * 12]  # Each has its own binding once it has come twice in a row.
    found = [calls.is_staged(rows, turn // 3) for turn, rows in enumerate(turns)]
    assert all(found[-9:]) and calls.context._session.executor._staging.nbytes == held


def test_steps_that_are_run_one_by_one_get_the_latest_values(device):
    calls = Calls(layered(6), device)
    assert [calls.is_staged(5, which) for which in range(9)][-1]
    calls.context._session.executor.step_runner = lambda it: [one.run() for step in it.steps for one in step.launches]
    assert calls.is_staged(5, 9)


@pytest.mark.parametrize(("layers", "rows", "sets"), [(6, 40, 8), (1, 40, 20), (6, 1025, 20)])
def test_they_are_read_in_place_with_few_addresses_or_few_readers_or_many_bytes(device, layers, rows, sets):
    calls = Calls(layered(layers), device, rows)
    assert not any(calls.is_staged(rows, turn % sets) for turn in range(20))


def test_a_driver_that_refuses_the_copy_is_named_and_the_runs_go_on(device, caplog):
    def refuse(spans):
        raise tactica.DeviceError("it has no compiler for PTX")

    calls = Calls(layered(6), device)
    calls.context._queue.batched_copy = refuse
    assert not any(calls.is_staged(40, which) for which in range(20))
    assert caplog.text.count("it has no compiler for PTX") == 1


@pytest.mark.parametrize(
    ("sizes", "uses", "traffic", "still", "wanted"),
    [
        ([3 * MIB, 3 * MIB], [1, 2, 3, 3, 3, 7], 300 * MIB, (), [0, 1]),
        ([3 * MIB, 3 * MIB], [1, 2, 3, 3, 3, 7], 100 * MIB, (), []),  # With one left moving, few are spared.
        ([3 * MIB, 3 * MIB], [1, 2, 3, 3, 3, 7], 100 * MIB, (1,), [0]),
        ([3 * MIB, 100], [1, 2, 2, 2, 2, 4], 300 * MIB, (), [1]),  # The first has too few readers for its size.
        ([9 * MIB, 0], [3] * 20, 9000 * MIB, (), []),
        ([100, 100], [7] * 20, 0, (), []),  # They all write the output, which moves.
    ],
)
def test_what_is_copied_depends_on_what_it_costs_and_spares(sizes, uses, traffic, still, wanted):
    tracker = AddressTracker(dict(enumerate(sizes)), uses, lambda: traffic)
    found = [tracker.to_stage([16 if at in still else 16 * turn for at in range(3)]) for turn in range(9)]
    assert found == [{}] * 8 + [{at: sizes[at] for at in wanted}]
