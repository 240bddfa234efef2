"""Kills, full disks, spoiled caches, Ctrl-C, a lack of memory and many threads: nothing is lost."""

import contextlib
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import small
from support import assert_close, model, noise, reference

import tactica
from tactica.autotune.timing_cache import TimingCache, read
from tactica.report import BuildReport
from tactica.runtime import cache, engine_file
from tactica.runtime.discovery import open_device

X = noise(5, 16)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


def python(script, *arguments, **settings):
    """A process of its own, in a session of its own, that has `small` and `tactica`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | settings
    # A shell's background job ignores Ctrl-C, and so would its children.
    prelude = "import os, signal, sys, small, tactica\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TACTICA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old.engine").write_bytes((small.FIXTURES / "format-1.tactica").read_bytes())
    return path


@on_linux
def test_a_kill_during_a_save_leaves_the_old_file_whole(old):
    before = old.read_bytes()
    script = """
from tactica.runtime import engine_file
def dying(contents, pieces=engine_file.pieces):
    yield from [*pieces(contents)[:3], bytes(1 << 16)]
    os.kill(os.getpid(), 9)
engine = small.build()
engine_file.pieces = dying
engine.save(sys.argv[1])
"""
    with python(script, old) as child:
        assert child.wait() == -signal.SIGKILL
    assert old.read_bytes() == before
    (left,) = old.parent.glob(".*.partial")
    os.utime(left, (0, 0))
    old.chmod(0o640)
    small.build().save(old)
    assert (list(old.parent.iterdir()), old.stat().st_mode & 0o777) == ([old], 0o640)


@on_linux
def test_a_full_disk_during_a_save_leaves_the_old_file_whole(old):
    import resource

    before, engine, limits = old.read_bytes(), small.build(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(tactica.EngineFileError, match=r"old\.engine': File too large.*unchanged"):
            engine.save(old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (old.read_bytes(), list(old.parent.iterdir())) == (before, [old])


def without_plans(engine):
    contents = engine_file.read(engine.to_bytes())
    contents.targets.clear()
    return b"".join(engine_file.pieces(contents))


def test_a_corrupt_cache_is_set_aside_and_made_again(folder, device, caplog):
    bare = without_plans(small.build(device, effort=1))
    tactica.load(bare, device)
    entries = [entry for entry in cache.entries() if entry.nbytes]
    assert {entry.kind for entry in entries} == set(cache.KINDS)
    for entry in entries:
        entry.path.write_bytes(entry.path.read_bytes()[: entry.nbytes // 2])
    engine = tactica.load(bare, device)
    assert_close(engine.run({"x": X}), small.expected(X))
    assert engine.report.timed > 0
    assert {entry.kind for entry in cache.entries() if entry.path.suffix == ".corrupt"} == set(cache.KINDS)
    assert "set aside as 'timings.json.corrupt'" in caplog.text
    assert tactica.load(bare, device).report is None
    assert small.build(device, effort=1).report.timed == 0


def test_a_file_that_is_no_timing_cache_is_left_alone(tmp_path):
    (path := tmp_path / "notes.json").write_text('{"mine": 1}')
    timings = TimingCache(path, report := BuildReport())
    timings.record("problem", "tactic", 1.0)
    timings.save()
    assert (path.read_text(), list(tmp_path.iterdir())) == ('{"mine": 1}', [path])
    assert "notes.json' is not a timing cache" in report.fallbacks[0]


def test_a_home_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, device, caplog):
    (home := tmp_path / "home").touch()  # A file, since root may write in any folder.
    for name in ("TACTICA_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home))
    engine = tactica.load(without_plans(small.build(device, effort=1)), device)
    assert_close(engine.run({"x": X}), small.expected(X))
    assert engine.report.timed > 0
    assert "TACTICA_CACHE names another" in caplog.text


def test_concurrent_builds_share_one_cache(folder, device):
    script = """
