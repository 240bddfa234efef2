"""Where the CPU's kernels are written in a roundabout way for the C compiler's sake, they are still exact."""

import subprocess

import numpy as np
import pytest
from support import check, model, noise

import tactica
from tactica.backends.cpu.compiler import find_compiler, prelude


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64), ("float16", np.float16)])
def test_a_long_maximum_or_minimum_keeps_nan_infinities_and_signs(name, dtype):
    made = model(f"({name}[?,?] x) => (high, low) {{ high = ReduceMax(x, last) low = ReduceMin(x, last) }}",
                 {"last": np.int64([1])})  # fmt: skip
    x = noise(8, 77, dtype=dtype)
    x[0, 40], x[1, 76], x[2, 3:5], x[3] = np.nan, -np.nan, [np.inf, -np.inf], -np.inf
    x[4], x[5], x[6] = np.abs(x[4]), -np.abs(x[5]), x[6] * np.finfo(dtype).smallest_subnormal
    got = tactica.build(made, device="cpu").run({"x": x})
    np.testing.assert_array_equal(got["high"], x.max(1, keepdims=True), strict=True)
    np.testing.assert_array_equal(got["low"], x.min(1, keepdims=True), strict=True)


def test_every_int64_is_rounded_to_the_nearest_float():
    ties = [(2**24 + odd) * 2**shift + nudge for odd in (1, 3) for shift in range(39) for nudge in (-1, 0, 1)]
    rng = np.random.default_rng(0)
    x = np.int64(
        [0, 1, 2**32 - 1, 2**53, 2**63 - 1, *ties, *rng.integers(2**63, size=999) >> rng.integers(63, size=999)]
    )
    x = np.concatenate([x, -x, ~x])
    got = tactica.build(model("(int64[?] x) => (y) { y = Cast<to = 1>(x) }"), device="cpu").run({"x": x})
    assert got["y"].tobytes() == x.astype(np.float32).tobytes()


@pytest.mark.parametrize("width", [2, 6, 12, 16, 17])
def test_short_rows_that_come_from_either_of_two_tensors_are_right(width):
    """GCC 12 vectorizes such loads across rows, and then gives them the masks of their neighbours."""
    made = model(f"(float[N,?,{width}] a, float[N,?,{width}] b) => (y, z) {{ y = Concat<axis = 1>(a, b) "
                 "p = Reshape(a, rows) q = Reshape(b, rows) z = Concat<axis = 0>(p, q) }",
                 {"rows": np.int64([-1, width])})  # fmt: skip
    lengths = [(1, 1), (5, 3), (2, 37), (19, 1)]
    runs = [{"a": noise(2, first, width), "b": noise(2, second, width, seed=1)} for first, second in lengths]
    check(made, *runs, tolerance=0)


@pytest.mark.parametrize("width", [2, 3, 5, 7])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_a_value_that_only_one_side_of_a_where_reads_is_right(name, dtype, width):
    """Left to itself, GCC 12 moves its load into that side, and so makes a masked load of it."""
    made = model(
        f"({name}[N,{width}] a, {name}[N,{width}] b) => (y) {{ "
        "above = Less(bar, b) w = Where(above, a, other) y = ReduceSum(w) }",
        {"bar": dtype(9 * noise(width, seed=2)), "other": dtype(-2)},
    )
    runs = [{"a": dtype(9 * noise(n, width)), "b": dtype(9 * noise(n, width, seed=1))} for n in (64, 9, 1)]
    check(made, *runs, profiles=dict.fromkeys("ab", ((1, width), (64, width), (64, width))), tolerance=1e-5)


@pytest.mark.parametrize("row", [(2,), (3,), (4,), (7,), (16, 3), (7, 7, 2)])
@pytest.mark.parametrize("name", ["float", "double"])
def test_a_sum_over_short_rows_that_are_read_backwards_counts_each_term_once(name, row):
    made = model(
        f"({name}[N,{','.join(map(str, row))}] x) => (y) {{ r = Slice(x, back, first, back, back) y = ReduceSum(r) }}",
        {"back": np.int64([-1]), "first": np.int64([-99])},
    )
    check(made, *({"x": noise(rows, *row, dtype="f" if name == "float" else "d")} for rows in (130, 37, 1)))


def test_a_clip_keeps_nan_and_bounds_infinities():
    made = model("(float[?] x) => (y) { y = Clip(x, low, high) }", {"low": np.float32(0), "high": np.float32(6)})
    x = np.tile(np.float32([np.nan, np.inf, -np.inf, -1, 0, 3, 6, 7, -np.nan]), 9)
    np.testing.assert_array_equal(tactica.build(made, device="cpu").run({"x": x})["y"], x.clip(0, 6), strict=True)


@pytest.mark.parametrize("channels", [8, 19, 300])
@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)",
        "AveragePool<kernel_shape=[2,3], pads=[0,2,1,0]>(a)",
        "Conv<group=CHANNELS, pads=[2,2,2,2]>(a, depthwise)",
        "GlobalAveragePool(a)",
        "Softmax<axis=2>(a)",
    ],
)
def test_a_reduction_over_pixels_holds_for_any_strip_of_channels(node, channels):
    made = model(
        f"(float[n,8,h,w] x) => (y) {{ a = Conv(x, first) b = {node.replace('CHANNELS', str(channels))} "
        "y = Conv(b, last) }",
        {"first": noise(channels, 8, 1, 1), "depthwise": noise(channels, 1, 5, 5), "last": noise(8, channels, 1, 1)},
    )
    profile = {"x": ((1, 8, 1, 1), (1, 8, 8, 8), (2, 8, 30, 30))}
    check(made, {"x": noise(1, 8, 2, 3)}, {"x": noise(2, 8, 9, 14)}, profiles=[profile], tolerance=1e-5)


def test_a_long_sum_down_columns_keeps_its_digits():
    made = model("(float[8000,?] x) => (y) { y = ReduceSum<keepdims=0>(x, first) }", {"first": np.int64([0])})
    x = np.full((8000, 259), 0.1, np.float32)
    np.testing.assert_allclose(tactica.build(made, device="cpu").run({"x": x})["y"], np.full(259, 800), rtol=1e-6)


@pytest.mark.parametrize("widths", [(40, 1, 23), (1, 64, 1), (16, 16, 16)])
def test_a_row_that_comes_from_several_tensors_is_right_in_each_piece(widths):
    inputs = dict(zip("abc", widths, strict=True))
    declared = ", ".join(f"float[N,{width}] {name}" for name, width in inputs.items())
    made = model(f"({declared}) => (y) {{ joined = Concat<axis = 1>(a, b, c) y = Relu(joined) }}")
    check(made, {name: noise(5, width, seed=ord(name)) for name, width in inputs.items()}, tolerance=0)


def test_the_prelude_declares_the_math_functions_as_newer_compilers_require():
    if (compiler := find_compiler()) is None:
        pytest.skip("needs a C compiler")
    command = [*(word for word in compiler.command if word != "-w"), "-Werror=implicit-function-declaration"]
    text = prelude() + "float probe(float x) { return powf(sqrtf(x), logf(x)); }"
    ended = subprocess.run([*command, "-fsyntax-only", "-x", "c", "-"], input=text, text=True, capture_output=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("length", range(8, 17))
def test_a_short_strip_of_accumulators_is_aligned(length):
    text = f"(float[N,4,{length}] x) => (float[N,4,3] y, int64[N,4,3] at) {{ y, at = TopK<axis=2>(x, k) }}"
    check(model(text, {"k": np.array([3])}), {"x": noise(5, 4, length)})
