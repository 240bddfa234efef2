# What TensorRT's messages mean. A message gets the first rule that fits it.
#
# phrases       Separated by |. Only letters and digits are compared, so quotes and line breaks do not matter, and numbers
#               of three digits or more are dropped. A * stands for up to 160 characters.
# words         Regular expressions that must all match an error's prose, in lower case and without its names and paths.
#               These rules come last, and sort messages that no phrase knows.
# strength      proof states the cause, sign points to it, and hint has gone with it before.
# about_tactic  It says why one tactic was skipped, which is harmless unless all were.
# background    It is said in many builds, and counts only where no tactic was found and nothing says why.
# follows       Any failed parse or build leads to it, so it counts only where the log shows none.
# explains      It is a warning that becomes the cause when an error of this other cause follows.

- cause: version-mismatch
  strength: hint
  follows: true
  phrases: >-
    NoneType object has no attribute create_execution_context | NoneType object has no attribute num_ | NoneType object
    has no attribute get_binding | NoneType object has no attribute get_tensor
  meaning: >-
    TensorRT gave None in place of an engine. Most often the file is from another TensorRT or GPU, or needs a plugin
    that is not loaded. TensorRT's logger says which.
  fixes:
    - &rebuild Build the engine again from the ONNX model, on the GPU and with the TensorRT that will run it.
    - Call trt.init_libnvinfer_plugins(logger, "") before the engine is loaded.

- cause: workspace
  strength: hint
  follows: true
  phrases: >-
    NoneType object has no attribute set_binding | NoneType object has no attribute set_input_shape | NoneType object
    has no attribute set_tensor_address | NoneType object has no attribute execute | NoneType object has no attribute
    set_optimization_profile | NoneType object has no attribute active_optimization_profile | unable to create TensorRT
    context | Unable to * create TensorRT execution context
  meaning: The engine was loaded, but TensorRT gave no context for it. Most often the GPU lacks the memory for one.
  fixes:
    - Stop other programs that use the GPU, or build again with smaller max shapes.

- cause: api-usage
  strength: hint
  phrases: >-
    incompatible function arguments | incompatible constructor arguments
  meaning: A call of TensorRT's was given an argument of the wrong type. If that is None, an earlier call failed.
  fixes:
    - See the line that starts "Invoked with". For None, turn the logger up and read what the earlier call said.

- cause: version-mismatch
  strength: proof
  phrases: >-
    BuilderFlag has no attribute FP16 | BuilderFlag has no attribute BF16 | BuilderFlag has no attribute INT8 |
    BuilderFlag has no attribute FP8 | has no attribute platform_has_fast | tensorrt * has no attribute IInt8 | Unknown
    option --fp16 | Unknown option --int8 | Unknown option --best
  meaning: >-
    The script asks the builder for a precision. From TensorRT 11 the model's own types decide it, and those settings
    are gone.
  fixes:
    - >-
      Convert the model to float16, as `tactica sanitize --fp-to-fp16` does, or export it with Q/DQ nodes. Then leave
      the setting out.
    - &other_version >-
      Or install the TensorRT that the script was written for, or run it unchanged with `python -m tactica.trt
      script.py`.

- cause: version-mismatch
  strength: proof
  phrases: >-
    has no attribute max_workspace_size | has no attribute fp16_mode | has no attribute int8_mode | has no attribute
    max_batch_size | has no attribute build_cuda_engine | Builder object has no attribute build_engine | Unknown option
    --workspace | Unknown option --explicitBatch | Unknown option --buildOnly | Unknown option --batch | Unknown option
    --maxBatch | unexpected keyword argument max_workspace_size | has no attribute strict_type_constraints | has no
    attribute int8_calibrator | has no attribute min_find_iterations
  meaning: The script builds in a way that TensorRT 8 or 10 removed.
  fixes:
    - >-
      Use config.set_memory_pool_limit for the workspace (--memPoolSize in trtexec), a profile for the batch, and
      builder.build_serialized_network(network, config) to build.
    - *other_version

- cause: version-mismatch
  strength: proof
  phrases: >-
    has no attribute num_bindings | has no attribute get_binding | has no attribute binding_is_input | has no attribute
    set_binding_shape | has no attribute execute_async | has no attribute num_io_tensors | has no attribute get_tensor_
    | has no attribute set_input_shape
  meaning: >-
    The script and this TensorRT address tensors differently. Names came with TensorRT 8.5, and binding numbers went
    with 10.
  fixes:
    - >-
      By name, the calls are num_io_tensors, get_tensor_name, get_tensor_shape, set_input_shape, set_tensor_address and
      execute_async_v3.
    - *other_version

- cause: platform
  strength: proof
  phrases: >-
    No module named tensorrt | module tensorrt has no attribute Logger | module tensorrt has no attribute __version__ |
    DLL load failed | Could not find nvinfer | Could not find module * nvinfer | LoadLibrary failed | Failed to load
    library | Could not open custom lib | could not open shared library | undefined symbol | GLIBCXX * not found |
    GLIBC_ * not found | Could not locate zlibwapi | trtexec command not found | nvinfer * No such file | Unable to load
    * nvinfer | export failure * WinError | Failed to load shared library | Failed to create TensorrtExecutionProvider |
    No module named pycuda | No module named cuda | Could not find a version that satisfies * tensorrt | NvInfer.h * No
    such file | cannot find -lnvinfer | undefined reference to * createInfer | entry point * could not be located |
    symbol lookup error | plugin should be compiled | TensorRT is not available | TensorRT is not installed | install
    TensorRT libraries | No matching distribution found for * tensorrt | Failed building wheel for * tensorrt | Failed
    building wheel for pycuda | No module named torch2trt | No module named torch_tensorrt | No module named polygraphy
    | No module named uff | No module named graphsurgeon | unable to find libtriton_tensorrt | TENSORRT_LIBRARY *
    NOTFOUND | missing TENSORRT_ | cuda_runtime * No such file | cudnn.h * No such file | NvOnnxParser.h * No such file
    | Cannot open include file * NvInfer | trtexec is not recognized | No such file or directory trtexec | frontend is
    not available in this build | TensorrtExecutionProvider is not in available | name trt is not defined | module
    tensorrt has no attribute Builder | module tensorrt has no attribute Runtime | Tensorflow has not been built with
    TensorRT | not compiled with TensorRT | TensorRT that Paddle depends on is not configured
  meaning: TensorRT, or a library that it needs, is missing or does not fit the others. The model is not at fault.
  fixes:
    - >-
      Install TensorRT into the Python that runs the script, for the driver's CUDA version, and put its libraries on
      LD_LIBRARY_PATH (on Windows, PATH).
    - See that no file or folder of your own is named tensorrt, and compile plugins against this TensorRT.