from tactica.autotune.timing_cache import TimingCache
rows = int(sys.argv[1])
engine = small.build(sys.argv[2], effort=1, profiles=[{"x": ((1, 16), (rows, 16), (64, 16))}])
assert not engine.report.passed_over and not any("cache" in line for line in engine.report.fallbacks)
x = small.np.ones((3, 16), "float32")
assert small.np.allclose(engine.run({"x": x})["y"], small.expected(x)["y"], atol=1e-5)
for turn in range(150):
    timings = TimingCache(None, engine.report)
    timings.record(f"{rows} {turn}", "tactic", 1.0)
    timings.save()
"""
    for child in [python(script, rows, device) for rows in (2, 4, 8)]:
        complaints = child.communicate()[1]
        assert child.returncode == 0, complaints
    assert len([problem for problem in read(folder / "timings.json") if " " in problem]) == 450
    assert small.build(device, effort=1).report.timed == 0


def fill(folder, count, nbytes):
    (folder / "kernels").mkdir(parents=True)
    paths = [folder / "kernels" / f"{number:040x}" for number in range(count)]
    for age, path in enumerate(paths):
        path.write_bytes(bytes(nbytes))
        os.utime(path, (1e6 - age, 1e6 - age))
    return paths


def test_the_cache_drops_what_was_used_longest_ago_to_keep_its_limit(folder, monkeypatch):
    paths = fill(folder, 20, 10_000)
    monkeypatch.setenv("TACTICA_CACHE_LIMIT", "100K")
    small.build()
    assert 80_000 < sum(entry.nbytes for entry in cache.entries()) <= 100 << 10
    remain = [path.exists() for path in paths]
    assert remain == sorted(remain, reverse=True)
    assert len(cache.entries()) > sum(remain)


def test_the_cache_command_shows_and_clears_only_its_own(folder, cli):
    assert "holds 0 B, of at most 2.0 GiB" in cli("cache").out
    fill(folder, 3, 1024)
    (folder / "timings.json").write_bytes(bytes(1024))
    theirs = [folder / "notes.txt", folder / "kernels" / "mine.cu"]
    for path in theirs:
        path.write_text("the user's")
    shown = json.loads(cli("cache", "--json").out)
    assert (shown["folder"], shown["bytes"], shown["kernels"]) == (str(folder), 4096, {"files": 3, "bytes": 3072})
    assert "Cleared 4.0 KiB" in cli("cache", "--clear").out
    assert sorted(path for path in folder.rglob("*") if path.is_file()) == sorted(theirs)


def started_by(mark):
    """The live processes that have the mark in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path.parent.name] * (mark.encode() in path.read_bytes())
    return found


def interrupt(child, mark, stalled):
    """Press Ctrl-C once the build has stalled with a child process at work."""
    with child:
        while not stalled.exists():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.02)
        assert len(started_by(mark)) > 1
        os.killpg(child.pid, signal.SIGINT)
        assert child.communicate(timeout=100)[1].rstrip().endswith("KeyboardInterrupt")
    deadline = time.monotonic() + 20
    while started_by(mark) and time.monotonic() < deadline:  # A process that was killed takes a moment to go.
        time.sleep(0.02)
    assert started_by(mark) == []


@on_linux
def test_ctrl_c_while_tuning_leaves_no_child_and_keeps_the_timings_so_far(folder, tmp_path, device):
    script = """
import time
from support import model, noise
widths = range(8, 40, 8)
body = " ".join(f"t{b} = MatMul(t{a}, w{a})" for a, b in zip(widths, widths[1:]))
made = model(f"(float[4,8] t8) => (float[4,32] t32) {{ {body} }}", {f"w{n}": noise(n, n + 8) for n in widths[:-1]})
def progress(stage, done, total):
    if stage == "Timing tactics" and done == total:
        open(sys.argv[1], "w").close()
        time.sleep(200)
tactica.build(made, device=sys.argv[2], effort=1, progress=progress)
"""
    interrupt(
        python(script, tmp_path / "stalled", device, MARK=f"mark {folder}"), f"mark {folder}", tmp_path / "stalled"
    )
    assert read(folder / "timings.json")


