"""Substitution through sizes and scalars, which simplifies as it goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tactica.ir import numerics, scalars, sizes
from tactica.ir.dtypes import BOOL
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Expr, Shape, Size

REBUILD: dict[str, Callable[..., Size]] = {
    "div": sizes.floordiv,
    "mod": sizes.mod,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "ge0": lambda size: sizes.ge(size, 0),
    "eq0": lambda size: sizes.eq(size, 0),
}
"""By an atom's kind, what makes it from other arguments."""


class Rewriter:
    """Replaces atoms by sizes, and passes each rebuilt load, or every rebuilt node, through a function.

    With a `mask`, every load is guarded by it too, for a body that is evaluated where it is not defined.
    """

    def __init__(
        self,
        atoms: Mapping[Atom, Size] | None = None,
        *,
        on_load: Callable[[Scalar], Scalar] | None = None,
        replace: Mapping[Scalar, Scalar] | None = None,
        mask: Size = 1,
    ) -> None:
        self._atoms = dict(atoms or {})
        self._keys = frozenset(self._atoms)
        self._on_load = on_load
        self._mask = mask
        self._scalars = dict(replace or {})
        self._sizes: dict[Expr, Size] = {}
        self._only_atoms = on_load is None and not replace and mask == 1

    def size(self, size: Size) -> Size:
        if isinstance(size, int) or (self._keys.isdisjoint(size.free) and (self._only_atoms or not size.varying)):
            return size
        if size not in self._sizes:
            if size.atom:
                replaced = self._atom(size.atom)
            else:
                replaced = sizes.total(sizes.product(map(self._atom, monomial)) * c for monomial, c in size.terms)
            self._sizes[size] = sizes.recombine(replaced)
        return self._sizes[size]

    def sizes(self, shape: Sequence[Size]) -> Shape:
        return tuple(map(self.size, shape))

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._atoms:
            if not atom.varying and self._keys.isdisjoint(atom.free):
                self._atoms[atom] = sizes.of_atom(atom)
            elif atom.kind == "data":
                self._atoms[atom] = scalars.as_index(self.scalar(atom.args[0]), self.size(atom.args[1]))
            elif atom.kind == "host":
                tree = numerics.map_tree(atom.args[0], self.size)
                self._atoms[atom] = sizes.make_atom(
                    "host", (tree, atom.lo, atom.hi), atom.lo, atom.hi, numerics.tree_sizes(tree)
                )
            elif atom.kind in REBUILD:
                self._atoms[atom] = REBUILD[atom.kind](*map(self.size, atom.args))
            else:
                self._atoms[atom] = sizes.of_atom(atom)
        return self._atoms[atom]

    def scalar(self, root: Scalar) -> Scalar:
        done = self._scalars
        if root not in done:
            for node in scalars.walk(root, into=self._is_pending):
                if node not in done:
                    done[node] = self._rebuild(node) if self._is_pending(node) else node
        return done[root]

    def _is_pending(self, node: Scalar) -> bool:
        return node not in self._scalars and not (self._only_atoms and self._keys.isdisjoint(node.free))

    def _rebuild(self, node: Scalar) -> Scalar:
        args = [self._scalars[arg] for arg in node.args]
        if node.op in numerics.OPERATIONS and tuple(args) == node.args:
            return node
        match node.op:
            case "const" | "operand":
                return node
            case "size":
                return scalars.of_size(self.size(node.detail), node.dtype)
            case "load":
                source, indices, mask = node.detail
                loaded = scalars.load(source, self.sizes(indices), self.size(mask) * self._mask)
                return self._on_load(loaded) if self._on_load and loaded.op == "load" else loaded
            case "reduce":
                return scalars.reduce(node.detail.kind, self.sizes(node.detail.variables), args[0])
            case "checked":
                # Where the mask is off, the index is 0, which must pass even if the axis is empty.
                value = scalars.select(scalars.of_size(self._mask, BOOL), args[0], 0)
                extent = scalars.as_size(args[1])
                assert extent is not None
                return scalars.checked(value, sizes.maximum(extent, 1 - self._mask), node.detail)
            case "cast":
                return scalars.cast(args[0], node.dtype)
            case "select":
                return scalars.select(*args)
            case "bitcast" | "across_threads":
                return scalars.node(node.op, node.dtype, tuple(args), node.detail)
        return scalars.apply(node.op, *args)


def binding(variables: Sequence[Size], values: Sequence[Size]) -> dict[Atom, Size]:
    """Pair loop variables with their values. A variable of extent 1 is the constant 0 and takes none."""
    return {sizes.atom_of(v): value for v, value in zip(variables, values, strict=True) if isinstance(v, Expr)}


def substitute(body: Scalar, variables: Sequence[Size], values: Sequence[Size]) -> Scalar:
    return Rewriter(binding(variables, values)).scalar(body)


def map_loads(body: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    return Rewriter(on_load=change).scalar(body)
