"""What a build tells the passes."""

from __future__ import annotations

from dataclasses import dataclass, field

from tactica.ir.dtypes import DType
from tactica.ir.values import Values

from .precision_policy import Policy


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
