"""The host's threads, under Ctrl-C and at the end of the program."""

import ctypes
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import model

from tactica.backends.cpu.compiler import find_compiler
from tactica.runtime import threads

KERNEL = """
int usleep(unsigned);
EXPORT void count(char *const *buffers, const i64 *parameters, i32 *flag, i64 begin, i64 end) {
  if (*parameters) usleep(*parameters * (1 + begin));
  for (i64 task = begin; task < end; ++task) ++((i64 *)*buffers)[task];
}
"""


@pytest.fixture
def count(tmp_path):
    """Adds one to each element, as a task each, on a pool of three."""
    if sys.platform == "win32" or not (compiler := find_compiler()):
        pytest.skip("needs a C compiler and POSIX")
    (tmp_path / "count.so").write_bytes(compiler.build(KERNEL).blob)
    library, pool = ctypes.CDLL(str(tmp_path / "count.so")), threads.ThreadPool()

    def run(counts, parts, microseconds=0):
        buffers, parameters = (ctypes.c_uint64 * 1)(counts.ctypes.data), (ctypes.c_int64 * 1)(microseconds)
        pool.run(library, 3, library.count, buffers, parameters, None, *map(ctypes.c_int64, (len(counts), parts)))

    return run


def test_each_task_is_done_once_whoever_else_calls(count):
    def call_often(size):
        counts = np.zeros(size, np.int64)
        for turn in range(500):
            count(counts, 1 + turn % 7)
            assert (counts == turn + 1).all()
        return counts[0]

    with threads.Workers(3) as workers:
        assert list(workers.map(call_often, (7, 1000, 50_000))) == [500] * 3


def test_ctrl_c_is_raised_only_once_every_helper_has_ended(count):
    counts, usual = np.zeros(3, np.int64), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            count(counts, 3, 200_000)
        assert counts.tolist() == [1, 1, 1]
    finally:
        signal.signal(signal.SIGINT, usual)


def test_work_is_done_where_no_thread_can_start(count, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    counts = np.zeros(5, np.int64)
    count(counts, 3)
    with threads.Workers(2) as workers:
        assert (counts.tolist(), list(workers.map(abs, [-1, -2]))) == ([1] * 5, [1, 2])


def test_a_thread_builds_and_runs_after_the_main_one_has_returned(device, monkeypatch):
    script = """
import sys, threading, numpy, tactica
def work():
    threading.main_thread().join()
    engine = tactica.build(sys.stdin.buffer.read(), device=sys.argv[1], effort=0)
    print(engine.run({"x": numpy.zeros(1_000_000, "f")})["y"][-1])
threading.Thread(target=work).start()
"""
    monkeypatch.setenv("TACTICA_THREADS", "2")
    made = model("(float[N] x) => (float[N] y) { y = Sigmoid(x) }").SerializeToString()
    ended = subprocess.run([sys.executable, "-c", script, device], input=made, capture_output=True, check=False)
    assert ended.stdout.strip() == b"0.5", ended.stderr.decode()
