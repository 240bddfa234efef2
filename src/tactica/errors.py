"""The exceptions that tactica raises, and the logger for its warnings. Each message names a cause and a remedy."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

log = logging.getLogger("tactica")


class Error(Exception):
    """The base of every failure that tactica reports."""


class ModelError(Error):
    """The model cannot be read, or is not valid ONNX."""


class ShapeError(Error):
    """A profile, or the inputs of a run, do not suit the model."""


class DeviceError(Error):
    """The device is missing, unusable or out of memory."""


class EngineFileError(Error):
    """An engine file cannot be read or written."""


class PluginError(Error):
    """A plugin is missing, cannot be loaded, or is wrongly defined."""


class UsageError(Error):
    """A command line is wrong, whatever its files hold. The exit status is 2."""


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


@contextlib.contextmanager
def os_errors(failure: str, kind: type[Error] = Error, remedy: str = "") -> Iterator[None]:
    """Reports an OSError as what failed, such as "cannot read 'x'", followed by the system's reason."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}. {remedy}".rstrip()) from None
