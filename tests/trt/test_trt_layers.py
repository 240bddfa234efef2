"""Networks that are built layer by layer, against NumPy and onnxruntime."""

import math

import numpy as np
import pytest
from support import assert_close, model, noise, reference
from trt_support import RANGE, Buffer, Layers, dense, run

import tactica.trt as trt
from tactica.importer import incremental

Op, Padding = trt.ElementWiseOperation, trt.PaddingMode
IMAGE = noise(2, 4, 6, 7)


def standard(node, x, opset=21, **weights):
    return reference(
        model(f"(float[{','.join(map(str, x.shape))}] x) => (y) {{ y = {node} }}", weights, opset), {"x": x}
    )["y"]


def test_convolutions_and_pools():
    net, w, b = Layers(), noise(4, 2, 3, 2), noise(4)
    x = net.input(IMAGE, (-1, 4, -1, 7))
    y = net.add(
        "convolution_nd",
        x,
        4,
        (3, 2),
        w.ravel(),
        b,
        num_groups=2,
        stride_nd=(2, 1),
        dilation_nd=(1, 2),
        padding_nd=(1, 0),
    )
    wanted = standard("Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,1,0]>(x, w, b)", IMAGE, w=w, b=b)
    assert net.expect(y, wanted) == (-1, 4, -1, 5)
    y = net.add(
        "convolution_nd",
        x,
        4,
        (3, 2),
        trt.Weights(),
        num_groups=2,
        stride_nd=(2, 2),
        padding_mode=Padding.EXPLICIT_ROUND_UP,
        input1=net.constant(w),
    )
    net.expect(y, standard("Conv<group=2, strides=[2,2], pads=[0,0,1,1]>(x, w)", IMAGE, w=w))
    y = net.add("deconvolution_nd", x, 2, (3, 2), w, stride_nd=(2, 3), padding_mode=Padding.SAME_LOWER)
    net.expect(y, standard("ConvTranspose<strides=[2,3], pads=[1,0,0,0]>(x, w)", IMAGE, w=w))
    peaks = standard("MaxPool<kernel_shape=[2,3]>(x)", IMAGE)
    net.expect(net.add("pooling_nd", x, trt.PoolingType.MAX, (2, 3)), peaks)
    y = net.add("pooling_nd", x, trt.PoolingType.MAX_AVERAGE_BLEND, (2, 3), blend_factor=0.25)
    net.expect(y, 0.75 * peaks + 0.25 * standard("AveragePool<kernel_shape=[2,3]>(x)", IMAGE))
    y = net.add(
        "pooling_nd",
        x,
        trt.PoolingType.AVERAGE,
        (3, 3),
        stride_nd=(2, 2),
        padding_nd=(1, 1),
        padding_mode=Padding.EXPLICIT_ROUND_UP,
    )
    net.expect(y, standard("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", IMAGE))
    net.expect(net.add("pooling_nd", net.input(IMAGE[None]), trt.PoolingType.MAX, (2, 3)), peaks[None])
    net.expect(net.add("lrn", x, 3, 0.3, 0.7, 2), standard("LRN<size=3, alpha=0.3, beta=0.7, bias=2.0>(x)", IMAGE))
    net.expect(net.add("padding_nd", x, (1, -2), (0, 3)), np.pad(IMAGE[..., 2:], [(0, 0), (0, 0), (1, 0), (0, 3)]))
    net.check()


