"""Repeats a call whose tensors are like those of an earlier one, with none of the checks that it has already passed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tactica.ir.dtypes import DType
from tactica.ir.interface import TensorSpec
from tactica.plan.plan import Segment

from .device import Array
from .dlpack import DeviceArray
from .executor import BindingKey, Executor, Loaded, Run, binding_key
from .interop import UNREADABLE, Borrower, Facts
from .memory import Results

_ALIGNMENT = 16
_MAX_KEPT = 4096
_Tensors = Mapping[str, Any]


class _Known(NamedTuple):
    loaded: Loaded
    binding: BindingKey
    order: list[int] | None
    """In which the binding takes the addresses, unless it is the ports' own."""
    to_allocate: list[tuple[str, tuple[int, ...], DType, int]]
    """The name, shape, type and bytes of each output, if the call gives no buffers."""


def _picker(ports: Sequence[TensorSpec]) -> Callable[[_Tensors], tuple[Any, ...]]:
    names = [port.name for port in ports]
    if len(names) == 1:
        name = names[0]
        return lambda given: (given[name],)
    return operator.itemgetter(*names) if names else lambda given: ()


class LaunchCache:
    """Serves plans of one segment. Each line of `_look` and `take` is a few percent of a call's time on the host."""

    def __init__(
        self,
        executor: Executor,
        borrower: Borrower,
        results: Results,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
    ) -> None:
        self._executor, self._borrower, self._results = executor, borrower, results
        # A conjugate view would be taken for the tensor behind it.
        self._is_complex = any(port.dtype.is_complex for port in (*inputs, *outputs))
        self._inputs, self._outputs = _picker(inputs), _picker(outputs)
        self._output_names = [port.name for port in outputs]
        self._known: dict[tuple[Facts, ...], _Known] = {}

    def clear(self) -> None:
        self._known.clear()

    def _given(self, inputs: _Tensors, outputs: _Tensors | None) -> tuple[Any, ...]:
        """The tensors in the ports' order. None of them, if one is missing or too many."""
        try:
            given, count = self._inputs(inputs), len(inputs)
            if outputs:
                given, count = given + self._outputs(outputs), count + len(outputs)
        except UNREADABLE:
            return ()
        return given if len(given) == count else ()

    def _look(self, given: tuple[Any, ...]) -> tuple[tuple[Facts, ...], list[int]]:
        """What the tensors are like, and their addresses. Nothing, if they will not do."""
        read, facts, addresses = self._borrower.read, [], []
        try:
            for one in given:
                address, like = read(one)
                if address % _ALIGNMENT or not address:
                    return (), []
                facts.append(like)
                addresses.append(address)
        except UNREADABLE:
            return (), []
        return tuple(facts), addresses

    def note(self, inputs: _Tensors, outputs: _Tensors, results: Sequence[Array], run: Run) -> None:
        """Remember a call that has just worked, if it used the caller's tensors where they are."""
        body = run.loaded.plan.body
        if self._is_complex or len(body.items) != 1 or not isinstance(segment := body.items[0], Segment):
            return
        ports, used = (*body.inputs, *body.outputs), (*segment.reads, *segment.results)
        if sorted(body.outputs) != sorted(segment.results) or not set(used) <= set(ports):
            return
        facts, addresses = self._look(self._given(inputs, outputs))
        if facts and addresses == [run.arrays[buffer].address for buffer in ports[: len(addresses)]]:
            if len(self._known) >= _MAX_KEPT:
                self.clear()
            named = () if outputs else zip(self._output_names, results, strict=True)
            self._known[facts] = _Known(
                run.loaded,
                binding_key(run.loaded, segment, run.symbols),
                None if used == ports else list(map(ports.index, used)),
                [(name, result.shape, result.dtype, result.nbytes) for name, result in named],
            )

    def take(
        self, inputs: _Tensors, outputs: _Tensors | None, stream: int | None
    ) -> tuple[Loaded, dict[str, Any]] | None:
        """The plan that it has enqueued and the results, or None if the call must go the whole way."""
        executor, borrower = self._executor, self._borrower
        if not self._known or executor.instead_of_running or not (stream is None or type(stream) is int):
            return None
        stream = borrower.begin(stream, given := self._given(inputs, outputs)) or 0
        facts, addresses = self._look(given)
        if (known := self._known.get(facts)) is None:
            return None
        loaded, key, order, to_allocate = known
        executor.queue.begin(stream)
        if (binding := executor.bound(key)) is None:
            return None
        results = {}
        if outputs:
            for name in self._output_names:
                results[name] = outputs[name]
        elif executor.queue.capturing:
            return None
        for name, shape, dtype, nbytes in to_allocate:
            memory = self._results.allocate(nbytes)
            addresses.append(memory.address)
            results[name] = DeviceArray(Array(memory.address, shape, dtype, memory), executor.device, stream)
        if borrower.foreign:
            borrower.wait()
        binding.point_at(addresses if order is None else [addresses[at] for at in order])
        binding.program.run()
        if borrower.foreign:
            borrower.end()
        return loaded, results
