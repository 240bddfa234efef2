"""Vendors' forms of NMS, against plain NumPy."""

import numpy as np
import pytest
from one_node import agrees, built, floats, giving, one_node
from support import assert_close, noise, reference

import tactica
from tactica.importer.ops.vendor import catalog

EFFICIENT = ("count", "boxes", "scores", "classes")


def scene(images, n, classes, kinds=1, seed=0):
    rng = np.random.default_rng([seed, images, n])
    corners = rng.uniform(0, 14, (images, n, kinds, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(3, 12, corners.shape)], -1)
    return np.float32(boxes), np.float32(rng.random((images, n, classes)))


def iou(a, b, area_pixel=0, common_pixel=0):
    (a0, a1), (b0, b1) = (np.sort(np.reshape(box, (2, 2)), 0) for box in (a, b))
    common = np.maximum(np.minimum(a1, b1) - np.maximum(a0, b0) + common_pixel, 0).prod()
    return common / ((a1 - a0 + area_pixel).prod() + (b1 - b0 + area_pixel).prod() - common)


def rotated_iou(a, b):
    """By clipping one polygon with each side of the other."""

    def corners(x, y, w, h, angle):
        signs = [(1, 1), (-1, 1), (-1, -1), (1, -1)]
        return [complex(x, y) + complex(i * w, j * h) / 2 * np.exp(1j * angle) for i, j in signs]

    def sides(points):
        return zip(points, points[1:] + points[:1], strict=True)

    polygon = corners(*np.float64(a))
    for start, end in sides(corners(*np.float64(b))):
        clipped = []
        for p, q in sides(polygon):
            u, v = (((point - start) / (end - start)).imag for point in (p, q))
            clipped += [p] * int(u >= 0) + ([p + (q - p) * u / (u - v)] if u * v < 0 else [])
        polygon = clipped
    common = sum((p.conjugate() * q).imag for p, q in sides(polygon)) / 2
    return common / (a[2] * a[3] + b[2] * b[3] - common)


def greedy(boxes, scores, rows, passes, overlaps, background=-1, ranked=None, per_class=None, agnostic=False):
    """For each image, its (box, score, class, index) tuples."""
    for own, table in zip(boxes, scores, strict=True):
        pairs = []
        for c in range(table.shape[1]):
            best = np.argsort(-table[:, c], kind="stable")[:ranked]
            pairs += [(own[n, c % own.shape[1]], table[n, c], c, n) for n in best if passes(table[n, c])]
        kept = []
        for pair in sorted((pair for pair in pairs if pair[2] != background), key=lambda pair: -pair[1]):
            rivals = [other[0] for other in kept if agnostic or other[2] == pair[2]]
            if len(kept) < rows and len(rivals) != per_class and not any(overlaps(pair[0], box) for box in rivals):
                kept.append(pair)
        yield kept


def padded(found, rows, width=4, unused=0):
    found = list(found)
    boxes, scores = np.zeros((len(found), rows, width), np.float32), np.zeros((len(found), rows), np.float32)
    classes, indices = np.full((2, len(found), rows), unused, np.int32)
    for image, kept in enumerate(found):
        for row, one in enumerate(kept):
            boxes[image, row], scores[image, row], classes[image, row], indices[image, row] = one
    return np.int32([len(kept) for kept in found]), boxes, scores, classes, indices


def runs(classes, kinds=1):
    """Many boxes, fewer than the rows, and none that scores."""
    boxes, scores = scene(1, 9, classes, kinds)
    return [scene(2, 60, classes, kinds), scene(3, 2, classes, kinds), (boxes, scores - 9)]


