"""No command loses a model's weights, or shows them to more users than the model does."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
CPU = ("--device", "cpu")


def product(seed=0):
    return model("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", {"w": noise(32, 32, seed=seed)})


def save(name, location, seed=0):
    onnx.save(product(seed), name, save_as_external_data=True, location=location)
    for path in (name, location):
        os.chmod(path, 0o644)
    return Path(location).read_bytes()


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    Path("c.txt").write_text("[property]\nonnx-file=m.onnx\n")
    content = save("m.onnx", "m.bin")
    tactica.build(product(), device="cpu").save("old.engine")
    yield content
    os.umask(before)


@pytest.mark.parametrize(
    "words",
    [
        ("build", "m.onnx", *CPU, "-o", "./m.bin"),
        ("build", "--nvinfer", "c.txt", *CPU, "-o", "m.bin"),
        ("refit", "old.engine", "m.onnx", *CPU, "-o", "m.bin"),
        ("run", "old.engine", "--random", *CPU, "-o", "m.bin"),
        ("inspect", "old.engine", *CPU, "--html", "m.bin"),
        ("exec", "--onnx=m.onnx", "--saveEngine=m.bin"),
        ("sanitize", "m.onnx", "-o", "m.bin"),
    ],
    ids=" ".join,
)
def test_no_output_replaces_a_models_weights(cli, weights, words):
    done = cli(*words)
    assert done.status and "weights of 'm.onnx'" in (done.err + done.out).replace(f"{os.getcwd()}{os.sep}", "")
    assert Path("m.bin").read_bytes() == weights


def test_sanitize_leaves_the_data_of_another_model_and_reuses_its_own(cli):
    theirs, x = save("other.onnx", "out.onnx.data", seed=1), {"x": noise(2, 32)}
    for _ in range(2):
        assert cli("sanitize", "m.onnx", "-o", "out.onnx", "--no-verify").status == 0
    assert sorted(map(str, Path().glob("*.data"))) == ["out.onnx.1.data", "out.onnx.data"]
    assert_close(reference(onnx.load("out.onnx"), x), reference(product(), x))
    named = cli("sanitize", "m.onnx", "-o", "out.onnx", "--no-verify", "--save-external-data", "out.onnx.data")
    assert "other.onnx" in named.err and Path("out.onnx.data").read_bytes() == theirs


def test_only_trtexecs_stand_in_replaces_an_engine_of_tensorrts(cli, monkeypatch):
    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cpu")
    Path("trt.engine").write_bytes(b"ftrt")
    assert "TensorRT's" in cli("build", "m.onnx", *CPU, "-o", "trt.engine").err
    assert Path("trt.engine").read_bytes() == b"ftrt"
    assert cli("exec", "--onnx=m.onnx", "--saveEngine=trt.engine", "--skipInference").status == 0


def test_reducing_leaves_an_archive_that_it_did_not_write(cli):
    np.savez("case.npz", x=noise(1, 32))
    assert "would replace 'case.npz'" in cli("check", "m.onnx", "--reduce", "-o", "case.onnx", *CPU).err


@on_posix
@pytest.mark.parametrize("private", ["m.onnx", "m.bin"])
def test_what_sanitize_writes_is_as_private_as_its_model(cli, private):
    os.chmod(private, 0o640)
    assert cli("sanitize", "m.onnx", "-o", "out.onnx", "--no-verify").status == 0
    assert [os.stat(name).st_mode & 0o777 for name in ("out.onnx", "out.onnx.data")] == [0o640] * 2


@on_posix
@pytest.mark.parametrize(
    ("words", "private"),
    [
        (("build", "m.onnx", *CPU, "-o", "new.engine"), "m.onnx"),
        (("build", "m.onnx", *CPU, "-o", "old.engine"), "m.bin"),
        (("build", "--nvinfer", "c.txt", *CPU, "-o", "new.engine"), "m.onnx"),
        (("refit", "old.engine", "m.onnx", *CPU, "-o", "old.engine"), "m.bin"),
        (("refit", "old.engine", "m.onnx", *CPU, "-o", "new.engine"), "old.engine"),
        (("exec", "--onnx=m.onnx", "--skipInference", "--saveEngine", "new.engine"), "m.onnx"),
    ],
)
def test_an_engine_is_as_private_as_the_files_of_its_weights(cli, monkeypatch, words, private):
    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cpu")
    assert os.stat("old.engine").st_mode & 0o777 == 0o644
    os.chmod(private, 0o600)
    assert cli(*words).status == 0
    assert os.stat(words[-1]).st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["m.onnx", "m.bin"])
def test_saving_an_engine_never_replaces_its_model(name):
    before = Path(name).read_bytes()
    with pytest.raises(tactica.EngineFileError, match="would be lost"):
        tactica.build("m.onnx", device="cpu").save(name)
    assert Path(name).read_bytes() == before
