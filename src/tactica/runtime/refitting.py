"""Writes new weights over an engine's old ones, so that whatever holds their addresses stays right."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from tactica.errors import ModelError
from tactica.ir.weights import same_values

from . import loading
from .device import Array
from .loading import Loaded
from .plans import PlanSet
from .session import Session
from .threads import despite_interrupts


def refit(plans: PlanSet, new: Mapping[str, np.ndarray], pause: AbstractContextManager[list[Session]]) -> None:
    """All that may fail is done first, beside the old weights. Runs are held up only while those are overwritten.

    `pause` takes the lock of each of the engine's sessions.
    A general plan that compiled in one of the old values is dropped, and compiled again if it is needed.
    """
    old, device = plans.contents, plans.device
    weights = {**old.weights, **new}
    shared: dict[str, Array] = {}
    packed: dict[Loaded, Loaded] = {}

    def changed(one: Loaded) -> list[str]:
        return [name for name in one.plan.frozen if not same_values(old.weights[name], weights[name])]

    def pack(wanted: Iterable[Loaded]) -> None:
        for one in wanted:
            if one not in packed and not changed(one):
                packed[one] = loading.load(one.plan, weights, device, shared)

    pack(list(plans))
    with pause as paused, plans.lock:
        captured = {one for session in paused for one in session.executor.captured_plans}
        if stuck := sorted({name for one in captured for name in changed(one)}):
            raise ModelError(
                f"the value of {stuck[0]!r} was compiled into a CUDA graph that you captured, so it cannot change. "
                "Drop that graph and its context, refit, and capture again."
            )
        pack([*plans, *captured])  # A run may have compiled another since.
        for session in paused:
            session.executor.queue.synchronize()
        if captured:
            device.synchronize()  # Only the caller knows on which streams its graphs are replayed.
        pairs = {id(x): (x, packed[one].constants[at]) for one in packed for at, x in one.constants.items()}

        def commit() -> None:
            with device.spare_queue() as queue:
                for target, source in pairs.values():
                    if target.on_host:  # It is the model's own array, which is never written.
                        target.address, target.owner = source.address, source.owner
                    else:
                        queue.copy(target.address, source.address, source.nbytes)
            plans.contents = replace(plans.contents, weights=weights)
            for one, again in packed.items():
                one.overflowed = again.overflowed
            plans.keep(packed.__contains__)
            for session in paused:
                session.weights_changed()

        despite_interrupts(commit)
