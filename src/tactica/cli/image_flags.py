"""The options that say how image files become inputs."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated

import tactica
from tactica.errors import UsageError

from .declaring import option, switch
from .shapes import parse_dims, unquoted


def _numbers(text: str, flag: str) -> tuple[float, ...]:
    """`0.485,0.456,0.406`, `[0.5, 0.5, 0.5]`, `1/255`, or with semicolons as DeepStream writes them."""
    try:
        return tuple(float(Fraction(part)) for part in re.split(r"\s*[,;\s]\s*", unquoted(text).strip("[]() ,;")))
    except (ValueError, ArithmeticError):
        raise UsageError(f"{flag} {text!r} is not numbers. Write 0.5, 1/255, or 0.485,0.456,0.406.") from None


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    """As they were typed. Each field is named for its option."""

    image_size: Annotated[str | None, option("HxW", "[default: the model's, or opt, or each image's own]")] = None
    image_layout: Annotated[str | None, option("NAME", "nchw or nhwc.  [default: as the input's shape shows]")] = None
    image_fit: Annotated[str | None, option("NAME", "stretch, crop or pad.  [default: stretch]")] = None
    scale: Annotated[str | None, option("NUMBER", "Images become (pixel * scale - mean) / std.  [default: 1/255]")] = (
        None
    )
    mean: Annotated[str | None, option("NUMBERS", "One, or one for each channel.  [default: 0]")] = None
    std: Annotated[str | None, option("NUMBERS", "One, or one for each channel.  [default: 1]")] = None
    bgr: Annotated[bool | None, switch("--bgr", about="The model takes blue first, as with OpenCV.")] = None

    def given_for_images(self) -> list[str]:
        names = (field.name for field in dataclasses.fields(ImageFlags))
        return ["--" + name.replace("_", "-") for name in names if getattr(self, name) not in (None, False)]

    def refuse_idle(self) -> None:
        """Call it where no input is an image. Arrays are used as they are, so the options would do nothing."""
        if given := self.given_for_images():
            raise UsageError(f"{given[0]} is for image files, and none is given. Leave it out.")

    def images(self, path: str) -> tactica.Images:
        size = self.image_size and parse_dims(unquoted(self.image_size), "--image-size", "the images")
        scale = () if self.scale is None else _numbers(self.scale, "--scale")
        if len(scale) > 1:
            raise UsageError(f"--scale {self.scale!r} is not one number. For one in each channel, use --std.")
        try:
            return tactica.Images(
                path,
                (size * 2 if len(size) == 1 else size) if size else None,  # type: ignore[arg-type]
                self.image_layout and self.image_layout.strip().lower(),
                _numbers(self.mean, "--mean") if self.mean else None,
                _numbers(self.std, "--std") if self.std else None,
                scale[0] if scale else None,
                (self.image_fit or "stretch").strip().lower(),
                bool(self.bgr),
            )
        except tactica.Error as error:
            raise UsageError(str(error)) from None