@pytest.mark.parametrize(
    ("domain", "kinds", "anchored", "settings"),
    [
        ("TRT", 1, 0, {}),
        ("", 3, 0, {"background_class": 1, "box_coding": 1, "plugin_version": "1", "plugin_namespace": ""}),
        ("trt.plugins", 1, 1, {"class_agnostic": 1, "score_activation": 1}),
        ("acme", 1, 2, {"box_coding": 1}),
    ],
)
def test_efficient_nms(device, domain, kinds, anchored, settings):
    def expected(boxes, scores, anchors=None):
        if settings.get("box_coding"):
            centres, sides = boxes[..., :2], boxes[..., 2:]
            if anchored:
                centres = centres * anchors[:, :, None, 2:] + anchors[:, :, None, :2]
                sides = np.exp(sides) * anchors[:, :, None, 2:]
            boxes = np.concatenate([centres - sides / 2, centres + sides / 2], -1)
        elif anchored:
            boxes = boxes + anchors[:, :, None]
        scores = 1 / (1 + np.exp(-scores)) if settings.get("score_activation") else scores
        found = greedy(
            boxes, scores, 40, lambda s: s >= 0.6, lambda a, b: iou(a, b) >= 0.3,
            settings.get("background_class", -1), agnostic=settings.get("class_agnostic"),
        )  # fmt: skip
        count, *rest, _ = padded(found, 40)
        return count[:, None], *rest

    given = runs(3, kinds)
    if anchored:  # For all images, or for each.
        given = [
            (b / 20, s, scene(len(b) if anchored == 2 else 1, b.shape[1], 1, seed=1)[0][:, :, 0]) for b, s in given
        ]
    fields = {"score_threshold": 0.6, "iou_threshold": 0.3, "max_output_boxes": 40, **settings}
    agrees(device, f"{domain}::EfficientNMS_TRT", *given, oracle=giving(expected), outputs=EFFICIENT, **fields)


def test_efficient_nms_includes_its_thresholds_and_takes_fields_as_arrays(device):
    boxes, scores = np.float16([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]), np.float16([[[0.9], [0.8], [0.25]]])
    fields = {"score_threshold": [0.25], "iou_threshold": 0.5, "max_output_boxes": [4.0], "plugin_version": 1}
    made, (inputs,) = one_node("TRT::EfficientNMS_TRT", (boxes, scores), outputs=EFFICIENT, **fields)
    got = built(made, device).run(inputs)
    np.testing.assert_array_equal(got["scores"], np.float16([[0.9, 0.25, 0, 0]]), strict=True)


def test_negative_scores_come_back(device):
    boxes, scores = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]), np.float32([[[-3.5], [np.nan], [0]]])
    made, (inputs,) = one_node("EfficientNMS_TRT", (boxes, scores), outputs=EFFICIENT, score_threshold=-9.0)
    assert built(made, device).run(inputs)["scores"][0, :3].tolist() == [0, -3.5, 0]


def test_efficient_nms_looks_at_the_best_5000_and_takes_no_boxes(device):
    boxes, scores = np.tile(np.float32([0, 0, 1, 1]), (1, 5002, 1)), np.linspace(1, 0.6, 5002, dtype="f")[None, :, None]
    boxes[0, 4999:] += np.float32([[2], [4], [6]])
    made, feeds = one_node("EfficientNMS_TRT", (boxes, scores), (boxes[:, :0], scores[:, :0]), outputs=EFFICIENT)
    engine = built(made, device)
    assert [engine.run(inputs)["count"].tolist() for inputs in feeds] == [[[2]], [[0]]]


@pytest.mark.parametrize(
    ("name", "kinds", "normalized", "caffe"),
    [("BatchedNMS_TRT", 3, 1, 1), ("BatchedNMSDynamic_TRT", 1, 0, 1), ("BatchedNMSDynamic_TRT", 1, 0, 0)],
)
def test_batched_nms(device, name, kinds, normalized, caffe):
    def expected(boxes, scores):
        pixels = 1 - normalized, (1 - normalized) * caffe
        found = greedy(boxes, scores, 25, lambda s: s > 0.2, lambda a, b: iou(a, b, *pixels) > 0.3, 0, 30)
        count, boxes, scores, classes, _ = padded(found, 25, unused=-1)
        boxes = boxes.clip(0, 1) if normalized else boxes
        return count[:, None] if "Dynamic" in name else count, boxes, scores, np.float32(classes)

    given = [(boxes[..., [2, 1, 0, 3]] / (20 if normalized else 1), scores) for boxes, scores in runs(3, kinds)]
    agrees(
        device, name, *given, oracle=giving(expected), outputs=EFFICIENT, shareLocation=kinds == 1, numClasses=3,
        backgroundLabelId=0, topK=30, keepTopK=25, scoreThreshold=0.2, iouThreshold=0.3, isNormalized=normalized,
        clipBoxes=normalized, caffeSemantics=caffe,
    )  # fmt: skip


