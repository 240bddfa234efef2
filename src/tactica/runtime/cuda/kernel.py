"""Launches a compiled kernel."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import CudaKernel, Divisor, Integer, Pointer, TmaDescriptor, expressions_in
from tactica.runtime.device import PreparedLaunch, Unsupported

from . import tensor_map as tensor_maps
from .driver import check, cu
from .stream import Stream
from .tensor_map import TensorMap

_MAX_BLOCKS = 2**31 - 1
_FIRST_DRIVER_WITH_ATTRIBUTES = 11080


@functools.cache
def _attributes(dependent_launch: bool, cooperative: bool) -> list[Any]:
    found = []
    if dependent_launch:
        found.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if cooperative:
        found.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    return found


def _word(argument: Integer[Any] | Divisor[Any], value: int) -> int:
    return value % 2**64 if isinstance(argument, Integer) else (2**63 - 1) // max(value, 1) + 1


def _checked_grid(grid: Sequence[int]) -> tuple[int, ...]:
    if (blocks := grid[0]) > _MAX_BLOCKS:
        raise Unsupported(f"it takes {blocks:,} blocks of threads, and a GPU launches at most {_MAX_BLOCKS:,}")
    return (*grid, 1, 1)[:3]


class Kernel(PreparedLaunch):
    _node: Any = None

    def __init__(self, queue: Stream, kernel: CudaKernel[int], cubin: bytes) -> None:
        self._queue, self.launch = queue, kernel
        self._function = queue.device.function(kernel, cubin)
        self._grid = _checked_grid(kernel.grid)
        self.is_empty = min(self._grid) <= 0
        if kernel.cooperative:
            self._check_resident()
        self._pointers: list[tuple[int, int]] = []
        maps, words = {}, [0] * len(kernel.arguments)
        for at, argument in enumerate(kernel.arguments):
            if isinstance(argument, Pointer):
                self._pointers.append((at, argument.slot))
            elif isinstance(argument, (Integer, Divisor)):
                words[at] = _word(argument, argument.value)
            elif isinstance(argument, TmaDescriptor):
                maps[at] = TensorMap(argument)
            else:
                words[at] = queue.flag_address
        self._hold(array("Q", words), maps)
        self._extended: Any = None
        has_attributes = queue.device.driver_version >= _FIRST_DRIVER_WITH_ATTRIBUTES and not self.is_empty
        if has_attributes and (attributes := _attributes(kernel.dependent_launch, kernel.cooperative)):
            self._extended = self._shaped(cu.CUlaunchConfig())
            self._extended.attrs, self._extended.numAttrs = attributes, len(attributes)

    def _check_resident(self) -> None:
        kernel, blocks = self.launch, math.prod(self._grid)
        each = check(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, kernel.threads, kernel.shared))
        if blocks > (most := each * self._queue.device.attribute("MULTIPROCESSOR_COUNT")):
            raise Unsupported(f"its {blocks:,} blocks must all be resident at once, and this GPU holds {most:,}")

    def _hold(self, words: array[int], maps: dict[int, TensorMap]) -> None:
        """The driver takes a table with the address of each argument."""
        self._words, self._maps, start = words, maps, words.buffer_info()[0]
        self._table = array("Q", range(start, start + 8 * len(words), 8))
        for at, tensor_map in maps.items():
            self._table[at] = tensor_map.address
        self._arguments = self._table.buffer_info()[0]

    def clone(self) -> Kernel:
        made = object.__new__(Kernel)
        vars(made).update(vars(self), _node=None)
        made._hold(self._words[:], {at: tensor_map.clone() for at, tensor_map in self._maps.items()})
        return made

    def point_at(self, addresses: Sequence[int]) -> None:
        words = self._words
        for at, slot in self._pointers:
            words[at] = addresses[slot]
        for tensor_map in self._maps.values():
            tensor_map.point_at(addresses[tensor_map.slot])

    def follow(self, cells: array[int], positions: Mapping[int, int]) -> bool:
        if any(tensor_map.slot in positions for tensor_map in self._maps.values()):
            return False
        self._followed = cells  # The table holds only their address.
        shared, own = cells.buffer_info()[0], self._words.buffer_info()[0]
        for at, slot in self._pointers:
            self._table[at] = shared + 8 * positions[slot] if slot in positions else own + 8 * at
        return True

    def _shaped(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = self._grid
        launch.blockDimX = self.launch.threads
        launch.blockDimY = launch.blockDimZ = 1
        launch.sharedMemBytes = self.launch.shared
        return launch

    def run(self) -> None:
        if self.is_empty:
            return
        if self._extended is not None:
            self._extended.hStream = self._queue.stream
            result = cu.cuLaunchKernelEx(self._extended, self._function, self._arguments, 0)
        else:
            shape = *self._grid, self.launch.threads, 1, 1, self.launch.shared
            if self.launch.cooperative:
                result = cu.cuLaunchCooperativeKernel(self._function, *shape, self._queue.stream, self._arguments)
            else:
                result = cu.cuLaunchKernel(self._function, *shape, self._queue.stream, self._arguments, 0)
        check(result, "launching a kernel")

    def node_parameters(self) -> Any:
        """Describes it as a node of a graph. The driver reads its present arguments whenever it is given this."""
        if self._node is None:
            self._node = self._shaped(cu.CUDA_KERNEL_NODE_PARAMS())
            self._node.func, self._node.kernelParams = self._function, self._arguments
        return self._node


class KernelResizer:
    """The `Resize` of a kernel. It stays empty or not, and keeps its shared memory."""

    def __init__(self, kernel: CudaKernel[Size]) -> None:
        changing = [(at, argument) for at, argument in enumerate(kernel.arguments) if expressions_in(argument)]
        self._grid = kernel.grid
        self._numbers = [(at, one) for at, one in changing if isinstance(one, (Integer, Divisor))]
        self._maps = [(at, one) for at, one in changing if isinstance(one, TmaDescriptor)]

    def __call__(self, copies: Sequence[Kernel], values: Values) -> None:
        if copies[0].is_empty:
            return
        for at, argument in self._numbers:
            word = _word(argument, values(argument.value))
            for kernel in copies:
                kernel._words[at] = word
        for at, descriptor in self._maps:
            tensor_maps.resize([kernel._maps[at] for kernel in copies], descriptor, values)
        if (grid := _checked_grid(values.all(self._grid))) != copies[0]._grid:
            if (shared := copies[0]._extended) is not None:
                shared.gridDimX, shared.gridDimY, shared.gridDimZ = grid
            for kernel in copies:
                kernel._grid = grid
                if (node := kernel._node) is not None:
                    node.gridDimX, node.gridDimY, node.gridDimZ = grid
