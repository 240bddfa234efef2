"""What a build tells the passes, and what they tell it."""

from __future__ import annotations

from dataclasses import dataclass, field

from tactica.ir.dtypes import DType
from tactica.ir.ops import Op
from tactica.ir.tensors import Tensor
from tactica.ir.values import Values

from .magnitudes import Magnitude


@dataclass
class Policy:
    """What a build asks of the precision pass, and what that pass decided."""

    pinned: dict[str, DType] = field(default_factory=dict)
    """The type in which a node reads and stores float32 tensors, by its name."""
    large_tensors: frozenset[str] = frozenset()
    """The tensors that real inputs took too near the limit of float16."""
    large_nodes: frozenset[str] = frozenset()
    """The nodes that made such a tensor, named or not."""
    all_large: bool = False
    assumes_finite: bool = True
    """Whether a pass may take data to hold no infinity or NaN. It must mark that data as `finite`."""

    wide: set[Tensor] = field(default_factory=set)
    """The tensors that need the digits of float32."""
    exact: dict[Op, str | None] = field(default_factory=dict)
    """The contractions that read float32 with TF32 off unless pinned. Where that costs time, the node that needs it."""
    needed_by: dict[Tensor, str] = field(default_factory=dict)
    """For a tensor in which any error would change the result, the node where that happens."""
    magnitudes: dict[Tensor, Magnitude] = field(default_factory=dict)
    overflowing: set[Tensor] = field(default_factory=set)
    widened: dict[str, str] = field(default_factory=dict)
    """The contractions' nodes that read float32 on a mere suspicion, each with the node or weight that raised it."""


@dataclass
class Context:
    hint: Values
    """Gives each size its value at the opt shapes, for decisions of speed alone."""
    narrow: DType | None = None
    """The 16-bit type in which float32 tensors may be stored."""
    tensor_cores: bool = False
    """Whether to shape convolutions for them."""
    precision: Policy = field(default_factory=Policy)
    eight_bit: tuple[DType, ...] = ()
    """The 8-bit types in which the back end can multiply."""
    fuse: bool = True
    """Without it, every tensor that is no view is stored."""
    packs_weights: bool = False
    """Whether the back end's GEMMs read `ir.packed_weights`."""
    notes: list[str] = field(default_factory=list)
    """What the passes had to leave slower than was asked."""
