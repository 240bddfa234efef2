"""What the runtime asks of a device. Memory is named by address on all of them."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from tactica.errors import log
from tactica.ir.dtypes import DType
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import Launch
from tactica.plan.plan import Plan

ALIGNMENT = 256
VECTOR_BYTES = 16
"""Kernels load this many bytes at once, so each tensor that they touch must be aligned to it."""
DEFAULT_STREAMS = (0, 1)
"""The driver takes both for the default stream. DLPack and `__cuda_array_interface__` take only 1."""


class Unsupported(Exception):
    """The device or a library has no way to make a call at this shape."""


class TimerError(Exception):
    """The device's clock cannot be read."""


class Memory(Protocol):
    """It is freed when the last reference to it goes."""

    address: int
    nbytes: int


@dataclass(slots=True)
class Array:
    """A row-major tensor. `owner` keeps its memory alive; for strings and sequences it is the value itself."""

    address: int
    shape: tuple[int, ...]
    dtype: DType
    owner: Any
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class PreparedLaunch(ABC):
    """A launch that is ready for a queue, once it is given its addresses."""

    wave: int | None = None
    """Neighbours that have the same number may run side by side."""

    @abstractmethod
    def point_at(self, addresses: Sequence[int]) -> None:
        """Give it the address of each of its step's buffers."""

    def clone(self) -> PreparedLaunch | None:
        """Another for the same launch, yet to be pointed, if that is quicker than preparing one."""
        return None

    def follow(self, cells: array.array[int], positions: Mapping[int, int]) -> bool:
        """If it can, read the addresses of these slots from their positions in `cells` at each run, and say so.

        One write to `cells` then moves a buffer for all the launches that use it.
        """
        return False

    @abstractmethod
    def run(self) -> None: ...


Resize: TypeAlias = Callable[[Sequence[Any], Values], None]
"""Gives the prepared copies of one launch the sizes of another shape. It may raise Unsupported."""


class Program:
    """The launches of one segment."""

    def __init__(self, launches: Sequence[PreparedLaunch]) -> None:
        self.launches = launches

    def moved(self, launches: Sequence[PreparedLaunch], addresses: Sequence[int]) -> None:
        """Take note that these have been pointed elsewhere. `addresses` are all of those that may change."""

    def resized(self, launches: Sequence[PreparedLaunch]) -> None:
        """Take note that these have other sizes."""

    def settle(self) -> None:
        """Do now whatever would make a later run faster than the first."""

    def run(self) -> None:
        for launch in self.launches:
            launch.run()


class Fence:
    """The end of a queue's latest run on a stream of the caller's. It outlives that stream, and the queue."""

    check: Callable[[], None] = staticmethod(lambda: None)
    """Raises the faults of the runs before it. Whoever has waited for one of their results calls it."""

    def hold(self, stream: int | None) -> int:
        """Make later work on a stream wait for it, and give that stream. None is one that lives as long as it does."""
        return stream or 0


