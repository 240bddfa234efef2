"""Runs requests that arrived together, joining those that one run of the engine can hold."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tactica import Engine, Error, ShapeError
from tactica.compiler.batching import Rows, analyze_rows
from tactica.compiler.refit import recipe_of
from tactica.engine import plans_of
from tactica.errors import log
from tactica.ir.interface import Profile, TensorSpec

from .tensors import Tensors

ROWS_WITHOUT_PROFILE = 32


@dataclass
class Result:
    outputs: Tensors = field(default_factory=dict)
    error: str | None = None
    is_callers_fault: bool = False
    shared_by: int = 1
    """How many requests the run held."""


def has_batch_axis(spec: TensorSpec) -> bool:
    return spec.shape is None or spec.shape[:1] == (None,)


def rows_of(engine: Engine, batched: Sequence[str]) -> Rows:
    return analyze_rows(recipe_of(plans_of(engine).contents), engine.profiles, batched)


def holds_rows_like(profile: Profile, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the shapes are within the profile on every axis but the first."""
    ranges = ((shapes[name], own) for name, own in profile.by_axis().items() if name in shapes)
    return all(
        len(shape) == len(own) and all(not r or r[0] <= n <= r[2] for r, n in zip(own[1:], shape[1:], strict=True))
        for shape, own in ranges
    )


def row_range(profile: Profile, names: Sequence[str]) -> tuple[int, int | None]:
    """The fewest and the most rows that a profile allows in all of these inputs. None is no limit."""
    ranges = [own[0] for name, own in profile.by_axis().items() if name in names and own and own[0]]
    return max([1, *(low for low, _, _ in ranges)]), min((high for _, _, high in ranges), default=None)


class Runner:
    """Runs each request on its own. A failure is a result, so that it touches no other request."""

    def __init__(self, engine: Engine) -> None:
        if engine.state:
            raise Error("an engine with state cannot be served, since requests would share it. Build it without.")
        self.engine = engine

    def run(self, requests: Sequence[Tensors]) -> list[Result]:
        return [self._alone(request) for request in requests]

    def _alone(self, inputs: Tensors) -> Result:
        try:
            return Result(self.engine.run(inputs))
        except Error as error:
            return Result(error=str(error), is_callers_fault=isinstance(error, ShapeError))
        except Exception as error:
            log.exception("A request failed.")
            return Result(error=f"the engine failed with {type(error).__name__}: {error}")


class BatchRunner(Runner):
    """Joins requests along the first axis, if the graph proves its rows independent.

    Inputs whose first axis is fixed are shared, so they must be equal.
    """

    def __init__(self, engine: Engine, max_rows: int | None = None) -> None:
        super().__init__(engine)
        self._batched = [spec.name for spec in engine.inputs if has_batch_axis(spec)]
        if not self._batched:
            found = ", ".join(f"{spec.name!r} is {spec.dims}" for spec in engine.inputs) or "it has no inputs"
            raise Error(
                f"batching needs an input with a dynamic first axis, but {found}. "
                "Export the model with a dynamic batch size, or serve it without --batch."
            )
        ranges = [row_range(profile, self._batched) for profile in engine.profiles]
        largest = max(most or max_rows or ROWS_WITHOUT_PROFILE for _, most in ranges)
        if largest < max(max_rows or 0, 2):
            raise Error(
                f"the engine's profile ends at a batch of {largest}, too few for batches of {max(max_rows or 0, 2)}. "
                "Build it with a larger max on the first axis."
            )
        if fixed := [spec for spec in engine.outputs if not has_batch_axis(spec)]:
            raise Error(
                f"output {fixed[0].name!r} is {fixed[0].dims} whatever the batch, so it cannot be split among "
                "requests. Serve this model without --batch."
            )
        self.max_rows = max_rows or largest
        self._ranges = [(fewest, most or self.max_rows) for fewest, most in ranges]
        dependence = rows_of(engine, self._batched).dependence
        self.joins = dependence is None
        if dependence:
            log.warning("Requests are not joined, and run one by one: %s.", dependence)

    def run(self, requests: Sequence[Tensors]) -> list[Result]:
        results: dict[int, Result] = {}
        for group in self._groups(requests):
            members = [requests[at] for at in group]
            joined = self._together(members) if len(members) > 1 and self.joins else None
            results.update(zip(group, joined or super().run(members), strict=True))
        return [results[at] for at in range(len(requests))]

    def _kind(self, request: Tensors) -> tuple[Hashable, int] | None:
        """What requests must have in common to be joined, and the most rows that they may make up."""
        if request.keys() != {spec.name for spec in self.engine.inputs}:
            return None
        shapes = {name: request[name].shape for name in self._batched}
        rows = {shape[0] if shape else 0 for shape in shapes.values()}
        fitting = [
            (most, at)
            for at, (profile, (fewest, most)) in enumerate(zip(self.engine.profiles, self._ranges, strict=True))
            if len(rows) == 1 and fewest <= min(rows) <= most and holds_rows_like(profile, shapes)
        ]
        if not fitting:
            return None
        most, profile = max(fitting)
        parts = [
            (name, x.dtype, x.shape[1:])
            if name in shapes
            else (name, x.dtype, x.shape, tuple(x.flat) if x.dtype == object else x.tobytes())
            for name, x in sorted(request.items())
        ]
        return (profile, *parts), min(most, self.max_rows)

    def _groups(self, requests: Sequence[Tensors]) -> Iterator[list[int]]:
        filling: dict[Hashable, tuple[list[int], int]] = {}
        for at, request in enumerate(requests):
            if (kind := self._kind(request)) is None:
                yield [at]
                continue
            (key, most), rows = kind, len(request[self._batched[0]])
            group, held = filling.get(key, ([], 0))
            if group and held + rows > most:
                yield group
                group, held = [], 0
            filling[key] = [*group, at], held + rows
        yield from (group for group, _ in filling.values())

    def _together(self, members: list[Tensors]) -> list[Result] | None:
        """None where they must run one by one, which also finds the request that is to blame."""
        ends = np.cumsum([len(member[self._batched[0]]) for member in members])
        joined = {name: np.concatenate([member[name] for member in members]) for name in self._batched}
        result = self._alone(members[0] | joined)
        if result.error is not None:
            if not result.is_callers_fault:
                log.warning("A batch of %d rows failed, so its requests run one by one: %s", ends[-1], result.error)
            return None
        pieces = {name: np.split(output, ends[:-1]) for name, output in result.outputs.items()}
        return [
            Result({name: pieces[name][at] for name in pieces}, shared_by=len(members)) for at in range(len(members))
        ]
