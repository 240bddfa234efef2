"""Image files as inputs: the reader, and the commands that use it."""

import json
import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from support import model, noise

import tactica
from tactica.ir import dtypes
from tactica.ir.interface import TensorSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
COLOURS = {"a/red.png": (255, 0, 0), "b/green.PNG": (0, 255, 0), "blue.bmp": (0, 0, 255)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("p.png")
    for name, colour in {**COLOURS, ".cache/thumb.png": (9, 9, 9)}.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 10), colour).save(f"photos/{name}")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    return tmp_path


def read(path, shape, dtype=dtypes.F32, shapes=None, **settings):
    (batch,) = tactica.Images(path, **settings).batches(TensorSpec("x", dtype, shape), shapes)
    return batch.array


def test_pixels_are_scaled_and_laid_out_as_asked():
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 1]
    wanted = ((PIXELS[..., ::-1] / 255 - mean) / std).transpose(2, 0, 1)
    assert_allclose(read("p.png", (None, 3, None, None), mean=mean, std=std, bgr=True), wanted[None], atol=1e-6)
    assert_array_equal(read("p.png", (1, 6, 8, 3), dtypes.U8), PIXELS[None], strict=True)
    assert_array_equal(read("p.png", (None, None, 3), scale=1, mean=128), PIXELS - np.float32(128), strict=True)


@pytest.mark.parametrize(
    ("shape", "settings", "wanted"),
    [
        ((1, 1, 4, 5), {}, (1, 1, 4, 5)),
        ((None, 3, 12, None), {}, (1, 3, 12, 16)),
        ((None, None, None, 3), {"size": (5, 7)}, (1, 5, 7, 3)),
        ((None, 3, None, None), {"shapes": ((2, 3, 1, 1), (4, 3, 9, 7), (8, 3, 99, 99))}, (2, 3, 9, 7)),
    ],
)
def test_the_size_comes_from_the_model_the_profile_or_the_caller(shape, settings, wanted):
    assert read("p.png", shape, **settings).shape == wanted


def test_cropping_and_padding_keep_the_proportions():
    assert_array_equal(read("p.png", (6, 6, 3), dtypes.U8, fit="crop"), PIXELS[:, 1:7])
    padded = np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)), constant_values=114)
    assert_array_equal(read("p.png", (8, 8, 3), dtypes.U8, fit="pad"), padded)


def test_an_image_reads_the_same_however_it_was_saved():
    exif, gray = Image.Exif(), PIXELS[..., 0]
    exif[0x112] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(PIXELS)).save("turned.png", exif=exif)
    Image.fromarray(PIXELS).convert("RGBA").save("alpha.png")
    Image.fromarray(PIXELS).save("misnamed.jpg", "PNG")
    for name in ("turned.png", "alpha.png", "misnamed.jpg"):
        assert_array_equal(read(name, (None, None, 3), dtypes.U8), PIXELS)
    for name in ("deep.png", "deep.tiff", "deep.pgm"):
        Image.fromarray(gray.astype(np.uint16) * 257).save(name)
        assert_array_equal(read(name, (None, None, 3), dtypes.U8), np.stack([gray] * 3, -1))


def classifier(batch):
    """Its classes are the colours."""
    text = "c = Conv(x, w)  p = GlobalAveragePool(c)  y = Flatten(p)"
    weights = {"w": 4 * np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)}
    return model(f"(float[{batch},3,8,8] x) => (float[{batch},3] y) {{ {text} }}", weights)


