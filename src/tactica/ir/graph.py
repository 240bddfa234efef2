"""Tensors, the few primitives that produce them, and graphs of those."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import DType
from tactica.ir.primitives import Operation
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.weights import is_foldable

_numbering = threading.local()


def restart_numbering() -> None:
    """Number tensors and variables from zero, so that a build does not depend on those before it."""
    _numbering.counter = itertools.count()


def next_number() -> int:
    if not hasattr(_numbering, "counter"):
        restart_numbering()
    return next(_numbering.counter)


def variables(shape: Sequence[Size]) -> Shape:
    """New loop variables that range over a shape."""
    return tuple(sizes.index(f"i{next_number()}", extent) for extent in shape)


class Phase(IntEnum):
    """When a tensor is computed: once at load, once for each shape, or in every run."""

    WEIGHTS = 0
    SHAPE = 1
    RUN = 2


@dataclass(frozen=True)
class Place:
    """Part of another tensor's memory, from `start` on one axis."""

    whole: Tensor
    axis: int = 0
    start: Size = 0


@dataclass(eq=False, repr=False)
class Tensor:
    """A value of the graph. The importer gives its type and shape, and the passes decide how it lies in memory."""

    dtype: DType
    shape: Shape
    name: str = ""
    """Its name in the model, if it has one."""
    data: np.ndarray[Any, Any] | None = None
    """The value of a constant."""
    order: int = field(default_factory=next_number)

    producer: Op | None = field(default=None, init=False)
    """The operation that computes it. See `Graph.editing`."""
    _users: dict[Op, None] = field(default_factory=dict, init=False)
    phase: Phase = field(default=Phase.RUN, init=False)
    storage: DType | None = field(default=None, init=False)
    """The type of its elements in memory, where a pass has chosen one."""
    inner_axis: int | None = field(default=None, init=False)
    """The axis that is contiguous in memory, where a pass has chosen one. The others keep their order."""
    place: Place | None = field(default=None, init=False)
    """Where it lies, if it has no memory of its own."""
    is_stored: bool = field(default=False, init=False)
    """Whether something needs it in memory, so that it cannot be fused away."""
    is_plain: bool = field(default=False, init=False)
    """Whether it must be in memory, row-major and in its own type, as the host and primitives expect."""

    def __post_init__(self) -> None:
        if self.data is not None:
            self.phase = Phase.WEIGHTS

    def __repr__(self) -> str:
        return f"t{self.order}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def users(self) -> list[Op]:
        """The operations that read it, with the graph's `Return` if it is an output. See `Graph.editing`."""
        return list(self._users)

    @property
    def whole(self) -> Tensor:
        """The tensor whose memory holds this one."""
        return self.place.whole if self.place else self

    @property
    def stored_as(self) -> DType:
        return self.whole.storage or self.dtype

    @property
    def axis_order(self) -> list[int]:
        """Its axes from the outermost in memory to the innermost."""
        inner = self.whole.inner_axis
        return sorted(range(self.rank), key=lambda axis: axis == inner)

    @property
    def strides(self) -> Shape:
        shape, order = list(self.shape), self.axis_order
        if self.rank and self.place:
            shape[self.place.axis] = self.whole.shape[self.place.axis]
        strides = sizes.contiguous_strides([shape[axis] for axis in order])
        return tuple(strides[order.index(axis)] for axis in range(self.rank))

    def address(self, indices: Sequence[Size]) -> Size:
        """The position of an element in the memory of `whole`."""
        strides, place = self.strides, self.place
        return sizes.dot(indices, strides) + (place.start * strides[place.axis] if place and strides else 0)

    def __getitem__(self, indices: Size | Sequence[Size]) -> Scalar:
        return self.masked(indices if isinstance(indices, Sequence) else (indices,), 1)

    def masked(self, indices: Sequence[Size], mask: Size) -> Scalar:
        """The element at `indices` where the condition `mask` holds, else zero."""
        if len(indices) != self.rank:
            raise ValueError(f"it needs a tensor of rank {len(indices)}, but got one of shape {list(self.shape)}")
        if self.data is not None and is_foldable(self.data):
            return scalars.select(mask, scalars.const(self.data.item(), self.dtype), 0)
        return scalars.load(self, indices, 0 if 0 in self.shape else mask)


