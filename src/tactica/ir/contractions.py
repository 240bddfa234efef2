"""GEMMs, convolutions and attention, each with the epilogue that is fused into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from tactica.ir import loops, scalars
from tactica.ir.dtypes import DType
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor


@dataclass(frozen=True)
class View:
    """A tensor of `shape` whose element at `variables` is another's at `indices`."""

    shape: Shape
    variables: Shape
    indices: Shape


@dataclass(frozen=True)
class SecondOutput:
    """A loop over a contraction's output, which a kernel may do in its epilogue instead by storing `value` at `at`."""

    loop: LoopNest
    at: Shape
    value: Scalar
    is_moments: bool = False
    """Whether it instead adds `value` and its square to the two `MatMul.moments` there."""


@dataclass(eq=False, kw_only=True)
class Contraction(Op):
    """A GEMM, a convolution or attention. It computes `result` at each point of `variables`, and stores

    output[store_at] = epilogue
    """

    shape: Shape
    variables: Shape = ()
    store_at: Shape = ()
    store_mask: Size = 1
    """The condition under which a point is stored at all."""
    epilogue: Scalar = field(init=False)
    views: dict[str, View] = field(default_factory=dict)
    """How it sees each operand, once `prepare_operands` has replaced those by the stored tensors behind them."""
    operand_storage: DType | None = None
    """The type in which its kernel reads the operands, where a pass has chosen one."""
    second: SecondOutput | None = None
    operand_names: ClassVar[tuple[str, ...]] = ("a", "b")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.variables = self.store_at = loops.variables(self.shape)
        self.epilogue = self.result = scalars.operand("result", self.output.dtype)

    @property
    def operand_type(self) -> DType:
        return self.operand_storage or self.operands()[0].dtype

    def bodies(self) -> list[Scalar]:
        return [self.epilogue, self.second.value] if self.second else [self.epilogue]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.epilogue = change(self.epilogue)


ROW_STATISTICS = MEAN, VARIANCE, MEAN_SQUARE = "row_mean", "row_variance", "row_mean_square"
MOMENT_BLOCK = 32


@dataclass(eq=False, kw_only=True)
class MatMul(Contraction):
    """result[*batch, m, n] = sum over k of a[*batch, m, k] * b[*batch, n, k]"""

    a: Tensor
    b: Tensor
    is_paired: bool = False
    """Whether it stores only at even columns, where the epilogue also has the next one's result, as `odd`."""
    row_outputs: tuple[Scalar, ...] = ()
    """What it stores for each row in its further outputs. These and the epilogue may use the ROW_STATISTICS of `a`."""
    moments: Tensor | None = None
    """[block, row, 2]: the sum and the sum of squares of each MOMENT_BLOCK columns of `a`, for the statistics."""

    def find_inputs(self) -> list[Tensor]:
        return [*super().find_inputs(), *([self.moments] if self.moments else [])]


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. `pads` come before the data; the output's shape decides the rest."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape

    def positions(self, outputs: Sequence[Size], taps: Sequence[Size]) -> Shape:
        parts = zip(outputs, taps, self.strides, self.dilations, self.pads, strict=True)
        return tuple(o * stride + tap * dilation - pad for o, tap, stride, dilation, pad in parts)


@dataclass(eq=False, kw_only=True)
class Conv(Contraction):
    """A convolution with zero padding and no bias, of a[batch, channel, *space] with b[filter, channel, *taps]."""

    a: Tensor
    b: Tensor
    window: Window
    groups: int = 1


QUERY_GROUP = 64
SCORE_BLOCK = 16
"""The side of the square of scores that a warp holds as one fragment."""


class KeyRanges(NamedTuple):
    """For a query, the same all through each QUERY_GROUP of them.

    Its scores are -inf outside `begin` to `end`, and `scale` times the product from `plain_begin` to `plain_end`.
    """

    begin: Scalar
    end: Scalar
    plain_begin: Scalar
    plain_end: Scalar


@dataclass(eq=False, kw_only=True)
class Attention(Contraction):
    """result[*batch, i, d] = sum over j of softmax_j(score) * v[*batch, j, d]

    `score` is computed from `product`, the dot product of q[*batch, i] and k[*batch, j], where j is `key`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    key: Size
    score: Scalar
    zero_nans: bool
    """Whether a row with no finite score gives zeros, not NaN."""
    scale: float | None = None
    """The positive number that `score` is the product times: at every key, or with `key_ranges` at the plain ones."""
    softcap: float | None = None
    """If given, such a score is `scale * tanh(softcap * product)`. So this is the inner factor, and not the cap."""
    key_ranges: KeyRanges | None = None
    """What `score` implies for a kernel that skips keys."""
    operand_names = ("q", "k", "v")

    def bodies(self) -> list[Scalar]:
        return [self.epilogue, self.score, *(self.key_ranges or ())]

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        self.epilogue, self.score = change(self.epilogue), change(self.score)
        if self.key_ranges:
            self.key_ranges = KeyRanges(*map(change, self.key_ranges))
