"""Writes scalar expressions as Triton statements over tiles."""

from __future__ import annotations

import math

from tactica.backends.c_emitter import Writer, by_varying_factor
from tactica.backends.cuda.emitter import Widths, allows_fast_math, exact_nodes
from tactica.backends.overflow import must_be_finite
from tactica.backends.specs import TRUE, Store
from tactica.backends.tactics import KernelOptions
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, F16, F32, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Size

TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8", "uint8": "u8", "int32": "i32"}
TYPES |= {"int64": "i64", "bool": "u8", "float8_e4m3fn": "fp8e4nv"}
"""In a kernel's signature."""
_ANY_TYPE = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}", "abs": "tl.abs({})", "lt": "{} < {}",
    "le": "{} <= {}", "eq": "{} == {}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}",
    "select": "tl.where({}, {}, {})", "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)", "not": "~{}",
}  # fmt: skip
_ON_FLOATS = {
    "div": "libdevice.div_rn({}, {})", "exact_mul": "libdevice.mul_rn({}, {})", "round": "libdevice.rint({})",
    "finite": "{}", "pow": "libdevice.pow({}, {})", "sigmoid": "1 / (1 + libdevice.exp(-{}))",
    **{name: f"libdevice.{name}({{}})" for name in ("floor", "ceil", "sqrt", "erf", "tanh")},
    **{name: f"libdevice.{name}({{}})" for name in ("exp", "expm1", "log", "log1p")},
}  # fmt: skip
_TANH = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{}], tl.float32, True, 1)'
_FAST = {
    "div": "{} / {}", "exp": "tl.exp({})", "sigmoid": "tl.sigmoid({})", "tanh": _TANH,
    "erf": _TANH.replace("{}", "{0} * (1.12837917 + 0.1009 * {0} * {0})"),
}  # fmt: skip
_STRUCTURAL = {"const", "operand", "size", "load", "cast", "bitcast"}


def type_name(dtype: DType) -> str:
    return {"bool": "tl.int1", "float8_e4m3fn": "tl.float8e4nv"}.get(dtype.name, f"tl.{dtype.name}")


def can_write(*roots: Scalar) -> bool:
    for node in scalars.walk(*roots):
        known = node.op in _STRUCTURAL or node.op in _ANY_TYPE or (node.op in _ON_FLOATS and node.dtype.is_float)
        if not known or node.dtype.name not in TYPES:
            return False
    return True


