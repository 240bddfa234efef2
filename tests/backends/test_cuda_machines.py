"""Other cards, drivers and compilers, on the emulator. The test-kernels extra has NVRTC 11.8, 12.1 and 13."""

import dataclasses
import json
import sys
from pathlib import Path

import emulator
import pytest
from support import model, noise

import tactica
from tactica.backends import code_cache
from tactica.backends.cuda import compile_child, nvrtc, ptxas, toolkit
from tactica.backends.cuda.backend import CudaBackend
from tactica.backends.cuda.target import Target
from tactica.backends.tactics import Compiled, Source
from tactica.runtime import discovery

SCRIPT = Path(__file__).with_name("machine_report.py")
TRITON_SOURCE = """import triton
import triton.language as tl
@triton.jit
def KERNEL_NAME(x):
    tl.store(x, 1.0)
"""


def built_on(machine, precision="fp16", effort=0, script=(SCRIPT,)):
    return json.loads(emulator.python(machine, *script, precision, effort))


@pytest.fixture
def driver(monkeypatch):
    """Sets the driver's version, on a machine that has every NVRTC."""
    if not all(map(nvrtc._release, nvrtc._RELEASES)) or nvrtc._release(12).version != (12, 1):
        pytest.skip("needs the NVRTCs of the test-kernels extra")
    return lambda version: monkeypatch.setattr(discovery, "driver_version", lambda: version)


@pytest.mark.parametrize(
    ("version", "capability", "major"),
    [(None, 90, 13), (14000, 90, 13), (13000, 86, 13), (12040, 86, 12), (11040, 86, 11), (13000, 70, 12)],
)
def test_nvrtc_is_the_newest_that_suits_the_driver_and_the_card(driver, version, capability, major):
    driver(version)
    assert nvrtc.choose(capability).version[0] == major


def test_an_nvrtc_that_is_too_new_is_refused_for_the_card_and_serves_other_targets(driver, monkeypatch):
    driver(12040)
    monkeypatch.setattr(nvrtc, "_installed", lambda newest: [nvrtc._release(13)])
    with pytest.raises(tactica.DeviceError, match=r"NVRTC 13\.\d+, whose kernels this driver cannot load.*\[cuda12\]"):
        CudaBackend.for_device(Target.named("sm_86"))
    assert CudaBackend(Target.named("sm_86")).toolchain.startswith("NVRTC 13")


@pytest.mark.parametrize(
    ("card", "newest_known", "nearest", "as_ptx"),
    [
        ("sm_103", 121, "sm_103", False),
        ("sm_107", 121, "sm_103", False),
        ("sm_103", 100, "sm_100", False),
        ("sm_121", 120, "sm_120", False),
        ("sm_130", 121, "sm_121", True),
        ("sm_120", 90, "sm_89", True),
        ("sm_89", 87, "sm_86", False),
        ("sm_87", 86, "sm_86", True),
        ("sm_90", 87, "sm_86", True),
    ],
)
def test_a_card_gets_the_nearest_target_that_it_runs(card, newest_known, nearest, as_ptx):
    known = [one for one in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121) if one <= newest_known]
    target = Target.named(card).within((12, 9), known)
    assert (target.name, target.as_ptx) == (nearest, as_ptx)


@pytest.mark.parametrize(
    ("version", "card", "precision"), [(11080, "sm_89", "int8"), (11080, "sm_90", "fp8"), (12010, "sm_89", "fp8")]
)
def test_old_compilers_compile_every_kernel_that_they_are_given(driver, version, card, precision):
    driver(version)
    text = "(float[40,64] x) => (float[40,64] y) { p = MatMul(x, w) r = Relu(p) q = MatMul(r, w) y = Add(q, r) }"
    made, samples = model(text, {"w": noise(64, 64) / 8}), [{"x": noise(40, 64)}]
    lines = tactica.build(made, device="cpu", precision=precision, calibration=samples, targets=[card]).report.fallbacks
    assert not [line for line in lines if "Passed over" in line or "generic" in line]
    assert any("no fp8 kernels" in line and "NVRTC 12.4" in line for line in lines) == (precision == "fp8")


@pytest.fixture
def two_assemblers():
    if toolkit.why_unusable("triton") or {one.version[0] for one in ptxas.installed().values()} != {12, 13}:
        pytest.skip("needs a Triton with a ptxas of CUDA 12 and one of 13")
    return Source("triton", "one", TRITON_SOURCE, ((("x", "*fp32"),), 1, 1))


