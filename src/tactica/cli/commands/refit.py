"""`tactica refit`."""

from typing import Annotated

import tactica
from tactica.cli import options, output
from tactica.cli.declaring import argument, with_flags
from tactica.cli.image_flags import ImageFlags
from tactica.cli.results import check_target


@with_flags
def refit(
    flags: ImageFlags,
    path: options.EnginePath,
    model: Annotated[str, argument("MODEL", "An ONNX file of the same structure.")],
    target: options.Updated = None,
    calibration: options.Calibration = None,
    plugins: options.Plugin = None,
    device: options.Device = "auto",
    quiet: options.Quiet = False,
) -> None:
    """Give an engine the weights of another export of its model. To stay in eight bits, add --calibration."""
    target = path if target is None else target
    check_target(target, [model])
    if calibration is None:
        flags.refuse_idle()
    data = flags.images(calibration) if calibration and flags.given_for_images() else calibration
    engine = tactica.load(path, device)
    engine.refit(model, calibration=data)
    engine.save(target)
    if not quiet:
        output.say(f"Wrote {target}, with the weights of {model}", "bold")
