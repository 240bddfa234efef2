"""Choices that a run makes, between values that may differ even in rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tactica.errors import ModelError
from tactica.ir import loops, scalars, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.dtypes import OBJECT
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, If, Require
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from . import objects
from .builder import Builder, Undecided
from .host_values import is_small
from .objects import Container

Branch: TypeAlias = Callable[[], Sequence[Tensor]]
_MAX_DECIDED = 8
_MAX_DECISIONS = 2


@dataclass(eq=False, repr=False, kw_only=True)
class Either(Tensor):
    """One of two tensors that no single type describes. Whatever reads it is compiled for each."""

    test: Size
    sides: tuple[Tensor, Tensor]
    """What it is where the test holds, and where it does not."""


def _either(test: Size, a: Tensor, b: Tensor) -> Either:
    return Either(a.dtype, a.shape, test=test, sides=(a, b))


def _leaves(value: Tensor) -> list[Tensor]:
    return [leaf for side in value.sides for leaf in _leaves(side)] if isinstance(value, Either) else [value]


def _with_leaves(value: Tensor, leaves: Iterator[Tensor]) -> Tensor:
    if isinstance(value, Either):
        return _either(value.test, *(_with_leaves(side, leaves) for side in value.sides))
    return next(leaves)


def for_each_side(g: Builder, inputs: Sequence[Tensor | None], lower: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """`lower(*inputs)`, which never sees an `Either`."""
    undecided = next((value for value in inputs if isinstance(value, Either)), None)
    if undecided is None:
        return list(lower(*inputs))

    def given(side: Tensor) -> Branch:
        return lambda: for_each_side(g, [side if value is undecided else value for value in inputs], lower)

    return conditional(g, undecided.test, *map(given, undecided.sides))


def _constrain_where(g: Builder, taken: Size, needs: Iterable[Constraint]) -> None:
    """Keep the needs of a block that is left out of the graph, for the runs that would take it."""
    for need in needs:
        g.constrain(replace(need, condition=sizes.either(1 - taken, need.condition)))


def _switch(g: Builder, size: Size, cases: Mapping[int, Branch]) -> list[Tensor]:
    """What the case for a size's value gives. The last one takes any other value too."""
    (value, body), *rest = cases.items()
    return conditional(g, sizes.eq(size, value), body, lambda: _switch(g, size, dict(rest))) if rest else list(body())


def for_each_value(g: Builder, undecided: Undecided, lower: Branch) -> list[Tensor]:
    """Compile a node for each small value that one of its axes or ranks may turn out to have."""
    size, working = undecided.size, []
    if len(g.decided) >= _MAX_DECISIONS:
        raise ValueError(str(undecided))

    def given(value: int) -> Sequence[Tensor]:
        g.decided[size] = value
        try:
            return lower()
        finally:
            del g.decided[size]

    for value in range(max(sizes.lo(size), -_MAX_DECIDED), min(sizes.hi(size), _MAX_DECIDED) + 1):
        assumed = len(g.assumptions)
        try:
            with g.block():
                given(value)
            working.append(value)
        except (ModelError, ValueError, IndexError):
            _constrain_where(g, sizes.eq(size, value), g.assumptions[assumed:])
    if not working:
        raise ValueError(str(undecided))
    is_known = sizes.total(sizes.eq(size, value) for value in working)
    g.require(is_known, f"an axis or a rank that it computes from data to be among {working}, not {{}}", size)
    return _switch(g, size, {value: partial(given, value) for value in working})


def boxed(g: Builder, value: Tensor) -> Container:
    (box,) = for_each_side(g, [value], lambda side: [objects.boxed(g, side)])
    assert isinstance(box, Container)
    return box


def unboxed(g: Builder, box: Tensor) -> Tensor:
    """The tensor that a container holds. A tensor stays as it is."""
    if not isinstance(box, Container):
        return box
    dtype = box.form.dtype
    if box.form.sequence or dtype is None:
        raise ValueError(f"it needs a tensor, but is given a {'sequence' if box.form.sequence else 'map'}")
    shapes = objects.possible_shapes(g, box.form)
    if not shapes and not box.form.sources:
        raise ValueError("it takes a tensor from a sequence or an optional that is always empty")
    rank = objects.found_size(g, "containers.rank", [box]) if len(shapes) > 1 else 0

    def take(dims: objects.Dims) -> list[Tensor]:
        return objects.on_host(g, "containers.content", [box], objects.unknown(g, dtype, dims))

    return _switch(g, rank, {len(dims): partial(take, dims) for dims in shapes or [(None,)]})[0]


def deliverable(g: Builder, value: Tensor) -> Tensor:
    """A value as an output of the model."""
    if isinstance(value, Either):
        return boxed(g, value)
    if objects.is_text(value):  # It may be a weight or an input, and results are the caller's.
        return objects.on_host(g, "containers.copy", [value], Tensor(OBJECT, value.shape))[0]
    return objects.stored(value)


@dataclass
class _Side:
    block: Graph
    results: list[Tensor]
    known: list[Sequence[Scalar] | None]
    """The elements of each result, where the host has them."""


def _known(g: Builder, value: Tensor) -> Sequence[Scalar] | None:
    if type(value) is not Tensor or value.dtype is OBJECT or not is_small(value.shape):
        return None
    return g.elements(value) if g._folds_freely(value) else None


