import asyncio
import threading

import numpy as np
from support import model

import tactica
from tactica.serving import worker
from tactica.serving.batching import Runner

COUNTING = """(int64 trips, float[1] x) => (float[1] y) {
    y = Loop(trips, "", x) <body = step (int64 i, bool going, float[1] a) => (bool on, float[1] b) {
        on = Identity(going)  b = Add(a, x) }> }"""


def test_run_that_outlives_its_time_is_stopped_and_the_next_is_answered(device):
    runner, gave_up = Runner(tactica.build(model(COUNTING), device=device, effort=0)), threading.Event()
    short, endless = ([{"trips": np.array(trips), "x": np.ones(1, "f")}] for trips in (2, 2**40))
    runner.run(short)

    async def scenario():
        thread = worker.Worker(1, gave_up.set)
        return await asyncio.gather(thread.run(runner.run, endless), thread.run(runner.run, short))

    stopped, (answered,) = asyncio.run(scenario())
    assert stopped is None and answered.outputs["y"].tolist() == [3]


def test_run_that_cannot_be_interrupted_gives_the_replica_up(monkeypatch):
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0.01)
    kernel = threading.Lock()
    kernel.acquire()
    assert asyncio.run(worker.Worker(0.01, give_up=kernel.release).run(kernel.acquire, True, 60)) is None
    assert kernel.locked()
