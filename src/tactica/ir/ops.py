"""The operations that a graph holds. Those for tensor cores are in `contractions` and `recurrence`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tactica.ir import rewrite, scalars
from tactica.ir.primitives import Operation
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

if TYPE_CHECKING:
    from tactica.ir.graph import Graph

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

    operand_names: ClassVar[tuple[str, ...]] = ()
    """The fields that hold what it takes whole: each a tensor or a list of them."""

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
        held = (getattr(self, name) for name in self.operand_names)
        return [tensor for one in held for tensor in (one if isinstance(one, list) else [one])]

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
    operand_names = ("base",)

    @property
    def variables(self) -> Shape:
        return *self.parallel, *self.serial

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
    operand_names = ("pieces",)


@dataclass(eq=False, kw_only=True)
class Primitive(Op):
    """Work that no loop can express, from plain arrays to plain arrays. `ir.primitives` has the operations."""

    operation: Operation
    arguments: list[Tensor]
    operand_names = ("arguments",)


@dataclass(eq=False, kw_only=True)
class Control(Op):
    """A step that the host takes. It ends a segment."""


@dataclass(eq=False, kw_only=True)
class Read(Control):
    """Give symbols the values of a small integer tensor."""

    source: Tensor
    symbols: Shape
    capacity: Size | None = None
    """Where it reads one count, the most that this can be."""
    operand_names = ("source",)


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
    operand_names = ("initial",)

    def blocks(self) -> list[Graph]:
        return [self.body]


@dataclass(eq=False, kw_only=True)
class HostCall(Control):
    """Call a Python function with NumPy arrays or objects. Output dims that are new symbols take its results' sizes.

    `function` names a module of `tactica.host`, and `payload` is its JSON-serializable description of the work.
    """

    function: str
    payload: Any
    arguments: list[Tensor]
    operand_names = ("arguments",)


@dataclass(eq=False, kw_only=True)
class Return(Op):
    """The user of a graph's outputs, so that no pass takes another reader for the only one. It is in no `ops`."""

    values: list[Tensor]
    operand_names = ("values",)
