"""Loops as C functions over a range of tasks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from tactica.backends import c_operations as c
from tactica.backends import specs
from tactica.backends.c_emitter import Emitter, unrolled_tail
from tactica.backends.portable import PortableKernel
from tactica.backends.specs import LoopSpec, Slot, Store
from tactica.backends.tactics import NAME, Implementation, PendingLaunch, Source
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import F32, I64, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CKernel

_MAX_FLOAT_SUM = 8192
_MAX_SERIAL_FLOAT_SUM = _MAX_FLOAT_SUM // 16
"""A sum that is not spread over the lanes of a vector loses its digits sooner."""
_MIN_INNER = 16
_MIN_STRIP, _MAX_STRIP = 8, 256
_MAX_PEELED = 16
_MAX_CUTS = 8
_PORTABLE_WORK = 100_000
_EXTREMES = {"max": ">", "min": "<"}
PRELUDE = r"""
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
// Integers that are in the same order as the floats, with NaN above all. A branch would not be vectorized.
#define RANKS(type, bits) \
  INLINE i##bits rank_of_##type(type x) { \
    i##bits raw = bits_of_##type(x), top = (u##bits)-1 >> 1, nan = -(i##bits)(x != x); \
    return (raw ^ (raw >> (bits - 1) & top)) & ~nan | top & nan; \
  } \
  INLINE type type##_of_rank(i##bits rank) { return type##_of_bits(rank ^ (rank >> (bits - 1) & (u##bits)-1 >> 1)); }
RANKS(float, 32) RANKS(double, 64)

// AVX2 lacks this conversion, which would keep every loop that reads an attention mask from being vectorized.
INLINE float float_of_i64(i64 x) {
  // Bits that a double would round away are kept as one, so that the value is rounded only once.
  u64 kept = (u64)x + (1ULL << 53) >> 54 ? (x | (x & 0x7ff) + 0x7ff) & ~0x7ffULL : x;
  double high = double_of_bits(kept >> 32 ^ 0x4530000080000000ULL) - (0x1p84 + 0x1p63 + 0x1p52);
  return high + double_of_bits(kept & 0xffffffffULL | 0x4330000000000000ULL);
}
"""


class CpuEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.touched_anyway: dict[Slot, None] = {}
        """The slots whose first element is read where a mask does not hold."""

    @contextlib.contextmanager
    def each_task(self, extents: Sequence[Size]) -> Iterator[Shape]:
        """The loop over a thread's range of tasks. It gives a task's coordinates among `extents`."""
        task = sizes.index("task", sizes.product(extents))
        with self.scope("for (i64 task = begin; task < end; ++task)"):
            self.define(task, "task")
            yield sizes.unflatten(task, extents)

    def guarded_load(self, load: Scalar) -> str:
        slot, (address,), mask = load.detail
        # GCC 12 gives neighbouring masked loads the wrong masks when it vectorizes, so it must see none that vary.
        long = [
            at
            for at, v in enumerate(self.open_loops)
            if sizes.lo(specs.extent(v)) > _MAX_PEELED or sizes.free(specs.extent(v))
        ]
        vectorized = self.open_loops[long[-1] :] if long else None
        if vectorized and not any(sizes.free(variable) & sizes.free(mask) for variable in vectorized):
            return super().guarded_load(load)
        self.touched_anyway[slot] = None
        stored = self.let(c.storage_type(slot.dtype), f"{self.buffer(slot)}[{self.size(address)} & -{self.size(mask)}]")
        return f"{self.size(mask)} ? {c.decoded(slot.dtype, stored)} : {c.zero(slot.dtype)}"

    def _computed(self, node: Scalar) -> str:
        if node.op == "cast" and node.dtype is F32 and node.args[0].dtype is I64 and node.args[0].op == "load":
            return self.let("float", f"float_of_i64({self.value(node.args[0])})")
        return super()._computed(node)

    def combined(self, kind: str, dtype: DType, a: str, b: str) -> str:
        if kind not in _EXTREMES or not dtype.is_float:
            return super().combined(kind, dtype, a, b)
        # With both tests in one condition, GCC does not vectorize a maximum that feeds a minimum, as in Clip.
        ordered = self.let(c.value_type(dtype), f"{a} {_EXTREMES[kind]} {b} ? {a} : {b}")
        return f"{a} != {a} ? {a} : {ordered}"

    def report_overflow(self, condition: str) -> None:
        self.line(f"overflowed |= {condition};")  # A store to the flag would keep the loop from being vectorized.

    def accumulator_type(self, reduction: Scalar, max_float_sum: int = _MAX_FLOAT_SUM) -> str:
        kind, variables = reduction.detail
        is_long = kind == "add" and reduction.dtype.compute is F32 and sizes.hi(specs.volume(variables)) > max_float_sum
        return "double" if is_long else super().accumulator_type(reduction)

    def accumulate(self, group: list[Scalar], totals: list[str], pragma: str = "") -> None:
        kind, variables = group[0].detail
        moving, row = specs.moving(variables), unrolled_tail(variables)
        if 0 < len(row) < len(moving):
            # GCC 12 counts terms twice if a loop adds a permuted row to one total, so each row gets a subtotal.
            with self.loops(moving[: -len(row)], around=row):
                subtotals = self.accumulators(group)
                with self.loops(row):
                    self.fold(group, subtotals, self.values([node.args[0] for node in group]))
                self.fold(group, totals, subtotals)
        elif kind == "mul" or not all(node.dtype.is_float for node in group):
            super().accumulate(group, totals, pragma)
        elif kind == "add":
            super().accumulate(group, totals, f"#pragma omp simd reduction(+:{','.join(totals)})")
        elif sizes.hi(specs.extent(variables[-1])) < _MIN_INNER:
            super().accumulate(group, totals, pragma)
        else:
            self._extremes(group, totals)

    def _extremes(self, group: list[Scalar], totals: list[str]) -> None:
        """Compilers vectorize a maximum of integers but not one that keeps NaN, so compare the floats' bits."""
        kind, variables = group[0].detail
        keys, forms = [self.fresh() for _ in group], [(c.value_type(n.dtype), n.dtype.compute.bits) for n in group]
        sign = "" if kind == "max" else "-"
        for key, total, (name, bits) in zip(keys, totals, forms, strict=True):
            self.line(f"i{bits} {key} = rank_of_{name}({sign}{total});")
        with self.loops(variables):
            for key, (name, bits), term in zip(keys, forms, self.values([n.args[0] for n in group]), strict=True):
                rank = self.let(f"i{bits}", f"rank_of_{name}({sign}{term})")
                self.line(f"{key} = {rank} > {key} ? {rank} : {key};")
        for key, total, (name, _) in zip(keys, totals, forms, strict=True):
            self.line(f"{total} = {sign}{name}_of_rank({key});")


