"""An input that many steps read, given at ever new addresses."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica


def layered(layers):
    body = " ".join(f"p{n} = MatMul(h{n}, w{n}) h{n + 1} = Add(p{n}, x)" for n in range(layers))
    weights = {f"w{n}": noise(64, 64, seed=n) / 16 for n in range(layers)}
    return model(f"(float[M,64] x) => (float[M,64] h{layers}) {{ h0 = Relu(x) {body} }}", weights)


def addresses_read(made, rows, buffers, device):
    """For each of 30 calls, where its steps found the input. Each call has new values in one of so many buffers."""
    context = tactica.build(made, [{"x": ((1, 64), (rows, 64), (rows, 64))}], device, effort=0).context()
    given, found = [context.to_device(np.zeros((rows, 64), np.float32)) for _ in range(buffers)], []
    for turn, which in enumerate([*(n % buffers for n in range(26)), 0, 0, 0, 0]):
        x = noise(rows, 64, seed=turn)
        if device == "cpu":
            given[which][...] = x
        else:
            context._queue.begin(0)
            context._queue.upload(given[which]._array.address, x)
        outputs = context.run({"x": given[which]})
        assert_close({name: np.asarray(y) for name, y in outputs.items()}, reference(made, {"x": x}), 3e-3)
        (binding,) = (one for one in context._executor._bindings.values() if one.steps)
        found.append(binding._cells[0])
    return found


def test_its_steps_stop_following_it_and_still_read_its_latest_values(device):
    found = addresses_read(layered(6), 40, 26, device)
    assert len(set(found[:10])) == 10 and len(set(found[9:])) == 1


@pytest.mark.parametrize(("layers", "rows", "buffers"), [(6, 40, 8), (1, 40, 26), (6, 1025, 26)])
def test_it_is_read_in_place_with_few_addresses_or_few_readers_or_many_bytes(device, layers, rows, buffers):
    assert len(set(addresses_read(layered(layers), rows, buffers, device))) == buffers
