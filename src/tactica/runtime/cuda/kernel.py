"""Launches a compiled kernel. Its config has `grid`, `threads`, `shared`, `overlap` and `arguments`, each one of:

("pointer", slot)   ("i32", n)   ("i64", n)   ("magic", divisor)   ("flag",)   ("map", a tensor map's description)
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tactica.runtime.device import Launch, Unsupported

from .driver import check, cu
from .tensor_map import TensorMap

if TYPE_CHECKING:
    from .queue import CudaQueue

_MAX_BLOCKS = 2**31 - 1


@functools.cache
def _overlap_attribute() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class Kernel(Launch):
    def __init__(self, queue: CudaQueue, cubin: bytes, config: dict[str, Any]) -> None:
        self._queue, self._config = queue, config
        self._function = queue.device.function(cubin, config)
        if (blocks := config["grid"]) > _MAX_BLOCKS:
            raise Unsupported(f"it takes {blocks:,} blocks of threads, and a GPU launches at most {_MAX_BLOCKS:,}")
        self.is_empty = min(config["grid"], *config.get("grid_yz", (1, 1))) <= 0
        self._pointers: list[tuple[int, int]] = []
        maps, words = {}, [0] * len(config["arguments"])
        for at, (kind, *value) in enumerate(config["arguments"]):
            if kind == "pointer":
                self._pointers.append((at, value[0]))
            elif kind == "map":
                maps[at] = TensorMap(value[0])
            elif kind == "magic":  # n // d is (2 * n * magic) >> 64 for every n below 2**31.
                words[at] = (2**63 - 1) // max(value[0], 1) + 1
            else:
                words[at] = queue.flag_address if kind == "flag" else value[0] % 2**64
        self._hold(array("Q", words), maps)
        self._extended: Any = None
        if config["overlap"] and not self.is_empty:
            self._extended = self._shaped(cu.CUlaunchConfig())
            self._extended.attrs, self._extended.numAttrs = [_overlap_attribute()], 1

    def _hold(self, words: array[int], maps: dict[int, TensorMap]) -> None:
        """The driver takes a table with the address of each argument."""
        self._words, self._maps, start = words, maps, words.buffer_info()[0]
        self._table = array("Q", range(start, start + 8 * len(words), 8))
        for at, tensor_map in maps.items():
            self._table[at] = tensor_map.address
        self._arguments = self._table.buffer_info()[0]

    def twin(self) -> Kernel:
        made = object.__new__(Kernel)
        vars(made).update(vars(self))
        made._hold(self._words[:], {at: tensor_map.twin() for at, tensor_map in self._maps.items()})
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
        launch.gridDimX, launch.blockDimX = self._config["grid"], self._config["threads"]
        launch.gridDimY, launch.gridDimZ = self._config.get("grid_yz", (1, 1))
        launch.blockDimY = launch.blockDimZ = 1
        launch.sharedMemBytes = self._config["shared"]
        return launch

    def run(self) -> None:
        config = self._config
        if self.is_empty:
            return
        if self._extended is not None:
            self._extended.hStream = self._queue.stream
            result = cu.cuLaunchKernelEx(self._extended, self._function, self._arguments, 0)
        else:
            shape = config["grid"], *config.get("grid_yz", (1, 1)), config["threads"], 1, 1, config["shared"]
            result = cu.cuLaunchKernel(self._function, *shape, self._queue.stream, self._arguments, 0)
        check(result, "launching a kernel")

    def updater(self, graph: Any, node: Any) -> Callable[[], tuple[Any, ...]]:
        """The driver call that gives its node in an instantiated graph its present arguments."""
        parameters = self._shaped(cu.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = self._function, self._arguments
        return functools.partial(cu.cuGraphExecKernelNodeSetParams, graph, node, parameters)