def test_every_activation():
    net, v, erf = Layers(), noise(3, 5) * 2, np.vectorize(math.erf)
    x, a, b = net.input(v), 0.3, 1.5
    for name, wanted in {
        "RELU": np.maximum(v, 0),
        "SIGMOID": 1 / (1 + np.exp(-v)),
        "TANH": np.tanh(v),
        "LEAKY_RELU": np.where(v > 0, v, a * v),
        "ELU": np.where(v > 0, v, a * np.expm1(v)),
        "SELU": b * np.where(v > 0, v, a * np.expm1(v)),
        "SOFTSIGN": v / (1 + abs(v)),
        "SOFTPLUS": a * np.log1p(np.exp(b * v)),
        "CLIP": v.clip(a, b),
        "HARD_SIGMOID": (a * v + b).clip(0, 1),
        "SCALED_TANH": a * np.tanh(b * v),
        "THRESHOLDED_RELU": v * (v > a),
        "GELU_ERF": v / 2 * (1 + erf(v / 2**0.5)),
        "GELU_TANH": v / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (v + 0.044715 * v**3))),
    }.items():
        net.expect(net.add("activation", x, trt.ActivationType[name], alpha=a, beta=b), np.float32(wanted))
    net.expect(net.add("parametric_relu", x, net.constant(v[:1])), np.where(v > 0, v, v * v[:1]))
    net.check()


