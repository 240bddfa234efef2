"""Writes scalar expressions as C statements, each subexpression once and outside the loops that do not change it."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from tactica.ir import scalars, sizes
from tactica.ir.dtypes import DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Monomial, Shape, Size

from . import c_operations as c
from .overflow import must_be_finite
from .specs import TRUE, Slot, Store, moving

_MAX_UNROLLED_TRIPS = 7
_MAX_UNROLLED_COPIES = 64


def by_varying_factor(size: Size) -> tuple[dict[Monomial, Size], int]:
    """A size as varying monomials, each with a coefficient that the host computes, and a constant."""
    groups: dict[Monomial, Size] = {}
    constant = 0
    for monomial, coefficient in sizes.terms(size):
        if monomial:
            moving = tuple(atom for atom in monomial if atom.varying)
            fixed = sizes.polynomial({tuple(atom for atom in monomial if not atom.varying): coefficient})
            groups[moving] = groups.get(moving, 0) + fixed
        else:
            constant = coefficient
    return groups, constant


def unrolled_tail(variables: Shape) -> Shape:
    """The innermost variables, as far as their loops are all unrolled."""
    tail: Shape = ()
    for variable in reversed(moving(variables)):
        if _trips(variable) == 1 or math.prod(map(_trips, (variable, *tail))) > _MAX_UNROLLED_COPIES:
            break
        tail = (variable, *tail)
    return tail


def _trips(variable: Size) -> int:
    """1 for a loop that is too long to unroll."""
    extent = sizes.extent_of(variable)
    return extent if isinstance(extent, int) and extent <= _MAX_UNROLLED_TRIPS else 1


def _integer(number: int) -> str:
    return str(number) if abs(number) < 2**31 else f"(i64){number % 2**64}ULL"


class Writer:
    """What the emitters of all languages keep: the lines so far, the names in scope, and what the kernel is passed."""

    indent = "  "

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.parameters: dict[tuple[str, Size], str] = {}
        """The name of each value that the host passes, by its type and size."""
        self.slots: dict[int, Slot] = {}
        self.reports = False
        """Whether it writes to `flag`."""
        self._names: ChainMap[Any, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append(self.indent * len(self._names.maps) + text)

    @contextlib.contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self.line(header)
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents

    def define(self, variable: Size, name: str) -> None:
        """Say which expression a loop variable is, until the present scope ends."""
        if not isinstance(variable, int):
            self._names[sizes.atom_of(variable)] = name

    def parameter(self, kind: str, size: Size) -> str:
        return self.parameters.setdefault((kind, size), f"p{len(self.parameters)}")

    def buffer(self, slot: Slot) -> str:
        self.slots[slot.index] = slot
        return repr(slot)


class Emitter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.open_loops: list[Size] = []
        self._count = 0

    def take_text(self) -> str:
        text, self.lines = "\n".join(self.lines), []
        return text

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def let(self, kind: str, text: str) -> str:
        name = self.fresh()
        self.line(f"const {kind} {name} = {text};")
        return name

    @contextlib.contextmanager
    def scope(self, header: str = "") -> Iterator[None]:
        with super().scope(f"{header} {{".lstrip()):
            yield
        self.line("}")

    def remember(self, scalar: Scalar, text: str) -> None:
        self._names[scalar] = text

    @contextlib.contextmanager
    def loops(self, variables: Shape, innermost_pragma: str = "", around: Shape = ()) -> Iterator[None]:
        """`around` has the variables of loops that the body will open, whose copies count towards the limit."""
        variables = moving(variables)
        with contextlib.ExitStack() as stack:
            counts = list(map(_trips, (*variables, *around)))
            for at, variable in enumerate(variables):
                name, extent = self.fresh(), sizes.extent_of(variable)
                kind, end = self.index_type(extent), self.size(extent)
                if counts[at] > 1:
                    self.line(self.unroll_pragma(counts[at] if math.prod(counts[at:]) <= _MAX_UNROLLED_COPIES else 1))
                elif variable is variables[-1] and innermost_pragma:
                    self.line(innermost_pragma)
                stack.enter_context(self.scope(f"for ({kind} {name} = 0; {name} < {end}; ++{name})"))
                self.define(variable, name)
                self.open_loops.append(variable)
                stack.callback(self.open_loops.pop)
            yield

    def unroll_pragma(self, trips: int) -> str:
        return f"#pragma GCC unroll {trips}"

    # Sizes

    def index_type(self, size: Size) -> str:
        return "i64"

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return _integer(size) if size >= 0 else f"({_integer(size)})"
        kind = self.index_type(size)
        if not size.varying:
            return self.parameter(kind, size)
        if size.atom:
            return self._atom(size.atom)
        if size not in self._names:
            groups, constant = by_varying_factor(size)
            parts = []
            for monomial, factor in groups.items():
                scale = _integer(factor) if isinstance(factor, int) else self.parameter(kind, factor)
                factors = [*([scale] if factor != 1 else []), *map(self._atom, monomial)]
                parts.append(f"({kind})" + " * ".join(factors))
            self._names[size] = self.let(kind, " + ".join([*parts, *([_integer(constant)] if constant else [])]))
        return self._names[size]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            kind = self.index_type(sizes.of_atom(atom))
            if atom.kind == "data":
                text = f"({kind}){self.value(atom.args[0])}"
            elif atom.kind in ("div", "mod"):
                text = self.division(atom)
            elif atom.kind in ("ge0", "eq0"):
                text = f"{self.size(atom.args[0])} {'>=' if atom.kind == 'ge0' else '=='} 0"
            else:
                a, b = map(self.size, atom.args)
                text = f"{a} {'<' if atom.kind == 'min' else '>'} {b} ? {a} : {b}"
            self._names[atom] = self.let(kind, text)
        return self._names[atom]

    def division(self, atom: Atom) -> str:
        a, b = atom.args
        top, sign = self.size(a), "/" if atom.kind == "div" else "%"
        if sizes.nonnegative(a) and sizes.lo(b) >= 0 and not sizes.varying(b):
            unsigned = "u" + self.index_type(a)[1:] if self.index_type(b) == "i32" else "u64"
            return f"({unsigned}){top} {sign} ({unsigned}){self.size(sizes.maximum(b, 1))}"
        bottom = self.size(b)
        return f"floor_div({top}, {bottom})" if sign == "/" else f"{top} - floor_div({top}, {bottom}) * {bottom}"

    # Scalars

    def value(self, scalar: Scalar) -> str:
        return self.values([scalar])[0]

    def values(self, roots: Sequence[Scalar]) -> list[str]:
        """Giving many at once lets neighbouring loads, and reductions over the same range, be merged."""
        names = self._names
        order = scalars.walk(*roots, into=lambda node: node not in names and node.op != "reduce")
        pending = [node for node in order if node not in names]
        self.loads([node for node in pending if node.op == "load" and not node.children])
        for node in pending:
            if node in names:
                continue
            if node.op == "reduce":
                self._reductions(
                    [n for n in pending if n.op == "reduce" and n.detail == node.detail and n not in names]
                )
            elif node.op == "load":
                self.loads([n for n in pending if n.op == "load" and n.children == node.children and n not in names])
            else:
                names[node] = self._computed(node)
        return [names[root] for root in roots]

    def loads(self, loads: list[Scalar]) -> None:
        for load in loads:
            slot, (address,), mask = load.detail
            text = self._element(slot, address) if mask == 1 else self.guarded_load(load)
            self._names[load] = self.let(c.value_type(slot.dtype), text)

    def _element(self, slot: Slot, address: Size) -> str:
        return c.decoded(slot.dtype, f"{self.buffer(slot)}[{self.size(address)}]")

    def guarded_load(self, load: Scalar) -> str:
        slot, (address,), mask = load.detail
        return f"{self.size(mask)} ? {self._element(slot, address)} : {c.zero(slot.dtype)}"

    def _computed(self, node: Scalar) -> str:
        args, kind = [self._names[arg] for arg in node.args], c.value_type(node.dtype)
        match node.op:
            case "const":
                return c.literal(node.number, node.dtype)
            case "operand":
                return str(node.detail)
            case "size":
                text = self.size(node.detail)
            case "cast":
                text = c.cast(args[0], node.args[0].dtype, node.dtype)
            case "bitcast":
                text = c.bitcast(args[0], node.args[0].dtype, node.dtype)
            case "checked":
                self.reports = True
                wrapped = self.let("i64", f"{args[0]} < 0 ? {args[0]} + {args[1]} : {args[0]}")
                self.line(f"if ((u64){wrapped} >= (u64){args[1]}) *flag = {node.detail + 1};")
                text = f"(u64){wrapped} < (u64){args[1]} ? {wrapped} : 0"
            case "finite":
                return args[0]
            case _:
                text = self.operation(node, args)
        return self.let(kind, text)

    def operation(self, node: Scalar, args: Sequence[str]) -> str:
        if node.op in ("max", "min"):
            return self.combined(node.op, node.dtype, *args)
        return c.operation(node.op, node.args[-1].dtype, args)

    def combined(self, kind: str, dtype: DType, a: str, b: str) -> str:
        return c.operation(kind, dtype, [a, b])

    def hoist(self, roots: Sequence[Scalar], variables: Shape) -> None:
        """Compute now whatever a loop over these variables would repeat."""
        moving = sizes.free_in(variables)

        # A variable that is not defined yet belongs to a loop further in.
        def is_ready(node: Scalar) -> bool:
            return moving.isdisjoint(node.free) and all(a.kind != "index" or a in self._names for a in node.free)

        self.values(list(filter(is_ready, scalars.walk(*roots, into=lambda node: not is_ready(node)))))

    def _reductions(self, alike: list[Scalar]) -> None:
        first, variables = alike[0], alike[0].detail.variables
        self.hoist(first.args, variables)
        waiting = {node for node in alike if node not in self._names}
        group = [n for n in alike if n in waiting and waiting.isdisjoint(scalars.walk(*n.args, into=self._is_new))]
        bodies = [node.args[0] for node in group]
        self.hoist(bodies, variables)
        totals = self.accumulators(group)
        self.accumulate(group, totals)
        for total, node in zip(totals, group, strict=True):
            self._names[node] = self.let(c.value_type(node.dtype), total)

    def accumulators(self, group: list[Scalar]) -> list[str]:
        totals = [self.fresh() for _ in group]
        for total, node in zip(totals, group, strict=True):
            start = c.literal(scalars.identity(node.detail.kind, node.dtype).number, node.dtype)
            self.line(f"{self.accumulator_type(node)} {total} = {start};")
        return totals

    def _is_new(self, node: Scalar) -> bool:
        return node not in self._names

    def accumulator_type(self, reduction: Scalar) -> str:
        return c.value_type(reduction.dtype)

    def accumulate(self, group: list[Scalar], totals: list[str], pragma: str = "") -> None:
        with self.loops(group[0].detail.variables, pragma):
            self.fold(group, totals, self.values([node.args[0] for node in group]))

    def fold(self, group: list[Scalar], totals: list[str], terms: list[str]) -> None:
        for total, node, term in zip(totals, group, terms, strict=True):
            self.line(f"{total} = {self.combined(node.detail.kind, node.dtype, total, term)};")

    def report_overflow(self, condition: str) -> None:
        self.reports = True
        self.line(f"if (const i32 found = {condition}) flag[1] = found;")

    def watch_finite(self, values: Sequence[Scalar]) -> None:
        if names := self.values([part for value in values for part in must_be_finite(value)]):
            self.report_overflow(" | ".join(f"!(fabsf({name}) <= 3.40282347e38f)" for name in names))

    def store(self, store: Store, combine: str | None = None) -> None:
        value, mask = self.values([store.value, store.mask])
        dtype, target = store.slot.dtype, f"{self.buffer(store.slot)}[{self.size(store.address)}]"
        with self.scope(f"if ({mask})") if store.mask is not TRUE else contextlib.nullcontext():
            if combine:
                before = self.let(c.value_type(dtype), c.decoded(dtype, target))
                value = self.let(c.value_type(dtype), self.combined(combine, dtype, before, value))
            self.line(f"{target} = {c.encoded(dtype, value)};")
            if store.slot.watched:
                self.report_overflow(f"overflows_float16({value})")
            self.watch_finite([store.value])
