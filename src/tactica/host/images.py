"""Decodes images with Pillow."""

from __future__ import annotations

import io

import numpy as np

from tactica.errors import ModelError
from tactica.inputs.images import FORMATS, in_eight_bits

from . import Array


def decode(stream: Array, *, pixel_format: str) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise ModelError("ImageDecoder needs Pillow. Install it with `pip install 'tactica[images]'`.") from None
    is_gray = pixel_format == "Grayscale"
    try:
        image = Image.open(io.BytesIO(stream.tobytes()), formats=FORMATS)
        pixels = np.array(in_eight_bits(image, image).convert("L" if is_gray else "RGB"))
    except OSError:  # The standard asks for an empty result.
        return np.zeros((0, 0, 1 if is_gray else 3), np.uint8)
    return pixels[..., None] if is_gray else pixels[..., ::-1] if pixel_format == "BGR" else pixels