def test_tensorflows_nms_limits_each_class(device):
    def expected(boxes, scores):
        count, *rest, _ = padded(
            greedy(boxes, scores, 12, lambda s: s >= 0.5, lambda a, b: iou(a, b) >= 0.5, per_class=4), 12
        )
        return count[:, None], *rest

    fields = {"max_output_size_per_class": 4, "max_total_size": 20, "pad_per_class": 1}
    agrees(device, "EfficientNMS_Explicit_TF_TRT", *runs(3), oracle=giving(expected), outputs=EFFICIENT, **fields)


def turned(boxes):
    angles = noise(*boxes.shape[:-1], 1) * (np.arange(boxes.shape[1]) % 3 > 0)[:, None, None]
    boxes = np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2], angles], -1, dtype=np.float32)
    boxes[:, -1] = boxes[:, 0]  # Edges that coincide.
    return boxes


@pytest.mark.parametrize("is_rotated", [False, True])
def test_mmdeploys_nms(device, is_rotated):
    def expected(boxes, scores):
        found = greedy(
            boxes, scores, 50, lambda s: s > 0.3, lambda a, b: (rotated_iou if is_rotated else iou)(a, b) > 0.3
        )
        _, boxes, scores, classes, indices = padded(found, 50, 4 + is_rotated, -1)
        return np.dstack([boxes, scores]), classes, indices

    agrees(
        device, f"mmdeploy::TRTBatched{'Rotated' * is_rotated}NMS",
        *[(turned(boxes) if is_rotated else boxes, scores) for boxes, scores in runs(2)], oracle=giving(expected),
        outputs=("dets", "labels", "indices"), num_classes=2, topk=5000, keep_topk=50, score_threshold=0.3,
        iou_threshold=0.3, return_index=1,
    )  # fmt: skip


def test_nms_that_gives_indices(device):
    boxes, scores = scene(1, 40, 1)
    (kept,) = greedy(turned(boxes), scores, 40, lambda s: s > 0.1, lambda a, b: rotated_iou(a, b) > 0.2)
    wanted = giving(lambda *_: [np.int64([[0, 0, one[3]] for one in kept])])
    given = turned(boxes)[:, :, 0], scores.reshape(1, 1, -1)
    agrees(device, "mmdeploy::NMSRotated", given, oracle=wanted, iou_threshold=0.2, score_threshold=0.1)
    (kept,) = greedy(boxes, scores, 40, lambda s: True, lambda a, b: iou(a, b, 1, 1) >= 0.4)
    wanted = giving(lambda *_: [np.int64([one[3] for one in kept])])
    agrees(
        device, "mmcv::NonMaxSuppression", (boxes[0, :, 0], scores.ravel()), oracle=wanted, iou_threshold=0.4, offset=1
    )


