"""tactica.ort gives what onnxruntime gives."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, model, noise, reference

import tactica
import tactica.ort as ort

TENSORRT, CPU = "TensorrtExecutionProvider", "CPUExecutionProvider"
PROFILE = {f"trt_profile_{which}_shapes": f"x:0:{n}x8" for which, n in (("min", 1), ("opt", 2), ("max", 4))}


def linear(seed=0):
    text = '(float[batch,8] "x:0") => (float[batch,40] y, int64[?,?] at) { y = MatMul("x:0", w) at = NonZero(y) }'
    made = model(text, {"w": noise(8, 40, seed=seed)})
    made.producer_name, made.doc_string, made.model_version = "a test", "Two outputs", 3
    onnx.helper.set_model_props(made, {"character": "a\nb"})
    return made


@pytest.fixture
def providers(device):
    return [CPU] if device == "cpu" else [TENSORRT, CPU]


@pytest.fixture
def session(providers):
    return ort.InferenceSession(linear().SerializeToString(), providers=providers)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICA_CACHE", str(tmp_path / "cache"))


def test_it_describes_a_model_as_onnxruntime_does(session):
    real = onnxruntime.InferenceSession(linear().SerializeToString())
    for own, theirs in zip(
        session.get_inputs() + session.get_outputs(), real.get_inputs() + real.get_outputs(), strict=True
    ):
        assert (own.name, own.type) == (theirs.name, theirs.type)
    assert [arg.shape for arg in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 8],
        ["batch", 40],
        [None] * 2,
    ]
    for field, value in vars(session.get_modelmeta()).items():
        assert value == getattr(real.get_modelmeta(), field)


def test_it_is_tuned_for_the_first_run_and_takes_any_size(session):
    for rows in (5, 1, 300, 0):
        feed = {"x:0": noise(rows, 8)}
        assert_close(dict(zip(("y", "at"), session.run(None, feed), strict=True)), reference(linear(), feed), 2e-3)
    assert session.engine.profiles[0].usual == {"x:0": (5, 8)}
    assert [x.dtype for x in session.run(["at", "y"], feed)] == [np.int64, np.float32]


def test_the_file_may_go_before_the_first_run(tmp_path, providers):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    session = ort.InferenceSession(tmp_path / "m.onnx", providers=providers)
    for name in ("m.onnx", "w.data"):
        (tmp_path / name).unlink()
    feed = {"x:0": noise(2, 8)}
    assert_close({"y": session.run(["y"], feed)[0]}, {"y": reference(linear(), feed)["y"]}, 2e-3)


def test_a_wrong_first_run_names_its_fault_and_spoils_nothing(session):
    with pytest.raises(tactica.ShapeError, match="axis 1 must be 8, not 7"):
        session.run(None, {"x:0": noise(2, 7)})
    with pytest.raises(tactica.ShapeError, match=r"no output 'z'.*'y', 'at'"):
        session.run(["z"], {"x:0": noise(2, 8)})
    assert session.run(["y"], {"x:0": noise(2, 8)})[0].shape == (2, 40)


@pytest.mark.parametrize("folder", [None, "engines"])
def test_engines_are_cached_by_the_models_content(tmp_path, folder):
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": tmp_path / folder} if folder else {}

    def was_built(made, rows):
        session = ort.InferenceSession(made.SerializeToString(), providers=[(TENSORRT, options), CPU])
        feed = {"x:0": noise(rows, 8)}
        assert_close({"y": session.run(["y"], feed)[0]}, {"y": reference(made, feed)["y"]}, 2e-3)
        return session.engine.report is not None

    assert [was_built(linear(), 2), was_built(linear(), 3), was_built(linear(seed=1), 2)] == [True, False, True]
    kept = list((tmp_path / (f"{folder}/tactica" if folder else "cache/plans")).iterdir())
    assert len(kept) == 2
    for path in kept:
        path.write_bytes(path.read_bytes()[:-9])
    assert was_built(linear(), 2)


def test_the_tensorrt_providers_options_shape_the_engine(device):
    options = {**PROFILE, "trt_fp16_enable": "True"}
    session = ort.InferenceSession(linear().SerializeToString(), None, [TENSORRT, CPU], [options, {}])
    assert session.engine.profiles[0].shapes == {"x:0": ((1, 8), (2, 8), (4, 8))}
    on_gpu = ort.get_device() == "GPU"
    assert (session.get_providers()[0], session.engine.precision) == ((TENSORRT, "fp16") if on_gpu else (CPU, "tf32"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trt_profile_min_shapes": "x:0:1x8"}, "the same inputs"),
        ({**PROFILE, "trt_profile_max_shapes": "x:0:4*8"}, "Write NAME:1x3x224x224"),
        ({"trt_fp16_enable": "maybe"}, "trt_fp16_enable is True or False"),
        ({"trt_max_workspace_size": "1G"}, "a whole number"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tactica.Error, match=message):
        ort.InferenceSession(linear().SerializeToString(), providers=[(TENSORRT, options)])


def test_a_binding_reads_and_writes_the_callers_memory(session, device):
    place, binding = device.partition(":")[0], session.io_binding()
    x, y = (ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, place) for shape in ((3, 8), (3, 40)))
    binding.bind_input("x:0", place, 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("at")
    binding.bind_output("y", place, 0, onnx.TensorProto.FLOAT, y.shape(), y.data_ptr())
    for seed in range(3):
        x.update_inplace(noise(3, 8, seed=seed))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        wanted = reference(linear(), {"x:0": noise(3, 8, seed=seed)})
        assert_close({"y": y.numpy(), "at": binding.copy_outputs_to_cpu()[0]}, wanted, 2e-3)
    assert [value.device_name() for value in binding.get_outputs()] == ["cpu", place]


def test_install_stands_in_and_leaves_the_real_packages_helpers():
    code = """import tactica.ort; tactica.ort.install(); tactica.ort.install()
import onnxruntime, onnxruntime.datasets, importlib.util
assert onnxruntime.InferenceSession is tactica.ort.InferenceSession and importlib.util.find_spec("onnxruntime")"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(tactica.Error, match="imported already"):
        ort.install()
