"""mmcv's operators on feature maps, and TensorRT's FFT, against plain NumPy."""

import numpy as np
import pytest
from one_node import agrees, giving, ints, one_node
from support import noise, reference


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize("lengths", [(9,), (3000, 4)])
@pytest.mark.parametrize(("name", "function"), [("cummax", np.maximum), ("cummin", np.minimum)])
def test_running_extremes_point_at_the_last_of_equal_values(device, name, function, lengths, dtype):
    def expected(x):
        values = function.accumulate(x, 1)
        leads = (x == values) | np.isnan(x)
        return [values, np.maximum.accumulate(np.where(leads, np.arange(x.shape[1])[:, None], 0), 1)]

    runs = [(noise(2, n, 3).round().astype(dtype),) for n in lengths]
    if dtype is not np.int64:
        runs[0][0][0, [0, 3, 5, 7], [0, 0, 1, 1]] = -np.inf, np.inf, np.nan, np.nan
    agrees(device, f"mmcv::{name}", *runs, outputs=("y", "at"), oracle=giving(expected), tolerance=0, dim=-2)


@pytest.mark.parametrize("mode", range(4))
def test_corner_pool_takes_an_axis_too_long_for_quadratic_work(device, mode):
    axis = 2 + mode // 2

    def expected(x):
        return (
            np.maximum.accumulate(x, axis) if mode % 2 else np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis)
        )

    runs = [(np.moveaxis(noise(1, 1, 2, n), 3, axis).copy(),) for n in (400_000, 5)]
    agrees(device, "mmcv::MMCVCornerPool", *runs, oracle=giving(expected), tolerance=0, mode=mode)


def test_the_split_plugin(device):
    oracle, runs = giving(lambda x: np.split(x, [1, 4], 1)), [(noise(n, 6, 2),) for n in (3, 1)]
    agrees(device, "trt.plugins::Split", *runs, outputs=list("abc"), oracle=oracle, axis=1, output_lengths=[1, 3, 2])


def test_carafe(device):
    def expected(x, masks):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        weights = masks.reshape(len(x), 2, 3, 3, *masks.shape[2:]).repeat(2, 1)
        return np.einsum("nchwij,ncijhw->nchw", windows.repeat(2, 2).repeat(2, 3), weights)

    runs = [(noise(n, 4, 3, w), noise(n, 18, 6, 2 * w)) for n, w in ((2, 5), (1, 2))]
    agrees(device, "mmcv::MMCVCARAFE", *runs, oracle=giving(expected), kernel_size=3, group_size=2, scale_factor=2.0)


@pytest.mark.parametrize("distributes", [0, 1])
def test_psa_mask(device, distributes):
    def expected(x):
        pairs = np.zeros((2, 3, 4, 3 + 2, 4 + 4), np.float32)
        for y, column in np.ndindex(3, 4):
            pairs[:, y, column, y : y + 3, column : column + 5] = x[:, :, y, column].reshape(2, 3, 5)
        matrix = pairs[..., 1:-1, 2:-2].reshape(2, 12, 12)
        return (matrix if distributes else matrix.transpose(0, 2, 1)).reshape(2, 12, 3, 4)

    given = (noise(2, 15, 3, 4),)
    agrees(device, "mmcv::MMCVPSAMask", given, oracle=giving(expected), psa_type=distributes, mask_size=[3, 5])


@pytest.mark.parametrize("points", [1, 5])
def test_rotated_feature_align(device, points):
    def expected(x, boxes):
        y, (rows, columns, broad, tall), angle = x.copy(), np.moveaxis(boxes[..., :4] / 2, -1, 0), boxes[..., 4]
        for a, b in [(0, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)][:points]:
            at = columns + 1j * rows + (a * broad + 1j * b * tall) / 2 * np.exp(1j * angle)
            grid = np.float32(np.stack([at.real / 4, at.imag / 3], -1) * 2 - 1)
            made, (inputs,) = one_node("GridSample", (x, grid), opset=20, align_corners=1, padding_mode="border")
            is_near = (at.real >= -1) & (at.real <= 5) & (at.imag >= -1) & (at.imag <= 4)
            y += reference(made, inputs)["y"] * is_near[:, None]
        return y

    given = noise(2, 3, 4, 5), noise(2, 4, 5, 5) * 3 + 4
    agrees(device, "mmcv::MMCVRotatedFeatureAlign", given, oracle=giving(expected), spatial_scale=0.5, points=points)


@pytest.mark.parametrize(("inverse", "onesided", "length"), [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (1, 1, 7)])
def test_the_fft_plugin_never_scales(device, inverse, onesided, length):
    def expected(x):
        z = x if onesided and not inverse else x[..., 0] + 1j * x[..., 1]
        if inverse and onesided:
            return np.float32(np.fft.irfft2(z, (3, length or 6), norm="forward"))
        z = np.fft.ifft2(z, norm="forward") if inverse else np.fft.rfft2(z) if onesided else np.fft.fft2(z)
        return np.float32(np.stack([z.real, z.imag], -1))

    given = [noise(2, 3, 5) if onesided and not inverse else noise(2, 3, 4, 2), *([ints(length)] if length else [])]
    agrees(device, "FFTPlugin", given, oracle=giving(expected), inverse=inverse, onesided=onesided, ndims=2)
