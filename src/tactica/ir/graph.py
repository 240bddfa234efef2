"""A list of operations, which keeps producers and users true while it is edited."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tactica.ir.contractions import Contraction
from tactica.ir.ops import Op, Return
from tactica.ir.tensors import Tensor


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

    def all_ops(self) -> Iterator[Op]:
        """Its operations, and those of every block inside it."""
        return (op for block in self.nested() for op in block.ops)
