"""`build`, `run` and `bench`, as a user calls them."""

import json
import os
import re
import subprocess
import sys

import demo
import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.cli.shapes import parse_profiles, parse_shapes, parse_size
from tactica.tools.bench import Latency
from tactica.tools.bench_steps import Rates, copies_at

DENSE = model(
    """(float[N,8] x, float[4] shift) => (float[N,4] y, int64[N] best) {
        ["dense"] p = MatMul(x, w)  ["bias"] y = Add(p, shift)  ["pick"] best = ArgMax<axis=1, keepdims=0>(y)
    }""",
    {"w": noise(8, 4)},
)
INPUTS = {"x": noise(3, 8), "shift": noise(4)}
PROFILE = "--min x:1x8 --opt x:4x8 --max x:16x8"
BRIEFLY = "--iterations 5 --warmup 0"


@pytest.fixture(scope="module")
def engine_bytes(device):
    return tactica.build(DENSE, [{"x": ((1, 8), (4, 8), (16, 8))}], device, "fp32", effort=0).to_bytes()


@pytest.fixture
def call(cli, engine_bytes, device, tmp_path, monkeypatch):
    """Runs a command line in a folder that has dense.onnx, dense.engine, x.npy and shift.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(DENSE, "dense.onnx")
    (tmp_path / "dense.engine").write_bytes(engine_bytes)
    for name, array in INPUTS.items():
        np.save(name, array)
    return lambda line, *more: cli(*line.split(), *more, "--device", device)


def succeeded(done):
    assert done.status == 0, done.err
    return done.out


def test_a_built_engine_runs_to_the_right_outputs(call):
    succeeded(call(f"build dense.onnx -o new.engine --precision fp32 --effort 0 {PROFILE}"))
    shown = succeeded(call("run new.engine --input x=x.npy --input shift=shift.npy -o out.npz"))
    assert_close(dict(np.load("out.npz")), reference(DENSE, INPUTS))
    assert "3x4" in shown
    assert tactica.load("new.engine").profiles[0].shapes["x"] == ((1, 8), (4, 8), (16, 8))


def test_an_engine_with_one_input_takes_a_bare_array(engine_bytes, device):
    engine = tactica.build(model("(float[N] x) => (float[N] y) { y = Neg(x) }"), device=device, effort=0)
    np.testing.assert_array_equal(engine.run(INPUTS["shift"])["y"], -INPUTS["shift"])
    with pytest.raises(tactica.Error, match="by name"):
        tactica.load(engine_bytes, device).run(INPUTS["x"])


def test_a_build_shows_its_progress_and_a_summary(call):
    done = call(f"build dense.onnx --effort 0 {PROFILE}")
    rows = dict(line.split("  ", 1) for line in succeeded(done).splitlines()[1:])
    assert done.out.startswith("Built dense.engine")
    assert "Compiling kernels" in done.err
    assert "from 3 nodes" in rows["Steps"]
    assert "1 matmul" in rows["Steps"]
    assert rows["Passed over"].strip() == "none"
    assert {"Device", "Kernels", "Fusions", "Tactics", "Memory", "Fallbacks"} <= set(rows)


def test_a_build_can_be_quiet_or_speak_json(call):
    assert succeeded(call(f"build dense.onnx --effort 0 -q {PROFILE}")) == ""
    report = json.loads(succeeded(call(f"build dense.onnx --effort 0 --json {PROFILE}")))
    assert (report["nodes"], report["engine_bytes"]) == (3, os.path.getsize("dense.engine"))


def test_each_build_option_reaches_the_library(call, device, monkeypatch):
    def stop(model, **keywords):
        given.update(keywords)
        raise tactica.Error("far enough")

    given = {}
    monkeypatch.setattr(tactica, "build", stop)
    np.savez("sample", **INPUTS)
    done = call(
        "build dense.onnx --precision INT8 --workspace 1K --effort 2 --timing-cache times --pin a=b=FP32 --pin c*=bf16"
        " --opt-values k:3 --max-values k:9 --sample-inputs sample.npz --target sm_87,cpu --target sm_75"
        " --calibration . --calibration-method entropy --calibration-cache ranges -q"
    )
    assert "far enough" in done.err
    (sample,) = given.pop("sample_inputs")
    assert_close(sample, INPUTS, 0)
    assert given == {
        "device": device,
        "progress": None,
        "dump": None,
        "precision": "int8",
        "workspace": 1024,
        "effort": 2,
        "timing_cache": "times",
        "pins": {"a=b": "fp32", "c*": "bf16"},
        "value_ranges": {"k": ((3,), (3,), (9,))},
        "targets": ["sm_87", "cpu", "sm_75"],
        "calibration": tactica.Calibration(".", "entropy", cache="ranges"),
    }


def test_a_calibrated_build_says_what_it_cost(call):
    os.mkdir("samples")
    np.savez("samples/first", **INPUTS)
    line = f"build dense.onnx --effort 0 --precision int8 --calibration samples {PROFILE}"
    assert "Calibration" in succeeded(call(line))
    assert json.loads(succeeded(call(f"{line} --json")))["calibration"]["method"] == "minmax"
    succeeded(call(f"build dense.onnx {PROFILE}"))
    assert "int8 and fp8, not 'tf32'" in call("refit dense.engine dense.onnx --calibration samples").err


def test_no_workspace_at_all_is_enough(call):
    made, photo = demo.detector(), {"images": noise(2, 3, 32, 48)}
    onnx.save(made, "detector.onnx")
    np.savez("photo", **photo)
    profile = "--min images:1x3x16x16 --opt images:1x3x64x64 --max images:2x3x96x96"
    succeeded(call(f"build detector.onnx --workspace 0 --precision fp32 --effort 0 {profile}"))
    succeeded(call("run detector.engine -i photo.npz -o out.npz"))
    assert_close(dict(np.load("out.npz")), reference(made, photo))


def test_random_inputs_follow_the_seed_and_the_shape(call):
    def described(options):
        return json.loads(succeeded(call(f"run dense.engine --random --json {options}")))["outputs"][0]

    assert described("")["shape"] == [4, 4]
    assert described("--shape x:9x8")["shape"] == [9, 4]
    assert described("--seed 1") == described("--seed 1") != described("--seed 2")


def test_arrays_are_read_in_any_order_of_bytes_and_axes(call):
    np.savez_compressed("both", x=np.asfortranarray(INPUTS["x"]), shift=INPUTS["shift"].astype(">f4"))
    succeeded(call("run dense.engine -i both.npz -o out.npz"))
    assert_close(dict(np.load("out.npz")), reference(DENSE, INPUTS))


def test_names_from_a_model_stay_text(call):
    odd = "in:0=[red]\x1b[2J"
    made = model("(float[N] x) => (float[N] file) { file = Neg(x) }")
    made.graph.input[0].name = made.graph.node[0].input[0] = made.graph.node[0].name = odd
    onnx.save(made, "odd.onnx")
    shown = succeeded(call("build odd.onnx --effort 0 --opt", f"{odd}:4"))
    assert "in:0=[red]\\x1b[2J" in shown
    assert "\x1b" not in shown
    succeeded(call("run odd.engine -o out.npz -i", f"{odd}=shift.npy"))
    np.testing.assert_array_equal(np.load("out.npz")["file"], -INPUTS["shift"])


RUN = "run dense.engine -o out.npz -i shift=shift.npy"
BUILD = "build dense.onnx -o out.engine --effort 0"
# The call, its exit status, and what its message must hold.
REFUSED = [
    ("build absent.onnx", 1, ["absent.onnx"]),
    ("build x.npy", 1, ["x.npy", "ONNX"]),
    ("build dense.engine", 1, ["is an engine already"]),
    ("build dense.onnx -o dense.onnx", 2, ["also a file that this command reads"]),
    ("build dense.onnx -o absent/out.engine", 1, ["no folder 'absent'"]),
    ("build dense.onnx -o .", 2, ["names a folder"]),
    (f"{BUILD} --opt 4x8", 2, ["--opt", "'4x8'", "NAME:DIMS"]),
    (f"{BUILD} --opt x:4x8,2", 2, ["--opt", "'4x8' is not a whole number"]),
    (f"{BUILD} --opt x:[4,8", 2, ["--opt", "'[4'"]),
    (f"{BUILD} --opt x:4xeight", 2, ["'eight' is not a whole number"]),
    (f"{BUILD} --opt x:-1x8", 2, ["cannot be negative"]),
    (f"{BUILD} --max x:4x8", 2, ["'x' has --max alone"]),
    (f"{BUILD} --opt images:4x8", 1, ["'images'", "'x'"]),
    (f"{BUILD} --opt x:4x8x2", 1, ["'x'", "3 dims", "?x8"]),
    (f"{BUILD} --opt x:4x9", 1, ["'x'", "9", "8"]),
    (f"{BUILD} --min x:8x8 --opt x:4x8", 1, ["'x'", "8", "4"]),
    (f"{BUILD} --precision fp17", 2, ["'fp17'", "fp16"]),
    (f"{BUILD} --workspace lots", 2, ["'lots'", "256M"]),
    (f"{BUILD} --pin dense", 2, ["--pin", "NODES=TYPE"]),
    (f"{BUILD} --pin sparse=fp32", 1, ["'sparse'"]),
    (f"{BUILD} --sample-inputs x.npy", 2, ["x.npy", "numpy.savez"]),
    (f"{BUILD} --precision int8 --calibration-method entropy", 2, ["--calibration FOLDER"]),
    (f"{BUILD} --precision int8 --calibration . --calibration-method best", 2, ["'best'", "minmax"]),
    (f"{BUILD} --precision int8 --calibration absent", 1, ["absent"]),
    (f"{BUILD} --plugin absent.py", 1, ["absent.py"]),
    ("run absent.engine", 1, ["absent.engine"]),
    ("run dense.onnx", 1, ["dense.onnx", "build"]),
    ("run cut.engine", 1, ["cut.engine"]),
    (RUN, 1, ["'x'", "missing", "--input x=FILE.npy"]),
    (f"{RUN} -i x=absent.npy", 1, ["absent.npy"]),
    (f"{RUN} -i x=dense.onnx", 1, ["not a .npy or .npz file"]),
    (f"{RUN} -i x=cut.npy", 1, ["cut.npy", "cut short"]),
    (f"{RUN} -i x=objects.npy", 1, ["Python objects"]),
    (f"{RUN} -i x.npy", 2, ["does not say which input"]),
    (f"{RUN} -i images=x.npy", 1, ["'images'", "'x' (float32 ?x8)"]),
    (f"{RUN} -i x=double.npy", 1, ["'x'", "float64", "float32"]),
    (f"{RUN} -i x=shift.npy", 1, ["'x'", "4", "?x8"]),
    (f"{RUN} -i x=long.npy", 1, ["'x'", "17", "16"]),
    (f"{RUN} -i x=x.npy -o x.npy", 2, ["also a file that this command reads"]),
    (f"{RUN} -i x=x.npy -o out.npy", 2, ["one array", ".npz"]),
    ("bench absent.onnx", 1, ["absent.onnx"]),
    ("bench dense.engine --shape x:17x8", 1, ["'x'", "17", "16"]),
    ("bench dense.engine --shape y:4x4", 1, ["'y'", "'x'"]),
    ("bench dense.engine --shape x:4x8 -i x=x.npy", 1, ["3x8", "4x8"]),
    ("bench dense.engine --precision fp16", 2, ["--precision is for building"]),
    ("bench dense.engine --duration nan", 2, ["--duration"]),
    ("bench dense.engine --iterations 0", 2, ["--iterations"]),
]


@pytest.mark.parametrize(("line", "status", "words"), REFUSED, ids=[line for line, _, _ in REFUSED])
def test_a_bad_call_gets_one_message_and_changes_no_file(line, status, words, call, tmp_path):
    np.save("double", INPUTS["x"].astype(np.float64))
    np.save("long", noise(17, 8))
    np.save("objects", np.array([{}]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    (tmp_path / "cut.engine").write_bytes((tmp_path / "dense.engine").read_bytes()[:-5])
    (tmp_path / "out.npz").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = call(line)
    (message,) = (line for line in done.err.splitlines() if line.startswith("error: "))
    assert (done.status, done.out) == (status, "")
    assert [word for word in words if word not in message] == [], message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_another_tools_engine_is_not_overwritten_unasked(call, tmp_path):
    (tmp_path / "dense.engine").write_bytes(b"ftrt" + bytes(64))
    assert call("build dense.onnx").status == 2
    assert (tmp_path / "dense.engine").read_bytes().startswith(b"ftrt")


@pytest.mark.parametrize("subject", ["dense.engine", "dense.onnx --effort 0"])
def test_bench_gives_latency_throughput_and_memory(subject, call):
    result = json.loads(succeeded(call(f"bench {subject} --shape x:7x8 --json {BRIEFLY}")))
    latency = [result["latency_ms"][key] for key in ("min", "median", "p90", "p95", "p99", "max")]
    assert latency == sorted(latency)
    assert min(latency[0], result["runs_per_second"]) > 0
    assert (result["runs"], result["shapes"]["x"]) == (5, [7, 8])
    assert result["weight_bytes"] >= 8 * 4 * 2
    assert result["io_bytes"] == 4 * (7 * 8 + 4 + 7 * 4) + 8 * 7
    assert (result["build_seconds"] is None) == (subject == "dense.engine")


@pytest.mark.parametrize(("option", "shape"), [("", [1, 128]), ("--shape ids:3x5", [3, 5]), ("--opt mask:2x7", [2, 7])])
def test_bench_says_which_shapes_it_guessed(option, shape, call):
    onnx.save(model("(int64[B,S] ids, int64[B,S] mask) => (int64[B,S] y) { y = Mul(ids, mask) }"), "masked.onnx")
    done = call(f"bench masked.onnx --effort 0 --json {BRIEFLY} {option}")
    assert json.loads(succeeded(done))["shapes"] == {"ids": shape, "mask": shape}
    (warning,) = (line for line in done.err.splitlines() if line.startswith("warning"))
    assert f":{shape[0]}x{shape[1]}" in warning


@pytest.mark.parametrize("subject", ["dense.engine", "dense.onnx --effort 0"])
def test_bench_has_a_row_for_each_shape(subject, call):
    line = f"bench {subject} --shape x:1,8 --shape x:[16,8] {BRIEFLY}"
    results = json.loads(succeeded(call(f"{line} --json")))["results"]
    assert [(one["shapes"]["x"], one["io_bytes"]) for one in results] == [([n, 8], 56 * n + 16) for n in (1, 16)]
    _, header, *rows = succeeded(call(line)).splitlines()
    assert "Median ms" in header
    assert [row.split()[0] for row in rows] == ["x:1x8,shift:4", "x:16x8,shift:4"]


def test_help_lists_the_commands_without_importing_them():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tactica", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tactica.cli.main" in imported
    assert imported.isdisjoint({"numpy", "onnx", "rich.console", "tactica.api"})
    assert re.search(r"build +Build an engine.*refit +Give an engine", done.stdout, re.DOTALL)


def test_a_profile_has_each_steps_nodes_and_floor(call):
    line = f"bench dense.engine --shape x:16x8 --profile --peak-tflops 1e-6 --peak-bandwidth 1e-3 {BRIEFLY}"
    steps = {step["name"]: step for step in json.loads(succeeded(call(f"{line} --json")))["steps"]}
    product, pick = steps["dense"], steps["pick"]
    assert (product["nodes"], pick["nodes"]) == (["dense", "bias"], ["pick"])
    assert (product["flops"], product["bound"]) == (2 * 16 * 8 * 4, "compute")
    assert (pick["bytes"], pick["bound"]) == (16 * 4 * 4 + 16 * 8, "memory")
    assert (product["floor_ms"], pick["floor_ms"]) == pytest.approx((1.024, 0.384))
    assert "dense +1" in succeeded(call(line))


def test_a_profile_measures_the_devices_own_rates(call):
    result = json.loads(succeeded(call(f"bench dense.engine --profile --json {BRIEFLY}")))
    sizes, times = zip(*result["rates"]["copies"], strict=True)
    assert (list(sizes), list(times)) == (sorted(sizes), sorted(times))
    assert {(step["bound"], step["floor_ms"]) for step in result["steps"]} == {("launch", times[0])}


@pytest.mark.parametrize(
    ("flops", "traffic", "floor"),
    [(0, 10, (1, "launch")), (0, 600, (3, "memory")), (0, 2200, (10, "memory")), (4000, 600, (4, "compute"))],
)
def test_a_floor_is_the_longer_of_the_arithmetic_and_a_copy_of_that_size(flops, traffic, floor):
    assert Rates(1e6, ((100, 1.0), (1100, 5.0))).floor(flops, traffic) == floor
    assert Rates(1e6, copies_at(5e9)).bytes_per_second == pytest.approx(5e9)


def test_percentiles_are_those_of_the_samples():
    assert Latency.of(range(100, -1, -1)) == Latency(min=0, median=50, mean=50, p90=90, p95=95, p99=99, max=100)


@pytest.mark.parametrize(
    "text",
    [
        *("a:1x3,b:2", " a : 1 X 3 , b:2, ", "'a':1\u00d73,'b':2", '"a:1x3,b:2"', "a:1,3,b:2", "a:1, 3; b:2"),
        *("a:[1,3],b:[2]", "a:[1, 3] b:[2]", "a:(1, 3), b:(2,)", "a=1*3,b=2", "a:[1x3],b:2"),
    ],
)
def test_shapes_are_read_as_people_type_them(text):
    assert parse_profiles(None, text, None) == [{"a": ((1, 3),) * 3, "b": ((2,),) * 3}]


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("input:0:1,3,0:4", {"input:0": (1, 3), "0": (4,)}),
        ("a:1,2,'b,c:d':[3]", {"a": (1, 2), "b,c:d": (3,)}),
        ("a[0]:[],b (old):scalar", {"a[0]": (), "b (old)": ()}),
    ],
)
def test_commas_and_colons_in_names_are_told_from_those_between_dims(text, shapes):
    assert parse_shapes(text) == shapes


def test_naming_an_input_again_makes_another_profile():
    assert parse_profiles("a:1", ["a:2", "a:20"], "a:4,a:40") == [
        {"a": ((1,), (2,), (4,))},
        {"a": ((1,), (20,), (40,))},
    ]


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("4096", 4096), ("256M", 256 << 20), ("1.5 GiB", 3 << 29)])
def test_sizes_count_in_powers_of_1024(text, size):
    assert parse_size(text, "--workspace") == size