@pytest.mark.parametrize("code", [1, 2, 3])
def test_ssds_detection_output(device, code):
    priors, variance = scene(1, 30, 1)[0][0, :, 0] / 24, np.float32([0.1, 0.1, 0.2, 0.2])
    offsets, logits = noise(2, 30, 4), noise(2, 30, 3)
    moves, sides = (offsets[..., [1, 0, 3, 2]] if code == 3 else offsets) * variance, priors[:, 2:] - priors[:, :2]
    centres, halves = priors[:, :2] + sides * (0.5 + moves[..., :2]), sides * np.exp(moves[..., 2:]) / 2
    boxes = priors + moves * np.tile(sides, 2) if code == 2 else np.dstack([centres - halves, centres + halves])
    found = greedy(boxes[:, :, None], 1 / (1 + np.exp(-logits)), 20, lambda s: s > 0.7, lambda a, b: iou(a, b) > 0.4, 0)
    count, boxes, scores, classes, _ = padded(found, 20, unused=-1)
    rows = np.float32(np.dstack([np.indices((2, 20))[0], classes, scores, boxes.clip(0, 1)]))
    given = offsets, np.stack([priors, np.tile(variance, (30, 1))])[None], logits
    agrees(
        device, "NMSDynamic_TRT", [x.reshape(len(x), -1, 1, 1) for x in given], outputs=("rows", "count"),
        oracle=giving(lambda *_: [rows[:, None], count.reshape(2, 1, 1, 1)]), numClasses=3, topK=30, keepTopK=20,
        confidenceThreshold=0.7, nmsThreshold=0.4, confSigmoid=1, codeType=code,
    )  # fmt: skip


def test_faster_rcnns_proposals(device):
    def expected(scores, offsets):
        moves = offsets.reshape(2, 4, 4, 3, 5).transpose(0, 1, 3, 4, 2)
        sides = np.float32([[8, 8], [16, 4], [14, 14], [28, 7]])[:, None, None]
        centres = (np.dstack(np.indices((3, 5))[::-1]) + 0.5) * 8 + moves[..., :2] * sides
        halves = np.exp(moves[..., 2:]) * sides / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1).clip(0, [39, 23] * 2).reshape(2, -1, 1, 4)
        scores = np.where((boxes[..., 2:] - boxes[..., :2]).min(-1) > 4, scores.reshape(2, -1, 1), -np.inf)
        found = greedy(boxes, scores, 25, np.isfinite, lambda a, b: iou(a, b, 1, 1) > 0.4, ranked=30)
        return (padded(found, 25)[1] / np.float32([39, 23] * 2))[..., [1, 0, 3, 2], None]

    agrees(
        device, "ProposalDynamic", (noise(2, 4, 3, 5), noise(2, 16, 3, 5) / 3), oracle=giving(expected),
        input_height=24, input_width=40, rpn_stride=8, roi_min_size=4.0, nms_iou_threshold=0.4, pre_nms_top_n=30,
        post_nms_top_n=25, anchor_sizes=[8.0, 14.0], anchor_ratios=[1.0, 4.0],
    )  # fmt: skip


def test_caffes_proposals_and_their_pools(device):
    about, features = np.float32([[24, 40, 1], [20, 30, 2]]), noise(2, 2, 3, 5)

    def expected(scores, offsets, *_):
        moves = offsets.reshape(2, 4, 4, 3, 5).transpose(0, 1, 3, 4, 2)
        sides = np.float32([[11, 6], [22, 12], [6, 12], [12, 24]])[:, None, None]
        centres = np.dstack(np.indices((3, 5))[::-1]) * 8 + 3.5 + moves[..., :2] * sides
        halves = np.exp(moves[..., 2:]) * sides / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1).reshape(2, -1, 1, 4)
        boxes = boxes.clip(0, about[:, None, None, [1, 0, 1, 0]] - 1)
        is_large = (boxes[..., 2:] - boxes[..., :2]).min(-1) + 1 >= 4 * about[:, 2, None, None]
        scores = np.where(is_large, scores[:, 4:].reshape(2, -1, 1), -np.inf)
        regions = padded(greedy(boxes, scores, 20, np.isfinite, lambda a, b: iou(a, b, 1, 1) > 0.4, ranked=30), 20)[1]
        numbered = np.float32(np.dstack([np.indices((2, 20))[0], regions])).reshape(-1, 5)
        made, (inputs,) = one_node(
            "MaxRoiPool", (features, numbered), opset=17, pooled_shape=[2, 3], spatial_scale=0.125
        )
        return [regions[:, None], reference(made, inputs)["y"].reshape(2, 20, 2, 2, 3)]

    agrees(
        device, "RPROI_TRT", (noise(2, 8, 3, 5), noise(2, 16, 3, 5) / 3, features, about[..., None, None]),
        outputs=("regions", "pools"), oracle=giving(expected), poolingH=2, poolingW=3, featureStride=8, preNmsTop=30,
        nmsMaxOut=20, iouThreshold=0.4, minBoxSize=4.0, spatialScale=0.125, anchorsRatios=[0.5, 2.0],
        anchorsScales=[1.0, 2.0],
    )  # fmt: skip


