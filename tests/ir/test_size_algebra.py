"""The size algebra, its bounds and its proofs, held to Python's integers."""

import itertools
import math
import operator

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tactica.ir import index_maps, rewrite, sizes
from tactica.ir.values import Values

RANGES = {"a": (0, 9), "b": (1, 12), "c": (-6, 7), "flag": (0, 1), "n": (1, sizes.UNBOUNDED), "h": (2, 5)}
SYMBOLS = {name: sizes.symbol(name, *ends) for name, ends in RANGES.items()}
EXTENTS = {"i": SYMBOLS["b"], "j": 12, "k": SYMBOLS["b"] * SYMBOLS["h"] * 4, "m": SYMBOLS["n"]}
LEAVES = SYMBOLS | {name: sizes.index(name, extent) for name, extent in EXTENTS.items()}
OPERATIONS = {  # On sizes, and on integers.
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (sizes.floordiv, operator.floordiv),
    "%": (sizes.mod, operator.mod),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
    ">=": (sizes.ge, operator.ge),
    "<": (sizes.lt, operator.lt),
    "==": (sizes.eq, operator.eq),
}
_leaves = st.sampled_from([*LEAVES, *range(-2, 5), 6, 8, 12])
_names = st.sampled_from([*OPERATIONS, "+", "+", "*", "*", "//", "//", "%", "%"])
trees = st.recursive(_leaves, lambda inner: st.tuples(_names, inner, st.one_of(_leaves, inner)), max_leaves=10)
randoms = st.randoms(use_true_random=True)
many = settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def evaluate(tree, leaves, on_integers):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return 0 + OPERATIONS[tree[0]][on_integers](*(evaluate(part, leaves, on_integers) for part in tree[1:]))


def points(rng, count=24):
    """Values for the leaves, often at the ends of their ranges."""
    for _ in range(count):
        point = {name: rng.choice([low, high, rng.randint(low, min(high, 40))]) for name, (low, high) in RANGES.items()}
        extents = {name: Values(point)(extent) for name, extent in EXTENTS.items()}
        yield point | {name: rng.choice([0, end - 1, rng.randrange(end)]) for name, end in extents.items()}


def hold(size, integer_at, rng):
    for point in points(rng):
        try:
            wanted = integer_at(point)
        except ZeroDivisionError:
            continue
        assert Values(point)(size) == wanted, (size, point)
        assert sizes.lo(size) <= wanted <= sizes.hi(size), (size, point)
        assert wanted >= 0 or not sizes.nonnegative(size), (size, point)
        assert wanted <= 0 or not sizes.nonnegative(-size), (size, point)
        assert wanted % (sizes.content(size) or 1) == 0, (size, point)


@many
@given(trees, randoms)
def test_a_size_has_its_value_and_keeps_to_its_bounds_and_proofs(tree, rng):
    size = evaluate(tree, LEAVES, False)
    hold(size, lambda point: evaluate(tree, point, True), rng)
    hold(sizes.recombine(size), lambda point: evaluate(tree, point, True), rng)


@many
@given(trees, trees, randoms)
def test_substitution_keeps_the_value(outer, inner, rng):
    inner = ("%", inner, 12)
    rewriter = rewrite.Rewriter(rewrite.binding([LEAVES["j"]], [evaluate(inner, LEAVES, False)]))
    size = rewriter.size(evaluate(outer, LEAVES, False))
    hold(size, lambda point: evaluate(outer, point | {"j": evaluate(inner, point, True)}, True), rng)


@many
@given(trees, randoms)
def test_a_linear_form_adds_up_to_the_size(tree, rng):
    tree = ("+", ("*", "i", "h"), tree)
    variables = LEAVES["i"], LEAVES["j"]
    if form := sizes.linear(evaluate(tree, LEAVES, False), variables):
        assert not any(map(sizes.varying, form[1]))
        hold(form[0] + sizes.dot(variables, form[1]), lambda point: evaluate(tree, point, True), rng)


def regrouped(factors, rng):
    factors = rng.sample(factors, len(factors)) if rng.random() < 0.5 else factors
    cuts = [0, *sorted(rng.randint(0, len(factors)) for _ in range(rng.randint(0, 3))), len(factors)]
    return [sizes.product(factors[start:end]) for start, end in itertools.pairwise(cuts)]


@many
@given(st.lists(st.sampled_from([2, 3, 4, SYMBOLS["b"], SYMBOLS["h"], SYMBOLS["a"] + 1]), max_size=5), randoms)
def test_reshapes_keep_the_position_of_each_element(factors, rng):
    shapes = [regrouped(factors, rng) for _ in range(4)]
    at = [sizes.index(f"x{axis}", extent) for axis, extent in enumerate(shapes[0])]
    moved = at
    for before, after in itertools.pairwise(shapes):
        moved = index_maps.reshaped_indices(moved, before, after)
    for point in points(rng, 8):
        first, last = (Values(point).all(shape) for shape in (shapes[0], shapes[-1]))
        start = [rng.randrange(extent) for extent in first]
        end = Values(point | {f"x{axis}": index for axis, index in enumerate(start)}).all(moved)
        assert all(0 <= index < extent for index, extent in zip(end, last, strict=True))
        assert _position(start, first) == _position(end, last)


def _position(indices, shape):
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))


def test_products_cancel_in_division():
    b, n = SYMBOLS["b"], SYMBOLS["n"]
    assert (b * n * 768) // (b * n * 64) == 12
    assert (b * (n + 1) * 6) // (n * 2 + 2) == b * 3


def test_neighbours_share_a_bound_that_their_step_divides():
    i = sizes.index("i", 50)
    assert {sizes.lt(4 * i + lane, 180) for lane in range(4)} == {sizes.lt(i, 45)}
    assert [sizes.ge(4 * i + lane, 6) for lane in (1, 2)] == [sizes.ge(i, 2), sizes.ge(i, 1)]
