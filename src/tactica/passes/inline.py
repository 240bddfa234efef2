"""Decides which loops are stored, and computes the others inside the kernels that read them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tactica.ir import index_maps, rewrite, scalars, sizes
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op, Scatter
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .anchors import find_anchors
from .context import Context

_MAX_KERNEL_NODES = 600
_MAX_DEPTH = 40
_CHEAP = 12
_TRIVIAL = 2
_MAX_ROW_PASSES = 4
_MAX_MASKED_WASTE = 8
_SPARSE = 0.25
_MAX_GROUP, _LEAST_RUN, _LAUNCH_BOUND = 1 << 15, 8, 1 << 20
_COSTS = {"const": 0, "size": 0, "load": 0, "cast": 0, "reduce": 1000, "div": 4}
_SIMPLE = {"add", "sub", "mul", "neg", "abs", "max", "min", "lt", "le", "eq", "select", "and", "or", "xor", "not"}


@dataclass(eq=False)
class _Kernel:
    op: Op
    nodes: int
    absorbed: list[LoopNest] = field(default_factory=list)
    rows: set[frozenset[sizes.Atom]] = field(default_factory=set)
    """For each of its reductions, the kernel's variables that the reduction depends on."""


def _cost(body: Scalar) -> int:
    return sum(_COSTS.get(node.op, 1 if node.op in _SIMPLE else 16) for node in scalars.walk(body) if node.varying)


def _reduced_rows(op: Op, *bodies: Scalar) -> set[frozenset[sizes.Atom]]:
    if not isinstance(op, LoopNest):
        return set()
    own = sizes.free_in(op.variables)
    return {node.free & own for node in scalars.walk(*bodies, into=lambda node: node.reduces) if node.op == "reduce"}


def _needs_no_mask(load: Scalar) -> bool:
    source, indices, _ = load.detail
    return not load.children and all(map(sizes.within, indices, source.shape))


def _distinct(loads: list[Scalar]) -> list[Scalar]:
    return list({load.detail.indices if _needs_no_mask(load) else load: load for load in loads}.values())