@pytest.mark.skipif(emulator.is_active(), reason="needs real cubins")
@pytest.mark.parametrize(("version", "abi"), [(12040, 7), (13000, 8)])
def test_triton_assembles_for_the_driver(two_assemblers, driver, version, abi):
    driver(version)
    cubin = compile_child.compile_one(two_assemblers, Target.named("sm_90")).blob
    assert (cubin[:4], cubin[8]) == (b"\x7fELF", abi)  # CUDA 13 brought version 8 of the cubin's ABI.


def test_tritons_ptx_is_no_newer_than_the_driver(two_assemblers, driver):
    driver(12080)
    target = dataclasses.replace(Target.named("sm_89"), as_ptx=True)
    assert b".version 8.7" in compile_child.compile_one(two_assemblers, target).blob


def test_the_kernel_cache_tells_assemblers_apart(two_assemblers, driver, monkeypatch):
    keys = set()
    monkeypatch.setattr(code_cache, "find", lambda key: keys.add(repr(key)) or Compiled(b"code"))
    for version in (12040, 12080, 13000):
        driver(version)
        CudaBackend(Target.named("sm_90")).compile([two_assemblers], lambda: None)
    assert len(keys) == 2


def test_triton_is_left_out_where_no_ptxas_suits_the_driver(two_assemblers, driver):
    driver(11080)
    backend = CudaBackend(Target.named("sm_86"))
    assert "Triton" not in backend.toolchain
    assert any("needs a newer driver" in note for note in backend.notes)


def test_a_card_that_is_newer_than_nvrtc_runs_ptx(driver):
    report = built_on("sm_120,driver=12080")
    assert (report["toolchain"], report["tactics"]["mma"], report["passed_over"]) == ("NVRTC 12.1", 2, [])
    assert any("does not know sm_120, so kernels are sm_89 PTX" in line for line in report["fallbacks"])


def test_a_cooperative_launch_needs_no_launch_attributes_of_an_old_driver():
    code = """
import sys, pytest
from tactica.runtime.cuda import driver, kernel
kernel._FIRST_DRIVER_WITH_ATTRIBUTES, driver.cu.cuLaunchKernelEx = 99000, None
sys.exit(pytest.main(["-qx", "-pno:cacheprovider", sys.argv[1]]))
"""
    case = f"{SCRIPT.with_name('test_cuda_tactics.py')}::test_the_first_choices_are_right[lstm]"
    assert "1 passed" in emulator.python("sm_75", "-c", code, case)


def test_bindings_that_are_too_new_for_the_driver_name_the_extra(driver):
    assert "[cuda12]" in built_on("sm_86,driver=12040")["error"]


def test_a_card_in_exclusive_process_mode_is_tuned():
    report = built_on("sm_86,compute_mode=3", effort=1)
    assert report["timed"] and not [line for line in report["fallbacks"] if "untimed" in line]


def test_a_crash_on_a_card_in_exclusive_process_mode_names_its_cause():
    code = f"""
import runpy
from tactica.autotune import trials
check = trials.Trials._wrong
def crash(harness, tactic):
    harness._addresses[0][1] = 256
    return check(harness, tactic)
trials.Trials._wrong = crash
runpy.run_path({str(SCRIPT)!r})
"""
    error = built_on("sm_86,compute_mode=3", effort=1, script=["-c", code])["error"]
    assert "crashed while it was timed" in error and "exclusive-process" in error and "effort 0" in error


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_the_c_compiler_gets_no_flags_of_posix_on_windows(tmp_path, monkeypatch):
    from tactica.backends.cpu import compiler

    clang = tmp_path / "LLVM" / "clang"
    clang.parent.mkdir()
    clang.write_text('#!/bin/sh\ncase " $* " in *" -fPIC "*|*" -lm "*) exit 1;; *" -o "*) cat > kernels.so;; esac\n')
    clang.chmod(0o755)
    monkeypatch.setenv("CC", str(clang).replace("/", "\\"))
    monkeypatch.setattr(compiler, "sys", type("sys", (), {"platform": "win32"}))
    assert b"__declspec(dllexport)" in compiler.find_compiler().build("").blob
