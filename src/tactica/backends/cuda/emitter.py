"""The C emitter, for a GPU: 32-bit indices, wide loads and stores, and division by multiplication."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tactica.backends import c_operations as c
from tactica.backends import specs
from tactica.backends.c_emitter import Emitter
from tactica.backends.overflow import infinity_means_overflow
from tactica.backends.specs import TRUE, AttentionSpec, GemmSpec, LoopSpec, Slot, Store
from tactica.backends.tactics import Direction, KernelOptions, Source
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BF16, E4M3FN, F16, F32, I8, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Shape, Size
from tactica.plan.launches import Argument, Divisor, FaultFlag, Integer, Pointer

_T = TypeVar("_T")
_LIMIT = 2**31 - 1
_VECTOR_BYTES = 16
_LONG_BYTES = 12 << 20
"""A kernel that moves as much may not leave it all in L2."""
_ERF_AS_TANH = (1.12837917, 1), (0.1009, 3)
"""The factors and powers of a polynomial whose tanh is erf, within the rounding of 16 bits."""


class PlainSource(Source):
    """A kernel that `size_tables` can rewrite.

    It lists its parameters after its name, its grid has one axis, and it reads neither `gridDim` nor a cluster's rank.
    """


class Widths:
    """Decides which sizes fit in 32 bits, and keeps the conditions under which they do."""

    def __init__(self, options: KernelOptions) -> None:
        self._options = options
        self._known: dict[Size, bool] = {}
        self.guard: dict[Size, None] = {}

    def is_narrow(self, size: Size) -> bool:
        if sizes.lo(size) >= -_LIMIT and sizes.hi(size) <= _LIMIT:
            return True
        if size not in self._known:
            low, high = sizes.extremes(size)
            conditions = sizes.ge(low, -_LIMIT), sizes.le(high, _LIMIT)
            self._known[size] = not self._options.wide and all(self._options.point.all(conditions))
            if self._known[size]:
                self.guard.update(dict.fromkeys(conditions))
        return self._known[size]


def kernel_arguments(slots: Iterable[Slot], parameters: Iterable[tuple[str, Size]]) -> list[Argument[Size]]:
    """A pointer for each slot, and then each parameter, which is of the kind "i32", "i64" or "magic"."""
    arguments: list[Argument[Size]] = [Pointer(slot.index) for slot in slots]
    arguments += [Divisor(size) if kind == "magic" else Integer(size, int(kind[1:])) for kind, size in parameters]
    return arguments


def moved_bytes(slots: Iterable[Slot], options: KernelOptions) -> int:
    """Without the weights."""
    return sum(options.point(slot.count) * slot.dtype.itemsize for slot in slots if not slot.fixed)


def allows_fast_math(options: KernelOptions, output: DType) -> bool:
    return options.tf32 and (output in (F16, BF16) or output.bits == 8)


def exact_nodes(roots: Sequence[Scalar]) -> frozenset[Scalar]:
    """The arithmetic that feeds a comparison, a rounding or an integer."""
    steps = (
        node
        for node in scalars.walk(*roots)
        if node.op in ("floor", "ceil", "round", "rem") or (node.args and not node.dtype.is_float)
    )
    return frozenset(scalars.walk(*steps))


def _scaled(value: Scalar) -> tuple[Scalar, float]:
    """A value as another times a constant near 1."""
    if value.op in ("mul", "div") and 0.1 < abs(number := value.args[1].number or 0) < 10:
        return value.args[0], number if value.op == "mul" else 1 / number
    return value, 1.0


def _runs(items: Sequence[tuple[Size, _T]], itemsize: int) -> Iterator[tuple[Size, list[_T]]]:
    """Groups accesses by address into aligned runs that one instruction can move."""
    by_base: dict[Size, dict[int, _T]] = {}
    for address, item in items:
        constant = next((coefficient for monomial, coefficient in sizes.terms(address) if not monomial), 0)
        by_base.setdefault(address - constant, {})[constant] = item
    for base, found in by_base.items():
        for start in sorted(found):
            if start in found:
                count = _VECTOR_BYTES // itemsize if itemsize <= 4 else 1
                while count > 1 and not (
                    count * itemsize >= 4
                    and sizes.divisible(base + start, count)
                    and all(start + step in found for step in range(count))
                ):
                    count //= 2
                yield base + start, [found.pop(start + step) for step in range(count)]


def _lane(words: str, lane: int, dtype: DType) -> str:
    word, shift = divmod(lane * dtype.itemsize * 8, 32)
    if dtype is F32:
        return f"float_of_bits({words}.w[{word}])"
    return "(" + c.decoded(dtype, f"({c.storage_type(dtype)})({words}.w[{word}] >> {shift})") + ")"


def _word(values: Sequence[str], dtype: DType) -> str:
    if dtype is F32:
        return f"bits_of_float({values[0]})"
    if dtype in (F16, BF16):
        return f"pair_{dtype.name}({values[0]}, {values[1]})"
    if dtype is E4M3FN:
        return "pair_float8_e4m3fn({}, {}) | pair_float8_e4m3fn({}, {}) << 16".format(*values)
    bits = dtype.itemsize * 8
    return " | ".join(f"(u32)(u{bits}){c.encoded(dtype, value)} << {lane * bits}" for lane, value in enumerate(values))


def without_last_rounding(store: Store) -> Store:
    """Storing rounds just as a cast to the stored type does."""
    value = store.value
    rounds = value.op == "cast" and value.dtype is store.slot.dtype and value.dtype.is_float
    return (
        replace(store, value=value.args[0]) if rounds and value.args[0].dtype.compute is value.dtype.compute else store
    )


def _before_clamping(value: Scalar, low: float, high: float) -> Scalar | None:
    for op, limit in (("min", high), ("max", low)):
        if value.op != op or value.args[1].number != limit:
            return None
        value = value.args[0]
    return value


def _before_quantizing(value: Scalar) -> Scalar | None:
    """The float that a value is the nearest int8 to, where it is made as a quantizer makes that."""
    for op, constant in (("cast", None), ("bitcast", None), ("add", 1.5 * 2**23)):
        if value.op != op or (constant and value.args[1].number != constant):
            return None
        value = value.args[0]
    if value.op == "select" and value.args[2].number == 0:  # NaN gives 0, as in the instruction.
        found = _before_clamping(value.args[1], -128, 127)
        return found if found is not None and value.args[0] is scalars.equal(found, found) else None
    if value.op != "min" or value.args[1].number != 127:
        return None
    value = value.args[0]
    is_floored = value.op == "select" and value.args[2].number == -128 and value.args[0] is (value.args[1] > -128)
    return value if is_floored else None


# The instructions that narrow four floats into a word do their own limiting.
_NARROWINGS: dict[DType, Callable[[Scalar], Scalar | None]] = {
    I8: _before_quantizing,
    E4M3FN: partial(_before_clamping, low=-448, high=448),
}


class CudaEmitter(Emitter):
    def __init__(self, options: KernelOptions, *outputs: DType) -> None:
        super().__init__()
        self.widths = Widths(options)
        self._fast = all(allows_fast_math(options, output) for output in outputs)
        self.exact: frozenset[Scalar] = frozenset()
        self._bytes: dict[str, str] = {}
        """The arguments of `float_of_byte` for each int8 that was loaded as part of a word, by its own text."""
        self.threads = self.exchange_bytes = 0
        """The block's threads and the size of its array `shared`, in a kernel that reduces across threads."""
        self.members: list[str] | None = None
        """While it is a list, loads are assigned to members of a struct, whose declarations it gains."""
        self.keeps_largest = self.has_largest = False
        """Whether `stores` may leave its test to the template, through the variable `largest`, and whether it has."""
        self.nan_is_largest = False
        """Whether that test also finds NaN, and so does the work of a stored value's `finite` mark."""
        self._is_long = self._has_direction = False

    @classmethod
    def of(cls, spec: LoopSpec | GemmSpec | AttentionSpec, options: KernelOptions) -> CudaEmitter:
        """For a kernel that does all of a spec, in any order."""
        second = specs.second_output(spec)
        stores = spec.stores if isinstance(spec, LoopSpec) else specs.epilogue_stores(spec.store, second)
        emitter = cls(options, *(store.slot.dtype for store in stores))
        emitter._is_long = moved_bytes(specs.slots_of(spec), options) >= _LONG_BYTES
        return emitter

    def directed(self, position: str, count: Size) -> str:
        """The position, or its mirror image if the kernel is a long one and is told to go backward."""
        self._has_direction |= self._is_long
        return f"(is_backward ? {self.size(count)} - 1 - {position} : {position})" if self._is_long else position

    def values(self, roots: Sequence[Scalar]) -> list[str]:
        while self.exchange_bytes and (ready := self._ready_exchanges(roots)):
            super().values([node.args[0] for node in ready])
            for detail, dtype in dict.fromkeys((node.detail, node.dtype) for node in ready):
                self._exchange([node for node in ready if (node.detail, node.dtype) == (detail, dtype)])
        return super().values(roots)

    def _ready_exchanges(self, roots: Sequence[Scalar]) -> list[Scalar]:
        """The reductions across threads that are still to be done, and wait for no other."""
        waiting, ready = set[Scalar](), []
        for node in filter(self._is_new, scalars.walk(*roots, into=self._is_new)):
            if not waiting.isdisjoint(node.children):
                waiting.add(node)
            elif node.op == "across_threads":
                waiting.add(node)
                ready.append(node)
        return ready

    def _exchange(self, nodes: list[Scalar]) -> None:
        """As many as shared memory holds go together, since each exchange costs two barriers."""
        (kind, count, stride), dtype = nodes[0].detail, nodes[0].dtype
        held = c.value_type(dtype)
        combine = f"[]({held} a, {held} b) -> {held} {{ return {self.combined(kind, dtype, 'a', 'b')}; }}"
        most = self.exchange_bytes // (self.threads // 32 * min(stride, 32) * dtype.compute.itemsize)
        for start in range(0, len(nodes), most):
            group, name = nodes[start : start + most], self.fresh()
            self.line(f"{held} {name}[] = {{{', '.join(f'({held}){self._names[node.args[0]]}' for node in group)}}};")
            self.line(f"across_threads<{count}, {stride}>({name}, shared, {combine});")
            for at, node in enumerate(group):
                self.remember(node, f"{name}[{at}]")

    def unroll_pragma(self, trips: int) -> str:
        return f"#pragma unroll {trips}"

    def index_type(self, size: Size) -> str:
        return "i32" if self.widths.is_narrow(size) else "i64"

    def division(self, atom: Atom) -> str:
        a, b = atom.args
        by_parameter = not isinstance(b, int) and not b.varying and b.lo >= 0
        if by_parameter and sizes.nonnegative(a) and self.index_type(a) == self.index_type(b) == "i32":
            quotient = f"divide({self.size(a)}, {self.parameter('magic', b)})"
            return quotient if atom.kind == "div" else f"{self.size(a)} - {quotient} * {self.size(b)}"
        if isinstance(b, int) and b > 0 and b & (b - 1) == 0:
            return f"{self.size(a)} >> {b.bit_length() - 1}" if atom.kind == "div" else f"{self.size(a)} & {b - 1}"
        return super().division(atom)

    def operation(self, node: Scalar, args: Sequence[str]) -> str:
        if self._fast and node.dtype.compute is F32:
            if folded := self._folded_activation(node):
                return folded
            if node.op in ("exp", "sigmoid", "tanh"):
                return f"fast_{node.op}({args[0]})"
            # A quotient that becomes an index must be exact, so only those of data are taken this way.
            if node.op == "div" and node not in self.exact:
                divisor = node.args[1].number
                if node.args[1].op == "sqrt":  # The exact root has a branch, which would split an epilogue.
                    return f"{args[0]} * rsqrtf({self.value(node.args[1].args[0])})"
                if divisor is None or 1e-30 < abs(divisor) < 1e30:
                    return f"{args[0]} * {c.literal(1 / divisor, F32) if divisor else f'fast_reciprocal({args[1]})'}"
        return super().operation(node, args)

    def _folded_activation(self, node: Scalar) -> str | None:
        """An activation bounds a GEMM with a short K.

        GELU with its constants folded takes six instructions, not nine. SiLU as a tanh takes one special function, not
        two. A gate on another value keeps its sigmoid, since a tanh loses the digits of a small one.
        """
        if node.op == "erf":
            x, scale = _scaled(node.args[0])
            factors = (c.literal(factor * scale**power, F32) for factor, power in _ERF_AS_TANH)
            return "fast_tanh({0} * fmaf({0} * {0}, {2}, {1}))".format(self.value(x), *factors)
        product, scale = _scaled(node)
        for gate, x in itertools.permutations(product.args) if product.op == "mul" else ():
            if gate.op == "sigmoid":
                source, slope = (x, 1.0) if gate.args[0] is x else _scaled(gate.args[0])
                if source is x:
                    inner, half = (f"{self.value(x)} * {c.literal(factor / 2, F32)}" for factor in (slope, scale))
                    return f"fmaf({half}, fast_tanh({inner}), {half})"
            for squashed, one in itertools.permutations(gate.args) if gate.op == "add" else ():
                if squashed.op in ("erf", "tanh") and one.number == 1:
                    scaled = f"{self.value(x)} * {c.literal(scale, F32)}"
                    return f"fmaf({scaled}, {self.value(squashed)}, {scaled})"
        return None

    def combined(self, kind: str, dtype: DType, a: str, b: str) -> str:
        if dtype.compute is F32 and kind in ("max", "min"):
            return f"nan_{kind}({a}, {b})"
        return super().combined(kind, dtype, a, b)

    def _held(self, kind: str, text: str) -> str:
        if self.members is None:
            return self.let(kind, text)
        name = self.fresh()
        self.members.append(f"{kind} {name};")
        self.line(f"{name} = {text};")
        return name

    def loads(self, loads: list[Scalar]) -> None:
        """They are decoded where they are used, so that nothing waits for them before then."""
        groups: dict[tuple[Slot, Size], list[tuple[Size, Scalar]]] = {}
        for load in loads:
            groups.setdefault((load.detail.source, load.detail.mask), []).append((load.detail.indices[0], load))
        for (slot, mask), items in groups.items():
            for address, run in _runs(items, slot.dtype.itemsize):
                kind = f"Words<{len(run) * slot.dtype.itemsize // 4}>" if run[1:] else c.storage_type(slot.dtype)
                text = f"*(const {kind} *)({self.buffer(slot)} + {self.size(address)})"
                name = self._held(kind, text if mask == 1 else f"{self.size(mask)} ? {text} : {kind}{{}}")
                for lane, load in enumerate(run):
                    self.remember(load, _lane(name, lane, slot.dtype) if run[1:] else c.decoded(slot.dtype, name))
                    if run[1:] and slot.dtype is I8:
                        self._bytes[_lane(name, lane, I8)] = f"{name}.w[{lane // 4}], {lane % 4}"

    def load_weights(self, roots: Sequence[Scalar]) -> None:
        """Start the loads that need not wait for the kernel before."""
        nodes = scalars.walk(*roots, into=lambda node: node.op != "reduce")
        self.loads([node for node in nodes if node.op == "load" and node.detail.source.fixed and not node.children])

    def stores(self, stores: Sequence[Store], condition: str = "") -> None:
        """All values are computed before any is stored."""
        stores = list(map(without_last_rounding, stores))
        self.values([root for store in stores for root in store.roots()])
        groups: dict[tuple[Slot, Scalar], list[tuple[Size, Scalar]]] = {}
        for store in stores:
            groups.setdefault((store.slot, store.mask), []).append((store.address, store.value))
        for (slot, mask), items in groups.items():
            tests = [*([condition] if condition else []), *([] if mask is TRUE else [self.value(mask)])]
            values, runs = [value for _, value in items], list(_runs(items, slot.dtype.itemsize))
            is_simple = slot.watched and infinity_means_overflow(values[0])
            by_largest = is_simple and self.keeps_largest and len(values) % 2 == 0
            # Words are watched before their store, since ptxas would copy each one that is read after it.
            watches_words = by_largest and all(run[1:] for _, run in runs)
            with self.scope(f"if ({' && '.join(tests)})") if tests else contextlib.nullcontext():
                for address, run in runs:
                    target = f"{self.buffer(slot)} + {self.size(address)}"
                    if len(run) == 1:
                        self.line(f"*({target}) = {c.encoded(slot.dtype, self.value(run[0]))};")
                        continue
                    each = 4 // slot.dtype.itemsize
                    words = [self._packed(run[at : at + each], slot.dtype) for at in range(0, len(run), each)]
                    words = list(map(self._keep_largest, words)) if watches_words else words
                    self.line(f"*(Words<{len(words)}> *)({target}) = Words<{len(words)}>{{{{{', '.join(words)}}}}};")
                if slot.watched and not watches_words:
                    self._watch(values, is_simple, by_largest)
                if by_largest and self.nan_is_largest:
                    values = [value.args[0] if value.op == "finite" else value for value in values]
                self.watch_finite(values)

    def _keep_largest(self, pair: str) -> str:
        """Names a pair of halves, and takes it into `largest`."""
        self.has_largest, name = True, self.let("u32", pair)
        self.line(f"largest = larger_halves<{int(self.nan_is_largest)}>(largest, {name});")
        return name

    def _watch(self, values: Sequence[Scalar], is_simple: bool, by_largest: bool) -> None:
        """Report if float16 cannot hold any of these. Give them in the order in which they were packed."""
        names = self.values(values)
        pairs = list(zip(names[::2], names[1::2], strict=False))
        if by_largest:
            for pair in pairs:
                self._keep_largest(_word(pair, F16))
            return
        test = "infinite_halves" if is_simple else "overflowing_halves"
        tests = [f"{test}({a}, {b})" for a, b in pairs]
        self.report_overflow(" | ".join(tests + [f"overflows_float16({names[-1]})"] * (len(names) % 2)))

    def _packed(self, values: Sequence[Scalar], dtype: DType) -> str:
        before = _NARROWINGS.get(dtype)
        floats = [found for value in values if before and (found := before(value)) is not None]
        if len(floats) == len(values):
            return f"saturated_{dtype.name}({', '.join(self.values(floats))})"
        return _word(self.values(values), dtype)

    def _computed(self, node: Scalar) -> str:
        if node.op == "cast" and node.dtype is F32 and node.args[0].dtype is I8:
            byte = self.value(node.args[0])
            return self.let("float", f"float_of_byte({self._bytes.get(byte, f'{byte}, 0')})")
        return super()._computed(node)

    def signature(self) -> tuple[list[tuple[str, str]], list[Argument[Size]]]:
        """The type and name of each parameter that it has used, and the launch's argument for it."""
        slots = [self.slots[index] for index in sorted(self.slots)]
        declared = [(f"{c.storage_type(slot.dtype)} *", repr(slot)) for slot in slots]
        declared += [("u64 " if kind == "magic" else f"{kind} ", name) for (kind, _), name in self.parameters.items()]
        declared += [("i32 ", "is_backward")] * self._has_direction
        arguments = kernel_arguments(slots, self.parameters) + [Direction(0, 32)] * self._has_direction
        arguments += [FaultFlag()] * self.reports
        return declared + [("i32 *", "flag")] * self.reports, arguments

    @property
    def guard(self) -> Shape:
        return tuple(self.widths.guard)
