import io
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, model, noise, reference
from trt_support import RANGE, Buffer, Recorder, Script, dense, filled, positions, run

import tactica
import tactica.trt as trt
from tactica.trt import _native


@pytest.fixture
def engine():
    script = Script(dense(), x=RANGE)
    script.add_profile(x=((9, 4), (16, 4), (32, 4)))
    script.config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    return script.engine()


def wanted(x):
    return reference(dense(), {"x": x})


class Allocator(trt.IOutputAllocator):
    def __init__(self):
        trt.IOutputAllocator.__init__(self)
        self.buffers, self.shapes = {}, {}

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.buffers[tensor_name] = Buffer(np.zeros(size, np.uint8))
        return int(self.buffers[tensor_name])

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = tuple(shape)

    def read(self, name, dtype):
        return self.buffers[name].read(self.shapes[name], np.dtype(dtype))


def test_an_engine_describes_its_tensors_by_name(engine):
    assert (list(engine), engine[1], engine.num_io_tensors, engine.num_optimization_profiles) == (["x", "y"], "y", 2, 2)
    assert [engine.get_tensor_mode(name).name for name in "xyz"] == ["INPUT", "OUTPUT", "NONE"]
    assert (engine.get_tensor_shape("y"), engine.get_tensor_dtype("y")) == ((-1, 3), trt.float32)
    assert engine.get_tensor_profile_shape("x", 0) == list(RANGE)
    for name, profile in ("x", 2), ("y", 0):
        assert [trt.volume(dims) for dims in engine.get_tensor_profile_shape(name, profile)] == [1, 1, 1]
    assert engine._logger.said("profile 2")
    with pytest.raises(ValueError, match="rank -1"):
        len(engine.get_tensor_shape("z"))
    assert engine._logger.said("no input or output 'z'")


def test_a_context_runs_every_shape_of_its_profile_and_no_other(engine):
    context = engine.create_execution_context()
    assert (context.all_binding_shapes_specified, context.infer_shapes()) == (False, ["x"])
    assert context.get_tensor_shape("y") == (-1, 3) and not context.execute_async_v3(0)
    for rows in (1, 8, 3):
        assert_close(run(context, x=noise(rows, 4)), wanted(noise(rows, 4)))
    assert context.get_tensor_strides("y") == (3, 1)
    for shape in [(9, 4), (2, 5), (2,), (-1, 4)]:
        assert context.set_input_shape("x", shape) is False
    assert context.get_tensor_shape("x") == (3, 4) and engine._logger.said("9 is above the max of 8")
    assert context.set_optimization_profile_async(1, 0) and not context.all_binding_shapes_specified
    assert_close(run(context, x=noise(20, 4)), wanted(noise(20, 4)))
    with pytest.raises(RuntimeError, match="no profile 2"):
        context.set_optimization_profile_async(2, 0)


def test_the_bindings_of_version_8_have_a_copy_for_each_profile(engine):
    assert (engine.num_bindings, len(engine), engine.get_binding_name(2)) == (4, 4, "x [profile 1]")
    assert (engine.get_binding_index("z"), engine["y [profile 1]"], engine.binding_is_input("x")) == (-1, 3, True)
    assert engine.get_profile_shape(1, 2)[2] == (32, 4) and engine.get_binding_dtype(3) == trt.float32
    with engine.create_execution_context() as context:
        context.active_optimization_profile = 1
    assert context.set_binding_shape(binding=2, shape=[10, 4]) and context.get_binding_shape(3) == (10, 3)
    calls = [
        lambda both: context.execute_v2(bindings=both),
        lambda both: context.execute_async_v2(bindings=both, stream_handle=0),
        lambda both: context.execute(batch_size=1, bindings=both),
        lambda both: context.execute_async(bindings=both, stream_handle=0),
    ]
    for seed, call in enumerate(calls):
        x, y = Buffer(noise(10, 4, seed=seed)), Buffer(np.zeros((10, 3), np.float32))
        assert call([0, 0, x, y])
        assert_close({"y": y.read()}, wanted(x.read()))


