"""Machines that lack something: a C compiler, a driver, the CUDA packages."""

import sys

import demo
import exported
import numpy as np
import pytest
from support import check, model, noise

import tactica
from tactica.runtime import discovery

RELU = model("(float[2] x) => (float[2] y) { y = Relu(x) }")


@pytest.fixture
def driver(monkeypatch):
    """Sets the driver's version, on a machine without the CUDA packages."""
    for name in list(sys.modules):
        if name.startswith(("tactica.runtime.cuda.", "cuda.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "cuda", None)
    monkeypatch.setitem(sys.modules, "tactica.runtime.cuda", None)
    return lambda version: monkeypatch.setattr(discovery, "driver_version", lambda: version)


def test_the_cpu_is_the_default_with_no_driver(driver, caplog):
    driver(None)
    assert tactica.build(RELU).device == "cpu"
    assert "driver" not in caplog.text


def test_cuda_with_no_driver_says_what_to_install(driver, cli, tmp_path):
    driver(None)
    (tmp_path / "relu.onnx").write_bytes(RELU.SerializeToString())
    done = cli("build", tmp_path / "relu.onnx", "--device", "cuda")
    assert done.status == 1
    assert "no NVIDIA driver" in done.err
    assert "[cuda13]" in done.err
    assert not (tmp_path / "relu.engine").exists()


@pytest.mark.parametrize(("version", "extra"), [(13000, "cuda13"), (12040, "cuda12"), (11080, "cuda11-lite")])
def test_missing_packages_name_the_extra_that_suits_the_driver(version, extra, driver):
    driver(version)
    with pytest.raises(tactica.DeviceError, match=rf"\[{extra}\]"):
        tactica.build(RELU, device="cuda")


def test_auto_warns_of_a_gpu_that_it_cannot_use(driver, caplog):
    driver(12040)
    assert tactica.build(RELU).device == "cpu"
    assert "Using the CPU" in caplog.text
    assert "[cuda12]" in caplog.text


def test_numpy_serves_where_there_is_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    report = check(demo.detector(), {"images": noise(1, 3, 32, 48)}, {"images": noise(2, 3, 16, 16)}).report
    assert "NumPy" in report.toolchain
    assert any("No working C compiler" in line for line in report.fallbacks)
    ids = np.arange(14).reshape(2, 7)
    check(exported.bert(layers=1), {"input_ids": ids, "attention_mask": ids % 3, "token_type_ids": ids % 2})


@pytest.mark.skipif(sys.platform == "win32", reason="needs the command `false`")
def test_a_compiler_that_does_not_work_counts_as_none(monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert "NumPy" in check(RELU, {"x": noise(2)}).report.toolchain
