import importlib.metadata
import json
import sys

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference
from trt_support import RANGE, Buffer, Recorder, Script, dense, run

import tactica
import tactica.trt as trt

WARNING = trt.Logger.WARNING


def test_the_version_passes_the_checks_that_clients_make():
    assert tuple(map(int, trt.__version__.split("."))) == (10, 16, 0)  # noqa: RUF048
    assert "8.6" <= trt.__version__ < "11" and trt.__version__ > "10.2.0"


def test_types_enums_and_dims_behave_as_tensorrt_s():
    assert (str(trt.float32), f"{trt.int64}", int(trt.int64)) == ("DataType.FLOAT", "DataType.INT64", 8)
    assert (trt.nptype(trt.float16), trt.nptype(trt.bool), trt.bfloat16.itemsize) == (np.float16, np.bool_, 2)
    with pytest.raises(TypeError):
        trt.nptype(trt.bfloat16)
    assert (int(trt.BuilderFlag.BF16), int(trt.LayerType.NORMALIZATION), int(trt.ErrorCode.REFIT_FAILED)) == (
        17,
        45,
        14,
    )
    assert trt.Logger.Severity.ERROR is trt.ILogger.ERROR and trt.Logger.ERROR <= WARNING
    dims = trt.Dims3(-1, 3, 4)
    assert -1 in dims and trt.volume(dims) == -12 and trt.volume(()) == 1
    dims[0] = 2
    assert dims == (2, 3, 4) and dims == [2, 3, 4] and dims[1:] == (3, 4) and str(dims) == "(2, 3, 4)"


def test_the_logger_filters_and_keeps_control_characters_from_the_terminal(capsys):
    logger = trt.Logger()
    logger.log(trt.Logger.INFO, "quiet")
    logger.log(WARNING, "a\x1b[2Jb")
    assert capsys.readouterr().out[21:] == " [TRT] [W] a\\x1b[2Jb\n"


def test_a_member_that_is_not_offered_says_what_to_use():
    script = Script(dense())
    assert not hasattr(script.network, "add_moe") and not hasattr(trt, "IPluginV3")
    for reach, advice in [
        (lambda: script.network.add_rnn_v2, "OnnxParser"),
        (lambda: trt.get_plugin_registry().load_library, "plugins"),
        (lambda: trt.BuilderFlag.NO_SUCH, "migrating"),
        (lambda: setattr(script.config, "algorithm_selector", None), "timing cache"),
        (lambda: setattr(script.builder, "fp16_mode", True), "set_flag"),
    ]:
        with pytest.raises(AttributeError, match=advice) as raised:
            reach()
        assert isinstance(raised.value, tactica.Error)


def test_the_parser_names_the_node_that_it_cannot_take():
    made = model("(float[2] x) => (float[2] y) { h = Relu(x)  [odd] y = my.Odd(h) }", imports=', "my": 1')
    script = Script(made)
    error = script.parser.get_error(0)
    assert (script.parsed, script.parser.num_errors) == (False, 1)
    assert (error.code(), error.node(), error.node_name()) == (trt.ErrorCode.UNSUPPORTED_NODE, 1, "odd")
    assert str(error).startswith("In node 1 with name: odd and operator: Odd (parse): UNSUPPORTED_NODE: ")
    assert script.plan() is None and script.log.said("network is empty")
    assert script.parser.supports_operator("Conv") and not script.parser.supports_operator("Odd")


def test_the_parser_returns_false_for_what_is_no_model(tmp_path):
    script = Script(b"version https://git-lfs.github.com/spec/v1\n")
    assert not script.parsed and not script.parser.parse_from_file(str(tmp_path / "absent.onnx"))
    assert ["LFS" in script.parser.get_error(0).desc(), "absent" in script.parser.get_error(1).desc()] == [True, True]
    script.parser.clear_errors()
    assert script.parser.num_errors == 0


def test_a_buffer_finds_its_external_weights_by_its_path(tmp_path):
    path, x = tmp_path / "model.onnx.poly.jetson", noise(2, 4)
    onnx.save(dense(), path, "protobuf", save_as_external_data=True, location="weights", size_threshold=0)
    script = Script(b"", x=RANGE)
    assert script.parser.parse(path.read_bytes(), path=str(path))
    assert_close(run(script.engine().create_execution_context(), x=x), reference(dense(), {"x": x}))


