"""Tests a profile against what a model needs, and proposes one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from tactica.errors import ModelError
from tactica.importer.convert import convert
from tactica.ir import constraints
from tactica.ir.constraints import Origin
from tactica.ir.interface import UNLIMITED, Example, Profile, Range
from tactica.ir.values import Values
from tactica.onnx_model import decoders
from tactica.onnx_model.profiles import ranges_of
from tactica.onnx_model.signature import dynamic_dims
from tactica.onnx_model.states import DEFAULT_CAPACITY

from ..sizing.relations import Relations
from ..sizing.space import Point, Space, example_of, point_of

_POINTS = ("min", "opt", "max")


@dataclass(frozen=True)
class Verdict:
    profile: int
    point: str
    """"min", "opt" or "max"; or "given", for one call."""
    shapes: dict[str, tuple[int, ...]]
    """Of every input. Those that the profile leaves out are chosen to suit the others."""
    ok: bool
    broken: tuple[str, ...] = ()
    """The relations that do not hold."""
    reason: str | None = None
    """What the first node that refuses them says."""

    @property
    def objection(self) -> str:
        return f"{'; '.join(self.broken)}." if self.broken else self.reason or ""


def completed(space: Space, given: Example, dims: Mapping[Origin, int] | None = None) -> tuple[Point, Example]:
    """The symbols and the whole call, with what `given` and `dims` leave out chosen to be valid if it can be."""
    pinned = {name: dims[origin] for name, origin in space.origins.items() if dims and origin in dims}
    pinned |= point_of(space.origins, given)
    point = space.near({}, pinned) or {**space.usual, **pinned}
    call = space.call_at(point)
    values = {name: given.values.get(name, found) for name, found in call.values.items()}
    return point, Example({**call.shapes, **given.shapes}, values)


def at_point(profile: Profile, at: int) -> Example:
    return Example(
        *({name: three[at] for name, three in ranges.items()} for ranges in (profile.shapes, profile.values))
    )


def dims_at(profile: Profile, at: int) -> dict[Origin, int]:
    return {dim: three[at] for dim, three in ranges_of(profile).items() if three[at] != UNLIMITED}


def _fault(space: Space, call: Example) -> str | None:
    """Asks the importer about just this call, so that nothing is assumed."""
    example = example_of(space.specs, call.shapes, call.values)
    try:
        imported = convert(space.recipe, Profile(), example)
    except ModelError as error:
        return str(error)
    point = Values(imported.symbols.hints)
    need = next((need for need in imported.symbols.needs_of(imported.graph) if not point(need.condition)), None)
    return constraints.explain(need, point, imported.symbols.origins, call.shapes) if need else None


def verdict(
    relations: Relations, number: int, name: str, given: Example, dims: Mapping[Origin, int] | None = None
) -> Verdict:
    space = relations.space
    point, call = completed(space, given, dims)
    if space.at(point).meets(space.needs)[0] or (reason := _fault(space, call)) is None:
        return Verdict(number, name, call.shapes, True)
    named = {*given.shapes, *given.values}
    broken = tuple(relation.text for relation in relations.broken(point) if named.issuperset(relation.inputs))
    return Verdict(number, name, call.shapes, False, broken, reason)


def verdicts(relations: Relations, profiles: Sequence[Profile]) -> Iterator[Verdict]:
    for number, profile in enumerate(profiles):
        for at, name in enumerate(_POINTS):
            yield verdict(relations, number, name, at_point(profile, at), dims_at(profile, at))


def _for_decoder(graph: onnx.GraphProto, lengths: Sequence[Origin]) -> dict[str, Range] | None:
    """The range of the caches' length, by the name of that dim. A build works out the other lengths from it."""
    names = {Origin(one.name, axis): name for one in graph.input for axis, name in dynamic_dims(one).items()}
    own = {names[dim] for dim in lengths}
    if any(name in own or not names[lengths[0]] for dim, name in names.items() if dim not in lengths):
        return None
    if any(node.op_type == "TensorScatter" for node in decoders.producers(graph).values()):
        return dict.fromkeys(sorted(own), ((DEFAULT_CAPACITY,),) * 3)
    return dict.fromkeys(sorted(own), ((0,), (DEFAULT_CAPACITY // 4,), (DEFAULT_CAPACITY,)))


def proposal(space: Space) -> dict[str, Range] | None:
    """For the dynamic inputs: valid shapes from small to four times the usual, with a batch of 1 to 8."""
    if lengths := decoders.lengths_alike(graph := space.recipe.model.graph):
        return _for_decoder(graph, lengths)
    dynamic = [spec for spec in space.specs if spec.dtype.kind != "object" and None in (spec.shape or [None])]
    usual = space.near({})
    if not dynamic or usual is None:
        return None
    images = any(len(spec.shape or ()) >= 4 for spec in dynamic)
    least, most = space.scaled(1, 1 / 4 if images else 0), space.scaled(8, 4) or space.scaled(1, 4)
    low, best, high = (space.call_at(point or usual).shapes for point in (least, usual, most))

    def ordered(a: dict[str, tuple[int, ...]], b: dict[str, tuple[int, ...]]) -> bool:
        return all(x <= y for name in a for x, y in zip(a[name], b[name], strict=True))

    low, high = low if ordered(low, best) else best, high if ordered(best, high) else best
    return {spec.name: (low[spec.name], best[spec.name], high[spec.name]) for spec in dynamic}
