"""What ONNX's own suite leaves out: dynamic sizes, odd attributes and hostile data."""

import numpy as np
import pytest
from one_node import Fixed, agrees, built, by_the_standard, floats, ints, one_node
from support import assert_close, noise, reference

import tactica

IMAGES = [noise(2, 3, 9, 14), noise(1, 3, 20, 5)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
    ],
    ids=str,
)
def test_resize_by_scales_that_leave_fractions(device, attributes):
    agrees(device, "Resize", *([x, None, floats(1, 1, 0.45, 2)] for x in IMAGES), opset=19, **attributes)


def test_resize_repeats_pixels(device):
    agrees(device, "Resize", *([x, None, floats(1, 1, 2, 4)] for x in IMAGES), opset=19)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resize_to_sizes_given_at_run_time(device, policy):
    runs = [[x, None, None, np.array(size)] for x, size in zip(IMAGES, [(4, 5), (7, 11)], strict=True)]
    settings = {"axes": [2, 3], "mode": "linear", "antialias": 1, "keep_aspect_ratio_policy": policy}
    agrees(device, "Resize", *runs, opset=19, oracle=by_the_standard, **settings)


def test_resize_crops_a_region_given_at_run_time(device):
    regions = np.float32([[0, 0, 0.1, -0.2, 1, 1, 0.8, 0.9], [0, 0, 0.9, 0.3, 1, 1, 0.2, 1.3]])
    runs = [[x, region, None, np.array([len(x), 3, 6, 7])] for x, region in zip(IMAGES, regions, strict=True)]
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    agrees(device, "Resize", *runs, opset=19, mode="linear", **settings)


def test_cubic_resize_of_bytes_saturates_and_takes_three_axes(device):
    stripes = np.uint8(noise(1, 5, 6, 7) > 0) * np.uint8(255)
    made, (inputs,) = one_node("Resize", [stripes, None, None, ints(1, 8, 9, 11)], opset=19, mode="cubic")
    got, wanted = built(made, device).run(inputs)["y"], by_the_standard(made, inputs)["y"]
    assert got.dtype == np.uint8
    assert np.abs(got.astype(int) - wanted).max() <= 1


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside(device, mode, padding):
    runs = [[x, noise(len(x), len(x) + 2, 6, 2) * 2] for x in IMAGES]
    agrees(device, "GridSample", *runs, opset=20, mode=mode, padding_mode=padding)


def test_nearest_grid_sample_keeps_large_integers(device):
    x = np.arange(12).reshape(1, 1, 3, 4) + 2**60
    grid = np.float32([[[[-1, -1], [1, 1], [np.nan, 0], [1e30, 0]]]])
    made, (inputs,) = one_node("GridSample", [x, grid], mode="nearest", align_corners=1)
    assert built(made, device).run(inputs)["y"].ravel().tolist() == [2**60, 2**60 + 11, 0, 0]


BOXES = np.float32([[1, 2, 9, 7], [-30, -4, 260, 13], [3, 3, 3.2, 3.1], [4, 2, 4, 2], [50, 50, 60, 70]])


@pytest.mark.parametrize(
    "attributes",
    [{}, {"mode": "max"}, {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"}],
    ids=str,
)
def test_roi_align_of_tiny_huge_and_no_boxes(device, attributes):
    images = np.array([1, 0, 1, 0, 1])
    runs = [IMAGES[0], BOXES, images], [IMAGES[1], BOXES[:1], images[1:2]], [IMAGES[1], BOXES[:0], images[:0]]
    agrees(device, "RoiAlign", *runs, opset=16, output_height=3, output_width=2, spatial_scale=0.75, **attributes)


def test_roi_align_is_quick_with_absurd_boxes_and_reports_a_wrong_image(device):
    boxes = np.float32([[0, 0, 1e30, 1e9], [np.nan, 0, 4, np.inf]])
    made, (inputs,) = one_node("RoiAlign", [IMAGES[0], boxes, np.array([0, 1])])
    engine = built(made, device)
    np.testing.assert_allclose(engine.run(inputs)["y"][0], 0, atol=1e-6)
    with pytest.raises(tactica.Error, match="only"):
        engine.run({**inputs, "x2": np.array([0, 2])})


def test_max_roi_pool(device):
    boxes = np.concatenate([np.float32([[1], [0], [1], [0], [0]]), BOXES], axis=1)
    runs = [IMAGES[0], boxes], [IMAGES[1], boxes[3:]]
    agrees(device, "MaxRoiPool", *runs, opset=18, pooled_shape=[3, 2], spatial_scale=0.5)


def test_deformable_convolution_with_groups_and_a_mask(device):
    w, bias = Fixed(noise(6, 2, 2, 3)), Fixed(noise(6))
    runs = [[noise(n, 4, h, 5), w, noise(n, 24, h // 2, 5), bias, noise(n, 12, h // 2, 5)] for n, h in [(2, 4), (1, 6)]]
    agrees(
        device, "DeformConv", *runs, group=2, offset_group=2, strides=[2, 1], pads=[0, 1, 0, 1], oracle=by_the_standard
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [3, 2], "dilations": [2, 1], "pads": [1, 0, 2, 1], "output_padding": [1, 1], "group": 3},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [4, 5]},
        {"strides": [4, 2], "dilations": [6, 2], "pads": [3, 0, 1, 2]},
    ],
    ids=str,
)
def test_transposed_convolution(device, attributes):
    agrees(device, "ConvTranspose", *([x, Fixed(noise(3, 2, 3, 4))] for x in IMAGES), **attributes)


def test_transposed_convolution_by_kernels_of_any_size(device):
    agrees(device, "ConvTranspose", *([IMAGES[0], noise(3, 2, *taps)] for taps in [(3, 4), (1, 5)]), strides=[2, 3])


@pytest.mark.parametrize(
    "attributes",
    [{"strides": [2, 2], "pads": [1] * 4}, {"dilations": [2, 3]}, {"strides": [4, 2], "dilations": [2, 3]}],
    ids=str,
)
def test_an_infinity_reaches_only_its_own_outputs_of_a_transposed_convolution(device, attributes):
    x = noise(1, 2, 6, 6)
    x[0, 0, 2, 2] = np.inf
    engine = agrees(device, "ConvTranspose", [x, Fixed(noise(2, 1, 3, 3))], **attributes)
    assert (~np.isfinite(engine.run({"x0": x})["y"])).sum() == 9


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("GridSample", [np.float32([[[[-3, -3], [-3, -1]]]])], {}),
        ("GridSample", [np.float32([[[[-9, -9]]]])], {"mode": "cubic"}),
        ("RoiAlign", [np.float32([[-9, -9, -5, -5]]), np.int64([0])], {}),
        ("DeformConv", [Fixed(noise(1, 1, 1, 1)), np.full((1, 2, 4, 4), -9, np.float32)], {}),
    ],
)
def test_a_sample_outside_the_image_is_zero_even_beside_an_infinity(device, op, inputs, attributes):
    made, (feed,) = one_node(op, [np.full((1, 1, 4, 4), np.inf, np.float32), *inputs], **attributes)
    assert not built(made, device).run(feed)["y"].any()


