"""Tree ensembles. Every row walks every tree at once, one level at a time, and a leaf leads back to itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, F64, I32, U8
from tactica.ir.scalars import Scalar, equal, is_nan, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, one_of
from .control import count_through
from .features import ML, as_rows, table
from .indexing import stored_index
from .predictors import TRANSFORMS, best_labels, both_sides, transformed

_Array: TypeAlias = np.ndarray[Any, Any]
_BELOW, _EQUAL, _ABOVE, _MISSING, _MEMBER = 1, 2, 4, 8, 16
_RULES = {
    "BRANCH_LEQ": _BELOW | _EQUAL, "BRANCH_LT": _BELOW, "BRANCH_GTE": _EQUAL | _ABOVE, "BRANCH_GT": _ABOVE,
    "BRANCH_EQ": _EQUAL, "BRANCH_NEQ": _BELOW | _ABOVE | _MISSING, "BRANCH_MEMBER": _MEMBER, "LEAF": 0,
}  # fmt: skip
"""The outcomes of a comparison that take a node's true branch, in the order of TreeEnsemble's codes."""
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MAX_UNROLLED_LEVELS = 24


@dataclass
class _Forest:
    """Leaves are nodes too."""

    roots: _Array
    features: _Array
    splits: _Array
    rules: _Array
    children: _Array
    """The false and the true branch of each node."""
    votes: tuple[_Array, _Array, _Array]
    """The leaf, the target and the weight of each."""
    members: Sequence[_Array] = ()
    """The set of each node that tests membership, whose split is the number of its set."""

    def depth(self) -> int:
        level, is_inner = np.unique(self.roots), self.rules != 0
        for depth in range(int(is_inner.sum()) + 1):
            if not (level := level[is_inner[level]]).size:
                return depth
            level = np.unique(self.children[level])
        raise ValueError("its trees have a cycle")


def _leaves(g: Builder, rows: Tensor, forest: _Forest) -> Tensor:
    """The node at which each row ends in each tree."""
    count, widest = len(forest.rules), int(forest.features.max(initial=0))
    if min(forest.children.min(), forest.roots.min(), forest.features.min()) < 0:
        raise ValueError("it refers to a node or a feature by a negative number")
    g.require(sizes.lt(widest, rows.shape[1]), f"at least {widest + 1} features, not {{}}", rows.shape[1])
    features, children, roots = (g.constant(x, I32) for x in (forest.features, forest.children, forest.roots))
    splits, rules = g.constant(forest.splits, rows.dtype), g.constant(forest.rules, U8)
    sets = np.full((len(forest.members), max(map(len, forest.members), default=0)), np.nan)
    for row, given in zip(sets, forest.members, strict=True):
        row[: len(given)] = given
    members = g.constant(sets, rows.dtype)

    def descended(nodes: Tensor) -> Tensor:
        def element(row: Size, tree: Size) -> Scalar:
            node = stored_index(nodes[row, tree], count)
            x, split = rows[row, stored_index(features[node], rows.shape[1])], splits[node]
            flags = [(x < split, _BELOW), (equal(x, split), _EQUAL), (x > split, _ABOVE), (is_nan(x), _MISSING)]
            if forest.members:
                own = stored_index(split, len(sets))
                found = loops.reduce("max", sets.shape[1:], lambda k: equal(x, members[own, k]).to(I32))
                flags.append((found.to(BOOL), _MEMBER))
            outcome = scalars.fold("or", (flag.to(U8) * bit for flag, bit in flags))
            return select((outcome & rules[node]).to(BOOL), children[node, 1], children[node, 0])

        return g.loop(nodes.shape, element)

    nodes, depth = g.loop([rows.shape[0], len(forest.roots)], lambda _, tree: roots[tree]), forest.depth()
    if depth > _MAX_UNROLLED_LEVELS:
        return count_through(g, depth, [nodes], lambda _, carried: [descended(*carried)])[0]
    for _ in range(depth):
        nodes = descended(nodes)
    return nodes


def _scores(g: Builder, x: Tensor, forest: _Forest, targets: int, aggregate: str, base: Any = ()) -> Tensor:
    check_among(aggregate, "aggregate_function", _AGGREGATES)
    dtype = F64 if x.dtype is F64 else F32
    leaves, (voters, columns, weights) = _leaves(g, g.cast(as_rows(g, x), dtype), forest), forest.votes
    if columns.size and not 0 <= columns.min() <= columns.max() < targets:
        raise ValueError(f"its leaves vote for a target outside 0 to {targets - 1}")
    kind, combine = {"MIN": ("min", np.minimum), "MAX": ("max", np.maximum)}.get(aggregate, ("add", np.add))
    nothing = scalars.identity(kind, dtype).number
    dense = np.full((len(forest.rules), targets), nothing, dtype.numpy)
    combine.at(dense, (voters, columns), weights)
    values, shifts = g.constant(dense), g.constant(np.broadcast_to(base if len(base) else 0, targets).copy(), dtype)

    def element(row: Size, target: Size) -> Scalar:
        total = loops.reduce(kind, leaves.shape[1:], lambda t: values[stored_index(leaves[row, t], len(dense)), target])
        total = total / len(forest.roots) if aggregate == "AVERAGE" else select(equal(total, nothing), 0, total)
        return total + shifts[target]

    return g.loop([leaves.shape[0], targets], element)


def _rules(named: Sequence[int], missing_is_true: Sequence[int]) -> _Array:
    rules = np.array(named, np.int64)
    return rules | (rules != 0) * _MISSING * np.array(missing_is_true or 0, bool)


@lowering("TreeEnsemble", domain=ML, since=5)
def tree_ensemble(
    g: Builder, x: Tensor, *, aggregate_function: int = 1, post_transform: int = 0, **given: Any
) -> Tensor:
    modes, splits = np.asarray(given["nodes_modes"]), np.array(given["nodes_splits"], np.float64)
    inner, leaves = len(modes), np.arange(len(given["leaf_targetids"])) + len(modes)
    rules = _rules(np.array([*_RULES.values()])[modes].tolist(), given.get("nodes_missing_value_tracks_true", ()))
    listed = np.array(given.get("membership_values", ()), np.float64)
    members = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[: np.count_nonzero(rules & _MEMBER)]
    splits[rules & _MEMBER != 0] = range(len(members))
    branches = [
        [*np.add(given[f"nodes_{side}nodeids"], np.multiply(given[f"nodes_{side}leafs"], inner)), *leaves]
        for side in ("false", "true")
    ]
    forest = _Forest(
        roots=np.array(given["tree_roots"]),
        features=np.pad(given["nodes_featureids"], (0, len(leaves))),
        splits=np.pad(splits, (0, len(leaves))),
        rules=np.pad(rules, (0, len(leaves))),
        children=np.transpose(branches),
        votes=(leaves, np.array(given["leaf_targetids"]), np.asarray(given["leaf_weights"])),
        members=members,
    )
    aggregate = one_of(aggregate_function, "aggregate_function", dict(enumerate(_AGGREGATES)))
    scores = _scores(g, x, forest, given.get("n_targets", 1), aggregate)
    return g.cast(
        transformed(g, scores, one_of(post_transform, "post_transform", dict(enumerate(TRANSFORMS)))), x.dtype
    )


def _numbers(given: dict[str, Any], name: str) -> _Array:
    return np.array(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64).reshape(-1)


def _older_forest(given: dict[str, Any], prefix: str) -> _Forest:
    trees = given["nodes_treeids"]
    places = {key: place for place, key in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}

    def place_of(tree: int, node: int) -> int:
        if (tree, node) not in places:
            raise ValueError(f"its tree {tree} has no node {node}")
        return places[tree, node]

    named = [one_of(mode, "node's mode", _RULES) for mode in given["nodes_modes"]]
    rules = _rules(named, given.get("nodes_missing_value_tracks_true", ()))
    branches = zip(trees, rules, given["nodes_falsenodeids"], given["nodes_truenodeids"], strict=True)
    children = [[place_of(tree, n) if rule else own for n in ends] for own, (tree, rule, *ends) in enumerate(branches)]
    voters = np.array(list(map(place_of, given[f"{prefix}_treeids"], given[f"{prefix}_nodeids"])), np.int64)
    return _Forest(
        roots=np.unique(trees, return_index=True)[1],
        features=np.array(given["nodes_featureids"]) * (rules != 0),
        splits=_numbers(given, "nodes_values"),
        rules=rules,
        children=np.array(children),
        votes=(voters, np.array(given[f"{prefix}_ids"], np.int64), _numbers(given, f"{prefix}_weights")),
    )


@lowering("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    g: Builder,
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
    **given: Any,
) -> Tensor:
    scores = _scores(
        g, x, _older_forest(given, "target"), n_targets, aggregate_function, _numbers(given, "base_values")
    )
    return g.cast(transformed(g, scores, post_transform), F32)


@lowering("TreeEnsembleClassifier", domain=ML, host="for labels that are strings")
def tree_classifier(g: Builder, x: Tensor, *, post_transform: str = "NONE", **given: Any) -> list[Tensor]:
    labels, forest, base = (
        table(g, given, "classlabels_"),
        _older_forest(given, "class"),
        _numbers(given, "base_values"),
    )
    voters, columns, weights = forest.votes
    if labels.numel == 2 and len(set(columns)) == 1:  # The leaves then hold the second class's probability or margin.
        forest.votes = voters, columns * 0, weights
        is_probability = post_transform in ("NONE", "PROBIT") and weights.min() >= 0
        scores = both_sides(g, _scores(g, x, forest, 1, "SUM", base[-1:]), total=int(is_probability))
    else:
        scores = _scores(g, x, forest, g.static(labels.numel), "SUM", base)
    return [best_labels(g, scores, labels), g.cast(transformed(g, scores, post_transform), F32)]