_LABELS = frozenset({"nodes", "main", "operand_storage"})
"""The fields of an operation that say nothing of what it reads and writes."""


@dataclass(eq=False, kw_only=True)
class Op:
    """An operation. To change one, assign to its fields: a list that is edited in place escapes `Graph.editing`."""

    outputs: list[Tensor]
    nodes: tuple[str, ...] = ()
    """The names of the model's nodes that it stands for."""
    main: str = ""
    """The one among them that does most of its work."""

    def __post_init__(self) -> None:
        self.main = self.main or next(iter(self.nodes), "")

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dict__
        links = fields.get("_links")
        if links is None or name in _LABELS or fields.get(name) is value:
            fields[name] = value
        else:
            links.graph._unlink(self)
            fields[name] = value
            links.graph._link(self)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def operands(self) -> list[Tensor]:
        """The tensors that it takes whole."""
        return []

    def bodies(self) -> list[Scalar]:
        """The scalar expressions that it evaluates."""
        return []

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        """Replace each of its bodies."""

    def blocks(self) -> list[Graph]:
        return []

    def inputs(self) -> list[Tensor]:
        """Every tensor that it reads, those that its blocks take from outside included."""
        links = self.__dict__.get("_links")
        return self.find_inputs() if links is None else links.inputs

    def find_inputs(self) -> list[Tensor]:
        loaded = [load.detail.source for load in scalars.loads(*self.bodies())]
        captured = [tensor for block in self.blocks() for tensor in block.captures()]
        return list(dict.fromkeys([*self.operands(), *loaded, *captured]))


@dataclass(eq=False, kw_only=True)
class LoopNest(Op):
    """output[variables] = body"""

    variables: Shape
    body: Scalar
    extra_outputs: tuple[tuple[Shape, Scalar], ...] = ()
    """Where it stores what in each further output. Only the last pass makes these."""
    softmax: tuple[Tensor, int] | None = None
    """The input and axis, where this is a softmax. It keeps that input alive until attention has been recognized."""
    concat: tuple[tuple[Tensor, ...], int] | None = None
    """The pieces and axis, where this is a concatenation. A piece that was a view may no longer exist."""
    cache_write: tuple[Tensor, Tensor, Callable[[Size], Scalar]] | None = None
    """Where this puts new rows into a KV cache: the cache, the rows, and their start for each batch item."""

    def find_inputs(self) -> list[Tensor]:
        found = super().find_inputs()
        return [*found, self.softmax[0]] if self.softmax and self.softmax[0] not in found else found

    def bodies(self) -> list[Scalar]:
        return [self.body, *(value for _, value in self.extra_outputs)]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.body = change(self.body)
        if self.extra_outputs:
            self.extra_outputs = tuple((at, change(value)) for at, value in self.extra_outputs)

    @property
    def is_view(self) -> bool:
        """Whether it only renames the elements of another tensor."""
        return self.body.op == "load" and self.body.detail.mask == 1 and not self.body.children

    def at(self, indices: Sequence[Size], mask: Size = 1) -> Scalar:
        """What a load from its output gives."""
        value = rewrite.Rewriter(rewrite.binding(self.variables, indices), mask=mask).scalar(self.body)
        return scalars.select(mask, value, 0)


def loop(shape: Sequence[Size], body: Callable[..., Scalar], nodes: tuple[str, ...] = ()) -> LoopNest:
    indices = variables(shape)
    value = body(*indices)
    return LoopNest(outputs=[Tensor(value.dtype, tuple(shape))], nodes=nodes, variables=indices, body=value)


