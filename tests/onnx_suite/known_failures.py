"""The tests of ONNX's backend suite that do not pass, each with its reason."""

import onnx

_BY_REASON = {
    "The expected values are one draw from NumPy's generator, which the model does not determine.": [
        f"bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")
    ],
    "The expected imaginary part holds float32 noise of 1.9e-7 where the exact value is 0; the test allows 1e-7.": [
        "dft_inverse",
        "dft_inverse_opset19",
    ],
    "Two of 192 values are off by two float16 steps, because fused steps are not rounded to float16 in between.": [
        "attention_4d_causal_fp16_expanded"
    ],
    "On some CPUs only. Its logits are all 9.5e9; BLAS differs in the last bit of a few, which Softmax magnifies.": [
        "squeezenet"
    ],
    "The suite's comparison fails on any sequence that holds a scalar, as the expected one does.": ["loop16_seq_none"],
}
_BEFORE_1_24 = {
    "Before onnx 1.24, whose reference aligns to the last pixel, as tactica, PyTorch and onnxruntime do.": [
        "resize_downsample_scales_cubic_align_corners",
        "resize_downsample_scales_linear_align_corners",
    ],
    "Before onnx 1.24, whose reference counts indices in `output_shape`, as tactica and onnxruntime do.": [
        "maxunpool_export_with_output_shape"
    ],
}
_FROM_1_24 = {
    "From onnx 1.24, whose reference counts a window's overhang as padding. onnx 1.23 and onnxruntime do not.": [
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ],
}
AGAINST_THEIR_OWN_GRAPH = dict.fromkeys(
    [
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{form}"
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for form in ("", "_ver18")
    ],
    "From onnx 1.24. Their graph takes the Log of a sum that rounds to 1, and they allow no absolute error.",
)


def _by_name(by_reason):
    return {f"test_{name}": reason for reason, names in by_reason.items() for name in names}


_IS_NEW = tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24)
FAILURES = _by_name(_BY_REASON | (_FROM_1_24 if _IS_NEW else _BEFORE_1_24)) | AGAINST_THEIR_OWN_GRAPH
IN_ANY_VERSION = _by_name(_BY_REASON | _BEFORE_1_24 | _FROM_1_24) | AGAINST_THEIR_OWN_GRAPH
GPU_FAILURES = dict.fromkeys(
    ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"],
    "On a GPU only. Up to 2 of 192 values are off by up to 1.4e-3, as tensor cores take Softmax's weights in float16.",
)
