"""Turns image files into a model's input."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tactica.errors import Error, ShapeError, log
from tactica.ir.interface import Range, TensorSpec

from .folders import files_in

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""The formats that ONNX's ImageDecoder names. Some of Pillow's others start programs."""
# The last three cannot be read. They are listed so that they are refused, and not skipped in silence.
_SUFFIXES = ".bmp .jpg .jpeg .jfif .jp2 .tif .tiff .png .webp .ppm .pgm .pbm .gif .heic .avif"
_CHOICES = {"layout": (None, "nchw", "nhwc"), "fit": ("stretch", "crop", "pad")}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PADDING = "#727272"  # YOLO's gray, 114.


def is_image(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES.split()


class Batch(NamedTuple):
    files: list[Path]
    array: np.ndarray
    """If the input takes more images than are left, the last one is repeated."""


class _Form(NamedTuple):
    batch: int
    channels: int
    height: int | None
    width: int | None
    layout: str


@dataclass(frozen=True)
class Images:
    """An image file or a folder of them, and how each becomes an input: (pixel * scale - mean) / std.

    size       (height, width). By default the model's own, or else the profile's opt, or else each image's.
    layout     "nchw" or "nhwc". By default the channels are on the axis that has 1, 3 or 4 of them.
    mean, std  one number, or one for each channel in the model's order. By default 0 and 1.
    scale      by default 1/255 for a float input, and 1 for an integer one
    fit        "stretch" to the size, "crop" the middle, or "pad" with gray
    bgr        whether the model takes blue first, as with OpenCV
    """

    path: str | os.PathLike[str]
    size: tuple[int, int] | None = None
    layout: str | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    scale: float | None = None
    fit: str = "stretch"
    bgr: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise Error(f"the images' {name} is {' or '.join(filter(None, choices))}, not {getattr(self, name)!r}.")
        if self.size is not None and (np.shape(self.size) != (2,) or not all(_is_extent(n) for n in self.size)):
            raise Error(f"the images' size is a height and a width, both above 0, not {self.size!r}.")
        for name, least in (("mean", -math.inf), ("std", 0), ("scale", 0)):
            numbers = np.ravel(1 if getattr(self, name) is None else getattr(self, name))
            if numbers.dtype.kind not in "iuf" or not ((least < numbers) & (numbers < math.inf)).all():
                raise Error(
                    f"the images' {name} must be finite{' and above 0' * (least == 0)}, not {numbers.tolist()}."
                )
        if self.scale is not None and self.scale > 1:
            raise Error(f"the images' scale multiplies each pixel. To divide by {self.scale:g}, give 1/{self.scale:g}.")
        if self.scale is None and max(map(np.max, self._mean_and_std())) > 1:
            raise Error(
                "the images' mean or std is above 1, but pixels are first scaled to 0..1. If those numbers are for "
                "pixels of 0..255, give a scale of 1."
            )

    def _mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = 0 if self.mean is None else self.mean, 1 if self.std is None else self.std
        return np.ravel(mean).astype(np.float32), np.ravel(std).astype(np.float32)

    def files(self) -> list[Path]:
        """The file, or the images in the folder and below it, sorted. Hidden ones are left out."""
        root = Path(self.path).expanduser()
        if not root.is_dir():
            return [root]
        if paths := list(filter(is_image, files_in(root))):
            return paths
        raise Error(f"the folder {str(root)!r} holds no images, such as .jpg or .png files.")

    def batches(self, spec: TensorSpec, shapes: Range | None = None) -> Iterator[Batch]:
        """Each of the fewest images that the input takes. `shapes` is its range in the profile."""
        form, files = self._form(spec, shapes), self.files()
        scale = self.scale or (1 / 255 if spec.dtype.is_float else 1)
        mean, std = self._mean_and_std()
        if not {len(mean), len(std)} <= {1, form.channels}:
            raise ShapeError(f"input {spec.name!r} has {form.channels} channels. Give as many means and stds, or one.")
        is_plain = scale == 1 and not mean.any() and (std == 1).all()
        if not spec.dtype.is_float and not (is_plain and spec.dtype.is_integer and spec.dtype.highest >= 255):
            raise ShapeError(f"input {spec.name!r} is {spec.dtype}, which cannot hold these pixels, or their scaling.")
        log.info("Images for %r are %s, (pixel * %g - %s) / %s", spec.name, form, scale, mean, std)
        for start in range(0, len(files), form.batch):
            group = files[start : start + form.batch]
            pixels = [self._pixels(path, form) for path in group]
            if len({one.shape for one in pixels}) > 1:
                raise ShapeError(f"{str(group[0])!r} and the next images differ in size. Give one size for them all.")
            batch = np.stack(pixels + pixels[-1:] * (form.batch - len(group)))
            batch = (batch * np.float32(scale) - mean) / std
            batch = batch.transpose(0, 3, 1, 2) if form.layout == "nchw" else batch
            array = batch[0] if spec.shape and len(spec.shape) == 3 else batch
            yield Batch(group, np.ascontiguousarray(array, spec.dtype.numpy))

    def _form(self, spec: TensorSpec, shapes: Range | None) -> _Form:
        declared = (None,) * 4 if spec.shape is None else spec.shape
        if len(declared) not in (3, 4):
            raise ShapeError(f"input {spec.name!r} is {spec.dims}, which is no image. That takes 3 or 4 dims.")
        dims = shapes[1] if shapes else declared
        count = 1 if len(dims) == 3 else (shapes[0] if shapes else declared)[0] or 1
        layouts = [name for name, axis in (("nchw", -3), ("nhwc", -1)) if dims[axis] in _MODES]
        if (layout := self.layout or (layouts[0] if len(layouts) == 1 else None)) is None:
            raise ShapeError(f"input {spec.name!r} is {spec.dims}, which does not show its channels. Give the layout.")
        axes = (-3, -2, -1) if layout == "nchw" else (-1, -3, -2)
        channels, *size = (dims[axis] for axis in axes)
        if channels not in (None, *_MODES):
            raise ShapeError(f"input {spec.name!r} is {spec.dims}, which as {layout} has {channels} channels.")
        if self.size and any(declared[axis] not in (None, n) for axis, n in zip(axes[1:], self.size, strict=True)):
            raise ShapeError(f"input {spec.name!r} is {spec.dims}, so it cannot take images of size {self.size}.")
        height, width = self.size or size
        return _Form(count, channels or 3, height, width, layout)

    def _pixels(self, path: Path, form: _Form) -> np.ndarray:
        """As [height, width, channels], in bytes."""
        image = _decoded(path, _MODES[form.channels])
        from PIL import ImageOps
        from PIL.Image import Resampling

        # Where the input fixes only one side, as in text recognition, the other keeps the proportion.
        zoom = form.height / image.height if form.height else form.width / image.width if form.width else 1
        size = form.width or max(round(image.width * zoom), 1), form.height or max(round(image.height * zoom), 1)
        if self.fit == "crop":
            image = ImageOps.fit(image, size, Resampling.BILINEAR)
        elif self.fit == "pad":
            image = ImageOps.pad(image, size, Resampling.BILINEAR, _PADDING)
        else:
            image = image.resize(size, Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image))
        return pixels[..., [2, 1, 0, 3][: form.channels]] if self.bgr and form.channels > 1 else pixels


