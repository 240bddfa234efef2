import numpy as np
import pytest
from one_node import Fixed, agrees, built, by_the_standard, one_node
from support import noise

import tactica


def in_numpy(transform, **settings):
    def oracle(made, inputs):
        x = inputs["x0"].astype(np.float64)
        y = transform(x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0], axis=1, **settings)
        return {"y": np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(np.float32)}

    return oracle


@pytest.mark.parametrize("lengths", [[1], [400], [2 * 1009], [1, 2, 37, 4096]], ids=str)
def test_fourier_transform_of_smooth_prime_and_dynamic_lengths(device, lengths):
    runs = [[noise(2, length, 2)] for length in lengths]
    agrees(device, "DFT", *runs, opset=17, oracle=in_numpy(np.fft.fft), tolerance=1e-6)


@pytest.mark.parametrize("length", [7, 30])
def test_real_transforms_cut_and_pad_their_input(device, length):
    settings, given = {"opset": 17, "onesided": 1, "tolerance": 1e-6}, Fixed(length, np.int64)
    agrees(device, "DFT", [noise(2, 9, 3, 1), given], oracle=in_numpy(np.fft.rfft, n=length), **settings)
    agrees(device, "DFT", [noise(2, 9, 3, 2), given], oracle=in_numpy(np.fft.irfft, n=length), inverse=1, **settings)


@pytest.mark.parametrize("lengths", [[20], [2 * 1009], [2, 21, 400]], ids=str)
def test_first_and_middle_bins_of_a_real_signal_are_exactly_real(device, lengths):
    runs = [[noise(8, length, 1)] for length in lengths]
    engine = agrees(device, "DFT", *runs, opset=17, oracle=in_numpy(np.fft.fft), tolerance=1e-6)
    for length, (x,) in zip(lengths, runs, strict=True):
        bins = [0] if length % 2 else [0, length // 2]
        y, wanted = engine.run({"x0": x})["y"][:, bins], np.fft.rfft(x[..., 0])[:, bins]
        assert not y[..., 1].any()
        np.testing.assert_allclose(np.arctan2(y[..., 1], y[..., 0]), np.pi * (wanted.real < 0), rtol=1e-6)


def test_short_time_transform_of_any_duration(device):
    step, window = Fixed(16, np.int64), Fixed(np.hanning(40), np.float32)
    engine = agrees(device, "STFT", [noise(2, 300, 1), step, window], [noise(1, 40, 1), step, window], opset=17)
    with pytest.raises(tactica.ShapeError, match="as long as its frames of 40, but it has 39 samples"):
        engine.run({"x0": noise(1, 39, 1)})


def test_mel_filters_of_a_speech_model(device):
    sizes = [Fixed(n, np.int64) for n in (80, 400, 16000)]
    agrees(device, "MelWeightMatrix", [*sizes, Fixed(20, np.float32), Fixed(7600, np.float32)], oracle=by_the_standard)


def drawn_twice(device, op, inputs, **attributes):
    made, (feeds,) = one_node(op, inputs, **attributes)
    engine = built(made, device)
    return engine.run(feeds)["y"], engine.run(feeds)["y"]


def test_random_numbers_have_their_distribution_and_are_drawn_anew(device):
    first, second = drawn_twice(device, "RandomNormal", [], shape=[200, 100], mean=3.0, scale=2.0)
    assert abs(first.mean() - 3) < 0.1
    assert abs(first.std() - 2) < 0.1
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    first, second = drawn_twice(device, "RandomUniformLike", [noise(20000)], low=-1.0, high=3.0, seed=5.0)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    np.testing.assert_allclose(np.histogram(first, 4, (-1, 3))[0], 5000, rtol=0.05)


def test_draws_follow_their_chances(device):
    chances = np.float32([0, 0.1, 0.3, 0.6])
    flips, _ = drawn_twice(device, "Bernoulli", [np.tile(chances, (20000, 1))], seed=1.0)
    np.testing.assert_allclose(flips.mean(0), chances, rtol=0.1)
    logits = np.float32([[-np.inf, *np.log(chances[1:]) + 500]])
    classes, _ = drawn_twice(device, "Multinomial", [logits], sample_size=20000, seed=1.0)
    np.testing.assert_allclose(np.bincount(classes[0]) / 20000, chances, rtol=0.1)