- cause: version-mismatch
  strength: proof
  phrases: >-
    tensorrt.tensorrt * has no attribute | tensorrt_bindings * has no attribute | module tensorrt has no attribute |
    nvinfer1 * has no member | cannot import name * from tensorrt | Unknown option | class nvinfer1 * no member | is not
    a member of nvinfer1 | invalid new-expression of abstract class | looser exception specification | looser throw
    specifier | Invalid TensorRT EP option | EnumMax< | NvCaffeParser.h | NvUffParser.h | NvUtils.h * No such file |
    cannot find -lnvparsers | cannot find -lnvcaffe_parser | nvinfer1 * marked override | no matching function for call
    to nvinfer1 | overriding virtual * nvinfer1 | has no attribute DISABLE_EXTERNAL | has no attribute EXPLICIT_ | type
    object tensorrt * has no attribute
  meaning: The script uses a name that this version of TensorRT does not have.
  fixes:
    - Look the name up in NVIDIA's migration guide for this version.
    - *other_version

- cause: bad-file
  strength: proof
  phrases: >-
    shift.count > 0 | scale.count > 0 | power.count > 0 | weightMap.find | kernel weights has count 0 but |
    kernelWeights.values != nullptr | Number of unused weights left | Invalid weight map file | shift weights has count
    0 | scale weights has count 0
  meaning: >-
    A layer was given no weights. The weights file lacks a name that the builder asks for, so it is from another variant
    or version of the model.
  fixes:
    - Write the weights file again from the model and the version that this builder was written for.

- cause: version-mismatch
  strength: proof
  phrases: >-
    Version tag does not match | not compatible with this version of TensorRT | expecting library version |
    stdVersionRead == serializationVersion | stdVersionRead == kSERIALIZATION_VERSION | Serialized Engine Version |
    safeVersionRead == safeSerializationVersion | old deserialization call on a newer plan | plan->header.version |
    serializationVersion | Timing cache header mismatch | Unsupported model IR version | plan was serialized with *
    version | Engine * created with * different version | deserialize * newer version | incompatible with this version
    of TensorRT | engine plan file is not compatible | Loaded TensorRT * but linked TensorFlow against | Incompatible
    serialized Torch-TensorRT | Program to be deserialized targets a different Torch-TensorRT ABI | built with an
    incompatible * TensorRT
  meaning: The engine was written by one version of TensorRT and is being read by another.
  fixes:
    - *rebuild
    - If both sides should be the same version, see which libnvinfer each really loads (ldd, LD_LIBRARY_PATH).

- cause: version-mismatch
  strength: proof
  phrases: >-
    generated on an incompatible device | expecting compute * got compute | Platform specific tag mismatch | No
    compatible device * found | was not built to run on the loaded TensorRT runtime platform | Compute capability
    mismatch | engine was not built for * platform
  meaning: The engine was built for another GPU or operating system than the one that is loading it.
  fixes:
    - *rebuild

- cause: version-mismatch
  strength: proof
  phrases: myelinVersionMismatch | Compiled against * but running against
  meaning: TensorRT has loaded another version of a CUDA library than the one that it was made for.
  fixes:
    - Install the cuBLAS and cuDNN that this TensorRT names, and put them first in LD_LIBRARY_PATH.

- cause: bad-file
  strength: sign
  phrases: >-
    plan->header.size == blobSize | Size specified in header does not match | CRC-32 checksum does not match | Cannot
    deserialize with an empty memory buffer | condition: (blob) != nullptr | condition: (size) > 0 | Length in header
    does not match | Mismatch between allocated memory size and expected size of serialized | Using an empty * plan |
    Stream reader * failed to read | nbBytesRead
  meaning: The engine file is empty, cut short or damaged.
  fixes:
    - Copy it again in binary mode, or build it again. Open it with "rb", and check the path.

- cause: version-mismatch
  strength: sign
  phrases: >-
    Assertion d == a + length | Deserialize * plugin * length | serialLength == | plugin * serialization size * mismatch
  meaning: >-
    A plugin read another number of bytes from the engine than was written, so the engine is from another version of
    that plugin.
  fixes:
    - Compile the plugin, and then build the engine again.

- cause: bad-file
  strength: hint
  phrases: >-
    utf-8 codec can't decode byte * invalid continuation byte | utf-8 codec can't decode byte * invalid start byte
  meaning: >-
    A binary file was read as text. Ultralytics does so with an engine that it did not write, since it expects its own
    JSON at the start.
  fixes:
    - Open engines and models with "rb". For Ultralytics, export with `yolo export format=engine`, or upgrade it.

- cause: version-mismatch
  strength: sign
  phrases: Magic tag does not match | magicTagRead ==  | magicTag == kEXPECTED_MAGIC_TAG | header.magicTag
  meaning: The file does not begin as this TensorRT's engines do. It is from another version, or is not a bare engine.
  fixes:
    - *rebuild
    - If Ultralytics wrote it, strip the length and the JSON that it puts before the engine.

- cause: quantization
  strength: proof
  phrases: >-
    no scaling factors detected | must have dynamic range set | Builder failed while configuring INT8 | Calibration
    profile is not defined | getBatch * exception | Exception caught in get_batch | Calibration table does not match |
    Calibration failure occurred | Calibrator * must be | dynamic range * must be | calibration * batch size * must |
    INT8_CALIB_ * not set | Tensor * scale not found in calibration | Failed to read INT8 calibration table | Failed to
    set INT8 dynamic range | requires * calibrator | no calibrator * provided | INT8 calibration file not specified *
    error | calibration * is empty
  meaning: The build asks for int8, but TensorRT has no range for some tensors.
  fixes:
    - >-
      Give a calibrator that yields at least one batch, or a cache made for this model; or export with Q/DQ nodes; or
      leave int8 out.

- cause: quantization
  strength: proof
  phrases: >-
    Scale coefficients must all be positive | scaleAllPositive | Int8 constant is only allowed before DQ | Quantized
    constant * is only allowed before | int8 is not configured in the builder | scale and zero point must have the same
    | number of scales is not equal | Quantization to INT4 | only allows FP8, INT8 | qdqGraphOptimizer | Q/DQ layers *
    calibrat | Custom QDQ ops are | Quantization axis attribute | must contains all zeros | Cannot have scale with no
    coefficients | Only a single blocking dimension | Inferred block size | rank for the scale tensor | output_dtype *
    zero-point | inputs for the * QuantizeLinear | inputs for the DequantizeLinear | Failed to create Dequantize layer |
    Failed to create Quantize layer | invalid weights type of Int8 | In function importQuantizeLinear | In function
    importDequantizeLinear
  meaning: The model's Q/DQ nodes are not as TensorRT wants them.
  fixes:
    - >-
      Quantize again for TensorRT: symmetric, with positive scales, float biases, and a DequantizeLinear straight after
      each int8 weight. Build with --int8 or --stronglyTyped.