def _is_extent(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and 0 < int(value) < 2**31


def in_eight_bits(image: Image, opened: Image) -> Image:
    """A deep gray image with its highest bits, as Pillow keeps of a deep color one. Its `convert` would clip.

    `opened` is the image as it came from the file, with its format and tags.
    """
    from PIL.Image import fromarray
    from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

    if image.mode[0] not in "IF":
        return image
    if image.mode == "F" or (image.mode == "I" and opened.format == "TIFF"):
        raise ValueError("it has signed or 32-bit samples, whose range is unknown. Save it in 16 bits, or as an array")
    tags = getattr(opened, "tag_v2", {})
    gray = (np.asarray(image) >> (tags.get(BITSPERSAMPLE, (16,))[0] - 8)).astype(np.uint8)
    return fromarray(~gray if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else gray)  # 0 says that white is zero.


def _decoded(path: Path, mode: str) -> Image:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise Error("reading images needs Pillow. Install it with `pip install 'tactica[images]'`.") from None
    try:
        with Image.open(path, formats=FORMATS) as opened:
            image = ImageOps.exif_transpose(opened) or opened  # A camera stores its photos unturned.
            return in_eight_bits(image, opened).convert(mode)
    except Image.UnidentifiedImageError:
        raise Error(f"{str(path)!r} is not an image of a known format. Those are {', '.join(FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise Error(f"cannot read the image {str(path)!r}: {reason}.") from None