def test_a_missing_or_mistyped_address_is_never_read(engine):
    context, x = engine.create_execution_context(), Buffer(noise(2, 4))
    context.set_input_shape("x", (2, 4))
    assert not context.execute_v2([int(x)]) and engine._logger.said("has 1 addresses, but needs 2")
    assert not context.execute_v2([int(x), 0]) and engine._logger.said("output 'y' has no address")
    with pytest.raises(TypeError, match="data_ptr"):
        context.set_tensor_address("x", np.ones(1))


def test_addresses_need_no_alignment_and_may_be_shared():
    made = model("(float[64] x) => (float[64] y) { y = Gather(x, at) }", {"at": np.arange(64)[::-1]})
    context, x = Script(made).engine().create_execution_context(), noise(65)
    held = Buffer(x)
    assert context.execute_v2([int(held) + 4, int(held) + 4])
    np.testing.assert_array_equal(held.read()[1:], x[:0:-1])


def test_a_dim_that_the_profile_fixes_needs_no_shape_set():
    engine = Script(dense(), x=((5, 4),) * 3).engine()
    assert (engine.get_tensor_shape("x"), engine.get_tensor_shape("y")) == ((5, 4), (5, 3))
    assert engine.create_execution_context().all_binding_shapes_specified


def test_a_dynamic_input_needs_no_profile():
    x = noise(300, 4)
    assert_close(run(Script(dense()).engine().create_execution_context(), x=x), wanted(x))


def test_a_shape_tensor_is_read_from_the_host_at_each_run():
    script = Script(filled())
    script.add_profile().set_shape_input("size", (1, 1), (2, 2), (4, 4))
    script.add_profile().set_shape_input("size", (5, 5), (6, 6), (8, 8))
    assert [script.network.get_input(at).is_shape_tensor for at in range(2)] == [False, True]
    engine = script.engine()
    assert engine.get_tensor_location("size") == trt.TensorLocation.HOST
    assert engine.get_tensor_profile_values("size", 1) == engine.get_tensor_profile_values(1, "size")
    assert engine.get_tensor_profile_values("size", 1)[0] == [5, 5]
    context, size = engine.create_execution_context(), np.array([2, 3])
    x, y = Buffer(np.float32([7])), Buffer(np.zeros(17, np.float32))
    assert context.infer_shapes() == ["size"] and context.get_tensor_shape("y") == (-1, -1)
    for size[:], count in [((2, 3), 6), ((4, 4), 16)]:
        assert context.execute_v2([x, size.ctypes.data, y]) and context.get_tensor_shape("y") == tuple(size)
        assert y.read().tolist() == [7] * count + [0] * (17 - count)
    size[:] = 6
    assert not context.execute_async_v3(0) and script.log.said("outside its value range")
    assert context.set_shape_input(1, [1, 2]) and context.get_binding_shape(2) == (1, 2)
    assert context.execute_v2([x, 0, y])


def test_a_flag_that_picks_a_branch_stays_on_the_device():
    made = model("""(float[N] x, bool flag) => (float[N] y) {
        y = If(flag) <then_branch = a () => (float[N] p) { p = Neg(x) },
                      else_branch = b () => (float[N] q) { q = Abs(x) }>
    }""")
    engine, x = Script(made).engine(), noise(5)
    context = engine.create_execution_context()
    assert engine.get_tensor_location("flag") == trt.TensorLocation.DEVICE
    for flag, y in [(True, -x), (False, abs(x))]:
        assert_close(run(context, x=x, flag=np.array(flag)), {"y": y})


@pytest.mark.parametrize("values", [[0, 2, 0, 3], [0, 0, 0, 0]])
def test_an_output_whose_size_the_data_decides(values):
    context = Script(positions(), x=((1,), (4,), (8,))).engine().create_execution_context()
    x, at, y = Buffer(np.float32(values)), Buffer(np.full(8, -1)), Buffer(np.zeros(4, np.float32))
    context.set_input_shape("x", (4,))
    assert (context.get_tensor_shape("at"), context.get_tensor_shape("y")) == ((1, -1), (4,))
    assert 32 <= context.get_max_output_size("at") <= 64
    found = np.array(np.nonzero(values))
    assert context.execute_v2([x, at, y]) and context.get_tensor_shape("at") == found.shape
    assert at.read().tolist() == [*found[0], *[-1] * (8 - found.size)]

    allocator = Allocator()
    assert context.set_output_allocator("at", allocator) and context.set_output_allocator("y", allocator)
    assert context.execute_async_v3(0)
    got = {"at": allocator.read("at", np.int64), "y": allocator.read("y", np.float32)}
    assert_close(got, {"at": found, "y": -np.float32(values)})


