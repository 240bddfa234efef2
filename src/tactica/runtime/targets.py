"""The plans of one architecture as an engine file holds them, and whether they can run on a device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tactica.errors import DeviceError
from tactica.ir.interface import TensorSpec
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan import codec
from tactica.plan.launches import Kernel, Launch, evaluated
from tactica.plan.plan import PLAN_FORMAT, Plan

from .device import Device, Memory, Queue

_ANY_VERSION = "*"


class Unusable(Exception):
    """Stored plans cannot run here. The message is a clause that says why."""


class Planned(NamedTuple):
    signature: tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]
    """The inputs and the outputs."""
    plans: tuple[Plan | None, ...]
    """One for each profile. None where the model cannot be compiled until it runs."""

    @property
    def tuned_on(self) -> str | None:
        return next((plan.tuned_on for plan in self.plans if plan and plan.tuned_on), None)


class AbsentDevice(Device):
    """A GPU that is compiled for, and is not here."""

    shares_host_memory = False

    def __init__(self, architecture: str) -> None:
        self.name = self.description = self.architecture = architecture

    def allocate(self, nbytes: int) -> Memory:
        raise DeviceError(f"there is no {self.architecture} card here.")

    def queue(self) -> Queue:
        raise DeviceError(f"there is no {self.architecture} card here.")

    def provides(self, kind: str) -> str:
        return _ANY_VERSION


def _launches(plans: Sequence[Plan | None]) -> Iterator[tuple[Plan, Launch[Size]]]:
    return ((plan, launch) for plan in plans if plan for launch in plan.launches())


def encode(planned: Planned, device: Device, blobs: dict[str, bytes]) -> dict[str, Any]:
    """The entry of the file's index. The code and the literals that it names are added to `blobs`."""
    own: dict[str, bytes] = {}
    entry = {
        "format": PLAN_FORMAT,
        "architecture": device.architecture,
        "tuned_on": planned.tuned_on,
        "needs": {kind: device.provides(kind) for kind in sorted({one.kind for _, one in _launches(planned.plans)})},
        "frozen": sorted({name for plan in planned.plans if plan for name in plan.frozen}),
        "plans": codec.encode(tuple(planned), own),
        "blobs": sorted(own),
    }
    blobs.update(own)
    return entry


def _load_code(planned: Planned, device: Device) -> None:
    """Code from a newer toolkit or C library than this machine's fails only once it is loaded."""
    any_shape = Values(defaultdict(lambda: 1))
    kernels = {one.code: (plan, one) for plan, one in _launches(planned.plans) if isinstance(one, Kernel)}
    with device.spare_queue() as queue:
        for plan, kernel in kernels.values():
            try:
                queue.prepare(evaluated(kernel, any_shape), plan.blobs)
            except DeviceError as error:
                raise Unusable(f"its code does not load here: {str(error).rstrip('.')}") from None
            except Exception:  # The made-up shape may not suit it, but by then its code is loaded.
                continue


def _decode(entry: Mapping[str, Any], blobs: dict[str, bytes], device: Device, profiles: int) -> Planned:
    if entry["format"] != PLAN_FORMAT:
        raise Unusable("it was built by another version of tactica")
    for kind, version in entry["needs"].items():
        found = device.provides(kind)
        if found is None or version not in (found, _ANY_VERSION):
            raise Unusable(f"it calls {kind}, which is missing" if found is None else f"it calls another {kind}")
    try:
        planned = Planned(*codec.decode(entry["plans"], blobs))
        whole = len(planned.plans) == profiles and all(isinstance(one, Launch) for _, one in _launches(planned.plans))
    except Exception:  # A plan is only a cache of the recipe.
        whole = False
    if not whole:
        raise Unusable("its plan cannot be read by this version of tactica")
    _load_code(planned, device)
    return planned


def find(entries: Sequence[Mapping[str, Any]], blobs: dict[str, bytes], device: Device, profiles: int) -> Planned:
    """Raises Unusable if none of them runs on the device."""
    for entry in entries:
        if entry["architecture"] == device.architecture:
            return _decode(entry, blobs, device, profiles)
    built = ", ".join(entry["architecture"] for entry in entries) or "nothing"
    raise Unusable(f"it was built for {built}, and this device is {device.architecture}")
