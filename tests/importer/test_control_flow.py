"""If, Loop and Scan, and values whose rank only a run decides."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, check, model, needs_recent_reference, noise

import tactica


def flag(value):
    return np.array(value, bool)


def count(value):
    return np.array(value, np.int64)


def test_branches_may_differ_in_shape(device):
    made = model("""(float[n,4] x, bool wide) => (float[n,?] y) {
        t = If(wide) <then_branch = a () => (float[n,8] u) { u = Concat<axis=1>(x, x) },
                      else_branch = b () => (float[n,4] v) { v = Neg(x) }>
        y = Relu(t) }""")
    check(made, *({"x": noise(n, 4), "wide": flag(wide)} for n in (1, 3) for wide in (0, 1)), device=device)


SQUEEZE_IF_ONE = """
    size = Shape<start=0, end=1>(rows)
    is_one = Equal(size, one)
    t = If(is_one) <then_branch = a () => (float u) { u = Squeeze(rows, zero) },
                    else_branch = b () => (float v) { v = Identity(rows) }>"""
NUMBERS = {"one": count([1]), "zero": count([0]), "flat": count([-1]), "limit": np.float32(0)}


def with_positive(total, n=5):
    return {"x": np.where(np.arange(n) < total, 1, -1).astype(np.float32) * np.arange(1, n + 1, dtype=np.float32)}


def test_branches_may_differ_in_rank_by_an_inputs_size(device):
    made = model(f"(float[n,3] rows) => (float[?] y) {{ {SQUEEZE_IF_ONE} u2 = Exp(t) y = Reshape(u2, flat) }}", NUMBERS)
    check(made, *({"rows": noise(n, 3)} for n in (1, 4, 1, 2)), device=device)


def test_branches_may_differ_in_rank_by_data_and_one_plan_serves_both(device, caplog):
    made = model(
        f"""(float[5] x) => (float[?] y) {{
        keep = Greater(x, limit)
        rows = Compress(x, keep) {SQUEEZE_IF_ONE}
        grown = Exp(t)
        dims = Shape(grown)
        same = Reshape(t, dims)
        both = Add(grown, same)
        y = Reshape(both, flat) }}""",
        NUMBERS,
    )
    check(made, *map(with_positive, (1, 3, 0, 1)), device=device)
    assert "untuned" not in caplog.text


def test_an_outputs_rank_may_depend_on_data(device):
    made = model("(float[5] x) => (int64 y) { keep = Greater(x, limit) at = NonZero(keep) y = Squeeze(at) }", NUMBERS)
    engine = tactica.build(made, device=device, effort=0)
    for total in (1, 3, 0):
        assert_array_equal(engine.run(with_positive(total))["y"], np.arange(total).squeeze(), strict=True)


def test_a_branch_that_only_computes_a_shape_costs_no_step(device):
    made = model(
        """(float[n,6] x) => (float[?,?] y) {
        size = Shape<end=1>(x)
        is_one = Equal(size, one)
        dims = If(is_one) <then_branch = a () => (int64[2] u) { u = Constant<value_ints=[2,3]>() },
                           else_branch = b () => (int64[2] v) { v = Concat<axis=0>(flat, size) }>
        y = Reshape(x, dims) }""",
        NUMBERS,
    )
    engine = check(made, *({"x": noise(n, 6)} for n in (1, 4)), device=device)
    assert sum(engine.report.steps.values()) == 1


def test_a_branch_that_is_not_valid_fails_only_the_runs_that_take_it(device):
    made = model("""(float[2,3] x, bool bad) => (float[?,?] y) {
        y = If(bad) <then_branch = a () => (float u) { [broken] u = MatMul(x, x) },
                     else_branch = b () => (float v) { v = Neg(x) }> }""")
    engine, x = tactica.build(made, device=device, effort=0), noise(2, 3)
    assert_array_equal(engine.run({"x": x, "bad": flag(0)})["y"], -x)
    with pytest.raises(tactica.Error, match="broken"):
        engine.run({"x": x, "bad": flag(1)})


def test_a_branch_may_be_valid_only_at_shapes_other_than_opt(device):
    text = """(float[4,T] x, bool short) => (float[?] y) {
        y = If(short) <then_branch = a () => (u) {
            n = Shape<start=1>(x)
            single = Equal(n, one)
            s = If(single) <then_branch = c () => (p) { p = Squeeze(x, one) },
                            else_branch = d () => (q) { q = Identity(x) }>
            u = Concat<axis=0>(s, w) },
        else_branch = b () => (v) { v = ReduceSum<keepdims=0>(x, one) }> }"""
    runs = [{"x": noise(4, 5), "short": flag(0)}, {"x": noise(4, 1), "short": flag(1)}]
    made = model(text, {"one": [1], "w": noise(2)})
    engine = check(made, *runs, device=device, profiles=[{"x": ((4, 1), (4, 5), (4, 9))}])
    with pytest.raises(tactica.ShapeError, match="differ in rank"):
        engine.run({"x": noise(4, 5), "short": flag(1)})


def test_a_loop_may_grow_what_it_carries_and_may_not_run_at_all(device):
    made = model(
        """(float[n,3] x, int64 trips) => (float[?,3] y, float[?] sums) {
        y, sums = Loop(trips, , x) <body = step (int64 i, bool on, float[?,3] rows)
                => (bool go, float[?,3] more, float s) {
            go = Identity(on)
            mean = ReduceMean(rows, zero)
            row = Tanh(mean)
            more = Concat<axis=0>(rows, row)
            s = ReduceSum<keepdims=0>(more) }> }""",
        NUMBERS,
    )
    check(made, *({"x": noise(n, 3), "trips": count(trips)} for n, trips in [(1, 4), (2, 0), (3, 1)]), device=device)


def test_a_loop_stops_when_its_data_says_so(device):
    made = model(
        """(float[3] x) => (float[3] y, int64[?] trips) {
        y, trips = Loop(, yes, x) <body = step (int64 i, bool on, float[3] a) => (bool go, float[3] b, int64 trip) {
            b = Add(a, a)
            top = ReduceMax<keepdims=0>(b)
            go = Less(top, most)
            trip = Identity(i) }> }""",
        {"yes": flag(1), "most": np.float32(100)},
    )
    check(made, *({"x": np.float32([1, top, 0])} for top in (2, 500, 30)), device=device)


def test_a_carried_value_may_change_in_rank(device):
    made = model(
        """(float[n,3] x) => (float y) {
        trips = Shape<end=1>(x)
        total = Loop(trips, , limit) <body = step (int64 i, bool on, float a) => (bool go, float b) {
            go = Identity(on)
            row = Gather(x, i)
            b = Add(a, row) }>
        y = Neg(total) }""",
        NUMBERS,
    )
    engine = tactica.build(made, device=device, effort=0)
    for x in (noise(4, 3), noise(1, 3)):
        assert_close(engine.run({"x": x}), {"y": -x.sum(0)})
    assert engine.outputs[0].shape == (3,)


def test_nested_loops_read_outer_tensors(device):
    made = model(
        """(float[2] x, int64 trips) => (float[2] y) {
        y = Loop(trips, , x) <body = outer (int64 i, bool on, float[2] a) => (bool go, float[2] b) {
            go = Identity(on)
            b = Loop(i, , a) <body = inner (int64 j, bool on2, float[2] c) => (bool go2, float[2] d) {
                go2 = Identity(on2)
                e = Mul(c, x)
                d = Add(e, a) }> }> }"""
    )
    check(made, *({"x": noise(2), "trips": count(trips)} for trips in (4, 0, 1)), device=device)


def test_a_scan_follows_its_axes_and_directions(device):
    made = model("""(float[b,2] first, float[b,t,2] x, float[t,b,2] z) => (float[b,2] last, float[b,2,t] y) {
        last, y = Scan(first, x, z) <num_scan_inputs=2, scan_input_axes=[1,0], scan_input_directions=[1,0],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = step (float[b,2] s, float[b,2] p, float[b,2] q) => (float[b,2] n, float[b,2] o) {
                m = Mul(s, p)
                n = Add(m, q)
                o = Neg(n) }> }""")
    runs = [{"first": noise(b, 2), "x": noise(b, t, 2), "z": noise(t, b, 2, seed=1)} for b, t in [(3, 5), (1, 1)]]
    check(made, *runs, device=device)


def test_an_opset_8_scan_pads_short_sequences(device):
    made = model(
        """(int64[2] lengths, float[2,1] first, float[2,3,1] x) => (float[2,1] last, float[2,3,1] y) {
        last, y = Scan(lengths, first, x) <num_scan_inputs=1, directions=[1],
            body = step (float[1] s, float[1] p) => (float[1] n, float[1] o) { n = Add(s, p) o = Identity(n) }> }""",
        opset=8,
    )
    check(made, {"lengths": count([2, 3]), "first": noise(2, 1), "x": noise(2, 3, 1)}, device=device)


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, 'direction="bidirectional"'),
        ("LSTM", 4, "clip=0.7, input_forget=1"),
        ("GRU", 3, 'direction="reverse", linear_before_reset=1'),
        ("GRU", 3, 'direction="bidirectional"'),
        pytest.param("RNN", 1, 'direction="bidirectional", activations=["Relu", "Tanh"]', marks=needs_recent_reference),
    ],
)
def test_a_recurrent_layer_takes_sequences_of_different_lengths(op, gates, attributes, device):
    ways = 1 + ("bidirectional" in attributes)
    weights = {"w": noise(ways, gates * 4, 3), "r": noise(ways, gates * 4, 4) / 2, "b": noise(ways, gates * 8)}
    made = model(
        f"""(float[t,n,3] x, int32[n] lengths, float[{ways},n,4] h) => (float[t,{ways},n,4] y, float[{ways},n,4] end) {{
        y, end = {op}<hidden_size=4, {attributes}>(x, w, r, b, lengths, h) }}""",
        weights,
    )
    runs = [
        {"x": noise(max(lengths), len(lengths), 3), "lengths": np.int32(lengths), "h": noise(ways, len(lengths), 4)}
        for lengths in ([9, 2, 5], [1], [4, 0])
    ]
    check(made, *runs, device=device)


def test_functions_nest_pass_attributes_down_and_keep_their_names_to_themselves(device):
    made = model(
        """(float[n] x) => (float[n] y) { t = local.Twice<slope=0.3>(x) y = Add(t, x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (y) => (x) { t = local.Once<alpha: float = @slope>(y) x = local.Once(t) }
        <domain: "local", opset_import: ["" : 18]>
        Once <alpha: float = 2.0> (t) => (y) { y = LeakyRelu<alpha: float = @alpha>(t) }""",
        imports=', "local" : 1',
    )
    x = noise(7)
    got = tactica.build(made, device=device, effort=0).run({"x": x})
    assert_close(got, {"y": x + np.where(x < 0, x * np.float32(0.6), x)})


def test_a_constant_that_a_loop_only_hands_on_stays_a_constant(device):
    made = model(
        """(float[n] x, int64 trips) => (int64[1] axes, float[n] y) {
        axes, y = Loop(trips, , zero, x) <body = step (int64 i, bool on, int64[1] p, float[n] a)
                => (bool go, int64[1] q, float[n] b) {
            go = Identity(on)
            q = Identity(p)
            mean = ReduceMean(a, p)
            b = Add(a, mean) }> }""",
        NUMBERS,
    )
    engine = check(made, *({"x": noise(5), "trips": count(trips)} for trips in (3, 0)), device=device)
    assert sum(engine.report.steps.values()) <= 4


def test_an_axis_and_a_rank_may_be_computed_from_data(device):
    made = model(
        """(float[2,3] x, int64[70] votes) => (float[?] y, float[?] z) {
        axis = ArgMax(votes)
        y = ReduceSum<keepdims=0>(x, axis)
        long = Greater(votes, one)
        dims = Compress(votes, long)
        shaped = Reshape(x, dims)
        top = Softmax(shaped)
        z = Reshape(top, flat) }""",
        NUMBERS,
    )
    runs = [{"x": noise(2, 3), "votes": np.pad(count(votes), (0, 67))} for votes in ([2, 3, 0], [6, 0, 0], [0, 0, 6])]
    engine = check(made, *runs[:2], device=device)
    with pytest.raises(tactica.Error, match=r"ReduceSum.*among \[-2, -1, 0, 1\], not 2"):
        engine.run(runs[2])
