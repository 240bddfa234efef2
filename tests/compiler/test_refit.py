"""New weights go into an engine with no compiling, or not at all."""

import threading

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.compiler.pipeline import Pipeline
from tactica.ir.weights import Weight
from tactica.runtime import loading

TEXT = """(float[N,3,6,6] x) => (float[N,1] y) {
    c = Conv(x, filters)
    n = BatchNormalization(c, gain, shift, mean, variance)
    s = Mul(n, half)
    f = Reshape(s, shape)
    ["head"] p = MatMul(f, dense)
    y = Add(p, offset)
}"""


def weights(seed):
    learned = {"filters": (4, 3, 3, 3), "gain": (4,), "shift": (4,), "mean": (4,), "dense": (64, 1), "offset": (1,)}
    found = {name: noise(*shape, seed=10 * seed + at) for at, (name, shape) in enumerate(learned.items())}
    return found | {"variance": abs(noise(4, seed=seed)) + 1, "half": np.float32(0.5), "shape": np.int64([-1, 64])}


OLD, NEW = model(TEXT, weights(0)), model(TEXT, weights(1))
INPUTS = {"x": noise(2, 3, 6, 6)}


@pytest.fixture
def engine(device):
    return tactica.build(OLD, device=device, precision="fp32", effort=0)


@pytest.fixture
def no_compiling(engine, monkeypatch):
    monkeypatch.delattr(Pipeline, "plan")


def renamed(made):
    """As another export would have it: every inner name is different, and so is the order of the nodes."""
    other = onnx.ModelProto.FromString(made.SerializeToString())
    old = [tensor.name for tensor in other.graph.initializer]
    names = dict(zip(old, old[1:] + old[:1], strict=True)) | {name: f"t_{name}" for name in "cnsfp"}
    for tensor in other.graph.initializer:
        tensor.name = names[tensor.name]
    for node in other.graph.node:
        node.name = ""
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    other.graph.node.reverse()
    return other


def test_weights_by_name_reach_old_contexts_and_the_saved_file(engine, no_compiling, device):
    context = engine.context()
    for _ in range(3):  # So that a GPU has recorded its graph.
        before = context.run(INPUTS)
    new = weights(1)
    engine.refit(new)
    new["dense"][:] = 0  # The engine has its own copy.
    for runner in (context, engine, tactica.load(engine.to_bytes(), device)):
        assert_close(runner.run(INPUTS), reference(NEW, INPUTS))
    assert_close(before, reference(OLD, INPUTS))


def test_some_weights_may_be_left_as_they_are(engine, no_compiling):
    engine.refit({"offset": np.float32([7])})
    assert_close(engine.run(INPUTS), reference(model(TEXT, weights(0) | {"offset": np.float32([7])}), INPUTS))


def test_a_model_is_matched_by_the_nodes_that_read_its_weights(engine, no_compiling, tmp_path):
    onnx.save(renamed(NEW), tmp_path / "new.onnx")
    engine.refit(tmp_path / "new.onnx")
    assert_close(engine.run(INPUTS), reference(NEW, INPUTS))
    np.testing.assert_array_equal(engine.weights["gain"], weights(1)["gain"])


def test_a_refitted_engine_is_the_one_that_a_build_would_give(engine, device):
    engine.refit(NEW)
    assert engine.to_bytes() == tactica.build(NEW, device=device, precision="fp32", effort=0).to_bytes()


