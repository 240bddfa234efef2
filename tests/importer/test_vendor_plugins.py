"""TensorRT's plugins and mmdeploy's operators, against NumPy or against standard operators in onnxruntime."""

import itertools
import math

import numpy as np
import pytest
from one_node import Fixed, agrees, built, floats, giving, one_node
from support import assert_close, model, noise, reference

import tactica
from tactica import tools

IMAGE = noise(2, 4, 6, 8)


def standard(op, *inputs, **attributes):
    made, (feeds,) = one_node(op, inputs, opset=21, **attributes)
    return reference(made, feeds)["y"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axes=-1, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def attended(value, shapes, starts, locations, weights):
    batch, _, heads, width = value.shape
    total = np.zeros((batch, locations.shape[1], heads, width), np.float32)
    for level, ((h, w), start) in enumerate(zip(shapes, starts, strict=True)):
        planes = value[:, start : start + h * w].transpose(0, 2, 3, 1).reshape(-1, width, h, w)
        grid = 2 * locations[:, :, :, level].transpose(0, 2, 1, 3, 4).reshape(len(planes), -1, weights.shape[-1], 2) - 1
        samples = standard("GridSample", planes, grid).reshape(batch, heads, width, -1, weights.shape[-1])
        total += np.einsum("bmdqp,bqmp->bqmd", samples, weights[:, :, :, level])
    return total


def attention_inputs(batch, queries, shapes):
    areas = np.prod(shapes, 1)
    locations, weights = noise(batch, queries, 2, 2, 3, 2) * 0.4 + 0.5, noise(batch, queries, 2, 2, 3)
    return [noise(batch, areas.sum(), 2, 8), np.int64(shapes), np.cumsum(areas) - areas, locations, weights]


def test_deformable_attention_reads_its_levels_on_the_device(device):
    runs = attention_inputs(2, 5, [[4, 6], [2, 3]]), attention_inputs(1, 3, [[3, 3], [1, 2]])
    merged = giving(lambda *given: attended(*given).reshape(*given[3].shape[:2], -1))
    engine = agrees(device, "mmdeploy::MMCVMultiScaleDeformableAttention", *runs, oracle=merged, im2col_step=64)
    inputs = {f"x{k}": x for k, x in enumerate(runs[1])}
    assert engine.run({**inputs, "x3": runs[1][3][:, :0], "x4": runs[1][4][:, :0]})["y"].shape == (1, 0, 16)
    with pytest.raises(tactica.Error, match="out of range"):
        engine.run({**inputs, "x1": np.int64([[3, 3], [2, 2]])})


def test_a_detector_runs_in_16_bits_with_no_wait_for_the_host():
    text = """(float[n,30,2,8] value, float[n,5,2,2,3,2] places, float[n,5,2,2,3] weights, float[n,5,4] boxes)
        => (float[n,5,2,8] y, int32[n,1] count, float[n,4,4] kept, float[n,4] scores, int32[n,4] classes) {
        y = MultiscaleDeformableAttnPlugin_TRT(value, shapes, starts, places, weights)
        flat = Reshape(y, rows)
        logits = MatMul(flat, head)
        count, kept, scores, classes = EfficientNMS_TRT<max_output_boxes=4, score_activation=1>(boxes, logits) }"""
    value, shapes, starts, places, weights = given = attention_inputs(2, 5, [[4, 6], [2, 3]])
    made = model(text, {"shapes": shapes, "starts": starts, "rows": np.int64([0, 0, 16]), "head": noise(16, 3)})
    engine = tactica.build(made, device="cpu", precision="fp16", simulate="sm_90", effort=0)
    boxes = np.float32(np.arange(10).reshape(2, 5, 1) * 2 + [0, 0, 1, 1])
    got = engine.run({"value": value, "places": places, "weights": weights, "boxes": boxes})
    best = -np.sort(-sigmoid(attended(*given).reshape(2, 5, 16) @ noise(16, 3)).reshape(2, -1))[:, :4]
    assert_close({name: got[name] for name in ("y", "scores")}, {"y": attended(*given), "scores": best}, 2e-3)
    steps = tools.inspect(engine, measure=False).targets[0].plans[0].steps
    assert not [step.kind for step in steps if step.kind in ("read", "host")]


def bilinear(plane, y, x):
    (_, high, wide), y, x = plane.shape, np.clip(y, 0, plane.shape[1] - 1), np.clip(x, 0, plane.shape[2] - 1)
    down, across = np.maximum(1 - abs(np.arange(high) - y), 0), np.maximum(1 - abs(np.arange(wide) - x), 0)
    return np.einsum("chw,h,w->c", plane, down, across)


def pooled(plane, centre, size, angle, ratio, reduce=np.mean, offset=0.5, zeros=True):
    """Two by three cells of a box whose centre and size have y first."""
    counts = [ratio or max(math.ceil(side / cells), not zeros) for side, cells in zip(size, (2, 3), strict=True)]
    result = np.zeros((len(plane), 2, 3), np.float32)
    for cell in np.ndindex(2, 3) if min(counts) > 0 else ():
        samples = []
        for point in np.ndindex(*counts):
            dy, dx = ((np.add(point, offset) / counts + cell) / (2, 3) - 0.5) * size
            y, x = np.add(centre, [dy * np.cos(angle) - dx * np.sin(angle), dy * np.sin(angle) + dx * np.cos(angle)])
            is_far = not (-1 <= y <= plane.shape[1] and -1 <= x <= plane.shape[2])
            samples.append(bilinear(plane, y, x) * (not (zeros and is_far)))
        result[(slice(None), *cell)] = reduce(samples, 0)
    return result


PYRAMID = [noise(2, 8, 32 >> k, 24 >> k) for k in range(4)]
ROIS = np.float32([[0, 3.3, 5.1, 12.2, 19], [1, -9.5, 30.2, 60, 90.7], [1, 8.1, 9, 40.3, 33.4], [0, 7, 7, 7, 7]])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MMCVRoiAlign", {"mode": "max", "aligned": 0, "sampling_ratio": 3}),
        ("MMCVRoIAlignRotated", {"aligned": 1, "sampling_ratio": 0, "clockwise": 1}),
        ("MMCVMultiLevelRoiAlign", {"pool_mode": 1, "aligned": 1, "sampling_ratio": 0, "roi_scale_factor": 1.3}),
        ("MMCVMultiLevelRotatedRoiAlign", {"aligned": 0, "sampling_ratio": 3, "roi_scale_factor": 1.3}),
    ],
)
def test_mmcvs_roi_pools(device, name, settings):
    is_rotated, maps, growth = (
        "Rotated" in name,
        PYRAMID[: 3 if "Level" in name else 1],
        settings.get("roi_scale_factor"),
    )

    def expected(*given):
        rois, rows = given[0 if "Level" in name else 1], [np.zeros((0, 8, 2, 3), np.float32)]
        for image, x, y, u, v, *angle in np.float64(rois):
            centre, size = np.array([[y, x], [v, u]] if is_rotated else [[(y + v) / 2, (x + u) / 2], [v - y, u - x]])
            level = int(np.clip(np.log2(np.sqrt(size.prod()) / 10 + 1e-6), 0, len(maps) - 1))
            size = size if not growth else size * growth if is_rotated else (size + 1) * growth - 1
            centre, size = centre / (4 << level) - settings["aligned"] / 2, size / (4 << level)
            if not settings["aligned"]:
                centre, size = centre + (0 if is_rotated else np.maximum(1 - size, 0) / 2), np.maximum(size, 1)
            turn, reduce = (
                sum(angle) * (-1 if "clockwise" in settings else 1),
                np.max if "mode" in settings else np.mean,
            )
            rows.append(pooled(maps[level][int(image)], centre, size, turn, settings["sampling_ratio"], reduce)[None])
        return np.concatenate(rows)

    rois = np.column_stack([ROIS, noise(4)]) if is_rotated else ROIS
    runs = [(some, *maps) if "Level" in name else (*maps, some) for some in (rois, rois[:0])]
    scales = {"featmap_strides": [4.0, 8.0, 16.0], "finest_scale": 10} if "Level" in name else {"spatial_scale": 0.25}
    agrees(
        device, f"mmcv::{name}", *runs, oracle=giving(expected), output_height=2, output_width=3, **scales, **settings
    )


