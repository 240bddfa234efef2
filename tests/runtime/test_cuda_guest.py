"""tactica beside the rest of its process: other threads, and the caller's own streams, contexts and graphs."""

import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, model, noise, reference
from two_outputs import built, wanted

import tactica
from tactica import ops
from tactica.engine import plans_of
from tactica.runtime import dlpack
from tactica.runtime.context import session_of
from tactica.runtime.device import Unsupported
from tactica.runtime.memory import Pool

pytestmark = pytest.mark.gpu
cu = pytest.importorskip("cuda.bindings.driver")


def ok(result):
    assert not result[0], result[0]
    return result[-1]


@pytest.fixture(scope="module")
def engine():
    return built()


@pytest.fixture
def gpu(engine):
    """The engine's CUDA context, current for the test's own calls to the driver."""
    device = plans_of(engine).device
    outer = device.enter()
    yield device
    device.leave(outer)


def new_stream():
    return int(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def sample(seed, rows=40):
    return noise(rows, 64, seed=seed, dtype=np.float16)


@pytest.mark.parametrize("disabled", ["triton,cublaslt", "hopper,mma,triton"])
def test_another_thread_may_synchronize_while_graphs_are_made(gpu, disabled, monkeypatch, caplog):
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    made = model(
        "(float[N,64] x) => (float[N,64] y) { a = Softmax(x) b = MatMul(a, w) c = Softmax(b) y = MatMul(c, w) }",
        {"w": noise(64, 64)},
    )
    engine = tactica.build(made, [{"x": ((1, 64), (16, 64), (32, 64))}], "cuda", "fp16", effort=0)
    statuses, done = set(), threading.Event()

    def synchronize():
        gpu.activate()
        while not done.wait(0.0002):
            statuses.add(int(cu.cuCtxSynchronize()[0]))

    def refuse(*_):
        raise AssertionError("a capture would fail the other thread")

    monkeypatch.setattr(cu, "cuStreamBeginCapture", refuse)
    (thread := threading.Thread(target=synchronize)).start()
    try:
        for rows in range(12, 0, -1):
            inputs = {"x": noise(rows, 64)}
            for _ in range(3):
                assert_close(engine.run(inputs), reference(made, inputs), 1e-2)
    finally:
        done.set()
        thread.join()
    assert statuses == {0}
    assert "one by one" not in caplog.text


def test_runs_leave_another_threads_capture_whole(engine, gpu):
    captured, others, results = new_stream(), [new_stream(), new_stream()], []

    def run():
        context = engine.context()
        x = context.to_device(sample(0))
        results.extend(context.run({"x": x}, stream=stream) for stream in others * 2)
        results[:] = [{name: y.numpy() for name, y in outputs.items()} for outputs in results]

    ok(cu.cuStreamBeginCapture(captured, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    (thread := threading.Thread(target=run)).start()
    thread.join()
    ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(captured))))
    assert len(results) == 4
    for outputs in results:
        assert_close(outputs, wanted(sample(0)), 2e-3)


def test_shapes_that_share_a_binding_can_each_be_captured(engine, gpu):
    context, stream, calls, graphs = engine.context(), new_stream(), [], []
    for rows in (40, 7, 130, 65):
        x = sample(rows, rows)
        buffers = {name: context.to_device(np.zeros_like(y)) for name, y in wanted(x).items()}
        calls.append(({"x": context.to_device(np.zeros_like(x))}, buffers))
        context.run(*calls[-1], stream)
    for given, buffers in calls:
        given["x"] = context.to_device(sample(1, given["x"].shape[0]))
        ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        context.run(given, buffers, stream)
        graphs.append(ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0)))
    for graph, (given, buffers) in zip(graphs, calls, strict=True):
        ok(cu.cuGraphLaunch(graph, stream))
        ok(cu.cuStreamSynchronize(stream))
        assert_close(buffers, wanted(given["x"].numpy()), 2e-3)


def test_a_call_leaves_the_threads_cuda_context_as_it_was(engine):
    seen = []

    def fail(context):
        with pytest.raises(tactica.ShapeError):
            context.run({"x": sample(0, 301)})

    def run():
        context = engine.context()
        seen.append(int(ok(cu.cuCtxGetCurrent())))
        x = context.to_device(sample(0))
        for work in (
            lambda: engine.run({"x": sample(0)}),
            *[lambda: context.run({"x": x})["y"].numpy()] * 3,
            lambda: fail(context),
            lambda: context.elapsed(lambda: context.run({"x": x})),
            lambda: engine.refit({"w": engine.weights["w"]}),
            context.synchronize,
        ):
            work()
            seen.append(int(ok(cu.cuCtxGetCurrent())))

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert seen == [0] * 9


