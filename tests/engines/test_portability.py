"""One file runs on every device and under every release, and the same build gives the same file."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import emulator
import numpy as np
import pytest
import small
from small import needs_nvrtc
from support import assert_close, model, noise, reference

import tactica
from tactica.plan import codec
from tactica.plan.launches import CudaKernel
from tactica.runtime import engine_file
from tactica.runtime.discovery import open_device

X = noise(5, 16)
CARDS = {"sm_75": 64, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_120": 99}
"""With the KiB of shared memory that a block may have, from NVIDIA's programming guide."""


@pytest.fixture(autouse=True)
def no_cached_plans():
    for path in Path(os.environ["TACTICA_CACHE"]).glob("plans/*"):
        path.unlink()


@pytest.fixture(scope="module")
def stored(device):
    return small.build(device).to_bytes()


def changed(stored, change):
    contents = engine_file.read(stored)
    change(contents, contents.targets[0])
    return b"".join(engine_file.pieces(contents))


def spoil_the_code(contents, entry):
    contents.blobs.update(dict.fromkeys(entry["blobs"], b"made by a newer toolkit"))


STRANGERS = {
    "another card": (lambda _, entry: entry.update(architecture="sm_52"), "built for sm_52"),
    "another release": (lambda _, entry: entry.update(format=0, plans="anything"), "another version"),
    "a changed plan class": (lambda _, entry: entry["plans"]["table"].append(["Gone"]), "cannot be read"),
    "another library": (lambda _, entry: entry["needs"].update(cudnn="7"), "cudnn"),
    "code that does not load": (spoil_the_code, "does not load here"),
}


@pytest.mark.parametrize("origin", STRANGERS)
def test_a_plan_that_cannot_run_here_is_built_again_once(origin, stored, device, caplog):
    change, reason = STRANGERS[origin]
    foreign = changed(stored, change)
    with pytest.raises(tactica.EngineFileError, match=reason):
        tactica.load(foreign, device, rebuild=False)
    for note in ("one is being built", "one from the cache"):
        caplog.clear()
        engine = tactica.load(foreign, device)
        assert reason in caplog.text
        assert note in caplog.text
        assert_close(engine.run({"x": X}), small.expected(X))
    assert tactica.load(engine.to_bytes(), device, rebuild=False).targets[0] == open_device(device).architecture


def test_a_cached_plan_is_not_given_to_an_engine_with_other_constants(device):
    for factor in (2, 3):
        made = model("(float[2] x) => (float[2] y) { y = Mul(x, k) }", {"k": np.float32(factor)})
        foreign = changed(tactica.build(made, device=device, effort=0).to_bytes(), STRANGERS["another card"][0])
        assert_close(tactica.load(foreign, device).run({"x": noise(2)}), {"y": noise(2) * factor})


def test_saving_keeps_the_plans_of_other_cards_and_refit_respects_them(stored, device):
    engine = tactica.load(changed(stored, lambda _, entry: entry.update(architecture="sm_52", frozen=["b"])), device)
    with pytest.raises(tactica.ModelError, match="'b' were compiled"):
        engine.refit({"b": noise(8)})
    assert tactica.load(engine.to_bytes(), device).targets == (open_device(device).architecture, "sm_52")


