"""Every code of every narrow type, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from one_node import Fixed, agrees, built, by_the_standard, one_node
from onnx.helper import np_dtype_to_tensor_dtype

FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]
FLOATS += [getattr(ml_dtypes, f"float8_{form}") for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]


def cast(device, x, dtype):
    made, (inputs,) = one_node("Cast", [x], opset=28, to=np_dtype_to_tensor_dtype(np.dtype(dtype)), saturate=0)
    return built(made, device).run(inputs)["y"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
def test_narrow_floats_decode_exactly_and_round_to_even(device, dtype):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    values = codes.astype(np.float32)
    np.testing.assert_array_equal(cast(device, codes, np.float32), values, strict=True)

    finite = np.unique(values[np.isfinite(values)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    x = np.concatenate([finite, ties, np.nextafter(ties, 1e38), np.nextafter(ties, -1e38), finite[[0, -1]] * 1.5])
    got, wanted = (y.astype(np.float32) for y in (cast(device, x, dtype), x.astype(dtype)))
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize(
    "zero", [np.int8(-3), np.uint8(129), np.int16(7), ml_dtypes.uint4(3), ml_dtypes.int2(-1)], ids=repr
)
def test_quantizing_rounds_ties_to_even_and_saturates(device, zero):
    x = np.float32([*np.arange(-600, 600) / 4, 1e6, -1e6])
    made, (inputs,) = one_node("QuantizeLinear", [x, Fixed(0.5, np.float32), Fixed(zero)], opset=25)
    engine, limits = built(made, device), ml_dtypes.iinfo(np.asarray(zero).dtype)
    wanted = np.clip(np.rint(x * 2) + int(zero), limits.min, limits.max)
    np.testing.assert_array_equal(engine.run(inputs)["y"].astype(int), wanted)
    x[:3] = np.inf, -np.inf, np.nan
    assert engine.run(inputs)["y"][:3].astype(int).tolist() == [limits.max, limits.min, limits.min]


def test_integer_gemm_scales_in_floats(device):
    a, b = np.arange(12, dtype=np.int32).reshape(3, 4), np.arange(8, dtype=np.int32).reshape(4, 2) * 2
    agrees(device, "Gemm", [a, b, np.int32([4, 8])], alpha=0.5, beta=1.25, oracle=by_the_standard)
