"""Writes a recurrent layer's cell into a kernel: the one around persistent.cuh, and the generic one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tactica.backends import c_operations as c
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import CUDA, Request, generic_for
from tactica.backends.cuda.mma.kernels import instruction
from tactica.backends.specs import LoopSpec, RecurrenceSpec, Scratch, Store
from tactica.backends.tactics import NAME, Candidate, Implementation, PendingLaunch, joined
from tactica.ir import recurrence, rewrite, scalars, sizes
from tactica.ir.dtypes import F32, U32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.plan.launches import CudaKernel

from .partitions import Partition, partitions

_TRIED = (2, 3, 4, 6, 10, 20)
"""How many partitions are offered, by effort."""
_GENERIC_THREADS = 512
_MAX_COUNT = 2**30
"""The persistent kernel counts steps, items and blocks in 32 bits."""


def _cell_at(spec: RecurrenceSpec, item: Size, state: str, product: str) -> rewrite.Rewriter:
    """Puts the cell at an item. `state` and `product` are the C for these operands, with {} for their numbers."""
    cell = spec.operation
    names = {recurrence.state(k): state.format(k) for k in range(len(cell.initial))}
    names |= {recurrence.product(k): product.format(k) for k in range(cell.gates)}
    operands = {operand: scalars.operand(name, F32) for operand, name in names.items()}
    return rewrite.Rewriter(rewrite.binding(cell.variables[2:3], [item]), replace=operands)


def _assign(emitter: CudaEmitter, cells: Sequence[rewrite.Rewriter], values: Sequence[Scalar]) -> None:
    """Give each cell's states these values, all at once."""
    pairs = [(cell.scalar(recurrence.state(k)), cell.scalar(x)) for cell in cells for k, x in enumerate(values)]
    texts = [emitter.let("float", text) for text in emitter.values([value for _, value in pairs])]
    for (state, _), text in zip(pairs, texts, strict=True):
        emitter.line(f"{state.detail} = {text};")


@generic_for(RecurrenceSpec)
def _block_per_item(spec: RecurrenceSpec, request: Request) -> Implementation:
    """A block takes one item of one direction, and reads all the weights again in every step."""
    layer, emitter = spec.operation, CudaEmitter(request.options, F32)
    (_, directions, batch, hidden), (step, direction, item, unit) = layer.shape, layer.variables
    cell = _cell_at(spec, item, "states[{}][unit]", "products[{}][unit]")

    def for_each_unit(write: Callable[[], None]) -> None:
        with emitter.scope(f"for (int unit = threadIdx.x; unit < {hidden}; unit += {_GENERIC_THREADS})"):
            emitter.define(unit, "unit")
            write()
        emitter.line("__syncthreads();")

    with emitter.scope(f'extern "C" __global__ __launch_bounds__({_GENERIC_THREADS}) void {NAME}(PARAMETERS)'):
        emitter.line(f"__shared__ float states[{len(layer.initial)}][{hidden}], products[{layer.gates}][{hidden}];")
        emitter.line(f"const int direction = blockIdx.x % {directions}, item = blockIdx.x / {directions};")
        emitter.line(
            f"const auto *weights = {emitter.buffer(spec.weights)} + direction * {layer.gates * hidden * hidden};"
        )
        emitter.define(direction, "direction")
        emitter.define(item, "item")
        emitter.line("wait_for_previous();")
        for_each_unit(partial(_assign, emitter, [cell], layer.initial))
        with emitter.loops((step,)):
            for multiplied, gates, updates in layer.stages:
                first, end = gates.start * hidden, gates.stop * hidden
                weight = c.decoded(spec.weights.dtype, f"weights[row * {hidden} + k]")
                with emitter.scope(f"for (int row = {first} + threadIdx.x / 32; row < {end}; row += blockDim.x / 32)"):
                    emitter.line("float sum[] = {0};")
                    with emitter.scope(f"for (int k = threadIdx.x % 32; k < {hidden}; k += 32)"):
                        emitter.line(f"sum[0] += {weight} * states[{multiplied}][k];")
                    emitter.line("across_threads<32, 1>(sum, nullptr, [](float a, float b) { return a + b; });")
                    emitter.line(f"if (threadIdx.x % 32 == 0) products[row / {hidden}][row % {hidden}] = sum[0];")
                emitter.line("__syncthreads();")
                for_each_unit(partial(_assign, emitter, [cell], updates))
            for_each_unit(partial(emitter.stores, [spec.stores[0].rewritten(cell)]))
        for_each_unit(partial(emitter.stores, [store.rewritten(cell) for store in spec.stores[1:]]))
    source, arguments = parts.source("recurrence", emitter, {}, [], [])
    overlaps = request.target.overlaps
    kernel = CudaKernel((directions * batch,), _GENERIC_THREADS, tuple(arguments), dependent_launch=overlaps)
    return Implementation((PendingLaunch(kernel, source),), emitter.guard)