def tasks_and_inner(spec: LoopSpec) -> tuple[Shape, Shape]:
    """The variables that threads share out, and those that each task loops over."""
    if spec.serial:
        return specs.split_contiguous(spec)
    rows, across = specs.rows_and_across(spec)
    lengths = (sizes.hi(specs.volume(node.detail.variables)) for node in specs.outer_reductions(*spec.roots()))
    # With a single row, a task for each element would repeat its reductions.
    if across and (rows or any(length > _MIN_INNER for length in lengths)):
        return rows, across
    count = min(len(spec.variables) - 1, 1)
    while count < len(spec.variables) - 1 and sizes.hi(specs.volume(spec.variables[-count:])) < _MIN_INNER:
        count += 1
    split = len(spec.variables) - max(count, 0)
    return spec.variables[:split], spec.variables[split:]


def function(emitter: CpuEmitter, tasks: Size, work: Size, arrays: Mapping[str, Slot] | None = None) -> Implementation:
    """What the emitter has written, as a kernel. `arrays` names its buffers, where the emitter has not."""
    head = [f"EXPORT void {NAME}(char *const *buffers, const i64 *parameters, i32 *flag, i64 begin, i64 end) {{"]
    for name, slot in (arrays or {repr(slot): slot for slot in emitter.slots.values()}).items():
        address = f"(void *)buffers[{slot.index}]"
        if slot in emitter.touched_anyway and sizes.lo(slot.count) < 1:  # An empty tensor may have no address.
            address = f"parameters[{emitter.parameter('i64', slot.count)[1:]}] ? {address} : (void *)buffers"
        head.append(f"  {c.storage_type(slot.dtype)} *const {name} = {address};")
    head += [f"  const i64 {name} = parameters[{at}];" for at, name in enumerate(emitter.parameters.values())]
    lines = [*head, "  i32 overflowed = 0;", emitter.take_text(), "  if (overflowed) flag[1] = 1;", "}\n"]
    launch = CKernel(tuple(size for _, size in emitter.parameters), tasks, work)
    return Implementation((PendingLaunch(launch, Source("c", "loop", "\n".join(lines))),))


def _strip_reductions(spec: LoopSpec) -> list[Scalar]:
    """The reductions that move with the last variable, if they read runs of memory along it, as NHWC pools do."""
    if spec.serial or not spec.variables or sizes.hi(specs.extent(last := spec.variables[-1])) < _MIN_STRIP:
        return []
    own = sizes.free(last)
    moving = [node for node in scalars.walk(*spec.roots()) if node.op == "reduce" and own <= node.free]
    rows = sizes.free_in(specs.rows_and_across(spec)[0])

    def is_a_run(load: Scalar) -> bool:
        form = sizes.linear(load.detail.indices[0], (last,))
        return form is not None and form[1] == (1,) and not own <= sizes.free(load.detail.mask)

    loads = [load for load in scalars.loads(*moving) if own <= load.free]
    is_nested = any(atom.kind == "index" for node in moving for atom in node.free - rows)
    return moving if loads and all(map(is_a_run, loads)) and not is_nested else []