def test_shapes_that_break_the_model_are_refused_with_the_node():
    made = model("(float[A] a, float[B] b) => (float[?] y) { [sum] y = Add(a, b) }")
    script = Script(made, a=((1,), (4,), (8,)), b=((1,), (4,), (8,)))
    context = script.engine().create_execution_context()
    assert_close(run(context, a=noise(3), b=noise(1)), {"y": noise(3) + noise(1)})
    assert context.set_input_shape("b", (2,)) and not context.execute_async_v3(0) and script.log.said("'sum'")


def test_scratch_that_the_caller_lends_is_used():
    made = model(
        "(float[N,4] x) => (float[N,4] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w) }", {"w": noise(4, 4)}
    )
    engine, x = Script(made, x=RANGE).engine(), noise(8, 4)
    context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    context.set_input_shape("x", x.shape)
    size = context.update_device_memory_size_for_shapes()
    assert 0 < size <= engine.device_memory_size_v2
    for lend in (lambda at: context.set_device_memory(at, size), lambda at: setattr(context, "device_memory", at)):
        scratch = Buffer(np.zeros(size + 1001, np.uint8))
        lend(int(scratch) + 1)
        assert_close(run(context, x=x), reference(made, {"x": x}))
        assert scratch.read()[:size].any() and not scratch.read()[size + 1 :].any()


def test_the_inspector_and_the_profiler_name_the_model_s_nodes(engine):
    inspector, context = engine.create_engine_inspector(), engine.create_execution_context()
    described = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    layers = described["Layers"]
    assert described["Bindings"] == ["x", "y"] and len(layers) == engine.num_layers
    assert {"product", "squash"} == {node for layer in layers for node in layer["Name"].split(" + ")}
    assert [(t["Name"], t["Dimensions"]) for t in (layers[0]["Inputs"][0], *layers[-1]["Outputs"])] == [
        ("x", [-1, 4]),
        ("y", [-1, 3]),
    ]

    class Times(trt.IProfiler):
        seen = ()

        def report_layer_time(self, layer_name, ms):
            self.seen += (layer_name,)

    context.profiler = Times()
    assert_close(run(context, x=noise(2, 4)), wanted(noise(2, 4)))
    assert list(context.profiler.seen) == [layer["Name"] for layer in layers]
    inspector.execution_context = context
    assert "x [2, 4]" in inspector.get_layer_information(0, trt.LayerInformationFormat.ONELINE)


