"""Times a decoder with state: the wait for its first token, and the pace of the later ones."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tactica
from tactica.engine import plans_of
from tactica.runtime.generation import DecoderIO

from .bench import Latency
from .samples import complete_inputs

_USUAL_PROMPT, _USUAL_TOKENS = 512, 128
_PROMPTS_TO_SETTLE = 2
"""A shape that repeats gets a binding of its own, and then a CUDA graph."""


@dataclass(frozen=True)
class Pace:
    batch: int
    prompt: int
    tokens: int
    sequences: int
    """How many times the tokens were generated."""
    first_token_ms: float
    token_ms: Latency
    tokens_per_second: float
    """After the first, and of the whole batch."""
    weight_bytes: int
    context_bytes: int


def is_decoder(engine: tactica.Engine) -> bool:
    state = plans_of(engine).state
    return bool(state and state.tokens and any(s.name == state.tokens and s.dtype.is_integer for s in engine.inputs))


def call_after(engine: tactica.Engine, seen: int, ids: np.ndarray) -> dict[str, Any]:
    """The ids, mask and positions of a call on a state that holds `seen` tokens."""
    io, (batch, new) = DecoderIO.of(plans_of(engine)), ids.shape
    positions = np.arange(seen, seen + new)
    made = (io.tokens, ids), (io.mask, np.ones((batch, seen + new)))
    counted = (io.positions, np.tile(positions, (batch, 1))), (io.cache_positions, positions)
    return {spec.name: value.astype(spec.dtype.numpy) for spec, value in (*made, *counted) if spec}


def other_inputs(
    engine: tactica.Engine, batch: int, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    """The inputs that `generate` does not make, such as an encoder's result."""
    own = call_after(engine, 0, np.zeros((1, 1)))
    found = complete_inputs(
        [spec for spec in engine.inputs if spec.name not in own], engine.profiles, shapes, given, seed
    )
    return {name: np.repeat(x, batch, 0) if np.shape(x)[:1] == (1,) else x for name, x in found.items()}


def lengths(engine: tactica.Engine, prompt: int | None, tokens: int | None) -> tuple[int, int]:
    """What is not given is chosen to fit the capacity."""
    room = engine.capacity or _USUAL_PROMPT + _USUAL_TOKENS
    prompt = prompt or max(min(_USUAL_PROMPT, room - tokens if tokens else room // 2), 1)
    return prompt, tokens or max(min(_USUAL_TOKENS, room - prompt), 2)


def measure_pace(
    context: tactica.Context,
    engine: tactica.Engine,
    ids: np.ndarray,
    tokens: int,
    inputs: Mapping[str, Any],
    seconds: float,
    iterations: int | None = None,
) -> Pace:
    """Generates greedily, to warm up, and then `iterations` times or else for about `seconds`."""

    def arrivals() -> list[float]:
        return [time.perf_counter(), *(time.perf_counter() for _ in context.generate(ids, tokens, inputs=inputs))]

    arrivals()
    for _ in range(_PROMPTS_TO_SETTLE):
        list(context.generate(ids, 1, inputs=inputs))
    runs = [arrivals()]
    while len(runs) < iterations if iterations else runs[-1][-1] - runs[0][0] < seconds:
        runs.append(arrivals())
    gaps = Latency.of([(b - a) * 1e3 for run in runs for a, b in itertools.pairwise(run[1:])])
    first = statistics.median(run[1] - run[0] for run in runs) * 1e3
    batch, prompt = ids.shape
    return Pace(batch, prompt, tokens, len(runs), first, gaps, batch / gaps.mean * 1e3, engine.memory, context.memory)
