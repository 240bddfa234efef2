"""An engine: a recipe, and the plans that run it on one device."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from tactica.compiler.options import Options
from tactica.errors import ShapeError
from tactica.ir.interface import Example, Profile, TensorSpec
from tactica.ir.weights import same_values
from tactica.plan.plan import PLAN_FORMAT
from tactica.plugins import registry
from tactica.report import BuildReport
from tactica.runtime import engine_file, loading, profiles, targets
from tactica.runtime.context import Context
from tactica.runtime.device import Array, Device
from tactica.runtime.engine_file import Contents
from tactica.runtime.executor import Loaded
from tactica.runtime.targets import Planned

if TYPE_CHECKING:
    import onnx

_log = logging.getLogger("tactica")
_MAX_GENERAL_PLANS = 64


class Engine:
    """Made by `tactica.build` and `tactica.load`."""

    def __init__(self, contents: Contents, planned: Planned, device: Device, report: BuildReport | None) -> None:
        self._device, (self._ports, self._plans) = device, planned
        self._options = Options.from_json(contents.options)
        self._variants = _Variants(contents, self._options, planned, device)
        self._idle: list[Context] = []
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        self._listing, self._refitting = threading.Lock(), threading.Lock()
        self.report = report
        """What its build did. None for an engine that was loaded as it was."""

    @property
    def _contents(self) -> Contents:
        return self._variants.contents

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype`, and a `shape` with None for a dynamic dim."""
        return self._ports[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._ports[1]

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """Each has `shapes` and `values`, which give (min, opt, max) by input name."""
        return self._options.profiles

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def precision(self) -> str:
        return self._options.precision

    @property
    def memory(self) -> int:
        """The bytes that its weights take on the device."""
        return sum(array.nbytes for array in list(self._variants.shared.values()))

    @property
    def targets(self) -> tuple[str, ...]:
        """The architectures that it holds plans for, its device's first."""
        return self._device.architecture, *(entry["architecture"] for entry in self._other_targets())

    @property
    def plugins(self) -> tuple[str, ...]:
        """The plugins that it was built with, as "domain::Op"."""
        return tuple(self._options.plugins)

    @property
    def weights(self) -> Mapping[str, np.ndarray[Any, Any]]:
        """As the model had them, by name. They are changed by `refit` alone."""
        views = {name: array.view() for name, array in self._contents.weights.items()}
        for view in views.values():
            view.flags.writeable = False
        return MappingProxyType(views)

    @property
    def frozen_weights(self) -> frozenset[str]:
        """Those whose values were compiled in, such as shapes and the constants of formulas."""
        own = (name for plan in self._plans if plan for name in plan.frozen)
        return frozenset((*own, *(name for entry in self._other_targets() for name in entry["frozen"])))

    def context(self) -> Context:
        """A way to run it with memory of its own, for one thread or stream."""
        made = Context(self._variants, self._device)
        with self._listing:
            self._contexts.add(made)
        return made

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, Any]:
        """Run it and wait. It is safe from any thread, and the results are the caller's.

        `inputs` has a tensor for each input's name. For a model with one input, the tensor alone will do.
        """
        if hasattr(inputs, "shape") and len(self.inputs) == 1:
            inputs = {self.inputs[0].name: inputs}
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.context()
            context._borrower.follows_pytorch = False  # It serves every thread, and a change of stream waits.
        try:
            outputs = context.run(inputs)
            context.synchronize()
        finally:
            self._idle.append(context)
        return outputs

    def refit(self, weights: Mapping[str, Any] | str | os.PathLike[str] | bytes | onnx.ModelProto) -> None:
        """Replace some weights by name, or all of them from an ONNX model of the same structure.

        Nothing is compiled or tuned. If it fails, the engine is as it was. Other threads may go on running:
        each run has either all of the old weights or all of the new.
        """
        from tactica.compiler.refit import new_weights

        with self._refitting:
            self._variants.refit(new_weights(self._contents, weights, self.frozen_weights, self._options.uses_fp16))
            with self._listing:
                contexts = list(self._contexts)
            for context in contexts:
                context._forget()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all. Plans that it was loaded with for other devices are kept."""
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
        own = targets.encode(Planned(self._ports, self._plans), self._device, blobs)
        return Contents(old.graph, old.weights, old.options, [own, *others], blobs)


class _Variants:
    """For each profile, the tuned plan and then the general ones that calls have needed."""

    def __init__(self, contents: Contents, options: Options, planned: Planned, device: Device) -> None:
        self.contents, self._options, self._device = contents, options, device
        self.inputs, self.outputs = planned.ports
        self.shared: dict[str, Array] = {}
        self.loaded = [[loading.load(p, contents.weights, device, self.shared)] if p else [] for p in planned.plans]
        self._changing = threading.Lock()
        self.valued: tuple[int, ...] = ()
        self._note_valued()

    def _note_valued(self) -> None:
        origins = (origin for variants in self.loaded for one in variants for origin in one.plan.origins.values())
        names = {origin.input for origin in origins if origin.is_value}
        names.update(name for profile in self._options.profiles for name in profile.values)
        self.valued = tuple(at for at, port in enumerate(self.inputs) if port.name in names or at in self.valued)

    def refit(self, new: Mapping[str, np.ndarray[Any, Any]]) -> None:
        """A general plan that took in one of the old values is dropped, and compiled again if it is needed."""
        with self._changing:
            contents, shared = replace(self.contents, weights={**self.contents.weights, **new}), dict[str, Array]()

            def again(one: Loaded) -> Loaded:
                return replace(one, constants=loading.load(one.plan, contents.weights, self._device, shared).constants)

            def holds(one: Loaded) -> bool:
                before = self.contents.weights
                return all(same_values(before[name], contents.weights[name]) for name in one.plan.frozen)

            loaded = [[again(one) for one in old if holds(one)] for old in self.loaded]
            self.contents, self.shared, self.loaded = contents, shared, loaded

    def select(self, example: Example, tried: list[tuple[Loaded, str]]) -> Loaded:
        which = profiles.matching(self.inputs, self._options.profiles, example)
        failed = [one.plan for one, _ in tried]

        def suitable() -> Loaded | None:
            untried = (one for one in self.loaded[which] if one.plan not in failed)
            return next((one for one in untried if not profiles.misfit(one.plan.inputs, example)), None)

        if found := suitable():
            return found
        if tried and tried[-1][0].made_for == (example.shapes, dict(example.values)):
            raise ShapeError(tried[-1][1])
        with self._changing:
            return suitable() or self._compile(which, example, tried[0][1] if tried else None)

    def _compile(self, which: int, example: Example, reason: str | None) -> Loaded:
        from tactica.compiler.pipeline import Pipeline
        from tactica.compiler.refit import recipe_of

        registry.require(self._options.plugins, "to compile a plan for these inputs")
        _log.warning("Compiling an untuned plan for these inputs.%s", f" In the tuned one, {reason}" if reason else "")
        recipe = recipe_of(self.contents)
        plan = Pipeline(recipe, self._options, self._device, BuildReport()).plan(self._options.profiles[which], example)
        loaded = loading.load(plan, self.contents.weights, self._device, self.shared)
        loaded.made_for = example.shapes, dict(example.values)
        general = [one for one in self.loaded[which] if one.made_for is not None]
        oldest = general[0] if len(general) >= _MAX_GENERAL_PLANS else None
        self.loaded[which] = [one for one in (*self.loaded[which], loaded) if one is not oldest]
        if oldest:
            used = {id(array) for variants in self.loaded for one in variants for array in one.constants.values()}
            self.shared = {key: array for key, array in self.shared.items() if id(array) in used}
        self._note_valued()
        return loaded
