import itertools

import numpy as np
import pytest
from small import needs_nvrtc
from support import check, model, noise

import tactica
from tactica.compiler import waves
from tactica.plan import codec
from tactica.runtime import engine_file

BRANCHES = """(float[N,32,12,12] x) => (float[N,32,12,12] y) {
    t = Tanh(x) a = Conv(t, u) b0 = Conv(t, v) b = Conv<pads=[1,1,1,1]>(b0, w)
    c0 = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(t) c = Conv(c0, u) all = Concat<axis=1>(a, b, c)
    long0 = Conv(all, mix) long = Conv(long0, u) short = Conv(all, other) s = Add(long, short) y = Conv(s, v) }"""


def branches():
    shapes = {
        "u": (32, 32, 1, 1),
        "v": (32, 32, 1, 1),
        "w": (32, 32, 3, 3),
        "mix": (32, 96, 1, 1),
        "other": (32, 96, 1, 1),
    }
    return model(BRANCHES, {name: noise(*shape, seed=at) / 12 for at, (name, shape) in enumerate(shapes.items())})


def segment_for(target):
    profile = {"x": [(n, 32, 12, 12) for n in (0, 2, 4)]}
    engine = tactica.build(branches(), [profile], "cpu", "fp16", effort=0, targets=[target])
    contents = engine_file.read(engine.to_bytes())
    _, (plan,) = codec.decode(contents.targets[1]["plans"], contents.blobs)
    return plan.body.items[0]


@needs_nvrtc
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_branches_and_a_shortcut_share_waves(target):
    steps = segment_for(target).steps
    assert [step.overlaps for step in steps] == [False, False, True, True, True, False, True, False, True, False, False]
    assert steps[4].kind == "faintcheck"


@needs_nvrtc
def test_buffers_live_through_their_waves():
    segment = segment_for("sm_90")
    lives = {buffer: (first, last) for buffer, first, last in segment.lifetimes}
    for (at, before), (_, step) in itertools.pairwise(enumerate(segment.steps)):
        for buffer in {*before.buffers, *step.buffers} & lives.keys() if step.overlaps else ():
            assert lives[buffer][0] <= at < lives[buffer][1]


@pytest.mark.gpu
def test_waves_give_the_bits_of_single_steps(monkeypatch):
    runs = [{"x": noise(n, 32, 12, 12, seed=n)} for n in (2, 2, 2, 64, 64, 1)]
    together = check(branches(), *runs, device="cuda", precision="fp16", tolerance=1e-2)
    monkeypatch.setattr(waves, "_MAX_WIDTH", 1)
    alone = tactica.build(branches(), device="cuda", precision="fp16", effort=0)
    for inputs in runs:
        np.testing.assert_array_equal(together.run(inputs)["y"], alone.run(inputs)["y"])