def test_a_buffer_with_no_path_finds_its_weights_in_the_current_folder_and_nowhere_else(tmp_path, monkeypatch):
    path, x = tmp_path / "model.onnx", noise(2, 4)
    onnx.save(dense(), path, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    context = Script(path.read_bytes(), x=RANGE).engine().create_execution_context()
    assert_close(run(context, x=x), reference(dense(), {"x": x}))
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    assert Script(path.read_bytes()).log.said("is missing from")
    (tmp_path / "inner/weights").symlink_to(tmp_path / "weights")
    assert Script(path.read_bytes()).log.said("leads outside")
    made = onnx.load(path, load_external_data=False)
    made.graph.initializer[0].external_data[0].value = "../weights"
    assert Script(made).log.said("outside the model's folder")


def test_an_engine_is_written_to_a_stream():
    class Writer(trt.IStreamWriter):
        content, takes_all = b"", True

        def write(self, data):
            self.content += data
            return len(data) if self.takes_all else 0

    script, writer = Script(dense()), Writer()
    script.config.runtime_platform = trt.RuntimePlatform.WINDOWS_AMD64
    script.builder.gpu_allocator = trt.IGpuAsyncAllocator()
    assert script.log.said("gpu_allocator has no effect", WARNING)
    assert script.builder.build_serialized_network_to_stream(script.network, script.config, writer)
    assert list(trt.Runtime(script.log).deserialize_cuda_engine(writer.content)) == ["x", "y"]
    writer.takes_all = False
    assert not script.builder.build_serialized_network_to_stream(script.network, script.config, writer)


def test_the_version_is_in_the_metadata_of_packages(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    trt.install()
    assert importlib.metadata.version("tensorrt") == trt.__version__


def test_the_network_shows_its_layers_and_tensors():
    network = Script(dense()).network
    kinds = [trt.LayerType.MATRIX_MULTIPLY, trt.LayerType.ACTIVATION]
    assert [(layer.name, layer.type) for layer in network] == list(zip(["product", "squash"], kinds, strict=True))
    assert network[0].get_output(0) is network.get_layer(1).get_input(0)
    assert network.get_output(0).shape == (-1, 3) and network.get_input(1) is None
    network.get_input(0).shape = [5, 4]
    assert network.get_output(0).shape == (5, 3)


def test_edits_of_names_types_shapes_and_outputs_reach_the_engine():
    script, x = Script(dense(batch=1)), noise(3, 4, dtype=np.float16)
    source, hidden = script.network.get_input(0), script.network[0].get_output(0)
    source.name, source.dtype, source.shape = "y2", trt.float16, (3, 4)
    script.network.get_output(0).dtype = trt.float16
    hidden.name = "logits"
    script.network.mark_output(hidden)
    script.network.name = "edited"
    engine = script.engine()
    y = reference(dense(), {"x": x.astype(np.float32)})["y"]
    wanted = {"y": y.astype(np.float16), "logits": np.arctanh(y)}
    assert_close(run(engine.create_execution_context(), y2=x), wanted, 1e-3)
    assert engine.name == "edited"


def test_an_input_that_is_also_an_output_gets_a_second_name():
    script, x = Script(model("(float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }")), noise(2)
    assert_close(run(script.engine().create_execution_context(), x=x), {"x_out": x, "y": -x})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s.add_profile(images=RANGE), "'images', which is not an input"),
        (lambda s: setattr(s.config, "default_device_type", trt.DeviceType.DLA), "DLA"),
        (lambda s: s.config.set_flag(trt.BuilderFlag.SAFETY_SCOPE), "safety"),
        (lambda s: setattr(s.network.get_input(0), "dtype", trt.int8), "cannot be passed as int8"),
        (lambda s: setattr(s.network.get_input(0), "allowed_formats", 1 << int(trt.TensorFormat.CHW4)), "LINEAR"),
        (lambda s: setattr(s.network.get_input(0), "name", "y"), "two tensors are named 'y'"),
        (lambda s: s.network.unmark_output(s.network.get_output(0)), "no outputs"),
    ],
)
def test_a_build_that_cannot_be_done_logs_why_and_gives_none(spoil, cause):
    script = Script(dense())
    assert script.builder.is_network_supported(script.network, script.config)
    spoil(script)
    assert script.plan() is None and script.log.said(cause)
    assert not script.builder.is_network_supported(script.network, script.config)


@pytest.mark.parametrize("three", [((2,), (1,), (3,)), ((1,), (1, 1), (3,)), ((-1,), (1,), (3,))])
def test_an_inconsistent_profile_raises(three):
    profile = trt.Builder(Recorder()).create_optimization_profile()
    with pytest.raises(RuntimeError, match="'x'"):
        profile.set_shape("x", *three)
    assert profile.get_shape("x") == []