@pytest.mark.parametrize("batch", ["N", 2])
def test_run_gives_the_top_classes_of_each_image_in_a_folder(cli, device, batch):
    tactica.build(classifier(batch), device=device, precision="fp32", effort=0).save("m.engine")
    line = [
        "run",
        "m.engine",
        "-i",
        "photos",
        "--mean",
        "0.5",
        "--top",
        "1",
        "--labels",
        "labels.txt",
        "--device",
        device,
    ]
    results = json.loads(cli(*line, "--json", "-o", "out.npz").out)["results"]
    assert [one["top"][0]["label"] for one in results] == ["red", "green", "blue"]
    assert results[0]["top"][0]["probability"] == pytest.approx(1 / (1 + 2 * np.exp(-4)))
    assert list(np.load("out.npz")) == [f"{name}/y" for name in COLOURS]
    assert_allclose(np.load("out.npz")["blue.bmp/y"], [[-2, -2, 2]], atol=1e-5)
    assert cli(*line).out.splitlines()[3].split() == [
        os.path.join("photos", "blue.bmp"),
        "y",
        "2",
        "2",
        "96.47%",
        "blue",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", "red\r\ngreen\r\nblue\r\n\r\n".encode("utf-16")),
        ("l.txt", b"red;green;blue;"),
        ("l.json", b'["red", "green", "blue"]'),
        ("l.json", b'{"id2label": {"2": "blue", "0": "red", "1": "green"}}'),
    ],
)
def test_labels_are_read_as_they_are_published(folder, name, content):
    from tactica.cli.classes import read_labels

    (folder / name).write_bytes(content)
    assert read_labels(name) == ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("-i p.png --mean 123.7,116.3,103.5", "give a scale of 1"),
        ("-i p.png --scale 255", "give 1/255"),
        ("-i p.png --std 0", "above 0"),
        ("-i p.png --mean 0.1,0.2", "3 channels"),
        ("-i p.png --image-size 4x4", "cannot take images of size"),
        ("-i p.png --image-layout nhwc", "8 channels"),
        ("-i cut.png", "cannot read the image 'cut.png'"),
        ("-i page.jpg", "not an image"),
        ("-i empty", "holds no images"),
        ("-i x.npy --mean 0.5", "--mean is for image files"),
        ("-i p.png --labels photos/notes.txt", "1 labels, but 3 classes"),
        ("-i photos -o photos/blue.bmp", "also a file that this command reads"),
    ],
)
def test_a_wrong_image_or_setting_is_named(cli, folder, given, words):
    tactica.build(classifier(1), device="cpu", effort=0).save("m.engine")
    np.save("x", noise(1, 3, 8, 8))
    (folder / "cut.png").write_bytes((folder / "p.png").read_bytes()[:90])
    (folder / "page.jpg").write_text("<html>")
    (folder / "empty").mkdir()
    done = cli("run", "m.engine", "--device", "cpu", *given.split())
    assert (done.status > 0, done.out, words in done.err) == (True, "", True), done.err


def test_check_runs_each_image(cli):
    onnx.save(classifier("N"), "m.onnx")
    report = json.loads(cli("check", "m.onnx", "--run", "-i", "photos", "--bgr", "--device", "cpu", "--json").out)
    assert [(run["ok"], run["shapes"]) for run in report["runs"]] == [(True, {"x": [1, 3, 8, 8]})] * 3


@pytest.mark.parametrize(
    ("given", "peak"), [("--scale 1/255", 1), ("--mean 0 --std 1", 1), ("--mean 0.5 --std 0.25", 2)]
)
def test_calibration_sees_the_images_as_a_run_does(cli, given, peak):
    weights = {"copy": np.eye(16, 3, dtype=np.float32).reshape(16, 3, 1, 1), "w": noise(16, 16, 3, 3)}
    made = model("(float[N,3,H,W] x) => (float[N,16,?,?] y) { a = Conv(x, copy)  y = Conv(a, w) }", weights)
    onnx.save(made, "m.onnx")
    line = f"build m.onnx --device cpu --opt x:1x3x8x8 --precision int8 --calibration photos --json {given}"
    done = cli(*line.split())
    found = json.loads(done.out)["calibration"]
    assert (found["samples"], found["ranges"]["a"]) == (3, pytest.approx(peak))


@pytest.mark.parametrize("given", ["", "--image-fit crop", "--bgr"])
def test_calibration_does_not_guess_how_pixels_are_scaled(cli, given):
    made = model("(float[1,3,8,8] x) => (y) { a = Conv(x, v)  y = Conv(a, w) }",
                 {"v": noise(16, 3, 1, 1), "w": noise(16, 16, 3, 3)})  # fmt: skip
    onnx.save(made, "m.onnx")
    done = cli(*f"build m.onnx --device cpu --precision int8 --calibration photos {given}".split())
    assert (done.status, "--mean" in done.err, os.path.exists("m.engine")) == (1, True, False)