def conditional(g: Builder, test: Size, then: Branch, otherwise: Branch) -> list[Tensor]:
    """What `then` gives where the test holds, else what `otherwise` does."""
    if isinstance(test, int) or test in g._required or 1 - test in g._required:
        return list(then() if test == 1 or (test != 0 and test in g._required) else otherwise())
    outer, sides = set(g.symbols.hints), []
    for taken, body, other in ((test, then, otherwise), (1 - test, otherwise, then)):
        assumed = len(g.assumptions)
        try:
            with g.block() as block:
                g._required[taken] = True
                results = list(body())
                sides.append(_Side(block, results, [_known(g, result) for result in results]))
        except (ModelError, ValueError, IndexError) as error:
            # Exporters leave invalid branches for inputs that never come. But this one may be invalid only under
            # what this plan assumed in it, so a call that breaks those assumptions first gets a plan of its own.
            _constrain_where(g, taken, g.assumptions[assumed:])
            reason = str(error).rstrip(".").replace("{", "{{").replace("}", "}}")
            g.require(1 - taken, f"inputs that avoid its branch in which {reason}")
            return list(other())
    if len(sides[0].results) != len(sides[1].results):
        raise ValueError(f"its branches give {len(sides[0].results)} and {len(sides[1].results)} results")
    pairs = list(zip(sides[0].results, sides[1].results, strict=True))
    if g.symbols.from_inputs(test) and not all(_agree(a, b) for a, b in pairs):
        # A plan for each case keeps what follows fused and tuned.
        if not g.symbols.is_guess(test):
            need = "its condition to stay as it was, since its branches give different ranks"
            g.assume(sizes.eq(test, g.symbols.hint(test)), need)
        return list(then() if g.static(test) else otherwise())
    return _Merger(g, test, sides, outer | set(g.symbols.origins)).results()


def _agree(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, Either) or isinstance(b, Either):
        return False
    if isinstance(a, Container) or isinstance(b, Container):
        return True
    # A short row of integers may become a shape, whose length is a rank.
    is_shape = a.rank == 1 and a.dtype.is_integer and is_small(a.shape) and is_small(b.shape)
    return a.dtype is b.dtype and (a.shape == b.shape if is_shape else a.rank == b.rank)


class _Merger:
    def __init__(self, g: Builder, test: Size, sides: Sequence[_Side], outer: set[str]) -> None:
        self._g, self._test, self._sides, self._outer = g, test, sides, outer
        self._outputs: list[Tensor] = []

    def results(self) -> list[Tensor]:
        g, (first, second) = self._g, self._sides
        merged = list(map(self._merged, first.results, second.results, first.known, second.known))
        if self._outputs or any(isinstance(op, Control) for side in self._sides for op in side.block.ops):
            g.add(If(outputs=self._outputs, condition=self._test, then=first.block, otherwise=second.block))
        else:
            for taken, side in ((self._test, first), (1 - self._test, second)):
                _constrain_where(g, taken, (op.constraint for op in side.block.ops if isinstance(op, Require)))
        return merged

    def _is_outer(self, item: Size | Scalar) -> bool:
        return isinstance(item, int) or all(atom.args[0] in self._outer for atom in item.free)

    def _merged(self, a: Tensor, b: Tensor, xs: Sequence[Scalar] | None, ys: Sequence[Scalar] | None) -> Tensor:
        g, test = self._g, self._test
        if a is b:
            return a
        if xs is not None and ys is not None and all(map(self._is_outer, (*xs, *ys))):
            if a.shape == b.shape and a.dtype is b.dtype:
                return g.from_elements(a.shape, list(map(scalars.select, [test] * len(xs), xs, ys)), a.dtype)
            return _either(test, g.from_elements(a.shape, xs, a.dtype), g.from_elements(b.shape, ys, b.dtype))
        if _agree(a, b):
            return self._passed(a, b)
        left = [self._passed(leaf, None) for leaf in _leaves(a)]
        right = [self._passed(None, leaf) for leaf in _leaves(b)]
        return _either(test, _with_leaves(a, iter(left)), _with_leaves(b, iter(right)))

    def _passed(self, a: Tensor | None, b: Tensor | None) -> Tensor:
        """One output of the branch. A side that has nothing for it gives a filler."""
        g, model = self._g, a or b
        assert model is not None
        is_object = isinstance(a, Container) or isinstance(b, Container)
        for side, value in zip(self._sides, (a, b), strict=True):
            with g.block() as extra:
                value = value or self._filler(model)
                side.block.outputs = [*side.block.outputs, objects.boxed(g, value) if is_object else value]
            side.block.ops = [*side.block.ops, *extra.ops]
        x, y = (side.block.outputs[-1] for side in self._sides)
        if is_object:
            self._outputs.append(objects.container(objects.common_form(objects.form_of(g, x), objects.form_of(g, y))))
        else:
            self._outputs.append(Tensor(x.dtype, tuple(map(self._common_dim, x.shape, y.shape))))
        return self._outputs[-1]

    def _filler(self, like: Tensor) -> Tensor:
        g = self._g
        if isinstance(like, Container):
            return objects.on_host(g, "containers.nothing", [], objects.container(like.form))[0]
        if like.dtype is OBJECT:
            return g.constant(np.full((0,) * like.rank, "", object))
        shape = [extent if self._is_outer(extent) else 0 for extent in like.shape]
        return g.add(loops.loop(shape, lambda *_: scalars.const(0, like.dtype))).output

    def _common_dim(self, x: Size, y: Size) -> Size:
        symbols = self._g.symbols
        if x == y and self._is_outer(x):
            return x
        hint = max(symbols.hint(x), symbols.hint(y))
        return symbols.fresh(min(sizes.lo(x), sizes.lo(y)), max(sizes.hi(x), sizes.hi(y)), hint)