- cause: dynamic-shape
  strength: proof
  phrases: >-
    IIfConditionalOutputLayer inputs must have the same | IIfConditionalOutputLayer * same shape |
    IIfConditionalOutputLayer * dimensions not compatible | dimensions not compatible for if-conditional | inputs to
    IRecurrenceLayer | IRecurrenceLayer inputs | Recurrence * shape * must | IIfConditionalOutputLayer * same rank
  meaning: >-
    A value's shape differs between the branches of an If, or between the trips of a Loop, and TensorRT needs one shape.
    PyTorch exports such an If for a squeeze of a dynamic axis.
  fixes:
    - Replace squeeze(dim) by an index or a reshape, or keep what the loop carries at one size.
    - &fold >-
      Fold the shape arithmetic first: tactica sanitize model.onnx --fold-constants --output folded.onnx.
    - &static >-
      Make the shapes static: export without dynamic axes, or add --override-input-shapes to `tactica sanitize`.

- cause: dynamic-shape
  strength: proof
  phrases: has no shape specified | Please run shape inference
  meaning: onnxruntime gives TensorRT a part of the model whose input has no recorded shape.
  fixes:
    - >-
      Record the shapes: tactica sanitize model.onnx --output shaped.onnx, or onnxruntime's symbolic_shape_infer.

- cause: unsupported-type
  strength: proof
  phrases: >-
    legalUINT8 | does not support * types for intermediate | Unsupported ONNX data type | Unsupported data type |
    Unsupported cast | Found unsupported datatype | Found unsupported input type | Assertion failed: convertDtype |
    UNSUPPORTED_NODE_DATATYPE | must have type * but | has incompatible input types | does not support * data type |
    must have same input types | is not a supported type | kUINT8 * only supported | unsupported type | Int32 is not
    supported | does not support BOOL | Failed to cast | Unexpected type in resetWeightsType | have incompatible types |
    element type * differs from | must not be Int32 | consistent with input/output data types | shape tensor must have
    type | must have same type | must be of same type | only activation types allowed | must be an activation type |
    support INT32 inputs | on INT32 or BOOL inputs | does not support the given inputs and operator | does not support
    operator * type | Only FLOAT * supported | Only fp16 and fp32 | Inputs must be either * FLOAT | Invalid data type |
    Invalid input type | unsupported data type | types for start, limit, and delta | only supports INT32 | datatype must
    match | Failed to convert ONNX date type | Unable to convert ONNX weights | could not find any supported formats |
    Invalid weights type | invalid type * weights | must have the same type | must have identical types | Cannot cast |
    cannot be of floating point types | must be of type | Unsupported input data type | shape type must be integral |
    must be int32 | output type must also be | Tensor type * is unsupported | to have the same data type | must have the
    same data type | must have input type | mismatched types | does not support * input type | types must be equal |
    type * not allowed in | must be Int64 | must be of boolean type | enable truncate_long_and_double |
    truncate_long_and_double enabled | truncate_double * enable | enable truncate_double | Unsupported TensorRT data
    type | is not supported by tensorrt * dtype | dtype * is not supported by tensorrt | Could not resolve TensorRT
    datatype | Provided an unsupported data type | Bad datatype in | Expected input tensors to have type | Dtype
    mismatch for * input | signature.operandType
  meaning: A tensor has an element type that TensorRT does not allow at that place.
  fixes:
    - >-
      Add a Cast, so that the operands agree and are int32, int64 or float32 there. uint8 is allowed only for the
      network's own inputs and outputs.
    - &upgrade Try a newer TensorRT; on a Jetson that means a newer JetPack.

- cause: quantization
  strength: sign
  phrases: >-
    quantizeBias | quantization.cpp | quantizeWeights | getter(i) != 0 | calibrator.cpp * Assertion | Assertion min_ <=
    max_ | sameExprValues | identifier inff is undefined
  meaning: A check failed where TensorRT turns ranges into scales. A range or a scale of 0, infinity or NaN does that.
  fixes:
    - >-
      Look for such a scale in the calibration cache or the Q/DQ nodes, and calibrate again on real inputs, or keep that
      layer in floats.

- cause: unsupported-type
  strength: proof
  phrases: only supports symmetric quantization | Non-zero zero point is not supported | shiftIsAllZeros
  meaning: The model is quantized with zero points other than 0, and TensorRT takes only symmetric int8.
  fixes:
    - Quantize again with symmetric, signed int8 for both weights and activations.

- cause: unsupported-op
  strength: proof
  phrases: >-
    could not find plugin | Plugin not found | Cannot find plugin | IPluginCreator not found in Plugin Registry | Cannot
    deserialize plugin | plugin was not found in the plugin registry | Cannot find * plugin creator | getCreator *
    Cannot find | plugin creator * not found | Could not find any plugin | no plugin * registered | Plugin * is not
    registered
  meaning: TensorRT has no layer for one of the model's operators, and found no plugin of that name.
  fixes:
    - >-
      If a plugin for it exists, load it (--plugins=lib.so, or init_libnvinfer_plugins) with the same name, version and
      namespace.
    - Otherwise export the model again with standard operators in its place, or try a TensorRT that has it.

- cause: profile
  strength: proof
  phrases: >-
    exceed min ~ max range | profileMaxDims.d | profileMinDims.d | does not satisfy any optimization profile |
    satisfyProfile | Valid range for profile | No valid profile found | outside * profile range | not in * optimization
    profile | No optimization profile matches the input shapes | failed to set input shape to | Error while setting the
    input shape | expected * between min * and max | request specifies invalid shape for input | expected * dimension *
    to be between
  meaning: An input's shape lies outside the range that the engine was built for.
  fixes:
    - Build again with --minShapes and --maxShapes that cover every shape to be fed, or resize the input.

- cause: profile
  strength: proof
  phrases: >-
    no optimization profile has been defined | is missing dimensions in profile | Static model does not take explicit
    shapes | Cannot find input tensor with name | MIN <= OPT <= MAX | Inconsistent dimensions in profile | has static
    dimensions that don't match | Input tensor * static * profile | but profile * has * dimensions | Optimization
    profile is invalid | Required optimization profile is invalid | Dimension mismatch for tensor * and profile | for
    dimension number * in profile * does not match | profile * must be set | minDims * optDims | condition: validate *
    dims | Assertion mDims.d | Input dimensions * profile * not match | does not match network definition | Missing
    dimensions in profile | dynamic input * missing * profile | profile * missing values for shape | Dynamic shape
    profile * not | Following input(s) has no associated shape profiles | has no associated shape profile |
    IOptimizationProfile::setDimensions | optimizationProfile.cpp::setDimensions | Explicit config dims is invalid |
    condition: isValidDims * profile | Cannot find an input spec associated with input | min_shape, opt_shape * must |
    Must specify only --optShapes | dynamic=True * requires * batch | Dynamic input * is missing * shape | trt inputs
    dynamic shape info not set
  meaning: The optimization profile is missing, or does not match the model's inputs.
  fixes:
    - Give each dynamic input, by its exact name, a min, opt and max in that order, and none to a static model.
    - >-
      `tactica check model.onnx` proposes a profile that suits the model.