class _Steps:
    """Writes what a block group does for one run of items, of which each thread with states keeps two."""

    def __init__(self, spec: RecurrenceSpec, emitter: CudaEmitter) -> None:
        self._spec, self._emitter, layer = spec, emitter, spec.operation
        self._step, self._steps = layer.variables[0], emitter.size(layer.shape[0])
        self._items = [sizes.index(f"item{i}", layer.shape[2]) for i in range(2)]
        self._cells = [
            _cell_at(spec, item, f"states[{{}}].{half}", f"products[{{}}].{half}")
            for item, half in zip(self._items, "xy", strict=True)
        ]
        loads = scalars.loads(*(cell.scalar(body) for cell in self._cells for body in layer.bodies()))
        self._steady = [load for load in loads if not sizes.free(self._step) & load.free]
        self._fetched = [load for load in loads if load not in self._steady]

    def _fetch(self, step: str) -> None:
        """Start the loads of a step, whose latency the step before it then hides."""
        emitter = self._emitter
        with emitter.scope(f"if (peers.has_states() && {step} < {self._steps})"):
            emitter.define(self._step, f"({step})")
            for at, load in enumerate(self._fetched):
                slot, (address,), mask = load.detail
                emitter.line(f"ahead{at} = {emitter.size(mask)} ? {emitter.buffer(slot)}[{emitter.size(address)}] : 0;")

    def _publish(self, stage: int) -> None:
        stages = self._spec.operation.stages
        state = f"states[{stages[stage % len(stages)].source}]"
        self._emitter.line(f"peers.publish({state}.x, {state}.y);")
        if self._spec.is_watched:
            self._emitter.report_overflow(f"overflowing_halves({state}.x, {state}.y)")

    def _store(self, stores: Sequence[Store]) -> None:
        _, _, batch, hidden = map(self._emitter.size, self._spec.operation.shape)
        for i, cell in enumerate(self._cells):
            inside = f"peers.unit < {hidden} && first_item + {i} < {batch}"
            self._emitter.stores([store.rewritten(cell) for store in stores], inside)

    def write(self) -> None:
        emitter, layer = self._emitter, self._spec.operation
        emitter.define(layer.variables[1], "direction")
        emitter.define(layer.variables[3], parts.clamped(emitter, "peers.unit", layer.shape[3], True))
        for i, item in enumerate(self._items):
            emitter.define(item, parts.clamped(emitter, f"first_item + {i}", layer.shape[2], True))
        emitter.line(f"float2 states[{len(layer.initial)}], products[{layer.gates}];")
        emitter.values(self._steady)
        kinds = [c.storage_type(load.detail.source.dtype) for load in self._fetched]
        for at, kind in enumerate(kinds):
            emitter.line(f"{kind} ahead{at} = 0;")
        self._fetch("0")
        _assign(emitter, self._cells, layer.initial)
        with emitter.scope("if (peers.has_states())"):
            self._publish(0)
        emitter.line("#pragma unroll 1")
        with emitter.scope(f"for (int step = 0; step < {self._steps}; ++step)"):
            now = [emitter.let(kind, f"ahead{at}") for at, kind in enumerate(kinds)]
            self._fetch("step + 1")
            emitter.define(self._step, "step")
            for load, name in zip(self._fetched, now, strict=True):
                emitter.remember(load, c.decoded(load.detail.source.dtype, name))
            for number, (_, gates, updates) in enumerate(layer.stages, 1):
                emitter.line(f"peers.multiply_gates<{gates.start}, {len(gates)}>(products);")
                with emitter.scope("if (peers.has_states())"):
                    with emitter.scope():
                        _assign(emitter, self._cells, updates)
                    self._publish(number)
                    self._store(self._spec.stores[: number == len(layer.stages)])
        emitter.line("peers.receive();")
        with emitter.scope("if (peers.has_states())"):
            self._store(self._spec.stores[1:])


