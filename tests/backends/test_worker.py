"""The child process that compiles or times for its parent."""

import subprocess

import pytest

from tactica.backends.worker import Worker, WorkerExited, WorkerLost

SERVING = "import os\nfrom tactica.backends.worker import serve\nserve(eval)"


@pytest.fixture
def start(tmp_path, monkeypatch):
    def started(code):
        (tmp_path / "child.py").write_text(code)
        workers.append(Worker("child"))
        return workers[-1]

    workers = []
    monkeypatch.syspath_prepend(tmp_path)
    yield started
    for worker in workers:
        worker.close()


def test_the_time_limit_covers_a_request_that_the_child_never_reads(start):
    with pytest.raises(WorkerLost, match="it hung"):
        start("import time; time.sleep(600)").ask(bytes(1 << 22), 0.2)


def test_the_childs_standard_input_is_not_the_pipe_of_requests(start):
    assert start(SERVING).ask("__import__('os').read(0, 1)", 30) == b""


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(1, WorkerExited, "exit status 1"), (3, WorkerLost, "exit status 3"), (0xC0000005, WorkerLost, "0xc0000005")],
)
def test_the_exit_codes_of_crashes_on_windows_are_no_clean_exits(start, monkeypatch, status, kind, words):
    wait = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", lambda process, seconds: wait(process, seconds) or status)
    with pytest.raises(WorkerLost, match=words) as lost:
        start("").ask(None, 30)
    assert lost.type is kind
