"""A build names the steps that lose much time. The times here are made up, so nothing is timed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest
from support import model, noise

import tactica
from tactica.compiler import pipeline
from tactica.compiler.slow_steps import Roofline, roofline
from tactica.report import Cause
from tactica.runtime.discovery import open_device

CHAIN = model(
    '(float[64,64] x) => (float[64,64] y) { ["one"] a = MatMul(x, u)  ["two"] b = MatMul(a, v)  ["three"] y = MatMul(b, w) }',  # noqa: E501
    {name: noise(64, 64, seed=at) for at, name in enumerate("uvw")},
)


@pytest.fixture
def times(monkeypatch):
    """Seconds by node, for a device on which each product's floor is one second."""

    def summarize(self, plan, *rest, real=pipeline.Pipeline._summarize):
        def timed(step):
            seconds = given.get(step.nodes[0]) if step.nodes else None
            tactics = (replace(one, timings=((one.name, seconds),) if seconds else ()) for one in step.tactics)
            return replace(step, tactics=tuple(tactics))

        items = tuple(replace(segment, steps=tuple(map(timed, segment.steps))) for segment in plan.body.items)
        real(self, replace(plan, body=replace(plan.body, items=items), tuned_on="a device"), *rest)

    given = {}
    monkeypatch.setattr(pipeline.Pipeline, "_summarize", summarize)
    monkeypatch.setattr(pipeline, "roofline", lambda *_: Roofline({32: 2 * 64**3}, bandwidth=1e15, launch=1e-9))
    return given


@pytest.mark.parametrize(
    ("seconds", "named"),
    [
        ({"one": 4, "two": 4, "three": 4}, []),
        ({"one": 6, "two": 20}, ["two", "one"]),
        ({"one": 6, "two": 100, "three": 2}, ["two"]),
    ],
)
def test_a_step_is_named_for_a_tenth_of_the_time_at_five_times_its_floor(times, seconds, named):
    times.update(seconds)
    found = tactica.build(CHAIN, device="cpu").report.slow_steps
    assert [(entry.node, entry.cause) for entry in found] == [(node, Cause.SLOW_STEP) for node in named]


def test_the_summary_shows_it(times, cli, tmp_path):
    times.update(two=8)
    onnx.save(CHAIN, tmp_path / "m.onnx")
    (row,) = (line for line in cli("build", tmp_path / "m.onnx", "--device", "cpu").out.splitlines() if "Slow" in line)
    assert "'two' (matmul" in row and "80% of the time, and 8 times its floor" in row
    assert len(json.loads(cli("build", tmp_path / "m.onnx", "--device", "cpu", "--json").out)["slow_steps"]) == 1


def test_an_h100s_clocks_give_the_rates_that_it_reaches():
    facts = {"MULTIPROCESSOR_COUNT": 132, "CLOCK_RATE": 1_980_000}
    facts |= {"GLOBAL_MEMORY_BUS_WIDTH": 5120, "MEMORY_CLOCK_RATE": 2_619_000}
    found = roofline(SimpleNamespace(shares_host_memory=False, capability=90, attribute=facts.get), tf32=True)
    assert (found.flops[16], found.flops[32], found.bandwidth) == pytest.approx((800e12, 400e12, 3e12), rel=0.01)


@pytest.mark.gpu
def test_this_cards_clocks_can_be_read():
    found = roofline(open_device("cuda"), tf32=True)
    assert 1e12 < found.flops[16] < 1e16 and 1e10 < found.bandwidth < 2e13
