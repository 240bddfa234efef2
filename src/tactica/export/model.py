"""The generated host code: a `tr_model` of the support library's plan.h, with all that it points to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tactica.compiler.job import common_spec
from tactica.compiler.options import Options
from tactica.errors import ModelError
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import I64
from tactica.ir.interface import Profile, TensorSpec
from tactica.ir.state import State
from tactica.plan.plan import Plan

from .c_source import CSource, record, row, text
from .formulas import reader
from .launches import Launches
from .segments import PlanTables, Shared, check_rank
from .weights import WeightsFile

_ANY_SIZE = 0, 2**63 - 1
_HEAD = """// The plans of an engine, written by `tactica export`.
#include "plan.h"
#include "scalars.h"

// Sizes take the C library's functions, and not the kernels' quicker ones.
#undef expf
#undef erff
#undef tanhf
"""


def _io(source: CSource, spec: TensorSpec, decides_shapes: bool = False) -> str:
    if "\0" in spec.name:
        raise ModelError(f"the engine cannot be exported: the name {spec.name!r} holds a NUL, which ends a C string.")
    check_rank(spec.name, spec.shape or ())
    dims = row(*(-1 if n is None else n for n in spec.shape or [0]))
    shape, dtype = row(-1 if spec.shape is None else len(spec.shape), dims), spec.dtype
    npy_dtype = dtype.numpy.str if dtype.numpy.isbuiltin == 1 else f"|V{dtype.itemsize}"
    tensor = row(text(spec.name), text(dtype.name), text(npy_dtype), dtype.itemsize, decides_shapes, shape)
    return row(tensor, text(repr(spec.name)), reader(source, dtype) if decides_shapes else "NULL")


def _ranges(profile: Profile, plan: Plan) -> Iterator[tuple[str, bool, str, list[tuple[int, int]]]]:
    """The input, whether it is its values that are bounded, the range's name in messages, and the bounds."""
    for name, (low, _, high) in profile.shapes.items():
        words = f"the profile, which is from {format_shape(low)} to {format_shape(high)}"
        yield name, False, words, list(zip(low, high, strict=True))
    for name, dims in profile.dims.items():
        yield name, False, "the profile", [(three[0], three[2]) if three else _ANY_SIZE for three in dims]
    for spec in plan.inputs:
        yield spec.name, False, "the profile", [_ANY_SIZE if n is None else (n, n) for n in spec.shape or ()]
    for name, (low, _, high) in profile.values.items():
        yield name, True, f"its value range, from {list(low)} to {list(high)}", list(zip(low, high, strict=True))


def _plan(plan: Plan, profile: Profile, is_general: bool, file: WeightsFile, shared: Shared) -> str:
    source, inputs, placed = shared.source, shared.inputs, file.place(plan)
    tables = PlanTables(plan, placed, shared)
    ranges = (
        row(inputs[name], is_value, text(words), source.array("tr_bounds", (row(*pair) for pair in bounds)))
        for name, is_value, words, bounds in _ranges(profile, plan)
    )
    origins = (row(shared.symbols[name], inputs[o.input], o.position, o.is_value) for name, o in plan.origins.items())
    state = (row(tables.value(one.buffer), tables.dim(one.length)) for one in plan.state)
    return record(
        profile=source.array("tr_range", ranges),
        is_general=is_general,
        origins=source.array("tr_origin", origins),
        blamed=source.array("char *const", map(text, plan.blamed)),
        reported=tables.reported(),
        uploads=source.array("tr_upload", placed.uploads),
        staged_bytes=placed.staged_bytes,
        setup=tables.segment(placed.setup),
        body=tables.block(plan.body),
        state=source.array("tr_state_buffer", state),
        overwrites_state=any(one.is_overwritten for one in plan.state),
    )


def _state(state: State, plans: Sequence[Plan], shared: Shared) -> Iterator[str]:
    for at, spec in enumerate(state.tensors):
        dtype, *others = {plan.buffers[plan.state[at].buffer].dtype for plan in plans}
        if others:
            raise ModelError(f"the engine cannot be exported: its profiles keep {spec.input!r} in different types.")
        dims = (row(-1, n) if isinstance(n, int) else row(shared.inputs[n.input], n.position) for n in spec.shape)
        leader, axis = shared.inputs.get(spec.input, -1), -1 if spec.axis is None else spec.axis
        yield row(leader, axis, dtype.itemsize, shared.source.array("tr_state_dim", dims))


class Generated:
    def __init__(
        self, by_profile: Sequence[Sequence[Plan]], options: Options, weights: Mapping[str, np.ndarray], target: str
    ) -> None:
        source, file, state = CSource(), WeightsFile(weights), options.state or State(())
        plans = [plan for own in by_profile for plan in own]
        given = list(map(common_spec, zip(*(plan.inputs for plan in plans), strict=True)))
        outputs = list(map(common_spec, zip(*(plan.outputs for plan in plans), strict=True)))
        leaders = [spec.input for spec in state.tensors if spec.leader == spec.input]
        inputs = [*given, *(TensorSpec(name, I64, None) for name in (*leaders, state.switch) if name)]
        valued = {origin.input for plan in plans for origin in plan.origins.values() if origin.is_value}
        valued.update(name for profile in options.profiles for name in profile.values)
        shared = Shared(source, Launches(source, file), {spec.name: at for at, spec in enumerate(inputs)})
        written = [
            _plan(plan, profile, at > 0, file, shared)
            for own, profile in zip(by_profile, options.profiles, strict=True)
            for at, plan in enumerate(own)
        ]
        model = record(
            given=len(given),
            inputs=source.array("tr_io", (_io(source, spec, spec.name in valued) for spec in inputs)),
            outputs=source.array("tr_io", (_io(source, spec) for spec in outputs)),
            values=source.array("tr_value", shared.values),
            plans=source.array("tr_plan", written),
            symbols=len(shared.symbols),
            segments=shared.segments,
            constant_bytes=file.constant_bytes,
            file_bytes=file.nbytes,
            file_crc=file.checksum(),
            state=source.array("tr_state_tensor", _state(state, plans, shared)),
            capacity=state.capacity or 0,
            tokens_input=shared.inputs[state.tokens] if state.tokens else -1,
            mask_input=shared.inputs[state.mask] if state.mask and state.pads_right and leaders else -1,
            switch_input=shared.inputs[state.switch] if state.switch else -1,
            capability=0 if target == "cpu" else int(target.removeprefix("sm_")),
            **shared.launches.tables(),
        )
        self.host_code = "\n".join([_HEAD, *source.definitions, f"const tr_model tr_the_model = {model};\n"])
        self.c_kernels = list(shared.launches.c_kernels.values())
        self.weights, self.inputs, self.outputs = file, given, outputs
