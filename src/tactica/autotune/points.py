"""The shapes at which tactics are timed and checked. Each meets the model's constraints."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tactica.errors import ShapeError
from tactica.importer.symbols import Symbols
from tactica.ir import constraints, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.values import Values
from tactica.report import BuildReport, Cause

_GRAINS = (1, 2, 4, 8, 16, 32, 64, 128)
_GUESS_GROWTHS = (1, 4, 16, 64)
_MAX_POINTS_EACH_WAY = (0, 0, 1, 3, 4, 6)  # by effort
_DECODING_BATCHES = (2, 16)
_RAGGED_EXTENTS = (3, 37, 45, 29)


@dataclass(frozen=True)
class Points:
    opt: Values
    timed: tuple[Values, ...]
    """The opt point first. Empty where no valid point is known."""
    finely_timed: tuple[Values, ...]
    """The points to time at, with smaller steps between them, for a model with few kinds of step."""
    ragged: Values | None
    """A small one, as irregular as the model allows."""

    def assignments(self) -> tuple[dict[str, int], ...]:
        """The symbols' values at each point for which tactics may be picked, once each."""
        found = (tuple(sorted(point.symbols.items())) for point in (self.opt, *self.timed, *self.finely_timed))
        return tuple(map(dict, dict.fromkeys(found)))


class _Finder:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self.symbols = symbols
        self.needs = symbols.needs_of(graph)
        self._results = [
            op.output.numel for op in graph.ops if isinstance(op, Contraction) and symbols.from_inputs(op.output.numel)
        ]
        self.dims = [name for name, origin in symbols.origins.items() if not origin.is_value]

    def broken(self, point: Values) -> Constraint | None:
        return next((need for need in self.needs if not point(need.condition)), None)

    def resolved(self, wanted: Mapping[str, int]) -> Values:
        point = {**self.symbols.hints, **wanted}
        for name, size in reversed(self.symbols.aliases.items()):
            point[name] = Values(point)(size)
        return Values(point)

    def near(self, wanted: Mapping[str, float], free: Sequence[str]) -> Values | None:
        """Rounds the free dims more and more coarsely, until the model takes them."""
        for grain in _GRAINS:
            point = {}
            for name in free:
                low, high = self.symbols.ranges[name]
                rounded = max(round(wanted[name] / grain), 1) * grain if wanted[name] >= 8 else round(wanted[name])
                point[name] = min(max(rounded, low, 1), high)
            values = self.resolved(point)
            in_range = all(low <= values.symbols[name] <= high for name, (low, high) in self.symbols.ranges.items())
            if in_range and not self.broken(values):
                return values
        return None

    def best_guess(self, guessed: Sequence[str]) -> Values | None:
        """The hints if they will do. Windows may need longer inputs than those to leave anything to compute."""
        hints, first = self.symbols.hints, self.resolved({})
        valid = []
        for growth in _GUESS_GROWTHS if guessed else (1,):
            larger = {name: hints[name] * (growth if hints[name] > 1 else 1) for name in guessed}
            point = first if growth == 1 and not self.broken(first) else self.near({**hints, **larger}, guessed)
            if point and all(point.all(self._results)):
                return point
            valid += [point] if point else []
        return next(iter(valid), None)

    def toward(self, opt: Values, end: int, growth: int, most: int) -> Iterator[Values]:
        free = [name for name in self.dims if name not in self.symbols.guessed and name not in self.symbols.aliases]
        ratios = {name: max(self.symbols.ranges[name][end], 1) / max(opt.symbols[name], 1) for name in free}
        count = min(round(abs(math.log(math.prod(ratios.values()), growth))), most)
        for step in range(1, count + 1):
            wanted = {name: max(opt.symbols[name], 1) * ratio ** (step / count) for name, ratio in ratios.items()}
            if point := self.near({**opt.symbols, **wanted}, self.dims):
                yield point


def with_batches(points: Points, graph: Graph, symbols: Symbols, tokens: str) -> Points:
    """A decoder's plan for one new token is timed at larger batches too, since what wins for one row may not scale."""
    shape = next((tensor.shape for tensor in graph.inputs if tensor.name == tokens), ())
    if not points.timed or shape[1:2] != (1,) or len(names := sizes.free(shape[0])) != 1:
        return points
    finder, (name,) = _Finder(graph, symbols), (atom.args[0] for atom in names)
    wanted = (finder.near({**points.opt.symbols, name: batch}, [name]) for batch in _DECODING_BATCHES)
    more = tuple(point for point in wanted if point and point.symbols[name] > points.opt.symbols[name])
    return replace(points, timed=points.timed + more, finely_timed=points.finely_timed + more)


def _check_profile(finder: _Finder, report: BuildReport, has_valid_ends: bool) -> None:
    symbols = finder.symbols
    given = [name for name in symbols.origins if name not in symbols.guessed]
    for label, position in (("opt", 1), ("min", 0), ("max", 2))[: 3 if has_valid_ends else 1]:
        ends = {name: symbols.ranges[name][position // 2] for name in given} if label != "opt" else {}
        point = Values({**symbols.hints, **ends})
        unmet = (need for need in finder.needs if not point(need.condition))
        # Past an assumption that fails, the needs are another plan's to state.
        need = next((need for need in unmet if need.assumed or not symbols.is_guess(need.condition)), None)
        if need and not need.assumed:
            shapes = {name: three[position] for name, three in symbols.profile.shapes.items()}
            reason = constraints.explain(need, point, symbols.origins, shapes)
            if label == "opt":
                raise ShapeError(f"the profile's opt shapes do not suit the model: {reason}")
            report.fall_back(
                f"The profile's {label} shapes do not suit the model, so they will be refused: {reason}", Cause.PROFILE
            )


def find_points(graph: Graph, symbols: Symbols, effort: int, report: BuildReport, is_decoder: bool = False) -> Points:
    """A decoder's past and new tokens share a limit, so its min and max shapes need be no calls."""
    finder = _Finder(graph, symbols)
    if symbols.general:
        return Points(Values(symbols.hints), (), (), None)
    _check_profile(finder, report, not is_decoder)
    guessed = [name for name in finder.dims if name in symbols.guessed]
    opt = finder.best_guess(guessed)
    if opt is None:
        if effort:
            report.fall_back(
                "No valid shape could be guessed, so tactics were picked untimed. Give a profile.", Cause.UNTUNED
            )
        return Points(finder.resolved({}), (), (), None)
    named = {symbols.origins[name].input for name in guessed}.difference(symbols.profile.usual)
    if named and effort:
        shapes = (f"{t.name!r} {constraints.format_shape(opt.all(t.shape))}" for t in graph.inputs if t.name in named)
        report.fall_back(
            f"With no profile, the engine is tuned for a guess: {', '.join(shapes)}. Any size will run.", Cause.PROFILE
        )
    most = _MAX_POINTS_EACH_WAY[effort]
    coarse, fine = (
        (opt, *(point for end in (0, 1) for point in finder.toward(opt, end, growth, count)))
        for growth, count in ((4, most), (2, 3 * most))
    )
    small = {
        name: _RAGGED_EXTENTS[0] if opt.symbols[name] < 16 else _RAGGED_EXTENTS[1 + at % 3] + symbols.ranges[name][0]
        for at, name in enumerate(finder.dims)
    }
    return Points(opt, coarse, fine, finder.near(small, finder.dims) if finder.dims else None)
