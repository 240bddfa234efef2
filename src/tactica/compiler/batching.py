"""Says whether a model's rows may share a run. All that joins the rows of different callers asks here first."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tactica.errors import Error
from tactica.importer.convert import convert
from tactica.importer.symbols import NeedsExample
from tactica.ir.interface import Profile, TensorSpec
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.signature import input_specs

from .row_independence import why_rows_depend


@dataclass(frozen=True)
class Rows:
    dependence: str | None
    """Why rows must run one at a time, as a clause. None where they are proved independent."""
    unbatched_outputs: frozenset[str] = frozenset()
    """The outputs whose first axis is not the batch."""


def analyze_rows(recipe: Recipe, profiles: Sequence[Profile], batched: Collection[str]) -> Rows:
    """`batched` names the inputs whose first axis is the batch. The result holds for all of the profiles."""
    specs = [spec for spec in input_specs(recipe.model.graph) if spec.name in batched]
    found = [_analyze(recipe, _from_one_row(profile, specs), batched) for profile in profiles or [Profile()]]
    dependence = next((one.dependence for one in found if one.dependence), None)
    return Rows(dependence, frozenset().union(*(one.unbatched_outputs for one in found)))


def _from_one_row(profile: Profile, specs: Sequence[TensorSpec]) -> Profile:
    """The proof compares a batch with a lone row, so the range must hold both."""
    shapes = dict(profile.shapes)
    for spec in specs:
        if spec.name in shapes and shapes[spec.name][0] and (spec.shape is None or spec.shape[0] is None):
            low, best, high = shapes[spec.name]
            shapes[spec.name] = (1, *low[1:]), (2, *best[1:]), (max(high[0], 2), *high[1:])
    return replace(profile, shapes=shapes)


def _analyze(recipe: Recipe, profile: Profile, batched: Collection[str]) -> Rows:
    try:
        imported = convert(recipe, profile)
    except (NeedsExample, Error) as reason:
        return Rows(f"the model cannot be analyzed for every batch size ({str(reason).rstrip('.')})")
    graph, origins = imported.graph, imported.symbols.origins
    inputs = [
        tensor for tensor, value in zip(graph.inputs, recipe.model.graph.input, strict=True) if value.name in batched
    ]
    if rowless := [tensor.name for tensor in inputs if not tensor.shape]:
        return Rows(f"input {rowless[0]!r} has no axis for rows")
    names = [value.name for value in recipe.model.graph.output]
    firsts = {tensor.shape[:1] for tensor in inputs}
    unbatched = frozenset(name for name, x in zip(names, graph.outputs, strict=True) if x.shape[:1] not in firsts)
    if deciding := [origin.input for origin in origins.values() if origin.is_value and origin.input in batched]:
        return Rows(f"the values of input {deciding[0]!r} decide shapes", unbatched)
    if (1,) in firsts:
        return Rows("the model takes one row at a time", unbatched)
    return Rows(why_rows_depend(graph, inputs, names, imported.symbols.resolved), unbatched)