@pytest.mark.parametrize("align_corners", [0, 1])
def test_a_sample_past_the_border_is_the_edge_even_beside_an_infinity(device, align_corners):
    x = np.float32([[[[2, np.inf, np.inf], [np.inf] * 3, [np.inf, 5, -np.inf]]]])
    grid = np.float32([[[[-3, -1.5], [4, 2], [-np.inf, -7]]]])
    made, (feed,) = one_node("GridSample", [x, grid], padding_mode="border", align_corners=align_corners)
    assert built(made, device).run(feed)["y"].ravel().tolist() == [2, -np.inf, 2]


def test_an_infinity_beyond_the_filter_of_a_resize_stays_out(device):
    x = np.float32([1] * 5 + [np.inf] + [1] * 9)
    made, (feed,) = one_node("Resize", [x, None, floats(0.4)], opset=19, mode="linear", antialias=1)
    np.testing.assert_allclose(built(made, device).run(feed)["y"], [1, np.inf, np.inf, 1, 1, 1], 1e-6)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("AveragePool", {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [3, 4], "strides": [2, 2], "auto_pad": "SAME_LOWER", "count_include_pad": 1}),
        ("LpPool", {"kernel_shape": [2, 2], "dilations": [2, 1], "pads": [1, 0, 0, 1], "p": 3}),
        ("GlobalLpPool", {"p": 1}),
        ("LRN", {"size": 3, "alpha": 0.5}),
        ("LpNormalization", {"axis": 2, "p": 1}),
        ("MeanVarianceNormalization", {"axes": [2, 3]}),
        ("Hardmax", {"axis": 2, "opset": 11}),
    ],
    ids=str,
)
def test_pools_and_norms_at_two_sizes(device, op, attributes):
    agrees(device, op, *([x] for x in IMAGES), **{"opset": 19, **attributes})


def test_an_average_counts_padding_but_not_what_hangs_over_it(device):
    settings = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    x, y = np.float32([[[1, 2, 3, 4, 5, 6]]]), np.float32([[[3 / 3, 9 / 3, 15 / 3, 6 / 2]]])
    agrees(device, "AveragePool", [x], oracle=lambda *_: {"y": y}, **settings)


def test_unpooling_puts_each_peak_back_in_an_image_of_odd_size(device):
    x, geometry = noise(2, 2, 5, 7), {"kernel_shape": [2, 2], "strides": [2, 2]}
    pool, (inputs,) = one_node("MaxPool", [x], outputs=["y", "at"], **geometry)
    pooled = built(pool, device).run(inputs)
    assert_close(pooled, reference(pool, inputs), 0)
    unpool, (inputs,) = one_node("MaxUnpool", [pooled["y"], pooled["at"], ints(*x.shape)], **geometry)
    y = built(unpool, device).run(inputs)["y"]
    assert np.count_nonzero(y) == pooled["y"].size
    np.testing.assert_array_equal(y[y != 0], x[y != 0])


def test_columns_fold_into_an_image_whose_size_is_an_input(device):
    runs = [noise(2, 12, 9), np.array([5, 7]), ints(2, 3)], [noise(1, 12, 8), np.array([7, 6]), ints(2, 3)]
    agrees(device, "Col2Im", *runs, opset=18, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 0])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Resize", [IMAGES[0], None, floats(1, 1, -2, 2)], {}, "scales that are above 0"),
        ("Resize", [IMAGES[0], None, floats(2, 2)], {}, "they are 2 and 4"),
        ("Resize", [IMAGES[0], None, floats(1, 1, 2, 2)], {"mode": "area"}, "mode is 'area'"),
        ("GridSample", [IMAGES[0], noise(2, 1, 1, 2)], {"padding_mode": "wrap"}, "padding_mode is 'wrap'"),
        ("Conv", [IMAGES[0], noise(2, 3, 1, 1)], {"auto_pad": "same"}, "auto_pad is 'same'"),
        ("MaxPool", [IMAGES[0]], {"kernel_shape": [0, 1]}, "a window of at least 1"),
        ("Col2Im", [noise(1, 4, 5), ints(3, 3), ints(2, 2)], {}, "they are 5 and 4"),
    ],
)
def test_invalid_nodes_are_told_why(op, inputs, attributes, message):
    with pytest.raises(tactica.ModelError, match=message):
        built(one_node(op, inputs, **attributes)[0], "cpu")
