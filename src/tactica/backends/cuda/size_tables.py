"""Kernels whose sizes depend on a count that the host does not know.

After each count, one thread works out the grid and the arguments that the host would have given each launch, and
stores them in a table. A launch gets the most blocks that it could need. Those past its true grid exit, and the others
load their arguments, and so do just what they would have done after a wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tactica.backends import c_operations as c
from tactica.backends.c_emitter import Writer
from tactica.backends.tactics import NAME, PendingLaunch, Source
from tactica.ir import sizes
from tactica.ir.constraints import Constraint
from tactica.ir.dtypes import DType
from tactica.ir.sizes import Atom, Expr, Size
from tactica.plan.launches import Argument, CudaKernel, Divisor, FaultFlag, Integer, Pointer

_LARGEST = 2**63 - 1
_SPELLINGS = {
    "div": "floor_div({0}, {1})",
    "mod": "{1} ? {0} - floor_div({0}, {1}) * {1} : 0",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "ge0": "{0} >= 0",
    "eq0": "{0} == 0",
}


def can_compute(size: Size, counts: frozenset[Atom]) -> bool:
    """Whether a table's kernel gets the host's value. It has only 64 bits, and would round floats in its own way."""
    seen, pending = {size}, [size]
    while pending:
        if max(-sizes.lo(part := pending.pop()), sizes.hi(part)) > _LARGEST:
            return False
        for atom in (atom for atom in sizes.atoms(part) if atom.kind != "symbol" and atom.free & counts):
            if atom.kind not in _SPELLINGS:
                return False
            pending += [arg for arg in atom.args if arg not in seen]
            seen.update(atom.args)
    return True


class SizeTable(Writer):
    """The table that follows the last of some counts.

    Its kernel's slots are the table, the counts and the tensor that holds the new count. The counts are int64, after
    one more that is 0 once a constraint is broken. From then on every grid is empty.
    """

    def __init__(self, counts: Sequence[Atom]) -> None:
        super().__init__()
        self.length = 0
        self._counts = frozenset(counts)
        *earlier, new = counts
        self.line(f"bool holds = {'counts[0]' if earlier else 'true'};")
        for at, atom in enumerate(earlier, 1):
            self._let(atom, f"counts[{at}]")
        self.line(f"counts[{len(counts)}] = {self._let(new, 'holds ? *count : 0')};")

    def _let(self, item: Expr | Atom, text: str) -> str:
        self._names[item] = name = f"t{len(self._names)}"
        self.line(f"const i64 {name} = {text};")
        return name

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"({size}LL)"
        if self._counts.isdisjoint(size.free):
            return self.parameter("i64", size)
        if size.atom:
            return self._atom(size.atom)
        if size in self._names:
            return self._names[size]
        terms = ([self._size(n)] * (n != 1 or not atoms) + list(map(self._atom, atoms)) for atoms, n in size.terms)
        return self._let(size, " + ".join(map(" * ".join, terms)))

    def _atom(self, atom: Atom) -> str:
        if self._counts.isdisjoint(atom.free):
            return self.parameter("i64", sizes.of_atom(atom))
        return self._names.get(atom) or self._let(atom, _SPELLINGS[atom.kind].format(*map(self._size, atom.args)))

    def require(self, constraint: Constraint, number: int | None) -> None:
        """With a number, it is reported in the fault flag too, unless an earlier fault may be its cause."""
        broken = f"holds && !{self._size(constraint.condition)}"
        if number is not None:
            self.reports = True
            subjects = (f"((i64 *)flag)[{at}] = {self._size(one)}; " for at, one in enumerate(constraint.subjects, 1))
            self.line(f"if ({broken} && !flag[0] && !flag[1]) {{ {''.join(subjects)}flag[0] = {-1 - number}; }}")
        self.line(f"if ({broken}) holds = false;")

    def _store(self, text: str) -> None:
        self.line(f"table[{self.length}] = {text};")
        self.length += 1

    def redirected(self, launch: CudaKernel[Size], source: Source, slot: int, is_taken: Size) -> PendingLaunch:
        """A launch of a `PlainSource` that reads this table, in a new slot. Its grid is still the true one."""
        before, _, rest = source.template.partition(f"{NAME}(")
        declarations, _, body = rest.partition(") {")
        declared = ["const i64 *size_table", "i64 first_size"]
        arguments: list[Argument[Size]] = [Pointer(slot), Integer(start := self.length)]
        lines = ["wait_for_previous();", "if (blockIdx.x >= size_table[first_size]) return;"]
        (blocks,) = launch.grid
        self._store(f"holds && {self._size(is_taken)} ? {self._size(blocks)} : 0")
        for declaration, argument in zip(declarations.split(", "), launch.arguments, strict=True):
            if isinstance(argument, (Integer, Divisor)) and sizes.free(argument.value) & self._counts:
                lines.append(f"const {declaration} = size_table[first_size + {self.length - start}];")
                value = self._size(argument.value)
                self._store(f"{_LARGEST}ULL / ({value} > 1 ? {value} : 1) + 1" if type(argument) is Divisor else value)
                continue
            declared.append(declaration)
            if isinstance(argument, Pointer) and argument.slot >= slot:  # Scratch is numbered after the buffers.
                argument = Pointer(argument.slot + 1)
            arguments.append(argument)
        text = "\n  ".join([f"{before}{NAME}({', '.join(declared)}) {{", *lines]) + body
        return PendingLaunch(replace(launch, arguments=tuple(arguments)), Source("cuda", source.label, text))

    def kernel(self, count_type: DType, dependent_launch: bool) -> PendingLaunch:
        """Call it last."""
        declared = ["i64 *table", "i64 *counts", f"const {c.storage_type(count_type)} *count"]
        declared += [*(f"i64 {name}" for name in self.parameters.values()), *["i32 *flag"] * self.reports]
        arguments: list[Argument[Size]] = [*map(Pointer, range(3)), *(Integer(size) for _, size in self.parameters)]
        arguments += [FaultFlag()] * self.reports
        head = f'extern "C" __global__ void {NAME}({", ".join(declared)}) {{'
        lines = [head, "  wait_for_previous();", "  let_next_start();", *self.lines, "  counts[0] = holds;", "}\n"]
        launch = CudaKernel((1,), 1, tuple(arguments), dependent_launch=dependent_launch)
        return PendingLaunch(launch, Source("cuda", "size_table", "\n".join(lines)))
