"""Generates tokens with a decoder that has state. The device chooses each, and the host stays one step ahead."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tactica.errors import Error, ModelError, ShapeError
from tactica.ir.dtypes import F32, I64, DType
from tactica.ir.interface import TensorSpec

from . import cpu, memory, tensors
from .interop import Pointer
from .plans import PlanSet
from .session import Session

_LAST, _DRAWS = " last", " draws"
"""Inputs of the chooser, under names that no model has."""


class DecoderIO(NamedTuple):
    """The inputs that generation makes, and the output that it reads."""

    tokens: TensorSpec
    mask: TensorSpec | None
    positions: TensorSpec | None
    cache_positions: TensorSpec | None
    logits: TensorSpec

    @classmethod
    def of(cls, plans: PlanSet) -> DecoderIO:
        if plans.state is None:
            raise ModelError('`generate` needs an engine with state. Build it with state="auto".')
        specs = {spec.name: spec for spec in plans.inputs}
        tokens = specs.get(plans.state.tokens)
        if tokens is None or not tokens.dtype.is_integer or not plans.outputs:
            raise ModelError("`generate` needs a decoder: a model with a KV cache, 'input_ids' and logits.")
        logits = next((spec for spec in plans.outputs if spec.name == "logits"), plans.outputs[0])
        return cls(tokens, specs.get(plans.state.mask), specs.get("position_ids"), specs.get("cache_position"), logits)

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for spec in (self.tokens, self.positions, self.cache_positions, self.mask) if spec]


class Choice(NamedTuple):
    """All that decides the kernels that choose a token."""

    logits: DType
    vocabulary: int
    ids: DType
    samples: bool
    ranked: int
    """How many of the likeliest tokens are sorted first. 0 for none."""


Choosers: TypeAlias = Callable[[Choice], PlanSet]
"""Gives plans from `logits` and each row's `last` position to its next `ids`. Sampling takes `draws` too: for each row
a uniform number, the temperature and top-p."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise Error(f"the temperature is a number from 0 up, not {self.temperature!r}.")
        if not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise Error(f"`top_p` is above 0 and at most 1, not {self.top_p!r}.")
        _check_count("`top_k`", 0 if self.top_k is None else self.top_k)
        _check_count("the seed", 0 if self.seed is None else self.seed)
        if not self.temperature and ((self.top_k or 0) > 1 or self.top_p < 1):
            raise Error("`top_k` and `top_p` are for sampling. Give a temperature above 0 too, such as 1.")


