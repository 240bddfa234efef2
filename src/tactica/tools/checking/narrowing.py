"""Finds where a fault begins, and the least of the model that still shows it.

Making every tensor an output would undo the fusions that may be at fault, so it bisects instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tactica.ir.interface import MAX_VALUES
from tactica.onnx_model import graphs
from tactica.report import Progress

from ..comparing import Refused
from .trials import Case, Outcome, Trials

_MOST_TRIED_SINGLY = 64


@dataclass(frozen=True)
class Departure:
    node: str
    operator: str
    detail: str


def _with_outputs(case: Case, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Case:
    return case.narrowed(graphs.part(case.model, nodes, outputs))


class Narrowing:
    """Each step keeps a smaller `case` only once it has seen the fault in it."""

    def __init__(self, trials: Trials, case: Case, outcome: Outcome, progress: Progress | None) -> None:
        self._trials, self._progress = trials, progress or (lambda stage, done, total: None)
        self.case, self.outcome = case, outcome

    def _keeps(self, case: Case) -> bool:
        outcome = self._trials.shows(case, self.outcome.kind)
        if outcome is None:
            return False
        self.case, self.outcome = case, outcome
        return True

    def _nodes(self) -> list[onnx.NodeProto]:
        return graphs.in_order(self.case.model.graph.node, graphs.output_names(self.case.model))

    def first_departure(self) -> Departure | None:
        """The node with which the start of the model goes from right to wrong."""
        whole, nodes, outputs = self.case, self._nodes(), graphs.output_names(self.case.model)
        right, wrong, total = 0, len(nodes), max(len(nodes) - 1, 1).bit_length()
        while wrong - right > 1:
            self._progress("Finding the first node that departs", total - (wrong - right - 1).bit_length(), total)
            count = (right + wrong) // 2
            start = _with_outputs(whole, nodes[:count], graphs.frontier(nodes[:count], nodes[count:], outputs))
            right, wrong = (right, count) if self._keeps(start) else (count, wrong)
        if not nodes:
            return None
        node = nodes[wrong - 1]
        return Departure(graphs.label(node), graphs.operator(node), self.outcome.detail)

    def reduce(self) -> None:
        """Call it after `first_departure`, which drops the end of the model."""
        self._fewer_outputs()
        whole, nodes = self.case, self._nodes()
        gone, kept, total = 0, len(nodes), len(nodes).bit_length()
        while kept - gone > 1:
            self._progress("Dropping the nodes before it", total - (kept - gone).bit_length(), total)
            count = (gone + kept) // 2
            dropped = any(map(self._keeps, self._without(whole, nodes[:count], nodes[count:])))
            gone, kept = (count, kept) if dropped else (gone, count)
        candidates = [node.output[:] for node in reversed(self._nodes()[:-1])][:_MOST_TRIED_SINGLY]
        for done, results in enumerate(candidates):
            self._progress("Dropping nodes one by one", done, len(candidates))
            nodes = self._nodes()
            if len(others := [node for node in nodes if node.output != results]) < len(nodes):
                any(map(self._keeps, self._without(self.case, [n for n in nodes if n.output == results], others)))
        self._type_outputs()

    def _fewer_outputs(self) -> None:
        nodes, outputs = self._nodes(), graphs.output_names(self.case.model)
        suspects = [one.output for one in self.outcome.departing] or outputs[::-1]
        if len(outputs) > 1:
            any(self._keeps(_with_outputs(self.case, nodes, [name])) for name in suspects[:4])

    def _without(self, case: Case, dropped: Sequence[onnx.NodeProto], kept: Sequence[onnx.NodeProto]) -> Iterator[Case]:
        """What the dropped nodes made is fed in instead: at fixed shapes, and then at dynamic ones."""
        made = {name for node in kept for name in node.output}
        outputs = [name for name in graphs.output_names(case.model) if name in made]
        cut = graphs.frontier(dropped, graphs.in_order(kept, outputs), ())
        try:
            values = self._trials.values(_with_outputs(case, case.model.graph.node, cut)) if cut else {}
        except Refused:
            return
        if not all(isinstance(value, (np.ndarray, np.generic)) for value in values.values()):
            return
        fed = {value.name for value in graphs.real_inputs(case.model.graph)}
        varying = graphs.downstream(graphs.in_order(case.model.graph.node), lambda n: bool(fed & {*graphs.reads(n)}))
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in values.items()}
        # A few integers are nearly always a shape or axes.
        fixed = {n for n, a in arrays.items() if n not in varying or (a.dtype == np.int64 and a.size <= MAX_VALUES)}
        weights = [numpy_helper.from_array(arrays.pop(name), name) for name in cut if name in fixed]
        shapes = (graphs.declared_shape(value) or () for value in case.model.graph.input)
        has_dynamic = any(isinstance(dim, str) for shape in shapes for dim in shape)
        for dynamic in (False, True)[: 1 + (has_dynamic and bool(arrays))]:
            dims = {name: [None if dynamic and n > 1 else n for n in a.shape] for name, a in arrays.items()}
            inputs = [graphs.value_info(name, a.dtype, dims[name]) for name, a in arrays.items()]
            yield case.narrowed(graphs.part(case.model, kept, outputs, inputs, weights), arrays)

    def _type_outputs(self) -> None:
        """ONNX's checker wants a type and a rank for each."""
        values = self._trials.values(self.case)
        self.case = _with_outputs(self.case, self.case.model.graph.node, list(values))
        for declared in self.case.model.graph.output:
            if isinstance(array := values[declared.name], (np.ndarray, np.generic)):
                declared.CopyFrom(graphs.value_info(declared.name, array.dtype, [None] * array.ndim))