def test_only_what_was_compiled_in_is_frozen(engine):
    assert engine.frozen_weights == {"half", "shape"}
    with pytest.raises(ValueError, match="read-only"):
        engine.weights["dense"][0] = 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"desne": noise(64, 1)}, "no weight 'desne'.*'dense'"),
        ({"dense": noise(1, 64)}, "'dense' is float32 64x1, but the new one is float32 1x64"),
        ({"dense": noise(64, 1, dtype=np.float64)}, "'dense' is float32 64x1, but the new one is float64"),
        ({"dense": [[1.0], [1.0, 2.0]]}, "'dense' is a list that is no array"),
        ({"half": np.float32(2)}, "'half' were compiled into"),
        (model(TEXT, weights(1) | {"shape": np.int64([0, -1])}), "'shape' were compiled into"),
        (model(TEXT.replace("Mul(n", "Div(n"), weights(1)), r"\(Div\) where the engine has .*\(Mul\)"),
        (model(TEXT.replace("ion(", "ion<epsilon = 0.5>("), weights(1)), "attribute 'epsilon'"),
        (model(TEXT.replace("Mul(n", "Mul(c"), weights(1)), r"\(Conv\) where the engine has"),
        (model(TEXT.replace("Add(p, offset", "Add(p, p"), weights(1)), "in the engine the constant 'offset'"),
        (model(TEXT.replace("[N,3", "[2,3"), weights(1)), "its inputs are 'x' float32 2x3x6x6"),
        (model(TEXT, weights(1), opset=17), "opsets are 17"),
        (b"not a model", "ONNX"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_refit_leaves_the_engine_as_it_was(change, complaint, engine):
    stored, results = engine.to_bytes(), engine.run(INPUTS)
    with pytest.raises(tactica.ModelError, match=complaint):
        engine.refit({"filters": noise(4, 3, 3, 3), **change} if isinstance(change, dict) else change)
    assert engine.to_bytes() == stored
    assert_close(engine.run(INPUTS), results, 0)


def test_running_out_of_memory_midway_leaves_the_engine_as_it_was(device, monkeypatch):
    profiles = [{"x": ((n, 3, 6, 6),) * 3} for n in (2, 3)]
    engine = tactica.build(OLD, profiles, device, "fp32", effort=0)
    loads = [loading.load]

    def only_once(*arguments):
        if not loads:
            raise tactica.DeviceError("out of memory")
        return loads.pop()(*arguments)

    monkeypatch.setattr(loading, "load", only_once)
    stored = engine.to_bytes()
    with pytest.raises(tactica.DeviceError):
        engine.refit(NEW)
    assert engine.to_bytes() == stored
    assert_close(engine.run(INPUTS), reference(OLD, INPUTS))


def test_weights_that_are_equal_stay_apart_unless_the_exporter_merged_them(device):
    apart = "(float[4] x) => (float[4] y) { s = Mul(x, a)  y = Add(s, b) }"
    merged = model(apart.replace("{", "{ b = Identity(a) "), {"a": noise(4)})
    trained = model(apart, {"a": noise(4, seed=1), "b": noise(4, seed=2)})
    engine, x = tactica.build(model(apart, {"a": noise(4), "b": noise(4)}), device=device, effort=0), {"x": noise(4)}
    for made in (trained, merged):
        engine.refit(made)
        assert_close(engine.run(x), reference(made, x))
    with pytest.raises(tactica.ModelError, match="share the weight 'a'"):
        tactica.build(merged, device=device, effort=0).refit(trained)


def test_weights_that_bodies_and_shape_steps_read_are_replaced(device):
    branching = """(float[N,4] x, bool c) => (float[N,4] y) {
        y = If(c) <then_branch = a () => (float[N,4] p) { p = Mul(x, w) },
                   else_branch = b () => (float[N,4] q) { q = Sub(x, v) }>
    }"""
    by_shape = """(float[N,4] x, bool c) => (float[N,4] y) {
        n = Shape(x)  e = Expand(w, n)  t = Tanh(e)  s = Mul(t, v)  y = Add(x, s)
    }"""
    for text in (branching, by_shape):
        old, new = (model(text, {"w": noise(4, seed=seed), "v": noise(4, seed=seed + 2)}) for seed in (0, 1))
        engine = tactica.build(old, device=device, effort=0)
        for made in (old, new):
            engine.refit(made)
            for inputs in ({"x": noise(3, 4), "c": np.array(c)} for c in (True, False)):
                assert_close(engine.run(inputs), reference(made, inputs))
    with pytest.raises(tactica.ModelError, match=r"\(Add\) where the engine has .*\(Sub\)"):
        tactica.build(model(branching, {"w": noise(4), "v": noise(4)}), effort=0).refit(
            model(branching.replace("Sub", "Add"), {"w": noise(4), "v": noise(4)})
        )


def test_a_plan_compiled_for_one_call_is_kept_unless_it_took_in_a_changed_value(device, caplog):
    text = "(float[] x) => (float[] y) { s = Mul(x, w)  y = Add(s, k) }"  # With no rank, it is compiled as it runs.
    engine = tactica.build(model(text, {"w": noise(4), "k": np.float32(1)}), device=device, effort=0)
    engine.run(inputs := {"x": noise(3, 4)})
    for seed, k, compiles in ((1, 1, False), (2, 5, True)):
        caplog.clear()
        engine.refit(made := model(text, {"w": noise(4, seed=seed), "k": np.float32(k)}))
        assert_close(engine.run(inputs), reference(made, inputs))
        assert ("Compiling" in caplog.text) == compiles


def two_layers(first=1.0, second=1.0):
    text = "(float[N,64] x) => (float[N,64] y) { [first] h = MatMul(x, a)  [second] y = MatMul(h, b) }"
    return model(
        text, {"a": noise(64, 64) / 8 * np.float32(first), "b": noise(64, 64, seed=1) / 8 * np.float32(second)}
    )


def on_a_card(device, made, precision, **options):
    where = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    return tactica.build(made, precision=precision, effort=0, **where, **options)


ROWS = {"x": noise(32, 64)}


@pytest.mark.parametrize("scales", [(1e-8, 1), (1, 1e-7), (1e6, 1)])
def test_weights_beyond_float16_are_kept_wide_as_in_a_build(device, scales):
    engine, made = on_a_card(device, two_layers(), "fp16"), two_layers(*scales)
    context = engine.context()
    context.run(ROWS)
    engine.refit(made)
    for runner in context, tactica.load(engine.to_bytes(), device):
        assert_close(runner.run(ROWS), reference(made, ROWS), 5e-3)


def test_a_pinned_weight_beyond_float16_is_refused(device):
    engine = on_a_card(device, two_layers(), "fp16", pins={"first": "fp16"})
    with pytest.raises(tactica.ModelError, match=r"'a' reaches .*e-09.*'first' is pinned"):
        engine.refit(two_layers(1e-8))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_refit_keeps_no_stale_range(device, precision, caplog):
    engine = on_a_card(device, two_layers(), precision, calibration=[ROWS], targets=["cpu"] * (device != "cpu"))
    engine.refit(made := two_layers(10))
    assert "ranges of 'h' were measured with the old weights" in caplog.text
    for runner in engine, tactica.load(engine.to_bytes(), "cpu"):
        assert_close(runner.run(ROWS), reference(made, ROWS), 0.05)
    engine.refit(made, calibration=[ROWS])
    assert engine.report.calibration.eight_bit_share == 1
    assert_close(engine.run(ROWS), on_a_card(device, made, precision, calibration=[ROWS]).run(ROWS), 0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_refit_that_outdates_nothing_compiles_nothing(device, precision, monkeypatch):
    engine = on_a_card(device, two_layers(), precision, calibration=[ROWS] if precision == "int8" else None)
    monkeypatch.delattr(Pipeline, "plan")
    engine.refit(made := two_layers(1, -3))
    assert_close(engine.run(ROWS), reference(made, ROWS), 0.03)


def test_each_run_during_refits_has_all_old_weights_or_all_new(engine):
    engine.refit(NEW)
    allowed, wrong, done = [engine.run(INPUTS)["y"].tobytes()], [], threading.Event()
    engine.refit(OLD)
    allowed.append(engine.run(INPUTS)["y"].tobytes())

    def keep_running():
        while not done.is_set():
            try:
                assert engine.run(INPUTS)["y"].tobytes() in allowed
            except Exception as error:
                wrong.append(error)

    threads = [threading.Thread(target=keep_running) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(6):
            engine.refit([NEW, OLD][turn % 2])
            assert engine.run(INPUTS)["y"].tobytes() == allowed[turn % 2]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not wrong


@pytest.mark.parametrize(
    "look", [np.asarray, np.max, list, lambda w: w + 1, lambda w: w > 1, lambda w: w[0], lambda w: w.tolist()]
)
def test_every_way_of_looking_at_a_weight_is_noticed(look):
    weight = Weight(np.arange(3))
    assert (weight.shape, weight.dtype, weight.size, len(weight), weight.was_read) == ((3,), int, 3, 3, False)
    np.testing.assert_array_equal(look(weight), look(np.arange(3)))
    assert weight.was_read
