"""What an operator's lowering has to work with."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tactica.ir import dtypes, loops, scalars, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.contractions import Contraction
from tactica.ir.dtypes import BOOL, F64, I64, DType
from tactica.ir.graph import Graph
from tactica.ir.ops import Op, Primitive, Read, Require
from tactica.ir.primitives import Operation
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from . import host_values
from .host_values import HostEvaluator, NotOnHost, is_small
from .symbols import NeedsExample, Restart, Symbols

Ints: TypeAlias = Tensor | Sequence[int]
"""Integers that older opsets give as an attribute, and newer ones as an input."""
MAX_RANK = 64
MAX_HOST_VALUES = 65_536
_OpT = TypeVar("_OpT", bound=Op)


@dataclass(frozen=True)
class Node:
    """The node being lowered."""

    name: str
    op_type: str
    opset: int
    outputs: tuple[bool, ...]
    """Which of its outputs the model asks for."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


class Undecided(ValueError):
    """A size that must be known to compile is found only during the run."""

    def __init__(self, size: Size) -> None:
        super().__init__("the rank or the axes of its result depend on too much data that is computed during the run")
        self.size = size


class Builder:
    """Adds primitives to a graph. A lowering raises ValueError to say, in a clause, what is wrong with its node."""

    def __init__(self, symbols: Symbols, is_for_gpu: bool | None = None) -> None:
        self.symbols, self.is_for_gpu = symbols, is_for_gpu
        self.graph = self._top = Graph()
        self.node = Node("", "", 0, ())
        self.blamed: list[str] = []
        """The nodes that an index out of range can be blamed on, by number."""
        self.decided: dict[Size, int] = {}
        """Sizes found at run time, and the value that each has in the branch being compiled."""
        self.assumptions: list[Constraint] = []
        """Every assumed constraint on the inputs so far, also those of blocks that were thrown away."""
        self.nonzeros: dict[Tensor, Tensor] = {}
        """The flat positions that a NonZero in scope has found, by its input."""
        self._known: ChainMap[Tensor, Sequence[Scalar]] = ChainMap()
        self._required: ChainMap[Size, bool] = ChainMap()
        self._unproven: list[Constraint] = []
        """The constraints on inputs that `symbols.proven` lacks."""
        self._names: dict[Size, Size] = {}
        self._nodes_begun, self._is_vacant = 0, False
        self._restart_at: int | None = None
        for constraint in symbols.proven:
            self.constrain(constraint)
        self._unproven.clear()

    def begin(self, node: Node) -> None:
        self.node, self._nodes_begun = node, self._nodes_begun + 1
        if self._restart_at is not None and self._nodes_begun > self._restart_at:
            raise Restart

    @property
    def must_restart(self) -> bool:
        """Whether dims that the graph so far treats as different have turned out to be equal."""
        return self._restart_at is not None

    # Tensors

    def add(self, op: _OpT) -> _OpT:
        if isinstance(op, Contraction) and any(x.dtype.is_complex for x in op.operands()):
            raise ValueError("it does not work with complex numbers")
        op.nodes, op.main = (self.node.name,), self.node.name
        self.graph.append(op)
        for tensor in op.outputs:
            tensor.producer = op
        return op

    def primitive(
        self, operation: Operation, arguments: Sequence[Tensor], *results: tuple[DType, Sequence[Size]]
    ) -> list[Tensor]:
        """`results` are the type and shape of each output."""
        outputs = [Tensor(dtype, tuple(shape)) for dtype, shape in results]
        return list(self.add(Primitive(outputs=outputs, operation=operation, arguments=list(arguments))).outputs)

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        data = np.asarray(value, dtype.numpy if dtype else None)
        found = dtypes.from_numpy(data.dtype)
        if found is None:
            raise ValueError(f"the element type {data.dtype} is not supported")
        return Tensor(found, data.shape, data=data)

    def loop(self, shape: Sequence[Size], body: Callable[..., Scalar], **tags: Any) -> Tensor:
        """The tensor whose element at each index is `body(*index)`."""
        if len(shape) > MAX_RANK:
            raise ValueError(f"its result has rank {len(shape)}, and that can be at most {MAX_RANK}")
        with self.over(shape):
            op = loops.loop(shape, body)
        op.output.producer = op
        if is_small(shape) and all(map(self._folds_freely, op.inputs())):
            with contextlib.suppress(NotOnHost):
                elements = HostEvaluator(self._known.get, self._in_range).elements(op.output)
                return self.from_elements(shape, elements, op.output.dtype)
        vars(op).update(tags)
        return self.add(op).output

    @contextlib.contextmanager
    def over(self, extents: Sequence[Size]) -> Iterator[None]:
        """A scope for writing a loop's body. If the loop is empty, the body's indices need not be valid."""
        outer, self._is_vacant = self._is_vacant, 0 in extents
        try:
            yield
        finally:
            self._is_vacant = outer

    def _folds_freely(self, tensor: Tensor) -> bool:
        # Float and complex constants are weights, which stay replaceable unless a shape depends on them.
        return tensor in self._known or (tensor.data is not None and not tensor.dtype.part.is_float)

    def from_elements(self, shape: Sequence[Size], elements: Sequence[Scalar], dtype: DType) -> Tensor:
        """A small tensor whose elements, in row-major order, the host can compute."""
        if all(element.op == "const" for element in elements):
            numbers = np.array([element.number for element in elements], dtype.compute.numpy)
            tensor = self.constant(numbers.reshape([sizes.hi(n) for n in shape]).astype(dtype.numpy))
        else:
            tensor = self.add(loops.loop(shape, lambda *i: scalars.pick(elements, sizes.flatten(i, shape)))).output
        self._known[tensor] = elements
        return tensor

    def map(self, function: Callable[..., Scalar], *tensors: Tensor) -> Tensor:
        """Apply a function to the elements of tensors that broadcast together."""
        shape, readers = self.broadcast(*(tensor.shape for tensor in tensors))
        return self.loop(shape, lambda *i: function(*(t[read(i)] for t, read in zip(tensors, readers, strict=True))))

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor if tensor.dtype is dtype else self.map(lambda x: x.to(dtype), tensor)

    def index(self, value: Scalar, extent: Size) -> Size:
        """Data as an index below `extent`. Negative ones count from the end; others are clamped and reported."""
        if not value.dtype.is_integer:
            raise ValueError(f"its indices must be integers, not {value.dtype}")
        if self._is_vacant:
            return 0
        known = scalars.as_size(value)
        if known is not None and not sizes.varying(known):
            return self._in_range(known, extent)
        if not self.blamed or self.blamed[-1] != str(self.node):
            self.blamed.append(str(self.node))
        return scalars.as_index(scalars.checked(value, extent, len(self.blamed) - 1), extent)

    def _in_range(self, position: Size, extent: Size) -> Size:
        self.require(
            sizes.inside(position + extent, 2 * extent), "the index {} to be within a size of {}", position, extent
        )
        return position + extent * sizes.lt(position, 0)

    @contextlib.contextmanager
    def block(self) -> Iterator[Graph]:
        """Collect what is added into a graph of its own, which may not run."""
        outer = self.graph, self._known, self._required, self._names, self.nonzeros
        self._names, self.nonzeros = dict(self._names), dict(self.nonzeros)
        self.graph, self._known, self._required = Graph(), self._known.new_child(), self._required.new_child()
        try:
            yield self.graph
        finally:
            self.graph, self._known, self._required, self._names, self.nonzeros = outer

    # Values on the host

    def _known_or_input(self, tensor: Tensor) -> Sequence[Scalar] | None:
        is_readable = is_small(tensor.shape) and not tensor.dtype.is_complex
        if tensor not in self._known and tensor in self._top.inputs and is_readable:
            values = self.symbols.input_values(tensor.name, tensor.shape)
            return [_decode(value, tensor.dtype) for value in values]
        return self._known.get(tensor)

    def elements(self, tensor: Tensor) -> Sequence[Scalar]:
        """The elements of a tensor as the host sees them. If it cannot compute them, it waits for the device."""
        if tensor in self._known:
            return self._known[tensor]
        shape = [self.static(extent) for extent in tensor.shape]
        if (count := math.prod(shape)) > MAX_HOST_VALUES:
            raise ValueError(
                f"it takes {count:,} values as sizes or axes, and there can be at most {MAX_HOST_VALUES:,}"
            )
        if tensor.data is not None:
            return [scalars.const(x, tensor.dtype) for x in tensor.data.flat]
        if is_small(shape):
            with contextlib.suppress(NotOnHost):
                fixed = loops.loop(shape, lambda *i: tensor[i])
                fixed.output.producer = fixed
                return HostEvaluator(self._known_or_input, self._in_range).elements(fixed.output)
        return self._read(tensor)

    def _read(self, tensor: Tensor) -> Sequence[Scalar]:
        dtype = tensor.dtype
        low, high = (-sizes.UNBOUNDED, sizes.UNBOUNDED) if dtype.is_float else (int(dtype.lowest), int(dtype.highest))
        symbols = tuple(self.symbols.fresh(low, high) for _ in range(self.static(tensor.numel)))
        encode = (lambda x: scalars.bitcast(x.to(F64), I64)) if dtype.is_float else (lambda x: x.to(I64))
        source = self.add(loops.loop(tensor.shape, lambda *i: encode(tensor[i]))).output
        self.add(Read(outputs=[], source=source, symbols=symbols))
        self._known[tensor] = [_decode(value, dtype) for value in symbols]
        return self._known[tensor]

    def read_count(self, count: Tensor, most: Size) -> Size:
        """The one element of an integer tensor as a size from 0 to `most`, found at run time."""
        found = self.symbols.fresh(0, max(sizes.hi(most), 0), self.symbols.hint(most) // 2)
        if not isinstance(found, int):
            self.add(Read(outputs=[], source=count, symbols=(found,), capacity=most))
        return found

    def shallow(self, tensor: Tensor) -> Tensor:
        """The same tensor, with a symbol for each dim whose formula has grown too deep to build on."""
        if all(sizes.depth(extent) <= sizes.MAX_DEPTH for extent in tensor.shape) or type(tensor) is not Tensor:
            return tensor
        shape = [self._named(n) if sizes.depth(n) > sizes.MAX_DEPTH else n for n in tensor.shape]
        return self.loop(shape, lambda *i: tensor[i])

    def _named(self, size: Size) -> Size:
        if size not in self._names:
            low, high = max(sizes.lo(size), 0), min(sizes.hi(size), sizes.UNBOUNDED)
            self._names[size] = self.symbols.fresh(min(low, high), high, self.symbols.hint(size))
            source = self.add(loops.loop([], lambda: scalars.of_size(size))).output
            self.add(Read(outputs=[], source=source, symbols=(self._names[size],)))
        return self._names[size]

    def sizes(self, values: Ints) -> Shape:
        """Integers that may differ from run to run."""
        if not isinstance(values, Tensor):
            return tuple(values)
        if values.dtype.part.is_float:
            raise ValueError(f"it needs integers, but got {values.dtype}")
        try:
            return tuple(map(host_values.to_size, self.elements(values)))
        except NotOnHost:
            return tuple(map(host_values.to_size, self._read(values)))

    def size(self, value: Tensor | Scalar | int) -> Size:
        """One integer or bool that may differ from run to run."""
        if isinstance(value, Scalar):
            return host_values.to_size(value)
        (only,) = self.sizes(value if isinstance(value, Tensor) else [value])
        return only

    def static(self, size: Size) -> int:
        """A size that must be known to compile. The plan then holds only for its present value."""
        if isinstance(size, int):
            return size
        if self.must_restart:
            raise Restart
        if not self.symbols.from_inputs(size):
            if size not in self.decided:
                raise Undecided(size)
            return self.decided[size]
        if self.symbols.is_guess(size):
            raise NeedsExample(f"{self.node} cannot be typed until its inputs are known")
        value = self.symbols.hint(size)
        self.assume(sizes.eq(size, value), f"{{}} to be {value}", size)
        return value

    def ints(self, values: Ints) -> tuple[int, ...]:
        """Integers that must be known to compile, such as axes."""
        return tuple(map(self.static, self.sizes(values)))

    # Constraints

    def constrain(self, constraint: Constraint) -> None:
        if constraint.condition != 1 and constraint.condition not in self._required:
            self._required[constraint.condition] = True
            self.add(Require(outputs=[], constraint=constraint))
            if self.symbols.from_inputs(constraint.condition):
                if constraint.assumed:
                    self.assumptions.append(constraint)
                if self.graph is self._top:
                    self._unproven.append(constraint)

    def require(self, condition: Size, need: str, *subjects: Size) -> None:
        """The node is valid only where the condition holds. `need` has a {} for each subject."""
        if condition == 0:
            raise ValueError("it needs " + need.format(*map(self.symbols.hint, subjects)))
        self.constrain(Constraint(condition, str(self.node), need, subjects))

    def assume(self, condition: Size, need: str, *subjects: Size) -> None:
        """This plan holds only where the condition does; other calls get a plan of their own."""
        self.constrain(Constraint(condition, str(self.node), need, subjects, assumed=True))

    def dim(self, size: Size, what: str = "its result") -> Size:
        """A computed size as the extent of an axis."""
        self.require(sizes.ge(size, 0), f"{what} not to have a negative size, such as {{}}", size)
        return size if sizes.lo(size) >= 0 else sizes.make_atom("max", (size, 0), 0, sizes.hi(size), [size])

    def require_equal(self, a: Size, b: Size, need: str) -> None:
        if sizes.eq(a, b) == 0 and self.symbols.would_vanish(a - b):
            raise NeedsExample(f"{self.node} needs an empty input, and dims with no profile are taken not to be 0")
        self.require(sizes.eq(a, b), need, a, b)

    def same(self, a: Size, b: Size, what: str) -> Size:
        """Require two sizes to be equal, and give the simpler."""
        a, b = self.symbols.resolved(a), self.symbols.resolved(b)
        self.require_equal(a, b, what + " to be equal, but they are {} and {}")
        return self._unify(a, b)

    def _unify(self, a: Size, b: Size) -> Size:
        symbols = self.symbols
        alias = symbols.alias_for(a, b) if a != b and self.graph is self._top else None
        if alias and (alias[0] in symbols.guessed or symbols.hint(a) == symbols.hint(b)):
            symbols.add_alias(*alias)
            symbols.proven += self._unproven
            self._unproven.clear()
            # The import must start again with the two dims as one. It first goes on for as many nodes again, to
            # collect more such pairs: a decoder has some in every layer, and a restart for each would be quadratic.
            self._restart_at = self._restart_at or 2 * self._nodes_begun
            return alias[1]
        return min(a, b, key=lambda size: (not isinstance(size, int), sizes.length(size, 1000)))

    def broadcast(self, *shapes: Shape) -> tuple[Shape, list[Callable[[Sequence[Size]], Shape]]]:
        """The shape that several broadcast to, and for each a map from that shape's indices to its own."""
        rank = max(map(len, shapes))
        result: list[Size] = [1] * rank
        may_stretch = [False] * rank
        for shape in shapes:
            for axis, extent in enumerate(shape, rank - len(shape)):
                result[axis], stretches = self._meet(result[axis], extent)
                may_stretch[axis] |= stretches

        def reader(shape: Shape) -> Callable[[Sequence[Size]], Shape]:
            moves = [
                1 - sizes.eq(extent, 1) if may_stretch[axis] and extent != result[axis] else int(extent != 1)
                for axis, extent in enumerate(shape, rank - len(shape))
            ]
            return lambda at: tuple(i * move for i, move in zip(at[len(at) - len(shape) :], moves, strict=True))

        return tuple(result), [reader(shape) for shape in shapes]

    def _meet(self, a: Size, b: Size) -> tuple[Size, bool]:
        a, b = self.symbols.resolved(a), self.symbols.resolved(b)
        if a == b or 1 in (a, b):
            return (b if a == 1 else a), False
        a_is_one, b_is_one, equal = sizes.eq(a, 1), sizes.eq(b, 1), sizes.eq(a, b)
        if a_is_one == b_is_one == 0:
            return self.same(a, b, "the sizes that it combines"), False
        legal = sizes.either(equal, sizes.either(a_is_one, b_is_one))
        self.require(legal, "the sizes that it combines to be equal, or one of them 1, but they are {} and {}", a, b)
        symbols = self.symbols
        likely = symbols.trusts_guesses if symbols.is_guess(equal) else symbols.hint(equal)
        if equal != 0 and likely and not symbols.general:
            symbols.has_trusted_a_guess |= symbols.is_guess(equal)
            self.assume(equal, "{} and {} to be equal", a, b)
            # What later nodes need of the result must be checked after this, and so not among the inputs' shapes.
            if late := [size for size in (a, b) if not symbols.from_inputs(size) and 0 not in (a_is_one, b_is_one)]:
                return late[0], False
            return self._unify(a, b), False
        return (a if a_is_one == 0 else b if b_is_one == 0 else self.dim(sizes.choose(a_is_one, b, a))), True


def _decode(value: Size, dtype: DType) -> Scalar:
    if dtype.is_float:
        return scalars.bitcast(scalars.of_size(value), F64).to(dtype)
    return scalars.of_size(value, dtype) if dtype is not BOOL else scalars.of_size(1 - sizes.eq(value, 0), BOOL)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"its axis {axis} is out of range for rank {rank}")
    return axis % rank


def replaced(items: Sequence[Size], axis: int, *values: Size) -> Shape:
    """The indices or shape with the entry at `axis` replaced by any number of others."""
    return (*items[:axis], *values, *items[axis + 1 :])
