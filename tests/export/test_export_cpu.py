"""An export for the CPU, under the address and undefined-behaviour sanitizers."""

import os
import re
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from decoding import CAPACITY, Reference, stateful, tokens
from projects import (
    MIXED_CALLS,
    ODD_NAME,
    SANITIZERS,
    Runner,
    build,
    cmake,
    export,
    mixed,
    mixed_call,
    mixed_engine,
    needs,
)
from support import assert_close, model, noise, reference

import tactica

BOTH = """cmake_minimum_required(VERSION 3.16)
project(both C CXX)
add_subdirectory(mixed)
add_subdirectory(decoder)
add_executable(client "${CLIENT}")
set_target_properties(client PROPERTIES CXX_STANDARD 11)
target_link_libraries(client tactica_mixed tactica_decoder pthread)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    needs("cmake", "cc", "c++")
    root, engine = tmp_path_factory.mktemp("both with space"), mixed_engine((1, 4), (5, 200))
    export(engine, root / "mixed")
    export(stateful("optimum", "cpu"), root / "decoder")
    (root / "CMakeLists.txt").write_text(BOTH)
    client = Path(__file__).with_name("client.cpp")
    build(root, root / "build", f"-DCLIENT={client}", f"-DCMAKE_CXX_FLAGS=-Wall {SANITIZERS}", flags=SANITIZERS)
    runners = {name: Runner([root / "build" / name / "run"]) for name in ("mixed", "decoder")}
    return SimpleNamespace(root=root, engine=engine, weights=root / "mixed" / "tactica_mixed.weights", **runners)


def test_it_gives_the_models_results(built, tmp_path):
    names = [spec.name for spec in built.engine.outputs]
    for call, got in zip(MIXED_CALLS, built.mixed.results(tmp_path, MIXED_CALLS, names), strict=True):
        assert_close(got, built.engine.run(call), 1e-5)
    assert_close(got, reference(mixed(), call), 1e-5)


def test_results_do_not_depend_on_the_threads(built, tmp_path):
    one, many = (Runner(built.mixed.command, {**os.environ, "TACTICA_THREADS": count}) for count in "15")
    assert_close(*(runner.results(tmp_path, MIXED_CALLS[2:3], ["y"])[0] for runner in (one, many)), 0)


@pytest.mark.parametrize(
    "change", [{"x": noise(201, 8)}, {"x": noise(3, 7)}, {"x": noise(3)}, {"extra": noise(2)}, {"picks": np.array([3])}]
)
def test_a_bad_call_gets_the_message_of_python(built, change, tmp_path):
    call = mixed_call(3) | change
    with pytest.raises(tactica.ShapeError) as raised:
        built.engine.run(call)
    assert built.mixed.failure(tmp_path, [call]).startswith(str(raised.value))


def test_values_out_of_range_and_a_lack_of_memory_are_named(built, tmp_path):
    assert "input 'count' holds -1 at position 0" in built.mixed.failure(tmp_path, [mixed_call(3, count=-1)])
    assert f"out of memory: {2**49} bytes" in built.mixed.failure(tmp_path, [mixed_call(3, count=2**47)])


def test_damaged_weights_are_refused(built, tmp_path):
    whole, path = built.weights.read_bytes(), tmp_path / "copy"
    assert "No such file" in built.mixed.failure(tmp_path, [], "--weights", path)
    assert "Is a directory" in built.mixed.failure(tmp_path, [], "--weights", tmp_path)
    for data, words in ((whole[:-1], "bytes, not"), (whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:], "checksum")):
        path.write_bytes(data)
        assert words in built.mixed.failure(tmp_path, [], "--weights", path)


def test_run_reads_npy_files_as_numpy_saves_them(built, tmp_path):
    call = mixed_call(3)
    plain, transposed = built.mixed.results(tmp_path, [call, {"x": np.asfortranarray(call["x"])}], ["y", ODD_NAME])
    assert_close(transposed, plain, 0)
    assert "takes float32" in built.mixed.failure(tmp_path, [{"x": np.ones((3, 8))}])
    assert "It has 'x', 'picks'" in built.mixed.failure(tmp_path, [{"z": np.ones(1)}])
    np.save(path := tmp_path / "cut.npy", call["x"])
    whole = path.read_bytes()
    for length, words in ((4, "no .npy file"), (30, "header is cut short"), (-1, "data is cut short")):
        path.write_bytes(whole[:length])
        assert words in built.mixed.failure(tmp_path, [], "--input", f"x={path}")


def test_bench_prints_a_latency(built, tmp_path):
    assert " calls: latency " in built.mixed.attempt(tmp_path, [mixed_call(1)], "--bench").stdout


def test_a_decoder_keeps_its_state_until_it_is_reset(built, tmp_path):
    calls, wanted = [], []
    for batch, counts in ((2, (3, 1, 1, 4)), (1, (CAPACITY - 1, 1))):
        by_hand = Reference("optimum", batch)
        for ids in (tokens(batch, count, seed) for seed, count in enumerate(counts)):
            calls.append(by_hand.inputs(ids) | ({} if by_hand.seen else {"reset": True}))
            wanted.append({"logits": by_hand.logits(ids)})
    for got, want in zip(built.decoder.results(tmp_path, calls, ["logits"]), wanted, strict=True):
        assert_close(got, want)
    assert f"would pass its capacity of {CAPACITY}" in built.decoder.failure(tmp_path, [*calls[4:], calls[-1]])
    assert "the state was begun with 2" in built.decoder.failure(tmp_path, [calls[0], calls[-1]])


def test_two_models_serve_one_cpp_program(built):
    command = built.root / "build" / "client", built.weights, built.root / "decoder" / "tactica_decoder.weights"
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout + ended.stderr) == (0, "")


def test_the_example_of_the_docs_compiles(cli, small, tmp_path):
    assert cli("export", small, "-o", tmp_path / "project", "--name", "model").status == 0
    example = re.search(r"```cpp\n(.*?)```", (Path(__file__).parents[2] / "docs" / "export.md").read_text(), re.DOTALL)
    command = *needs("c++"), "-fsyntax-only", "-I", tmp_path / "project" / "include", "-xc++", "-"
    subprocess.run(command, input=example[1], text=True, check=True)


def test_find_package_finds_it_once_installed(built, tmp_path):
    cmake("--install", built.root / "build", "--prefix", tmp_path / "prefix")
    (tmp_path / "main.c").write_text(
        "#include <tactica_mixed.h>\nint main(int count, char **words) { tactica_mixed_engine *engine;\n"
        "int status = tactica_mixed_load(words[1], 0, &engine); tactica_mixed_destroy_engine(engine); return status; }"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user C)\nfind_package(tactica_mixed REQUIRED)\n"
        "add_executable(main main.c)\ntarget_link_libraries(main tactica_mixed)"
    )
    build(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}", flags=SANITIZERS)
    weights = tmp_path / "prefix" / "share" / "tactica" / "tactica_mixed.weights"
    assert subprocess.call([tmp_path / "build" / "main", weights]) == 0


def test_an_optimized_build_sums_what_a_where_picks_from_short_rows(tmp_path):
    """The sanitizers keep the other builds from being vectorized."""
    needs("cmake", "cc")
    made = model(
        "(int32[N,3] a, int32[N,3] b) => (y) { above = Less(bar, b) w = Where(above, a, other) y = ReduceSum(w) }",
        {"bar": np.int32([2, 1, -3]), "other": np.int32(-2)},
    )
    export(tactica.build(made, dict.fromkeys("ab", ((1, 3), (64, 3), (64, 3))), "cpu"), tmp_path / "picks")
    build(tmp_path / "picks", tmp_path / "build", "-DCMAKE_BUILD_TYPE=Release")
    call = {"a": np.int32(9 * noise(64, 3)), "b": np.int32(9 * noise(64, 3, seed=1))}
    (got,) = Runner([tmp_path / "build" / "run"]).results(tmp_path, [call], ["y"])
    assert_close(got, reference(made, call), 0)


def test_it_runs_on_aarch64(tmp_path):
    compiler, qemu = needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    export(engine := mixed_engine((1, 200)), tmp_path / "mixed")
    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_C_COMPILER={compiler}"
    build(tmp_path / "mixed", tmp_path / "build", *cross, "-DCMAKE_BUILD_TYPE=Release")
    runner = Runner([qemu, "-L", "/usr/aarch64-linux-gnu", tmp_path / "build" / "run"])
    results = runner.results(tmp_path, MIXED_CALLS, [spec.name for spec in engine.outputs])
    for call, got in zip(MIXED_CALLS, results, strict=True):
        assert_close(got, engine.run(call), 1e-5)


@pytest.fixture
def small(tmp_path):
    tactica.build(model("(float[4] x) => (float[4] y) { y = Relu(x) }"), None, "cpu").save(tmp_path / "my net.engine")
    return tmp_path / "my net.engine"


def test_a_host_step_is_refused_by_name(cli, tmp_path):
    made = model("(float[2] x) => (string[2] y) { y = Cast <to = 8> (x) }")
    made.graph.node[0].name = "spell"
    tactica.build(made, None, "cpu").save(tmp_path / "text.engine")
    done = cli("export", tmp_path / "text.engine", "-o", tmp_path / "out")
    assert done.status == 1 and "node 'spell' runs as Python" in done.err
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_export_is_written_over(cli, small, tmp_path):
    assert [cli("export", small, "-o", tmp_path / "out").status for _ in range(2)] == [0, 0]
    assert (tmp_path / "out" / "include" / "tactica_my_net.h").exists()
    (tmp_path / "CMakeLists.txt").write_text("mine")
    assert "holds files that are no export" in cli("export", small, "-o", tmp_path).err
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"
    assert "cannot write to" in cli("export", small, "-o", small).err
    assert "ASCII letters" in cli("export", small, "-o", tmp_path / "out", "--name", "a)b").err
    assert "unknown target" in cli("export", small, "-o", tmp_path / "out", "--target", "jetson").err


def test_triton_refuses_state_and_never_replaces_a_model(cli, small, tmp_path):
    (tmp_path / "models" / "my_net").mkdir(parents=True)
    assert "already exists" in cli("export", small, "--triton-repository", tmp_path / "models").err
    stateful("optimum", "cpu").save(small)
    assert "with state cannot be served" in cli("export", small, "--triton-repository", tmp_path / "other").err
    assert cli("export", small).status == 2


def test_a_private_engine_gives_private_files(cli, small, tmp_path):
    small.chmod(0o600)
    assert cli("export", small, "-o", tmp_path / "out").status == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").rglob("*.*")} == {0o600}
