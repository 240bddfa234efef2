"""How a GEMM's operands reach TMA, and how its work is tiled."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tactica.backends.cuda import parts
from tactica.backends.specs import GemmSpec, NormedGemmSpec, Strided
from tactica.backends.tactics import KernelOptions
from tactica.ir import scalars, sizes
from tactica.ir.contractions import MOMENT_BLOCK
from tactica.ir.dtypes import F32
from tactica.ir.sizes import Shape, Size

from . import machine, tma
from .tma import TensorMap

_WORKING_REGISTERS = 40
_REALLOCATED_REGISTERS = 232
_MAX_SLIDE = 11
_MAX_REACH = 56


@dataclass(frozen=True)
class Tiling:
    """See gemm.cuh. `blocks` counts the 64 rows of each warp group, and `blocks_per_sm` the blocks that share an SM."""

    blocks: int
    columns: int
    warpgroups: int = 1
    ping_pong: bool = False
    split_k: int = 1
    multicast: int = 1
    blocks_per_sm: int = 1
    resident_weights: bool = False
    stages: int = 2

    @property
    def rows(self) -> int:
        return 64 * self.blocks * (1 if self.ping_pong else self.warpgroups)

    @property
    def reallocates(self) -> bool:
        """Whether the copying warps hand their registers to the others."""
        return self.warpgroups == 2 and self.blocks_per_sm == 1

    @property
    def warps(self) -> int:
        return 4 * self.warpgroups + (4 if self.reallocates else 2)

    def __str__(self) -> str:
        words = [f"{self.rows}x{self.columns}", f"g{self.warpgroups}", f"s{self.stages}", f"r{self.blocks_per_sm}"]
        words += ["ping-pong"] * self.ping_pong + [f"split-k{self.split_k}"] * (self.split_k > 1)
        words += ["multicast"] * (self.multicast > 1) + ["resident"] * self.resident_weights
        return " ".join(words)


@dataclass(frozen=True)
class Operands:
    """How a GEMM's operands reach TMA, whatever the tiling."""

    spec: GemmSpec
    a: TensorMap
    b: TensorMap
    row_bytes: int
    lanes: int
    """The neighbouring columns that a thread gets."""
    slide: int = 1
    """The taps along a line of pixels that share one copy, each reading it from a later row."""
    shuffles: bool = False
    """Whether threads trade results to get their lanes, since TMA cannot copy B's rows in that order."""

    @property
    def interleaves(self) -> bool:
        return self.lanes > 2 and not self.shuffles

    @property
    def is_normed(self) -> bool:
        return isinstance(self.spec, NormedGemmSpec)

    @property
    def scans_rows(self) -> bool:
        """Whether it must see all of a row of A, for a folded norm's statistics."""
        return isinstance(self.spec, NormedGemmSpec) and self.spec.moments is None

    @property
    def reach(self) -> int:
        """The rows that sliding needs beyond a tile's. Each line gets as many more results, which are thrown away."""
        return (self.slide - 1) * self.spec.window.dilations[-1] if self.slide > 1 else 0

    @property
    def space(self) -> Shape:
        return (*self.spec.space[:-1], self.spec.space[-1] + self.reach) if self.reach else self.spec.space

    @property
    def rows(self) -> Size:
        return self.spec.a.shape[0] * sizes.product(self.space)

    @property
    def taps(self) -> Shape:
        """The filter taps that each need a copy of their own."""
        return (*self.spec.taps[:-1], 1) if self.reach else self.spec.taps

    @property
    def promoted_steps(self) -> int:
        """After how many steps the accumulators move to true float32, or 0 for never."""
        dtype = self.spec.a.slot.dtype
        is_lossy = dtype.is_float and dtype.itemsize == 1 and sizes.hi(self.spec.k_extent) > parts.MAX_FLOAT8_K
        return max(parts.MAX_FLOAT8_K // 2 // (self.block_k * self.slide), 1) if is_lossy else 0

    @property
    def block_k(self) -> int:
        return self.row_bytes // self.spec.a.slot.dtype.itemsize

    @property
    def steps_per_tap(self) -> Size:
        return sizes.ceildiv(self.spec.b.shape[1], self.block_k)

    @property
    def steps(self) -> Size:
        return self.steps_per_tap * sizes.product(self.taps)

    def spare_registers(self, tiling: Tiling) -> int:
        budget = (
            _REALLOCATED_REGISTERS
            if tiling.reallocates
            else machine.register_budget(tiling.warps * tiling.blocks_per_sm)
        )
        budget -= 6 * tiling.blocks + 4 if self.scans_rows else self.is_normed * 4 * tiling.blocks
        return budget - tiling.blocks * tiling.columns // (1 if self.promoted_steps else 2) - _WORKING_REGISTERS

    def epilogue_registers(self, tiling: Tiling) -> int:
        """What the epilogue loads for one unit in each of a thread's rows."""
        spec, total = self.spec, 0
        for load in scalars.loads(*spec.store.roots(), *(spec.second.store.roots() if spec.second else ())):
            across = -(-(self.lanes >> spec.is_paired) * load.detail.source.dtype.itemsize // 4)
            down = 2 * tiling.blocks if sizes.free(spec.row) & load.free else 1
            total += down * (across if sizes.free(spec.column) & load.free else 1)
        return total

    def loads_late(self, tiling: Tiling) -> bool:
        """Whether the epilogue's loads must wait for the registers of the partial accumulators."""
        return bool(self.promoted_steps) and 0 <= self.spare_registers(tiling) < self.epilogue_registers(tiling)

    def epilogue_room(self, tiling: Tiling) -> int:
        """Late loads get half of what the partial accumulators held. With all of it, the compiler spills."""
        return self.spare_registers(tiling) + self.loads_late(tiling) * tiling.blocks * tiling.columns // 4

    def held_moments(self, tiling: Tiling) -> int:
        """The further registers that keep a folded norm's sums apart through the main loop. 0 if there is no room."""
        if not self.is_normed or self.scans_rows:
            return 0
        needed = 4 * tiling.blocks * (-(-sizes.hi(self.spec.k_extent) // (4 * MOMENT_BLOCK)) - 1)
        return needed if needed + self.epilogue_registers(tiling) <= self.spare_registers(tiling) else 0

    def resident_steps(self, tiling: Tiling) -> int:
        return -(-sizes.hi(self.steps) // tiling.split_k) if tiling.resident_weights else 0

    def shared_bytes(self, tiling: Tiling) -> int:
        a_rows, b_rows = tiling.rows + -(-self.reach // 8) * 8, self.slide * tiling.columns
        tiles = tiling.stages * a_rows + (self.resident_steps(tiling) or tiling.stages) * b_rows
        return tiles * self.row_bytes + (tiling.split_k > 1) * tiling.rows * tiling.columns * 4


def _row_bytes(spec: GemmSpec) -> int | None:
    channels, itemsize = spec.b.shape[1], spec.a.slot.dtype.itemsize
    if (spec.space and spec.batch) or parts.is_centred(spec):  # What follows the channels would count.
        return next((n for n in (128, 64, 32) if sizes.divisible(channels * itemsize, n)), None)
    if not isinstance(channels, int):
        return 128
    return min((128, 64, 32), key=lambda n: -(-channels * itemsize // n) * (n + 72))


def _traded_lanes(spec: GemmSpec, widest: int, options: KernelOptions) -> int | None:
    """A thread's own two columns would fill only half of each sector that a warp stores."""
    columns = options.point(spec.columns)
    fitting = [n for n in (8, 4) if n <= widest]
    unpadded = (n for n in fitting if n == 4 or columns > 64 or -columns % 32 < 16)
    is_narrow = spec.store.slot.dtype.itemsize < 4 or spec.is_paired
    return next((n for n in unpadded if is_narrow and sizes.divisible(spec.columns, n)), None)


def operands(spec: GemmSpec, options: KernelOptions) -> list[Operands]:
    """Each way that applies."""
    b, dtype = spec.b, spec.a.slot.dtype
    if not {dtype.name, b.slot.dtype.name} <= parts.PTX_TYPES.keys() or (dtype is F32 and not options.tf32):
        return []
    packed = sizes.contiguous_strides((*spec.taps, b.shape[1]))
    if any(n != 1 and got != want for n, got, want in zip(b.shape[1:], b.strides[1:], (1, *packed), strict=False)):
        return []
    a_map = tma.of_images(spec) if spec.space else tma.of_matrix(spec.a)
    b_map = tma.of_matrix(Strided(b.slot, b.offset, (spec.columns, spec.k_extent), (b.strides[0], 1)))
    row_bytes = _row_bytes(spec)
    if a_map is None or b_map is None or row_bytes is None:
        return []
    if spec.space and not sizes.divisible(b.shape[1] * dtype.itemsize, 16):
        return []
    widest = min((16 << spec.is_paired) // spec.store.slot.dtype.itemsize, 16)
    lanes = next((n for n in (16, 8, 4) if n <= widest and sizes.divisible(spec.columns, 4 * n)), 2)
    found = [Operands(spec, a_map, b_map, row_bytes, 2 if b_map.outer else lanes)]
    if found[0].lanes == 2 and (traded := _traded_lanes(spec, widest, options)):
        found = [replace(found[0], lanes=traded, shuffles=True)]
    taps = spec.taps[-1] if spec.space and spec.window.strides[-1] == 1 else 1
    if isinstance(taps, int) and 1 < taps <= _MAX_SLIDE:
        sliding = replace(found[0], slide=taps)
        if sliding.reach <= _MAX_REACH and (wider := tma.of_images(replace(spec, space=sliding.space))):
            found.append(replace(sliding, a=wider))
    return [way for way in found if all(options.point.all((*way.a.guard, *way.b.guard)))]