def _in_strips(spec: LoopSpec, reductions: list[Scalar], emitter: CpuEmitter) -> Implementation:
    """Loop interchange: a strip of the last variable goes inside the reductions, where compilers vectorize it."""
    (*outer, last), across = specs.rows_and_across(spec)
    length = specs.extent(last)
    strip = min(sizes.hi(length), _MAX_STRIP)
    extents = [*map(specs.extent, outer), sizes.ceildiv(length, strip)]
    totals: dict[Scalar, str] = {}

    @contextlib.contextmanager
    def along_strip() -> Iterator[None]:
        emitter.line("#pragma GCC ivdep")
        with emitter.scope(f"for (i64 j = 0; j < {width}; ++j)"):
            emitter.define(last, emitter.let("i64", f"{first} + j"))
            for node, total in totals.items():
                emitter.remember(node, emitter.let(c.value_type(node.dtype), total))
            emitter.open_loops.append(last)
            yield
            emitter.open_loops.pop()

    with emitter.each_task(extents) as (*at, number):
        for variable, value in zip(outer, at, strict=True):
            emitter.define(variable, emitter.size(value))
        first, width = emitter.size(number * strip), emitter.size(sizes.minimum(length - number * strip, strip))
        emitter.hoist(spec.roots(), (last, *across))
        for node in reductions:
            (kind, variables), name = node.detail, emitter.fresh()
            # Unasked, GCC 12 may put a short array off its alignment in the red zone, and then store to it aligned.
            emitter.line(f"_Alignas(64) {emitter.accumulator_type(node, _MAX_SERIAL_FLOAT_SUM)} {name}[{strip}];")
            with along_strip():
                emitter.line(f"{name}[j] = {c.literal(scalars.identity(kind, node.dtype).number, node.dtype)};")
            with emitter.loops(variables):
                emitter.hoist(node.args, (last,))
                loads = scalars.walk(*node.args, into=lambda x: x.op != "reduce")
                masks = {x.detail.mask: None for x in loads if x.op == "load" and sizes.free(last) <= x.free}
                inside = sizes.product(masks)
                # Each copy of the loop knows its mask, and so needs no masked loads.
                for header in ("",) if inside == 1 else (f"if ({emitter.size(inside)})", "else"):
                    with emitter.scope(header), along_strip():
                        term = emitter.value(node.args[0])
                        emitter.line(f"{name}[j] = {emitter.combined(kind, node.dtype, f'{name}[j]', term)};")
            totals[node] = f"{name}[j]"
        with emitter.loops(across), along_strip():
            for store in spec.stores:
                emitter.store(store, spec.combine)
    work = specs.work_per_point(spec, (*outer, last)) * strip // _MIN_STRIP
    return function(emitter, sizes.product(extents) * sizes.ge(specs.volume(across), 1) * spec.active, work)


def _pieces(spec: LoopSpec, inner: Shape) -> Iterator[tuple[Shape, Sequence[Store]]]:
    """Index set splitting: the innermost loop is cut where its masks change, as in a Concat, and so loses them."""
    length = specs.extent(inner[-1]) if inner and not spec.serial else None
    cuts = set()
    for load in scalars.loads(*spec.roots()) if isinstance(length, int) else ():
        for atom in sizes.atoms(load.detail.mask):
            form = sizes.linear(atom.args[0], inner[-1:]) if atom.kind == "ge0" else None
            if form and isinstance(form[0], int) and form[1] in ((1,), (-1,)):
                cuts.add(-form[0] if form[1] == (1,) else form[0] + 1)
    if not isinstance(length, int) or not 0 < len(cuts) <= min(length // _MIN_INNER, _MAX_CUTS):
        yield inner, spec.stores
        return
    for start, end in itertools.pairwise([0, *sorted(cuts), length]):
        within = sizes.index("piece", end - start)
        yield (
            (*inner[:-1], within),
            spec.rewritten(rewrite.Rewriter(rewrite.binding(inner[-1:], [start + within]))).stores,
        )


def loop(spec: LoopSpec) -> Implementation:
    emitter = CpuEmitter()
    if reductions := _strip_reductions(spec):
        return _in_strips(spec, reductions, emitter)
    outer, inner = tasks_and_inner(spec)
    independent = not spec.serial and not any(node.op in ("checked", "reduce") for node in scalars.walk(*spec.roots()))
    if independent and not inner:
        emitter.line("#pragma GCC ivdep")
    with emitter.each_task(list(map(specs.extent, outer))) as at:
        body = spec.rewritten(rewrite.Rewriter(rewrite.binding(outer, at)))
        emitter.hoist(body.roots(), (*inner, *spec.serial))
        for variables, stores in _pieces(body, inner):
            with emitter.loops((*spec.serial, *variables), "" if spec.serial else "#pragma GCC ivdep"):
                for store in stores:
                    emitter.store(store, spec.combine)
    tasks = specs.volume(outer) * sizes.ge(specs.volume((*inner, *spec.serial)), 1) * spec.active
    return function(emitter, tasks, specs.work_per_point(spec, outer))


def portable(kernel: PortableKernel) -> Implementation:
    emitter = CpuEmitter()
    emitter.parameters = {(name, size): name for name, size in kernel.parameters.items()}
    with emitter.scope("for (i64 task = begin, lane = 0; task < end; ++task)"):
        emitter.line(kernel.c)
    return function(emitter, kernel.tasks, _PORTABLE_WORK, kernel.arrays)
