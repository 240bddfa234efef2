"""Small models that have each tripped a compiler of this kind."""

import numpy as np
import onnx
import pytest
from support import assert_close, check, model, noise

import tactica


def ints(*values):
    return np.int64(values)


def test_slices_run_backward_from_bounds_out_of_range_and_gathers_count_from_the_end(device):
    made = model(
        """(float[n,m] x, int64[2,2] at) => (float[?,?] y, float[2,2,m] a, float[2,2] b, float[2] c) {
        y = Slice(x, starts, ends, axes, steps)
        a = Gather(x, at)
        b = GatherElements<axis=-1>(x, at)
        c = GatherND(x, at) }""",
        {"starts": ints(99, -2), "ends": ints(-(2**63), -99), "axes": ints(0, -1), "steps": ints(-1, -3)},
    )
    at = ints([-1, 0], [1, -2])
    check(made, *({"x": noise(n, m), "at": at} for n, m in [(2, 2), (5, 8), (3, 7)]), device=device)


def test_the_values_of_inputs_decide_shapes(device):
    made = model("""(float[n] x, int64[2] dims) => (float[?,?] a, float[?,?] b, float[?,?] c, float[?,?] d) {
        a = Reshape(x, dims)
        size = Shape(a)
        b = Tile(a, size)
        top = ReduceMax(x)
        c = Expand(top, size)
        d = ConstantOfShape<value = float[1] {7}>(size) }""")
    runs = [{"x": noise(n), "dims": ints(*dims)} for n, dims in [(6, (2, 3)), (6, (-1, 1)), (4, (0, -1))]]
    check(made, *runs, device=device)


def test_pads_to_a_window_multiple_are_undone_by_negative_pads(device):
    made = model(
        """(float[h,w] x) => (float[?,?] padded, float[h,w] y) {
        size = Shape(x)
        back = Neg(size)
        extra = Mod(back, window)
        column = Unsqueeze(extra, one)
        table = Pad(column, before)
        turned = Transpose(table)
        pads = Reshape(turned, flat)
        padded = Pad(x, pads)
        undo = Neg(pads)
        y = Pad(padded, undo) }""",
        {"window": np.int64(7), "one": ints(1), "before": ints(0, 1, 0, 0), "flat": ints(-1)},
    )
    check(made, *({"x": noise(h, w)} for h, w in [(7, 14), (1, 9), (13, 6)]), device=device)


def test_a_decoder_starts_with_an_empty_cache(device):
    made = model("""(float[1,t,4] x, float[1,p,4] past, float[1,?] mask) => (float[1,t,4] y, float[1,?,4] present) {
        present = Concat<axis=1>(past, x)
        keys = Transpose<perm=[0,2,1]>(present)
        scores = MatMul(x, keys)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, present) }""")
    runs = [{"x": noise(1, t, 4), "past": noise(1, p, 4), "mask": noise(1, t + p)} for t, p in [(3, 0), (1, 3), (1, 0)]]
    check(made, *runs, device=device)
    profile = {"x": ((1, 1, 4),) * 2 + ((1, 3, 4),), "past": ((1, 0, 4), (1, 2, 4), (1, 8, 4))}
    check(made, *runs, device=device, profiles=[{**profile, "mask": ((1, 1), (1, 3), (1, 11))}])


def test_empty_tensors_reduce_to_their_identities(device):
    made = model("""(float[n,m] x) => (float[m,m] p, float s, float top, float[?,m] c, float[n,m] soft) {
        t = Transpose(x)
        p = MatMul(t, x)
        s = ReduceSum<keepdims=0>(x)
        top = ReduceMax<keepdims=0>(x)
        c = Concat<axis=0>(x, p)
        soft = Softmax(x) }""")
    check(made, *({"x": noise(n, m)} for n, m in [(0, 3), (2, 3), (2, 0)]), device=device)


def test_outputs_may_be_inputs_weights_shapes_and_each_other(device):
    made = model(
        """(float[n] x, float[1] unused) => (float[n] x, float[2] w, int64 k, int64[1] size, float[n] a, float[n] b) {
        k = Constant<value_int=3>() size = Shape(x) a = Neg(x) b = Identity(a) }""",
        {"w": noise(2)},
    )
    inputs = {"x": noise(3), "unused": noise(1)}
    engine = check(made, inputs, device=device)
    first = engine.run(inputs)
    wanted = {name: array.copy() for name, array in first.items()}
    for name in ("x", "w", "k", "size", "a"):
        first[name][...] = 0
    assert first["b"].all()
    assert_close(engine.run(inputs), wanted, 0)


def test_an_opset_9_model_keeps_its_old_meanings(device):
    made = model(
        """(float[1,2,h,w] x) => (float[?,?,?,?] y, float[?,?,?,?] top, int64[?,?,?,?] at) {
        big = Upsample(x, scales)
        cut = Slice<starts=[1], ends=[1000], axes=[2]>(big)
        bounded = Clip<min=-0.5, max=0.5>(cut)
        padded = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(bounded)
        y = Softmax<axis=1>(padded)
        top, at = TopK<k=2>(x) }""",
        {"scales": np.float32([1, 1, 2, 2])},
        opset=9,
    )
    made.graph.input.append(onnx.helper.make_tensor_value_info("scales", onnx.TensorProto.FLOAT, [4]))
    check(made, {"x": noise(1, 2, 3, 2)}, {"x": noise(1, 2, 1, 5)}, device=device)


