"""An engine: a recipe, and the plans that run it on one device."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from tactica.compiler import recompiling
from tactica.compiler.options import Options
from tactica.errors import Error, ModelError
from tactica.ir.interface import Profile, TensorSpec
from tactica.plan.plan import PLAN_FORMAT, Plan
from tactica.plugins import registry
from tactica.report import BuildReport
from tactica.runtime import engine_file, refitting, targets
from tactica.runtime.context import Context
from tactica.runtime.device import Device
from tactica.runtime.engine_file import Contents
from tactica.runtime.files import Source, sources_of
from tactica.runtime.generation import Choice
from tactica.runtime.plans import PlanSet
from tactica.runtime.session import Session
from tactica.runtime.targets import Planned
from tactica.runtime.threads import despite_interrupts

if TYPE_CHECKING:
    import onnx


class Engine:
    """Made by `tactica.build` and `tactica.load`."""

    def __init__(self, contents: Contents, planned: Planned, device: Device, report: BuildReport | None) -> None:
        self._device, self._signature = device, planned.signature
        self._parsed = contents.options, Options.from_json(contents.options)
        self._plan_set = recompiling.plan_set(contents, planned, device, report)
        self._sources = contents.sources
        self._choosers = functools.cache(functools.partial(_token_chooser, device))
        self._idle: list[Session] = []
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._listing, self._refitting = threading.Lock(), threading.Lock()
        self.report = report
        """What its build did. None for an engine that was loaded as it was."""

    @property
    def _contents(self) -> Contents:
        return self._plan_set.contents

    @property
    def _options(self) -> Options:
        """An overflow changes them."""
        if (stored := self._contents.options) is not self._parsed[0]:
            self._parsed = stored, Options.from_json(stored)
        return self._parsed[1]

    @property
    def _plans(self) -> tuple[Plan | None, ...]:
        return self._plan_set.planned.plans

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype`, and a `shape` with None for a dynamic dim."""
        return self._signature[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature[1]

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """Each has `shapes` and `values`, which give (min, opt, max) by input name."""
        return self._options.profiles

    @property
    def state(self) -> Mapping[str, str]:
        """The inputs that its contexts keep, each with the output that gives its next value."""
        state = self._plan_set.state
        return {spec.input: spec.output for spec in state.tensors} if state else {}

    @property
    def capacity(self) -> int | None:
        """The most tokens that its state holds. None if it has no state that can fill up."""
        return self._plan_set.state.capacity if self._plan_set.state else None

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def precision(self) -> str:
        return self._options.precision

    @property
    def memory(self) -> int:
        """The bytes that its weights take on the device."""
        return sum(array.nbytes for array in list(self._plan_set.shared.values()))

    @property
    def targets(self) -> tuple[str, ...]:
        """The architectures that it holds plans for, its device's first."""
        return self._device.architecture, *(entry["architecture"] for entry in self._other_targets())

    @property
    def plugins(self) -> tuple[str, ...]:
        """The plugins that it was built with, as "domain::Op"."""
        return tuple(self._options.plugins)

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """As the model had them, by name. They are changed by `refit` alone."""
        views = {name: array.view() for name, array in self._contents.weights.items()}
        for view in views.values():
            view.flags.writeable = False
        return MappingProxyType(views)

    @property
    def frozen_weights(self) -> frozenset[str]:
        """The weights whose values were compiled in, such as shapes and the constants of formulas."""
        own = (name for plan in self._plans if plan for name in plan.frozen)
        return frozenset((*own, *(name for entry in self._other_targets() for name in entry["frozen"])))

    def context(self) -> Context:
        """A way to run it with memory of its own, for one thread or stream."""
        return Context(self._new_session(pooled=False), self._choosers)

    def _new_session(self, pooled: bool) -> Session:
        session = Session(self._plan_set, pooled)
        with self._listing:
            self._sessions.add(session)
        return session

    @contextlib.contextmanager
    def _paused(self) -> Iterator[list[Session]]:
        """Gives all its sessions, none of which is in a call or can start one."""
        with self._listing, contextlib.ExitStack() as held:
            sessions = list(self._sessions)
            for session in sessions:
                held.enter_context(session.lock)
            yield sessions

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, Any]:
        """Run it and wait. It is safe from any thread, and the results are the caller's.

        `inputs` has a tensor for each input's name. For a model with one input, the tensor alone will do.
        """
        if self._plan_set.state:
            raise Error("this engine has state, which lives in a context. Make one with `context()`, and run that.")
        if hasattr(inputs, "shape") and len(self.inputs) == 1:
            inputs = {self.inputs[0].name: inputs}
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session(pooled=True)
        try:
            outputs = session.run(inputs, wait=True)
            session.synchronize()
        except Error:
            self._idle.append(session)
            raise
        self._idle.append(session)  # One that was interrupted is dropped, with whatever it has in flight.
        return outputs

    def refit(
        self, weights: Mapping[str, Any] | str | os.PathLike[str] | bytes | onnx.ModelProto, *, calibration: Any = None
    ) -> None:
        """Replace some weights by name, or all of them from an ONNX model of the same structure.

        If it fails, the engine is as it was. Other threads may go on running: each run has either all of the old
        weights or all of the new. They are written in place, so a CUDA graph that the caller captured has them too.

        It compiles only if the engine's types do not suit the new weights. An int8 or fp8 engine is calibrated again
        on `calibration`, which is as for `build`. Without it, the layers whose ranges are stale go to 16 bits.
        """
        from tactica.compiler import refit

        with self._refitting:
            new = refit.new_weights(self._contents, weights, self.frozen_weights)
            if calibration is not None:
                self._rebuild(self._options, new, calibration)
            elif options := refit.options_for_rebuild(self._contents, self._options, new):
                self._rebuild(options, new)
            else:
                refitting.refit(self._plan_set, new, self._paused())
            if isinstance(weights, (str, os.PathLike)):
                from tactica.onnx_model.model_files import weight_files

                note_sources(self, sources_of([weights, *weight_files(weights)]))

    def _rebuild(self, options: Options, weights: Mapping[str, np.ndarray], calibration: Any = None) -> None:
        """Become the engine that other options, or some other weights, give. The caller holds `_refitting`."""
        from tactica.compiler.job import Job, other_devices
        from tactica.compiler.refit import recipe_of

        registry.require(options.plugins, "to compile the engine again")
        recipe = recipe_of(replace(self._contents, weights={**self._contents.weights, **weights}))
        job, device, others = Job(recipe, Engine), self._device, other_devices(self.targets, self._device)
        if calibration is None:
            built = job.engine(options, device, others)
        else:
            built = job.calibrated(options, device, others, calibration)
        with self._paused() as sessions, self._plan_set.lock:
            if any(session.executor.captured_plans for session in sessions):
                raise ModelError(
                    "the engine must be compiled again, but a CUDA graph that you captured would go on with the old "
                    "kernels. Drop that graph and its context, try again, and capture again."
                )
            for session in sessions:
                session.executor.queue.synchronize()

            def commit() -> None:
                self._plan_set.adopt(built._plan_set)
                self.report = built.report
                for session in sessions:
                    session.weights_changed()

            despite_interrupts(commit)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all. Plans that it was loaded with for other devices are kept.

        Whoever cannot read the files that its weights came from cannot read this one.
        """
        engine_file.write(path, self._stored())

    def to_bytes(self) -> bytes:
        """What `save` would write."""
        return b"".join(engine_file.pieces(self._stored()))

    def _other_targets(self) -> list[dict[str, Any]]:
        entries, own = self._contents.targets, self._device.architecture
        return [entry for entry in entries if entry["format"] == PLAN_FORMAT and entry["architecture"] != own]

    def _stored(self) -> Contents:
        old, others = self._contents, self._other_targets()
        blobs = {key: old.blobs[key] for entry in others for key in entry["blobs"]}
        own = targets.encode(Planned(self._signature, self._plans), self._device, blobs)
        return Contents(old.graph, old.weights, old.options, [own, *others], blobs, sources=self._sources)


def _token_chooser(device: Device, choice: Choice) -> PlanSet:
    from tactica.compiler import token_choice
    from tactica.compiler.job import Job

    return Job(token_choice.recipe(choice), Engine).in_fp32(device)._plan_set


def note_sources(engine: Engine, sources: Iterable[Source]) -> None:
    """Say which files its weights came from, so that `save` replaces none and lets no more users read them."""
    engine._sources = tuple(dict.fromkeys((*engine._sources, *sources)))


def present_options(engine: Engine) -> Options:
    """Those of its build, with all that overflows have added since."""
    return engine._options


def plans_of(engine: Engine) -> PlanSet:
    """The inner interface of an engine, for the package's other layers."""
    return engine._plan_set