def test_pyramid_pools(device):
    boxes = np.float32([[[3, 5, 12, 19], [0, 30, 60, 90]], [[8, 9, 40, 33], [1, 2, 95, 120]]])

    def each(function):
        return giving(lambda *_: np.float32([[function(image, box) for box in boxes[image]] for image in (0, 1)]))

    def like_detectron(image, box):
        level = int(np.clip(np.floor(2 + np.log2(np.sqrt(np.prod(box[2:] - box[:2])) / 64)), 0, 3))
        settings = {"output_height": 2, "output_width": 2, "spatial_scale": 0.25 / 2**level}
        return standard("RoiAlign", PYRAMID[level], box[None], np.int64([image]), **settings)[0]

    def at_centres(image, box):
        grid = (box[:2] + np.outer([0.25, 0.75], box[2:] - box[:2])) / 4
        samples = [[bilinear(PYRAMID[0][image], y, x) for x in grid[:, 1]] for y in grid[:, 0]]
        return np.transpose(samples, (2, 0, 1)) * (box[3] <= 96)

    given = [boxes, *PYRAMID]
    agrees(
        device,
        "PyramidROIAlign_TRT",
        given,
        oracle=each(like_detectron),
        pooled_size=2,
        image_size=[128, 96],
        fpn_scale=64,
    )
    agrees(
        device, "MultilevelCropAndResize_TRT", given, oracle=each(at_centres), pooled_size=2, image_size=[3, 128, 96]
    )


