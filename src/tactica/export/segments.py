"""The segments and the control flow of one plan, as tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tactica.errors import ModelError
from tactica.ir import constraints, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.sizes import Size
from tactica.plan.plan import GENERIC, Block, Branch, Item, Plan, ReadCounts, ReadSizes, Repeat, Segment, Step, Tactic

from .c_source import CSource, record, row, text
from .formulas import Formula, Symbols, reader
from .launches import Launches
from .plans import without_libraries
from .weights import Placed

MAX_RANK = 16
"""TACTICA_MAX_RANK of the C header."""
_MARK = "\ud800"
"""Begins a placeholder in a message. No text from a model holds a lone high surrogate."""
_ONLY_ASSUMED = (
    " The model allows these inputs, but no exported plan does, and only Python can compile another."
    " Build with a profile whose min, opt or max they are, and export again."
)


@dataclass
class Shared:
    """What the plans of a model number together."""

    source: CSource
    launches: Launches
    inputs: Mapping[str, int]
    symbols: Symbols = field(default_factory=Symbols)
    values: list[str] = field(default_factory=list)
    segments: int = 0


class _Placeholders:
    """Stands in for the `Values` of a message that C fills in."""

    def __init__(self, size: Callable[[Size], int]) -> None:
        self._size = size

    def __call__(self, size: Size) -> object:
        return size if isinstance(size, int) else f"{_MARK}v{self._size(size)};"

    def all(self, sizes: Iterable[Size]) -> tuple[object, ...]:
        return tuple(map(self, sizes))


def check_rank(name: str, shape: Sequence[object]) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"the engine cannot be exported: {name!r} has {len(shape)} dims, and C takes {MAX_RANK}.")


class PlanTables:
    def __init__(self, plan: Plan, placed: Placed, shared: Shared) -> None:
        self._plan, self._placed, self._shared, self._source = plan, placed, shared, shared.source
        self._values: dict[int, int] = {}

    def dim(self, size: Size) -> str:
        if isinstance(size, int):
            return row("NULL", size, -1, True)
        formula = Formula(self._source, self._shared.symbols)
        formula(size)
        from_inputs = all(atom.args[0] in self._plan.origins for atom in sizes.free(size))
        return row(formula.finish(), 0, self._symbol(size), from_inputs)

    def _symbol(self, size: Size) -> int:
        return self._shared.symbols[symbol.args[0]] if (symbol := sizes.as_symbol(size)) else -1

    def value(self, number: int) -> int:
        """The number of a buffer among those that pass between items."""
        if number not in self._values:
            buffer = self._plan.buffers[number]
            check_rank(buffer.name, buffer.shape)
            shape = self._source.array("tr_dim", map(self.dim, buffer.shape))
            self._values[number] = len(self._shared.values)
            constant = self._placed.kept.get(number, -1)
            self._shared.values.append(row(text(repr(buffer.name)), buffer.dtype.itemsize, constant, shape))
        return self._values[number]

    def _each(self, buffers: Iterable[int]) -> str:
        return self._source.ints(map(self.value, buffers))

    def block(self, block: Block) -> str:
        items = self._source.array("tr_item", map(self._item, block.items))
        return row(self._each(block.inputs), self._each(block.outputs), items)

    def _item(self, item: Item) -> str:
        source = self._source
        if isinstance(item, Segment):
            return record(segment=self.segment(item))
        if isinstance(item, ReadSizes):
            return record(read=self._read(item.source, item.symbols))
        if isinstance(item, ReadCounts):
            return record(counts=self._counts(item))
        if isinstance(item, Branch):
            blocks = {"then": self.block(item.then), "otherwise": self.block(item.otherwise)}
            condition, outputs = self.dim(item.condition), self._each(item.outputs)
            return record(branch=source.pointer("tr_branch", condition=condition, outputs=outputs, **blocks))
        assert isinstance(item, Repeat)
        loop = source.pointer(
            "tr_loop",
            initial=self._each(item.initial),
            outputs=self._each(item.outputs),
            body=self.block(item.body),
            counter=self._symbol(item.counter),
            limit=self.dim(item.limit),
            going_first=self.dim(item.going_first),
            going_next=self.dim(item.going_next),
        )
        return record(loop=loop)

    def _read(self, buffer: int, symbols: Iterable[Size]) -> str:
        source = self._source
        read, found = reader(source, self._plan.buffers[buffer].dtype), source.ints(map(self._symbol, symbols))
        return source.pointer("tr_read_sizes", source=self.value(buffer), read=read, symbols=found)

    def _counts(self, read: ReadCounts) -> str:
        source, size = self._source, Formula(self._source, self._shared.symbols)
        return source.pointer(
            "tr_read_counts",
            read=self._read(read.source, (0, *read.symbols)),
            constraints=source.array("tr_constraint", (self._constraint(one, size) for one in read.constraints)),
            padded=self._each(read.padded),
            trimmed=source.array("tr_result", (self._result(number, size) for number in read.trimmed)),
            formula=size.finish(),
        )

    def _result(self, number: int, size: Formula) -> str:
        final, shape = self._plan.body.outputs, self._plan.buffers[number].shape
        return row(self.value(number), final.index(number) if number in final else -1, size.each(shape))

    def segment(self, segment: Segment) -> str:
        source, buffers = self._source, self._plan.buffers
        size = Formula(source, self._shared.symbols)

        def nbytes(number: int) -> int:
            return size(*buffers[number].shape, buffers[number].dtype.itemsize)

        results = [number for number in segment.results if number not in self._placed.kept]
        slots = {number: row("TR_STAGED", offset) for number, offset in self._placed.staged.items()}
        slots |= {number: row("TR_CONSTANT", offset) for number, offset in self._placed.kept.items()}
        slots |= {number: row("TR_ARENA", at) for at, (number, _, _) in enumerate(segment.lifetimes)}
        slots |= {number: row("TR_PER_SHAPE", at) for at, number in enumerate(segment.per_shape)}
        slots |= {number: row("TR_VALUE", self.value(number)) for number in (*segment.reads, *results)}
        tactics: dict[int, str] = {}
        steps = [self._step(step, slots, size, tactics) for step in (*segment.shape_steps, *segment.steps)]
        self._shared.segments += 1
        return source.pointer(
            "tr_segment",
            number=self._shared.segments - 1,
            shape_steps=len(segment.shape_steps),
            constraints=source.array("tr_constraint", (self._constraint(one, size) for one in segment.constraints)),
            steps=source.array("tr_step", steps),
            lifetimes=source.array("tr_lifetime", (row(nbytes(n), *life) for n, *life in segment.lifetimes)),
            per_shape=source.ints(map(nbytes, segment.per_shape)),
            reads=self._each(segment.reads),
            results=source.array("tr_result", (self._result(number, size) for number in results)),
            formula=size.finish(),
        )

    def _message(self, constraint: Constraint, position: Callable[[Size], int], inputs: Mapping[str, int]) -> str:
        values: Any = _Placeholders(position)
        shapes: Any = {name: [f"{_MARK}s{at};"] for name, at in inputs.items()}
        message = constraints.explain(constraint, values, self._plan.origins, shapes)
        message += _ONLY_ASSUMED * constraint.assumed
        return text(message.replace("%", "%%").replace(_MARK, "%"))

    def _constraint(self, constraint: Constraint, size: Formula) -> str:
        return row(size(constraint.condition), self._message(constraint, size, self._shared.inputs), constraint.assumed)

    def reported(self) -> str:
        """The messages of the constraints that kernels report, in which a size is a position among the subjects."""
        messages = (self._message(need, need.subjects.index, {}) for need in self._plan.reported)
        return self._source.array("char *const", messages)

    def _step(self, step: Step, slots: Mapping[int, str], size: Formula, tactics: dict[int, str]) -> str:
        """`tactics` remembers those that are written, since repeated layers share them."""
        node, usable = f"node {step.nodes[0]!r}" if step.nodes else "a step", without_libraries(step)
        for tactic in usable:
            if id(tactic) not in tactics:
                tactics[id(tactic)] = self._tactic(tactic, size, node)
        return row(
            text(node),
            size(step.flops),
            step.overlaps,
            self._source.array("tr_slot", (slots[number] for number in step.buffers)),
            self._source.array("tr_tactic *const", (tactics[id(tactic)] for tactic in usable)),
        )

    def _tactic(self, tactic: Tactic, size: Formula, node: str) -> str:
        launches = (self._shared.launches.launch(one, size, self._plan.blobs, node) for one in tactic.launches)
        return self._source.pointer(
            "tr_tactic",
            guard=size.each(tactic.guard),
            scratch=size.each(tactic.scratch),
            launches=self._source.array("tr_launch", launches),
            is_generic=tactic.family == GENERIC,
        )
