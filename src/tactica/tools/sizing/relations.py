"""States what a model needs of its inputs, in its own names.

The constraints are exact, but unreadable. So each is tested at thousands of sizes, and the pattern is put into words.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tactica.ir import sizes
from tactica.ir.constraints import Constraint
from tactica.ir.sizes import Size

from .formulas import Formulas, symbol_names
from .space import SCANNED, Column, Point, Points, Space, symbols_of

_SAMPLES = 512
_LONGEST_PERIOD = 1024
_HIGHEST_LIMIT = 1 << 20
_NUMBERS = re.compile(r", (?:but|such as|not) .*")
_SIZES = np.arange(1, SCANNED + 1)


@dataclass(frozen=True)
class Relation:
    text: str
    inputs: tuple[str, ...]
    node: str
    """The first node that needs it."""
    broadcast: bool
    """Whether it comes from a broadcast, where a size of 1 may be legal too."""


def listed(items: Iterable[object], word: str = "and") -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {word} {last}" if first else last


def _axes(axes: Sequence[int]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {listed(axes)}"


def _spans(numbers: Sequence[int]) -> Iterator[str]:
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield from map(str, run) if len(run) < 3 else [f"{run[0]} to {run[-1]}"]


def _pattern(valid: Column, limit: int | None) -> str | None:
    """Words for which of the sizes from 1 up are valid."""
    found = _SIZES[valid].tolist()
    top = min(limit or SCANNED, SCANNED)
    tail = valid[top // 2 : top]
    periods = range(1, min(len(tail) // 2, _LONGEST_PERIOD) + 1)
    period = next((p for p in periods if np.array_equal(tail[p:], tail[:-p])), None)
    if period is None or len(found) <= 3 or not tail.any():
        few = found[:6] + ["so on"] * (len(found) > 6)
        return listed(few, "and" if len(found) > 6 else "or") if found else None
    remainders = sorted({n % period for n in found if n > top // 2})
    fitting = np.isin(_SIZES % period, remainders)
    exceptions = _SIZES[: top // 2][(fitting & ~valid)[: top // 2]]
    least = next(n for n in found if n > exceptions[-1]) if len(exceptions) else None
    parts = []
    if len(remainders) == 1 and period > 1:
        parts.append(f"a multiple of {period}" + (f" plus {remainders[0]}" if remainders[0] else ""))
    elif period > 1:
        extra = listed(_spans([r for r in remainders if r]), "or")
        parts.append(f"a multiple of {period}" + (f" (or that plus {extra})" if 0 in remainders else f" plus {extra}"))
    parts += [f"at least {least}"] * bool(least) + [f"at most {limit}"] * bool(limit)
    return listed(parts) if parts else None


class Relations:
    def __init__(self, space: Space) -> None:
        self.space, self._base = space, space.near({})
        self._bases = list(filter(None, (self._base, space.scaled(3, 0.7, 13), space.scaled(2, 1.3, 29))))
        self._valid = {name: np.ones(SCANNED, bool) for name in space.usual if not space.origins[name].is_value}
        self._own: dict[str, list[Constraint]] = {name: [] for name in self._valid}
        # What was assumed only to type the graph is no need of the model's.
        joint = [need for need in space.needs if not (need.assumed and space.caveat) and not self._split(need)]
        drawn = self._drawn()
        self._joint: list[Constraint] = []
        kept = np.ones(drawn.count, bool)
        for need in joint:
            met = drawn.meets([need])
            if not (met[kept] if kept.any() else met).all():  # Otherwise those before it imply it.
                self._joint.append(need)
                kept &= met
        kept &= drawn.meets(space.needs)
        chosen = {name: np.broadcast_to(column, drawn.count)[kept] for name, column in drawn.columns.items()}
        samples = space.at(chosen if kept.any() else self._base or space.usual)
        self.formulas = Formulas(space, samples, symbol_names(space))
        self._exact = Formulas(space, drawn, {name: str(origin) for name, origin in space.origins.items()})
        self._full = Formulas(space, samples, {name: str(origin) for name, origin in space.origins.items()})
        self._found = [*self._equations(), *self._patterns(), *self._others()]

    def all(self) -> list[Relation]:
        return [relation for relation, _ in self._found]

    def broken(self, point: Point) -> list[Relation]:
        """`point` gives every symbol, the tied ones too."""
        points = self.space.at(point)
        return [relation for relation, tests in self._found if not all(points(test)[0] for test in tests)]

    def _scan(self, base: Point, name: str, needs: Iterable[Constraint]) -> Column:
        return self.space.at({**base, name: _SIZES}).meets(needs)

    def _split(self, need: Constraint) -> bool:
        """File a need under its dims, if it asks the same of each whatever the others are."""
        roots = self.space.roots(need.condition)
        if not roots <= self._valid.keys():
            return False
        bases = self._bases if len(roots) > 1 else [self.space.usual]
        scans = {name: [self._scan(base, name, [need]) for base in bases] for name in roots}
        if len(roots) > 1:
            varied = len({tuple(base[name] for name in roots) for base in bases}) > 1
            if not varied or any(((np.array(s) != s[0]).any(0) & self._valid[n]).any() for n, s in scans.items()):
                return False
        for name, (valid, *_) in scans.items():
            self._own[name].append(need)
            self._valid[name] &= valid
        return True

    def _drawn(self) -> Points:
        """Points that meet each dim's own needs."""
        space, rng = self.space, np.random.default_rng(0)
        columns = {}
        for name, usual in (self._base or space.usual).items():
            pool = _SIZES[self._valid[name]] if name in self._valid else np.arange(-2, 130)
            pool = np.array([usual]) if name in space.fixed or not len(pool) else pool
            # Small sizes are where special cases lie, so half are drawn from those.
            columns[name] = np.concatenate([rng.choice(pool, _SAMPLES // 2), rng.choice(pool[:48], _SAMPLES // 2)])
            rng.shuffle(columns[name])
        return space.at(columns)

    def _relation(self, text: str, names: Iterable[str], need: Constraint) -> Relation:
        space = self.space
        inputs = {space.origins[name].input for name in names}
        broadcast = any(other.assumed and other.node == need.node for other in space.needs)
        return Relation(text, tuple(p.name for p in space.specs if p.name in inputs), need.node, broadcast)

    def _equations(self) -> Iterator[tuple[Relation, list[Size]]]:
        space = self.space
        groups: dict[tuple[str, str, Fraction] | str, list[tuple[str, str]]] = {}
        for name in (name for name in space.origins if name in space.tied):
            fit = self.formulas.linear(space.tied[name]) or {}
            root = next(iter(fit)) if len(fit) == 1 else ""
            key = (space.origins[name].input, space.origins[root].input, fit[root]) if root else name
            groups.setdefault(key, []).append((name, root))
        for key, pairs in groups.items():
            names = [name for name, _ in pairs]
            own = [space.origins[name].position for name in names]
            if isinstance(key, str):
                formula = self._full.dim(space.tied[key])
                roots = listed(sorted(str(space.origins[root]) for root in space.roots(space.tied[key])) or [""])
                value = f"the size that the model works out from {roots}" if formula == "?" else formula
                text = f"`{space.origins[key].input}` must be {value} on {_axes(own)}"
                tests = [sizes.eq(sizes.symbol(key), space.tied[key])]
            else:
                other, ratio = [space.origins[root].position for _, root in pairs], key[2]
                verb = "match" if ratio == 1 else f"be {ratio} of" if ratio < 1 else f"be {ratio} times"
                text = f"`{key[0]}` must {verb} `{key[1]}` on {_axes(own)}"
                if own != other:
                    text = f"{_axes(own)} of `{key[0]}` must {verb} {_axes(other)} of `{key[1]}`"
                above, below = ratio.as_integer_ratio()
                tests = [sizes.eq(sizes.symbol(name) * below, sizes.symbol(root) * above) for name, root in pairs]
            involved = [*names, *(root for name in names for root in space.roots(space.tied[name]))]
            yield self._relation(text, involved, self._tying(names[0])), tests

    def _tying(self, name: str) -> Constraint:
        space = self.space
        equations = (n for n in space.needs if not isinstance(n.condition, int) and n.condition.atom)
        mentions = [n for n in equations if name in symbols_of(n.condition)]
        return next((n for n in mentions if sizes.atom_of(n.condition).kind == "eq0"), space.needs[0])

    def _limit(self, name: str) -> int | None:
        valid, base = _SIZES[self._valid[name]], self._base or self.space.usual
        if not len(valid) or valid[-1] <= SCANNED * 3 // 4:
            return int(valid[-1]) if len(valid) else None
        # A window that is longer than any period holds a valid size, unless it lies past the limit.
        starts = range(SCANNED - _LONGEST_PERIOD, _HIGHEST_LIMIT, _LONGEST_PERIOD)

        def last_from(start: int) -> int:
            window = np.arange(start, start + _LONGEST_PERIOD)
            return int(window[self.space.at({**base, name: window}).meets(self._own[name])].max(initial=0))

        if last_from(_HIGHEST_LIMIT):
            return None
        past = bisect.bisect_left(starts, True, 1, key=lambda start: not last_from(start))
        return last_from(starts[past - 1])

    def _patterns(self) -> Iterator[tuple[Relation, list[Size]]]:
        space = self.space
        groups: dict[tuple[str, str], list[str]] = {}
        for name, valid in self._valid.items():
            words = _pattern(valid, self._limit(name)) if valid.any() else "a size that the search did not find"
            if words is not None:
                groups.setdefault((space.origins[name].input, words), []).append(name)
        for (spec, words), names in groups.items():
            own, base = self._own[names[0]], self._base or space.usual
            strictest = min(own, key=lambda need: self._scan(base, names[0], [need]).sum())
            text = f"`{spec}` must be {words} on {_axes([space.origins[name].position for name in names])}"
            # A constraint on a tied dim also fails when that dim is wrong, which is another relation's fault.
            conditions = (need.condition for name in names for need in self._own[name])
            tests = [condition for condition in conditions if symbols_of(condition).isdisjoint(space.tied)]
            yield self._relation(text, names, strictest), tests

    def _others(self) -> Iterator[tuple[Relation, list[Size]]]:
        space = self.space
        intricate: dict[str, list[Constraint]] = {}
        for need in self._joint:
            if text := self._comparison(need.condition):
                yield self._relation(text, space.roots(need.condition), need), [need.condition]
            else:
                intricate.setdefault(need.node, []).append(need)
        for needs in intricate.values():
            roots = {root for need in needs for root in space.roots(need.condition)}
            inputs = dict.fromkeys(f"`{origin.input}`" for name, origin in space.origins.items() if name in roots)
            clauses = dict.fromkeys(_NUMBERS.sub("", need.need).replace("{}", "a size") for need in needs)
            text = f"{listed(inputs)} must suit a node that needs {'; '.join(clauses)}"
            yield self._relation(text, roots, needs[0]), [need.condition for need in needs]

    def _comparison(self, condition: Size) -> str | None:
        (atoms, factor), *others = sizes.terms(condition)
        if others or factor != 1 or any(atom.kind not in ("eq0", "ge0") for atom in atoms):
            return None
        clauses = []
        for atom in atoms:
            left = sizes.polynomial({term: factor for term, factor in sizes.terms(atom.args[0]) if factor > 0})
            a, b = self._exact.dim(left), self._exact.dim(left - atom.args[0])
            if any(mark in f"{a} {b}" for mark in ("?", "= 0)")):
                return None
            if isinstance(a, int):
                clauses.append(f"{b} must be {'' if atom.kind == 'eq0' else 'at most '}{a}")
            else:
                clauses.append(f"{a} must {'equal' if atom.kind == 'eq0' else 'be at least'} {b}")
        return ", and ".join(clauses)