- cause: profile
  strength: proof
  phrases: >-
    Backend has maxBatchSize * has been requested | Static dimension mismatch while setting input shape |
    engineDims.d[i] == dims.d[i] | mEngine.getMaxBatchSize | Batch size was * but engine max batch | max model size |
    not equal to * model size | model expects the shape | unexpected shape for input | batchSize <= * MaxBatchSize |
    batch size * exceeds * max
  meaning: The engine was built for another batch size or shape than the one that is asked of it.
  fixes:
    - Export the model with that axis dynamic and build it again, or ask for the size that it was built with.

- cause: profile
  strength: sign
  phrases: >-
    allInputDimensionsSpecified | Not all shapes are specified | inputs are not specified * setInputShape | Called
    without resolved dynamic shapes | allInputShapesSpecified | inputDimensionSpecified
  meaning: The engine has dynamic inputs, and was run before their shapes were set.
  fixes:
    - Call set_input_shape (before TensorRT 8.5, set_binding_shape) for each input, and check that it gives True.

- cause: profile
  strength: proof
  explains: shape-mismatch
  words:
    - 'overriding shape to: [\dx]+x1\b'
  meaning: >-
    No shapes were given for a dynamic input, so trtexec made each of its dynamic dims 1. That is too small for this
    model.
  fixes:
    - &shapes >-
      Give --minShapes, --optShapes and --maxShapes. `tactica check model.onnx` proposes some that suit the model.

- cause: dynamic-shape
  strength: proof
  phrases: >-
    applied to shape tensor | must be an initializer | must be initializers | is_weights() | Shape tensor must | cannot
    be used to compute a shape tensor | shape tensor * must have | UNSUPPORTED_NODE_DYNAMIC | does not support dynamic |
    cannot be dynamic | failed: !isDynamic | must be known at build time | build-time constant | number of channels *
    dynamic | data-dependent shape | at most one dimension may be inferred | Reshape dimension of -1 has indeterminate
    solution | Dynamic shapes are not supported | have dynamic shape * not supported | wildcard * not allowed | more
    than one -1 wildcard | required to be an initializer | must be a initializer | must an initializer | as an
    initializer | should be a constant tensor | can not be used as shape tensor | is not a valid shape tensor | Cannot
    infer squeeze dimensions | dynamically shaped tensors | Dynamic shape for * not supported | allValuesKnown | must be
    a constant | must be constant | must be static | unknown at build time | must be known | not known at build | shape
    tensor * not supported | DDS * not supported | size tensor * must | wildcard * infinite number of solutions |
    channel dimension * dynamic | Cannot compute shape tensor | symbol is not concrete | shape tensor * cannot |
    isShapeTensor | is required to be a constant | as a shape tensor output from a layer | unsupported shape-tensor
    producing layer | Requested IValue from Var * ITensor | Requested unwrapping of arg * ITensor | cannot be evaluated
    at conversion time | evaluatable at conversion | GuardOnDataDependentSymNode | Could not guard on data-dependent |
    ConstraintViolationError | Constraints violated | Trying to access a null weights | Channel dim can't be dynamic |
    Can't * on dynamic shape dimension | Currently we don't support * dynamic
  meaning: TensorRT needs a size or a parameter at build time, and the model computes it while it runs.
  fixes:
    - *fold
    - *static
    - *upgrade

- cause: shape-mismatch
  strength: proof
  phrases: Dimensions with name * must be equal | have the same name * must be equal
  meaning: Dims that share a name in the model have different sizes, and TensorRT takes one name to mean one size.
  fixes:
    - Export again with a different name in dynamic_axes for each size.