def _check_count(what: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise Error(f"{what} is a whole number from 0 up, not {value!r}.")


def _on_host(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else np.asarray(value) if tensors.is_on_gpu(value) else value


def _prompts(ids: Any, mask: Any) -> tuple[list[np.ndarray], bool]:
    """Each without its padding, and whether they were given as a batch."""
    try:
        ids, mask = _on_host(ids), _on_host(mask)
        is_batch = np.ndim(ids[0]) > 0
        rows = [np.asarray(_on_host(row)) for row in (ids if is_batch else [ids])]
    except (TypeError, ValueError, LookupError):
        rows = []
    if not rows or not all(row.ndim == 1 and row.size and row.dtype.kind in "iu" for row in rows):
        raise ShapeError("`ids` is a list of token ids, or for a batch a list of such lists. None may be empty.")
    if mask is not None:
        seen = [np.asarray(row, bool) for row in (mask if is_batch else [mask])]
        if [row.shape for row in seen] != [row.shape for row in rows] or not all(row.any() for row in seen):
            raise ShapeError("`attention_mask` must have the shape of `ids`, and keep a token of each row.")
        rows = [row[kept] for row, kept in zip(rows, seen, strict=True)]
    return rows, is_batch


class _Feed:
    """A block of device memory with room for several small inputs, which one copy updates at addresses that stay."""

    def __init__(self, session: Session, rooms: Mapping[str, tuple[int, DType]], stream: int) -> None:
        self._session, self._stream, self._rooms = session, stream, rooms
        starts, self._end = memory.packed(count * dtype.itemsize for count, dtype in rooms.values())
        self._starts = dict(zip(rooms, starts, strict=True))
        self._memory, self._staged = session.executor.pool.allocate(self._end), np.zeros(self._end, np.uint8)

    def address(self, name: str) -> int:
        return self._memory.address + self._starts[name]

    def tensor(self, name: str, *shape: int) -> Any:
        device, dtype = self._session.plans.device, self._rooms[name][1].numpy
        if device.shares_host_memory:
            return cpu.view(self.address(name), math.prod(shape), dtype).reshape(shape)
        return Pointer(self.address(name), shape, dtype, device.ordinal)

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        """All that lies between them is written again as it was last written."""
        begin, end = self._end, 0
        for name, value in values.items():
            start, typed = self._starts[name], np.ascontiguousarray(value, self._rooms[name][1].numpy)
            self._staged[start : start + typed.nbytes] = typed.reshape(-1).view(np.uint8)
            begin, end = min(begin, start), max(end, start + typed.nbytes)
        if begin < end:
            with self._session.lock, self._session.executor.queue.on(self._stream) as queue:
                queue.upload(self._memory.address + begin, self._staged[begin:end])


class Generator:
    """Serves all of a context's calls of `generate`."""

    def __init__(self, session: Session, choosers: Choosers) -> None:
        self.session, self._choosers, self._sessions = session, choosers, dict[Choice, Session]()
        self.io = DecoderIO.of(session.plans)
        assert session.state is not None
        self.memory = session.state

    def chooser(self, logits: Any, sampling: Sampling) -> Session:
        io = self.io
        if len(logits.shape) != 3 or not io.logits.dtype.is_float:
            raise ModelError(f"`generate` needs logits by batch, position and token, and {io.logits.name!r} is not.")
        vocabulary = logits.shape[2]
        ranked = min(sampling.top_k or vocabulary * (sampling.top_p < 1), vocabulary) * bool(sampling.temperature)
        choice = Choice(io.logits.dtype, vocabulary, io.tokens.dtype, bool(sampling.temperature), int(ranked))
        if choice not in self._sessions:
            self._sessions[choice] = Session(self._choosers(choice))
        return self._sessions[choice]

    def generate(
        self, ids: Any, count: int, mask: Any, sampling: Sampling, stop: Iterable[int] | int, inputs: Mapping[str, Any]
    ) -> Iterator[Any]:
        """See `Context.generate`. What can be checked at once is checked before the first token is asked for."""
        _check_count("`max_new_tokens`", count)
        prompts, is_batch = _prompts(ids, mask)
        stops = list(stop) if isinstance(stop, Iterable) else [stop]
        for token in stops:
            _check_count("a token of `stop`", token)
        io = self.io
        if made := {spec.name for spec in io.inputs}.intersection(inputs):
            raise ShapeError(f"`generate` makes input {min(made)!r} itself. Leave it out of `inputs`.")
        if len(set(map(len, prompts))) > 1 and not (io.mask or (self.memory.state.pads_right and io.positions)):
            raise ShapeError("the prompts differ in length, but the model has no attention mask to hide their padding.")
        self.session.reset()
        self.memory.check_room(max(map(len, prompts)))
        steps = _Sequence(self, prompts, count, sampling, inputs).until(stops) if count else iter(())
        return steps if is_batch else (int(tokens[0]) for tokens in steps)


class _Sequence:
    """One call of `generate`."""

    def __init__(
        self, generator: Generator, prompts: list[np.ndarray], count: int, sampling: Sampling, inputs: Mapping[str, Any]
    ) -> None:
        self._generator, self._session, self._sampling, self._count = generator, generator.session, sampling, count
        state, self._stream = generator.memory.state, generator.session.stream_for(inputs.values())
        self._lengths, self._random = np.array(list(map(len, prompts))), np.random.default_rng(sampling.seed)
        self._batch, self._width = batch, width = len(prompts), int(self._lengths.max())
        self._steps = min(count, state.capacity - width + 1) if state.capacity else count
        starts = (width - self._lengths) * (not state.pads_right)
        offsets = np.arange(width) - starts[:, None]
        self._seen = (offsets >= 0) & (offsets < self._lengths[:, None])
        self._is_padded, self._positions = not self._seen.all(), np.maximum(offsets, 0)
        self._ids, self._last = np.zeros((batch, width), np.int64), starts + self._lengths - 1
        self._ids[self._seen] = np.concatenate(prompts)
        if (self._ids != self._ids.astype(generator.io.tokens.dtype.numpy)).any() or self._ids.min() < 0:
            raise ShapeError(f"the token ids go from {self._ids.min()} to {self._ids.max()}, which is out of range.")
        specs = {spec.name: spec for spec in self._session.plans.inputs}
        self._others = {name: value for name, value in inputs.items() if name not in specs or tensors.is_on_gpu(value)}
        on_host = (name for name in inputs if name not in self._others)
        self._fixed = {name: tensors.on_host(inputs[name], specs[name], "input").owner for name in on_host}
        # What each step writes lies together, and after the ids, which the device writes.
        rooms = {name: (value.size, specs[name].dtype) for name, value in self._fixed.items()}
        tokens, *others = generator.io.inputs
        rooms |= {tokens.name: (batch * width, tokens.dtype), _LAST: (batch, I64), _DRAWS: (3 * batch, F32)}
        for spec in others:
            rooms[spec.name] = batch * (width + self._steps * (spec is generator.io.mask)), spec.dtype
        self._feed, self._changes = _Feed(self._session, rooms, self._stream), generator.memory.changes

    def _values(self, step: int) -> dict[str, np.ndarray]:
        """What the host knows of a step's inputs without waiting for any token."""
        io, batch, width, sampling = self._generator.io, self._batch, self._width, self._sampling
        values = {} if step else {**self._fixed, io.tokens.name: self._ids}
        if step < 2:
            values[_LAST] = self._last * (1 - step)
        if sampling.temperature:
            draws = np.full((batch, 3), (0, *np.clip([sampling.temperature, sampling.top_p], 1e-30, 1e30)), np.float32)
            draws[:, 0], values[_DRAWS] = self._random.random(batch, np.float32), draws
        if io.positions:
            values[io.positions.name] = self._lengths + (step - 1) if step else self._positions
        if io.cache_positions:
            values[io.cache_positions.name] = np.arange(width + step - 1 if step else 0, width + step)
        if io.mask and self._is_padded:
            values[io.mask.name] = np.concatenate([self._seen, np.ones((batch, step), bool)], axis=1)
        elif io.mask and not step:
            values[io.mask.name] = np.ones(batch * (width + self._steps), bool)
        return values

    def _enqueue(self, step: int) -> Callable[[], np.ndarray]:
        """Gives what waits for the step's tokens."""
        generator, feed, batch, stream = self._generator, self._feed, self._batch, self._stream
        if generator.memory.changes != self._changes:
            raise Error("the context was used for something else while it generated, so these tokens cannot go on.")
        feed.write(self._values(step))
        new, io, tokens = 1 if step else self._width, generator.io, generator.io.tokens
        inputs = {name: feed.tensor(name, *value.shape) for name, value in self._fixed.items()} | self._others
        for spec in io.inputs:
            length = self._width + step if spec is io.mask else new
            inputs[spec.name] = feed.tensor(spec.name, *[batch] * (spec is not io.cache_positions), length)
        # The prompt is waited for, so that an overflow in it is mended.
        logits = self._session.run(inputs, None, stream, wait=not step)[io.logits.name]
        self._changes = generator.memory.changes
        if not step:
            self._chooser = generator.chooser(logits, self._sampling)
            self._last *= logits.shape[1] > 1  # Some exports give only the last position's.
            if logits.shape[1] == 1 < new:
                if self._is_padded and generator.memory.state.pads_right:
                    raise ShapeError("the prompts differ in length, but the model gives only the last logits.")
                feed.write({_LAST: self._last})
            self._choosing = {"last": feed.tensor(_LAST, batch, 1)}
            self._choosing |= {"draws": feed.tensor(_DRAWS, batch, 3)} if self._sampling.temperature else {}
            self._chosen = {"ids": feed.tensor(tokens.name, batch, 1)}
        self._chooser.run({"logits": logits, **self._choosing}, self._chosen, stream)
        with self._session.lock, self._session.executor.queue.on(stream) as queue:
            return queue.download_later(np.empty(batch, tokens.dtype.numpy), feed.address(tokens.name))

    def until(self, stops: list[int]) -> Iterator[np.ndarray]:
        """A row that has stopped repeats its last token."""
        has_stopped, before, waiting = np.zeros(self._batch, bool), self._ids[:, 0], self._enqueue(0)
        for step in range(1, self._steps + 1):
            # The first token is not kept waiting for the second's launch, which may have a binding to make.
            arrival, is_last = waiting, step == self._steps
            if step > 1 and not is_last:
                waiting = self._enqueue(step)
            before = np.where(has_stopped, before, arrival())
            self._session.raise_faults()
            for token in stops:
                has_stopped |= before == token
            yield before.copy()
            if has_stopped.all():
                return
            if step == 1 and not is_last:
                waiting = self._enqueue(step)
        if self._steps < self._count:
            self._generator.memory.check_room(1)
