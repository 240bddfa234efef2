# ruff: noqa: E501
import json
import sys

import pytest

from tactica import tools
from tactica.backends.cuda import toolkit
from tactica.runtime import discovery
from tactica.tools.diagnosing import diagnosis

HEALTHY = {"card": "A100 (sm_80, 108 SMs)", "nvrtc": "13.0"}


@pytest.fixture
def machine(monkeypatch):
    """Stands in for a machine with a GPU. A probe that is given as an exception fails."""

    def examine(driver=13000, bindings="13.0.1", triton="3.6.0", packages=(), **probes):
        def probe(name, device):
            found = {**HEALTHY, **probes}.get(name, "fine")
            return not isinstance(found, Exception), str(found)

        monkeypatch.setattr(discovery, "driver_version", lambda: driver)
        monkeypatch.setattr(diagnosis, "_probe", probe)
        monkeypatch.setattr(diagnosis, "_installed", {"cuda-bindings": bindings, **dict.fromkeys(packages, "13.0")}.get)
        monkeypatch.setattr(toolkit, "version", lambda name: triton if name == "triton" else "99.0")
        found = tools.doctor()
        faults = {one.name: one for one in found.findings if one.status not in ("ok", "unused")}
        return found, faults

    return examine


def test_a_healthy_machine_has_no_faults(machine):
    found, faults = machine()
    assert (found.ok, found.device, faults) == (True, "cuda:0", {})


@pytest.mark.parametrize(
    ("state", "name", "status", "fix", "ok"),
    [
        ({"driver": None}, "Driver", "missing", "--gpus all", True),
        ({"card": OSError("no GPU can be used")}, "Card", "missing", "CUDA_VISIBLE_DEVICES", False),
        ({"bindings": None, "card": OSError("the CUDA packages are missing")}, "CUDA bindings", "missing", ".[cuda13]", False),
        ({"driver": 12040, "kernel": OSError("it will not load")}, "NVRTC", "mismatched", ".[cuda12]", False),
        ({"card": "V100 (sm_70, 80 SMs)", "kernel": OSError("no code")}, "NVRTC", "mismatched", ".[cuda12]", False),
        ({"driver": 12040, "bindings": "12.9.1", "nvrtc": "12.9", "packages": ["nvidia-cublas"], "cublaslt": OSError("no")}, "cuBLASLt", "broken", "pip uninstall nvidia-cublas, and then", True),
        ({"triton": None}, "Triton", "missing", ".[cuda13]", True),
        ({"triton": "2.1.0"}, "Triton", "mismatched", ".[cuda13]", True),
        ({"cudnn": OSError("it crashed")}, "cuDNN", "broken", "--force-reinstall", True),
        ({"timer": OSError("CUDA_ERROR_UNKNOWN")}, "Event timer", "broken", "JetPack", True),
    ],
)  # fmt: skip
def test_each_fault_has_its_cost_and_its_fix(machine, state, name, status, fix, ok):
    found, faults = machine(**state)
    assert (found.ok, faults[name].status) == (ok, status)
    assert faults[name].cost and fix in faults[name].fix


def test_a_kernel_really_runs_even_with_no_compiler_or_cache(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setenv("TACTICA_CACHE", str(tmp_path / "file" / "cache"))
    result = cli("doctor", "--device", "cpu", "--json")
    statuses = {one["name"]: one["status"] for one in json.loads(result.out)["findings"]}
    assert (result.status, statuses) == (0, {"C compiler": "broken", "CPU kernel": "ok", "Cache": "broken"})


def test_a_probe_that_dies_is_a_finding(cli, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    result = cli("doctor", "--device", "cpu")
    assert (result.status, "crashed with exit status 1" in result.out, "Fix:" in result.out) == (1, True, True)


@pytest.mark.gpu
def test_everything_that_is_installed_works_on_the_gpu():
    found = tools.doctor("cuda")
    statuses = {one.name: one.status for one in found.findings}
    assert found.ok and "broken" not in statuses.values(), found
    assert statuses["GPU kernel"] == statuses["Event timer"] == "ok"