- cause: shape-mismatch
  strength: proof
  phrases: >-
    violate shape constraints | values are not self-consistent | reshape would change volume | dimensions must be
    conformable | must be equal or 1 | dimensions not compatible | Incompatible dimensions | must have the same
    dimensions except | Mismatched shape for tensor | Could not infer output types * shape | Reshape dimension of -1 has
    no solution | must have same number of dimensions | out of bounds access | outputs must have the same shape | must
    match * second to last dimension | Volume mismatch | kernel weights has count * but * was expected | Attempt to
    multiply two matrices with mismatching | elementwise inputs must have same dimensions | have incompatible shapes |
    has no integer solution | reshape of empty tensor | reshape changes volume | dimensions must be equal | dimensions
    mismatched | misaligns with | misalgins with | does not match tensor dimensions | must have the same rank | Cannot
    broadcast | Failed to broadcast | failed to broadcast to input | Condition * violated | IAssertionLayer * is false |
    last dimension of input0 | Shape of input * must match | could not be broadcast | non-positive output | negative
    output dimension | convertAxis | Axis must be in the range | must have * dimensions but | at least * dimensions are
    required | must have 2D inputs | must align with | does not align with | must aligin with | rank of operands should
    be | number of dimensions should remain | kernel shape doesn't match | shape of the * input must be | incompatible
    shapes for tensors | incorrect dimensions for | must have the same shape | tensor must be 0D | tensor must be 3D |
    must be 1D | required to be 1D | should be a 1D | be at least 3D | getDimensions().nbDims == | count of * weights in
    kernel | group count must divide | inputs must have * same * dimensions | must be at least * dimensions | Reshape *
    cannot * volume | Rank of input must be | Rank of sequence_lens must | axis should be in range | range of axis must
    be | must be the same of the input | must be less than data dimensions | mismatch with the spatial dimensions | size
    of kernel shape are not equal | misalign with the channel size | must be in the NCHW format | must be in NCHW format
    | tensor cannot be a scalar | last chunk size is negative | Index to * squeeze is out of bounds | Assertion nbDims
    == * nbDims | isValidDims(out | all concat input tensors must have
  meaning: Two tensors that meet in the graph have shapes that do not agree, as TensorRT worked them out.
  fixes:
    - &relations >-
      Run `tactica check model.onnx` to see how the inputs' sizes must relate, and make min, opt and max obey.
    - >-
      If they do obey it, TensorRT has mixed up sizes that share a name, or the export fixed one as a constant: give
      each dynamic axis its own name, or use static shapes.

- cause: version-mismatch
  strength: proof
  explains: invalid-model
  phrases: newer ir_version * than this parser
  meaning: The model is newer than TensorRT's parser, which misreads it.
  fixes:
    - *upgrade

- cause: version-mismatch
  strength: sign
  phrases: >-
    convertOnnxWeights(
  meaning: >-
    The parser could not read a weight. TensorRT 7 and older fail so on doubles, and on the empty tensors that newer
    exporters write.
  fixes:
    - *upgrade
    - Or export with the PyTorch of that TensorRT's time, and with weights in float32.

- cause: bad-file
  strength: proof
  explains: api-usage
  phrases: >-
    ONNX IR version: 0.0.0
  meaning: The parser was given no model. The file is empty, or was not read.
  fixes:
    - Check the path and the size of the file, and open it with "rb".

- cause: unsupported-op
  strength: proof
  explains: api-usage
  phrases: >-
    Encountered known unsupported method
  meaning: torch2trt has no converter for a call of the model, so what follows that call is missing from the network.
  fixes:
    - Export the model to ONNX and build from that, or write a converter.

- cause: invalid-model
  strength: proof
  phrases: >-
    Graph contains a cycle | Failed to sort * topologically | Input node not found in graph | Node input was not
    registered | output tensor was not registered | Output name is not unique | duplicate tensor name | Could not find
    output tensor | Attribute not found | Size mismatch when importing initializer | This is an invalid model |
    tensors.count(input | tensors().count(input | same number of outputs | different number of output tensors | operator
    requires exactly * input | operator requires at least * inputs | require at least * inputs | Attribute * is missing
    | must have unique elements | No duplicated axes | should not be specified with SAME | must be topologically sorted
    | Duplicate * name * network | Repeated tensor name | Repeated layer name | does not have * required inputs | inputs
    are required by | must have exactly * inputs | expects two input tensors | requires exactly * inputs | requires
    between * inputs | Slice operator requires 3 | unexpected number of inputs | mapping of local function input | must
    only be a single value | must contain exactly 1 value | is required to be a scalar | twice the length of * axes |
    same as length of axes | same length as axes | batch_axis and time_axis cannot | Invalid batch_axis | Invalid
    time_axis | Invalid value provided for the | Sampling ratio cannot be negative | Unexpected auto_pad value | invalid
    autopad attribute | num_outputs should be provided | not the same as the value of num_outputs | outputs are allowed
    for the | Nodes in a graph must be | single static assignment | Field * of * is required but missing
  meaning: >-
    The model breaks ONNX's own rules: a tensor is missing or made twice, or a node lacks something. That often follows
    an edit of the graph.
  fixes:
    - &check Run `tactica check model.onnx`, which says what is wrong with the file.
    - Export it again, or repeat the edit and then sort and clean the graph.

- cause: bad-file
  strength: proof
  phrases: >-
    Failed to read weights from external file | Unexpected size for the external weights | Relative paths to parent |
    Failed to import initializer | Failed to open file | getExternalWeights | parseExternalWeights | Failed to import
    initialzer
  meaning: The model keeps its weights in another file, which TensorRT could not read.
  fixes:
    - >-
      Keep that file beside the model, and call parser.parse_from_file(path): parser.parse(bytes) looks only in the
      current folder.

- cause: platform
  strength: proof
  phrases: >-
    driver version is insufficient | CUDA initialization failure | no CUDA-capable device | no kernel image is available
    | Unsupported SM | is not supported by this TensorRT release | unsupported toolchain | forward compatibility was
    attempted | unsupported display driver | cannot open shared object file | Unable to load library | Could not load
    library | Unable to open library | cudaErrorInsufficientDriver | cudaErrorNoDevice | cudaErrorNoKernelImageForDevice
    | cudaErrorUnsupportedPtxVersion | Target GPU SM * is not supported | compute capability * not supported | Loop API
    is not supported on this | Unexpected call to stub | validateCaskKLibSize | device kernel image is invalid | Cannot
    create DLA engine | DLA core * not available | cudaErrorSystemDriverMismatch | does not support FP16 on this | not
    supported on this platform | requires * compute capability | NVML * mismatch | Unable to determine GPU memory usage
    * error | no NVIDIA driver | not compiled with CUDA | Invalid CUDA device | invalid device ordinal | invalid device
    function | CUDA error 35 | Cannot set CUDA device | Cannot run cudaGetDevice | Cannot run cudaSetDevice | Cannot
    create cudaEvent | Cannot create cudaStream | Unsupported gpu architecture | available number of DLA cores | export
    running on CPU but must be on GPU | cuInit failed | CUDA driver initialization failed | the provided PTX was
    compiled
  meaning: The driver, the GPU or the CUDA libraries do not suit this build of TensorRT. The model is not at fault.
  fixes:
    - Check nvidia-smi and the library path, and install the TensorRT that is made for this driver and card.
    - &doctor >-
      `tactica doctor` shows what is installed.

- cause: workspace
  strength: proof
  about_tactic: true
  phrases: >-
    MemorySize called with invalid memory size | Try increasing the workspace size | due to insufficient workspace |
    insufficient workspace memory | Requested amount of scratch | workspace * is too small | exceeds * workspace limit |
    more workspace | autotuning * allocator error | mem budget | autotuning * allocating * buffer
  meaning: The tactics for this node need more scratch memory than the workspace allows.
  fixes:
    - &workspace >-
      Raise the workspace: --memPoolSize=workspace:4096 (before TensorRT 8.4, --workspace=4096), or
      config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 4 << 30). The flags count MiB and the API bytes.
    - >-
      If the error stays after that, the limit is not reaching the compiler for fused nodes. Try a newer TensorRT; on a
      Jetson that means a newer JetPack.

- cause: workspace
  strength: sign
  about_tactic: true
  phrases: Device memory is insufficient to use tactic
  meaning: The tactics for this node asked for more memory than the GPU had free.
  fixes:
    - &free Stop other programs that use the GPU, lower the profile's max shapes or the batch size, or use --fp16.

- cause: workspace
  strength: sign
  about_tactic: true
  phrases: due to insufficient memory | due to insuficient memory
  meaning: The tactics for this node asked for more memory than the workspace allows, or than the GPU had free.
  fixes:
    - *workspace
    - *free

- cause: workspace
  strength: proof
  phrases: >-
    out of memory | could not be allocated | CUDA error 2 for | cudaErrorMemoryAllocation | STATUS_ALLOC_FAILED |
    bad_alloc | Could not allocate | Failed to allocate | Cuda Error in allocate | MemoryError | CUDA error 2 launching
    | CUDA ERROR: 2, error code | Cannot allocate memory | not enough memory | OOM when allocating
  meaning: The memory ran out.
  fixes:
    - *free
    - If the workspace is larger than the free memory, lower it.

- cause: api-usage
  strength: sign
  phrases: >-
    cuMemcpy * invalid argument | cuMemcpy * invalid value | cudaMemcpy * invalid argument | could not broadcast input
    array | cannot reshape array of size | negative dimensions are not allowed | tensor with negative dimension |
    negative value to unsigned | cuMemHostAlloc failed * invalid | input byte size mismatch | unexpected size for output
    | ndarray is not contiguous
  meaning: >-
    A copy did not fit its buffer. The array has another size or type than the engine's tensor, or the buffer was sized
    from a dynamic shape.
  fixes:
    - >-
      Resize the input to the engine's shape, and size each buffer from the context's shapes after the input shapes are
      set.

- cause: api-usage
  strength: sign
  phrases: >-
    invalid resource handle | invalid device context | context is destroyed | invalid context | cuMemFree failed |
    context stack was not empty | Cask * Runner Execute Failure | CUDA_ERROR_INVALID_HANDLE | CUDNN_STATUS_MAPPING_ERROR
  meaning: >-
    TensorRT was called under another CUDA context than the one that the engine was loaded in. PyCUDA makes its own,
    which PyTorch and other threads do not share.
  fixes:
    - >-
      Use one context for all: import pycuda.autoprimaryctx in place of pycuda.autoinit, and push it in each thread that
      runs the engine. Free the engine before the context.

- cause: api-usage
  strength: sign
  phrases: >-
    illegal memory access | cudaErrorIllegalAddress | misaligned address | Cuda Error in executeMemcpy | CuTensor *
    execute failed | Final synchronize failed | Cuda Error in execute: 1 (invalid argument) | illegal address
  meaning: >-
    A kernel reached outside its memory. While an engine runs, that usually means a buffer that is too small, on the
    host, or already freed.
  fixes:
    - >-
      Size each buffer from the context's shapes after the input shapes are set, with the engine's own types, and keep
      it until the stream is done.
    - >-
      If it happens in a build, or under trtexec, the fault is TensorRT's or a plugin's. Try a newer TensorRT; on a
      Jetson that means a newer JetPack.

- cause: api-usage
  strength: proof
  phrases: >-
    Address is not set for | Neither address or allocator is set | profileObliviousBindings | invalid tensor name |
    Cannot find binding of given name | mapNameToIndex | bindings * nullptr | is not a valid binding | invalid binding
    index | Tensor * is not found in * engine | getNbBindings() | is already set as an output | is already marked as |
    getNbIOTensors() | Could not find a TensorRT engine binding | Binding specified as * but found as | Error while
    setting the * tensor address | Failed to bind tensor address | Cannot set empty memory | Input tensor * not provided
    | Some inputs were not provided | Unexpected input * feed_dict
  meaning: An input or output has no buffer, or is called by a name that the engine lacks.
  fixes:
    - Call set_tensor_address for every input and output, by the names that engine.get_tensor_name gives.

- cause: api-usage
  strength: proof
  phrases: >-
    hasImplicitBatchDimension | only supports networks with an explicit batch | EXPLICIT_BATCH flag | implicit batch *
    not supported | INetworkDefinitions with an explicit batch
  meaning: The script mixes implicit and explicit batches. A model from ONNX always has an explicit one.
  fixes:
    - Create the network with the EXPLICIT_BATCH flag, and run it with execute_v2 or execute_async_v3.

- cause: api-usage
  strength: sign
  phrases: >-
    unexpected datatype * for inference | unexpected inference input | unexpected inference output | incorrectly * in
    the model configuration | configuration expects * inputs | model configuration specifies | has already appeared as
    an input or output | unable to autofill for | expected configuration for input | incorrectly specified as a shape
    tensor | Could not find output layer in bbox parsing | Could not find output coverage layer | Failed to parse bboxes
    | failed to init resource because dlsym | RGB/BGR input format specified but network input channels | Infer Context
    default input_layer is not a image
  meaning: >-
    The server's configuration does not fit the engine: its tensors have other names, types or shapes, or need another
    parser.
  fixes:
    - Compare config.pbtxt, or the nvinfer configuration, with what `polygraphy inspect model` shows of the engine.

- cause: api-usage
  strength: sign
  phrases: >-
    Model missing or format not recognized | Incompatible load and save engine options | cannot be both set | flag
    should not be used with ONNX | must be prefixed with + or - | Unknown tactic source | Unknown preview feature |
    Unknown precision constraints | Unknown sparsity mode | Unknown profilingVerbosity | Unknown
    hardwareCompatibilityLevel | Invalid --layer | requires --useRuntime | requires --safe | can only be set with -- |
    Invalid TensorFormat | Invalid DataType * --inputIOFormats | number of inputIOFormats must | number of
    outputIOFormats must | flags should not be used when the input model is ONNX | not allowed with strongly typed | not
    allowed when * strongly typed | condition * usingStronglyTyped | condition * isStronglyTyped | Parse was called with
    a non-empty network | Expected vals.size() == specs.size() | Module is an unknown format | Expected all tensors to
    be on the same device | Expected input tensors to have device | Failed to refit all the weights | Failed to set
    named weights | engine * is not refittable
  meaning: A flag or an argument is misspelled, or cannot be used with the others.
  fixes:
    - The message names it. Compare it with --help, or with the documentation of this version.

- cause: api-usage
  strength: sign
  phrases: >-
    before destroying objects it created | before destroying deserialized engines | mObjectCounter.use_count |
    mEngineCounter.use_count | has been chosen by another IExecutionContext | already loaded binary graph |
    getNbOptimizationProfiles | driver shutting down
  meaning: An object was freed too early, or is shared where it cannot be.
  fixes:
    - >-
      Keep the runtime longer than its engines, and an engine longer than its contexts. Give each thread a context and a
      profile of its own.

- cause: unsupported-op
  strength: sign
  phrases: >-
    pluginV2 * kSTATUS_SUCCESS | pluginUtils::isSuccess | Could not create the plugin | Could not create plugin | Could
    not add the plugin layer | getCreators could not be loaded | assertion * backend_ops | Invalid plugin creator |
    Failed to create plugin | plugin * not found in plugin node * failed | assertion * plugin/ * .cu | Assertion failed
    * Plugin.cpp | Plugin.cpp * Assertion * failed
  meaning: A plugin was found, but it failed.
  fixes:
    - >-
      Check that its attributes, types and shapes are those that it was written for, and that it was compiled for this
      TensorRT and this GPU.

- cause: platform
  strength: sign
  about_tactic: true
  phrases: cudaEventElapsedTime | cudaEventRecord | cudaEventSynchronize
  meaning: >-
    TensorRT could not time its kernels, because the driver's event timer failed. It then drops every tactic, so the
    node that it names is only the first that it came to.
  fixes:
    - Update the driver; on a Jetson, move to a newer JetPack. Changing the model does not help.
    - &elsewhere To confirm it, build the same model on another machine.

- cause: api-usage
  strength: hint
  phrases: >-
    enqueue * Code 1: Cuda Runtime | enqueue * Code 1: Cask | enqueue * Code 1: Myelin | execute * Code 1: Cuda Runtime
    | execute * Code 1: Cask | execute * Code 1: Myelin | execute * Code 1: Cudnn | enqueue * Code 1: Cudnn
  meaning: >-
    A kernel failed while the engine ran. Most often a buffer is too small or on the host, or the stream belongs to
    another CUDA context.
  fixes:
    - Run the engine with trtexec --loadEngine. If that works, check the buffers, and use one CUDA context for all.
    - If it fails there too, the fault is TensorRT's or the driver's. Update both.

- cause: platform
  strength: sign
  about_tactic: true
  phrases: >-
    Platform (Cuda) error | NVRTC_ERROR | NVRTC Compilation failure | Code 1: Cuda Runtime | Code 1: Cuda Driver | Cuda
    Error | Cuda failure | CUBLAS_STATUS_ | CUDNN_STATUS_ | Code 1: Cudnn | Code 1: Cublas | Code 1: Cask | cuModuleLoad
    | launch timed out | unspecified launch failure | cublas heuristic search | cublasStatus | cudnnStatus |
    cudaErrorUnknown | CUDA_ERROR_
  meaning: >-
    A call to the CUDA driver or one of its libraries failed. That points to the machine's software more than to the
    model.
  fixes:
    - *elsewhere
    - Update the driver and TensorRT together; on a Jetson, move to a newer JetPack.

- cause: platform
  strength: sign
  phrases: >-
    factory function returned nullptr | Builder creation failed | Cannot create infer builder | createInferBuilder *
    fail | createInferRuntime * fail | Driver error
  meaning: TensorRT could not start, which nearly always means that CUDA could not.
  fixes:
    - Check nvidia-smi, and install the TensorRT that is made for this driver's CUDA version.
    - *doctor

- cause: unsupported-op
  strength: sign
  phrases: >-
    No importer registered for op | TensorRT does not support | TensorRT only supports | Unsupported operation |
    UNSUPPORTED_NODE_ATTR | is not supported on DLA | not supported by TensorRT | No converter registered | currently
    not supported | TensorRT doesn't support | TensorRT currenly supports only | TRT only supports | parser does not
    currently support | is not supported currently | supported currently | is unsupported in | Unsupported coordinate
    transformation | Attribute * is not supported | not permitted in Einsum | MAX_EINSUM_NB_INPUTS | Invalid
    character(s) in Einsum | K exceeds the maximum | kMAX_TOPK_K | exceeds the maximum supported | exceed the maximum |
    MAX_DIMS | volume exceeds | exceeds the maximum element | Peephole connections | mode can only be | Unsupported
    operator | Unable to convert node | Expected converter to be true | not running on DLA * fallback | unsupported by
    DLA | is not supported by DLA | cannot be both input and output | Unused Input | output.name()).is_tensor() |
    TensorRT only support | Unsupported pad mode | Invalid Resize mode | LSTM unsupported | Clipping unsupported | Only
    L1 and L2 | Only 2D tensors are supported | does not support the select_last_index | only support round_prefer_floor
    | volume of * less than | shape calculation overflow | is not a registered function | No Op registered for |
    Conversion of function * not currently supported | Unsupported on DLA * fallback * not | has no attribute _trt | No
    corresponding output TRT Tensor | Requested converter for | failed to convert node | Unable to get schema for Node |
    Not all operations in graph are supported | unable to convert all operations to TensorRT | Full compilation
    specified but node | cannot compile conditionals | unable to compile this conditional | Method requested cannot be
    compiled | UnsupportedOperator | Exporting the operator * not supported | Unsupported: ONNX export of | requires all
    outputs to be Tensor | Coupled input/forget unsupported | Zero-sized range operators | 0D input data is not allowed
    | Range operator size must fit | axes attribute is supported with scales | Mode must be avg or max | Coordinate
    transformation mode must be | Count of weights exceeds maximum | Size of weights exceeds maximum | conditional
    subgraphs to have different output | input must be a tensor | cannot be an initializer | Unsupported layer type |
    could not parse layer type | Unknown type bool encountered in graph lowering | more output tensors than
  meaning: TensorRT does not have this operator, or not with these attributes.
  fixes:
    - &other_operators Export the model again with other operators in its place, or supply a plugin.
    - *upgrade

- cause: tensorrt-bug
  strength: sign
  about_tactic: true
  phrases: >-
    MyelinCheckException | myelin * Assertion * failed | myelinSuccess | Myelin * CHECK * failed | myelin::ir | Internal
    bug | Please file a bug | Unexpected exception | DCHECK( * failed | .cpp: CHECK( * failed | consider filing a bug |
    Could not find torch::jit::Value | Cannot find Value * evaluated values | Unable to retrieve all node inputs |
    Expected Tensor but got Uninitialized | INTERNAL ASSERT FAILED
  meaning: An internal check failed in TensorRT, or in a compiler around it. The model may well be valid.
  fixes:
    - *upgrade
    - Mark a tensor inside the group as an output, which splits it, or try another precision or static shapes.

- cause: dynamic-shape
  strength: hint
  about_tactic: true
  phrases: No Myelin Error exists
  meaning: >-
    The compiler for fused nodes gave up without saying why. That has been seen where it fuses arithmetic on dynamic
    shapes, and has gone away with static ones.
  fixes:
    - *static
    - *fold
    - *upgrade

- cause: unsupported-op
  strength: hint
  about_tactic: true
  phrases: no tactics to implement operation
  meaning: The compiler for fused nodes has no kernel for one of their operations, in this precision or at this size.
  fixes:
    - Try another precision for those layers.
    - *upgrade

- cause: workspace
  strength: hint
  background: true
  phrases: Some tactics do not have sufficient workspace
  meaning: Some tactics did not fit in the workspace. The log does not say that this node's were among them.
  fixes:
    - *workspace

- cause: platform
  strength: hint
  about_tactic: true
  phrases: Skipping tactic * due to exception cuda | Skipping tactic * driver
  meaning: A tactic was passed over because of a call to the CUDA driver.
  fixes:
    - *elsewhere

- cause: dynamic-shape
  strength: hint
  about_tactic: true
  phrases: Skipping tactic * dynamic
  meaning: A tactic was passed over for a reason that mentions dynamic shapes.
  fixes:
    - *static

- cause: bad-file
  strength: sign
  phrases: >-
    there is no model file matched | Cannot access ONNX file | Could not open file | Error opening engine file | Cannot
    find input model | Input file cannot be found | failed because file path * open error | Failed to open * model file
    | Failed to read from file | input is not a regular file | FileNotFoundError | ONNX file * not found | engine file *
    not found | Load engine file failed | read * engine error | Unable to load weight file | No such file or directory *
    .onnx | No such file or directory * .engine | Could not read * file | engine file * does not exist | Cannot open
    engine file | Error loading engine file | ONNX file does not exist | Darknet * file does not exist | Failed to open
    TLT | No such file or directory * .trt | No such file or directory * .plan | No such file or directory * .wts |
    unable to find * model.plan | NO_SUCHFILE | Cannot access * file
  meaning: A file that it was told to read is missing or cannot be opened.
  fixes:
    - Check the path and its permissions. In DeepStream, set onnx-file in the nvinfer configuration.

- cause: bad-file
  strength: sign
  phrases: >-
    Failed to parse ONNX model from file | MODEL_DESERIALIZE_FAILED | Error parsing text-format | Failed to parse the
    ONNX model | Protobuf parsing failed | Error parsing message | protobuf * exceeded maximum | INVALID_PROTOBUF |
    Failed to parse * as protobuf | check the encoding key | Unsupported number of graph | UffParser: Could not
  meaning: The model file could not be read as ONNX. It may be cut short, or be a Git LFS pointer.
  fixes:
    - *check

- cause: version-mismatch
  strength: hint
  follows: true
  phrases: >-
    unable to load plan file | unable to create TensorRT engine | Deserialize the cuda engine failed | Engine
    deserialization failed | Could not deserialize engine | Unable to deserialize the TensorRT engine | EP could not
    deserialize engine | Failed to deserialize * engine
  meaning: >-
    TensorRT could not load the engine, and the log does not say why. Most often it is from another TensorRT or GPU.
  fixes:
    - *rebuild

- cause: shape-mismatch
  strength: hint
  phrases: >-
    output shape can not be computed | Error while computing output extent | could not compute output dimensions | Could
    not compute dimensions for | failed validation
  meaning: >-
    TensorRT could not work out a layer's shape. That follows an earlier error in the same layer, most often of its
    inputs' shapes.
  fixes:
    - Look at the first error of the whole log.
    - *relations

- cause: workspace
  strength: hint
  phrases: >-
    Killed | signal 9 | SIGKILL
  meaning: The process was killed. The system does that when its memory runs out, which on a Jetson the GPU shares.
  fixes:
    - Look for "Out of memory" in dmesg. Add swap, lower the workspace, or stop other programs.

- cause: quantization
  strength: hint
  phrases: >-
    implementation for node * Quantize | implementation for node * Dequantize
  meaning: The layer is fused with Q/DQ nodes, and TensorRT has no int8 kernel for that fusion on this GPU.
  fixes:
    - Allow fp16 too, or leave that layer unquantized.
    - *upgrade

- cause: quantization
  strength: hint
  background: true
  phrases: Calibration completed | Writing Calibration Cache | Reading Calibration Cache | Missing scale and zero-point
  meaning: The build is in int8, where TensorRT lacks kernels for some fusions that it has in floats.
  fixes:
    - Allow fp16 too, or hold that layer in fp16.
    - *upgrade

- cause: api-usage
  strength: hint
  phrases: Network must have at least one output
  meaning: The network is empty or has no output. Nearly always the parser failed, and the script went on.
  fixes:
    - >-
      Check what parser.parse gives, and print each parser.get_error(i): that is the real error.

# Such a check is C++, whose names would pass for words about shapes and types.
- cause: tensorrt-bug
  strength: hint
  words:
    - 'error code 2: internal error|internal error: assertion'
    - &not_the_result '^(?!.*\b(engine|engineptr|plan) != nullptr)'
  meaning: &internal One of TensorRT's internal checks failed, or it crashed. The model may well be valid.
  fixes: &for_internal
    - *upgrade
    - *fold
    - Try another precision, or static shapes.

- cause: platform
  strength: hint
  phrases: >-
    ImportError * tensorrt | ModuleNotFoundError * trt
  meaning: >-
    A module that wraps TensorRT could not be imported. Many hide their contents where TensorRT itself does not load.
  fixes:
    - Run `python -c "import tensorrt"` with the same Python, and mend what that reports.

- cause: profile
  strength: hint
  words:
    - '\b(profiles?|kmin|kopt|kmax|(min|opt|max)shapes)\b'
    - &complaint '\b(must|only|cannot|can ?not|not|unsupported|invalid|illegal|expected|expects|requires?|required|should|mismatch\w*|incompatible|differ\w*|fail\w*|exceeds?|doesn''t|unable|missing|out of|negative)\b'
  meaning: The message is not a known one, but it speaks of the optimization profile.
  fixes:
    - *shapes

- cause: quantization
  strength: hint
  words:
    - '\b(\w*quantiz\w*|calibrat\w*|qdq|dq|zero.?point)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of quantization.
  fixes:
    - Build without int8 to confirm it. Then check the calibrator, or quantize again for TensorRT.

- cause: dynamic-shape
  strength: hint
  words:
    - '\b(dynamic\w*|initializers?|shape tensors?|build.time|data.dependent|static(ally)?|wildcard|dds)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of something that must be known at build time.
  fixes:
    - *fold
    - *static

- cause: api-usage
  strength: hint
  words:
    - 'parameter check failed'
  meaning: TensorRT refused an argument of the call that the message names.
  fixes:
    - &compare Compare that call with the documentation of this version. If it was given None, an earlier call failed.

- cause: unsupported-type
  strength: hint
  words:
    - '\b(data ?types?|dtypes?|types?|u?int\d+|bool(ean)?|half|b?float\d*|double|precision)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of element types.
  fixes:
    - Add a Cast, so that the operands agree and have a type that TensorRT takes there.
    - *upgrade

- cause: shape-mismatch
  strength: hint
  words:
    - '\b(dimensions?|dims|shapes?|ranks?|volume|broadcast\w*|axis|extents?|reshap\w+|channels?)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of shapes.
  fixes:
    - *relations

- cause: unsupported-op
  strength: hint
  words:
    - '\b(unsupported|not (yet |currently )?(support\w*|permitted|allowed|implemented)|only supports?|plugins?)\b'
  meaning: The message is not a known one, but it speaks of something that TensorRT lacks.
  fixes:
    - *other_operators
    - *upgrade

- cause: workspace
  strength: hint
  words:
    - '\b(memory|allocat\w+|workspace)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of memory.
  fixes:
    - *free

- cause: version-mismatch
  strength: hint
  words:
    - '\b(deserializ\w+|serialization|plan file|versions?)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of versions or a stored engine.
  fixes:
    - *rebuild

- cause: platform
  strength: hint
  words:
    - '\b(cuda|cudnn|cublas\w*|nvrtc|driver|library|gpu)\b'
    - *complaint
  meaning: The message is not a known one, but it speaks of CUDA or a library.
  fixes:
    - *elsewhere
    - *doctor

- cause: unknown
  strength: hint
  about_tactic: true
  phrases: Skipping tactic
  meaning: A tactic was passed over for a reason that is not a known one.

- cause: unsupported-op
  strength: hint
  phrases: >-
    UNSUPPORTED_NODE | UNSUPPORTED_GRAPH | [8] Assertion failed | Failed to add * layer | Unable to create * layer from
    node | Failed to create * layer
  meaning: The parser refused this node as it is written.
  fixes:
    - *other_operators
    - *upgrade

- cause: tensorrt-bug
  strength: hint
  words:
    - 'assertion .* failed|assertion failed|assertion error in|segmentation fault|sigsegv|access violation'
    - *not_the_result
  meaning: *internal
  fixes: *for_internal

- cause: api-usage
  strength: hint
  words:
    - 'api usage error'
  meaning: TensorRT refused an argument of the call that the message names.
  fixes:
    - *compare