class _Inliner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._hint, self._is_for_gpu = context.hint, context.tensor_cores
        self._limit = _MAX_KERNEL_NODES if context.fuse else 0
        self._anchors = find_anchors(graph)
        self._row_lengths = _row_lengths(graph)
        self._uses: dict[Tensor, dict[tuple[_Kernel, Scalar], int]] = {}
        """For each tensor, the kernels that load it, how, and below how many inlined loops."""
        self._inlined: dict[Tensor, LoopNest] = {}
        self._read_alike: set[Tensor] = set()
        """The tensors with reads that differ only in their masks, and can share their work without them."""
        self._bodies: dict[Scalar, Scalar] = {}
        self._final = rewrite.Rewriter(on_load=self._resolve)

    def run(self, ops: Sequence[Op]) -> list[Op]:
        kernels = []
        for op in reversed(ops):
            if isinstance(op, LoopNest) and self._should_inline(op):
                self._inlined[op.output] = op
                for (kernel, load), depth in self._uses[op.output].items():
                    kernel.absorbed.append(op)
                    self._note(kernel, [self._body(load)], depth + 1)
            else:
                kernels.append(_Kernel(op, 0))
                self._note(kernels[-1], op.bodies(), 0)
        for kernel in kernels:
            names = (name for loop in reversed(kernel.absorbed) for name in loop.nodes)
            kernel.op.nodes = tuple(dict.fromkeys((*names, *kernel.op.nodes)))
            if kernel.absorbed:
                kernel.op.map_bodies(self._final.scalar)
        return [kernel.op for kernel in reversed(kernels)]

    def _body(self, load: Scalar) -> Scalar:
        if load not in self._bodies:
            source, indices, mask = load.detail
            if source in self._read_alike and _needs_no_mask(load):
                self._bodies[load] = scalars.select(mask, self._inlined[source].at(indices), 0)
            else:
                self._bodies[load] = self._inlined[source].at(indices, mask)
        return self._bodies[load]

    def _resolve(self, load: Scalar) -> Scalar:
        return self._final.scalar(self._body(load)) if load.detail.source in self._inlined else load

    def _note(self, kernel: _Kernel, bodies: list[Scalar], depth: int) -> None:
        kernel.rows |= _reduced_rows(kernel.op, *bodies)
        for node in scalars.walk(*bodies):
            kernel.nodes += 1
            if node.op == "load":
                uses = self._uses.setdefault(node.detail.source, {})
                uses[kernel, node] = max(depth, uses.get((kernel, node), 0))

    def _should_inline(self, loop: LoopNest) -> bool:
        tensor = loop.output
        uses = self._uses.get(tensor)
        if not uses or tensor.is_plain or tensor.is_stored:
            return False
        kernels = {kernel for kernel, _ in uses}
        growth = len(scalars.walk(loop.body)) * len(uses)
        if max(uses.values()) >= _MAX_DEPTH or any(kernel.nodes + growth > self._limit for kernel in kernels):
            return False
        if any(load.depth > sizes.MAX_DEPTH for _, load in uses):
            return False
        cost, loads = _cost(loop.body), scalars.loads(loop.body)
        if not loads and cost <= _CHEAP:
            return True
        earlier = any(tensor.phase < kernel.op.output.phase for kernel in kernels)
        if earlier and (tensor.phase is Phase.WEIGHTS or cost > _TRIVIAL):
            return False
        anchor = self._anchors.get(tensor)
        if anchor is not None and not self._has_stored_source(loop, anchor):
            only = next(iter(kernels)).op
            return len(kernels) == 1 and isinstance(only, LoopNest) and self._anchors.get(only.output) is anchor
        if (len(loads) == 1 or self._is_centring(loads, uses)) and cost <= _TRIVIAL and tensor not in self._row_lengths:
            return True
        (kernel, *others), reads = kernels, _distinct([load for _, load in uses])
        if others or not isinstance(kernel.op, (LoopNest, Scatter)):
            return False
        if len(reads) < len(uses):
            self._read_alike.add(tensor)
        if tensor in self._row_lengths:
            if len(reads) > 1 or not self._is_row_statistic(tensor, kernel.op, reads[0]):
                return False
            # A kernel has one kind of row, so it would repeat a reduction over larger ones for each of them.
            return not kernel.rows or _reduced_rows(kernel.op, loop.at(reads[0].detail.indices)) <= kernel.rows
        repeats = [self._evaluations(kernel.op, load) / max(self._hint(tensor.numel), 1) for load in reads]
        is_piece = len(reads) == 1 and reads[0].detail.mask != 1 and not self._in_reduction(kernel.op, reads[0])
        if is_piece and (repeats[0] <= _MAX_MASKED_WASTE or cost <= _CHEAP):
            return True
        if sum(repeats) <= _SPARSE:  # The kernel samples it, and so computes far less than storing it would.
            return True
        # The passes of a norm over its row share their loads, so they count as one.
        passes = sum(self._in_reduction(kernel.op, load) for load in reads)
        return (
            max(repeats) <= 1
            and passes < _MAX_ROW_PASSES
            and (len(reads) - passes <= 1 or cost <= _CHEAP // len(reads))
        )

    def _is_centring(self, loads: list[Scalar], uses: Iterable[tuple[_Kernel, Scalar]]) -> bool:
        """Whether it shifts a tensor by a statistic on the way to the next statistic, as a variance needs."""
        if len(loads) != 2 or any(not isinstance(kernel.op, LoopNest) for kernel, _ in uses):
            return False
        small, large = sorted((load.detail.source for load in loads), key=lambda tensor: self._hint(tensor.numel))
        is_broadcast = small in self._row_lengths and self._hint(small.numel) < self._hint(large.numel)
        return is_broadcast and any(self._in_reduction(kernel.op, load) for kernel, load in uses)

    def _has_stored_source(self, loop: LoopNest, anchor: Contraction) -> bool:
        """Whether what it reads of the anchor's result is stored for others, so that it is no epilogue after all."""

        def is_epilogue(op: Op) -> bool:
            return isinstance(op, LoopNest) and self._anchors.get(op.output) is anchor

        sources = (tensor for tensor in loop.inputs() if self._anchors.get(tensor) is anchor)
        return all(source.is_stored or not all(map(is_epilogue, source.users)) for source in sources)

    def _in_reduction(self, op: Op, load: Scalar) -> bool:
        assert isinstance(op, (LoopNest, Scatter))
        return any(atom.kind == "index" for atom in load.free - sizes.free_in(op.variables))

    def _evaluations(self, op: LoopNest | Scatter, load: Scalar) -> int:
        own = () if self._in_reduction(op, load) else sizes.free_in(op.variables)
        used = {atom for atom in load.free if atom.kind == "index"}.union(own)
        return math.prod(self._hint(atom.args[1]) for atom in used)

    def _is_row_statistic(self, tensor: Tensor, op: Op, load: Scalar) -> bool:
        """Whether the kernel is one that could compute the reduction once for each of its rows."""
        if not isinstance(op, LoopNest) or load.detail.mask != 1 or load.children or self._in_reduction(op, load):
            return False
        variables = [op.variables[axis] for axis in op.output.axis_order if not isinstance(op.variables[axis], int)]
        split = index_maps.split_variables(variables, load.detail.indices)
        across = [variable for variable in split.variables if sizes.free(variable) - sizes.free_in(split.indices)]
        width = sizes.product(map(sizes.extent_of, across))
        if tensor.numel * width != op.output.numel:
            return False
        if width == 1:
            return True
        if width != self._row_lengths[tensor] or split.variables[-1] not in across:
            return False
        return len(split.variables) == len(variables) or self._suits_a_block(width, across[-1], op.output)

    def _suits_a_block(self, width: Size, run: Size, output: Tensor) -> bool:
        """Whether a block's registers hold a group of a GroupNorm, and its short runs cost less than more launches."""
        is_coalesced = self._hint(sizes.extent_of(run)) >= _LEAST_RUN or self._hint(output.numel) <= _LAUNCH_BOUND
        return self._is_for_gpu and self._hint(width) <= _MAX_GROUP and is_coalesced


def _row_lengths(graph: Graph) -> dict[Tensor, Size]:
    """The length of the reduction behind each tensor that is one, or an elementwise function of one."""
    lengths: dict[Tensor, Size] = {}
    for op in graph.ops:
        if isinstance(op, LoopNest):
            nodes = scalars.walk(op.body)
            own = [sizes.product(map(sizes.extent_of, node.detail.variables)) for node in nodes if node.op == "reduce"]
            # What several loops read is stored, so nothing is left of its reduction for them.
            sources = (t for t in op.inputs() if t in lengths and len(t.users) == 1)
            inherited = [lengths[t] for t in sources if t.numel == op.output.numel]
            if own or inherited:
                lengths[op.output] = (own or inherited)[-1]
    return lengths


def inline_loops(graph: Graph, context: Context) -> None:
    """Inline a loop wherever that saves memory traffic and repeats little work."""
    graph.ops = _Inliner(graph, context).run(graph.ops)
