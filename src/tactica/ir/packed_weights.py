"""Weights of 2, 4 or 8 bits that stay packed, laid out for a warp to unpack into tensor core operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tactica.ir import scalars, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.dtypes import F32, U32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

TILE_COLUMNS, SEGMENT_BYTES = 16, 128
"""A warp takes this many columns at a time, and of each a segment of this many bytes along K."""
_TWO_TO_23 = 0x4B000000
_Buffer = TypeVar("_Buffer")


@dataclass(frozen=True)
class Packing:
    """Where each level and each block's scale lies."""

    columns: int
    k_extent: int
    bits: int
    block: int
    """How many neighbours along K share a scale and a zero point. It divides `segment`."""

    @property
    def segment(self) -> int:
        return SEGMENT_BYTES * 8 // self.bits

    @property
    def _chunk(self) -> int:
        """The levels in 16 bytes."""
        return 128 // self.bits

    @property
    def words_shape(self) -> tuple[int, int]:
        return self.columns, -(-self.k_extent // self._chunk) * 4

    def held_by(self, word: Size) -> list[tuple[Size, int]]:
        """The k and the shift of each level in one of a column's words. One mask frees two neighbours along K."""
        first = word // 4 * self._chunk + word % 4 * 2
        pairs = range(16 // self.bits)
        return [(first + 8 * pair + odd, self.bits * pair + 16 * odd) for pair in pairs for odd in range(2)]

    def place_of(self, k: Size) -> tuple[Size, Size]:
        """The word and the shift of a level."""
        return k // self._chunk * 4 + k % 8 // 2, k % self._chunk // 8 * self.bits + k % 2 * 16

    @property
    def blocks_shape(self) -> tuple[int, ...]:
        """The shape of the scales. Those of one segment of a tile lie together."""
        tiles, segments = -(-self.columns // TILE_COLUMNS), -(-self.k_extent // self.segment)
        return tiles, segments, TILE_COLUMNS, self.segment // self.block

    def block_of(self, column: Size, k: Size) -> Shape:
        return column // TILE_COLUMNS, k // self.segment, column % TILE_COLUMNS, k % self.segment // self.block


@dataclass(frozen=True)
class PackedWeights(Generic[_Buffer]):
    """b[column, k] = (level - zero) * scale * gains[k], in tensors or in a step's slots. Levels have no sign."""

    packing: Packing
    words: _Buffer
    scales: _Buffer
    zeros: _Buffer | None
    zero: int
    """The zero point of every block, where there are no `zeros`."""
    gains: _Buffer | None
    """The gains of a norm that was folded in. Each is at most 1, so they can safely scale the activations instead."""

    def buffers(self) -> list[_Buffer]:
        return [buffer for buffer in (self.words, self.scales, self.zeros, self.gains) if buffer is not None]


def unpacked(weights: PackedWeights[Any], column: Size, k: Size) -> Scalar:
    """One weight, from flat buffers."""
    packing, (word, shift) = weights.packing, weights.packing.place_of(k)
    block = sizes.flatten(packing.block_of(column, k), packing.blocks_shape)
    bits = weights.words.load(sizes.flatten((column, word), packing.words_shape))
    level = scalars.apply("shr", bits, scalars.of_size(shift, U32)) & (2**packing.bits - 1)
    # This needs no conversion instruction, of which a GPU has few.
    steps = scalars.bitcast(level | _TWO_TO_23, F32) - (2**23 + weights.zero)
    value = (steps - weights.zeros.load(block) if weights.zeros else steps) * weights.scales.load(block)
    return value * weights.gains.load(k) if weights.gains else value


@dataclass(eq=False, kw_only=True)
class PackedMatMul(MatMul):
    """A GEMM whose `b` is never stored, and only says what shape and type the unpacked `weights` would have."""

    weights: PackedWeights[Tensor]
    operand_names = ("a",)

    def find_inputs(self) -> list[Tensor]:
        return [*super().find_inputs(), *self.weights.buffers()]
