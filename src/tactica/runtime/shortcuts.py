"""Repeats a call whose tensors are like those of an earlier one, with none of the checks that it has already passed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tactica.ir.interface import Port

from .executor import BindingKey, Executor, Loaded, binding_key
from .plan import Segment

_ALIGNMENT = 16
_MAX_KEPT = 4096


def _picker(ports: Sequence[Port]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    names = [port.name for port in ports]
    if len(names) == 1:
        name = names[0]
        return lambda given: (given[name],)
    return operator.itemgetter(*names) if names else lambda given: ()


class Shortcuts:
    """Serves plans of one segment, and tensors that give their address cheaply, as PyTorch's do.

    Each line of `_look` and `take` is a few percent of a call's time on the host.
    """

    def __init__(self, executor: Executor, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._executor, self._count = executor, len(inputs) + len(outputs)
        self._inputs, self._outputs = _picker(inputs), _picker(outputs)
        self._known: dict[tuple[Any, ...], tuple[Loaded, BindingKey, list[int] | None]] = {}
        """The plan, its binding, and the order in which that takes the addresses, unless it is the ports' own."""

    def clear(self) -> None:
        self._known.clear()

    def _look(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[int]]:
        """What the tensors are like, four facts for each, and their addresses. Nothing, if they will not do."""
        facts: tuple[Any, ...] = ()
        addresses = []
        try:
            for one in self._inputs(inputs) + self._outputs(outputs):
                address = one.data_ptr()
                if address % _ALIGNMENT or not address:
                    return (), []
                addresses.append(address)
                facts += one.shape, one.dtype, one.get_device(), one.is_contiguous()
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return (), []
        return (facts, addresses) if len(inputs) + len(outputs) == self._count else ((), [])

    def note(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], loaded: Loaded, symbols: dict[str, int]
    ) -> None:
        """Remember a call that has just worked."""
        body, (facts, _) = loaded.plan.body, self._look(inputs, outputs)
        if not facts or len(body.items) != 1 or not isinstance(segment := body.items[0], Segment):
            return
        ports, used = (*body.inputs, *body.outputs), (*segment.reads, *segment.results)
        in_place = min(facts[2::4]) >= 0 and all(facts[3::4])
        if in_place and sorted(body.outputs) == sorted(segment.results) and set(used) <= set(ports):
            if len(self._known) >= _MAX_KEPT:
                self.clear()
            order = None if used == ports else list(map(ports.index, used))
            self._known[facts] = loaded, binding_key(loaded, segment, symbols), order

    def take(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int) -> Loaded | None:
        """The plan that it has enqueued, or None if the call must go the whole way."""
        executor = self._executor
        if not self._known or executor.instead_of_running:
            return None
        facts, addresses = self._look(inputs, outputs)
        if (found := self._known.get(facts)) is None:
            return None
        loaded, key, order = found
        executor.queue.begin(stream)
        if (binding := executor.bound(key)) is None:
            return None
        binding.point_at(addresses if order is None else [addresses[at] for at in order])
        binding.program.run()
        return loaded
