"""Sequences and optionals. A sequence that is put together and read in plain sight never leaves the device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import onnx

from tactica.importer import objects
from tactica.importer.branching import boxed, for_each_side, unboxed
from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.objects import Container, Form, Listed, common_form, container, form_of, on_host
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, I64, OBJECT
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .control import Body, repeat
from .views import concat, narrowed, reshaped, unsqueeze

_MAX_LISTED = 1024
_WHEN = "if the sequence is an input or output, crosses a Loop or an If, or is indexed by data"


def _form(sequence: Tensor) -> Form:
    if not (isinstance(sequence, Container) and sequence.form.sequence):
        raise ValueError("its first input must be a sequence")
    return sequence.form


def _with(g: Builder, form: Form, *items: Tensor) -> Form:
    forms = [form_of(g, item) for item in items]
    if any(one.sequence for one in forms):
        raise ValueError("a sequence cannot hold another")
    return common_form(form, *forms)


def _listed(g: Builder, form: Form, items: Sequence[Tensor]) -> Listed:
    def build() -> Tensor:
        return on_host(g, "containers.construct", items, container(form))[0]

    def at(position: Size) -> Tensor:
        return items[position] if isinstance(position, int) else _host_item(g, build(), position)

    return Listed(OBJECT, (), form=form, length=len(items), at=at, build=build)


def _items(sequence: Tensor) -> list[Tensor] | None:
    if isinstance(sequence, Listed) and isinstance(sequence.length, int) and sequence.length <= _MAX_LISTED:
        return [sequence.at(position) for position in range(sequence.length)]
    return None


def _number(g: Builder, size: Size) -> Tensor:
    return g.from_elements([], [scalars.of_size(size)], I64)


def _host_item(g: Builder, sequence: Tensor, position: Tensor | Size) -> Tensor:
    form = replace(_form(sequence), sequence=False)
    is_typed = len(form.shapes) == 1 and not form.sources
    result = objects.unknown(g, form.dtype, form.shapes[0]) if form.dtype and is_typed else container(form)
    where = position if isinstance(position, Tensor) else _number(g, position)
    return on_host(g, "containers.at", [sequence, where], result)[0]


def _length(g: Builder, sequence: Tensor) -> Size:
    _form(sequence)
    return sequence.length if isinstance(sequence, Listed) else objects.found_size(g, "containers.length", [sequence])


def _position(g: Builder, given: Tensor, length: Size, last: Size) -> Size:
    position = g.size(unboxed(g, given))
    fits = sizes.ge(position, -length) * sizes.le(position, last)
    g.require(fits, "its position, {}, to lie within a sequence of {}", position, length)
    return position + length * sizes.lt(position, 0)


@lowering("SequenceEmpty", host=_WHEN)
def sequence_empty(g: Builder, *, dtype: int = onnx.TensorProto.FLOAT) -> Tensor:
    return _listed(g, Form(element_type(dtype), sequence=True), [])


@lowering("SequenceConstruct", takes="containers", host=_WHEN)
def sequence_construct(g: Builder, *items: Tensor) -> Tensor:
    return _listed(g, _with(g, Form(form_of(g, items[0]).dtype, sequence=True), *items), items)


@lowering("SequenceLength", takes="containers", host=_WHEN)
def sequence_length(g: Builder, sequence: Tensor) -> Tensor:
    return _number(g, _length(g, sequence))


@lowering("SequenceAt", takes="containers", host=_WHEN)
def sequence_at(g: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    if isinstance(sequence, Listed):
        return sequence.at(_position(g, position, sequence.length, sequence.length - 1))
    return _host_item(g, sequence, position)


@lowering("SequenceInsert", takes="containers", host=_WHEN)
def sequence_insert(g: Builder, sequence: Tensor, item: Tensor, position: Tensor | None = None) -> Tensor:
    form = _with(g, _form(sequence), item)
    if (items := _items(sequence)) is not None:
        where = len(items) if position is None else _position(g, position, len(items), len(items))
        if isinstance(where, int):
            return _listed(g, form, [*items[:where], item, *items[where:]])
    return on_host(g, "containers.insert", [sequence, item, *filter(None, [position])], container(form))[0]


@lowering("SequenceErase", takes="containers", host=_WHEN)
def sequence_erase(g: Builder, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    form, position = _form(sequence), position or _number(g, -1)
    if (items := _items(sequence)) is not None:
        where = _position(g, position, len(items), len(items) - 1)
        if isinstance(where, int):
            return _listed(g, form, [*items[:where], *items[where + 1 :]])
    return on_host(g, "containers.erase", [sequence, position], container(form))[0]


@lowering("SplitToSequence", takes="strings", host=_WHEN)
def split_to_sequence(
    g: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    axis, keeps = axis_of(axis, x.rank), bool(keepdims) or split is not None
    extent, (dims,) = x.shape[axis], form_of(g, x).shapes
    kept = [1 if split is None else None] * keeps
    form = Form(x.dtype, ((*dims[:axis], *kept, *dims[axis + 1 :]),), sequence=True)

    def build() -> Tensor:
        return on_host(g, "containers.split", [x, *filter(None, [split])], container(form), axis=axis, keeps=keeps)[0]

    def piece(start: Size, length: Size) -> Tensor:
        part = narrowed(g, x, axis, start, length)
        return part if keeps else reshaped(g, part, replaced(x.shape, axis))

    if x.dtype is OBJECT or (split is not None and not isinstance(split.numel, int)):
        return build()
    if split is not None and split.rank:
        lengths = [g.dim(length) for length in g.sizes(split)]
        g.same(sizes.total(lengths), extent, "the sum of its parts and the size of the axis")
        return _listed(g, form, list(map(piece, itertools.accumulate(lengths, initial=0), lengths)))
    each = 1 if split is None else g.size(split)
    g.require(sizes.ge(each, 1), "parts of at least 1, not {}", each)

    def at(position: Size) -> Tensor:
        return piece(position * each, 1 if each == 1 else g.dim(sizes.minimum(each, extent - position * each)))

    return Listed(OBJECT, (), form=form, length=sizes.maximum(sizes.ceildiv(extent, each), 0), at=at, build=build)


@lowering("ConcatFromSequence", takes="containers", host=_WHEN)
def concat_from_sequence(g: Builder, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    form, items = _form(sequence), _items(sequence)
    if items and form.dtype is not OBJECT:

        def joined(*pieces: Tensor) -> list[Tensor]:
            return [concat(g, *(unsqueeze(g, piece, [axis]) if new_axis else piece for piece in pieces), axis=axis)]

        return for_each_side(g, [unboxed(g, item) for item in items], joined)[0]
    shapes = []
    for dims in objects.possible_shapes(g, form):
        if -len(dims) - new_axis <= axis < len(dims) + new_axis:
            along = axis % (len(dims) + new_axis)
            shapes.append((*dims[:along], None, *dims[along + 1 - new_axis :]))
    if not shapes:
        raise ValueError(f"its sequence holds no tensors that have an axis {axis}")
    result = container(Form(form.dtype, tuple(shapes)))
    return unboxed(g, on_host(g, "containers.concat", [sequence], result, axis=axis, stacks=bool(new_axis))[0])


@lowering("SequenceMap", takes="containers", host="always, but its body runs on the device")
def sequence_map(g: Builder, *inputs: Tensor, body: Body) -> list[Tensor]:
    sequences = [x for x in inputs if isinstance(x, Container) and x.form.sequence]
    count = _length(g, inputs[0])
    for other in sequences[1:]:
        g.same(count, _length(g, other), "the lengths of its sequences")

    def mapped(position: Size) -> list[Tensor]:
        return body(*(unboxed(g, sequence_at(g, x, _number(g, position))) if x in sequences else x for x in inputs))

    def step(trip: Size, so_far: list[Tensor]) -> tuple[Size, list[Tensor]]:
        return 1, [sequence_insert(g, *pair) for pair in zip(so_far, (boxed(g, y) for y in mapped(trip)), strict=True)]

    with g.block():
        forms = [boxed(g, result).form for result in mapped(g.symbols.fresh(hint=0))]
    return repeat(g, count, 1, [_listed(g, replace(form, sequence=True), []) for form in forms], step)


@lowering("Optional", takes="containers", host="if the optional is empty, an input or an output")
def optional(g: Builder, value: Tensor | None = None, *, type: onnx.TypeProto | None = None) -> Tensor:
    if value is not None:
        return value
    if type is None:
        raise ValueError("it needs an input or a type")
    return on_host(g, "containers.nothing", [], container(objects.declared_form(type)))[0]


@lowering("OptionalHasElement", takes="containers", host="if the optional may be empty")
def optional_has_element(g: Builder, value: Tensor | None = None) -> Tensor:
    may_lack = isinstance(value, Container) and not isinstance(value, Listed)
    count = objects.found_size(g, "containers.presence", [value]) if value and may_lack else int(value is not None)
    return g.from_elements([], [scalars.of_size(sizes.ge(count, 1), BOOL)], BOOL)


@lowering("OptionalGetElement", takes="containers", host="if the optional may be empty")
def optional_get_element(g: Builder, value: Tensor) -> Tensor:
    if not isinstance(value, Container) or isinstance(value, Listed):
        return value
    if value.form.sequence or value.form.sources or value.form.dtype is None:
        return on_host(g, "containers.content", [value], container(value.form))[0]
    return unboxed(g, value)