class Queue(ABC):
    """An ordered stream of work, used by one thread at a time. Work is enqueued between `begin` and `end`."""

    device: Device
    fence = Fence()
    flag: np.ndarray
    """Two int32s. A kernel leaves in the first 1 + the number of the node whose index was out of range, and makes the
    second nonzero if float16 overflowed. On a GPU the first may name one of `Plan.reported`, whose subjects follow."""
    capturing = False
    """Whether the caller is recording this work into a CUDA graph of its own."""
    timer_fault: str | None = None

    def begin(self, stream: int | None) -> None:  # noqa: B027
        """Direct what follows to the caller's stream, or to the queue's own."""

    def end(self) -> None:  # noqa: B027
        """Let go of the caller's stream, and give the thread back the CUDA context that it had."""

    @contextlib.contextmanager
    def on(self, stream: int | None) -> Iterator[Queue]:
        self.begin(stream)
        try:
            yield self
        finally:
            self.end()

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all of its work is done."""

    def note_idle(self) -> None:  # noqa: B027
        """Take note that its last work was a download, so that `synchronize` has nothing to wait for."""

    def wait_for(self, stream: int) -> None:  # noqa: B027
        """Make what follows wait for the work so far on another stream."""

    def keep_until_done(self, owners: object, waiting: Iterable[int]) -> None:  # noqa: B027
        """Hold on to something until the work so far is done, and make later work on some streams wait for that."""

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """The array is contiguous, and may be changed once this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Fill a contiguous array, and wait for that."""

    def download_later(self, array: np.ndarray, address: int) -> Callable[[], np.ndarray]:
        """Begin to fill a small contiguous array, and give what waits for that alone."""
        self.download(array, address)
        return lambda: array

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def clear(self, address: int, nbytes: int) -> None:
        """Fill whole words with zeros."""
        self.upload(address, np.zeros(nbytes, np.uint8))

    def batched_copy(self, spans: Sequence[tuple[int, int]]) -> PreparedLaunch | None:
        """One launch that copies each slot but its last into a span of the last. None if new addresses cost nothing.

        The spans ascend from 0. They and the addresses are aligned to 16 bytes at their starts.
        """
        return None

    @abstractmethod
    def prepare(self, launch: Launch[int], blobs: Mapping[str, bytes]) -> PreparedLaunch:
        """Raises Unsupported if it cannot be made at these sizes."""

    def resizer(self, launch: Launch[Size]) -> Resize | None:
        """None if the launch must be prepared again for each shape."""
        return None

    def program(self, launches: Sequence[PreparedLaunch], movable: Sequence[PreparedLaunch] = ()) -> Program:
        """`movable` are the launches whose addresses or sizes may change between runs."""
        return Program(launches)

    def evict(self) -> None:  # noqa: B027
        """Push what was read so far out of the device's cache."""

    def event_time(self, work: Callable[[], object]) -> float | None:
        """Like `elapsed`, by the device's own clock. None if it has none."""
        return None

    def elapsed(self, work: Callable[[], object]) -> float:
        """The milliseconds that what `work` enqueues takes."""
        if self.timer_fault is None:
            try:
                measured = self.event_time(work)
                if measured is not None and 0 < measured < math.inf:
                    return measured
                if measured is not None:
                    raise TimerError(f"it gave {measured} ms")
            except TimerError as error:
                self.timer_fault = f"Event timing is broken ({error}), so times come from the host's clock."
                log.warning("%s", self.timer_fault)
        self.synchronize()
        began = time.perf_counter()
        work()
        self.synchronize()
        return (time.perf_counter() - began) * 1e3


class Device(ABC):
    name: str
    """As `build` takes it: "cpu" or "cuda:0"."""
    description: str
    architecture: str
    """Plans run only on the architecture that they were built for."""
    shares_host_memory: bool
    ordinal = 0
    is_exclusive = False
    """Whether only one process can open it."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def queue(self) -> Queue: ...

    @functools.cached_property
    def _spare_queues(self) -> list[Queue]:
        return []

    @contextlib.contextmanager
    def spare_queue(self, stream: int | None = None) -> Iterator[Queue]:
        """Lends a queue for work that belongs to no context, and waits for that work. Making one is slow."""
        try:
            queue = self._spare_queues.pop()
        except IndexError:
            queue = self.queue()
        try:
            with self.current(), queue.on(stream):
                yield queue
        finally:
            queue.synchronize()
        self._spare_queues.append(queue)

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Lets the calling thread allocate and wait on it, and afterwards leaves the thread as it was."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work on it, whoever enqueued that."""

    def preload(self, plan: Plan, queue: Queue) -> None:  # noqa: B027
        """Load its code now, so that the first shape which needs it does not wait for that."""

    def order(self, first: int, then: int) -> None:  # noqa: B027
        """Make later work on the stream `then` wait for the work so far on the stream `first`."""

    def provides(self, kind: str) -> str | None:
        """The version of what runs launches of this kind, or None if that is missing. Plans record it."""
        return ""
