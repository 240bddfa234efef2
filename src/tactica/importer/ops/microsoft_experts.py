"""onnxruntime's mixtures of experts. A token reads only the weights of its own experts, which stay packed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32, U8
from tactica.ir.scalars import Scalar, clamp, maximum, minimum
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_rank, check_shape, evenly, one_of
from .elementwise import gelu, swish
from .indexing import stored_index
from .normalization import softmax
from .packed import packed_field
from .quantized import MICROSOFT
from .sorting import top_k
from .views import reshaped

_ACTIVATIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "identity": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu2": lambda x: maximum(x, 0) * maximum(x, 0),
    "gelu": lambda x: gelu(x, "tanh"),
    "geglu": lambda x: gelu(x, "tanh"),
    "silu": swish,
    "swiglu": swish,
}


class Layer(NamedTuple):
    shape: tuple[Size, Size, Size]
    """Experts, N and K."""
    weight: Callable[[Size, Size, Size], Scalar]
    bias: Tensor | None


def through_experts(
    g: Builder,
    x: Tensor,
    k: int,
    expert: Callable[[Size, Size], Size],
    share: Callable[[Size, Size], Scalar],
    first: Layer,
    second: Layer,
    third: Layer | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """`expert` and `share` take a token, and which of its `k` picks is meant."""
    activate, experts = one_of(activation_type, "activation_type", _ACTIVATIONS), first.shape[0]
    tokens, width = sizes.product(x.shape[:-1]), x.shape[-1]
    rows = reshaped(g, x, (tokens, width))

    def projected(layer: Layer, k_extent: Size, source: Callable[[Size, Size, Size], Scalar]) -> Tensor:
        g.same(layer.shape[0], experts, "the numbers of experts of its layers")
        g.same(layer.shape[2], k_extent, "the inner sizes of its experts")
        check_shape(g, layer.bias, "bias", *layer.shape[:2])

        def element(token: Size, pick: Size, n: Size) -> Scalar:
            own = expert(token, pick)
            total = loops.reduce("add", [k_extent], lambda j: source(token, pick, j).to(F32) * layer.weight(own, n, j))
            return total + layer.bias[own, n].to(F32) if layer.bias else total

        return g.loop((tokens, k, layer.shape[1]), element)

    gates, ups = (layer and projected(layer, width, lambda token, _, j: rows[token, j]) for layer in (first, third))
    assert gates is not None
    is_fused = ups is None and activation_type in ("swiglu", "geglu")
    inner = evenly(g, first.shape[1], 2 if is_fused else 1, "first layer's outputs")
    if ups is not None:
        g.same(ups.shape[2], inner, "the sizes of its first and third layers")

    def hidden(token: Size, pick: Size, j: Size) -> Scalar:
        places = (j, j) if not is_fused else (j, j + inner) if swiglu_fusion == 2 else (2 * j, 2 * j + 1)
        gate, up = gates[token, pick, places[0]], (ups or gates)[token, pick, places[1]]
        if activation_type != "swiglu":
            return activate(gate) * up if ups or is_fused else activate(gate)
        gate = swish(gate if swiglu_limit_after_activation else minimum(gate, swiglu_limit), activation_alpha)
        gate = minimum(gate, swiglu_limit) if swiglu_limit_after_activation else gate
        return gate * (clamp(up, -swiglu_limit, swiglu_limit) + activation_beta)

    activated = g.loop((tokens, k, inner), hidden)
    results = projected(second, inner, lambda *i: activated[i])
    g.same(second.shape[1], width, "the sizes of its input and its result")

    def mixed(token: Size, n: Size) -> Scalar:
        weights = [share(token, pick).to(F32) for pick in range(k)]
        total = scalars.fold("add", [weight * results[token, pick, n] for pick, weight in enumerate(weights)])
        return (total / scalars.fold("add", weights) if normalize_routing_weights else total).to(x.dtype)

    return reshaped(g, g.loop((tokens, width), mixed), x.shape)


def _mixture(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    first: Layer,
    second: Layer,
    third: Layer | None,
    shares: Tensor | None = None,
    *,
    k: int = 1,
    use_sparse_mixer: int = 0,
    **settings: Any,
) -> Tensor:
    check_among(use_sparse_mixer, "use_sparse_mixer", [0])
    tokens, experts = sizes.product(x.shape[:-1]), first.shape[0]
    check_shape(g, logits, "router_probs", tokens, experts)
    chosen, table = top_k(g, logits, k)[1], softmax(g, g.cast(logits, F32), 1) if shares is None else shares
    check_shape(g, table, "router_weights", tokens, experts)

    def expert(token: Size, pick: Size) -> Size:
        return stored_index(chosen[token, pick], experts)

    return through_experts(g, x, k, expert, lambda *at: table[at[0], expert(*at)], first, second, third, **settings)


@lowering("MoE", domain=MICROSOFT)
def mixture(g: Builder, x: Tensor, logits: Tensor, *parts: Tensor | None, **settings: Any) -> Tensor:
    def layer(w: Tensor, bias: Tensor | None) -> Layer:
        check_rank(w, "weights", 3)
        return Layer((w.shape[0], w.shape[1], w.shape[2]), lambda *i: w[i].to(F32), bias)

    given: list[Any] = [*parts, *[None] * 6]
    return _mixture(g, x, logits, layer(*given[:2]), layer(*given[2:4]), given[4] and layer(*given[4:6]), **settings)


@lowering("QMoE", domain=MICROSOFT)
def quantized_mixture(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    *parts: Tensor | None,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **settings: Any,
) -> Tensor:
    check_among(quant_type, "quant_type", ["int"])
    if weights_prepacked > 0:
        raise ValueError("its weights are packed for one of onnxruntime's kernels; export it without prepacking")
    given: list[Any] = [*parts, *[None] * 13]
    widths = [settings.pop(f"fc{number}_expert_weight_bits", expert_weight_bits) for number in (1, 2, 3)]

    def layer(number: int) -> Layer:
        (w, scales, bias), zeros, bits = given[3 * number : 3 * number + 3], given[9 + number], widths[number]
        check_among(bits, "expert_weight_bits", (2, 4, 8))
        check_rank(w, "weights", 3)
        if w.dtype is not U8:
            raise ValueError(f"its weights must be uint8, not {w.dtype}")
        k_extent = w.shape[2] * (8 // bits)
        size = evenly(g, k_extent, scales.shape[2], "inputs") if scales.rank == 3 else None
        check_shape(g, scales, "scales", *w.shape[:2], *scales.shape[2:3])
        check_shape(g, zeros, "zero points", *scales.shape[:-1], sizes.ceildiv(scales.shape[-1] * bits, 8))

        def weight(expert: Size, n: Size, j: Size) -> Scalar:
            block = (expert, n) if size is None else (expert, n, j // size)
            zero = packed_field(zeros, block, bits) if zeros else 2 ** (bits - 1)
            return (packed_field(w, (expert, n, j), bits) - zero).to(F32) * scales[block].to(F32)

        return Layer((w.shape[0], w.shape[1], k_extent), weight, bias)

    return _mixture(g, x, logits, layer(0), layer(1), given[6] and layer(2), given[12], **settings)
