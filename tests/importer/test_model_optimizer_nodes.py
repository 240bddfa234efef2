"""Model Optimizer's quantization nodes, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from one_node import built
from support import assert_close, model, noise

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
X = noise(3, 64) * np.float32([[1], [0], [40]])


def rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.nan_to_num(x).clip(-largest, largest).astype(dtype).astype(np.float32)


def peaks(x, size):
    return abs(x).reshape(len(x), -1, size).max(2).repeat(size, 1)


def nvfp4(x, whole, rounds_first):
    exact = peaks(x, 16) / 6 / whole
    return rounded(x / ((rounded(exact, FP8) if rounds_first else exact) * whole), FP4) * rounded(exact, FP8) * whole


def mxfp8(x):
    steps = np.exp2(np.ceil(np.log2(peaks(x, 32) / 448)))
    return rounded(x / steps, FP8) * steps


ROWS, BLOCKS = np.float32([0.01, 1, 0.05]), 0.1 + abs(noise(3, 2))
CASES = {
    "fp8 by row": (
        "q = trt.TRT_FP8QuantizeLinear<axis=0>(x, s) y = trt.TRT_FP8DequantizeLinear<axis=0>(q, s)",
        ROWS,
        lambda: rounded(X / ROWS[:, None], FP8) * ROWS[:, None],
    ),
    "int4": (
        "q = TRT_INT4QuantizeLinear<axis=1, block_size=32>(x, s) y = TRT_INT4DequantizeLinear<block_size=32>(q, s)",
        BLOCKS,
        lambda: np.rint(X / BLOCKS.repeat(32, 1)).clip(-8, 7) * BLOCKS.repeat(32, 1),
    ),
    "int4 as exported": (
        "y = trt.DequantizeLinear<axis=0, block_size=32>(x, s)",
        BLOCKS,
        lambda: np.rint(X / BLOCKS.repeat(32, 1)).clip(-8, 7) * BLOCKS.repeat(32, 1),
    ),
    "nvfp4": (
        """q, scales = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, s)
        steps = DequantizeLinear(scales, s) y = DequantizeLinear<axis=-1, block_size=16>(q, steps)""",
        np.float32(0.02),
        lambda: nvfp4(X, np.float32(0.02), True),
    ),
    "nvfp4 as exported": ("y = trt.TRT_FP4QDQ<block_size=16>(x)", 0, lambda: nvfp4(X, abs(X).max() / 6 / 448, False)),
    "mxfp8": (
        """q, scales = trt.TRT_MXFP8DynamicQuantize<axis=-1, block_size=32, output_dtype=17>(x)
        y = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>(q, scales)""",
        0,
        lambda: mxfp8(X),
    ),
    "mxfp8 weights": (
        "q = Cast<to=17>(x) y = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>(q, s)",
        np.uint8([[120, 127], [0, 1], [130, 125]]),
        lambda: rounded(X, FP8) * np.exp2(np.float32([[-7, 0], [0, 0], [3, -2]])).repeat(32, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_quantization_nodes(device, name):
    nodes, scale, expected = CASES[name]
    made = model(f"(float[3,64] x) => (float[3,64] y) {{ {nodes} }}", {"s": scale}, 23, ', "trt" : 1')
    with np.errstate(all="ignore"):
        wanted = expected()
    assert_close(built(made, device).run({"x": X}), {"y": wanted}, 1e-6)