def moved(boxes, moves, pixel, ends):
    sides = boxes[..., 2:] - boxes[..., :2] + pixel
    grown = sides * np.exp(moves[..., 2:])
    least = boxes[..., :2] + sides * (0.5 + moves[..., :2]) - grown / 2
    return np.concatenate([least, least + grown - pixel], -1).clip(0, ends * 2)


def pyramid(centred, shapes):
    """The anchors of each level of an image of 40 by 48."""
    for stride in (4, 8, 16, 32, 64):
        points = [
            (y, x) for y in range(stride // 2 * centred, 40, stride) for x in range(stride // 2 * centred, 48, stride)
        ]
        yield np.array([[*(p - 4 * stride * s), *(p + 4 * stride * s)] for p in points for s in np.array(shapes)])


def test_mask_rcnns_proposals(device):
    pixels = np.concatenate(list(pyramid(0, [(2**0.5, 0.5**0.5), (1, 1), (0.5**0.5, 2**0.5)])))
    offsets, scores = (
        noise(2, len(pixels), 4, 1),
        np.abs(noise(2, len(pixels), 2, 1)) * np.float32([1, 0.005]).reshape(2, 1, 1, 1),
    )
    boxes = moved((pixels - [0, 0, 1, 1]) / [39, 47, 39, 47], offsets[..., 0] * [0.1, 0.1, 0.2, 0.2], 0, [1, 1])
    found = greedy(boxes[:, :, None], scores[:, :, 1], 25, lambda s: s > 0.01, lambda a, b: iou(a, b) > 0.7, ranked=50)
    agrees(
        device, "ProposalLayer_TRT", (scores, offsets), oracle=giving(lambda *_: padded(found, 25)[1]),
        prenms_topk=50, keep_topk=25, iou_threshold=0.7, image_size=[3, 40, 48],
    )  # fmt: skip


def test_proposals_are_suppressed_within_their_level(device):
    given, kept = [], [[], []]
    for anchors in pyramid(1, [(1, 1), (0.7, 1.4), (1.4, 0.7)]):
        given += [noise(2, len(anchors), 4, 1, seed=len(given)) / 8, noise(2, len(anchors), 1, 1, seed=len(given) + 1)]
        boxes = moved(anchors, given[-2][..., 0], 1, [39, 47])[:, :, None]
        found = greedy(boxes, given[-1][..., 0], 14, lambda s: s >= 0.3, lambda a, b: iou(a, b) > 0.5, ranked=20)
        kept = [old + new for old, new in zip(kept, found, strict=True)]
    wanted = padded((sorted(own, key=lambda one: -one[1])[:14] for own in kept), 14)[1]
    agrees(
        device, "MultilevelProposeROI_TRT", given, oracle=giving(lambda *_: wanted), prenms_topk=20, keep_topk=14,
        fg_threshold=0.3, iou_threshold=0.5, image_size=[3, 40, 48],
    )  # fmt: skip


@pytest.mark.parametrize("in_pixels", [0, 1])
def test_a_region_is_detected_only_as_its_best_class(device, in_pixels):
    def expected(offsets, scores, regions):
        scores = scores[..., 0, 0]
        moves = offsets.reshape(*scores.shape, 4) * [0.1, 0.1, 0.2, 0.2]
        boxes = moved(regions[:, :, None], moves, in_pixels, [19, 23] if in_pixels else [1, 1])
        best = np.where(scores == scores[..., in_pixels:].max(-1, keepdims=True), scores, 0)
        found = greedy(boxes, best, 20, lambda s: s >= 0.6, lambda a, b: iou(a, b) > 0.3, 0)
        _, boxes, scores, classes, _ = padded(found, 20, unused=-1)
        return np.float32(np.dstack([boxes, classes, scores]))

    given = [
        (noise(*s.shape[:2], 12, 1, 1), s[..., None, None], b[:, :, 0] / (1 if in_pixels else 24)) for b, s in runs(3)
    ]
    name, fields = ("GenerateDetection_TRT", {"image_size": [3, 20, 24]}) if in_pixels else ("DetectionLayer_TRT", {})
    agrees(
        device, name, *given, oracle=giving(expected), num_classes=3, keep_topk=20, score_threshold=0.6,
        iou_threshold=0.3, **fields,
    )  # fmt: skip


def test_efficient_nms_as_indices(device):
    def expected(boxes, scores):
        corners = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        found = greedy(corners[:, :, None], scores, 9, lambda s: s >= 0.6, lambda a, b: iou(a, b) >= 0.3)
        rows = [(image, *one[2:]) for image, kept in enumerate(found) for one in kept] or [(-1, -1, -1)]
        return np.int32(rows + rows[-1:] * (9 * len(boxes) - len(rows)))

    agrees(
        device, "EfficientNMS_ONNX_TRT", *((b[:, :, 0], s) for b, s in runs(3)), oracle=giving(expected),
        score_threshold=0.6, iou_threshold=0.3, max_output_boxes_per_class=9, center_point_box=1,
    )  # fmt: skip


def test_each_suppressed_box_is_matched_with_what_suppressed_it(device):
    def expected(boxes, scores):
        rows = []
        for image, label in np.ndindex(scores.shape[:2]):
            left = list(np.argsort(-scores[image, label]))
            while left and scores[image, label, left[0]] > 0.6:
                kept = left.pop(0)
                lost = [box for box in left if iou(boxes[image, kept], boxes[image, box]) >= 0.3]
                rows, left = rows + [(image, label, kept, box) for box in lost], [b for b in left if b not in lost]
        return np.int64(rows).reshape(-1, 4)

    given = [(b[:, :, 0], s.transpose(0, 2, 1).copy(), floats(0.3), floats(0.6)) for b, s in runs(2)]
    agrees(device, "mmdeploy::NMSMatch", *given, oracle=giving(expected))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"plugin_version": "7"}, "plugin_version is '7'"),
        ({"max_output_boxes": 1.5}, "'max_output_boxes' must be whole"),
        ({"max_output_boxes": 0}, "max_output_boxes to be at least 1"),
        ({"iou_threshold": "high"}, "'iou_threshold' must hold numbers"),
    ],
)
def test_a_bad_field_is_named(fields, words):
    with pytest.raises(tactica.ModelError, match=words):
        built(one_node("EfficientNMS_TRT", scene(1, 4, 2), outputs=EFFICIENT, **fields)[0], "cpu")


def test_plugins_are_listed_with_their_fields():
    found = catalog.PLUGINS["EfficientNMS_TRT"]
    assert (found.versions, found.outputs({})) == (("1",), 4)
    assert (found.fields["iou_threshold"], found.fields["box_coding"]) == ("float32", "int32")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["EfficientNMS_TRT", "TRTBatchedRotatedNMS"])
def test_the_tuner_accepts_every_sweep(name):
    boxes, scores = scene(1, 1100, 2)
    if name == "EfficientNMS_TRT":
        made, (inputs,) = one_node(name, (boxes, scores), outputs=EFFICIENT)
    else:
        fields = {"keep_topk": 30, "score_threshold": 0.2, "iou_threshold": 0.4}
        made, (inputs,) = one_node(name, (turned(boxes), scores), outputs=("dets", "labels"), **fields)
    engine = tactica.build(made, device="cuda", precision="fp32", effort=2)
    assert engine.report.passed_over == []
    assert_close(engine.run(inputs), built(made, "cpu").run(inputs))
