"""An overflow of float16 is noticed where it is stored, and the caller gets the right answer or an error."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, check, model, noise, reference

import tactica
from tactica.backends.cpu import backend as cpu
from tactica.compiler import sampling
from tactica.engine import plans_of


def build(made, device, **options):
    simulate = "sm_90" if device == "cpu" else None
    return tactica.build(made, device=device, precision="fp16", simulate=simulate, **{"effort": 0, **options})


def narrow_operands(engine):
    (plan,) = engine._plans
    steps = (step for step in plan.steps() if step.kind in ("matmul", "conv"))
    return {step.nodes[0] for step in steps if plan.buffers[step.buffers[step.written]].dtype.name == "float16"}


# No weight is extreme, so only real inputs show that `b` is.
WEIGHTS = {"w": noise(64, 64) * 30, "v": noise(64, 64, seed=1) / 2000, "u": noise(64, 64, seed=2) / 8}
LAYERS = '["up"] a = MatMul(x, w)  ["higher"] b = MatMul(a, w)  ["down"] c = MatMul(b, v)'
GROWING = model(
    f'(float[N,64] x) => (float[N,64] y) {{ {LAYERS}  t = Softsign(c)  ["last"] y = MatMul(t, u) }}', WEIGHTS
)
SMALL, LARGE = {"x": noise(70, 64) / 100}, {"x": noise(70, 64) / 100}
LARGE["x"][69] *= 100


def test_a_call_that_waits_is_repeated_and_the_engine_stays_wide(device, caplog):
    engine = build(GROWING, device)
    other = engine.context()
    assert_close(other.run(SMALL), reference(GROWING, SMALL), 1e-2)
    assert narrow_operands(engine) == {"up", "higher", "down", "last"}

    assert_close(engine.run(LARGE), reference(GROWING, LARGE), 1e-2)
    assert narrow_operands(engine) == {"up", "higher", "last"}
    (line,) = engine.report.kept_wide
    assert line.startswith("tensor 'b' of node 'higher' reaches")
    assert line in caplog.text

    caplog.clear()
    for runner in (other, tactica.load(engine.to_bytes(), device)):
        assert_close(runner.run(LARGE), reference(GROWING, LARGE), 1e-2)
    assert "overflowed" not in caplog.text


def test_threads_that_overflow_together_share_one_rebuild(device):
    engine = build(GROWING, device)
    before = plans_of(engine).version
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(engine.run, [LARGE] * 8):
            assert_close(got, reference(GROWING, LARGE), 1e-2)
    assert plans_of(engine).version == before + 1


def test_an_input_that_is_also_the_output_buffer_survives_the_first_attempt(device):
    both = LARGE["x"].copy()
    build(GROWING, device).context().run({"x": both}, {"y": both})
    assert_close({"y": both}, reference(GROWING, LARGE), 1e-2)


CASES = {
    "an input": ("y = MatMul(x, u)", 1e5),
    "a norm hides it": ("a = MatMul(x, w)  b = MatMul(a, w)  n = LayerNormalization(b, gain)  y = MatMul(n, u)", 1),
    "a relu hides it": ("a = Abs(x)  b = MatMul(a, low)  r = Relu(b)  c = Sub(r, b)  y = MatMul(c, v)", 300),
    "a loop": ("a = MatMul(x, w)  p = Softmax(a)  s = Mul(a, gain)  t = Add(s, p)  y = MatMul(t, v)", 1),
    "attention": ("q = MatMul(x, w)  k = Transpose(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, q)", 200),
    "in a body": (
        """y = Loop(two, "", x) <body = b (int64 i, bool c, float[N,64] h) => (bool d, float[N,64] o) {
            d = Identity(c)  a = MatMul(h, w)  g = MatMul(a, w)  o = MatMul(g, v) }>""",
        1,
    ),
    "it makes a bad index": (
        """a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, v)  t = Softsign(c)  s = Abs(t)  i = Cast<to = 7>(s)
        r = Gather(gain, i)  y = Mul(r, t)""",
        1,
    ),
    "constants at load": ("big = Mul(w, gain)  bigger = Mul(big, gain)  y = MatMul(x, bigger)", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_store_is_watched(name, device):
    body, scale = CASES[name]
    more = {"gain": np.float32([200] * 64), "low": -abs(WEIGHTS["w"]), "two": np.int64(2)}
    made = model(f"(float[N,64] x) => (float[N,64] y) {{ {body} }}", WEIGHTS | more)
    engine, inputs = build(made, device), {"x": noise(70, 64) * np.float32(scale)}
    before = plans_of(engine).version
    assert_close(engine.run(inputs), reference(made, inputs), 2e-2)
    assert plans_of(engine).version > before


def test_numpy_kernels_watch_too(monkeypatch):
    monkeypatch.setattr(cpu, "find_compiler", lambda: None)
    assert_close(build(GROWING, "cpu").run(LARGE), reference(GROWING, LARGE), 1e-2)


def test_an_overflow_that_cannot_be_traced_widens_everything(device, monkeypatch):
    monkeypatch.setattr(sampling, "NEAR_LIMIT", np.inf)
    engine = build(GROWING, device)
    assert_close(engine.run(LARGE), reference(GROWING, LARGE), 1e-2)
    assert narrow_operands(engine) == set()


@pytest.mark.parametrize("mask", ["m = Add(a, given)", "m = Add(a, held)", "z = Less(given, a)  m = Where(z, low, a)"])
def test_the_infinities_of_a_mask_are_no_overflow(mask, device, caplog):
    hidden = np.where(np.arange(64) % 3, np.float32(9), np.float32(-np.inf))
    made = model(
        f"(float[N,64] x, float[64] given) => (float[N,64] y) {{ a = MatMul(x, u)  {mask}  y = Softmax(m) }}",
        WEIGHTS | {"held": hidden, "low": np.float32(-np.inf)},
    )
    engine, inputs = build(made, device), {"x": noise(70, 64), "given": hidden}
    assert_close(engine.run(inputs), reference(made, inputs), 1e-2)
    assert len(narrow_operands(engine)) == 1
    assert "float32" not in "".join(line for line in caplog.messages if not line.startswith("Triton is not used"))


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_input_that_is_not_finite_leaves_the_engine_narrow(value, device):
    engine, inputs = build(GROWING, device), {"x": SMALL["x"].copy()}
    inputs["x"][3, 5] = value
    assert_close(engine.run(inputs), reference(GROWING, inputs), 1e-2)
    assert len(narrow_operands(engine)) == 4


def test_a_model_in_float16_overflows_as_it_says(device):
    made = model("(float16[4] x) => (float16[4] y) { y = Mul(x, x) }")
    assert np.isinf(build(made, device).run({"x": np.float16([300] * 4)})["y"]).all()


@pytest.mark.gpu
def test_a_call_that_does_not_wait_raises_at_the_next_wait_and_is_right_when_repeated():
    context = build(GROWING, "cuda").context()
    small, large = ({"x": context.to_device(inputs["x"])} for inputs in (SMALL, LARGE))
    for inputs in (small, small, large):
        context.run(inputs)
    with pytest.raises(tactica.Error, match=r"float16 overflowed.*Run those inputs again"):
        context.synchronize()
    context.run(small)
    got = context.run(large)
    context.synchronize()
    assert_close({"y": got["y"].numpy()}, reference(GROWING, LARGE), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hopper", "mma", "triton", "cublaslt", "cudnn", "cuda"])
def test_every_family_watches_its_stores(family, monkeypatch):
    others = {"hopper", "mma", "triton", "cublaslt", "cudnn"} - {family}
    monkeypatch.setenv("TACTICA_DISABLE", ",".join(others))
    made = model(
        "(float[2,64,9,11] x) => (float[2,64,9,11] y)"
        "{ a = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(a)  b = Conv(r, v)  y = Softsign(b) }",
        {"w": noise(64, 64, 3, 3) * 30, "v": noise(64, 64, 1, 1) / 2000},
    )
    engine, x = build(made, "cuda"), noise(2, 64, 9, 11)
    assert engine.report.passed_over == []
    engine.run({"x": x})
    assert len(narrow_operands(engine)) == 2
    x[1, :, 8, 10] *= 300
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), 1e-2)
    assert len(narrow_operands(engine)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("grows", ["w", "v"])
def test_the_gemms_around_a_folded_norm_watch_their_stores(grows):
    """The first has the norm's statistics in its epilogue, and the second has the norm as its residual."""
    layers = "t = MatMul(x, u)  n = LayerNormalization(t, g, g)  p = MatMul(n, w)  o = MatMul(p, v)  s = Add(o, n)"
    weights = {name: np.eye(64, dtype=np.float32) for name in "uwv"} | {"z": noise(64, 64), "g": 100 + noise(64)}
    weights[grows][0, 0] = 100
    made = model(f"(float[70,64] x) => (float[70,64] y) {{ {layers}  y = MatMul(s, z) }}", weights)
    engine, x = build(made, "cuda"), noise(70, 64)
    engine.run({"x": x})
    assert [step.kind for step in engine._plans[0].steps()][-5:-1] == ["matmul"] * 4
    assert len(narrow_operands(engine)) == 4
    x[69, 0] = 1000  # The norm makes nearly 900 of it.
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), 1e-2)
    assert len(narrow_operands(engine)) < 4