def expand(body: Scalar, wanted: Callable[[LoopNest], bool]) -> Scalar:
    """Replace the loads from wanted loops by those loops' bodies, one level deep."""
    producers = (load.detail.source.producer for load in scalars.loads(body))
    chosen = {op.output: op for op in dict.fromkeys(producers) if isinstance(op, LoopNest) and wanted(op)}

    def replace(load: Scalar) -> Scalar:
        source, indices, mask = load.detail
        return chosen[source].at(indices, mask) if source in chosen else load

    return rewrite.map_loads(body, replace) if chosen else body


def reduce(kind: str, extents: Sequence[Size], body: Callable[..., Scalar]) -> Scalar:
    """Combine `body(*indices)` over a box of indices with "add", "mul", "max" or "min"."""
    indices = variables(extents)
    value = body(*indices)
    for extent in extents:
        if sizes.hi(extent) <= 1:
            guarded = rewrite.Rewriter(mask=sizes.ge(extent, 1)).scalar(value) if extent != 1 else value
            value = scalars.select(sizes.ge(extent, 1), guarded, scalars.identity(kind, value.dtype))
    return scalars.reduce(kind, [i for i in indices if not isinstance(i, int)], value)


@dataclass(frozen=True)
class View:
    """A tensor of `shape` whose element at `variables` is another's at `indices`."""

    shape: Shape
    variables: Shape
    indices: Shape


@dataclass(eq=False, kw_only=True)
class Contraction(Op):
    """A GEMM, a convolution or attention. It computes `result` at each point of `variables`, and stores

    output[store_at] = epilogue
    """

    shape: Shape
    variables: Shape = ()
    store_at: Shape = ()
    store_mask: Size = 1
    """The condition under which a point is stored at all."""
    epilogue: Scalar = field(init=False)
    views: dict[str, View] = field(default_factory=dict)
    """How it sees each operand, once `prepare_operands` has replaced those by the stored tensors behind them."""
    operand_storage: DType | None = None
    """The type in which its kernel reads the operands, where a pass has chosen one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.variables = self.store_at = variables(self.shape)
        self.epilogue = self.result = scalars.operand("result", self.output.dtype)

    operand_names: ClassVar[tuple[str, ...]] = ("a", "b")

    def operands(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.operand_names]

    @property
    def operand_type(self) -> DType:
        return self.operand_storage or self.operands()[0].dtype

    def bodies(self) -> list[Scalar]:
        return [self.epilogue]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.epilogue = change(self.epilogue)


ROW_STATISTICS = MEAN, VARIANCE, MEAN_SQUARE = "row_mean", "row_variance", "row_mean_square"


@dataclass(eq=False, kw_only=True)
class MatMul(Contraction):
    """result[*batch, m, n] = sum over k of a[*batch, m, k] * b[*batch, n, k]"""

    a: Tensor
    b: Tensor
    is_paired: bool = False
    """Whether it stores only at even columns, where the epilogue also has the next one's result, as `odd`."""
    row_outputs: tuple[Scalar, ...] = ()
    """What it stores for each row in its further outputs. These and the epilogue may use the ROW_STATISTICS of `a`."""


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. `pads` come before the data; the output's shape decides the rest."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape

    def positions(self, outputs: Sequence[Size], taps: Sequence[Size]) -> Shape:
        parts = zip(outputs, taps, self.strides, self.dilations, self.pads, strict=True)
        return tuple(o * stride + tap * dilation - pad for o, tap, stride, dilation, pad in parts)


@dataclass(eq=False, kw_only=True)
class Conv(Contraction):
    """A convolution with zero padding and no bias, of a[batch, channel, *space] with b[filter, channel, *taps]."""

    a: Tensor
    b: Tensor
    window: Window
    groups: int = 1


QUERY_GROUP = 64