def reorganized(x):
    result = np.empty(x.shape, x.dtype)
    for n, c, h, w in np.ndindex(x.shape):
        result[n, c, h, w] = x[n].reshape(1, 12, 16)[0, 2 * h + c // 2, 2 * w + c % 2]
    return result.reshape(2, 16, 3, 4)


def disentangled(plain, by_query, by_key):
    """As DeBERTa has it."""
    distance = np.arange(12)[:, None] - np.arange(12)
    far = np.ceil(np.log(np.maximum(abs(distance), 1) / 3) / np.log(11 / 3) * 2 - 1e-6) + 3
    at = np.int64(np.clip(np.where(abs(distance) <= 3, distance, far * np.sign(distance)) + 6, 0, 11))
    return (plain + by_query[:, np.arange(12)[:, None], at] + by_key[:, np.arange(12), at]) * np.float32(0.3)


def packed_attention(x, lengths):
    q, k, v = x.reshape(5, 2, 2, 3, 4).transpose(3, 1, 2, 0, 4)
    scores = np.where(np.arange(5) < lengths[:, None, None], q @ k.swapaxes(2, 3) / 2, -np.inf)
    return np.float32(softmax(scores) @ v).transpose(2, 0, 1, 3).reshape(5, 2, 8, 1, 1)


def embedded(tokens, kinds, mask):
    words, by_kind, places = TABLES.values()
    y = standardized(words[tokens] + by_kind[kinds] + places[:2, None], -1, 0) * GAIN + SHIFT
    return [y[..., None, None], np.int32([[2], [1], [0]])]


def priors(space, steps, shapes, whole):
    centres = [((x + 0.5) * steps[0], (y + 0.5) * steps[1]) for y, x in np.ndindex(*space)]
    boxes = [[*np.subtract(at, np.divide(s, 2)), *np.add(at, np.divide(s, 2))] for at in centres for s in shapes]
    return np.float32([np.divide(boxes, whole * 2), [VARIANCE] * len(boxes)]).reshape(1, 2, -1, 1)


def stretched(side, ratio):
    return side * ratio**0.5, side / ratio**0.5


VARIANCE, GAIN, SHIFT, TOKENS = [0.1, 0.1, 0.2, 0.2], noise(4), noise(4, seed=1), noise(5, 2, 4, 1, 1)
DEFORMED = [IMAGE, noise(2, 24, 3, 7), noise(2, 12, 3, 7), noise(6, 2, 3, 2)]
GEOMETRY = {"strides": [2, 1], "pads": [1, 0, 1, 0], "group": 2, "offset_group": 2}
PLACES = np.random.default_rng(0).integers(0, 4, (2, 3))
TABLES = {
    f"bert_embeddings_{n}_embeddings": noise(6, 4, seed=k) for k, n in enumerate(["word", "token_type", "position"])
}
CASES = {
    "ModulatedDeformConv2d": (
        [*DEFORMED, noise(6)],
        {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 1], "group": 2, "deformable_group": 2},
        lambda x, offsets, mask, w, bias: standard("DeformConv", x, w, offsets, bias, mask, **GEOMETRY),
    ),
    "mmdeploy::MMCVDeformConv2d": (
        [*DEFORMED[:2], DEFORMED[3]],
        {"stride": [2, 1], "padding": [1, 1, 0, 0], "dilation": [1, 1], "groups": 2, "deform_groups": 2},
        lambda x, offsets, w: standard("DeformConv", x, w, offsets, **GEOMETRY),
    ),
    "mmcv::grid_sampler": (
        [IMAGE, noise(2, 3, 3, 2)],
        {"interpolation_mode": 1, "padding_mode": 2, "align_corners": 1},
        lambda *given: standard("GridSample", *given, mode="nearest", padding_mode="reflection", align_corners=1),
    ),
    "mmdeploy::TRTBicubicInterpolate": (
        [IMAGE],
        {"scale_factor": [2.0, 3.0], "align_corners": 0},
        lambda x: standard("Resize", x, None, floats(1, 1, 2, 3), mode="cubic"),
    ),
    "ROIAlign_TRT": (
        [IMAGE, ROIS[:, 1:] / 9, np.int32([0, 1, 1, 0])],
        {"sampling_ratio": 2, "coordinate_transformation_mode": 0, "mode": 0},
        lambda x, boxes, images: standard(
            "RoiAlign", x, boxes, np.int64(images), sampling_ratio=2, mode="max",
            coordinate_transformation_mode="output_half_pixel",
        ),
    ),
    "CropAndResizeDynamic": (
        [IMAGE, ROIS[:, 1:].reshape(2, 2, 4, 1) / 70],
        {"crop_height": 2, "crop_width": 3},
        lambda x, boxes: standard(
            "com.microsoft::CropAndResize", x, boxes.reshape(4, 4), np.int32([0, 0, 1, 1]), np.int32([2, 3])
        ).reshape(2, 2, 4, 2, 3),
    ),
    "InstanceNormalization_TRT": (
        [IMAGE],
        {"scales": GAIN, "bias": SHIFT, "epsilon": 0.1, "relu": 1, "alpha": 0.2},
        lambda x: np.maximum(y := standardized(x, (2, 3), 0.1) * GAIN[:, None, None] + SHIFT[:, None, None], y / 5),
    ),
    "GroupNormalizationPlugin": (
        [IMAGE, GAIN, SHIFT],
        {"eps": 0.1, "num_groups": 2},
        lambda *given: standard("GroupNormalization", *given, epsilon=0.1, num_groups=2),
    ),
    "Normalize_TRT": (
        [IMAGE],
        {"weights": GAIN, "eps": 0.5},
        lambda x: x / np.sqrt((x * x).sum(1, keepdims=True) + 0.5) * GAIN[:, None, None],
    ),
    "trt.plugins::ScatterElements": (
        [noise(2, 4), PLACES, noise(2, 3)],
        {"axis": 1, "reduction": "max", "plugin_version": "2"},
        lambda *given: standard("ScatterElements", *given, axis=1, reduction="max"),
    ),
    "TopkLastDim": (
        [noise(5, 3)],
        {"k": 2, "is_largest": 0, "axis": 0, "outputs": ("y", "at")},
        lambda x: [np.sort(x, 0)[:2], np.int32(np.argsort(x, 0)[:2])],
    ),
    "mmdeploy::GatherTopk": ([IMAGE, np.int32(PLACES)], {}, lambda x, at: x[np.arange(2)[:, None], at]),
    "ResizeNearest_TRT": ([IMAGE], {"scale": 2.0}, lambda x: x.repeat(2, 2).repeat(2, 3)),
    "FlattenConcat_TRT": ([IMAGE, noise(2, 1, 2, 2)], {}, lambda *xs: np.hstack([x.reshape(2, -1, 1, 1) for x in xs])),
    "BatchTilePlugin_TRT": ([IMAGE, noise(1, 3, 2)], {}, lambda _, x: x.repeat(2, 0)),
    "Clip_TRT": ([IMAGE], {"clipMin": 0, "clipMax": 0.5}, lambda x: x.clip(0, 0.5)),
    "CoordConvAC": (
        [IMAGE[:1]],
        {},
        lambda x: np.hstack([x, np.float32([np.meshgrid(np.linspace(-1, 1, 8), np.linspace(-1, 1, 6))[::-1]])]),
    ),
    "Reorg_TRT": ([IMAGE], {"stride": 2}, reorganized),
    "Region_TRT": (
        [noise(2, 8, 2, 2)],
        {"num": 1, "coords": 4, "classes": 3},
        lambda x: np.hstack([sigmoid(x[:, :2]), x[:, 2:4], sigmoid(x[:, 4:5]), softmax(x[:, 5:], 1)]),
    ),
    "mmcv::MMCVCornerPool": ([IMAGE], {"mode": 2}, lambda x: np.maximum.accumulate(x[..., ::-1], 3)[..., ::-1]),
    "mmdeploy::GridPriorsTRT": (
        [noise(3, 4), noise(2), noise(5)],
        {"stride_h": 8, "stride_w": 4},
        lambda base, *_: np.float32([box + [4 * x, 8 * y] * 2 for y, x in np.ndindex(2, 5) for box in base]),
    ),
    "PriorBox_TRT": (
        [IMAGE, noise(2, 1, 30, 32)],
        {"minSize": [4.0], "maxSize": [9.0], "aspectRatios": [2.0, 1.0], "flip": 1, "variance": VARIANCE},
        lambda *_: priors((6, 8), (4, 5), [(4, 4), (6, 6), stretched(4, 2), stretched(4, 0.5)], [32, 30]),
    ),
    "GridAnchor_TRT": (
        [IMAGE],
        {"aspectRatios": [1, 2, 3], "featureMapShapes": [2, 1], "numLayers": 2, "variance": VARIANCE, "outputs": "ab"},
        lambda _: [
            priors((2, 2), (0.5, 0.5), [(0.1, 0.1), stretched(0.2, 2), stretched(0.2, 3)], [1, 1]),
            priors((1, 1), (1, 1), [*(stretched(0.95, r) for r in (1, 2, 3)), (0.95**0.5,) * 2], [1, 1]),
        ],
    ),
    "CustomEmbLayerNormPluginDynamic": (
        [np.int32(PLACES), np.int32(PLACES % 2), np.int32([[1, 1, 0], [1, 0, 1]])],
        {"bert_embeddings_layernorm_gamma": GAIN, "bert_embeddings_layernorm_beta": SHIFT, "outputs": "ab"}
        | {name: table.ravel() for name, table in TABLES.items()},
        embedded,
    ),
    "CustomSkipLayerNormPluginDynamic": (
        [TOKENS, TOKENS[::-1]],
        {"ld": 4, "gamma": GAIN, "beta": SHIFT, "bias": SHIFT, "type_id": 0},
        lambda x, skip: (standardized((x + skip)[..., 0, 0] + SHIFT, -1, 0) * GAIN + SHIFT)[..., None, None],
    ),
    "CustomFCPluginDynamic": (
        [TOKENS],
        {"out_dims": 3, "W": noise(12)},
        lambda x: (x[..., 0, 0] @ noise(12).reshape(4, 3))[..., None, None],
    ),
    "CustomGeluPluginDynamic": (
        [TOKENS],
        {"bias": SHIFT},
        lambda x: standard("Gelu", x + SHIFT[:, None, None], approximate="tanh"),
    ),
    "CustomQKVToContextPluginDynamic": (
        [noise(5, 2, 24, 1, 1), np.int32([[5], [2]])],
        {"hidden_size": 8, "num_heads": 2, "has_mask": 1},
        packed_attention,
    ),
    "DisentangledAttention_TRT": (
        [noise(2, 12, 12, seed=k) for k in range(3)], {"span": 6, "factor": 0.3}, disentangled
    ),
    "mmdeploy::ScaledDotProductAttentionTRT": (
        [noise(2, 3, 4), noise(2, 5, 4), noise(2, 5, 4, seed=1), noise(3, 5)],
        {"outputs": "ab"},
        lambda q, k, v, mask: [(weights := softmax(q @ k.swapaxes(1, 2) / 2 + mask)) @ v, weights],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_plugins(device, name):
    given, fields, function = CASES[name]
    fields = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in fields.items()}
    agrees(device, name, given, oracle=giving(function), **fields)


def test_points_become_pillars_and_pillars_a_map(device):
    text = """(float[n,50,4] points, int32[n] counts) => (float[n,7,3,10] features, int32[n,7,4] places,
        int32[n] found, float[n,4,2,4] grid) {
        features, places, found = VoxelGeneratorPlugin<max_num_points_per_voxel=3, max_voxels=7, voxel_feature_num=10,
            point_cloud_range=[-2.0, -1.0, -1.0, 2.0, 1.0, 2.0], voxel_size=[1.0, 1.0, 3.0]>(points, counts)
        first = Gather<axis=2>(features, zero)
        own = Gather<axis=2>(first, four)
        grid = PillarScatterPlugin<dense_shape=[2, 4]>(own, places, found) }"""
    points, counts = noise(3, 50, 4), np.int32([50, 9, 0])
    features, places = np.zeros((3, 7, 3, 10), np.float32), np.zeros((3, 7, 4), np.int32)
    found, grid = np.zeros(3, np.int32), np.zeros((3, 4, 2, 4), np.float32)
    for n, (y, x) in itertools.product(range(3), np.ndindex(2, 4)):
        low, own = np.array([x - 2, y - 1, -1]), points[n, : counts[n]]
        own = own[((own[:, :3] >= low) & (own[:, :3] < np.add(low, [1, 1, 3]))).all(1)][:3]
        if len(own) and found[n] < 7:
            offsets = own[:, :3] - own[:, :3].mean(0), own[:, :3] - low - [0.5, 0.5, 1.5]
            features[n, found[n], : len(own)], places[n, found[n], 2:] = np.hstack([own, *offsets]), (y, x)
            grid[n, :, y, x], found[n] = own[0], found[n] + 1
    got = built(model(text, {"zero": np.int64(0), "four": np.arange(4)}), device).run(
        {"points": points, "counts": counts}
    )
    assert_close(got, {"features": features, "places": places, "found": found, "grid": grid})


def test_boxes_in_3d(device):
    anchors, floors = 1 + abs(noise(4, 4)), [-1.0, 0.5]

    def expected(logits, offsets, directions):
        rows, counts = np.zeros((2, 24, 9), np.float32), np.zeros(2, np.int32)
        for n, y, x, kind in np.ndindex(2, 2, 3, 4):
            scores, t, d = (v[n, y, x].reshape(4, -1)[kind] for v in (sigmoid(logits), offsets, directions))
            *sides, heading = anchors[kind]
            if scores.max() >= 0.7:
                centre = (
                    *(t[:2] * np.hypot(*sides[:2]) + [x * 5, y * 8 - 4]),
                    (t[2] + 0.5) * sides[2] + floors[kind // 2],
                )
                yaw = (t[6] + heading - 0.78) % np.pi + 0.78 + np.pi * d.argmax()
                rows[n, counts[n]] = *centre, *(np.exp(t[3:6]) * sides), yaw, scores.argmax(), scores.max()
                counts[n] += 1
        return [rows, counts]

    agrees(
        device, "DecodeBbox3DPlugin", [noise(2, 2, 3, 8), noise(2, 2, 3, 28), noise(2, 2, 3, 8, seed=1)],
        oracle=giving(expected), outputs="ab", point_cloud_range=[0, -4, -3, 10, 4, 1],
        anchors=anchors.ravel().tolist(),
        anchor_bottom_height=floors, dir_offset=0.78, dir_limit_offset=0.0, num_dir_bins=2, score_thresh=0.7,
    )  # fmt: skip


def test_a_common_name_in_a_strangers_domain_is_not_guessed_at():
    with pytest.raises(tactica.ModelError, match="acme::ScatterND"):
        built(one_node("acme::ScatterND", [noise(2), Fixed([[0]]), noise(1)])[0], "cpu")