def normalizing():
    text = "(float[N,32] x, float[?] unread) => (float[N,32] y) "
    text += "{ a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) n = LpNormalization(b) y = MatMul(n, w) }"
    return model(text, {"w": noise(32, 32) / 6})


def test_a_faint_input_keeps_its_digits_and_what_follows_its_norm_stays_narrow(device, caplog):
    card = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    runs = [{"x": noise(4, 32) * scale, "unread": noise(16)} for scale in np.float32([1, 1e-7, 1e-9, 1])]
    engine = check(normalizing(), *runs, precision="fp16", tolerance=3e-3, **card)
    assert caplog.text.count("Float16 underflowed") == 1
    assert any("'x' reaches only" in line for line in engine.report.kept_wide)
    assert "n" in {buffer.name for buffer in engine._plans[0].buffers if buffer.dtype.name == "float16"}


@pytest.mark.gpu
@pytest.mark.parametrize("kept", [slice(None), slice(-1, None)], ids=["throughout", "in-its-last-row-alone"])
def test_a_faint_input_on_the_gpu_raises_and_is_right_when_repeated(kept):
    made, inputs = normalizing(), {"x": np.zeros((301, 32), "f"), "unread": noise(16)}
    inputs["x"][kept] = noise(301, 32)[kept] * 1e-7
    context = build(made, "cuda").context()
    given = {name: context.to_device(x) for name, x in inputs.items()}
    context.run(given)
    with pytest.raises(tactica.Error, match="too faint"):
        context.synchronize()
    assert_close({"y": context.run(given)["y"].numpy()[kept]}, {"y": reference(made, inputs)["y"][kept]}, 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("loud_at", [None, 0, 70_001, -1])
def test_silence_and_one_loud_value_among_faint_ones_pass_on_the_gpu(loud_at):
    text = "(float[N,32] x, float[N,32] z) => (float[N,32] y) { s = Add(x, z) y = MatMul(s, w) }"
    made, x = model(text, {"w": noise(32, 32)}), np.zeros((2200, 32), "f")
    if loud_at is not None:
        x += noise(2200, 32) * 1e-7
        x.flat[loud_at] = 1
    context, inputs = build(made, "cuda").context(), {"x": noise(2200, 32), "z": x}
    got = context.run({name: context.to_device(x) for name, x in inputs.items()})
    context.synchronize()
    assert_close({"y": got["y"].numpy()}, reference(made, inputs), 3e-3)


def test_silence_and_a_faint_input_that_nothing_reads_widen_nothing():
    engine = tactica.build(normalizing(), device="cpu", simulate="sm_90", precision="fp16")
    narrow = [buffer.dtype for buffer in engine._plans[0].buffers]
    engine.run({"x": np.zeros((4, 32), "f"), "unread": noise(16)})
    assert engine.report.kept_wide == []
    engine.run({"x": noise(4, 32), "unread": noise(16) * np.float32(1e-7)})
    assert [buffer.dtype for buffer in engine._plans[0].buffers] == narrow


@pytest.mark.parametrize("first", ["c = Concat<axis = 0>(x, x)", "t = Transpose(x) c = Transpose(t)", "c = Tanh(x)"])
def test_a_faint_input_is_followed_through_other_steps(first):
    text = f"(float[4,32] x) => (float[?,32] y) {{ {first} a = MatMul(c, w) n = LpNormalization(a) y = MatMul(n, w) }}"
    made = model(text, {"w": noise(32, 32) / 6})
    check(made, {"x": noise(4, 32) * np.float32(1e-8)}, precision="fp16", tolerance=3e-3, simulate="sm_90")
