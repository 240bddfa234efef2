from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.cli import nvinfer_file

INI = """\
# Détecteur
[property]
gpu-id=0
onnx-file=models/net.onnx
model-engine-file=models/net.onnx_b4_gpu0_fp16.engine
#int8-calib-file=calib.table
batch-size=4
## 0=FP32, 1=INT8, 2=FP16 mode
network-mode=2
infer-dims=3;8;6

[class-attrs-all]
batch-size=99
"""
YAML = """\
property:
  gpu-id: 0
  onnx-file: "models/net.onnx"
  model-engine-file: models/net.onnx_b4_gpu0_fp16.engine
  batch-size: 4  # cameras
  network-mode: 2
  infer-dims: 3;8;6
class-attrs-all:
  batch-size: 99
"""


def detector(shape="N,3,H,W", rest="y = Relu(h)"):
    text = f"(float[{shape}] images) => (float[?,?,?,?] y) {{ [stem] h = Conv(images, w)  {rest} }}"
    return model(text, {"w": noise(4, 3, 3, 3), "flat": np.array([1, 1, 1, -1])})


@pytest.fixture
def build(cli, device, tmp_path):
    def call(*options, more="", made=None):
        (tmp_path / "models").mkdir(exist_ok=True)
        onnx.save(made or detector(), tmp_path / "models/net.onnx")
        (tmp_path / "config.txt").write_text(f"{INI}[property]\n{more}\n", "utf-8")
        done = cli("build", "--nvinfer", tmp_path / "config.txt", "--device", device, "--effort", 0, *options)
        done.engine = next((tactica.load(path, device) for path in tmp_path.glob("models/*.tactica.engine")), None)
        return done

    return call


@pytest.mark.parametrize(
    "content",
    [
        INI.replace("\n", "\r\n").encode("utf-8-sig"),
        INI.encode("utf-16"),
        INI.encode("cp1252"),
        INI.replace("=", " = ").replace("\n", "  \n\t").encode(),
        INI.replace("=4", "=1\nbatch-size=4 # cameras").replace("8;6", "8;6;").encode(),
        INI.replace("=models/net.onnx\n", '="models/net.onnx"\n').encode(),
        YAML.encode(),
        ("%YAML 1.1\n---\n" + YAML).replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.replace("\n  ", "\n\t").replace("3;8;6", "[3, 8, 6]").encode(),
        ("```yaml\n" + YAML + "```").replace("\n  ", "\n\t", 1).replace(": ", ":\u00a0").encode(),
    ],
    ids=range(10),
)
def test_configs_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "config.txt").write_bytes(content)
    config = nvinfer_file.read(str(tmp_path / "config.txt"))
    assert Path(config.path("onnx-file")) == tmp_path.resolve() / "models/net.onnx"
    assert (config.number("batch-size", 1), config.numbers("infer-dims")) == (4, [3, 8, 6])
    assert config.path("int8-calib-file") is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[primary-gie]\nconfig-file=inner.txt", "the nvinfer config that it names, 'inner.txt'"),
        ("", r"no \[property\] group"),
        ("[property]\nbatch-size 4", "line 2"),
        ("property:\n  a: [", "not valid YAML"),
    ],
)
def test_what_is_no_config_is_refused(content, cause, tmp_path):
    (tmp_path / "config").write_text(content)
    with pytest.raises(tactica.Error, match=cause):
        nvinfer_file.read(str(tmp_path / "config"))


def test_a_config_builds_beside_nvinfer_s_own_engine(build, tmp_path):
    theirs = tmp_path / "models/net.onnx_b4_gpu0_fp16.engine"
    theirs.parent.mkdir()
    theirs.write_bytes(b"ftrt")
    done = build("-o", theirs)
    assert done.status == 2 and "model-engine-file" in done.err
    done, inputs = build(), {"images": noise(3, 3, 8, 6)}
    assert done.engine.profiles[0].shapes == {"images": ((1, 3, 8, 6), (4, 3, 8, 6), (4, 3, 8, 6))}
    assert done.engine.precision == "fp16" and "nvinfer cannot load" in done.err and theirs.read_bytes() == b"ftrt"
    assert_close(done.engine.run(inputs), reference(detector(), inputs), 5e-3)


def test_options_come_before_the_config(build):
    engine = build("--precision", "fp32", "--opt", "images:2x3x5x5").engine
    assert (engine.precision, engine.profiles[0].shapes["images"][2]) == ("fp32", (2, 3, 5, 5))


@pytest.mark.parametrize(("exists", "precision"), [(True, "int8"), (False, "fp16")])
def test_int8_needs_its_calibration_file(build, tmp_path, exists, precision):
    if exists:
        (tmp_path / "calib.table").write_text("TRT-8602-EntropyCalibration2\nimages: 3d010204\n")
    done = build(more="network-mode=1\nint8-calib-file=calib.table")
    assert done.engine.precision == precision and ("is missing" in done.err) != exists


def test_a_fixed_batch_is_freed_and_types_are_set(build):
    more = "output-io-formats=y:fp16:chw\nlayer-device-precision=stem:fp32:gpu;"
    engine, inputs = build(more=more, made=detector("1,3,8,6")).engine, {"images": noise(4, 3, 8, 6)}
    assert_close(engine.run(inputs), {"y": reference(detector(), inputs)["y"].astype(np.float16)}, 1e-4)


@pytest.mark.parametrize(
    ("shape", "rest"),
    [
        ("1,3,8,6", "m = ReduceMax(h)  y = Div(h, m)"),
        ("N,3,H,W", "y = Softmax<axis=0>(h)"),
        ("1,3,8,6", "y = Reshape(h, flat)"),
    ],
)
def test_frames_that_would_mix_run_one_by_one(build, shape, rest):
    made, frames = detector(shape, rest), noise(3, 3, 8, 6) * np.float32([1, 10, 100]).reshape(3, 1, 1, 1)
    done = build(more="network-mode=0\nlayer-device-precision=stem:fp32:gpu", made=made)
    alone = np.concatenate([reference(made, {"images": frame[None]})["y"] for frame in frames])
    assert_close(done.engine.run({"images": frames}), {"y": alone})
    assert "one by one" in done.err


def test_the_input_order_places_the_channels(build):
    made = model("(float[N,H,W,3] images) => (float[N,H,W,3] y) { y = Relu(images) }")
    assert "network-input-order" in build(made=made).err
    assert build(more="network-input-order=1", made=made).engine.profiles[0].shapes["images"][1] == (4, 8, 6, 3)


@pytest.mark.parametrize(
    ("more", "made", "cause"),
    [
        ("enable-dla=1", None, "DLA"),
        ("network-mode=7", None, "network-mode='7'"),
        ("batch-size=0", None, "batch-size='0'"),
        ("infer-dims=", None, "Add infer-dims"),
        ("infer-dims=3;8", None, "CHANNELS;HEIGHT;WIDTH"),
        ("onnx-file=\ntlt-encoded-model=net.etlt", None, "only tlt-encoded-model"),
        ("onnx-file=absent.onnx", None, "absent.onnx"),
        ("output-io-formats=z:fp16:chw", None, "outputs are 'y'"),
        ("", detector("2,3,8,6", "m = ReduceMax(h)  y = Div(h, m)"), "exported for a batch of 2"),
        ("", detector("N,3,8,6", "y = NonZero(h)"), "may differ from frame to frame"),
    ],
    ids=range(10),
)
def test_a_config_that_cannot_be_built_says_why(build, more, made, cause):
    done = build(more=more, made=made)
    assert (done.status, done.engine) == (1, None) and cause in done.err