def test_every_unary_and_binary_operation():
    net, v, n, m = Layers(), np.float32([0.25, 0.5, 0.9]), np.int32([-7, 7, 6]), np.int64([2, -2, 3])
    x, flag, other = net.input(v), net.input([True, True, False]), net.constant([True, False, False])
    own = {"RECIP": np.reciprocal, "NEG": np.negative, "ERF": np.vectorize(math.erf, [np.float32])}
    for op in trt.UnaryOperation.__members__.keys() - {"NOT", "ACOSH"}:
        function = own.get(op) or getattr(np, op.lower(), None) or getattr(np, f"arc{op[1:].lower()}")
        net.expect(net.add("unary", x, trt.UnaryOperation[op]), function(v))
    net.expect(net.add("unary", net.constant(v + 1), trt.UnaryOperation.ACOSH), np.arccosh(v + 1))
    net.expect(net.add("unary", flag, trt.UnaryOperation.NOT), [False, False, True])
    names = ["add", "multiply", "maximum", "minimum", "subtract", "divide", "power", "floor_divide"]
    names += ["equal", "greater", "less"]
    for op, name in zip([*list(Op)[:8], *list(Op)[11:]], names, strict=True):
        net.expect(
            net.add("elementwise", x, net.constant([0.5], np.float16), op), getattr(np, name)(v, np.float32(0.5))
        )
    for op, wanted in [(Op.AND, [1, 0, 0]), (Op.OR, [1, 1, 0]), (Op.XOR, [0, 1, 0])]:
        net.expect(net.add("elementwise", flag, other, op), np.bool_(wanted))
    whole, divisor = net.input(n), net.input(m)
    net.expect(net.add("elementwise", whole, divisor, Op.FLOOR_DIV), n // m)
    net.expect(net.add("elementwise", whole, divisor, Op.DIV), np.int64([-3, -3, 2]))
    net.expect(net.add("select", flag, whole, divisor), np.int64([-7, 7, 3]))
    net.expect(net.add("cast", whole, trt.float16), np.float16(n))
    converted = net.network.add_identity(whole)
    converted.set_output_type(0, trt.float32)
    net.expect(converted.get_output(0), np.float32(n))
    net.check()


def softmax(v, axis):
    return np.exp(v) / np.exp(v).sum(axis, keepdims=True)


def normal(v, axes):
    return (v - v.mean(axes, keepdims=True)) / np.sqrt(v.var(axes, keepdims=True) + 1e-5)


def test_layers_that_work_along_axes():
    net, c, each = Layers(), noise(1, 4, 1, 1), noise(4, 6, 7)
    x, Mode = net.input(IMAGE), trt.ScaleMode
    net.expect(net.add("scale", x, Mode.CHANNEL, c + 1, c, np.ones(4, np.float32)), IMAGE * c + c + 1)
    net.expect(net.add("scale", x, Mode.ELEMENTWISE, trt.Weights(), each), IMAGE * each)
    net.expect(net.add("scale_nd", x, Mode.UNIFORM, None, None, np.float32([2]), 0), IMAGE**2)
    net.expect(net.add("softmax", x), softmax(IMAGE, 1))
    net.expect(net.add("softmax", x, axes=8), softmax(IMAGE, 3))
    for op, name in zip(trt.ReduceOperation, ["sum", "prod", "max", "min", "mean"], strict=True):
        net.expect(net.add("reduce", x, op, 0b0101, op < 2), getattr(IMAGE, name)((0, 2), keepdims=op < 2))
    net.expect(net.add("cumulative", x, net.constant(1), trt.CumulativeOperation.SUM, False, False), IMAGE.cumsum(1))
    scale, half = net.constant(c), net.constant(c[:, :2])
    for mask, axes in [(0b1100, (2, 3)), (0b0010, 1)]:
        net.expect(net.add("normalization", x, scale, scale, mask), normal(IMAGE, axes) * c + c)
    grouped, repeated = normal(IMAGE.reshape(2, 2, -1), 2).reshape(IMAGE.shape), c[:, :2].repeat(2, 1)
    net.expect(net.add("normalization", x, half, half, 0b1100, num_groups=2), grouped * repeated + repeated)
    net.expect(net.add("normalization_v2", x, scale, scale, 0b1100, num_groups=2), grouped * c + c)
    rows, lengths = noise(1, 3, 4), np.int32([[[2], [4], [0]]])
    wanted = np.stack([np.pad(softmax(rows[0, 0, :2], 0), (0, 2)), softmax(rows[0, 1], 0), np.zeros(4, np.float32)])
    net.expect(net.add("ragged_softmax", net.input(rows), net.input(lengths)), wanted[None])
    net.check()


def test_matrix_products_and_quantization():
    net, a, b, Matrix = Layers(), noise(2, 3, 4), noise(1, 5, 4), trt.MatrixOperation
    x, y, vectors = net.input(a), net.constant(b), net.input(a[:, 0])
    net.expect(net.add("matrix_multiply", x, Matrix.NONE, y, Matrix.TRANSPOSE), a @ b[0].T)
    net.expect(net.add("matrix_multiply", x, Matrix.NONE, vectors, Matrix.VECTOR), np.einsum("bij,bj->bi", a, a[:, 0]))
    net.expect(net.add("matrix_multiply", vectors, Matrix.VECTOR, y, Matrix.TRANSPOSE), a[:, 0] @ b[0].T)
    net.expect(net.add("einsum", [x, x], "bij,bkj->ik"), np.einsum("bij,bkj->ik", a, a))
    for steps, shape, settings in [([0.1], (), {}), ([0.1, 0.2, 0.01], (3, 1), {"axis": 1})]:
        scale, step = net.constant(steps, np.float32), np.float32(steps).reshape(shape)
        levels = net.add("quantize", x, scale, input2=net.constant(np.zeros(len(steps), np.float32)), **settings)
        assert levels.dtype == trt.int8
        net.expect(net.add("dequantize", levels, scale, **settings), np.round(a / step).clip(-128, 127) * step)
    net.check()


def test_shuffles_slices_and_fills():
    net, v, Mode = Layers(), noise(2, 3, 5), trt.SampleMode
    x = net.input(v, (-1, 3, 5))
    y = net.add("shuffle", x, first_transpose=(0, 2, 1), reshape_dims=(0, -1), second_transpose=trt.Permutation([1, 0]))
    assert net.expect(y, v.transpose(0, 2, 1).reshape(2, 15).T) == (15, -1)
    batch = net.add("slice", net.add("shape", x), [0], [1], [1])
    dims = net.add("concatenation", [batch, net.constant([5, 3], np.int32)])
    assert net.expect(net.add("shuffle", x, input1=dims), v.reshape(2, 5, 3)) == (-1, 5, 3)
    assert net.expect(
        net.add("slice", x, (0, 4, 0), (), (1, -1, 0), start=(0, 2, 1), input2=net.add("shape", x)), v[:, ::-1, [1] * 5]
    ) == (-1, 3, 5)
    for mode, name in [(Mode.WRAP, "wrap"), (Mode.CLAMP, "edge"), (Mode.REFLECT, "reflect"), (Mode.FILL, "constant")]:
        y = net.add("slice", x, [-3], [6], [2], axes=[2], mode=mode)
        net.expect(y, np.pad(v, [(0, 0), (0, 0), (3, 3)], name)[..., ::2])
    y = net.add("slice", x, [-1], [4], [1], axes=[1], mode=Mode.FILL, input4=net.constant(9.0))
    net.expect(y, np.pad(v, [(0, 0), (1, 0), (0, 0)], constant_values=9))
    net.expect(net.add("concatenation", [x, x]), np.concatenate([v, v]))
    net.expect(net.add("squeeze", net.add("unsqueeze", x, net.constant([0, 2])), net.constant([0])), v[:, None])
    y = net.add("reverse_sequence", x, net.input(np.int32([5, 2])), batch_axis=0, sequence_axis=2)
    net.expect(y, np.stack([v[0, :, ::-1], v[1][:, [1, 0, 2, 3, 4]]]))
    net.expect(net.add("fill", [3], trt.FillOperation.LINSPACE, alpha=1, beta=0.5), np.float32([1, 1.5, 2]))
    y = net.add(
        "fill",
        [],
        trt.FillOperation.LINSPACE,
        trt.int32,
        input0=dims,
        input1=net.constant(7),
        input2=net.constant([15, 3, 1]),
    )
    net.expect(y, np.arange(7, 37, dtype=np.int32).reshape(2, 5, 3))
    net.expect(net.add("fill", [], trt.FillOperation.LINSPACE, input0=net.constant(2)), np.float32([0, 1]))
    net.expect(net.add("fill", [], trt.FillOperation.LINSPACE, alpha=4), np.float32(4))
    net.expect(net.constant(v), v)
    net.check()


def test_random_fills_follow_their_parameters():
    net = Layers()
    for op in ("RANDOM_UNIFORM", "RANDOM_UNIFORM", "RANDOM_NORMAL"):
        net.network.mark_output(net.add("fill", [4000], trt.FillOperation[op], alpha=2, beta=3))
    uniform, other, gaussian = run(net.engine().create_execution_context()).values()
    assert 2 <= uniform.min() < 2.01 and 2.99 < uniform.max() <= 3 and abs(np.corrcoef(uniform, other)[0, 1]) < 0.1
    assert abs(gaussian.mean() - 2) < 0.3 and abs(gaussian.std() - 3) < 0.3


def test_resampling():
    net, grid, Coordinates = Layers(), noise(2, 3, 3, 2), trt.ResizeCoordinateTransformation
    x, linear = net.input(IMAGE), trt.InterpolationMode.LINEAR
    net.expect(net.add("resize", x, scales=[1, 1, 2, 3]), IMAGE.repeat(2, 2).repeat(3, 3))
    sizes = np.int64([2, 4, 9, 10])
    y = net.add(
        "resize", x, scales=[1, 1, 1.5, 1.5], resize_mode=linear, coordinate_transformation=Coordinates.HALF_PIXEL
    )
    net.expect(y, standard('Resize<mode="linear">(x, "", "", s)', IMAGE, s=sizes))
    y = net.add("resize", x, scales=[1] * 4, shape=sizes, resize_mode=linear, align_corners=True)
    net.expect(
        y,
        standard('Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", s)', IMAGE, s=sizes),
    )
    y = net.add("grid_sample", x, net.input(grid), sample_mode=trt.SampleMode.CLAMP)
    net.expect(y, standard('GridSample<padding_mode="border">(x, g)', IMAGE, g=grid))
    net.check()


def test_layers_of_indices():
    net, v, at = Layers(), noise(2, 3, 4), np.int32([[2, 0], [1, 1]])
    x, indices, Gather = net.input(v), net.input(at), trt.GatherMode
    net.expect(net.add("gather", x, indices, 1), v[:, at])
    net.expect(net.add("gather", x, indices, 2, num_elementwise_dims=1), np.stack([v[0][:, at[0]], v[1][:, at[1]]]))
    net.expect(
        net.add("gather_v2", x, indices, Gather.ND, num_elementwise_dims=1), np.float32([v[0, 2, 0], v[1, 1, 1]])
    )
    order = v.argsort(2).astype(np.int32)
    net.expect(net.add("gather_v2", x, net.input(order), Gather.ELEMENT, axis=2), np.sort(v, 2))
    net.expect(
        net.add("scatter", x, net.input(order), net.input(np.sort(v, 2) * 2), trt.ScatterMode.ELEMENT, axis=2), v * 2
    )
    net.expect(net.add("scatter", x, net.constant([[1]], np.int32), net.constant(v[:1]), trt.ScatterMode.ND), v[[0, 0]])
    net.expect(
        net.add("one_hot", indices, net.constant([0.0, 1.0]), net.constant(3), -1), np.eye(3, dtype=np.float32)[at]
    )
    assert net.expect(net.add("non_zero", indices), np.int32(np.nonzero(at))) == (2, -1)
    top = net.network.add_topk(x, trt.TopKOperation.MIN, 2, 1 << 2)
    net.expect(top.get_output(0), np.sort(v, 2)[..., :2])
    net.expect(top.get_output(1), order[..., :2])
    net.check()


def suppressed(boxes, scores, most, limit, iou, floor):
    rows = []
    for image, table in enumerate(scores):
        kept = []
        for pair in np.argsort(-table.ravel())[:limit]:
            box, label = divmod(pair, table.shape[1])
            own, rivals = boxes[image, :, label % boxes.shape[2]], [b for c, b in kept if c == label]
            low, high = np.maximum(own[rivals, :2], own[box, :2]), np.minimum(own[rivals, 2:], own[box, 2:])
            shared, areas = (high - low).clip(0).prod(1), (own[:, 2:] - own[:, :2]).prod(1)
            if (
                table[box, label] > floor
                and len(rivals) < most
                and all(shared <= iou * (areas[rivals] + areas[box] - shared))
            ):
                kept.append((label, box))
        rows += [(image, *one) for one in kept]
    return np.int32(rows).reshape(-1, 3)


@pytest.mark.parametrize(("kinds", "limit", "floor"), [(1, 5000, 0.1), (3, 9, 0.1), (1, 5000, 9)])
def test_nms_gives_each_image_its_boxes_by_falling_score(kinds, limit, floor):
    net, corners, scores = Layers(), noise(2, 12, kinds, 2) / 2, noise(2, 12, 3)
    boxes = np.concatenate([corners, corners + 1], -1)
    layer = net.network.add_nms(
        net.input(boxes if kinds > 1 else boxes[:, :, 0]), net.input(scores), net.constant(3, np.int32)
    )
    layer.topk_box_limit = limit
    layer.set_input(4, net.constant(floor, np.float32))
    layer.set_input(3, net.constant(0.3))
    wanted = suppressed(boxes, scores, 3, limit, 0.3, floor)
    net.expect(layer.get_output(0), wanted)
    net.expect(layer.get_output(1), np.int32(len(wanted)))
    net.check()


def test_a_change_reaches_the_shapes_after_it_and_nothing_else_is_imported_again(monkeypatch):
    lowered, lower = [], incremental.lower_more
    monkeypatch.setattr(incremental, "lower_more", lambda *given: lowered.append(1) or lower(*given))
    net = Layers()
    x = y = net.input(IMAGE)
    for _ in range(1200):
        y = net.add("unary", y, trt.UnaryOperation.NEG)
    pool = net.network.add_pooling_nd(y, trt.PoolingType.MAX, (2, 2))
    last = net.add("shuffle", pool.get_output(0), reshape_dims=(0, -1))
    assert last.shape == (2, 4 * 5 * 6) and y.shape == IMAGE.shape and len(lowered) == 1202
    pool.stride_nd = (2, 2)
    assert last.shape == (2, 4 * 3 * 3) and len(lowered) == 1204
    pool.set_input(0, x)
    x.shape = (-1, 1, 4, 4)
    assert last.shape == (-1, 4) and len(lowered) == 1206


def test_a_network_lists_its_layers_as_tensorrt_does():
    net = Layers(dense())
    added = net.network.add_activation(net.network.get_output(0), trt.ActivationType.RELU)
    listed, parsed = net.network[2], net.network[1]
    assert added.type is trt.ActivationType.RELU and listed.type is trt.LayerType.ACTIVATION
    listed.__class__ = parsed.__class__ = trt.IActivationLayer
    listed.alpha, listed.name = 0.5, "mine"
    assert (added.alpha, added.name) == (0.5, "mine")
    assert "alpha" in dir(listed) and "alpha" not in dir(parsed)
    with pytest.raises(AttributeError, match="is an ONNX node"):
        parsed.alpha = 1
    with pytest.raises(TypeError, match="ActivationType"):
        net.network.add_activation(added.get_output(0), trt.PoolingType.MAX)
    assert len(net.network) == 3


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (
            lambda net, x: net.add("convolution_nd", x, 3, (1, 1), noise(11)),
            "11 kernel weights, for the shape (3, 4, 1, 1)",
        ),
        (lambda net, x: net.add("softmax", x, axes=3), "mask of one bit"),
        (
            lambda net, x: net.add("slice", x, [0, 0, 0, 5], [1, 1, 1, 3], [1] * 4),
            "positions 5 to 7 to be within a size of 7",
        ),
        (lambda net, x: net.add("shuffle", x, reshape_dims=(5, 5)), "336 become 25"),
        (lambda net, x: net.add("elementwise", x, net.constant([1]), Op.SUM), "float32 and int64; add a cast"),
        (lambda net, x: (y := net.add("identity", x), net.network[0].set_input(0, y))[0], "needs its own result"),
    ],
)
def test_a_faulty_layer_is_named_when_its_shape_is_read_and_at_the_build(add, cause):
    net = Layers()
    y = add(net, net.input(IMAGE))
    net.network[-1].name = "culprit"
    assert repr(y.shape) == "(rank -1)" and net.log.said(cause) and net.log.said("'culprit'")
    net.log.lines.clear()
    net.network.mark_output(y)
    assert net.plan() is None and net.log.said(cause)


