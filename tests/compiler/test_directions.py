"""Long steps take turns to go forward and backward, which changes no result."""

import numpy as np
import pytest
from small import needs_nvrtc
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cuda import emitter
from tactica.compiler import directions
from tactica.plan import codec
from tactica.plan.launches import Integer
from tactica.runtime import engine_file

LAYERS = """c = Conv<pads=[1,1,1,1]>(x, u) r = Relu(c) d = Conv<pads=[1,1,1,1], group=32>(r, v)
    p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d) e = Conv(p, w) t = Reshape(e, heads)
    k = Transpose<perm=[0,1,3,2]>(t) s = MatMul(k, t) a = Softmax(s) o = MatMul(a, k) y = Softmax(o)"""
WEIGHTS = {"u": noise(32, 32, 3, 3) / 17, "v": noise(32, 1, 3, 3) / 3, "w": noise(32, 32, 1, 1) / 40}
WEIGHTS["heads"] = np.array([0, 1, 32, -1])


def layers(batch, side):
    return model(f"(float[{batch},32,{side},{side}] x) => (y) {{ {LAYERS} }}", WEIGHTS)


def directions_in(made):
    engine = tactica.build(made, device="cpu", precision="fp16", effort=0, targets=["sm_90"])
    contents = engine_file.read(engine.to_bytes())
    _, (plan,) = codec.decode(contents.targets[1]["plans"], contents.blobs)
    arguments = (step.tactics[0].launches[0].arguments for step in plan.body.items[0].steps)
    return [one.value for own in arguments for one in own if isinstance(one, Integer) and one.bits == 32]


@needs_nvrtc
def test_long_steps_alternate_and_short_ones_have_no_direction():
    assert directions_in(layers(512, 16))[:6] == [0, 1, 0, 1, 0, 1]
    assert directions_in(layers(2, 16)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("disabled", ["triton,cublaslt,cudnn", "hopper,triton,cublaslt,cudnn"])
def test_each_kernel_is_right_going_backward(disabled, monkeypatch):
    directed = directions._directed
    monkeypatch.setattr(directions, "_directed", lambda launch, _: directed(launch, True))
    monkeypatch.setattr(emitter, "_LONG_BYTES", 0)
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    made = model(f"(float[N,32,H,11] x) => (float[?,?,?,?] y) {{ {LAYERS} }}", WEIGHTS)
    engine = tactica.build(made, [{"x": [(1, 32, 1, 11), (3, 32, 13, 11), (5, 32, 13, 11)]}], "cuda", "fp16", effort=0)
    for shape in ((3, 32, 13, 11), (5, 32, 2, 11)):
        assert_close(engine.run({"x": noise(*shape)}), reference(made, {"x": noise(*shape)}), 5e-3)
