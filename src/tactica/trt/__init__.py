"""TensorRT's Python API, served by tactica: `import tactica.trt as trt`. See docs/migrating.md."""

# ruff: noqa: F401, F403
import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from ._base import unavailable as _unavailable
from ._callbacks import (
    IGpuAllocator,
    IGpuAsyncAllocator,
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
    IOutputAllocator,
    IProfiler,
    IProgressMonitor,
    IStreamReader,
    IStreamReaderV2,
    IStreamWriter,
    Profiler,
)
from ._config import IBuilderConfig, IOptimizationProfile, ITimingCache
from ._context import IExecutionContext
from ._engine import ICudaEngine, Runtime
from ._enums import *
from ._enums import DataType, nptype
from ._inspector import EngineInspector
from ._install import install
from ._logging import ILogger, Logger
from ._values import Dims, Dims2, Dims3, Dims4, DimsHW, IHostMemory, Permutation, Weights, volume
from ._values import Version as _Version

__version__ = _Version("10.16.0")

float32, float16, bfloat16, fp8, fp4 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8, DataType.FP4
int4, int8, int32, int64, uint8 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64, DataType.UINT8
bool, e8m0 = DataType.BOOL, DataType.E8M0
tensorrt = _sys.modules[__name__]
"""Scripts annotate with names such as `trt.tensorrt.ICudaEngine`."""

# These import ONNX, which a script that only runs an engine should not wait for.
_LAZY_MODULES = {
    "_builder": "Builder",
    "_network": "INetworkDefinition",
    "_parser": "OnnxParser ParserError",
    "_refitter": "OnnxParserRefitter Refitter",
    "_layers.arithmetic": """IActivationLayer IUnaryLayer IElementWiseLayer IParametricReLULayer ISelectLayer
        IScaleLayer ISoftMaxLayer IRaggedSoftMaxLayer IReduceLayer ICumulativeLayer INormalizationLayer
        IMatrixMultiplyLayer IEinsumLayer IIdentityLayer ICastLayer IQuantizeLayer IDequantizeLayer""",
    "_layers.control": """ILoopBoundaryLayer ITripLimitLayer IRecurrenceLayer IIteratorLayer ILoopOutputLayer
        ILoop IIfConditionalBoundaryLayer IConditionLayer IIfConditionalInputLayer IIfConditionalOutputLayer
        IIfConditional IAssertionLayer""",
    "_layers.movement": """IConstantLayer IShapeLayer IFillLayer IConcatenationLayer IShuffleLayer ISqueezeLayer
        IUnsqueezeLayer ISliceLayer IResizeLayer IGridSampleLayer IReverseSequenceLayer""",
    "_layers.selection": "IGatherLayer IScatterLayer IOneHotLayer INonZeroLayer ITopKLayer INMSLayer",
    "_layers.windows": """IConvolutionLayer IDeconvolutionLayer IPoolingLayer ILRNLayer IPaddingLayer
        IFullyConnectedLayer""",
    "_layers.plugins": """IPluginRegistry IPluginV2Layer IPluginV3Layer PluginField PluginFieldCollection
        get_plugin_registry""",
    "_layers.records": "ILayer ITensor",
}
_LAZY = {name: module for module, names in _LAZY_MODULES.items() for name in names.split()}


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str = "") -> _Any:
    """There is nothing to load: the standard plugins are built in."""
    return True


def __getattr__(name: str) -> _Any:
    if name not in _LAZY:
        raise _unavailable("tensorrt", name)
    return getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]


__all__ = [name for name in __dir__() if name[0] != "_"]