class TritonEmitter(Writer):
    indent = "    "

    def __init__(self, options: KernelOptions, output: DType, roots: list[Scalar]) -> None:
        super().__init__()
        self.widths = Widths(options)
        self._fast, self._exact = allows_fast_math(options, output), exact_nodes(roots)
        self._masks: dict[Atom, str] = {}

    def let(self, text: str) -> str:
        name = f"t{len(self.lines)}"
        self.line(f"{name} = {text}")
        return name

    def define_tile(self, variable: Size, start: str, length: int, axis: int, extent: Size) -> str | None:
        """Let a variable run along one axis of a tile. Gives the mask of its valid values, if any may not be."""
        name = self.let(f"({start} + tl.arange(0, {length}))[{'None, :' if axis else ':, None'}]")
        mask = None if sizes.divisible(extent, length) else self.let(f"{name} < {self.size(extent)}")
        self.define(variable, name)
        if mask and not isinstance(variable, int):
            self._masks[sizes.atom_of(variable)] = mask
        return mask

    def _parameter(self, size: Size) -> str:
        """Its constant factor stays in the text, from which the compiler learns the alignment."""
        if isinstance(size, int):
            return f"({size})"
        factor = sizes.content(size)
        name = self.parameter("i32" if self.widths.is_narrow(size) else "i64", size // factor)
        return name if factor == 1 else f"({name} * {factor})"

    def size(self, size: Size) -> str:
        if isinstance(size, int) or not size.varying:
            return self._parameter(size)
        if size.atom:
            return self._atom(size.atom)
        if size not in self._names:
            groups, constant = by_varying_factor(size)
            kind = "tl.int32" if self.widths.is_narrow(size) else "tl.int64"
            terms = [
                " * ".join([self._parameter(factor), *(f"tl.cast({self._atom(atom)}, {kind})" for atom in monomial)])
                for monomial, factor in groups.items()
            ]
            self._names[size] = self.let(" + ".join([*terms, str(constant)]))
        return self._names[size]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.kind == "data":
                text = self.value(atom.args[0])
            elif atom.kind in ("ge0", "eq0"):
                text = f"({self._test(atom)}).to(tl.int32)"
            else:
                a, b = map(self.size, atom.args)
                text = {"div": f"{a} // {b}", "mod": f"{a} % {b}"}.get(atom.kind, f"tl.{atom.kind}imum({a}, {b})")
                if atom.kind in ("div", "mod") and not all(map(sizes.nonnegative, atom.args)):
                    rest = self.let(f"({a} % {b} + {b}) % {b}")  # Triton's division truncates.
                    text = rest if atom.kind == "mod" else f"({a} - {rest}) // {b}"
            self._names[atom] = self.let(text)
        return self._names[atom]

    def _test(self, atom: Atom) -> str:
        return f"{self.size(atom.args[0])} {'>=' if atom.kind == 'ge0' else '=='} 0"

    def _conditions(self, mask: Size) -> list[str]:
        (monomial, coefficient), *others = sizes.terms(mask)
        if others or coefficient != 1:
            return [f"({self.size(mask)} != 0)"]
        return [
            f"({self._test(atom)})"
            if atom.varying and atom.kind in ("ge0", "eq0")
            else f"({self.size(sizes.of_atom(atom))} != 0)"
            for atom in monomial
        ]

    def element(self, load: Scalar, shape: str = "") -> str:
        """A load as it is stored, broadcast to `shape`."""
        slot, (address,), mask = load.detail
        tests = [*self._conditions(mask), *(text for atom, text in self._masks.items() if atom in load.free)]
        pointer = f"{self.buffer(slot)} + {self.size(address)}" + (f" + tl.zeros({shape}, tl.int32)" if shape else "")
        if not tests:
            return self.let(f"tl.load({pointer})")
        inside = self.let(" & ".join(tests))
        if not shape and not sizes.free(mask) <= sizes.free(address):
            pointer += f" + tl.zeros_like({inside}).to(tl.int32)"
        return self.let(f"tl.load({pointer}, {inside}, {0.0 if slot.dtype.is_float else 0})")

    def value(self, root: Scalar) -> str:
        for node in scalars.walk(root, into=lambda node: node not in self._names):
            if node not in self._names:
                self._names[node] = self.let(self._computed(node))
        return self._names[root]

    def _computed(self, node: Scalar) -> str:
        args, kind = [self._names[arg] for arg in node.args], type_name(node.dtype.compute)
        match node.op:
            case "const":
                number = repr(node.number) if math.isfinite(node.number) else f"float('{node.number}')"
                return f"tl.full((), {number}, {kind})"
            case "operand":
                return str(node.detail)
            case "size" | "load":
                text = self.size(node.detail) if node.op == "size" else self.element(node)
                return f"{text} != 0" if node.dtype is BOOL else f"tl.cast({text}, {kind})"
            case "cast":
                return f"{args[0]} != 0" if node.dtype is BOOL else f"{args[0]}.to({type_name(node.dtype)}).to({kind})"
            case "bitcast":
                return f"{args[0]}.to({kind}, bitcast=True)"
        fast = self._fast and node.dtype.compute is F32 and node not in self._exact
        return (_FAST if fast else {}).get(node.op, (_ANY_TYPE | _ON_FLOATS)[node.op]).format(*args)

    def store(self, store: Store, shape: str, masks: list[str | None]) -> None:
        value = self.value(store.value)
        masks = masks if store.mask is TRUE else [*masks, self.value(store.mask)]
        pointer = f"{self.buffer(store.slot)} + {self.size(store.address)} + tl.zeros({shape}, tl.int32)"
        self.line(f"tl.store({pointer}, {value}, {' & '.join(filter(None, masks)) or None})")
        if store.slot.watched:
            self.reports, size = True, self.let(f"tl.abs({value}) + tl.zeros({shape}, tl.float32)")
            finite = " & ".join([f"({size} < float('inf'))", *filter(None, masks)])
            with self.scope(f"if tl.max({size}) >= {F16.largest}:"):
                self.line(f"tl.store(flag + 1, 1, tl.max(tl.where({finite}, {size}, 0.0)) >= {F16.largest})")
        for steps in must_be_finite(store.value):
            self.reports, size = True, self.let(f"tl.abs({self.value(steps)}) + tl.zeros({shape}, tl.float32)")
            lost = " & ".join([f"(({size} != {size}) | ({size} == float('inf')))", *filter(None, masks)])
            self.line(f"tl.store(flag + 1, 1, tl.max(({lost}).to(tl.int32)) > 0)")