def test_a_shape_input_and_an_assertion():
    net = Layers()
    x, dims = net.input(noise(6)), net.input(np.int32([3, 2]))
    y = net.add("shuffle", x, input1=dims)
    net.network.add_assertion(net.add("elementwise", dims, net.constant([1]), Op.GREATER), "no {vectors}")
    net.expect(y, noise(6).reshape(3, 2))
    assert dims.is_shape_tensor and not x.is_shape_tensor
    net.add_profile().set_shape_input(dims.name, [1, 1], [3, 2], [6, 6])
    context = net.engine().create_execution_context()
    memory = Buffer(noise(6)), Buffer(np.zeros(6, np.float32))
    for given, passes in [(np.int32([2, 3]), True), (np.int32([6, 1]), False)]:
        assert context.execute_v2([memory[0], given.ctypes.data, memory[1]]) == passes
    assert net.log.said("no {vectors}") and (memory[1].read() == noise(6)).all()


@pytest.mark.parametrize("opset", [9, 23])
def test_layers_join_a_parsed_model_of_any_opset(opset):
    made = model("(float[N,3,4] x) => (float[N,3,4] y) { [first] h = Softmax(x)  [last] y = Neg(h) }", opset=opset)
    net, v = Layers(made), noise(2, 3, 4)
    net.inputs["x"], x, y = v, net.network.get_input(0), net.network.get_output(0)
    net.network[0].set_input(0, net.add("elementwise", x, net.input(v), Op.SUM))
    net.network.unmark_output(y)
    last = net.add("reduce", net.add("softmax", y, axes=2), trt.ReduceOperation.MAX, 4, False)
    y.name, last.name, net.network[-1].precision = "before", "y", trt.float32
    net.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    net.expect(last, softmax(reference(made, {"x": 2 * v})["y"], 1).max(2))
    net.check()


