"""RNN, GRU and LSTM. One large GEMM projects the input before the time loop, and both directions step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import recurrence, scalars, sizes
from tactica.ir.dtypes import F32, I64
from tactica.ir.loops import variables
from tactica.ir.scalars import Scalar, apply, clamp, maximum, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_shape
from .contractions import matmul
from .control import count_through
from .indexing import stored_index, strict_index
from .views import concat, moved, narrowed, reshaped, transpose

_STEPS_PER_TRIP = 4
"""The host takes far longer to start a trip than the device takes for a step."""
_MAX_PERSISTENT_WORK = 2**29
"""With more multiplications than this in a step, a GEMM gains more from its tiles than its launch costs."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (partial(apply, "tanh"), ()),
    "sigmoid": (partial(apply, "sigmoid"), ()),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1, 0)),
    "leakyrelu": (lambda alpha, x: select(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: select(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda alpha, beta, x: apply("tanh", x * beta) * alpha, (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: select(x < 0, apply("expm1", x) * alpha, x), (1,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: maximum(x, 0) + apply("log1p", apply("exp", -abs(x))), ()),
}
"""Each with the defaults of the alpha and beta that it takes."""


class _Cell(NamedTuple):
    """What a cell sees at one hidden unit of one item, in the type in which it computes."""

    way: Size
    """The direction."""
    unit: Size
    states: list[Scalar]
    from_x: Callable[[int], Scalar]
    """X W + Wb, by gate."""
    from_h: Callable[[int], Scalar]
    """The stage's recurrent GEMM, by gate."""


class _Stage(NamedTuple):
    """Multiplies a state by the recurrent weights of some gates, and then updates states one after another."""

    source: int
    gates: range
    updates: dict[int, Callable[[_Cell], Scalar]]


class _Layer:
    """What the three have in common. States are [direction, batch, hidden], and the first is the hidden one."""

    def __init__(
        self,
        g: Builder,
        gates: int,
        defaults: Sequence[str],
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        first_h: Tensor | None = None,
        *,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        output_sequence: int = 0,
    ) -> None:
        check_among(direction, "direction", ("forward", "reverse", "bidirectional"))
        if (x.rank, w.rank, r.rank) != (3, 3, 3):
            raise ValueError("its input and both of its weights must have three dims")
        self.g, self._bias, self._clip, self._direction, self._layout = g, bias, clip, direction, layout
        self.dtype, self._x, self._w, self._r = x.dtype, moved(g, x, 1, 0) if layout else x, w, r
        self._steps, self._batch, _ = self._x.shape
        self._ways, self.hidden = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
        self._width = gates * self.hidden
        self.shape = (self._ways, self._batch, self.hidden)
        check_shape(g, w, "W", self._ways, self._width, x.shape[2])
        check_shape(g, r, "R", self._ways, self._width, self.hidden)
        check_shape(g, bias, "B", self._ways, 2 * self._width)
        check_shape(g, lengths, "sequence_lens", self._batch)
        self._lengths = lengths and g.loop(
            lengths.shape, lambda b: scalars.of_size(strict_index(g, lengths[b], self._steps + 1))
        )
        names = activations or [*defaults] * self._ways
        if len(names) < len(defaults) * self._ways or not all(name.lower() in _ACTIVATIONS for name in names):
            raise ValueError(f"it needs {len(defaults) * self._ways} known activations, but has {list(names)}")
        supplies = iter(activation_alpha), iter(activation_beta)
        found = (_ACTIVATIONS[name.lower()] for name in names)
        self._functions = [partial(function, *map(next, supplies, usual)) for function, usual in found]
        self._per_way = len(defaults)
        self.first_h = self.initial(first_h, "initial_h")

    def initial(self, given: Tensor | None, name: str) -> Tensor:
        if given is None:
            return self.g.loop(self.shape, lambda *_: scalars.const(0, self.dtype))
        state = moved(self.g, given, 1, 0) if self._layout else given
        check_shape(self.g, state, name, *self.shape)
        return self.g.loop(self.shape, lambda *i: state[i])

    def activate(self, which: int, at: _Cell, value: Scalar, clipped: bool = True) -> Scalar:
        value = clamp(value, -self._clip, self._clip) if clipped and self._clip is not None else value
        first, last = (self._functions[which + k * self._per_way](value) for k in (0, self._ways - 1))
        return select(sizes.eq(at.way, 0), first, last)

    def recurrent_bias(self, at: _Cell, gate: int) -> Scalar:
        return self._bias_at(at.way, self._width + gate * self.hidden + at.unit)

    def total(self, at: _Cell, gate: int) -> Scalar:
        """A gate before its activation. The recurrent GEMM comes last, since the rest need not wait for it."""
        return at.from_x(gate) + self.recurrent_bias(at, gate) + at.from_h(gate)

    def _bias_at(self, way: Size, position: Size) -> Scalar:
        wide = self.dtype.compute
        return scalars.const(0, wide) if self._bias is None else self._bias[way, position].to(wide)

    def _length(self, item: Size) -> Scalar:
        return scalars.of_size(self._steps) if self._lengths is None else self._lengths[item]

    def _time(self, way: Size, item: Size, step: Scalar) -> Scalar:
        """The time of a step, which is also the step of a time. Past an item's end both ways go forward."""
        backward = sizes.eq(way, 1) if self._ways == 2 else int(self._direction == "reverse")
        length = self._length(item)
        return select(backward, select(step < length, length - 1 - step, step), step)

    def _from_x(self, projected: Tensor, step: Scalar, way: Size, item: Size, unit: Size, gate: int) -> Scalar:
        time, position = stored_index(self._time(way, item, step), self._steps), gate * self.hidden + unit
        return projected[time, item, way * self._width + position].to(self.dtype.compute) + self._bias_at(way, position)

    def _is_persistent(self) -> bool:
        g, hidden = self.g, self.hidden
        fits = isinstance(hidden, int) and 0 < hidden <= recurrence.MAX_HIDDEN and self.dtype.compute is F32
        work = g.symbols.hint(sizes.product(self.shape) * self._width)
        return bool(g.is_for_gpu) and fits and sizes.hi(self._steps) > _STEPS_PER_TRIP and work <= _MAX_PERSISTENT_WORK

    def run(self, states: list[Tensor], *stages: _Stage) -> list[Tensor]:
        """The node's outputs. The stages may use states beyond those given, which last for one step."""
        g = self.g
        weights = transpose(g, reshaped(g, self._w, [self._ways * self._width, self._w.shape[2]]))
        steps_through = self._in_one_kernel if self._is_persistent() else self._from_the_host
        y, *ends = steps_through(matmul(g, self._x, weights), states, stages)
        return [moved(g, y, 2, 0), *(moved(g, end, 1, 0) for end in ends)] if self._layout else [y, *ends]

    def _in_one_kernel(self, projected: Tensor, states: list[Tensor], stages: Sequence[_Stage]) -> list[Tensor]:
        shape = (self._steps, *self.shape)
        step, way, item, unit = point = variables(shape)
        now, length = scalars.of_size(step), self._length(item)
        count = 1 + max(number for stage in stages for number in stage.updates)
        held, from_x = list(map(recurrence.state, range(count))), partial(self._from_x, projected, now, way, item, unit)

        def as_scalars(stage: _Stage) -> recurrence.Stage:
            at = _Cell(way, unit, list(held), from_x, recurrence.product)
            for number, update in stage.updates.items():
                at.states[number] = select(now < length, update(at), held[number])
            return recurrence.Stage(stage.source, stage.gates, tuple(at.states))

        initial = [state[way, item, unit].to(F32) for state in states] + [scalars.const(0, F32)] * (count - len(states))
        results = select(now < length, held[0], 0), *(select(length > 0, state, 0) for state in held[: len(states)])
        time = self._time(way, item, now)
        cell = recurrence.Recurrence(shape, point, tuple(initial), tuple(map(as_scalars, stages)), time, results)
        # With the directions side by side, the next layer's GEMM reads it in place.
        y = Tensor(self.dtype, (self._steps, self._batch, self._ways, self.hidden))
        ends = [Tensor(self.dtype, self.shape) for _ in states]
        self.g.add(recurrence.RecurrentLayer(outputs=[y, *ends], recurrence=cell, weights=self._r))
        return [moved(self.g, y, 2, 1), *ends]

    def _advance(self, projected: Tensor, stages: Sequence[_Stage], step: Scalar, before: list[Tensor]) -> list[Tensor]:
        g, hidden, wide, states = self.g, self.hidden, self.dtype.compute, dict(enumerate(before))
        multiplied = {stage.source for stage in stages}

        def element(stage: _Stage, from_h: Tensor, number: int, way: Size, item: Size, unit: Size) -> Scalar:
            def product(gate: int) -> Scalar:
                return from_h[way, item, (gate - stage.gates.start) * hidden + unit].to(wide)

            held = [state[way, item, unit].to(wide) for state in states.values()]
            new = stage.updates[number](
                _Cell(way, unit, held, partial(self._from_x, projected, step, way, item, unit), product)
            )
            kept = select(step < self._length(item), new, held[number]) if number < len(before) else new
            return kept.to(self.dtype if number in multiplied else wide)

        for stage in stages:
            weights = narrowed(g, self._r, 1, stage.gates.start * hidden, len(stage.gates) * hidden)
            from_h = matmul(g, states[stage.source], moved(g, weights, 1, 2))
            for number in stage.updates:
                states[number] = g.loop(self.shape, partial(element, stage, from_h, number))
        return list(states.values())[: len(before)]

    def _from_the_host(self, projected: Tensor, states: list[Tensor], stages: Sequence[_Stage]) -> list[Tensor]:
        g, steps = self.g, self._steps

        def several(count: int, trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
            rows = []
            for k in range(count):
                carried = self._advance(projected, stages, trip * count + k, carried)
                rows.append(reshaped(g, carried[0], (1, *self.shape)))
            return [*carried, concat(g, *rows, axis=0)]

        if isinstance(steps, int) and 0 < steps <= _STEPS_PER_TRIP:
            *final, history = several(steps, scalars.const(0, I64), states)
        else:
            trips = sizes.ceildiv(steps, _STEPS_PER_TRIP)
            *final, stack = count_through(g, trips, states, partial(several, _STEPS_PER_TRIP))
            history = reshaped(g, stack, (trips * _STEPS_PER_TRIP, *self.shape))

        def output(time: Size, way: Size, item: Size, unit: Size) -> Scalar:
            now = scalars.of_size(time)
            step = stored_index(self._time(way, item, now), steps)
            return select(now < self._length(item), history[step, way, item, unit], 0)

        def last(state: Tensor) -> Tensor:
            return g.loop(self.shape, lambda *i: select(self._length(i[1]) > 0, state[i], 0).to(self.dtype))

        return [g.loop((steps, *self.shape), output), *map(last, final)]


@lowering("RNN")
def rnn(g: Builder, *inputs: Any, **attributes: Any) -> list[Tensor]:
    layer = _Layer(g, 1, ["Tanh"], *inputs, **attributes)
    stage = _Stage(0, range(1), {0: lambda at: layer.activate(0, at, layer.total(at, 0))})
    return layer.run([layer.first_h], stage)


@lowering("GRU")
def gru(g: Builder, *inputs: Any, linear_before_reset: int = 0, **attributes: Any) -> list[Tensor]:
    layer = _Layer(g, 3, ["Sigmoid", "Tanh"], *inputs, **attributes)
    states = [layer.first_h]

    def gate(k: int, at: _Cell) -> Scalar:
        """In the order of the weights: update, reset, and then the candidate."""
        return layer.activate(0, at, layer.total(at, k))

    def blended(at: _Cell, update: Scalar, candidate: Scalar) -> Scalar:
        return (1 - update) * layer.activate(1, at, candidate) + update * at.states[0]

    def reset_last(at: _Cell) -> Scalar:
        return blended(at, gate(0, at), at.from_x(2) + gate(1, at) * (at.from_h(2) + layer.recurrent_bias(at, 2)))

    if linear_before_reset:
        return layer.run(states, _Stage(0, range(3), {0: reset_last}))
    gating = _Stage(0, range(2), {1: lambda at: gate(1, at) * at.states[0], 2: partial(gate, 0)})
    return layer.run(
        states, gating, _Stage(1, range(2, 3), {0: lambda at: blended(at, at.states[2], layer.total(at, 2))})
    )


@lowering("LSTM")
def lstm(g: Builder, *inputs: Any, input_forget: int = 0, **attributes: Any) -> list[Tensor]:
    layer = _Layer(g, 4, ["Sigmoid", "Tanh", "Tanh"], *inputs[:6], **attributes)
    first_c, peepholes = (*inputs[6:], None, None)[:2]
    n = layer.hidden
    check_shape(g, peepholes, "P", layer.shape[0], 3 * n)

    def gate(k: int, at: _Cell) -> Scalar:
        """In the order of the weights: input, output, forget, and then the candidate."""
        total = layer.total(at, k)
        if peepholes is not None and k < 3:
            total = total + peepholes[at.way, k * n + at.unit] * at.states[1]
        return layer.activate(int(k == 3), at, total)

    def cell_state(at: _Cell) -> Scalar:
        admit = gate(0, at)
        return (1 - admit if input_forget else gate(2, at)) * at.states[1] + admit * gate(3, at)

    def hidden_state(at: _Cell) -> Scalar:
        return gate(1, at) * layer.activate(2, at, at.states[1], clipped=False)

    # The cell sums over all of time, so it stays wide in a 16-bit model.
    states = [layer.first_h, g.cast(layer.initial(first_c, "initial_c"), layer.dtype.compute)]
    return layer.run(states, _Stage(0, range(4), {1: cell_state, 0: hidden_state}))
