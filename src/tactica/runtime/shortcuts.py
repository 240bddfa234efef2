"""Repeats a call whose tensors are like those of an earlier one, with none of the checks that it has already passed."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tactica.ir.dtypes import DType
from tactica.ir.interface import Port

from .device import Array
from .dlpack import DeviceArray
from .executor import BindingKey, Executor, Loaded, Run, binding_key
from .memory import Results
from .plan import Segment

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
    producer_stream: Callable[[], int] | None
    own_streams: set[int]
    """Those that made the `DeviceArray`s among the tensors. A run on any other must first wait for them."""


def _picker(ports: Sequence[Port]) -> Callable[[_Tensors], tuple[Any, ...]]:
    names = [port.name for port in ports]
    if len(names) == 1:
        name = names[0]
        return lambda given: (given[name],)
    return operator.itemgetter(*names) if names else lambda given: ()


def _producer_stream(tensors: Sequence[Any], ordinal: int) -> Callable[[], int] | None:
    """A cheap way to ask on which stream such tensors are being made, if there is one."""
    if not tensors:
        return lambda: 0
    torch = sys.modules.get("torch")
    if torch is None or not all(isinstance(one, torch.Tensor) for one in tensors):
        return None
    # The public way makes an object each time, which costs as much as the rest of a call.
    if current := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return functools.partial(current, ordinal)
    return lambda: int(torch.cuda.current_stream(ordinal).cuda_stream)


class Shortcuts:
    """Serves plans of one segment, and tensors that give their address cheaply, as PyTorch's and its own do.

    Each line of `_look` and `take` is a few percent of a call's time on the host.
    """

    def __init__(self, executor: Executor, results: Results, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._executor, self._results, self._ports = executor, results, (*inputs, *outputs)
        self._inputs, self._outputs = _picker(inputs), _picker(outputs)
        self._output_names = [port.name for port in outputs]
        self._known: dict[tuple[Any, ...], _Known] = {}

    def clear(self) -> None:
        self._known.clear()

    def _look(self, inputs: _Tensors, outputs: _Tensors | None) -> tuple[tuple[Any, ...], list[int]]:
        """What the tensors are like, four facts for each, and their addresses. Nothing, if they will not do."""
        facts: tuple[Any, ...] = ()
        addresses = []
        try:
            given, count = self._inputs(inputs), len(inputs)
            if outputs:
                given, count = given + self._outputs(outputs), count + len(outputs)
            for one in given:
                if type(one) is DeviceArray:  # It is contiguous, so its last fact can be the stream that made it.
                    address = one._array.address
                    facts += one.shape, one.dtype, one._device.ordinal, (one._stream,)
                else:
                    address = one.data_ptr()
                    facts += one.shape, one.dtype, one.get_device(), one.is_contiguous()
                if address % _ALIGNMENT or not address:
                    return (), []
                addresses.append(address)
        except (AttributeError, KeyError, TypeError, RuntimeError, IndexError, ValueError):
            return (), []
        return (facts, addresses) if len(given) == count else ((), [])

    def note(self, inputs: _Tensors, outputs: _Tensors, results: Sequence[Array], run: Run) -> None:
        """Remember a call that has just worked."""
        body, (facts, _) = run.loaded.plan.body, self._look(inputs, outputs)
        if not facts or len(body.items) != 1 or not isinstance(segment := body.items[0], Segment):
            return
        if any(port.dtype.is_complex for port in self._ports):
            return  # A conjugate view would be taken for the tensor behind it.
        ports, used = (*body.inputs, *body.outputs), (*segment.reads, *segment.results)
        in_place = min(facts[2::4]) >= 0 and all(facts[3::4])
        if in_place and sorted(body.outputs) == sorted(segment.results) and set(used) <= set(ports):
            if len(self._known) >= _MAX_KEPT:
                self.clear()
            named = () if outputs else zip(self._output_names, results, strict=True)
            given = [*inputs.values(), *outputs.values()]
            self._known[facts] = _Known(
                run.loaded,
                binding_key(run.loaded, segment, run.symbols),
                None if used == ports else list(map(ports.index, used)),
                [(name, result.shape, result.dtype, result.nbytes) for name, result in named],
                _producer_stream([one for one in given if type(one) is not DeviceArray], self._executor.device.ordinal),
                {one._stream for one in given if type(one) is DeviceArray},
            )

    def take(
        self, inputs: _Tensors, outputs: _Tensors | None, stream: int | None
    ) -> tuple[Loaded, dict[str, Any]] | None:
        """The plan that it has enqueued and the results, or None if the call must go the whole way."""
        executor = self._executor
        if not self._known or executor.instead_of_running:
            return None
        facts, addresses = self._look(inputs, outputs)
        if (known := self._known.get(facts)) is None:
            return None
        loaded, key, order, to_allocate, producer_stream, own_streams = known
        if stream is None and producer_stream and not producer_stream():
            stream = 0  # The tensors are made on the default stream, so there is nothing to wait for.
        if type(stream) is not int or (own_streams and own_streams != {stream}):
            return None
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
        binding.point_at(addresses if order is None else [addresses[at] for at in order])
        binding.program.run()
        return loaded, results
