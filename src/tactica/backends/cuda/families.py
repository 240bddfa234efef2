"""The one interface of kernel families.

A family is a `Family`, and functions that `offers` registers for each kind of spec. A new kind of spec also registers
its kernel for every shape, with `generic_for`. Any module of this package may do either: `load` imports them all.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tactica.backends.specs import LoopSpec, PrimitiveSpec, Spec
from tactica.backends.tactics import Candidate, Implementation, KernelOptions

from . import toolkit
from .target import Target

# How many candidates a family offers, by effort. Without timing, the second stands in if the first fails.
AS_FAVOURITE = (2, 4, 6, 10, 20, 48)
AS_RUNNER_UP = (1, 0, 1, 1, 3, 6)
AS_LIBRARY = (1, 1, 2, 3, 6, 12)


@dataclass
class Request:
    """What a family is told when it is asked for candidates."""

    target: Target
    options: KernelOptions
    families: frozenset[Family]
    """The families that this build can use."""
    ahead: list[Candidate] = field(default_factory=list)
    """What has been offered so far. Untimed, the first is taken."""

    def has(self, *families: str) -> bool:
        """Whether any of these families has offered something."""
        return any(candidate.family in families for candidate in self.ahead)

    def is_won(self) -> bool:
        """Whether kernels have been offered that other families seldom beat on this card."""
        return self.has("hopper", "mma") and any(family.name == "hopper" for family in self.families)

    def count(self, by_effort: tuple[int, ...]) -> int:
        return by_effort[self.options.effort]

    def loop(self, spec: LoopSpec) -> Implementation:
        """A sound kernel for any loop, chosen without timing."""
        return generic(spec, self)


_Offer = TypeVar("_Offer", bound=Callable[[Any, Request], Iterable[Candidate]])
_Generic = TypeVar("_Generic", bound=Callable[[Any, Request], Implementation])
_Render = Callable[[Any, Any, Target, KernelOptions], Implementation]
_offers: list[tuple[int, Family, tuple[type, ...], Callable[[Any, Request], Iterable[Candidate]]]] = []
_generics: dict[type, Callable[[Any, Request], Implementation]] = {}


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    order: int
    """Families are asked from the lowest order up."""
    fits: Callable[[Target], bool] = lambda target: True
    why_unusable: Callable[[], str | None] = lambda: None
    """A sentence for the build's report, where a card that it fits must do without it."""
    tensor_cores: bool = False
    """Whether it generates its own kernels for the tensor cores, which then take eight-bit operands too."""

    def offers(self, *kinds: type, order: int | None = None) -> Callable[[_Offer], _Offer]:
        """Registers a function of (spec, request) that gives candidates, the most promising first."""

        def register(function: _Offer) -> _Offer:
            _offers.append((self.order if order is None else order, self, kinds, function))
            return function

        return register

    def candidates(self, render: _Render, spec: object, tilings: Iterable[object], request: Request) -> list[Candidate]:
        """One for each tiling, by which it is named."""
        made_for = request.target, request.options
        return [Candidate(self.name, str(one), functools.partial(render, spec, one, *made_for)) for one in tilings]


def needing_tool(name: str) -> Callable[[], str | None]:
    """The `why_unusable` of a family that needs one of `toolkit.TOOLS`."""

    def why() -> str | None:
        reason, tool = toolkit.why_unusable(name), toolkit.TOOLS[name]
        return reason and f"{tool.title} is not used, since {reason}. That costs {tool.cost}."

    return why


CUDA = Family("cuda", 0)
"""Generated CUDA C with no tensor cores, which every card runs."""


def generic_for(*kinds: type) -> Callable[[_Generic], _Generic]:
    """Registers the function of (spec, request) that gives a kind of spec, or a primitive, its generic kernel."""

    def register(function: _Generic) -> _Generic:
        _generics.update(dict.fromkeys(kinds, function))
        return function

    return register


@functools.cache
def load() -> list[Family]:
    """Every family, in order."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    _offers.sort(key=lambda offer: (offer[0], offer[3].__module__))
    return sorted({offer[1] for offer in _offers}, key=lambda family: family.order)


def generic(spec: Spec, request: Request) -> Implementation:
    own = _generics.get(type(spec.operation)) if isinstance(spec, PrimitiveSpec) else None
    return (own or _generics[type(spec)])(spec, request)


def candidates(spec: Spec, request: Request) -> list[Candidate]:
    for _, family, kinds, offer in _offers:
        if family in request.families and type(spec) in kinds:
            request.ahead += list(offer(spec, request))
    return request.ahead