@pytest.mark.parametrize(
    ("flags", "typed", "override", "wanted"),
    [
        ("", False, None, "fp32"),
        ("TF32", False, None, "tf32"),
        ("TF32", False, "0", "fp32"),
        ("FP16 BF16", False, None, "fp16"),
        ("BF16", False, None, "bf16"),
        ("FP16 TF32", False, None, "fp16"),
        ("FP16 TF32", False, "0", "fp16"),
        ("INT8 FP16", False, None, "fp16"),
        ("FP16 TF32", True, None, "tf32"),
    ],
)
def test_flags_permit_precisions(flags, typed, override, wanted, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override or "1")
    script = Script(dense(), typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED), x=RANGE)
    script.config.flags = sum(1 << int(trt.BuilderFlag[name]) for name in flags.split())
    script.config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 50)
    engine = script.engine()._engine
    assert engine.precision == wanted
    assert engine._options.uses_tf32 == ("TF32" in flags and not override)
    assert script.log.said("no scales for int8", WARNING) == ("INT8" in flags)


def test_the_environment_sets_the_level_of_a_script_that_sets_none(monkeypatch):
    script = Script(dense(batch=1))
    script.config.reset()
    monkeypatch.setenv("TACTICA_TRT_LEVEL", "high")
    assert script.plan() is None and script.log.said("TACTICA_TRT_LEVEL")
    monkeypatch.setenv("TACTICA_TRT_LEVEL", "0")
    assert script.engine()._engine._options.effort == 0