@pytest.mark.gpu
@pytest.mark.parametrize(("built", "loaded"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_an_engine_moves_between_the_cpu_and_a_gpu(built, loaded):
    assert_close(tactica.load(small.build(built).to_bytes(), loaded).run({"x": X}), small.expected(X))


@pytest.mark.gpu
def test_a_plan_made_with_no_card_runs_on_one(monkeypatch, caplog):
    blind = small.build("cpu", effort=None, targets=[open_device("cuda").architecture]).to_bytes()
    assert_close(tactica.load(blind, "cuda", rebuild=False).run({"x": X}), small.expected(X))
    assert "not tuned on this kind of card" in caplog.text
    both = small.build("cuda", targets=["cpu"]).to_bytes()
    assert_close(tactica.load(both, "cpu", rebuild=False).run({"x": X}), small.expected(X))


EVERY_HEAVY_STEP = model(
    """(float[N,64,8,8] x) => (float[N,64,64] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters)  q = Reshape(c, rows)  k = Transpose<perm = [0, 2, 1]>(q)
        s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, q)  y = MatMul(a, w) }""",
    {"filters": noise(64, 64, 3, 3) / 64, "rows": np.int64([0, 64, 64]), "w": noise(64, 64)},
)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_of_older_cards_are_right_when_run_as_ptx(card, precision, monkeypatch):
    from tactica.backends.cuda.backend import CudaBackend
    from tactica.backends.cuda.target import Target

    target = dataclasses.replace(Target.named(card), as_ptx=True)
    if target.capability > open_device("cuda").capability:
        pytest.skip("PTX runs only on a card at least as new")
    monkeypatch.setattr(CudaBackend, "for_device", lambda device: CudaBackend(target))
    engine = tactica.build(EVERY_HEAVY_STEP, device="cuda", precision=precision, effort=0)
    assert not engine.report.passed_over
    for inputs in ({"x": noise(batch, 64, 8, 8)} for batch in (1, 5)):
        assert_close(engine.run(inputs), reference(EVERY_HEAVY_STEP, inputs), 1e-4 if precision == "fp32" else 1e-2)


def architecture_of(cubin):
    """Its ELF flags hold it, in the second byte from ABI version 8 on."""
    return f"sm_{cubin[48 + (cubin[8] >= 8)]}"


@needs_nvrtc
@pytest.mark.skipif(emulator.is_active(), reason="needs real cubins")
def test_plans_for_absent_cards_fit_their_shared_memory():
    made = EVERY_HEAVY_STEP
    engine = tactica.build(made, device="cpu", precision="fp16", targets=[*CARDS, "sm_87"])
    assert engine.targets[1:] == tuple(engine.report.targets) == tuple(CARDS)
    assert not [line for line in engine.report.fallbacks if "Passed over" in line]
    contents = engine_file.read(engine.to_bytes())
    for entry in contents.targets[1:]:
        _, (plan,) = codec.decode(entry["plans"], contents.blobs)
        kernels = [launch for launch in plan.launches() if isinstance(launch, CudaKernel)]
        assert max(call.shared for call in kernels) <= CARDS[entry["architecture"]] << 10
        assert {architecture_of(plan.blobs[call.code]) for call in kernels} == {entry["architecture"]}
    inputs = {"x": noise(2, 64, 8, 8)}
    assert_close(tactica.load(engine.to_bytes(), "cpu", rebuild=False).run(inputs), reference(made, inputs))


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(tactica.DeviceError, match=r"'sm_88'.*sm_87"):
        small.build(targets=["sm_88"])


def test_an_untuned_engine_is_tuned_on_arrival(stored, device, tmp_path, cli):
    (path := tmp_path / "small.engine").write_bytes(stored)
    with pytest.raises(tactica.EngineFileError, match="no tuned plan"):
        tactica.load(path, device, tune=True, rebuild=False)
    assert cli("tune", path, "--device", device, "--timing-cache", tmp_path / "times").status == 0
    assert (tmp_path / "times").exists()
    assert_close(tactica.load(path, device, tune=True, rebuild=False).run({"x": X}), small.expected(X))


def test_the_refit_command_changes_a_file_or_leaves_it(stored, device, tmp_path, cli):
    (path := tmp_path / "small.engine").write_bytes(stored)
    new = type(small.SMALL).FromString(small.SMALL.SerializeToString())
    new.graph.initializer[1].raw_data = noise(8).tobytes()
    (tmp_path / "new.onnx").write_bytes(new.SerializeToString())
    assert cli("refit", path, tmp_path / "missing.onnx", "--device", device).status == 1
    assert path.read_bytes() == stored
    assert cli("refit", path, tmp_path / "new.onnx", "--device", device).status == 0
    assert_close(tactica.load(path, device).run({"x": X}), reference(new, {"x": X}))


@pytest.mark.parametrize("version", range(1, engine_file.FORMAT_VERSION + 1))
def test_a_file_of_every_format_loads_and_runs(version, device):
    path = small.FIXTURES / f"format-{version}.tactica"
    without_plans = changed(path.read_bytes(), lambda contents, _: contents.targets.clear())
    for source in (path, without_plans):
        assert_close(tactica.load(source, device).run({"x": X}), small.expected(X))


def test_settings_that_an_old_file_lacks_have_their_old_meaning(stored, device):
    def as_first_written(contents, _):
        contents.options = {name: contents.options[name] for name in ("profiles", "precision", "effort")}
        contents.targets.clear()

    assert_close(tactica.load(changed(stored, as_first_written), device).run({"x": X}), small.expected(X))


def test_the_same_build_gives_the_same_bytes_and_bits_in_any_process(device, tmp_path):
    script = (
        "import sys, hashlib, exported, numpy, tactica\n"
        "profiles = [{name: ((1, 4), (2, 8), (2, 16)) for name in ('input_ids', 'attention_mask', 'token_type_ids')}]\n"
        "engine = tactica.build(exported.bert(layers=1), profiles, sys.argv[1], effort=1, timing_cache=sys.argv[2])\n"
        "inputs = dict.fromkeys(profiles[0], numpy.arange(14).reshape(2, 7) % 2)\n"
        "engines = engine, engine, engine, tactica.load(engine.to_bytes(), sys.argv[1])\n"
        "print(len({one.to_bytes() for one in engines}), hashlib.sha256(engine.to_bytes()).hexdigest())\n"
        "results = {b''.join(y.tobytes() for y in one.run(inputs).values()) for one in engines}\n"
        "print([hashlib.sha256(bits).hexdigest() for bits in results])"
    )
    tests, printed = Path(__file__).parents[1], []
    for turn in "12":
        (home := tmp_path / turn).mkdir()
        paths = os.pathsep.join([str(tests), *sys.path])
        settings = {"PYTHONHASHSEED": turn, "TACTICA_CACHE": str(home), "TMPDIR": str(home), "PYTHONPATH": paths}
        command = [sys.executable, "-c", script, device, tmp_path / "times"]
        printed.append(subprocess.check_output(command, env=os.environ | settings, cwd=home, text=True))
    assert printed[0] == printed[1]
    assert printed[0].startswith("1 ")
    assert "," not in printed[0]


def test_profiles_share_their_weights(device):
    made = model("(float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", {"w": noise(256, 256)})
    profiles = [{"x": ((low, 256), (high, 256), (high, 256))} for low, high in ((1, 1), (2, 16), (17, 512))]
    one, three = (tactica.build(made, some, device, "fp32", effort=0) for some in (profiles[:1], profiles))
    assert len(three.to_bytes()) < len(one.to_bytes()) + 256 * 256 * 4
    for new in (
        made,
        model("(float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", {"w": noise(256, 256, seed=1)}),
    ):
        three.refit(new)
        for engine in (three, tactica.load(three.to_bytes(), device)):
            assert engine.memory == one.memory == 256 * 256 * 4
            assert len({array.address for (own,) in engine._plan_set.loaded for array in own.constants.values()}) == 1
            for inputs in ({"x": noise(rows, 256)} for rows in (1, 9, 100)):
                assert_close(engine.run(inputs), reference(new, inputs))
