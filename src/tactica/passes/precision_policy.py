"""What a build asks of the precision pass, and what that pass decided."""

from __future__ import annotations

from dataclasses import dataclass, field

from tactica.ir.dtypes import DType
from tactica.ir.ops import Op
from tactica.ir.tensors import Tensor

from .magnitudes import Magnitude


@dataclass
class Policy:
    pinned: dict[str, DType] = field(default_factory=dict)
    """The type in which a node reads and stores float32 tensors, by its name."""
    large_tensors: frozenset[str] = frozenset()
    """The tensors that real inputs took too near the limit of float16."""
    large_nodes: frozenset[str] = frozenset()
    """The nodes that made such a tensor, named or not."""
    all_large: bool = False
    assumes_finite: bool = True
    """Whether a pass may multiply data by zeros that the model lacks. It must mark that data as `finite`."""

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
