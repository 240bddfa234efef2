"""RNN, GRU and LSTM. One large GEMM projects the input before the time loop, and both directions step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import I64
from tactica.ir.graph import Tensor
from tactica.ir.scalars import Scalar, apply, clamp, maximum, select
from tactica.ir.sizes import Size

from .control import count_through
from .indexing import stored_index, strict_index
from .products import matmul
from .views import concat, moved, narrowed, reshaped, transpose

_STEPS_PER_TRIP = 4
"""The host takes far longer to start a trip than the device takes for a step."""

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


class _Layer:
    """What the three have in common. States are [direction, batch, hidden]."""

    def __init__(
        self,
        g: Builder,
        gates: int,
        defaults: Sequence[str],
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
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
        if direction not in ("forward", "reverse", "bidirectional"):
            raise ValueError(f"its direction {direction!r} is unknown")
        if (x.rank, w.rank, r.rank) != (3, 3, 3):
            raise ValueError("its input and both of its weights must have three dims")
        self.g, self._bias, self._clip, self._direction, self._layout = g, bias, clip, direction, layout
        self.dtype, self._x, self._w = x.dtype, moved(g, x, 1, 0) if layout else x, w
        self._steps, self._batch, _ = self._x.shape
        self._ways, self.hidden = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
        self._width = gates * self.hidden
        self.shape = (self._ways, self._batch, self.hidden)
        self.expect(w, "W", (self._ways, self._width, x.shape[2]))
        self.expect(r, "R", (self._ways, self._width, self.hidden))
        self.expect(bias, "B", (self._ways, 2 * self._width))
        self.expect(lengths, "sequence_lens", (self._batch,))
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

    def expect(self, given: Tensor | None, name: str, shape: Sequence[Size]) -> None:
        if given is not None and given.rank != len(shape):
            raise ValueError(f"its {name} must have {len(shape)} dims")
        for axis, extent in enumerate(() if given is None else given.shape):
            self.g.same(extent, shape[axis], f"axis {axis} of its {name} and what its other inputs imply")

    def initial(self, given: Tensor | None, name: str) -> Tensor:
        if given is None:
            return self.g.loop(self.shape, lambda *_: scalars.const(0, self.dtype))
        state = moved(self.g, given, 1, 0) if self._layout else given
        self.expect(state, name, self.shape)
        return self.g.loop(self.shape, lambda *i: state[i])

    def activate(self, which: int, way: Size, value: Scalar, clipped: bool = True) -> Scalar:
        value = clamp(value, -self._clip, self._clip) if clipped and self._clip is not None else value
        first, last = (self._functions[which + k * self._per_way](value) for k in (0, self._ways - 1))
        return select(sizes.eq(way, 0), first, last)

    def bias(self, recurrent: bool, way: Size, unit: Size) -> Scalar:
        if self._bias is None:
            return scalars.const(0, self.dtype)
        return self._bias[way, unit + self._width * int(recurrent)]

    def product(self, state: Tensor, r: Tensor) -> Tensor:
        return matmul(self.g, state, moved(self.g, r, 1, 2))

    def _length(self, item: Size) -> Scalar:
        return scalars.of_size(self._steps) if self._lengths is None else self._lengths[item]

    def _mirrored(self, way: Size, item: Size, step: Scalar) -> Size:
        """The time of a step, which is also the step of a time."""
        backward = sizes.eq(way, 1) if self._ways == 2 else int(self._direction == "reverse")
        return stored_index(select(backward, self._length(item) - 1 - step, step), self._steps)

    def run(self, states: list[Tensor], cell: Callable[..., list[Tensor]]) -> list[Tensor]:
        """`cell(fed, *states)` gives the next states, the hidden one first. `fed(way, item, unit)` is X W + Wb."""
        g, (ways, batch, hidden), steps = self.g, self.shape, self._steps
        weights = transpose(g, reshaped(g, self._w, [ways * self._width, self._w.shape[2]]))
        projected = matmul(g, self._x, weights)

        def advance(step: Scalar, before: list[Tensor]) -> list[Tensor]:
            def fed(way: Size, item: Size, unit: Size) -> Scalar:
                at = self._mirrored(way, item, step), item, way * self._width + unit
                return projected[at] + self.bias(False, way, unit)

            def kept(new: Tensor, old: Tensor) -> Tensor:
                return g.loop(self.shape, lambda *i: select(step < self._length(i[1]), new[i], old[i]))

            return list(map(kept, cell(fed, *before), before))

        def several(count: int, trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
            rows = []
            for k in range(count):
                carried = advance(trip * count + k, carried)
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
            return select(now < self._length(item), history[self._mirrored(way, item, now), way, item, unit], 0)

        def last(state: Tensor) -> Tensor:
            return g.loop(self.shape, lambda *i: select(self._length(i[1]) > 0, state[i], 0).to(self.dtype))

        y, ends = g.loop((steps, ways, batch, hidden), output), list(map(last, final))
        return [moved(g, y, 2, 0), *(moved(g, end, 1, 0) for end in ends)] if self._layout else [y, *ends]


Fed = Callable[[Size, Size, Size], Scalar]


@lowering("RNN")
def rnn(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(g, 1, ["Tanh"], x, w, r, bias, lengths, **attributes)

    def cell(fed: Fed, h: Tensor) -> list[Tensor]:
        echo = layer.product(h, r)
        return [
            g.loop(h.shape, lambda d, b, j: layer.activate(0, d, fed(d, b, j) + echo[d, b, j] + layer.bias(True, d, j)))
        ]

    return layer.run([layer.initial(first, "initial_h")], cell)


@lowering("GRU")
def gru(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(g, 3, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, **attributes)
    n = layer.hidden

    def cell(fed: Fed, h: Tensor) -> list[Tensor]:
        echo = layer.product(h, r if linear_before_reset else narrowed(g, r, 1, 0, 2 * n))

        def gate(d: Size, b: Size, j: Size) -> Scalar:
            return layer.activate(0, d, fed(d, b, j) + echo[d, b, j] + layer.bias(True, d, j))

        if not linear_before_reset:
            reset = g.loop(h.shape, lambda d, b, j: gate(d, b, n + j) * h[d, b, j])
            late = layer.product(reset, narrowed(g, r, 1, 2 * n, n))

        def element(d: Size, b: Size, j: Size) -> Scalar:
            shift, update = layer.bias(True, d, 2 * n + j), gate(d, b, j)
            past = gate(d, b, n + j) * (echo[d, b, 2 * n + j] + shift) if linear_before_reset else late[d, b, j] + shift
            return (1 - update) * layer.activate(1, d, fed(d, b, 2 * n + j) + past) + update * h[d, b, j]

        return [g.loop(h.shape, element)]

    return layer.run([layer.initial(first, "initial_h")], cell)


@lowering("LSTM")
def lstm(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(g, 4, ["Sigmoid", "Tanh", "Tanh"], x, w, r, bias, lengths, **attributes)
    n = layer.hidden
    layer.expect(peepholes, "P", (layer.shape[0], 3 * n))

    def cell(fed: Fed, h: Tensor, c: Tensor) -> list[Tensor]:
        echo = layer.product(h, r)

        def gate(k: int, d: Size, b: Size, j: Size, seen: Tensor | None) -> Scalar:
            """In the order of the weights: input, output, forget, and then the candidate."""
            total = (fed(d, b, k * n + j) + echo[d, b, k * n + j] + layer.bias(True, d, k * n + j)).to(c.dtype)
            if peepholes is not None and seen is not None:
                total = total + peepholes[d, k * n + j] * seen[d, b, j]
            return layer.activate(int(seen is None), d, total)

        def memory(d: Size, b: Size, j: Size) -> Scalar:
            admit = gate(0, d, b, j, c)
            return (1 - admit if input_forget else gate(2, d, b, j, c)) * c[d, b, j] + admit * gate(3, d, b, j, None)

        def shown(d: Size, b: Size, j: Size) -> Scalar:
            return (gate(1, d, b, j, new) * layer.activate(2, d, new[d, b, j], clipped=False)).to(h.dtype)

        new = g.loop(c.shape, memory)
        return [g.loop(h.shape, shown), new]

    # The cell sums over all of time, so it stays wide in a 16-bit model.
    states = [layer.initial(first_h, "initial_h"), g.cast(layer.initial(first_c, "initial_c"), x.dtype.compute)]
    return layer.run(states, cell)