def test_results_outlive_their_stream_and_their_context(engine, gpu):
    context, second, held = engine.context(), engine.context(), []
    streams = [new_stream() for _ in range(3)]
    for seed, stream in enumerate(streams):
        held.append(context.run({"x": context.to_device(sample(seed))}, stream=stream))
        ok(cu.cuStreamDestroy(stream))
    context.synchronize()
    del context
    gc.collect()
    for seed, outputs in enumerate(held):
        exported = outputs["y"].__cuda_array_interface__["stream"]
        assert exported not in streams
        ok(cu.cuStreamSynchronize(exported))
        outputs["y"].__dlpack__(stream=1)
        assert_close(outputs, wanted(sample(seed)), 2e-3)
        assert_close(second.run({"x": outputs["z"]}), wanted(-sample(seed)), 2e-3)


def test_a_new_stream_with_an_earlier_ones_handle_waits_for_its_work(engine, gpu, monkeypatch):
    if gpu.driver_version < 12000:
        pytest.skip("streams have no ids, so every run waits")
    context, stream, awaited = engine.context(), new_stream(), []
    inputs, wait = {"x": context.to_device(sample(0))}, cu.cuStreamWaitEvent
    latest_work = session_of(context).executor.queue.fence.event
    context.run(inputs, stream=stream)
    monkeypatch.setattr(cu, "cuStreamWaitEvent", lambda *given: awaited.append(given[1]) or wait(*given))
    context.run(inputs, stream=stream)
    assert latest_work not in awaited
    another = cu.cuStreamGetId(new_stream())
    monkeypatch.setattr(cu, "cuStreamGetId", lambda _: another)
    context.run(inputs, stream=stream)
    assert latest_work in awaited


def test_a_results_memory_is_not_reused_on_another_stream(engine, gpu):
    context, streams = engine.context(), [new_stream(), new_stream()]
    x = context.to_device(sample(0))
    first, second, third = (context.run({"x": x}, stream=streams[at % 2])["z"]._array.address for at in range(3))
    assert first == third != second


def test_a_result_that_dies_in_a_cycle_leaves_its_memory_fit_for_the_next(engine):
    context = engine.context()
    x = context.to_device(sample(0))
    for _ in range(3):
        results = context.run({"x": x})
        np.testing.assert_array_equal(results["z"].numpy(), -sample(0))
        results["itself"] = results
        del results
        gc.collect()


def test_a_temporary_that_dies_in_a_cycle_leaves_its_memory_fit_for_the_next(gpu):
    pool = Pool(gpu)
    cycle = [pool.allocate(256)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    with gpu.spare_queue() as queue:
        queue.clear(pool.allocate(256).address, 256)


def test_reading_results_makes_no_new_streams(engine, monkeypatch):
    context = engine.context()
    z = context.run({"x": context.to_device(sample(0))})["z"]
    monkeypatch.delattr(cu, "cuStreamCreate")
    for _ in range(3):
        np.testing.assert_array_equal(z.numpy(), -sample(0))


def test_dlpack_copies_when_asked_and_only_then(engine):
    context = engine.context()
    z = context.run({"x": context.to_device(sample(0))})["z"]
    same, copied = z.__dlpack__(copy=False, dl_device=(2, 0)), z.__dlpack__(copy=True)
    assert dlpack.unpack(same)[0] == z._array.address != dlpack.unpack(copied)[0]
    found = np.empty(z.shape, z.dtype)
    with plans_of(engine).device.spare_queue() as queue:
        queue.download(found, dlpack.unpack(copied)[0])
    np.testing.assert_array_equal(found, -sample(0))
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        np.testing.assert_array_equal(np.from_dlpack(z, device="cpu"), -sample(0))
    for wish in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="is on cuda:0"):
            z.__dlpack__(**wish)


def captured(context, inputs, outputs):
    """Gives a function that replays one run as a graph of the caller's."""
    stream = new_stream()
    context.run(inputs, outputs, stream)
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    context.run(inputs, outputs, stream)
    instantiate = getattr(cu, "cuGraphInstantiateWithFlags", cu.cuGraphInstantiate)  # As CUDA 11's bindings name it.
    graph = ok(instantiate(ok(cu.cuStreamEndCapture(stream)), 0))

    def replay():
        ok(cu.cuGraphLaunch(graph, stream))
        ok(cu.cuStreamSynchronize(stream))
        return outputs

    replay.inputs = inputs  # The graph holds only their addresses.
    return replay