def _constants(partition: Partition, request: Request) -> dict[str, object]:
    """The macros that persistent.cuh needs."""
    spec, is_clustered = partition.spec, partition.exchange == "cluster"
    names = "is_mma unit_tiles split_k item_tiles hidden blocks packed spans kept_spans rows buffers"
    return {
        **instruction(spec.weights.dtype, request.target),
        **{name.upper(): getattr(partition, name) for name in names.split()},
        "GATES": spec.operation.gates,
        "MAX_POLLS": 8 if partition.threads <= 256 else 4,
        "IN_CLUSTER": is_clustered,
        "CLUSTER_SHAPE": parts.cluster_shape(partition.blocks if is_clustered else 1),
        "Weight": c.storage_type(spec.weights.dtype),
        "WIDEN(x)": c.decoded(spec.weights.dtype, "x"),
        "PAIR": f"pair_{spec.weights.dtype.name}",
    }


def _persistent(partition: Partition, request: Request) -> Implementation:
    spec, emitter = partition.spec, CudaEmitter(request.options, partition.spec.weights.dtype)
    (steps, directions, batch, _), scratch = spec.operation.shape, Scratch(spec)
    launched, mailboxes, clearing = partition.groups, "nullptr", []
    if is_cooperative := partition.exchange == "grid":
        launched = sizes.minimum(launched, request.target.processors // partition.blocks)
        # Scratch may hold anything, such as the rounds of the last run, so a launch of its own clears it.
        slot = scratch.take(U32, launched * 4 * partition.published_words)
        word = sizes.index("x0", slot.count)
        clearing.append(request.loop(LoopSpec((word,), Store(slot, word, scalars.const(0, U32)))))
        mailboxes = f"(u64 *){emitter.buffer(slot)}"
    waiting = "wait_for_previous(), let_next_start();"
    with emitter.scope(f'extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTER_SHAPE void {NAME}(PARAMETERS)'):
        emitter.line("extern __shared__ __align__(128) Chunk memory[];")
        emitter.line(f"BlockGroup peers(memory, {mailboxes});")
        turns = f"for (; group < {emitter.size(partition.groups)}; group += gridDim.x / BLOCKS)"
        emitter.line("int group = blockIdx.x / BLOCKS;")
        with emitter.scope(turns if is_cooperative else ""):
            emitter.line(f"const int direction = group % {directions}, tiles = group / {directions} * ITEM_TILES;")
            emitter.line("const int first_item = 8 * (tiles + peers.part) + peers.lane % 4 * 2;")
            taking = f"peers.take_weights({emitter.buffer(spec.weights)} + direction * (GATES * HIDDEN * HIDDEN));"
            emitter.line(f"{taking} {waiting}" if spec.weights.fixed else f"{waiting} {taking}")
            _Steps(spec, emitter).write()
        emitter.line("peers.leave();")
    headers = ["mma/common", *["hopper/common"] * (partition.exchange == "cluster"), "recurrent/persistent"]
    source, arguments = parts.source("recurrence", emitter, _constants(partition, request), headers, [])
    kernel = CudaKernel(
        (launched * partition.blocks,), partition.threads, tuple(arguments), partition.shared_bytes,
        dependent_launch=request.target.overlaps and not is_cooperative, cooperative=is_cooperative,
    )  # fmt: skip
    limits = (sizes.lt(count, _MAX_COUNT) for count in (steps * partition.groups, batch, launched * partition.blocks))
    return joined(
        [*clearing, Implementation((PendingLaunch(kernel, source),), (*limits, *emitter.guard))], scratch.sizes
    )


@CUDA.offers(RecurrenceSpec)
def _persistent_kernels(spec: RecurrenceSpec, request: Request) -> Iterator[Candidate]:
    for partition in partitions(spec, request)[: request.count(_TRIED)]:
        yield Candidate("cuda", str(partition), partial(_persistent, partition, request))