@on_linux
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_ctrl_c_while_compiling_ends_the_compiler(folder, tmp_path):
    (compiler := tmp_path / "cc").write_text(
        '#!/bin/sh\nif [ -n "$STALL" ]; then : > "$STALL"; sleep 200; fi\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    script = "small.build(progress=lambda stage, *_: 'Compiling' in stage and os.environ.update(STALL=sys.argv[1]))"
    child = python(script, tmp_path / "stalled", CC=str(compiler), MARK=f"mark {folder}")
    interrupt(child, f"mark {folder}", tmp_path / "stalled")


def test_a_run_that_needs_too_much_memory_says_how_much_and_the_next_works(device):
    made = model(
        "(float[N,1] x) => (float[N,1] y) { t = Transpose(x)  s = MatMul(x, t)  r = Relu(s)  y = MatMul(r, x) }"
    )
    engine = tactica.build(made, device=device, precision="fp32", effort=0)
    for _ in range(2):
        assert_close(engine.run({"x": noise(9, 1)}), reference(made, {"x": noise(9, 1)}))
        with pytest.raises(tactica.DeviceError, match=r"out of memory: [0-9,]{19,} bytes are needed"):
            engine.run({"x": np.zeros((1 << 23, 1), np.float32)})


def test_a_build_that_needs_too_much_memory_says_how_much_and_the_next_works(device, monkeypatch):
    kind = type(open_device(device))
    allocate = kind.allocate
    with monkeypatch.context() as patch:
        patch.setattr(kind, "allocate", lambda self, nbytes: allocate(self, nbytes << 40 if nbytes >= 512 else nbytes))
        with pytest.raises(tactica.DeviceError, match=r"out of memory: [0-9,]+ bytes are needed"):
            small.build(device)
    assert_close(small.build(device).run({"x": X}), small.expected(X))


def test_eight_threads_run_one_engine_at_mixed_shapes(device):
    made = model(
        "(float[N,16] x, float[M,8] z) => (float[?,8] y) { p = MatMul(x, w)  s = Add(p, z)  y = Softmax(s) }",
        {"w": small.WEIGHTS},
    )
    engine = tactica.build(made, device=device, precision="fp32", effort=0)
    # Those that broadcast need a general plan, which all threads then want at once.
    calls = [{"x": noise(n, 16), "z": noise(m, 8)} for n, m in [(5, 1), (1, 1), (7, 7), (300, 300), (1, 33), (64, 64)]]
    wanted = [reference(made, inputs) for inputs in calls]

    def work(seed):
        order = [0, *np.random.default_rng(seed).integers(len(calls), size=100)]
        return [(which, engine.run(calls[which])) for which in order]

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(work, range(8)):
            for which, outputs in results:
                assert_close(outputs, wanted[which])
    assert len(engine._plan_set.loaded[0]) == 2


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@on_linux
def test_memory_stays_flat_over_100_000_runs_of_changing_shapes(device):
    made = model("(float[N,M] x) => (float[N,M] y) { m = ReduceMax(x)  y = Sub(x, m) }")
    context, data = tactica.build(made, device=device, effort=0).context(), noise(160 * 160)
    # One run in 16 has any of 25,600 shapes, far more than a context remembers.
    shapes = np.random.default_rng(0).integers(1, np.where(np.arange(100_000) % 16, 9, 161), (2, 100_000)).T.tolist()
    for turn, (rows, columns) in enumerate(shapes):
        x = data[: rows * columns].reshape(rows, columns)
        y = context.run({"x": x})["y"]
        if turn == 40_000:
            host, held = resident_bytes(), context.memory
    assert_close({"y": y}, {"y": x - x.max()})
    assert context.memory <= held
    assert resident_bytes() - host < 4 << 20