class KeyRanges(NamedTuple):
    """For a query, the same all through each QUERY_GROUP of them.

    Its scores are -inf outside `begin` to `end`, and `scale` times the product from `plain_begin` to `plain_end`.
    """

    begin: Scalar
    end: Scalar
    plain_begin: Scalar
    plain_end: Scalar


@dataclass(eq=False, kw_only=True)
class Attention(Contraction):
    """result[*batch, i, d] = sum over j of softmax_j(score) * v[*batch, j, d]

    `score` is computed from `product`, the dot product of q[*batch, i] and k[*batch, j], where j is `key`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    key: Size
    score: Scalar
    zero_nans: bool
    """Whether a row with no finite score gives zeros, not NaN."""
    scale: float | None = None
    """The positive number that `score` is the product times: at every key, or with `key_ranges` at the plain ones."""
    key_ranges: KeyRanges | None = None
    """What `score` implies for a kernel that skips keys."""
    operand_names = ("q", "k", "v")

    def bodies(self) -> list[Scalar]:
        return [self.epilogue, self.score, *(self.key_ranges or ())]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.epilogue, self.score = change(self.epilogue), change(self.score)
        if self.key_ranges:
            self.key_ranges = KeyRanges(*map(change, self.key_ranges))


@dataclass(eq=False, kw_only=True)
class Scatter(Op):
    """A copy of `base`, in which output[targets] is replaced by, or combined with, `value` at each point.

    Points that differ in `parallel` never meet. Those that differ only in `serial` are applied in order.
    """

    base: Tensor
    extents: Shape
    parallel: Shape
    serial: Shape
    targets: list[Scalar]
    value: Scalar
    mask: Scalar
    combine: str | None

    def operands(self) -> list[Tensor]:
        return [self.base]

    def bodies(self) -> list[Scalar]:
        return [self.value, self.mask, *self.targets]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.value, self.mask, *self.targets = map(change, self.bodies())


@dataclass(eq=False, kw_only=True)
class LoopGroup(Op):
    """Loops of one output each, with no reduction and no order, that share a kernel. Only the last pass makes these."""

    members: list[LoopNest | Scatter]

    def operands(self) -> list[Tensor]:
        return [tensor for member in self.members for tensor in member.find_inputs()]


@dataclass(eq=False, kw_only=True)
class Join(Op):
    """A concatenation whose pieces were written in place, which leaves nothing to do."""

    pieces: list[Tensor]

    def operands(self) -> list[Tensor]:
        return self.pieces


@dataclass(eq=False, kw_only=True)
class Primitive(Op):
    """Work that no loop can express, from plain arrays to plain arrays. `ir.primitives` has the operations."""

    operation: Operation
    arguments: list[Tensor]

    def operands(self) -> list[Tensor]:
        return self.arguments


@dataclass(eq=False, kw_only=True)
class Control(Op):
    """A step that the host takes. It ends a segment."""


@dataclass(eq=False, kw_only=True)
class Read(Control):
    """Give symbols the values of a small integer tensor."""

    source: Tensor
    symbols: Shape

    def operands(self) -> list[Tensor]:
        return [self.source]


@dataclass(eq=False, kw_only=True)
class Require(Op):
    """Refuse to go on unless the condition holds."""

    constraint: Any


@dataclass(eq=False, kw_only=True)
class If(Control):
    """The outputs are those of one branch. Dims on which the branches disagree are new symbols."""

    condition: Size
    then: Graph
    otherwise: Graph

    def blocks(self) -> list[Graph]:
        return [self.then, self.otherwise]


@dataclass(eq=False, kw_only=True)
class While(Control):
    """Run `body` until `counter` reaches `limit` or `going` is 0.

    The body takes the carried tensors, and gives their next values followed by one row of each stacked output.
    `going` starts as `going_first`, and is `going_next` after each trip. The outputs are the last carried
    values and then the stacks; after the loop `counter` is the number of trips.
    """

    initial: list[Tensor]
    body: Graph
    counter: Size
    limit: Size
    going_first: Size
    going_next: Size

    def operands(self) -> list[Tensor]:
        return self.initial

    def blocks(self) -> list[Graph]:
        return [self.body]


@dataclass(eq=False, kw_only=True)
class HostCall(Control):
    """Call a Python function with NumPy arrays or objects. Output dims that are new symbols take its results' sizes.

    `function` names an entry of `runtime.host`, and `payload` is its JSON-serializable description of the work.
    """

    function: str
    payload: Any
    arguments: list[Tensor]

    def operands(self) -> list[Tensor]:
        return self.arguments


@dataclass(eq=False, kw_only=True)
class Return(Op):
    """The user of a graph's outputs, so that no pass takes another reader for the only one. It is in no `ops`."""

    values: list[Tensor]

    def operands(self) -> list[Tensor]:
        return self.values


