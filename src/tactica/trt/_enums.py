"""The enumerations, with the values of TensorRT 10.16. Names that only version 8 has take unused values."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np

from tactica.errors import Error

from ._base import unavailable


class _Meta(enum.EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        try:
            return vars(cls)["_member_map_"][name]
        except KeyError:
            raise unavailable(cls.__name__, name) from None


class _Enum(int, enum.Enum, metaclass=_Meta):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __bool__(self) -> bool:  # As TensorRT's are, so that `dtype or default` keeps FLOAT.
        return True


def _numbered(name: str, members: str, **others: int) -> Any:
    """`members` count from 0."""
    values = {member: value for value, member in enumerate(members.split())} | others
    return _Enum(name, values, module=__name__)  # type: ignore[call-overload,call-arg,arg-type]


class DataType(_Enum):
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64, INT4, FP4, E8M0 = range(12)
    # TensorRT would narrow or refuse these. Here inputs and outputs keep the model's types.
    DOUBLE, INT16, UINT16, UINT32, UINT64 = range(100, 105)

    @property
    def itemsize(self) -> Any:
        return 0.5 if self in (DataType.INT4, DataType.FP4) else numpy_type(self).itemsize


_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "DOUBLE": "float64",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}


def numpy_type(dtype: DataType) -> np.dtype[Any]:
    name = _NUMPY_NAMES.get(dtype.name, dtype.name.lower())
    return np.dtype(getattr(ml_dtypes, name, name))


_BY_NUMPY_NAME = {numpy_type(dtype).name: dtype for dtype in DataType}


def data_type(dtype: np.dtype[Any], tensor: str) -> DataType:
    if dtype.name not in _BY_NUMPY_NAME:
        held = "strings, a sequence or an optional" if dtype.kind in "OUS" else dtype.name
        raise Error(f"{tensor!r} holds {held}, for which TensorRT's API has no type. Use tactica.build and engine.run.")
    return _BY_NUMPY_NAME[dtype.name]


def is_shape_type(dtype: np.dtype[Any]) -> bool:
    """Only such inputs are shape tensors, passed on the host. Others that decide shapes are read from the device."""
    return dtype.name in ("int32", "int64")


def nptype(trt_type: DataType) -> Any:
    """The NumPy scalar type. Raises TypeError where NumPy has none of its own."""
    if isinstance(trt_type, DataType) and (scalar := numpy_type(trt_type).type).__module__ == "numpy":
        return scalar
    raise TypeError(f"NumPy has no type for {trt_type}.")


Severity = _numbered("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
BuilderFlag = _numbered(
    "BuilderFlag",
    """FP16 INT8 DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS SAFETY_SCOPE
    OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS DIRECT_IO REJECT_EMPTY_ALGORITHMS VERSION_COMPATIBLE
    EXCLUDE_LEAN_RUNTIME FP8 ERROR_ON_TIMING_CACHE_MISS BF16 DISABLE_COMPILATION_CACHE STRIP_PLAN REFIT_IDENTICAL
    WEIGHT_STREAMING INT4 REFIT_INDIVIDUAL STRICT_NANS MONITOR_MEMORY FP4 EDITABLE_TIMING_CACHE
    DISTRIBUTIVE_INDEPENDENCE STRICT_TYPES ENABLE_TACTIC_HEURISTIC""",
    WEIGHTLESS=19,
)
NetworkDefinitionCreationFlag = _numbered(
    "NetworkDefinitionCreationFlag",
    "EXPLICIT_BATCH STRONGLY_TYPED PREFER_JIT_PYTHON_PLUGINS PREFER_AOT_PYTHON_PLUGINS EXPLICIT_PRECISION",
)
MemoryPoolType = _numbered(
    "MemoryPoolType", "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM TACTIC_SHARED_MEMORY"
)
TensorIOMode = _numbered("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _numbered("TensorLocation", "DEVICE HOST")
DeviceType = _numbered("DeviceType", "GPU DLA")
TensorFormat = _numbered(
    "TensorFormat", "LINEAR CHW2 HWC8 CHW4 CHW16 CHW32 DHWC8 CDHW32 HWC DLA_LINEAR DLA_HWC4 HWC16 DHWC"
)
ProfilingVerbosity = _numbered("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED", DEFAULT=0, VERBOSE=2)
LayerInformationFormat = _numbered("LayerInformationFormat", "ONELINE JSON")
TacticSource = _numbered("TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
PreviewFeature = _numbered(
    "PreviewFeature",
    """PROFILE_SHARING_0806 ALIASED_PLUGIN_IO_10_03 RUNTIME_ACTIVATION_RESIZE_10_10 FASTER_DYNAMIC_SHAPES_0805
    DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805""",
)
CalibrationAlgoType = _numbered(
    "CalibrationAlgoType", "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION"
)
QuantizationFlag = _numbered("QuantizationFlag", "CALIBRATE_BEFORE_FUSION")
HardwareCompatibilityLevel = _numbered("HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY")
RuntimePlatform = _numbered("RuntimePlatform", "SAME_AS_BUILD WINDOWS_AMD64")
EngineCapability = _numbered("EngineCapability", "STANDARD SAFETY DLA_STANDALONE", DEFAULT=0)
TilingOptimizationLevel = _numbered("TilingOptimizationLevel", "NONE FAST MODERATE FULL")
ExecutionContextAllocationStrategy = _numbered(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED"
)
OnnxParserFlag = _numbered("OnnxParserFlag", "NATIVE_INSTANCENORM")
WeightsRole = _numbered("WeightsRole", "KERNEL BIAS SHIFT SCALE CONSTANT ANY")
ErrorCode = _numbered(
    "ErrorCode",
    """SUCCESS INTERNAL_ERROR MEM_ALLOC_FAILED MODEL_DESERIALIZE_FAILED INVALID_VALUE INVALID_GRAPH INVALID_NODE
    UNSUPPORTED_GRAPH UNSUPPORTED_NODE UNSUPPORTED_NODE_ATTR UNSUPPORTED_NODE_INPUT UNSUPPORTED_NODE_DATATYPE
    UNSUPPORTED_NODE_DYNAMIC UNSUPPORTED_NODE_SHAPE REFIT_FAILED""",
)
LayerType = _numbered(
    "LayerType",
    """CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION ELEMENTWISE PLUGIN UNARY
    PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX CONSTANT IDENTITY PLUGIN_V2 SLICE SHAPE
    PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR LOOP_OUTPUT SELECT FILL QUANTIZE DEQUANTIZE CONDITION
    CONDITIONAL_INPUT CONDITIONAL_OUTPUT SCATTER EINSUM ASSERTION ONE_HOT NON_ZERO GRID_SAMPLE NMS REVERSE_SEQUENCE
    NORMALIZATION PLUGIN_V3 SQUEEZE UNSQUEEZE CUMULATIVE DYNAMIC_QUANTIZE ATTENTION_INPUT ATTENTION_OUTPUT""",
    FULLY_CONNECTED=100,
    OTHER=101,
)

# Those of the layers' attributes
ActivationType = _numbered(
    "ActivationType",
    """RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH THRESHOLDED_RELU GELU_ERF
    GELU_TANH""",
)
BoundingBoxFormat = _numbered("BoundingBoxFormat", "CORNER_PAIRS CENTER_SIZES")
CumulativeOperation = _numbered("CumulativeOperation", "SUM")
ElementWiseOperation = _numbered(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
FillOperation = _numbered("FillOperation", "LINSPACE RANDOM_UNIFORM RANDOM_NORMAL")
GatherMode = _numbered("GatherMode", "DEFAULT ELEMENT ND")
InterpolationMode = ResizeMode = _numbered("InterpolationMode", "NEAREST LINEAR CUBIC")
LoopOutput = _numbered("LoopOutput", "LAST_VALUE CONCATENATE REVERSE")
MatrixOperation = _numbered("MatrixOperation", "NONE TRANSPOSE VECTOR")
PaddingMode = _numbered("PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER")
PluginFieldType = _numbered("PluginFieldType", "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 CHAR DIMS UNKNOWN BF16 INT64")
PoolingType = _numbered("PoolingType", "MAX AVERAGE MAX_AVERAGE_BLEND")
ReduceOperation = _numbered("ReduceOperation", "SUM PROD MAX MIN AVG")
ResizeCoordinateTransformation = _numbered("ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL")
ResizeRoundMode = _numbered("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")
ResizeSelector = _numbered("ResizeSelector", "FORMULA UPPER")
SampleMode = SliceMode = _numbered("SampleMode", "STRICT_BOUNDS WRAP CLAMP FILL REFLECT", DEFAULT=0)
ScaleMode = _numbered("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
ScatterMode = _numbered("ScatterMode", "ELEMENT ND")
TensorRTPhase = _numbered("TensorRTPhase", "BUILD RUNTIME")
TopKOperation = _numbered("TopKOperation", "MAX MIN")
TripLimit = _numbered("TripLimit", "COUNT WHILE")
UnaryOperation = _numbered(
    "UnaryOperation",
    """EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF NOT SIGN ROUND
    ISINF ISNAN""",
)

# Scripts reach Severity through their logger.
__all__ = [name for name, value in globals().items() if isinstance(value, _Meta) and value not in (_Enum, Severity)]
