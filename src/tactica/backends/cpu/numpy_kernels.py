"""Loops as NumPy functions over a range of tasks. Each loop variable has an array axis of its own."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from tactica.backends import specs
from tactica.backends.c_emitter import by_varying_factor
from tactica.backends.overflow import must_be_finite
from tactica.backends.portable import PortableKernel
from tactica.backends.specs import LoopSpec, Slot
from tactica.backends.tactics import NAME, Implementation, PendingLaunch, Source
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Shape, Size
from tactica.plan.launches import NumpyKernel

from .c_kernels import tasks_and_inner

PRELUDE = """
def load(array, address, mask, kind):
    if not array.size:
        return np.zeros(np.shape(address), kind)
    found = array[np.clip(address, 0, array.size - 1)].astype(kind, copy=False)
    return found if mask is None else np.where(mask, found, np.zeros((), kind))

def reduce(function, term, variables, start):
    shape = np.broadcast_shapes(np.shape(term), *(variable.shape for variable in variables))
    axes = tuple(-variable.ndim for variable in variables)
    wide = np.float64 if function is np.add and start.dtype.kind == "f" else start.dtype
    return function.reduce(np.broadcast_to(term, shape), axes, wide, keepdims=True, initial=start).astype(start.dtype)

def checked(value, extent, flag, blame):
    wrapped = np.where(value < 0, value + extent, value)
    valid = (wrapped >= 0) & (wrapped < extent)
    if not valid.all():
        flag[0] = blame
    return np.where(valid, wrapped, 0)

def watch(value, mask, flag):
    if ((np.abs(value) >= 65504) & np.isfinite(value) & mask).any():
        flag[1] = 1

def watch_finite(value, mask, flag):
    if (~np.isfinite(value) & mask).any():
        flag[1] = 1

def store(array, address, value, mask, combine, *variables):
    address, value, mask, *_ = np.broadcast_arrays(address, value, mask, *variables)
    address, value = address[mask], value[mask].astype(array.dtype)
    if combine is None:
        array[address] = value
    else:
        combine.at(array, address, value)
"""
_UFUNCS = {"add": "np.add", "mul": "np.multiply", "max": "np.maximum", "min": "np.minimum", None: "None"}
_ATOMS = {
    "div": "np.floor_divide({}, {})", "mod": "np.mod({}, {})", "min": "np.minimum({}, {})", "max": "np.maximum({}, {})",
    "ge0": "({} >= 0).astype(np.int64)", "eq0": "({} == 0).astype(np.int64)",
}  # fmt: skip


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.parameters: list[Size] = []
        self.names: dict[object, str] = {}
        self._axes = 0

    def let(self, text: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}"

    def variable(self, variable: Size, ends: str | None = None) -> str:
        """Each new one gets an axis to the left of the others."""
        if isinstance(variable, int):
            return "np.zeros((), np.int64)"
        if (atom := sizes.atom_of(variable)) not in self.names:
            ends = ends or self.size(sizes.extent_of(variable))
            self.names[atom] = self.let(f"np.arange({ends}, dtype=np.int64).reshape(-1{', 1' * self._axes})")
            self._axes += 1
        return self.names[atom]

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"np.int64({(size + 2**63) % 2**64 - 2**63})"
        if size not in self.names:
            if size.varying:
                groups, constant = by_varying_factor(size)
                parts = [" * ".join([self.size(factor), *map(self._atom, atoms)]) for atoms, factor in groups.items()]
                self.names[size] = self.let(" + ".join([*parts, self.size(constant)]))
            else:
                self.names[size] = self.let(f"np.int64((p[{len(self.parameters)}] + 2**63) % 2**64 - 2**63)")
                self.parameters.append(size)
        return self.names[size]

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "index":
            return self.variable(sizes.of_atom(atom))
        if atom.kind == "data":
            return self.names[atom.args[0]]
        if atom not in self.names:
            self.names[atom] = self.let(_ATOMS[atom.kind].format(*map(self.size, atom.args)))
        return self.names[atom]

    def scalar(self, node: Scalar) -> str:
        args, kind = [self.names[arg] for arg in node.args], f"named({node.dtype.compute.name!r}).numpy"
        match node.op:
            case "const":
                return (
                    f"np.asarray({f'float.fromhex({node.detail!r})' if node.dtype.is_float else node.number}, {kind})"
                )
            case "size":
                return f"np.asarray({self.size(node.detail)}).astype({kind})"
            case "load":
                slot, (address,), mask = node.detail
                return f"load(b[{slot.index}], {self.size(address)}, {None if mask == 1 else self.size(mask)}, {kind})"
            case "reduce":
                start = self.scalar(scalars.identity(node.detail.kind, node.dtype))
                variables = ", ".join(map(self.variable, node.detail.variables))
                return f"reduce({_UFUNCS[node.detail.kind]}, {args[0]}, [{variables}], {start})"
            case "checked":
                return f"checked({args[0]}, {args[1]}, flag, {node.detail + 1})"
        return f"apply({node.op!r}, named({node.dtype.name!r}), {', '.join(args)})"


def _function(body: str, slots: Iterable[Slot], parameters: Shape, tasks: Size, work: Size) -> Implementation:
    source = Source("numpy", "loop", f"def {NAME}(b, p, flag, begin, end):\n{textwrap.indent(body, '    ')}\n")
    described = tuple((slot.index, slot.count, slot.dtype) for slot in slots)
    return Implementation((PendingLaunch(NumpyKernel(parameters, tasks, work, described), source),))


def loop(spec: LoopSpec) -> Implementation:
    writer, (outer, inner) = _Writer(), tasks_and_inner(spec)
    task, looped = sizes.index("task", specs.volume(outer)), (*inner, *spec.serial)
    body = spec.rewritten(rewrite.Rewriter(specs.point_at(outer, task)))
    variables = [*map(writer.variable, reversed(looped)), writer.variable(task, "begin, end")]
    for node in scalars.walk(*body.roots()):
        writer.names[node] = writer.let(writer.scalar(node))
    for store in body.stores:
        place = f"b[{store.slot.index}]", writer.size(store.address)
        arguments = [*place, writer.names[store.value], writer.names[store.mask], _UFUNCS[spec.combine], *variables]
        writer.lines.append(f"store({', '.join(arguments)})")
        if store.slot.watched:
            writer.lines.append(f"watch({writer.names[store.value]}, {writer.names[store.mask]}, flag)")
        for steps in must_be_finite(store.value):
            writer.lines.append(f"watch_finite({writer.names[steps]}, {writer.names[store.mask]}, flag)")
    tasks = specs.volume(outer) * spec.active * sizes.ge(specs.volume(looped), 1)
    work = specs.work_per_point(spec, outer) // 4
    return _function("\n".join(writer.lines), specs.slots_of(spec), tuple(writer.parameters), tasks, work)


def portable(kernel: PortableKernel) -> Implementation:
    head = [f"{name} = b[{slot.index}]" for name, slot in kernel.arrays.items()]
    head += [f"{name} = p[{at}]" for at, name in enumerate(kernel.parameters)]
    body, parameters = "\n".join([*head, kernel.numpy]), tuple(kernel.parameters.values())
    return _function(body, kernel.arrays.values(), parameters, sizes.ge(kernel.tasks, 1), 1)
