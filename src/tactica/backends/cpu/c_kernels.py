"""Loops as C functions over a range of tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tactica.backends import c_operations as c
from tactica.backends import specs
from tactica.backends.c_emitter import Emitter
from tactica.backends.overflow import must_be_finite
from tactica.backends.portable import PortableKernel
from tactica.backends.specs import LoopSpec
from tactica.backends.tactics import NAME, Implementation, PendingLaunch, Source
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import F32, I64
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CKernel

_MAX_FLOAT_SUM = 8192
_MIN_INNER = 16
_MAX_PEELED = 16
_PORTABLE_WORK = 100_000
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
        self.touched_anyway: dict[specs.Slot, None] = {}
        """The slots whose first element is read where a mask does not hold."""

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

    def report_overflow(self, condition: str) -> None:
        self.line(f"overflowed |= {condition};")  # A store to the flag would keep the loop from being vectorized.

    def accumulator_type(self, reduction: Scalar) -> str:
        kind, variables = reduction.detail
        is_long = (
            kind == "add" and reduction.dtype.compute is F32 and sizes.hi(specs.volume(variables)) > _MAX_FLOAT_SUM
        )
        return "double" if is_long else super().accumulator_type(reduction)

    def accumulate(self, group: list[Scalar], totals: list[str], pragma: str = "") -> None:
        kind, variables = group[0].detail
        if kind == "mul" or not all(node.dtype.is_float for node in group):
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


def function(emitter: CpuEmitter, slots: Sequence[tuple[str, specs.Slot]], tasks: Size, work: Size) -> Implementation:
    head = [f"EXPORT void {NAME}(char *const *buffers, const i64 *parameters, i32 *flag, i64 begin, i64 end) {{"]
    for name, slot in slots:
        address = f"(void *)buffers[{slot.index}]"
        if slot in emitter.touched_anyway and sizes.lo(slot.count) < 1:  # An empty tensor may have no address.
            address = f"parameters[{emitter.parameter('i64', slot.count)[1:]}] ? {address} : (void *)buffers"
        head.append(f"  {c.storage_type(slot.dtype)} *const {name} = {address};")
    head += [f"  const i64 {name} = parameters[{at}];" for at, name in enumerate(emitter.parameters.values())]
    source = Source("c", "loop", "\n".join([*head, emitter.take_text(), "}\n"]))
    launch = CKernel(tuple(size for _, size in emitter.parameters), tasks, work)
    return Implementation((PendingLaunch(launch, source),))


def loop(spec: LoopSpec) -> Implementation:
    emitter, (outer, inner) = CpuEmitter(), tasks_and_inner(spec)
    task = sizes.index("task", specs.volume(outer))
    at = sizes.unflatten(task, list(map(specs.extent, outer)))
    body = spec.rewritten(rewrite.Rewriter(rewrite.binding(outer, at)))
    independent = not spec.serial and not any(node.op in ("checked", "reduce") for node in scalars.walk(*body.roots()))
    watches = any(store.slot.watched or must_be_finite(store.value) for store in body.stores)
    if watches:
        emitter.line("i32 overflowed = 0;")
    if independent and not inner:
        emitter.line("#pragma GCC ivdep")
    with emitter.scope("for (i64 task = begin; task < end; ++task)"):
        emitter.define(task, "task")
        emitter.hoist(body.roots(), (*inner, *spec.serial))
        with emitter.loops((*spec.serial, *inner), "" if spec.serial else "#pragma GCC ivdep"):
            for store in body.stores:
                emitter.store(store, spec.combine)
    if watches:
        emitter.line("if (overflowed) flag[1] = 1;")
    tasks = specs.volume(outer) * spec.active * sizes.ge(specs.volume((*inner, *spec.serial)), 1)
    slots = [(repr(slot), slot) for slot in emitter.slots.values()]
    return function(emitter, slots, tasks, specs.work_per_point(spec, outer))


def portable(kernel: PortableKernel) -> Implementation:
    emitter = CpuEmitter()
    emitter.parameters = {(name, size): name for name, size in kernel.parameters.items()}
    with emitter.scope("for (i64 task = begin, lane = 0; task < end; ++task)"):
        emitter.line(kernel.c)
    made = function(emitter, list(kernel.arrays.items()), kernel.tasks, _PORTABLE_WORK)
    return replace(made, scratch=kernel.scratch)
