"""Calls with each library's tensors, on the streams where that library makes them."""

import gc
import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, noise
from two_outputs import built, wanted

import tactica

pytestmark = pytest.mark.gpu
LONG = 200_000_000  # cycles, in which the host gets far ahead of the card


@pytest.fixture(scope="module")
def engine():
    return built()


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    yield module
    module.cuda.synchronize()


class Interfaced:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.fixture(params=["torch", "cupy", "jax", "interface"])
def to_gpu(request, torch):
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray
    if request.param == "jax":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax = pytest.importorskip("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        return jax.numpy.asarray
    wrap = Interfaced if request.param == "interface" else lambda tensor: tensor
    return lambda x: wrap(torch.from_numpy(x).cuda())


def sample(seed, rows=40):
    return noise(rows, 64, seed=seed, dtype=np.float16)


def assert_right(outputs, x):
    assert_close({name: y.numpy() for name, y in outputs.items()}, wanted(x), 2e-3)


def warmed(engine, given, **options):
    context = engine.context()
    for _ in range(3):
        context.run({"x": given}, **options)
    context.synchronize()
    return context


def test_repeated_calls_skip_the_checks(engine, to_gpu, monkeypatch):
    context = warmed(engine, to_gpu(sample(0)))
    context.run({"x": to_gpu(sample(0, 7))})
    monkeypatch.setattr(context._session, "_execute", None)
    xs = [sample(seed, (40, 7)[seed % 2]) for seed in range(40)]
    for x, outputs in [(x, context.run({"x": to_gpu(x)})) for x in xs]:
        assert_right(outputs, x)


def test_another_type_of_the_same_size_is_refused_after_a_good_call(engine, to_gpu):
    context = warmed(engine, to_gpu(sample(0)))
    with pytest.raises(tactica.ShapeError, match="must be float16, but is int16"):
        context.run({"x": to_gpu(sample(0).view(np.int16))})


@pytest.mark.parametrize("library", ["torch", "cupy", "interface"])
def test_a_transposed_view_is_never_taken_for_the_tensor_behind_it(engine, torch, library, caplog):
    x = sample(1, 64)
    given = pytest.importorskip("cupy").asarray(x) if library == "cupy" else torch.from_numpy(x).cuda()
    wrap = Interfaced if library == "interface" else lambda tensor: tensor
    context = warmed(engine, wrap(given))
    for _ in range(3):
        assert_right(context.run({"x": wrap(given.T)}), x.T.copy())
    assert "not contiguous" in caplog.text


def test_inputs_that_are_dropped_at_once_last_until_the_run_has_read_them(engine, to_gpu, torch):
    context, xs = warmed(engine, to_gpu(sample(0))), [sample(seed) for seed in range(6)]
    context._session._results = type(context._session._results)(context._device, 64)
    list(map(context.run, [{"x": to_gpu(xs[0])}] * 8))  # Spare results, since allocating would wait for the card.
    given = [to_gpu(x) for x in xs]
    context.synchronize()
    torch.cuda._sleep(LONG)
    results = [context.run({"x": given.pop()}) for _ in xs]
    for x in xs:
        given.append(to_gpu(np.full_like(x, np.nan)))
    for x, outputs in zip(reversed(xs), results, strict=True):
        assert_right(outputs, x)


def test_pytorchs_side_stream_follows_a_call_that_names_no_stream(engine, torch):
    xs = [sample(seed) for seed in range(4)]
    sources = [torch.from_numpy(x).cuda() for x in xs]
    given, buffers = torch.zeros_like(sources[0]), {"y": sources[0].new_zeros(40, 32), "z": sources[0].clone()}
    context, side = warmed(engine, given, outputs=buffers), torch.cuda.Stream()
    with torch.cuda.stream(side):
        copies = [given.clone() for _ in xs]
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    with torch.cuda.stream(side):
        for source, copy in zip(sources, copies, strict=True):
            context.run({"x": given.copy_(source)}, buffers)
            copy.copy_(buffers["z"])
    torch.cuda.synchronize()
    np.testing.assert_array_equal([copy.cpu().numpy() for copy in copies], np.negative(xs))


def test_a_call_on_pytorchs_side_stream_does_not_wait_for_the_default_one(engine, torch):
    x, side = sample(6), torch.cuda.Stream()
    given = torch.from_numpy(x).cuda()
    buffers = {"y": given.new_zeros(40, 32), "z": given.clone()}
    with torch.cuda.stream(side):
        context = warmed(engine, given, outputs=buffers)
        buffers["z"].zero_()
    torch.cuda._sleep(5 * LONG)
    with torch.cuda.stream(side):
        z = context.run({"x": given}, buffers)["z"].cpu().numpy()
    assert not torch.cuda.default_stream().query()
    np.testing.assert_array_equal(z, -x)


def test_pytorch_captures_a_call_that_names_no_stream(engine, torch):
    given, graph = torch.from_numpy(sample(7)).cuda(), torch.cuda.CUDAGraph()
    buffers = {"y": given.new_zeros(40, 32), "z": given.clone()}
    context = warmed(engine, given, outputs=buffers)
    with torch.cuda.graph(graph):
        context.run({"x": given}, buffers)
    given.copy_(torch.from_numpy(sample(8)))
    graph.replay()
    assert_right({name: y.cpu() for name, y in buffers.items()}, sample(8))


def test_one_context_goes_from_stream_to_stream(engine, torch):
    context, streams = engine.context(), [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
    xs, copies = [sample(seed) for seed in range(9)], []
    for turn, given in enumerate([torch.from_numpy(x).cuda() for x in xs]):
        with torch.cuda.stream(streams[turn % 3]):
            outputs = {name: torch.from_dlpack(y) for name, y in context.run({"x": given}).items()}
            torch.cuda._sleep(LONG // 20)
            copies.append({name: y.clone() for name, y in outputs.items()})
            del outputs
    torch.cuda.synchronize()
    for x, outputs in zip(xs, copies, strict=True):
        assert_right({name: y.cpu() for name, y in outputs.items()}, x)


def test_the_engines_own_run_waits_for_pytorchs_side_stream(engine, torch):
    source = torch.from_numpy(sample(9)).cuda()
    given = torch.zeros_like(source)
    for _ in range(3):
        engine.run({"x": given})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG)
        assert_right(engine.run({"x": given.copy_(source)}), sample(9))


@pytest.mark.parametrize("gives_stream", [False, True])
def test_a_run_waits_for_cupys_current_stream(engine, torch, gives_stream):
    cupy, x = pytest.importorskip("cupy"), sample(2)
    source, given, runs = cupy.asarray(x), cupy.zeros(x.shape, x.dtype), torch.cuda.Stream()
    options = {"stream": runs.cuda_stream} if gives_stream else {}
    context = warmed(engine, given, **options)
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(LONG)
        given[...] = source
        assert_right(context.run({"x": given}, **options), x)


def test_a_run_waits_for_the_stream_that_an_interface_names(engine, torch):
    x, side = sample(3), torch.cuda.Stream()
    source = torch.from_numpy(x).cuda()
    tensor = torch.zeros_like(source)
    given = SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | {"stream": side.cuda_stream})
    context = warmed(engine, given)
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        tensor.copy_(source)
    assert_right(context.run({"x": given}), x)


def test_few_inputs_are_held_and_none_after_synchronize(engine, torch):
    tensor = torch.from_numpy(sample(4)).cuda()
    buffers = {"y": tensor.new_zeros(40, 32), "z": tensor.clone()}
    context, alive = warmed(engine, Interfaced(tensor), outputs=buffers), weakref.WeakSet()

    def run():
        alive.add(given := Interfaced(tensor))
        context.run({"x": given}, buffers)

    torch.cuda._sleep(LONG)
    for _ in range(5):
        run()
    assert len(alive) == 5
    for _ in range(100):
        run()
        assert len(alive) <= 17
    context.synchronize()
    gc.collect()
    assert not alive


def test_a_sparse_tensor_is_refused_by_name(engine, torch):
    given = torch.from_numpy(sample(5)).cuda()
    with pytest.raises(tactica.ShapeError, match="input 'x' is no plain tensor"):
        warmed(engine, given).run({"x": given.to_sparse()})
