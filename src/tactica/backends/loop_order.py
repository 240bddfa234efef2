"""Gives a loop the variables that memory has, whatever the layout of the tensor and the reshapes in between."""

from __future__ import annotations

from dataclasses import replace

from tactica.ir import index_maps, rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.values import Values

from .specs import LoopSpec, outer_reductions, rows_and_across


def main_load(reduction: Scalar, hint: Values) -> Scalar | None:
    """Of the loads that move with a reduction, that of the largest tensor."""
    own = sizes.free_in(reduction.detail.variables)
    moving = (x for x in scalars.loads(reduction) if any(atom.kind == "index" for atom in own & x.free))
    return max(moving, key=lambda load: hint(load.detail.source.count), default=None)


def _ordered(reduction: Scalar, hint: Values) -> Scalar:
    (kind, variables), load = reduction.detail, main_load(reduction, hint)
    if load is None or load.children:
        return reduction
    split = index_maps.split_variables(variables, load.detail.indices)
    form = sizes.linear(split.indices[0], split.variables)
    if form is None:
        return reduction
    strides = dict(zip(split.variables, hint.all(form[1]), strict=True))
    order = tuple(sorted(split.variables, key=lambda variable: -abs(strides[variable])))
    if order == variables:
        return reduction
    return scalars.reduce(kind, order, rewrite.substitute(reduction.args[0], variables, split.values))


def _with_transpose_exposed(spec: LoopSpec, hint: Values) -> LoopSpec:
    """Split the variables that a reshape merged, if the largest input then proves contiguous along an outer one."""
    load = max(scalars.loads(spec.store.value), key=lambda x: hint(x.detail.source.count), default=None)
    if load is None or load.children or sizes.linear(load.detail.indices[0], spec.variables):
        return spec
    split = index_maps.split_variables(spec.variables, load.detail.indices)
    form = sizes.linear(split.indices[0], split.variables)
    if form is None or 1 not in form[1][:-1] or form[1][-1] in (0, 1):
        return spec
    rewriter = rewrite.Rewriter(rewrite.binding(spec.variables, split.values))
    return replace(spec.rewritten(rewriter), variables=split.variables)


def _with_groups_exposed(spec: LoopSpec) -> LoopSpec:
    """Split a variable whose runs share their reductions, as the channels of a GroupNorm do."""
    found = [load.detail.indices[0] for load in scalars.loads(*outer_reductions(*spec.roots())) if not load.children]
    split = index_maps.split_variables(spec.variables, found)
    if len(split.variables) == len(spec.variables):
        return spec
    grouped = spec.rewritten(rewrite.Rewriter(rewrite.binding(spec.variables, split.values)))
    grouped = replace(grouped, variables=split.variables)
    return grouped if len(rows_and_across(grouped)[1]) > len(rows_and_across(spec)[1]) else spec


def in_memory_order(spec: LoopSpec, hint: Values) -> LoopSpec:
    if not any(root.reduces for root in spec.roots()):
        return _with_transpose_exposed(spec, hint)
    spec = _with_groups_exposed(spec)
    changed: dict[Scalar, Scalar] = {}
    for node in scalars.walk(*spec.roots(), into=lambda node: node.reduces):
        if node.op == "reduce":
            current = rewrite.Rewriter(replace=changed).scalar(node) if changed else node
            if (ordered := _ordered(current, hint)) is not node:
                changed[node] = ordered
    return spec.rewritten(rewrite.Rewriter(replace=changed)) if changed else spec
