"""The symbols of one import: where each comes from, and the value to plan for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tactica.ir import rewrite, sizes
from tactica.ir.constraints import Constraint, Origin
from tactica.ir.graph import Graph
from tactica.ir.interface import UNLIMITED, Example, Profile, TensorSpec
from tactica.ir.ops import Require
from tactica.ir.sizes import Atom, Shape, Size
from tactica.ir.state import StateSpec
from tactica.ir.values import Values

_MAX_DIM = 2**48
_GUESS_BY_RANK = {1: 1024, 2: 128, 3: 128, 4: 256}
_GUESS_FOUND_AT_RUN_TIME = 64


class NeedsExample(Exception):
    """The graph cannot be typed until a run shows the rank or the values of an input."""


class Restart(Exception):
    """Two sizes turned out to be one, so the import starts again knowing that."""


@dataclass
class Symbols:
    profile: Profile
    example: Example | None = None
    """Where given, the plan assumes nothing that this call does not need, and nothing that it breaks."""
    trusts_guesses: bool = True
    """Whether a dim with no profile is taken to equal the one that it broadcasts against, and not to be 1."""
    has_trusted_a_guess: bool = False
    aliases: dict[str, Size] = field(default_factory=dict)
    """Input dims that other sizes decide."""
    proven: list[Constraint] = field(default_factory=list)
    """The constraints that led to the aliases, over the symbols as they were before."""
    origins: dict[str, Origin] = field(default_factory=dict)
    hints: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)
    _names: dict[Origin, str] = field(default_factory=dict)
    _replacements: dict[Atom, Size] = field(default_factory=dict)
    _deciding: set[Atom] = field(default_factory=set)

    @property
    def general(self) -> bool:
        return self.example is not None

    def hint(self, size: Size) -> int:
        return Values(self.hints)(size)

    def is_guess(self, size: Size) -> bool:
        return any(atom.args[0] in self.guessed for atom in sizes.free(size))

    def would_vanish(self, size: Size) -> bool:
        """Whether a size that rests on guessed dims of the inputs is 0 where those are empty."""
        return self.from_inputs(size) and self.is_guess(size) and Values(dict.fromkeys(self.hints, 0))(size) == 0

    def from_inputs(self, size: Size) -> bool:
        """Whether the size is known before anything has run."""
        return all(atom.args[0] in self.origins for atom in sizes.free(size))

    def needs_of(self, graph: Graph) -> list[Constraint]:
        """The constraints that every run must meet, and that its inputs alone decide."""
        found = (op.constraint for op in graph.ops if isinstance(op, Require))
        return [need for need in found if self.from_inputs(need.condition)]

    def fresh(self, low: int = 0, high: int = _MAX_DIM, hint: int = _GUESS_FOUND_AT_RUN_TIME) -> Size:
        """A size that is found at run time."""
        name = f"v{len(self.hints)}"
        self.hints[name] = min(max(hint, low), high)
        self.guessed.add(name)
        return sizes.symbol(name, low, high)

    def _of_input(self, origin: Origin, low: int, hint: int, high: int, guessed: bool = False) -> Size:
        """An example's own value takes the place of the hint, and is no guess."""
        if low == high:
            return low
        if self.example:
            seen = self.example.values if origin.is_value else self.example.shapes
            hint, guessed = seen[origin.input][origin.position], False
        name = self._names.setdefault(origin, f"s{len(self._names)}")
        self.origins[name], self.hints[name], self.ranges[name] = origin, hint, (low, high)
        if guessed:
            self.guessed.add(name)
        return sizes.symbol(name, low, high)

    def input_shape(self, spec: TensorSpec) -> tuple[Shape, list[Constraint]]:
        """One symbol for each dynamic dim, whatever the file names it, and what is assumed of those."""
        if spec.name in self.profile.shapes:
            ranges = zip(*self.profile.shapes[spec.name], strict=True)
            return tuple(self._of_input(Origin(spec.name, axis), *three) for axis, three in enumerate(ranges)), []
        declared = spec.shape
        if self.example and declared is None:
            declared = (None,) * len(self.example.shapes[spec.name])
        if declared is None:
            raise NeedsExample(f"the model does not record the rank of input {spec.name!r}")
        shape: list[Size] = []
        assumed, given = [], self.profile.dims.get(spec.name)
        for axis, fixed in enumerate(declared):
            origin = Origin(spec.name, axis)
            if fixed is not None:
                shape.append(fixed)
            elif given and (three := given[axis]):
                shape.append(self._of_input(origin, *three, guessed=three[2] == UNLIMITED))
            elif self.example:
                shape.append(self._of_input(origin, 0, 0, _MAX_DIM))
            else:
                guess = 1 if axis == 0 and len(declared) > 1 else _GUESS_BY_RANK.get(len(declared), 32)
                guess = max(usual[axis], 1) if (usual := self.profile.usual.get(spec.name)) else guess
                shape.append(self._of_input(origin, 1, guess, UNLIMITED, guessed=True))
                anything = sizes.symbol(self._names[origin])
                holds = sizes.inside(anything - 1, UNLIMITED)
                assumed.append(Constraint(holds, f"input {spec.name!r}", "a size of {} not to be 0", (anything,), True))
        return tuple(shape), assumed

    def tie(self, dim: Origin, other: Origin) -> list[Constraint]:
        """Take a dim to equal another where they have the same range, and give what is assumed by that."""
        name, first = self._names.get(dim), self._names.get(other)
        if self.general or not (name and first) or self.ranges[name] != self.ranges[first]:
            return []
        if self.hints[name] != self.hints[first] or self.aliases.get(first):
            return []
        a, b = (sizes.symbol(one, *self.ranges[one]) for one in (name, first))
        self.add_alias(name, b)
        return [Constraint(sizes.eq(a, b), f"input {dim.input!r}", "{} and {} to be equal", (a, b), True)]

    def state_shape(self, spec: StateSpec, shapes: Mapping[str, Shape]) -> Shape:
        """It has no symbols of its own, other than its leader's length. `shapes` are those of the caller's inputs."""
        shape = [n if isinstance(n, int) else shapes[n.input][n.position] for n in spec.shape]
        if (axis := spec.axis) is not None:
            three = self.profile.by_axis()[spec.leader][axis]
            assert three is not None
            shape[axis] = self._of_input(Origin(spec.leader, axis), *three)
        return tuple(shape)

    def input_values(self, name: str, shape: Shape) -> Shape:
        """One symbol for each element of an input whose values decide shapes."""
        count = math.prod(map(sizes.hi, shape))
        given = self.profile.values.get(name)
        if given is not None and len(given[0]) != count:
            raise ValueError(f"input {name!r} has {count} values, but its value range has {len(given[0])}")
        result = []
        for position in range(count):
            low, hint, high = (point[position] for point in given) if given else (-sizes.UNBOUNDED, 1, sizes.UNBOUNDED)
            result.append(self._of_input(Origin(name, position, True), low, hint, high, guessed=not given))
        return tuple(result)

    def resolved(self, size: Size) -> Size:
        """A size in terms of the dims that no other decides."""
        known = self._replacements
        found = {atom: known[atom] for atom in sizes.free(size) if atom in known}
        return rewrite.Rewriter(found).size(size) if found else size

    def add_alias(self, name: str, value: Size) -> None:
        self.aliases[name] = value
        atom = sizes.atom_of(sizes.symbol(name, *self.ranges[name]))
        self._replacements[atom] = value
        if atom in self._deciding:
            self._replacements = {alias: self.resolved(size) for alias, size in self._replacements.items()}
        self._deciding |= sizes.free(value)

    def alias_for(self, a: Size, b: Size) -> tuple[str, Size] | None:
        """Given that a == b, an input dim that can be written in terms of the others."""
        options = []
        for dim, value in ((a, b), (b, a)):
            if (atom := sizes.as_symbol(dim)) is None or atom in sizes.free(value) or sizes.lo(value) < 0:
                continue
            names = [part.args[0] for part in (atom, *sizes.free(value))]
            if all(name in self.origins and not self.origins[name].is_value for name in names):
                options.append((atom.args[0], value))
        return max(options, key=lambda option: (option[0] in self.guessed, int(option[0][1:])), default=None)
