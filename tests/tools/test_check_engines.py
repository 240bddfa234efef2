"""`tactica check model.engine`."""

import json
import shlex

import numpy as np
import onnx
import pytest
from support import model, noise, reference

import tactica
from tactica import tools
from tactica.tools.checking import pinning

WEIGHTS = {"w": noise(32, 32) / 6, "v": noise(32, 32, seed=1) / 6, "shift": np.float32([900] * 32)}
# Float16 has steps of 0.5 around 900, and the norm then takes the 900 away.
CANCELLING = model(
    """(float[N,32] x) => (float[N,32] y) {
        ["/stem"] a = MatMul(x, w)  ["/act"] r = Tanh(a)  ["/body/mix"] b = MatMul(r, v)
        ["/body/shift"] c = Add(b, shift)  ["/body/norm"] n = LayerNormalization(c, shift)
        ["/tail/mix"] d = MatMul(n, w)  ["/tail/act"] e = Relu(d)  ["/head"] y = MatMul(e, v) }""",
    WEIGHTS,
)
SOUND = model("(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v) }", WEIGHTS)
X = {"x": noise(8, 32)}


@pytest.fixture
def saved(tmp_path, device):
    def save(made, precision="fp16", **options):
        tactica.build(made, device=device, precision=precision, effort=0, **options).save(tmp_path / "m.engine")
        return tmp_path / "m.engine"

    np.savez(tmp_path / "x.npz", **X)
    return save


def test_a_sound_engine_passes_with_the_error_of_its_precision(saved, device):
    report = tools.check(saved(SOUND), inputs=X, device=device)
    assert (report.ok, report.pins, report.departure) == (True, {}, None)
    assert 5e-5 < report.runs[0].outputs[0].error < 3e-3


def test_the_printed_pins_cure_a_departure(saved, cli, tmp_path, device):
    arguments = "check", saved(CANCELLING), "--input", tmp_path / "x.npz", "--device", device
    ended = cli(*arguments)
    assert ended.status == 1
    assert "'/body/norm' (LayerNormalization)" in ended.out
    pins = shlex.split(ended.out.splitlines()[-1])
    assert pins == ["--pin", "/body/norm=fp32"]
    onnx.save(CANCELLING, tmp_path / "m.onnx")
    assert (
        cli("build", tmp_path / "m.onnx", "--precision", "fp16", "--effort", 0, "--device", device, *pins).status == 0
    )
    assert cli(*arguments).status == 0


def test_an_engine_for_a_card_that_is_not_here_is_simulated_as_that_card(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    tactica.build(SOUND, device="cpu", targets=["sm_86"]).save(tmp_path / "m.engine")
    report = tools.check(tmp_path / "m.engine", inputs=X, device="cpu")
    assert (report.ok, report.simulated) == (True, "sm_86")
    assert report.runs[0].outputs[0].error > 5e-5


def test_folders_of_inputs_and_saved_outputs_are_paired(saved, cli, tmp_path, device):
    engine = saved(SOUND)
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    for rows in (1, 2, 3):
        inputs = {"x": noise(rows, 32)}
        np.savez(tmp_path / f"in/{rows}.npz", **inputs)
        np.save(tmp_path / f"out/{rows}.npy", reference(SOUND, inputs)["y"].astype(">f8") * (1 + (rows == 2)))
    ended = cli("check", engine, "-i", tmp_path / "in", "--expected", tmp_path / "out", "--device", device, "--json")
    report = json.loads(ended.out)
    assert [run["ok"] for run in report["runs"]] == [True, False, True]
    assert "no narrow type is the cause" in report["problems"][-1]
    assert "2.npz" in report["notes"][-1]
    assert (ended.status, report["pins"]) == (1, {})


def test_an_overflow_is_pointed_out(saved, device):
    report = tools.check(saved(SOUND), inputs={"x": X["x"] * 1e5}, device=device)
    assert report.ok
    assert "Float16 overflowed" in report.notes[-1]


def test_a_quantized_engine_is_held_against_its_unquantized_model(saved, device):
    report = tools.check(saved(SOUND, "int8", calibration=[X]), inputs=X, tolerance=3e-3, device=device)
    assert report.runs[0].outputs[0].error > 3e-3
    assert report.pins.keys() >= {"MatMul -> a", "MatMul -> y"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--precision", "fp16"], "--precision is for a model"),
        (["--expected", "x.npz"], "Input 'x' is missing"),
        (["-i", "x.npz", "--expected", "x.npz"], "names among 'y'. They are 'x'"),
        (["-i", "x.npz", "--expected", "none.npz"], "cannot read"),
    ],
)
def test_what_cannot_be_checked_is_refused(flags, complaint, saved, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended = cli("check", saved(SOUND, "fp32"), *flags)
    assert ended.status
    assert complaint in " ".join(ended.err.split())


@pytest.mark.parametrize("culprits", [{0}, {99}, {40}, {10, 11, 12}, {5, 90}, {5, 50, 90}])
def test_the_cure_holds_each_culprit_and_few_others(culprits):
    nodes = list(map(str, range(100)))
    first, cure = pinning.find_cure(nodes, lambda pinned: culprits <= set(map(int, pinned)))
    assert int(first) == min(culprits)
    assert culprits <= set(map(int, cure))
    assert len(cure) == len(culprits)


def test_a_scope_stands_for_its_nodes_only_if_all_are_pinned():
    nodes = ["/a/x", "/a/y", "/b/c/x", "/b/c/y", "/b/d", "/e/only"]
    assert pinning.by_scope(["/a/x", "/b/c/x", "/b/c/y", "/e/only"], nodes) == ["/a/x", "/b/c", "/e/only"]