def test_ids_keep_all_64_bits(device):
    made = model(
        """(int64[n] ids) => (int64[n] high, float[n] y) {
        third = Div(ids, three)
        high = Mul(third, two)
        bucket = Mod(ids, rows)
        y = Gather(table, bucket) }""",
        {"three": ints(3), "two": ints(2), "rows": ints(97), "table": noise(97)},
    )
    check(made, {"ids": ints(2**62 + 1, -(2**61) - 7, 2**53 + 1, -1, 2**31)}, device=device)


def test_bytes_and_bools_are_sliced_turned_and_combined(device):
    made = model(
        """(uint8[h,w] image, bool[h,w] mask) => (uint8[w,?] y, bool[h,w] bright) {
        over = Greater(image, level)
        bright = And(over, mask)
        chosen = Where(bright, image, level)
        cut = Slice(chosen, start, end)
        y = Transpose(cut) }""",
        {"level": np.uint8(130), "start": ints(1), "end": ints(99)},
    )
    runs = [
        {"image": (np.abs(noise(h, w)) * 70).astype(np.uint8), "mask": noise(h, w) > 0} for h, w in [(9, 13), (2, 1)]
    ]
    check(made, *runs, device=device)


def test_a_kernel_may_come_from_an_input_and_have_any_size(device):
    made = model("(float[1,3,h,w] x, float[3,1,a,b] k) => (float[1,3,?,?] y) { t = Tanh(k) y = Conv<group=3>(x, t) }")
    check(made, *({"x": noise(1, 3, 9, 8), "k": noise(3, 1, a, b)} for a, b in [(3, 3), (1, 5), (9, 8)]), device=device)


def test_slices_are_updated_in_place_through_a_chain_of_scatters(device):
    made = model(
        """(float[n,4] x) => (float[n,4] y, float[n,4] first) {
        size = Shape<end=1>(x)
        n = Squeeze(size)
        rows = Range(zero, n, two)
        at = Unsqueeze(rows, last)
        old = GatherND(x, at)
        new = Exp(old)
        first = ScatterND(x, at, new)
        again = Gather(first, rows)
        newer = Neg(again)
        y = ScatterND(first, at, newer) }""",
        {"zero": np.int64(0), "two": np.int64(2), "last": ints(1)},
    )
    check(made, {"x": noise(7, 4)}, {"x": noise(1, 4)}, device=device)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,jk,...kl", [(2, 1, 3, 4), (4, 5), (3, 5, 2)]),
        ("bii,bj->j", [(2, 3, 3), (2, 4)]),
        ("bqc,bchw->bqhw", [(1, 3, 4), (1, 4, 2, 5)]),
    ],
)
def test_einsum_takes_dynamic_operands(equation, shapes, device):
    inputs = {f"x{k}": noise(*shape) for k, shape in enumerate(shapes)}
    declared = ", ".join(f"float[{','.join('?' * x.ndim)}] {name}" for name, x in inputs.items())
    made = model(f'({declared}) => (float y) {{ y = Einsum<equation="{equation}">({", ".join(inputs)}) }}')
    got = tactica.build(made, device=device, precision="fp32", effort=0).run(inputs)
    assert_close(got, {"y": np.einsum(equation, *inputs.values())})


def test_a_cache_write_past_the_end_is_reported(device):
    made = model(
        """(float[1,4,2] cache, float[1,2,2] new, int64[1] at) => (float[1,4,2] y) {
        [write] y = TensorScatter(cache, new, at) }""",
        opset=24,
    )
    engine = tactica.build(made, device=device, effort=0)
    for at in (3, -1):
        with pytest.raises(tactica.Error, match=r"'write'.*out of range"):
            engine.run({"cache": noise(1, 4, 2), "new": noise(1, 2, 2), "at": ints(at)})


def test_positions_that_follow_from_sizes_are_no_wait_for_data(device):
    made = model(
        """(float[a,b] x) => (int64[1,?] counting, float[?] y) {
        dims = Shape(x)
        rows = Shape<end=1>(x)
        ones = ConstantOfShape<value = int64[1] {1}>(rows)
        counting = NonZero(ones)
        long = Greater(dims, one)
        kept = Compress(dims, long)
        y = Reshape(x, kept) }""",
        {"one": ints(1)},
    )
    profile = {"x": ((1, 1), (1, 5), (900, 9))}
    engine = check(made, {"x": noise(1, 4)}, {"x": noise(700, 1)}, device=device, profiles=[profile])
    assert engine.report.steps == {"loop": 2}


def test_a_pad_does_not_repeat_what_it_cuts_off(device):
    made = model('(int64[n] x, int64[2] pads) => (int64[?] y) { y = Pad<mode="wrap">(x, pads) }', opset=19)
    got = tactica.build(made, device=device, effort=0).run({"x": ints(1, 2, 3, 4), "pads": ints(-1, 2)})
    assert got["y"].tolist() == [2, 3, 4, 2, 3]


def test_a_range_without_end_is_refused(device):
    made = model("(float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }")
    engine = check(made, dict(zip("abc", map(np.array, np.float32([5, 1, -1.5])), strict=True)), device=device)
    for given in np.float32([[0, 1, 0], [0, np.inf, 1], [np.nan, 1, 1]]):
        with pytest.raises(tactica.Error, match="finite bounds and a step other than 0"):
            engine.run(dict(zip("abc", given, strict=True)))