def test_a_standard_plugin_is_appended_to_a_parsed_model():
    made = model(
        "(float[1,3,4] b, float[1,3,2] l) => (float[1,3,4] c, float[1,3,2] s) { c = Abs(b) s = Abs(l) }", opset=11
    )
    net, boxes = Layers(made), np.float32([[[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]])
    net.inputs.update(b=boxes, l=np.float32([[[0.8, 0], [0.9, 0], [0, 0.5]]]))
    registry, Type = trt.get_plugin_registry(), trt.PluginFieldType
    creator = registry.get_plugin_creator("EfficientNMS_TRT", "1")
    assert creator in registry.plugin_creator_list and registry.get_creator("Absent", "1") is None
    assert {field.name: field.type for field in creator.field_names}["iou_threshold"] == Type.FLOAT32
    fields = trt.PluginFieldCollection([trt.PluginField("max_output_boxes", np.int32([3]), Type.INT32)])
    fields.append(trt.PluginField("score_threshold", np.float32(0.25).tobytes(), Type.FLOAT32))
    old = [net.network.get_output(at) for at in range(2)]
    layer = net.network.add_plugin_v2(old, creator.create_plugin("nms", fields))
    for tensor in old:
        net.network.unmark_output(tensor)
    wanted = (
        np.int32([[2]]),
        np.pad(boxes[:, 1:], [(0, 0), (0, 1), (0, 0)]),
        np.float32([[0.9, 0.5, 0]]),
        np.int32([[0, 1, 0]]),
    )
    for at, array in enumerate(wanted):
        assert net.expect(layer.get_output(at), array) == array.shape
    net.check()
    assert net.network.add_plugin_v2(old, object()) is None and net.log.said("tactica.plugin")


def test_an_implicit_batch_of_version_8_and_a_refit_by_layer_and_role():
    net, w, k, matrix = Layers(flags=0), noise(3, 4, 1, 1), noise(3), noise(5, 3 * 6 * 7)
    net.builder.max_batch_size, net.builder.max_workspace_size = 2, 1 << 20
    assert net.log.said("max_workspace_size has no effect", trt.ILogger.WARNING)
    y = net.add("convolution", net.input(IMAGE[0]), 3, trt.DimsHW(1, 1), w * 0, stride=(1, 1), name="conv")
    y = net.add("scale", y, trt.ScaleMode.CHANNEL, None, k * 0, name="norm")
    net.network.mark_output(net.add("fully_connected", y, 5, empty := matrix * 0))
    assert net.network.set_weights_name(empty, "head")
    engine = net.engine()
    refitter = trt.Refitter(engine, net.log)
    assert refitter.set_weights("conv", trt.WeightsRole.KERNEL, w) and refitter.set_named_weights("head", matrix)
    assert refitter.set_weights("norm", trt.WeightsRole.SCALE, k) and refitter.refit_cuda_engine()
    context, memory = engine.create_execution_context(), [Buffer(IMAGE), Buffer(np.zeros((2, 5), np.float32))]
    assert engine.max_batch_size == 2 and engine.get_binding_shape(1) == (5, 1, 1) and context.execute(2, memory)
    wanted = np.einsum("nchw,kc,k->nkhw", IMAGE, w[..., 0, 0], k).reshape(2, -1) @ matrix.T
    assert_close({"y": memory[1].read()}, {"y": wanted})
    assert not context.execute(3, memory) and net.log.said("max_batch_size of 2")


def test_dynamic_ranges_quantize_added_layers():
    net, w, v = Layers(x0=RANGE), noise(4, 16), noise(2, 4)
    x, Matrix = net.input(v, (-1, 4)), trt.MatrixOperation
    y = net.add("matrix_multiply", x, Matrix.NONE, weight := net.constant(w), Matrix.NONE)
    for tensor in (x, weight, y):
        tensor.set_dynamic_range(-8, 8)
    net.config.set_flag(trt.BuilderFlag.INT8)
    net.expect(y, v @ w)
    assert net.engine()._engine.precision == "int8"
    net.check(0.05)
