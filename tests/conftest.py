import os
from types import SimpleNamespace

import emulator
import pytest

from tactica.cli.main import main
from tactica.passes import pipeline
from tactica.runtime.discovery import driver_version

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or importing onnxruntime contacts its maker.
pipeline.verify_each_pass = True


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device of the tests that run on any: cpu or cuda")
    parser.addoption("--emulate", type=emulator.Machine.named, help="run CUDA on the CPU, as a card such as sm_90")


def pytest_configure(config):
    if emulator.is_active():
        emulator.include_children()  # xdist gives its workers the `sys.path` from before the emulator started.
    elif machine := config.getoption("--emulate"):
        emulator.activate(machine)


def pytest_runtest_teardown():
    if emulator.is_active():
        emulator.forget_faults()


def pytest_collection_modifyitems(items):
    if driver_version() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU; run `make test-gpu` where there is one"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TACTICA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process: `cli("build", path)` gives its `status`, `out` and `err`."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return call
