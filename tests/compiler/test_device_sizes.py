"""Counts that stay on the device. On the CPU, which has nothing to wait for, the same models must give the same."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cuda.size_tables import SizeTable
from tactica.compiler.pipeline import Pipeline
from tactica.plan.plan import ReadCounts, ReadSizes, Segment, nested
from tactica.runtime.context import session_of

_WEIGHTS = {"zero": np.float32(0), "first": [0], "second": [1], "third": [2], "pairs": [-1, 2], "five": [5]}


def with_weights(text, **more):
    return model(text, {name: x for name, x in (_WEIGHTS | more).items() if name in text})


def picking(count, *shape):
    """Noise, of which so many elements are positive."""
    x = -np.abs(noise(*shape, seed=count))
    x.flat[np.random.default_rng(count).permutation(x.size)[:count]] *= -1
    return x


def built(made, device, profile=None, **options):
    return tactica.build(made, profile, device, **{"precision": "fp32", "effort": 0, **options})


def items(engine):
    return [type(item) for item in nested(engine._plans[0].body.items)]


def waits_of(context, call):
    """The results of a repeated call with tensors on the device, and how often the host waits in it."""
    queue, waits, given = session_of(context).executor.queue, [], {k: context.to_device(x) for k, x in call.items()}
    context.run(given)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "synchronize", lambda wait=queue.synchronize: waits.append(wait()))
        results = context.run(given)
    return results, len(waits)


def detector():
    """Scores pass a threshold, a TopK of what is left, and NMS. So each count is the capacity of the next."""
    return with_weights(
        """(float[300, 4] boxes, float[300] scores) => (float[?, 6] found, int64[?] which) {
          high = Greater(scores, zero) at = NonZero(high) rows = Squeeze(at, first)
          left = Gather(scores, rows) n = Shape(left) k = Min(n, most) best, order = TopK(left, k)
          ranked = Gather(rows, order) corners = Gather(boxes, ranked)
          b = Unsqueeze(corners, first) s = Unsqueeze(best, two)
          kept = NonMaxSuppression(b, s, limit, overlap) column = Gather <axis = 1> (kept, third)
          flat = Squeeze(column, second) which = Gather(ranked, flat)
          box = Gather(corners, flat) score = Gather(best, column) number = Cast <to = 1> (column)
          found = Concat <axis = 1> (box, score, number) }""",
        most=[200], two=[0, 1], limit=[50], overlap=np.float32([0.3]),
    )  # fmt: skip


def detections(count):
    corners = np.abs(noise(300, 2))
    return {"boxes": np.hstack([corners, corners + 0.5]), "scores": picking(count, 300)}


def masked_statistics():
    """Its outputs are static, and the stale rows of an earlier call would show in each."""
    return with_weights(
        """(float[n, 50] x, float[n, 50] v) => (float total, float[1] peak, float[n, 50] y) {
          high = Greater(x, zero) at = NonZero(high) where = Transpose(at) picked = GatherND(v, where)
          shares = Softmax(picked) sums = CumSum(shares, axis) total = ReduceSum <keepdims = 0> (sums)
          peak = ReduceMax(picked) y = ScatterND(x, where, sums) }""",
        axis=0,
    )


_BATCHES = {"n": (1, 4, 12)}


def test_a_detector_is_one_segment_and_waits_once(device):
    made = detector()
    context = (engine := built(made, device)).context()
    for count in (120, 300, 0, 1, 33):
        results, waits = waits_of(context, call := detections(count))
        assert_close(results, reference(made, call), 0)
        assert device == "cpu" or (waits, items(engine)) == (1, [Segment, ReadCounts])


def test_static_outputs_need_no_wait_and_show_no_stale_rows(device):
    made = masked_statistics()
    context = (engine := built(made, device, _BATCHES)).context()
    for rows, count in [(4, 77), (4, 0), (12, 600), (1, 1), (7, 300), (4, 3)]:
        context.run({"x": picking(rows * 50, rows, 50), "v": np.full((rows, 50), np.nan, np.float32)})
        results, waits = waits_of(context, call := {"x": picking(count, rows, 50), "v": noise(rows, 50)})
        assert_close(results, reference(made, call))
        assert device == "cpu" or (waits, items(engine)) == (0, [Segment])


@pytest.mark.gpu
def test_it_gives_the_bits_of_a_plan_that_waits(monkeypatch, tmp_path):
    made = with_weights(
        """(float[n, 50] x) => (float[?] values, int64[?] places, int64[?] inverse, int64[?] repeats, float[50] sums) {
          tenths = Mul(x, ten) whole = Round(tenths) values, places, inverse, repeats = Unique <sorted = 0> (whole)
          high = Greater(x, zero) at = NonZero(high) columns = Gather(at, one) where = Transpose(at)
          picked = GatherND(x, where) start = ReduceMean <keepdims = 0> (x, first)
          sums = ScatterElements <reduction = "add"> (start, columns, picked) }""",
        ten=np.float32(10), one=1,
    )  # fmt: skip
    built(made, "cuda", _BATCHES).save(tmp_path / "engine")
    joined = tactica.load(tmp_path / "engine", "cuda", rebuild=False)
    monkeypatch.setattr(Pipeline, "_with_device_sizes", lambda _, plan, *__: plan)
    waiting = built(made, "cuda", _BATCHES)
    assert items(joined) == [Segment, ReadCounts] and items(waiting).count(ReadSizes) == 2
    for rows, count in [(4, 90), (12, 600), (1, 0), (3, 1)]:
        assert_close(joined.run(call := {"x": picking(count, rows, 50)}), waiting.run(call), 0)


@pytest.mark.parametrize("ending", ["y = Neg(rows)", "y = ReduceSum(rows, first)"])
def test_a_count_that_breaks_a_constraint_is_the_same_error(device, ending):
    made = with_weights(
        f"""(float[200] x) => (y) {{
          high = Greater(x, zero) picked = Compress(x, high) rows = Reshape(picked, pairs) {ending} }}"""
    )
    with pytest.raises(tactica.ShapeError, match=r"Reshape.* 7 ") as on_host:
        built(made, "cpu").run(odd := {"x": picking(7, 200)})
    context = (engine := built(made, device)).context()
    assert device == "cpu" or items(engine) == [Segment, *[ReadCounts] * ("Neg" in ending)]
    for place in (np.asarray, context.to_device):
        for _ in range(3):  # The later calls replay a graph.
            with pytest.raises(tactica.ShapeError) as raised:
                np.asarray(context.run({"x": place(odd["x"])})["y"])
            assert str(raised.value) == str(on_host.value)
            assert_close(context.run({"x": place(even := picking(8, 200))}), reference(made, {"x": even}))


def test_counts_that_were_assumed_equal_may_still_broadcast(device):
    made = with_weights(
        """(float[200] x, float[200] z) => (float y) {
          p = Greater(x, zero) a = Compress(x, p) q = Greater(z, zero) b = Compress(z, q)
          both = Mul(a, b) y = ReduceSum <keepdims = 0> (both) }"""
    )
    engine = built(made, device)
    for a, b in [(9, 9), (9, 1), (1, 30), (0, 1), (4, 4)]:
        assert_close(engine.run(call := {"x": picking(a, 200), "z": picking(b, 200)}), reference(made, call))
    with pytest.raises(tactica.ShapeError, match="they are 3 and 5"):
        engine.run({"x": picking(3, 200), "z": picking(5, 200)})


def test_uses_of_one_mask_share_a_count(device):
    made = with_weights(
        """(float[200] x, float[200] z) => (float y) {
          high = Greater(x, zero) i = NonZero(high) a = Gather(x, i) j = NonZero(high) b = Gather(z, j)
          both = Mul(a, b) y = ReduceSum <keepdims = 0> (both) }"""
    )
    engine = built(made, device)
    assert items(engine) == ([Segment, ReadSizes, Segment] if device == "cpu" else [Segment])
    assert_close(engine.run(call := {"x": picking(70, 200), "z": noise(200)}), reference(made, call))


def masked_sum(length):
    return with_weights(
        f"""(float[{length}] x) => (float y) {{
          high = Greater(x, zero) picked = Compress(x, high) y = ReduceSum <keepdims = 0> (picked) }}"""
    )


@pytest.mark.gpu
@pytest.mark.parametrize("workspace", [None, 0])
def test_the_count_picks_among_tactics_on_the_device(workspace):
    """A split reduction needs scratch and at least one term, so the generic kernel must take the empty sum."""
    made = masked_sum(200_000)
    engine = built(made, "cuda", workspace=workspace)
    assert items(engine) == [Segment]
    assert any(step.tactics[0].settings.startswith("split") for step in engine._plans[0].steps()) == (workspace is None)
    for count in (150_000, 0, 1):
        assert_close(engine.run(call := {"x": picking(count, 200_000)}), reference(made, call))


@pytest.mark.gpu
def test_the_host_waits_if_a_table_does_not_compile(monkeypatch):
    monkeypatch.setattr(SizeTable, "_store", lambda table, _: table.line("nonsense"))
    engine = built(made := masked_sum(200), "cuda")
    assert items(engine) == [Segment, ReadSizes, Segment]
    assert any("waits for each count" in note for note in engine.report.fallbacks)
    assert_close(engine.run(call := {"x": picking(9, 200)}), reference(made, call))


def test_an_index_past_the_count_is_reported(device):
    made = with_weights(
        "(float[200] x) => (float[1] y) { high = Greater(x, zero) picked = Compress(x, high) y = Gather(picked, five) }"
    )
    engine = built(made, device)
    assert_close(engine.run(call := {"x": picking(6, 200)}), reference(made, call))
    for count in (5, 0):
        with pytest.raises(tactica.ShapeError, match="Gather"):
            engine.run({"x": picking(count, 200)})


def test_a_buffer_needs_room_only_for_the_true_shape(device):
    made, call = detector(), detections(40)
    context, wanted = built(made, device).context(), reference(made, call)
    buffers = {name: context.to_device(np.zeros_like(x)) for name, x in wanted.items()}
    context.run(call, buffers)
    assert_close(buffers, wanted, 0)
    with pytest.raises(tactica.ShapeError, match="for these inputs the output is"):
        context.run(detections(1), buffers)


def test_counts_in_a_loop_and_before_a_branch(device):
    made = with_weights(
        """(float[200] x, int64 trips) => (float[?] last, float[?] y) {
          high = Greater(x, zero) start = Compress(x, high) less = Neg(start) many = Size(less) few = Less(many, nine)
          y = If(few) <then_branch = a () => (float[?] same) { same = Identity(less) },
                       else_branch = b () => (float[?] twice) { twice = Concat <axis = 0> (less, start) }>
          last = Loop(trips, yes, less) <body = trip (int64 i, bool go, float[?] old) => (bool again, float[?] new) {
            again = Identity(go) bar = Cast <to = 1> (i) above = Greater(x, bar) kept = Compress(x, above)
            sum = ReduceSum(old) new = Add(kept, sum) }> }""",
        nine=9, yes=np.array(True),
    )  # fmt: skip
    engine = built(made, device)
    assert device == "cpu" or items(engine).count(ReadCounts) == 2
    for count, trips in [(100, 2), (3, 1), (0, 2), (50, 0)]:
        assert_close(engine.run(call := {"x": picking(count, 200), "trips": np.array(trips)}), reference(made, call))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ending", "profile", "wanted"),
    [
        ("y = Neg(rows)", {"n": (1, 100, 1000)}, [Segment, ReadCounts]),
        ("y = Neg(rows)", {"n": (1, 100, 1 << 20)}, [Segment, ReadSizes, Segment]),
        ("y = Neg(rows)", None, [Segment, ReadSizes, Segment]),
        ("y = MatMul(rows, w)", {"n": (1, 100, 1000)}, [Segment, ReadSizes, Segment]),
        ("sum = ReduceSum(rows, first) all = Add(x, sum) y = MatMul(all, w)", {"n": (1, 100, 1000)}, [Segment]),
    ],
)
def test_the_host_waits_for_a_vast_capacity_and_for_tensor_cores(ending, profile, wanted):
    made = with_weights(
        f"""(float[n, 64] x, bool[n] mask) => (y) {{ rows = Compress <axis = 0> (x, mask) {ending} }}""",
        w=noise(64, 64) / 8,
    )
    engine, call = built(made, "cuda", profile, precision="fp16"), {"x": noise(90, 64), "mask": noise(90) > 0}
    assert items(engine) == wanted
    assert_close(engine.run(call), reference(made, call), 3e-3)
