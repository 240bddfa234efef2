"""What a context keeps from one call to the next."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tactica.ir.constraints import Origin


@dataclass(frozen=True)
class StateSpec:
    """An input that takes, at each call, the value that an output had at the call before."""

    input: str
    output: str
    dtype: str
    shape: tuple[int | Origin, ...]
    """The shape of its memory. An `Origin` is a dim of one of the caller's inputs, such as the batch."""
    axis: int | None = None
    """The axis along which it grows from nothing. Its memory has room there for the capacity."""
    leader: str = ""
    """The first of the inputs that always have its length."""
    is_cache: bool = False
    """Whether it holds attention's keys or values, which are kept in the engine's narrow type."""

    @property
    def room(self) -> int:
        """The greatest length, if it grows."""
        extent = 0 if self.axis is None else self.shape[self.axis]
        assert isinstance(extent, int)
        return extent


@dataclass(frozen=True)
class State:
    tensors: tuple[StateSpec, ...]
    capacity: int | None = None
    """The most tokens, or the greatest length. None where nothing can run out of room."""
    tokens: str = ""
    """In a decoder, the input whose axis 1 counts the new tokens."""
    mask: str = ""
    """In a decoder, the input whose axis 1 counts all the tokens so far."""
    switch: str = ""
    """In a merged decoder, the input that is false at the first call and true after it."""
    pads_right: bool = False
    """Whether each row of a batch writes the cache at a position of its own, so that short prompts end in padding."""

    @property
    def inputs(self) -> frozenset[str]:
        """The model's inputs that the caller does not pass."""
        return frozenset(spec.input for spec in self.tensors) | {self.switch} - {""}

    @property
    def outputs(self) -> frozenset[str]:
        return frozenset(spec.output for spec in self.tensors)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> State:
        def spec(one: dict[str, Any]) -> StateSpec:
            shape = tuple(n if isinstance(n, int) else Origin(**n) for n in one["shape"])
            return replace(StateSpec(**one), shape=shape)

        return replace(cls(**stored), tensors=tuple(map(spec, stored["tensors"])))
