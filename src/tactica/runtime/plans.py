"""An engine's plans on one device, and the choice among them for a call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tactica.errors import ShapeError
from tactica.ir import constraints
from tactica.ir.interface import Example, Profile
from tactica.ir.state import State
from tactica.plan.plan import Plan

from . import loading, profiles
from .binding import Unmet
from .device import Array, Device
from .engine_file import Contents
from .loading import HostFunction, Loaded
from .targets import Planned

Compile: TypeAlias = Callable[[Contents, Profile, Example, str | None], Plan]
"""Compiles a general plan that holds for a call. It is also told why the tuned one does not."""
Widen: TypeAlias = Callable[["PlanSet", Mapping[str, Any]], "PlanSet"]
"""Given inputs that overflowed float16, gives the plans on which to repeat the call: the same set, once it has
replaced their plans, or another for that call alone."""

_T = TypeVar("_T")
_MAX_GENERAL_PLANS = 64


def symbols_of(plan: Plan, call: Example, valued: Container[str] | None = None) -> dict[str, int]:
    """The value of each symbol that comes from an input. With `valued`, only those inputs' contents are read."""
    return {
        symbol: (call.values if origin.is_value else call.shapes)[origin.input][origin.position]
        for symbol, origin in plan.origins.items()
        if not origin.is_value or valued is None or origin.input in valued
    }


class PlanSet:
    """For each profile, the tuned plan and then the general ones that calls have needed. Sessions share it."""

    def __init__(
        self,
        contents: Contents,
        planned: Planned,
        ranges: Sequence[Profile],
        device: Device,
        compile: Compile,
        widen: Widen | None = None,
        state: State | None = None,
    ) -> None:
        self.device, self._profiles, self._compile, self._widen = device, ranges, compile, widen
        self.inputs, self.outputs = planned.signature
        """Without those of the state."""
        self.state = state
        self.shared: dict[str, Array] = {}
        """The constants on the device, by how each is derived from the weights."""
        self.version = 0
        """Grows when the plans are replaced, which tells each session to drop what it made for the old ones."""
        self.lock = threading.Lock()
        """Held while `loaded` changes. A thread that needs a session's lock too takes that first."""
        self.valued: tuple[int, ...] = ()
        """The positions of the inputs whose values may decide shapes. A general plan may add to them."""
        self._prepared: dict[str, HostFunction] = {}
        self.replace(contents, planned)

    def _load(self, plan: Plan, contents: Contents, shared: dict[str, Array]) -> Loaded:
        loaded = loading.load(plan, contents.weights, self.device, shared)
        loaded.prepared = self._prepared
        return loaded

    def replace(self, contents: Contents, planned: Planned) -> None:
        """Take other plans for the same weights. Runs in flight end on the old ones. The caller holds the lock."""
        shared = dict(self.shared)
        loaded = [[self._load(p, contents, shared)] if p else [] for p in planned.plans]
        self.contents, self.planned, self.shared, self.loaded = contents, planned, shared, loaded
        self.keep(lambda _: True)
        self._note_valued()
        self.version += 1

    def after_overflow(self, version: int, inputs: Mapping[str, Any]) -> PlanSet:
        """The plans on which to repeat a call that overflowed on this version. Another thread may have widened it."""
        assert self._widen is not None, "a plan in float32 reported an overflow"
        with self.lock:
            return self._widen(self, inputs) if version == self.version else self

    def __iter__(self) -> Iterator[Loaded]:
        return (one for own in self.loaded for one in own)

    def select(self, call: Example, attempt: Callable[[Loaded], _T], first: Loaded | None = None) -> _T:
        """Try plans on a call until one holds, and give what `attempt` made of that one.

        An attempt raises Unmet where it finds a constraint broken, which may be midway through a run. If the plan
        only assumed that constraint, another is tried. `first` is one that is known to suit the call's shapes.
        """
        failed: dict[Loaded, str] = {}
        loaded = first or self._next(call, failed)
        while True:
            try:
                return attempt(loaded)
            except Unmet as unmet:
                reason = constraints.explain(unmet.constraint, unmet.values, loaded.plan.origins, call.shapes)
                if not unmet.constraint.assumed:
                    raise ShapeError(reason) from None
                failed[loaded] = reason.partition(" Change the inputs")[0]
            loaded = self._next(call, failed)

    def keep(self, wanted: Callable[[Loaded], bool]) -> None:
        """Drop the other plans, and the constants that only they use. The caller holds the lock."""
        self.loaded = [list(filter(wanted, own)) for own in self.loaded]
        used = {id(array) for one in self for array in one.constants.values()}
        self.shared = {key: array for key, array in self.shared.items() if id(array) in used}

    def adopt(self, other: PlanSet) -> None:
        """Take the plans and weights of another build of the same model. The caller holds the lock."""
        self.contents, self.shared, self.loaded = other.contents, other.shared, other.loaded
        self.planned, self._widen, self._prepared = other.planned, other._widen, other._prepared
        self._note_valued()
        self.version += 1

    def _next(self, call: Example, failed: dict[Loaded, str]) -> Loaded:
        which = profiles.matching(self.inputs, self._profiles, call)

        def suitable() -> Loaded | None:
            untried = (one for one in self.loaded[which] if one not in failed)
            return next((one for one in untried if not profiles.misfit(one.plan.inputs, call)), None)

        if found := suitable():
            return found
        if failed and (last := next(reversed(failed))).made_for == (call.shapes, dict(call.values)):
            raise ShapeError(failed[last])
        with self.lock:
            return suitable() or self._add_general(which, call, next(iter(failed.values()), None))

    def _add_general(self, which: int, call: Example, reason: str | None) -> Loaded:
        plan = self._compile(self.contents, self._profiles[which], call, reason)
        loaded = self._load(plan, self.contents, self.shared)
        loaded.made_for = call.shapes, dict(call.values)
        self.loaded[which] = [*self.loaded[which], loaded]
        general = [one for one in self.loaded[which] if one.made_for is not None]
        if len(general) > _MAX_GENERAL_PLANS:
            self.keep(lambda one: one is not general[0])
        self._note_valued()
        return loaded

    def _note_valued(self) -> None:
        names = {origin.input for one in self for origin in one.plan.origins.values() if origin.is_value}
        names.update(name for profile in self._profiles for name in profile.values)
        self.valued = tuple(at for at, spec in enumerate(self.inputs) if spec.name in names or at in self.valued)