def test_the_callers_graph_follows_a_count_that_the_data_decides(gpu):
    made = model(
        "(float[200] x) => (float[1] y) { high = Greater(x, zero) picked = Compress(x, high) y = ReduceSum(picked) }",
        {"zero": np.float32(0)},
    )
    context = tactica.build(made, device="cuda", effort=0).context()
    x = context.to_device(noise(200))
    replay = captured(context, {"x": x}, {"y": context.to_device(noise(1))})
    for shift in (1, -9, -2):
        given = noise(200) + np.float32(shift)
        ok(cu.cuMemcpyHtoD(x.__cuda_array_interface__["data"][0], given.ctypes.data, given.nbytes))
        ok(cu.cuCtxSynchronize())
        assert_close(replay(), reference(made, {"x": given}))


def test_the_callers_graph_has_the_new_weights_after_each_refit(gpu):
    text = """(float[N,8] x) => (float[N,8] y) {
        n = Shape(x)  e = Expand(v, n)  s = Softmax<axis = 0>(e)  t = MatMul(s, w)  p = MatMul(x, w)  y = Add(p, t)
    }"""
    first, *later = (model(text, {"w": noise(8, 8, seed=seed), "v": noise(8, seed=seed)}) for seed in range(3))
    engine, x = tactica.build(first, device="cuda", precision="fp32", effort=0), noise(5, 8)
    assert plans_of(engine).loaded[0][0].plan.segments()[1].shape_steps  # Their results depend on the weights too.
    context, memory = engine.context(), engine.memory
    replay = captured(context, {"x": context.to_device(x)}, {"y": context.to_device(x)})
    for made in later:
        engine.refit(made)
        assert_close(replay(), reference(made, {"x": x}))
        assert_close(context.run({"x": x}), reference(made, {"x": x}))
    assert engine.memory == memory


def test_a_value_that_the_callers_graph_has_compiled_in_cannot_be_refitted(gpu):
    made = model("(float[] x) => (float[] y) { y = Add(x, k) }", {"k": np.float32(1)})
    engine, x = tactica.build(made, device="cuda", effort=0), noise(3, 4)
    context = engine.context()
    replay = captured(context, {"x": context.to_device(x)}, {"y": context.to_device(x)})
    with pytest.raises(tactica.ModelError, match="'k' was compiled into a CUDA graph"):
        engine.refit({"k": np.float32(5)})
    assert_close(replay(), {"y": x + 1})
    assert_close(engine.run({"x": x}), {"y": x + 1})


def test_one_kernel_is_launched_with_two_sizes_of_shared_memory():
    source = """__global__ void flip(const float *x, float *y, int n) {
        extern __shared__ float held[];
        for (int at = threadIdx.x; at < n; at += blockDim.x) held[at] = x[at];
        __syncthreads();
        for (int at = threadIdx.x; at < n; at += blockDim.x) y[at] = held[n - 1 - at];
    }"""

    @tactica.plugin("com.guest", "Flip", form="kernel")
    def flip(x):
        y = ops.empty(x.shape, x.dtype)
        ops.launch(source, x, y, x.size, grid=1, shared=4 * x.size)
        return y

    text = (
        "(float[64] a, float[4096] b) => (float[64] p, float[4096] q) { p = com.guest.Flip(a) q = com.guest.Flip(b) }"
    )
    engine = tactica.build(model(text, imports=', "com.guest" : 1'), device="cuda", effort=0)
    a, b = noise(64), noise(4096)
    for _ in range(3):
        assert_close(engine.run({"a": a, "b": b}), {"p": a[::-1], "q": b[::-1]}, 0)


def test_a_cooperative_kernel_runs_in_a_graph_and_is_refused_where_it_cannot_be_resident(gpu, caplog):
    from tactica.runtime.cuda import batched_copy

    data = np.arange(4096, dtype=np.uint32)
    kernel = replace(batched_copy.kernel([(0, data.nbytes)]), cooperative=True)
    blobs, blocks, found = {"": batched_copy.source(1)}, [gpu.allocate(data.nbytes) for _ in range(3)], data * 0
    with gpu.spare_queue() as queue:
        queue.upload(blocks[0].address, data)
        launches = [queue.prepare(kernel, blobs) for _ in range(2)]
        for at, launch in enumerate(launches):
            launch.point_at([block.address for block in blocks[at : at + 2]])
        program = queue.program(launches)
        program.settle()
        program.run()
        queue.download(found, blocks[2].address)
        with pytest.raises(Unsupported, match="must all be resident"):
            queue.prepare(replace(kernel, grid=(1 << 20,)), blobs)
    np.testing.assert_array_equal(found, data)
    assert "one by one" not in caplog.text