@dataclass(frozen=True)
class _Links:
    graph: Graph
    inputs: list[Tensor]


class Graph:
    """Operations in an order in which they can run."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self._ops: list[Op] = []
        self._return = Return(outputs=[], values=[])
        self._is_editing = False
        self.edits = 0
        """Grows whenever an operation is added, removed or changed during `editing`."""

    @property
    def outputs(self) -> Sequence[Tensor]:
        return self._return.values

    @outputs.setter
    def outputs(self, tensors: Sequence[Tensor]) -> None:
        self._return.values = list(tensors)

    @property
    def ops(self) -> Sequence[Op]:
        return self._ops

    @ops.setter
    def ops(self, ops: Sequence[Op]) -> None:
        before, self._ops = self._ops, list(ops)
        if self._is_editing:
            kept = set(self._ops)
            for op in before:
                if op not in kept:
                    self._unlink(op)
            for op in self._ops:
                if "_links" not in op.__dict__:
                    self._link(op)

    def append(self, op: Op) -> None:
        self._ops.append(op)
        if self._is_editing:
            self._link(op)

    def replace(self, replacements: Mapping[Op, Iterable[Op]]) -> None:
        """Put any number of operations, which may include itself, in the place of each of these."""
        self.ops = [new for op in self._ops for new in replacements.get(op, (op,))]

    def insert_before(self, additions: Mapping[Op, Iterable[Op]]) -> None:
        self.replace({op: (*added, op) for op, added in additions.items()})

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Keep each tensor's `producer` and `users` true of this graph's operations, through every change.

        They are cleared afterwards. The passes of a block thus see what it captures as inputs, and cannot reach into
        the finished graph around it.
        """
        self._is_editing = True
        for op in (*self._ops, self._return):
            self._link(op)
        try:
            yield
        finally:
            self._is_editing = False
            for op in (*self._ops, self._return):
                self._unlink(op)

    def _link(self, op: Op) -> None:
        self.edits += 1
        links = op.__dict__["_links"] = _Links(self, op.find_inputs())
        for tensor in links.inputs:
            tensor._users[op] = None
        for tensor in op.outputs:
            tensor.producer = op

    def _unlink(self, op: Op) -> None:
        self.edits += 1
        for tensor in op.__dict__.pop("_links").inputs:
            del tensor._users[op]
        for tensor in op.outputs:
            if tensor.producer is op:  # Another operation may have taken the tensor over.
                tensor.producer = None

    def captures(self) -> list[Tensor]:
        """The constants and outer tensors that it reads."""
        own = {*self.inputs, *(tensor for op in self.ops for tensor in op.outputs)}
        read = [*(tensor for op in self.ops for tensor in op.inputs()), *self.outputs]
        return [tensor for tensor in dict.fromkeys(read) if tensor not in own]

    def contractions(self) -> list[Contraction]:
        return [op for op in self.ops if isinstance(op, Contraction)]

    def nested(self) -> Iterator[Graph]:
        """Itself and every block inside it, the outer ones first."""
        yield self
        for op in self.ops:
            for block in op.blocks():
                yield from block.nested()
