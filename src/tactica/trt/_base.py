"""What the classes share: members that are missing or hidden, `with`, flags and callbacks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from tactica.errors import Error

_Self = TypeVar("_Self")
_Member = TypeVar("_Member")

_NO_DLA = "tactica cannot use the DLA. Build for the GPU."
_NO_PLUGINS = "Only the standard plugins are built in. Export others as standard ONNX, or use tactica.plugin."
_ADVICE = {
    "plugin": _NO_PLUGINS,
    "dla": _NO_DLA,
    "uff": "Convert the model to ONNX, and use OnnxParser.",
    "caffe": "Convert the model to ONNX, and use OnnxParser.",
    "debug": "Make the tensor an output with network.mark_output.",
    "algorithm": "Tactics are chosen by timing. To repeat a build's choices, use a timing cache.",
    "allocator": "tactica allocates its own device memory.",
    "recorder": "Errors go to the logger.",
    "load_runtime": "Use Runtime itself: it loads the engines of every earlier release.",
    "build_cuda_engine": "That is TensorRT 7's. Use build_serialized_network(network, config).",
    "_mode": "That is TensorRT 7's. Use config.set_flag.",
    "max_workspace_size": "Use config.set_memory_pool_limit.",
    "add_": "Build it from other layers, or export the model and use OnnxParser.",
    " ilayer": "To reach the attributes of a layer that the network lists, set its __class__, as in TensorRT.",
}


class Unavailable(Error, AttributeError):
    """A member of TensorRT's API that is not offered. `hasattr` takes it for one that does not exist."""


def unavailable(owner: str, name: str) -> Unavailable:
    words = f"{name} {owner}".lower()
    advice = next((text for word, text in _ADVICE.items() if word in words), None)
    return Unavailable(f"{owner}.{name} is not offered by tactica. {advice or 'docs/migrating.md lists what is.'}")


class Version8:
    """A member that TensorRT 10 removed, which `install(api=10)` hides."""

    hidden = False

    def __init__(self, member: Any, instead: str) -> None:
        self.member, self.instead = member, instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def refusal(self) -> Unavailable:
        return Unavailable(f"{self._name} is a call of TensorRT 8, hidden by install(api=10). Use {self.instead}.")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self.hidden:
            raise self.refusal()
        return self.member.__get__(instance, owner)

    def __set__(self, instance: object, value: Any) -> None:
        if self.hidden:
            raise self.refusal()
        if not isinstance(self.member, property):
            raise AttributeError(f"{self._name} is read-only")
        self.member.__set__(instance, value)


def version8(instead: str) -> Any:
    return lambda member: Version8(member, instead)


def alias(name: str) -> Any:
    return property(operator.attrgetter(name), lambda owner, value: setattr(owner, name, value))


class Object:
    """Leaving a `with` block frees nothing, as in TensorRT."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        for kind in type(self).__mro__:
            if isinstance(member := vars(kind).get(name), Version8):
                raise member.refusal()
        raise unavailable(type(self).__name__, name)


class Sealed(Object):
    """Refuses a setting that it does not have, which would otherwise be stored and have no effect."""

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        is_ours = name[0] != "_" and kind.__module__.startswith(__package__ or "")
        if is_ours and not any(name in vars(base) for base in kind.__mro__):
            raise unavailable(kind.__name__, name)
        super().__setattr__(name, value)


class Flags:
    flags = 0

    def set_flag(self, flag: int) -> None:
        self.flags |= 1 << flag

    def clear_flag(self, flag: int) -> None:
        self.flags &= ~(1 << flag)

    def get_flag(self, flag: int) -> bool:
        return bool(self.flags >> flag & 1)


class Callback:
    """The base of the interfaces that scripts implement."""

    def _missing(self, method: str) -> Error:
        return Error(f"{type(self).__name__} must define the method {method}.")


def item(items: Sequence[_Member], index: int, kind: str) -> _Member:
    if not 0 <= index < len(items):
        raise Error(f"there is no {kind} {index}: there are {len(items)}, numbered from 0.")
    return items[index]


def required(value: _Member, kind: type, role: str) -> _Member:
    if not isinstance(value, kind):
        raise TypeError(f"{role} must be a {kind.__name__}, not {type(value).__name__}.")
    return value


def address_of(memory: Any) -> int:
    """A pointer or a handle. PyCUDA's and cuda-python's objects convert to one."""
    if type(memory) is int and memory >= 0:
        return memory
    if memory is None:
        return 0
    # An array of one element converts too, but to its value.
    if isinstance(memory, float) or getattr(memory, "ndim", None) or not hasattr(memory, "__int__"):
        raise TypeError(f"an address is an int, such as tensor.data_ptr(), not a {type(memory).__name__}.")
    if (address := operator.index(int(memory))) < 0:
        raise TypeError(f"an address cannot be negative, as {address} is.")
    return address
