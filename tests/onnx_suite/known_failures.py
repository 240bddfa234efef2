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
    "ONNX's reference aligns to the unrounded size. tactica aligns to the last pixel, as PyTorch and onnxruntime do.": [
        "resize_downsample_scales_cubic_align_corners",
        "resize_downsample_scales_linear_align_corners",
    ],
    "ONNX's reference counts indices in the inferred shape. tactica counts in `output_shape`, as onnxruntime does.": [
        "maxunpool_export_with_output_shape"
    ],
    "Two of 192 values are off by two float16 steps, because fused steps are not rounded to float16 in between.": [
        "attention_4d_causal_fp16_expanded"
    ],
    "On some CPUs only. Its logits are all 9.5e9; BLAS differs in the last bit of a few, which Softmax magnifies.": [
        "squeezenet"
    ],
    "The suite's comparison fails on any sequence that holds a scalar, as the expected one does.": ["loop16_seq_none"],
}
if tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24):
    _BY_REASON[
        "From onnx 1.24, whose reference counts a window's overhang as padding. onnx 1.23 and onnxruntime do not."
    ] = ["averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
FAILURES = {f"test_{name}": reason for reason, names in _BY_REASON.items() for name in names}
GPU_FAILURES = dict.fromkeys(
    ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"],
    "On a GPU only. Up to 2 of 192 values are off by up to 1.4e-3, as tensor cores take Softmax's weights in float16.",
)
