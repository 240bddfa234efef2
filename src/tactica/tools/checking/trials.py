"""Holds tactica against a reference on one model and one set of inputs."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

import onnx

from tactica import api
from tactica.engine import Engine
from tactica.errors import Error, log
from tactica.ir.interface import Profile
from tactica.onnx_model import graphs
from tactica.quantize.settings import Calibration

from .. import comparing
from ..comparing import Difference, Refused


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    inputs: Mapping[str, Any]
    profile: Profile

    def narrowed(self, model: onnx.ModelProto, more: Mapping[str, Any] | None = None) -> Case:
        """For a part of the model."""
        names = {value.name for value in model.graph.input}

        def own(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_name.items() if name in names}

        profile = Profile(*map(own, astuple(self.profile)))
        return Case(model, own({**self.inputs, **(more or {})}), profile)


@dataclass(frozen=True)
class Outcome:
    outputs: tuple[Difference, ...] = ()
    failure: str | None = None
    """What tactica raised, where it gave no result."""

    @property
    def departing(self) -> list[Difference]:
        return [output for output in self.outputs if not output.agrees]

    @property
    def kind(self) -> str | None:
        return "failure" if self.failure else "mismatch" if self.departing else None

    @property
    def detail(self) -> str:
        return self.failure or "; ".join(f"{one.output!r}: {one.detail}" for one in self.departing[:3])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The first build has said it all, and there are dozens more."""
    log.addFilter(mute := lambda record: False)
    try:
        yield
    finally:
        log.removeFilter(mute)


@dataclass
class Trials:
    references: list[str]
    """The first is in use. It gives way to the next if it cannot run the whole model."""
    tolerance: float
    options: dict[str, Any]
    """For `tactica.build`."""
    notes: list[str] = field(default_factory=list)
    _last: tuple[Case, Engine] | None = None

    def _expected(self, case: Case) -> dict[str, Any]:
        refusals = []
        for reference in self.references:
            try:
                wanted = self.values(case, reference)
            except Refused as refusal:
                refusals.append(str(refusal))
            else:
                self.notes += [f"{refusal}. So {reference} is the reference." for refusal in refusals]
                self.references = self.references[len(refusals) :]
                return wanted
        raise Refused("; and ".join(refusals))

    def values(self, case: Case, reference: str | None = None) -> dict[str, Any]:
        return comparing.runner(case.model, reference or self.references[0])(case.inputs)

    def _engine(self, case: Case, options: Mapping[str, Any]) -> Engine:
        if self._last is None or self._last[0].model is not case.model or self._last[0].profile != case.profile:
            self._last = None
            self._last = case, api.build(case.model, [case.profile], **options)
        return self._last[1]

    def _for_part(self, case: Case) -> dict[str, Any]:
        """The options, less what names nodes or inputs that the part lacks."""
        options = dict(self.options)
        labels = list(map(graphs.label, graphs.walk(case.model.graph.node)))
        pins = (options.get("pins") or {}).items()
        options["pins"] = {nodes: to for nodes, to in pins if nodes in labels or fnmatch.filter(labels, nodes)}
        if options.get("sample_inputs") is not None:
            options["sample_inputs"] = [case.inputs]
        if options.get("calibration") is not None:
            options["calibration"] = Calibration([case.inputs], getattr(options["calibration"], "method", "minmax"))
        return options

    def _outcome(self, case: Case, wanted: Mapping[str, Any], options: Mapping[str, Any]) -> Outcome:
        try:
            got = self._engine(case, options).run(case.inputs)
        except Error as error:
            return Outcome(failure=str(error))
        except MemoryError:
            raise
        except Exception as error:  # A crash is the very kind of fault that is sought.
            return Outcome(failure=f"{type(error).__name__}: {error}")
        return Outcome(tuple(comparing.differences(case.model, got, wanted, self.tolerance)))

    def whole(self, case: Case) -> Outcome:
        """Raises `Refused` if no reference can run it."""
        return self._outcome(case, self._expected(case), self.options)

    def shows(self, case: Case, kind: str | None) -> Outcome | None:
        """The outcome of a part of the model, if it has the same kind of fault."""
        if not case.model.graph.output:
            return None
        with quiet(), contextlib.suppress(Refused):
            outcome = self._outcome(case, self.values(case), self._for_part(case))
            return outcome if outcome.kind == kind else None
        return None
