"""The host's threads, under Ctrl-C and at the end of the program."""

import signal
import subprocess
import sys
import threading
import time

import pytest
from support import model

from tactica.runtime import threads


@pytest.mark.skipif(sys.platform == "win32", reason="it signals one thread")
def test_ctrl_c_is_raised_only_once_every_helper_has_ended():
    main, helping, ended = threading.current_thread(), threading.Event(), []

    def work():
        if threading.current_thread() is main:
            assert helping.wait(30)
            return
        helping.set()
        for _ in range(2):
            time.sleep(0.1)
            signal.pthread_kill(main.ident, signal.SIGINT)
        time.sleep(0.1)
        ended.append(True)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.call_each(work, [(), ()])
        assert ended == [True]
    finally:
        signal.signal(signal.SIGINT, usual)


def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(threads, "_pool", lambda process: threads._Pool())
    done = []
    threads.call_each(done.append, [(1,), (2,), (3,)])
    with threads.Workers(2) as workers:
        assert (done, list(workers.map(abs, [-1, -2]))) == ([1, 2, 3], [1, 2])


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
