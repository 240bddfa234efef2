"""The enumerations of the layers' attributes."""

from .._enums import numbered

ActivationType = numbered(
    "ActivationType",
    """RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH THRESHOLDED_RELU GELU_ERF
    GELU_TANH""",
)
BoundingBoxFormat = numbered("BoundingBoxFormat", "CORNER_PAIRS CENTER_SIZES")
CumulativeOperation = numbered("CumulativeOperation", "SUM")
ElementWiseOperation = numbered(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
FillOperation = numbered("FillOperation", "LINSPACE RANDOM_UNIFORM RANDOM_NORMAL")
GatherMode = numbered("GatherMode", "DEFAULT ELEMENT ND")
InterpolationMode = ResizeMode = numbered("InterpolationMode", "NEAREST LINEAR CUBIC")
LoopOutput = numbered("LoopOutput", "LAST_VALUE CONCATENATE REVERSE")
MatrixOperation = numbered("MatrixOperation", "NONE TRANSPOSE VECTOR")
PaddingMode = numbered("PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER")
PluginFieldType = numbered("PluginFieldType", "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 CHAR DIMS UNKNOWN BF16 INT64")
PoolingType = numbered("PoolingType", "MAX AVERAGE MAX_AVERAGE_BLEND")
ReduceOperation = numbered("ReduceOperation", "SUM PROD MAX MIN AVG")
ResizeCoordinateTransformation = numbered("ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL")
ResizeRoundMode = numbered("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")
ResizeSelector = numbered("ResizeSelector", "FORMULA UPPER")
SampleMode = SliceMode = numbered("SampleMode", "STRICT_BOUNDS WRAP CLAMP FILL REFLECT", DEFAULT=0)
ScaleMode = numbered("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
ScatterMode = numbered("ScatterMode", "ELEMENT ND")
TensorRTPhase = numbered("TensorRTPhase", "BUILD RUNTIME")
TopKOperation = numbered("TopKOperation", "MAX MIN")
TripLimit = numbered("TripLimit", "COUNT WHILE")
UnaryOperation = numbered(
    "UnaryOperation",
    """EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF NOT SIGN ROUND
    ISINF ISNAN""",
)
