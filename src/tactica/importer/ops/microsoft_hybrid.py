"""onnxruntime's operators for decoders that keep a state of fixed size, such as Qwen3.5 and LFM2."""

from __future__ import annotations

from collections.abc import Callable

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32
from tactica.ir.scalars import Scalar, apply
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_rank, check_shape, evenly, one_of
from .contractions import conv, matmul
from .control import count_through
from .elementwise import softplus, swish
from .indexing import stored_index
from .normalization import rms_normalized
from .quantized import MICROSOFT
from .views import concat, moved, narrowed, reshaped

_DECAYS_AND_CORRECTS = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}


@lowering("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_channels_last: int = -1,
    **extensions: int,
) -> list[Tensor]:
    check_among(activation, "activation", ("none", "silu", "swish"))
    check_among(ndim, "ndim", [1])
    check_among(state_channels_last, "state_channels_last", (-1, channels_last))
    for name, value in extensions.items():
        check_among(value, name, [0])
    check_rank(w, "weights", 3)

    def by_channel(given: Tensor) -> Tensor:
        return moved(g, reshaped(g, given, (*given.shape[:2], w.shape[0])), 1, 2) if channels_last else given

    def as_given(y: Tensor) -> Tensor:
        return reshaped(g, moved(g, y, 2, 1), (y.shape[0], y.shape[2], *x.shape[2:])) if channels_last else y

    reach = (w.shape[2] - 1) * dilation
    if channels_last:
        g.same(sizes.product(x.shape[2:]), w.shape[0], "the channels of its input and its weights")
        check_shape(g, past, "past_state", x.shape[0], reach, *x.shape[2:])
    else:
        check_rank(x, "input", 3)
        check_shape(g, past, "past_state", *x.shape[:2], reach)
    new = by_channel(x)
    old = by_channel(past) if past else g.loop((*new.shape[:2], reach), lambda *_: scalars.const(0, x.dtype))
    both = concat(g, old, new, axis=2)
    y = conv(g, both, w, bias, group=g.static(w.shape[0]), dilations=[dilation])
    return [
        as_given(y if activation == "none" else g.map(swish, y)),
        as_given(narrowed(g, both, 2, new.shape[2], reach)),
    ]


@lowering("LinearAttention", domain=MICROSOFT)
def linear_attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """One trip for each token. The state is [batch, head, key feature, value feature], in float32."""
    decays, corrects = one_of(update_rule, "update_rule", _DECAYS_AND_CORRECTS)
    check_among(state_window, "state_window", [0])
    if (decays and decay is None) or (corrects and beta is None):
        raise ValueError(f"its update_rule {update_rule!r} lacks the decay or the beta that it needs")
    decay, beta = decay if decays else None, beta if corrects else None
    check_rank(q, "queries", 3)
    batch, length, _ = q.shape
    for x in filter(None, (k, v, decay, beta)):
        check_shape(g, x, "inputs", batch, length, x.shape[-1])
    key_dim, width = evenly(g, q.shape[2], q_num_heads, "features"), evenly(g, v.shape[2], kv_num_heads, "features")
    heads, shape = max(q_num_heads, kv_num_heads), (batch, kv_num_heads, key_dim, width)
    per_query, per_state = (evenly(g, heads, count, "heads") for count in (q_num_heads, kv_num_heads))
    per_key = evenly(g, kv_num_heads, evenly(g, k.shape[2], key_dim, "key features"), "value heads")
    if decay is not None:
        check_among(g.static(decay.shape[2]), "number of decays", (kv_num_heads, kv_num_heads * g.static(key_dim)))
    if beta is not None:
        check_among(g.static(beta.shape[2]), "number of betas", (1, kv_num_heads))
    check_shape(g, past, "past_state", *shape)
    factor = scalars.const(scale, F32) if scale else 1 / apply("sqrt", scalars.of_size(key_dim, F32))

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        def now(x: Tensor, n: Size, feature: Size) -> Scalar:
            return x[n, stored_index(trip, length), feature].to(F32)

        def key(n: Size, h: Size, i: Size) -> Scalar:
            return now(k, n, h // per_key * key_dim + i)

        def faded(n: Size, h: Size, i: Size, j: Size) -> Scalar:
            if decay is None:
                return carried[0][n, h, i, j]
            at = h if g.static(decay.shape[2]) == kv_num_heads else h * key_dim + i
            return carried[0][n, h, i, j] * apply("exp", now(decay, n, at))

        def written(n: Size, h: Size, j: Size) -> Scalar:
            value = now(v, n, h * width + j)
            if beta is None:
                return value
            recalled = loops.reduce("add", [key_dim], lambda i: faded(n, h, i, j) * key(n, h, i))
            return (value - recalled) * now(beta, n, h % beta.shape[2])

        values = g.loop((batch, kv_num_heads, width), written)
        state = g.loop(shape, lambda n, h, i, j: faded(n, h, i, j) + key(n, h, i) * values[n, h, j])

        def read(n: Size, h: Size, j: Size) -> Scalar:
            start = h // per_query * key_dim
            return (
                loops.reduce("add", [key_dim], lambda i: now(q, n, start + i) * state[n, h // per_state, i, j]) * factor
            )

        return [state, g.loop((batch, heads, width), read)]

    first = g.loop(shape, lambda *i: past[i].to(F32) if past else scalars.const(0, F32))
    last, rows = count_through(g, length, [first], step)
    y = g.loop((batch, length, heads * width), lambda n, t, f: rows[t, n, f // width, f % width].to(q.dtype))
    return [y, g.cast(last, (past or q).dtype)]


@lowering("LinearAttentionGate", domain=MICROSOFT)
def decay_and_beta(g: Builder, a: Tensor, shift: Tensor, rate: Tensor, b: Tensor | None = None) -> list[Tensor]:
    decay = g.map(lambda x, bias, factor: (factor * softplus(x.to(F32) + bias)).to(a.dtype), a, shift, rate)
    return [decay] if b is None else [decay, g.map(lambda x: apply("sigmoid", x), b)]


@lowering("GatedRMSNorm", domain=MICROSOFT)
def gated_norm(
    g: Builder, x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many features as the scale has is normalized alone."""
    gates: dict[str, Callable[[Scalar], Scalar]] = {
        "silu": swish,
        "swish": swish,
        "sigmoid": lambda z: apply("sigmoid", z),
    }
    activate = one_of(activation, "activation", gates)
    check_rank(scale, "scale", 1)
    check_shape(g, gate, "gate", *x.shape)
    shape = (*x.shape[:-1], evenly(g, x.shape[-1], scale.numel, "features"), scale.numel)
    normal, _ = rms_normalized(g, reshaped(g, x, shape), [x.rank], epsilon)
    y = g.map(
        lambda value, k, z: (value * k.to(F32) * activate(z.to(F32))).to(x.dtype),
        normal,
        scale,
        reshaped(g, gate, shape),
    )
    return reshaped(g, y, x.shape)


@lowering("GatedAdd", domain=MICROSOFT)
def gated_add(g: Builder, x: Tensor, y: Tensor, gate: Tensor, weight: Tensor | None = None) -> Tensor:
    if weight is not None:
        gate = g.map(lambda logit: apply("sigmoid", logit), matmul(g, gate, weight))
    check_shape(g, gate, "gate", *x.shape[:-1], 1)
    return g.map(lambda a, b, share: a + b * share, x, y, gate)