def test_the_runtime_takes_any_buffer_and_gives_none_for_a_bad_plan(engine):
    class Reader(trt.IStreamReader):
        read = io.BytesIO(engine.serialize()).read

    log, plan = Recorder(), engine.serialize()
    runtime = trt.Runtime(log)
    for source in (bytearray(plan), memoryview(plan), np.frombuffer(plan, np.uint8), Reader()):
        assert list(runtime.deserialize_cuda_engine(source)) == ["x", "y"]
    assert runtime.deserialize_cuda_engine(b"ftrt" + bytes(99)) is None and log.said("TensorRT plan")
    assert runtime.deserialize_cuda_engine(plan[: plan.nbytes // 2]) is None and log.said("cut short")
    with pytest.raises(TypeError):
        runtime.deserialize_cuda_engine(None)


def test_a_gpu_that_cannot_be_used_is_an_error_and_not_the_cpu(engine, monkeypatch):
    def broken(name):
        raise tactica.DeviceError("the CUDA packages are missing.")

    plan, log = engine.serialize(), Recorder()
    monkeypatch.delenv("TACTICA_TRT_DEVICE")
    monkeypatch.setattr(_native, "_driver", lambda: SimpleNamespace(cuCtxGetDevice=lambda _: 3))
    monkeypatch.setattr(_native.discovery, "open_device", broken)
    assert trt.Runtime(log).deserialize_cuda_engine(plan) is None and log.said("the CUDA packages are missing")


def test_an_engine_on_the_cpu_refuses_a_device_pointer(monkeypatch):
    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cpu")
    script = Script(dense(batch=2))
    context = script.engine().create_execution_context()
    monkeypatch.setattr(_native, "is_device_memory", lambda address: True)
    assert not context.execute_v2([0x1000, 0x2000]) and script.log.said("0x1000 is GPU memory")


def test_install_registers_the_module_and_can_hide_version_8(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    try:
        trt.install(api=10)
        assert __import__("tensorrt") is trt and not hasattr(engine, "num_bindings")
        with pytest.raises(AttributeError, match="set_memory_pool_limit"):
            trt.Builder(Recorder()).create_builder_config().max_workspace_size = 1
    finally:
        trt.install()
    assert hasattr(engine, "num_bindings")
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace())
    with pytest.raises(tactica.Error, match="imported already"):
        trt.install()


PROBE = """
import subprocess, sys
import tensorrt, neighbour

def main():
    print(tensorrt.__name__, hasattr(tensorrt.ICudaEngine, "num_bindings"), "onnx" in sys.modules, sys.argv[1:])
    if "child" in sys.argv:
        sys.stdout.flush()
        subprocess.run([sys.executable, __file__], check=True)
    return 3

if __name__ == "__main__" and main() and sys.argv[1:]:
    sys.exit(3)
"""


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        ("--api 10 lib/probe.py child -h", ["False False ['child', '-h']", "False False []"]),
        ("-m probe --api 10", ["True False ['--api', '10']"]),
        ("probe-command -m x", ["True False ['-m', 'x']"]),
    ],
)
def test_programs_run_unedited(call, lines, tmp_path):
    lib = tmp_path / "lib"
    (lib / "probe-1.dist-info").mkdir(parents=True)
    (lib / "probe-1.dist-info/METADATA").write_text("Name: probe\nVersion: 1\n")
    (lib / "probe-1.dist-info/entry_points.txt").write_text("[console_scripts]\nprobe-command = probe:main\n")
    (lib / "probe.py").write_text(PROBE)
    (lib / "neighbour.py").touch()
    paths = [os.path.dirname(tactica.__path__[0]), *([] if "lib/" in call else [str(lib)])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "tactica.trt", *call.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (3, [f"tactica.trt {line}" for line in lines]), done.stderr


@pytest.mark.gpu
def test_a_run_can_be_captured_in_a_context_of_the_caller_s(monkeypatch):
    from tactica.runtime.cuda.driver import check, cu

    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cuda")
    check(cu.cuInit(0))
    before, device = check(cu.cuCtxGetCurrent()), check(cu.cuDeviceGet(0))
    own = check(cu.cuCtxCreate(None, 0, device) if cu.CUDA_VERSION >= 13000 else cu.cuCtxCreate(0, device))
    try:
        context = Script(dense(batch=2)).engine().create_execution_context()
        x, y = (int(check(cu.cuMemAlloc(64))) for _ in range(2))
        stream, result = check(cu.cuStreamCreate(0)), np.zeros((2, 3), np.float32)
        assert context.execute_async_v2([x, y], stream)
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        assert context.execute_async_v3(stream)
        graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0))
        for source in (noise(2, 4), noise(2, 4, seed=1)):
            check(cu.cuMemcpyHtoD(x, source.ctypes.data, source.nbytes))
            check(cu.cuGraphLaunch(graph, stream))
            check(cu.cuMemcpyDtoH(result.ctypes.data, y, result.nbytes))
            assert_close({"y": result}, wanted(source))
        assert int(check(cu.cuCtxGetCurrent())) == int(own)
    finally:
        cu.cuCtxPopCurrent()
        cu.cuCtxDestroy(own)
        cu.cuCtxSetCurrent(before)
