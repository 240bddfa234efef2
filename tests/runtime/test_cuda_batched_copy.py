"""The kernel that copies inputs to a fixed place."""

import itertools

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.runtime.discovery import open_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sizes", [[1], [16], [8192], [15, 17, 256, 3 << 20, 8191], list(range(1, 65))])
def test_it_writes_its_spans_and_nothing_else(sizes):
    device, random = open_device("cuda"), np.random.default_rng(0)
    queue = device.queue()
    queue.begin(None)
    *starts, total = itertools.accumulate((-(-size // 16) * 16 for size in sizes), initial=0)
    arrays = [random.integers(1, 256, size, np.uint8) for size in sizes] + [np.zeros(total + 9000, np.uint8)]
    blocks, wanted = [device.allocate(array.nbytes) for array in arrays], arrays[-1].copy()
    for block, array in zip(blocks, arrays, strict=True):
        queue.upload(block.address, array)
    launch = queue.batched_copy([(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    launch.point_at([block.address for block in blocks])
    launch.run()
    queue.download(arrays[-1], blocks[-1].address)
    for start, array in zip(starts, arrays, strict=False):
        wanted[start : start + len(array)] = array
    np.testing.assert_array_equal(arrays[-1], wanted)


@pytest.mark.parametrize("disabled", ["", "hopper", "hopper,mma", "hopper,mma,triton"])
def test_runs_in_flight_and_in_a_callers_graph_each_get_their_own_input(disabled, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    layers = " ".join(f"p{n} = Gemm<transB = 1>(x, h{n}) h{n + 1} = Tanh(p{n})" for n in range(6))
    made = model(f"(float16[128,128] x) => (float16[128,128] h6) {{ h0 = Sigmoid(x) {layers} }}")
    context, graph = tactica.build(made, device="cuda", effort=0).context(), torch.cuda.CUDAGraph()
    xs = [noise(128, 128, seed=seed, dtype=np.float16) / 12 for seed in range(24)]
    sets = [(torch.from_numpy(x).cuda(), torch.zeros(128, 128, dtype=torch.float16, device="cuda")) for x in xs]
    for turn, (given, buffer) in enumerate(sets[:-1]):
        if turn == 12:
            torch.cuda._sleep(200_000_000)
        context.run({"x": given}, {"h6": buffer})
    with torch.cuda.graph(graph):
        context.run({"x": sets[-1][0]}, {"h6": sets[-1][1]})
    context.run({"x": sets[0][0]}, {"h6": sets[0][1]})
    graph.replay()
    assert all(binding.staging_copy for binding in context._session.executor._bindings.values())
    for x, (_, buffer) in zip(xs, sets, strict=True):
        assert_close({"h6": buffer.cpu().numpy()}, reference(made, {"x": x}), 5e-3)
