import numpy as np
import pytest
from decoding import CAPACITY, TINY, Reference, stateful, tokens
from support import assert_close, model, needs_recent_reference, noise, reference

import tactica
from benchmarks.decoders import decoder
from tactica.engine import plans_of
from tactica.ir.values import Values

LAYOUTS = ["optimum", "genai", pytest.param("static", marks=needs_recent_reference)]


def follow(context, expected, counts, batch=1, tolerance=1e-4):
    for count in counts:
        ids = tokens(batch, count, expected.seen)
        got = context.run(expected.inputs(ids))
        assert_close(got, {"logits": expected.logits(ids)}, tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_match_at_every_step_across_resets_batches_and_a_full_cache(layout, device, caplog):
    context = stateful(layout, device).context()
    caplog.clear()
    for batch, counts in [(1, [3, 1, 1, 4, 1, 1, 1]), (3, [5, *[1] * 7]), (2, [1, 1]), (1, [CAPACITY])]:
        follow(context, Reference(layout, batch), counts, batch)
        context.reset()
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_moves_only_its_own_rows_of_the_cache(layout, device):
    engine = stateful(layout, device)
    assert dict(engine.state) == TINY.caches
    assert [spec.name for spec in engine.outputs] == ["logits"]
    for plan in plans_of(engine).planned.plans:
        kept = {one.buffer for one in plan.state}
        assert not any(one.is_overwritten for one in plan.state)
        caches = [
            at for at, buffer in enumerate(plan.buffers) if buffer.shape[1:] == (TINY.kv_heads, CAPACITY, TINY.head)
        ]
        assert set(caches) == kept


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_refused_call_leaves_the_state_whole(layout, device):
    context, expected = stateful(layout, device).context(), Reference(layout, 1)
    follow(context, expected, [9])
    with pytest.raises(tactica.ShapeError, match="holds 9 tokens, and 4 more would pass its capacity of 12"):
        context.run(expected.inputs(tokens(1, 4)))
    with pytest.raises(tactica.ShapeError, match="size 2 on axis 0, but the state was begun with 1"):
        context.run({name: np.tile(x, (2, 1)) for name, x in expected.inputs(tokens(1, 1)).items()})
    with pytest.raises(tactica.ShapeError, match="out of range"):
        context.run(expected.inputs(np.array([[TINY.vocabulary]])))
    assert context.profile(expected.inputs(tokens(1, 1)))
    follow(context, expected, [1, 1, 1])


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_mask_that_forgets_the_past_is_refused(layout, device):
    context, expected = stateful(layout, device).context(), Reference(layout, 1)
    follow(context, expected, [3])
    with pytest.raises(tactica.ShapeError, match="'attention_mask'"):
        context.run(Reference(layout, 1).inputs(tokens(1, 2)))
    follow(context, expected, [1])


@needs_recent_reference
def test_a_position_past_a_fixed_cache_writes_nothing(device):
    context, expected = stateful("static", device).context(), Reference("static", 1)
    follow(context, expected, [3])
    with pytest.raises(tactica.ShapeError, match="out of range"):
        context.run({"input_ids": tokens(1, 1), "position_ids": np.array([[CAPACITY]])})
    follow(context, expected, [1])


def test_contexts_keep_their_own_state_and_a_file_keeps_the_settings(device):
    engine = tactica.load(stateful("genai", device).to_bytes(), device, rebuild=False)
    assert (engine.capacity, dict(engine.state)) == (CAPACITY, TINY.caches)
    pairs = [(engine.context(), Reference("genai", 1)) for _ in range(2)]
    for turn, count in enumerate([2, 5, 1, 1, 1, 1]):
        follow(*pairs[turn % 2], [count])
    with pytest.raises(tactica.Error, match="lives in a context"):
        engine.run(pairs[0][1].inputs(tokens(1, 1)))


def test_the_cache_is_kept_in_the_narrow_type(device):
    options = {"simulate": "sm_90"} if device == "cpu" else {}
    made = decoder("optimum")
    engine = tactica.build(made, None, device, "fp16", effort=0, state="auto", capacity=CAPACITY, **options)
    for plan in plans_of(engine).planned.plans:
        assert {plan.buffers[one.buffer].dtype.name for one in plan.state} == {"float16"}
    follow(engine.context(), Reference("optimum", 2), [4, *[1] * 8], 2, tolerance=5e-3)


def test_single_tokens_are_tuned_for_larger_batches_too():
    made = decoder("genai", TINY._replace(layers=1))
    engine = tactica.build(made, {"sequence_length": (1, 1, 1)}, "cpu", effort=1, state="auto", capacity=CAPACITY)
    (plan,) = plans_of(engine).planned.plans
    assert [Values(point)(plan.buffers[plan.body.inputs[0]].shape[0]) for point in plan.tuned_for] == [1, 2, 16]


def test_a_refit_reaches_every_plan(device):
    engine, made = tactica.load(stateful("genai", device).to_bytes(), device), decoder("genai")
    head = made.graph.node[-1].input[1]
    engine.refit({head: -engine.weights[head]})
    context, expected = engine.context(), Reference("genai", 1)
    for ids in (tokens(1, 3), tokens(1, 1)):
        assert_close(context.run(expected.inputs(ids)), {"logits": -expected.logits(ids)})


def by_hand(made, engine, state, calls):
    """Holds a context against onnxruntime, to which the state is passed."""
    context = engine.context()
    for inputs in calls:
        wanted = reference(made, inputs | state)
        state = {name: wanted.pop(output) for name, output in engine.state.items()}
        assert_close(context.run(inputs), wanted)
    return context


def test_an_lstm_streams(device):
    made = model(
        """(float[T, N, 3] x, float[1, N, 4] h_in, float[1, N, 4] c_in) => (float[1, N, 4] h_out, float[T, 1, N, 4] y,
        float[1, N, 4] c_out) { y, h_out, c_out = LSTM <hidden_size = 4> (x, w, r, "", "", h_in, c_in) }""",
        {"w": noise(1, 16, 3), "r": noise(1, 16, 4)},
    )
    engine = tactica.build(made, None, device, "fp32", effort=0, state={"h_in": "h_out", "c_in": "c_out"})
    zeros = dict.fromkeys(engine.state, np.zeros((1, 2, 4), np.float32))
    by_hand(made, engine, zeros, [{"x": noise(steps, 2, 3)} for steps in (3, 1, 2, 5)])


def test_state_may_swap_and_be_read_after_its_new_value_is_known(device):
    made = model("""(float[4] x, float[4] a, float[4] b) => (float[4] a2, float[4] b2, float[4] y) {
        a2 = Identity(b) b2 = Add(a, x) t = Softmax(b2) y = Mul(t, a) }""")
    engine = tactica.build(made, None, device, "fp32", effort=0, state={"a": "a2", "b": "b2"})
    zeros = dict.fromkeys("ab", np.zeros(4, np.float32))
    by_hand(made, engine, zeros, [{"x": noise(4, seed=seed)} for seed in range(5)])


HISTORY = """(float[n, 2] x, float[t, 2] old) => (float[u, 2] new, float[2] y) {{
    all = Concat <axis = 0> (old, x) new = {} y = ReduceSum <keepdims = 0> (all, zero) }}"""
HISTORY_WEIGHTS = {"zero": [0], "start": [-3], "end": [99]}


@pytest.mark.parametrize("update", ["Identity(all)", "Slice(all, start, end, zero)"])
def test_named_state_grows_or_slides(update, device):
    made = model(HISTORY.format(update), HISTORY_WEIGHTS)
    engine = tactica.build(made, None, device, "fp32", effort=0, state={"old": "new"}, capacity=7)
    calls = [{"x": noise(count, 2)} for count in (2, 1, 3)]
    context = by_hand(made, engine, {"old": np.zeros((0, 2), np.float32)}, calls)
    assert any("copied whole" in line for line in map(str, engine.report.fallbacks)) == update.startswith("Slice")
    if update.startswith("Identity"):
        with pytest.raises(tactica.ShapeError, match="its length, 8, to fit its capacity, 7"):
            context.run({"x": noise(2, 2)})
        total = sum(call["x"].sum(0) for call in calls)
        assert_close(context.run({"x": np.zeros((1, 2), np.float32)}), {"y": total})


def test_a_merged_decoder_keeps_what_its_first_call_made_of_the_encoder(device):
    own, cross = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"
    made = model(
        """(int64[batch_size, n] input_ids, float[batch_size, e, 4] encoder_hidden_states,
            float[batch_size, past, 4] own, float[batch_size, e_len, 4] cross, bool[1] use_cache_branch)
        => (float[batch_size, 1, 4] logits, float[batch_size, total, 4] own2, float[batch_size, e_len, 4] cross2) {
        x = Gather(table, input_ids)
        logits, own2, cross2 = If(use_cache_branch) <
            then_branch = later () => (y1, all, none) {
                all = Concat <axis = 1> (own, x) a = ReduceMean(all, one) b = ReduceMax(cross, one) y1 = Add(a, b)
                none = Identity(empty) },
            else_branch = first () => (y2, new, keys) {
                new = Identity(x) keys = Tanh(encoder_hidden_states) c = ReduceMean(x, one) d = ReduceMax(keys, one)
                y2 = Add(c, d) }> }""",
        {"table": noise(9, 4), "one": [1], "empty": np.zeros((0, 1, 4), np.float32)},
    )
    names = {"own": own, "cross": cross, "own2": "present.0.decoder.key", "cross2": "present.0.encoder.key"}
    for value in (*made.graph.input, *made.graph.output):
        value.name = names.get(value.name, value.name)
    for node in (made.graph.node[1], *made.graph.node[1].attribute[0].g.node):
        node.input[:], node.output[:] = ([names.get(name, name) for name in own] for own in (node.input, node.output))
    engine = tactica.build(made, None, device, "fp32", effort=0, state="auto", capacity=6)
    assert [spec.name for spec in engine.inputs] == ["input_ids", "encoder_hidden_states"]
    context = engine.context()
    for frames in (20, 7):
        ids, encoded = tokens(2, 6, frames) % 9, noise(2, frames, 4)
        for start, end in [(0, 2), (2, 3), (3, 5), (5, 6)]:
            got = context.run({"input_ids": ids[:, start:end], "encoder_hidden_states": encoded})
            wanted = noise(9, 4)[ids[:, :end]].mean(1, keepdims=True) + np.tanh(encoded).max(1, keepdims=True)
            assert_close(got, {"logits": wanted})
        context.reset()


def test_an_overflow_midway_widens_the_engine_and_keeps_the_cache(device):
    made = model(
        """(float[1, n, 16] x, float[1, t, 16] past_0) => (float[1, u, 16] present_0, float[1, 1, 16] y) {
        k = MatMul(x, w) present_0 = Concat <axis = 1> (past_0, k) y = ReduceSum(present_0, one) }""",
        {"w": noise(16, 16), "one": [1]},
    )
    options = {"simulate": "sm_90"} if device == "cpu" else {}
    context = tactica.build(made, None, device, "fp16", effort=0, state="auto", capacity=8, **options).context()
    total = np.zeros((1, 1, 16), np.float32)
    for x in (noise(1, 2, 16) * 1e3, noise(1, 1, 16) * 2e4, noise(1, 1, 16)):
        total += (x @ noise(16, 16)).sum(1, keepdims=True)
        assert_close(context.run({"x": x}), {"y": total}, 2e-3)


def test_a_fault_that_overwrote_the_state_asks_for_a_reset(device):
    made = model(
        "(int64[1] i, float[1] a) => (float[1] b, float[1] y) { g = Gather(t, i) b = Add(a, g) y = Neg(b) }",
        {"t": noise(3)},
    )
    context = tactica.build(made, None, device, "fp32", effort=0, state={"a": "b"}).context()
    context.run({"i": [1]})
    with pytest.raises(tactica.ShapeError, match="out of range"):
        context.run({"i": [7]})
    with pytest.raises(tactica.Error, match="Call reset"):
        context.run({"i": [1]})
    context.reset()
    assert_close(context.run({"i": [2]}), {"y": -noise(3)[2:]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "auto"}, "no input such as 'past_key_values.0.key'"),
        ({"state": {"ol": "new"}}, "'ol', which is not an input"),
        ({"state": {"old": "y"}}, "rank 2, so it cannot take the value of 'y'"),
        ({"state": ["old"]}, "a dict from input name to output name"),
        ({"state": {"old": "new"}, "capacity": 0}, "the capacity is a whole number from 1"),
        ({"capacity": 8}, "a capacity is for an engine with state"),
    ],
)
def test_wrong_settings_name_the_cause(options, message):
    with pytest.raises(tactica.Error, match=message):
        tactica.build(model(HISTORY.format("Identity(all)"), HISTORY_WEIGHTS), device="cpu", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_passed_by_hand_starts_empty_on_the_same_plans(layout, device, caplog):
    engine = tactica.build(decoder(layout), {"past_sequence_length": 64}, device, "fp32", effort=0)
    context, expected = engine.context(), Reference(layout, 1)
    caches = {name: context.to_device(cache) for name, cache in expected.caches.items()}
    for count in (4, *[1] * 8):
        ids = tokens(1, count, expected.seen)
        got = context.run(expected.inputs(ids) | caches)
        caches = {name: got[present] for name, present in TINY.caches.items()}
        wanted = {"logits": expected.logits(ids)} | dict(
            zip(TINY.caches.values(), expected.caches.values(), strict=True)
        )
        assert_close(got, wanted)
    assert "Compiling" not in caplog.text