def test_a_timing_cache_spares_the_next_build_its_timing():
    def build(content, must_hit):
        script = Script(dense(batch=64))
        script.config.builder_optimization_level = 1
        script.config.set_timing_cache(script.config.create_timing_cache(content), ignore_mismatch=False)
        script.config.flags = must_hit << int(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
        return script, script.plan()

    first, plan = build(b"\x01\x00\xfftensorrt's own", must_hit=True)
    assert plan is None and first.log.said("not in the timing cache") and first.log.said("taken as empty", WARNING)
    with first.config.get_timing_cache().serialize() as content:
        assert build(content, must_hit=True)[1] is not None
    other = first.config.create_timing_cache(b"")
    assert other.combine(first.config.get_timing_cache(), ignore_mismatch=True) and other.serialize() == content
    assert other.reset() and json.loads(other.serialize())["times"] == {}


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_progress_monitor_sees_nested_phases_and_can_cancel(goes_on):
    class Monitor(trt.IProgressMonitor):
        open, steps = (), 0

        def phase_start(self, phase_name, parent_phase, num_steps):
            assert parent_phase == (self.open[-1] if self.open else None)
            self.open += (phase_name,)

        def step_complete(self, phase_name, step):
            self.steps += 1
            return goes_on

        def phase_finish(self, phase_name):
            assert phase_name == self.open[-1]
            self.open = self.open[:-1]

    script = Script(dense(), x=RANGE)
    script.config.progress_monitor = monitor = Monitor()
    assert (script.plan() is not None) == goes_on != script.log.said("cancelled")
    assert monitor.open == () and (monitor.steps > 1) == goes_on


def wide_layer():
    weights = {"w": noise(64, 64) / 8}
    return model("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", weights)


def int8_script():
    script = Script(wide_layer(), x=((1, 64), (4, 64), (16, 64)))
    script.config.set_flag(trt.BuilderFlag.INT8)
    return script


def int8_error(script):
    x = noise(16, 64, seed=9)
    got, wanted = run(script.engine().create_execution_context(), x=x)["y"], reference(wide_layer(), {"x": x})["y"]
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def calibrator(base, rows, cache=None, fails=False):
    class Calibrator(base):
        def __init__(self):
            base.__init__(self)
            self.batches, self.written = [noise(rows, 64, seed=seed) for seed in range(16)], None
            self.peak = np.abs(self.batches).max()

        def get_batch(self, names):
            assert names == ["x"]
            if self.batches or fails:
                self.held = Buffer(self.batches.pop())
                return [int(self.held)]
            return None

        def read_calibration_cache(self):
            return cache

        def write_calibration_cache(self, cache):
            self.written = cache.tobytes()

    return Calibrator()


def test_a_calibrator_s_batches_give_a_cache_that_replaces_them():
    script = int8_script()
    profile = script.builder.create_optimization_profile()
    profile.set_shape("x", (8, 64), (8, 64), (8, 64))
    assert script.config.set_calibration_profile(profile)
    script.config.int8_calibrator = first = calibrator(trt.IInt8MinMaxCalibrator, 8)
    error = int8_error(script)
    assert 1e-3 < error < 3e-2
    header, line = first.written.decode().splitlines()
    assert header.endswith("MinMaxCalibration") and line.startswith("x: ")
    assert np.frombuffer(bytes.fromhex(line[3:]), ">f4")[0] == pytest.approx(first.peak / 127, rel=1e-4)

    script = int8_script()
    script.config.int8_calibrator = second = calibrator(trt.IInt8EntropyCalibrator2, 4, first.written)
    assert int8_error(script) == error and len(second.batches) == 16


@pytest.mark.parametrize("base", [trt.IInt8EntropyCalibrator2, trt.IInt8LegacyCalibrator])
def test_an_exception_in_get_batch_ends_the_data(base):
    script = int8_script()
    script.config.int8_calibrator = calibrator(base, 4, fails=True)
    assert 1e-3 < int8_error(script) < 0.1 and script.log.said("IndexError")


def test_a_calibrator_runs_to_its_end_even_with_nothing_to_quantize():
    script = Script(model("(float[4,64] x) => (float[4,64] y) { y = Relu(x) }"))
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.config.int8_calibrator = used = calibrator(trt.IInt8EntropyCalibrator2, 4)
    assert script.engine() and not used.batches
    assert script.builder.build_serialized_network(script.network, script.config) is None
    assert script.log.said("get_batch gave no batch")


def test_a_weight_streaming_budget_leaves_the_results_alone():
    engine, x = Script(dense(), x=RANGE).engine(), noise(2, 4)
    assert engine.get_weight_streaming_automatic_budget() == engine.streamable_weights_size == 0
    engine.weight_streaming_budget_v2 = 1000
    assert engine.weight_streaming_budget_v2 == 1000
    assert_close(run(engine.create_execution_context(), x=x), reference(dense(), {"x": x}))


def test_dynamic_ranges_stand_in_for_a_calibrator():
    script = int8_script()
    assert script.network.get_input(0).set_dynamic_range(-4, 4)
    assert 1e-3 < int8_error(script) < 3e-2
    script.network.get_input(0).dynamic_range = (-1, 1)
    assert int8_error(script) > 0.2


@pytest.mark.parametrize("obeyed", [True, False])
def test_a_layer_s_precision_holds_once_constraints_are_obeyed(obeyed):
    script = int8_script()
    script.network.get_input(0).set_dynamic_range(-4, 4)
    script.network[0].precision = trt.float32
    if obeyed:
        script.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    assert (int8_error(script) < 1e-5) == obeyed != script.log.said("Layer precisions have no effect", WARNING)


def test_a_refitter_changes_the_weights_of_a_live_context():
    script, x = Script(dense(), x=RANGE), noise(2, 4)
    engine = script.engine()
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, script.log)
    assert_close(run(context, x=x), reference(dense(), {"x": x}))
    assert (refitter.get_all_weights(), refitter.get_missing_weights()) == (["w", "b"], [])

    w, b = map(onnx.numpy_helper.to_array, dense(1).graph.initializer)
    held = Buffer(w)
    assert not refitter.set_named_weights("w", w.T) and not refitter.set_named_weights("w", b)
    assert not refitter.set_named_weights("v", w) and not refitter.set_weights("squash", trt.WeightsRole.BIAS, b)
    assert refitter.set_named_weights("w", trt.Weights(trt.float32, int(held), w.size), trt.TensorLocation.DEVICE)
    assert refitter.set_weights("product", trt.WeightsRole.BIAS, b) and refitter.refit_cuda_engine_async(0)
    assert_close(run(context, x=x), reference(dense(1), {"x": x}))

    from_model = trt.OnnxParserRefitter(refitter, script.log)
    assert not from_model.refit_from_bytes(wide_layer().SerializeToString())
    assert from_model.get_error(0).code() == trt.ErrorCode.REFIT_FAILED
    assert from_model.refit_from_bytes(dense(2).SerializeToString()) and refitter.refit_cuda_engine()
    again = trt.Runtime(script.log).deserialize_cuda_engine(engine.serialize())
    assert_close(run(again.create_execution_context(), x=x), reference(dense(2), {"x": x}))
    assert again.profiling_verbosity == trt.ProfilingVerbosity.LAYER_NAMES_ONLY
