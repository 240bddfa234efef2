"""Turns an operation over tensors into a spec over slots."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import Attention, Contraction, Conv, KeyRanges, MatMul, Window
from tactica.ir.dtypes import BOOL, F16
from tactica.ir.ops import LoopGroup, LoopNest, Op, Primitive, Scatter
from tactica.ir.packed_weights import PackedMatMul, PackedWeights, unpacked
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Shape, Size
from tactica.ir.tensors import Phase, Tensor
from tactica.ir.values import Values

from . import specs
from .loop_order import in_memory_order
from .overflow import may_overflow
from .specs import (
    AttentionSpec,
    GemmSpec,
    LoopSpec,
    NormedGemmSpec,
    PackedGemmSpec,
    PrimitiveSpec,
    Slot,
    Spec,
    Store,
    Strided,
)

_NO_WINDOW = Window((), (), ())


@dataclass(frozen=True)
class Described:
    kind: str
    spec: Spec
    tensors: tuple[Tensor, ...]
    """The tensor of each slot."""
    flops: Size = 0


def _named(prefix: str, shape: Sequence[Size]) -> Shape:
    return tuple(sizes.index(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def _active(shape: Sequence[Size]) -> Size:
    return sizes.product(sizes.ge(extent, 1) for extent in shape if sizes.hi(extent) <= 1)


def _reduce(kind: str, variables: Shape, extents: Sequence[Size], body: Scalar) -> Scalar:
    active = _active(extents)
    guarded = scalars.select(active, rewrite.Rewriter(mask=active).scalar(body), scalars.identity(kind, body.dtype))
    return scalars.reduce(kind, specs.moving(variables), guarded)


def _safe_to_hoist(value: Scalar) -> Scalar:
    """Mask the loads that an empty reduction does not move, as of a broadcast: kernels do those ahead of its loop."""
    masked = {}
    for node in scalars.walk(value) if value.reduces else ():
        extents = map(sizes.extent_of, node.detail.variables) if node.op == "reduce" else ()
        for extent in (extent for extent in extents if sizes.lo(extent) == 0):
            for load in scalars.loads(node):
                slot, (address,), mask = load.detail
                if not any(atom.kind == "index" and atom.args[1] == extent for atom in load.free):
                    masked[load] = scalars.load(slot, (address,), mask * sizes.inside(address, slot.count))
    return rewrite.Rewriter(replace=masked).scalar(value) if masked else value


def _times(op: Contraction, a: Scalar, b: Scalar) -> Scalar:
    return a.to(op.result.dtype.compute) * b.to(op.result.dtype.compute)


class _Describer:
    def __init__(self, op: Op, hint: Values, slots: dict[Tensor, Slot] | None = None) -> None:
        self._op, self._hint = op, hint
        self.slots = {} if slots is None else slots
        reductions = [node for node in scalars.walk(*op.bodies()) if node.op == "reduce"]
        bound = list(dict.fromkeys(variable for node in reductions for variable in node.detail.variables))
        self._reduced = rewrite.binding(bound, _named("r", list(map(sizes.extent_of, bound))))
        for tensor in op.outputs:
            self._slot(tensor)

    def _slot(self, tensor: Tensor) -> Slot:
        whole = tensor.whole
        if whole not in self.slots:
            fixed = whole.phase is Phase.WEIGHTS and self._op.output.phase is not Phase.WEIGHTS
            narrowed = tensor in self._op.outputs and tensor.is_narrowed
            watched = narrowed and may_overflow(self._op, tensor)
            self.slots[whole] = Slot(
                len(self.slots), whole.stored_as, whole.numel, fixed, watched, whole.is_finite, narrowed
            )
        return self.slots[whole]

    def _flattened(self, load: Scalar) -> Scalar:
        source, indices, mask = load.detail
        return scalars.load(self._slot(source), (source.address(indices),), mask).to(source.dtype)

    def _rewriter(self, atoms: dict[Atom, Size]) -> rewrite.Rewriter:
        return rewrite.Rewriter(atoms | self._reduced, on_load=self._flattened)

    def _store(self, rewriter: rewrite.Rewriter, at: Shape, value: Scalar, position: int = 0) -> Store:
        output = self._op.outputs[position]
        return Store(self._slot(output), output.address(rewriter.sizes(at)), _safe_to_hoist(rewriter.scalar(value)))

    def step(self, op: Op) -> tuple[str, Spec, Size]:
        """Its kind, its spec and its FLOPs."""
        if isinstance(op, RecurrentLayer):
            return op.recurrence.kind, self.recurrent_layer(op), 2 * op.output.numel * op.weights.shape[1]
        if isinstance(op, Primitive):
            return op.operation.kind, self.primitive(op), 0
        if isinstance(op, Attention):
            width = op.shape[-1] + op.views["q"].shape[-1]
            return "attention", self.attention(op), 2 * sizes.product(op.shape[:-1]) * width * op.views["k"].shape[-2]
        if isinstance(op, Conv):
            return "conv", self.conv(op), 2 * sizes.product((*op.shape, *op.views["b"].shape[1:]))
        if isinstance(op, MatMul):
            spec = self.packed_matmul(op) if isinstance(op, PackedMatMul) else self.matmul(op)
            return "matmul", spec, 2 * sizes.product(op.shape) * op.views["b"].shape[-1]
        if isinstance(op, Scatter):
            return "scatter", self.scatter(op), 0
        assert isinstance(op, LoopNest)
        return "loop", self.loop(op), 0

    def loop(self, op: LoopNest) -> LoopSpec:
        order = [axis for axis in op.output.axis_order if not isinstance(op.variables[axis], int)]
        variables = _named("x", [op.output.shape[axis] for axis in order])
        rewriter = self._rewriter(rewrite.binding([op.variables[axis] for axis in order], variables))
        stored = enumerate(((op.variables, op.body), *op.extra_outputs))
        store, *extra_outputs = (self._store(rewriter, at, value, position) for position, (at, value) in stored)
        spec = LoopSpec(variables, store, active=_active(op.output.shape), extra_outputs=tuple(extra_outputs))
        return in_memory_order(spec, self._hint)

    def scatter(self, op: Scatter) -> LoopSpec:
        own = specs.moving(op.parallel), specs.moving(op.serial)
        parallel, serial = (_named(p, list(map(sizes.extent_of, part))) for p, part in zip("xy", own, strict=True))
        rewriter = self._rewriter(rewrite.binding((*own[0], *own[1]), (*parallel, *serial)))
        at = tuple(map(scalars.as_index, op.targets, op.output.shape))
        store = replace(self._store(rewriter, at, op.value), mask=rewriter.scalar(op.mask))
        return LoopSpec(parallel, store, serial, op.combine, _active(op.extents) * sizes.ge(op.output.numel, 1))

    def primitive(self, op: Primitive) -> PrimitiveSpec:
        return PrimitiveSpec(op.operation, tuple(map(self._slot, op.outputs)), tuple(map(self._slot, op.arguments)))

    def recurrent_layer(self, op: RecurrentLayer) -> specs.RecurrenceSpec:
        shape, weights = op.recurrence.shape, self._slot(op.weights)
        _, direction, item, unit = variables = _named("x", shape)
        cell = op.recurrence.mapped(self._rewriter(rewrite.binding(op.recurrence.variables, variables)).scalar)
        time = scalars.as_index(scalars.clamp(cell.time, 0, shape[0] - 1), shape[0])
        places = [(time, item, direction, unit), *[variables[1:]] * (len(op.outputs) - 1)]
        stored = zip(op.outputs, places, cell.results, strict=True)
        stores = tuple(Store(self._slot(tensor), tensor.address(at), value) for tensor, at, value in stored)
        slots, is_watched = tuple(self.slots.values()), weights.dtype is F16 and op.weights.dtype is not F16
        outputs, inputs = slots[: len(stores)], slots[len(stores) :]
        return specs.RecurrenceSpec(replace(cell, variables=variables), outputs, inputs, weights, stores, is_watched)

    def _operand(self, op: Contraction, name: str, batch: Shape) -> Strided:
        tensor, view = getattr(op, name), op.views[name]
        own = view.variables[len(batch) :]
        form = sizes.linear(tensor.address(view.indices), own)
        assert form is not None
        offset = rewrite.Rewriter(rewrite.binding(view.variables[: len(batch)], batch)).size(form[0])
        return Strided(self._slot(tensor), offset, view.shape[len(batch) :], form[1])

    def _epilogue(self, op: Contraction, point: Sequence[Size]) -> Store:
        rewriter = self._rewriter(rewrite.binding(op.variables, point))
        mask = scalars.of_size(rewriter.size(op.store_mask), BOOL)
        return replace(self._store(rewriter, op.store_at, op.epilogue), mask=mask)

    def _second(self, op: Contraction, point: Sequence[Size]) -> specs.SecondOutput | None:
        if op.second is None:
            return None
        store = self._store(self._rewriter(rewrite.binding(op.variables, point)), op.second.at, op.second.value, 1)
        loop = _Describer(op.second.loop, self._hint, self.slots).loop(op.second.loop)
        return specs.SecondOutput(loop, replace(store, mask=self._epilogue(op, point).mask), op.second.is_moments)

    def _generic(self, op: Contraction, variables: Shape, point: Shape, *results: Scalar) -> LoopSpec:
        store = self._epilogue(op, point).with_result(*map(_safe_to_hoist, results))
        moving = specs.moving(variables)
        if form := sizes.linear(store.address, moving):
            strides = dict(zip(moving, map(self._hint, form[1]), strict=True))
            moving = tuple(sorted(moving, key=lambda variable: -strides[variable]))
        return LoopSpec(moving, store, active=_active(op.shape))

    def matmul(self, op: MatMul) -> GemmSpec:
        batch = _named("g", op.shape[:-2])
        a, b = self._operand(op, "a", batch), self._operand(op, "b", batch)
        row, column, k = sizes.index("m", op.shape[-2]), sizes.index("n", op.shape[-1]), sizes.index("k", a.shape[1])
        step = 2 if op.is_paired else 1
        stored = sizes.index("n", op.shape[-1] // step)
        terms = (_times(op, a.load(row, k), b.load(stored * step + odd, k)) for odd in range(step))
        results = [_reduce("add", (k,), a.shape[1:], term) for term in terms]
        generic = self._generic(op, (*batch, row, stored), (*batch, row, stored * step), *results)
        store, (rows, columns) = self._epilogue(op, (*batch, row, column)), op.shape[-2:]
        fields = specs.moving(batch), row, column, rows, columns, a, b, _NO_WINDOW, (), store
        stored_rows = zip(op.outputs[1:], op.row_outputs, strict=False)
        of_rows = tuple(Store(self._slot(tensor), tensor.address([row]), value) for tensor, value in stored_rows)
        moments = self._slot(op.moments) if op.moments else None
        if not (statistics := specs.row_statistics(a, row, (store, *of_rows), moments)):
            return GemmSpec(*fields, generic, op.is_paired, second=self._second(op, (*batch, row, column)))
        once = tuple(replace(one, mask=scalars.of_size(sizes.eq(stored, 0), BOOL)) for one in of_rows)
        generic = replace(generic, extra_outputs=once).rewritten(rewrite.Rewriter(replace=statistics))
        return NormedGemmSpec(*fields, generic, op.is_paired, is_unscaled=True, row_outputs=of_rows, moments=moments)

    def packed_matmul(self, op: PackedMatMul) -> PackedGemmSpec:
        for tensor in op.find_inputs():  # So that the slot of `b` comes last.
            self._slot(tensor)
        gemm, own = self.matmul(op), op.weights
        zeros, gains = (self._slot(tensor) if tensor else None for tensor in (own.zeros, own.gains))
        weights = PackedWeights(own.packing, self._slot(own.words), self._slot(own.scales), zeros, own.zero, gains)
        del self.slots[op.b]

        def from_packed(load: Scalar) -> Scalar:
            slot, (address,), _ = load.detail
            return unpacked(weights, *sizes.unflatten(address, op.b.shape)) if slot == gemm.b.slot else load

        return PackedGemmSpec(gemm, weights, gemm.generic.rewritten(rewrite.Rewriter(on_load=from_packed)))

    def conv(self, op: Conv) -> GemmSpec:
        a, b = self._operand(op, "a", ()), self._operand(op, "b", ())
        images, space, columns, channels = op.shape[0], op.shape[2:], op.shape[1] // op.groups, b.shape[1]
        rows = images * sizes.product(space)
        group, row, column = sizes.index("g0", op.groups), sizes.index("m", rows), sizes.index("n", columns)
        a = Strided(a.slot, a.offset + group * channels * a.strides[1], (images, channels, *a.shape[2:]), a.strides)
        b = Strided(b.slot, b.offset + group * columns * b.strides[0], (columns, *b.shape[1:]), b.strides)

        (image, *pixel), (channel, *taps) = _named("x", (images, *space)), _named("k", b.shape[1:])
        at = op.window.positions(pixel, taps)
        inside = sizes.product(map(sizes.inside, at, a.shape[2:]))
        term = _times(op, a.load(image, channel, *at, mask=inside), b.load(column, channel, *taps))
        result = _reduce("add", (*taps, channel), b.shape[1:], term)
        generic = self._generic(op, (image, *pixel, group, column), (image, group * columns + column, *pixel), result)

        image, *pixel = sizes.unflatten(row, (images, *space))
        point, batch = (image, group * columns + column, *pixel), specs.moving([group])
        store, second = self._epilogue(op, point), self._second(op, point)
        return _as_matmul(
            GemmSpec(batch, row, column, rows, columns, a, b, op.window, space, store, generic, second=second)
        )

    def attention(self, op: Attention) -> AttentionSpec:
        batch = _named("g", op.shape[:-2])
        q, k, v = (self._operand(op, name, batch) for name in "qkv")
        row, column, key = sizes.index("m", op.shape[-2]), sizes.index("n", op.shape[-1]), sizes.index("j", k.shape[0])
        point = (*batch, row, column)
        rewriter = self._rewriter(rewrite.binding((*op.variables, op.key), (*point, key)))
        score, ranges = rewriter.scalar(op.score), op.key_ranges and KeyRanges(*map(rewriter.scalar, op.key_ranges))
        store = self._epilogue(op, point)

        feature = sizes.index("k", q.shape[1])
        product = _reduce("add", (feature,), q.shape[1:], q.load(row, feature) * k.load(key, feature))
        scored = replace(store, value=score).with_result(product).value.to(product.dtype)
        weight = scalars.apply("exp", scored - scalars.reduce("max", [key], scored))
        result = normalized(scalars.reduce("add", [key], weight * v.load(key, column)), weight, key, op.zero_nans)
        generic = self._generic(op, point, point, result)
        fields = specs.moving(batch), row, column, key, q, k, v, score, op.zero_nans, store, generic
        return AttentionSpec(*fields, op.scale, ranges, op.softcap)


def normalized(weighted: Scalar, weight: Scalar, key: Size, zero_nans: bool) -> Scalar:
    """A weighted sum of values, over the sum of the weights. With no keys at all it is 0."""
    total = scalars.reduce("add", [key], weight)
    usable = total > 0 if zero_nans else ~scalars.equal(total, 0)
    return scalars.select(usable, weighted / total, 0)


def _as_matmul(spec: GemmSpec) -> GemmSpec:
    """A convolution of single pixels that lie evenly in memory is a plain GEMM."""
    a, b, window = spec.a, spec.b, spec.window
    if set(spec.taps) != {1} or set(window.pads) != {0}:
        return spec
    if any(
        not sizes.nonnegative(n - 1 - (o - 1) * s)
        for n, o, s in zip(a.shape[2:], spec.space, window.strides, strict=True)
    ):
        return spec
    image, *pixel = sizes.unflatten(spec.row, (a.shape[0], *spec.space))
    form = sizes.linear(sizes.dot((image, 0, *window.positions(pixel, [0] * len(pixel))), a.strides), [spec.row])
    if form is None or form[0] != 0:
        return spec
    a = Strided(a.slot, a.offset, (spec.rows, a.shape[1]), (form[1][0], a.strides[1]))
    return replace(spec, a=a, b=Strided(b.slot, b.offset, b.shape[:2], b.strides[:2]), window=_NO_WINDOW, space=())


def _group(op: LoopGroup, hint: Values) -> Described:
    """One flat loop, at each point of which every member that has so many takes one of its own."""
    slots: dict[Tensor, Slot] = {}
    describers = [_Describer(member, hint, slots) for member in op.members]
    loops = [
        describer.loop(member) if isinstance(member, LoopNest) else describer.scatter(member)
        for describer, member in zip(describers, op.members, strict=True)
    ]
    counts = [specs.volume(loop.variables) * loop.active for loop in loops]
    lanes = next(n for n in (8, 4, 2, 1) if all(sizes.divisible(count, n) for count in counts))
    longest = functools.reduce(sizes.maximum, (count // lanes for count in counts)) * lanes
    point, stores = sizes.index("point", longest), []
    for loop, count in zip(loops, counts, strict=True):
        inside = sizes.lt(point // lanes, count // lanes)
        stores.append(loop.store.at(specs.point_at(loop.variables, point), inside))
    return Described("loop", LoopSpec(specs.moving([point]), stores[0], extra_outputs=tuple(stores[1:])), tuple(slots))


def describe(op: Op, hint: Values) -> Described:
    if isinstance(op, LoopGroup):
        return _group(op, hint)
    describer = _Describer(op, hint)
    kind, spec, flops = describer.step(op)
    return Described(kind, spec, tuple(describer.slots), flops)
