"""The GPU's tactics."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tactica.backends import specs
from tactica.backends.specs import AttentionSpec, CustomSpec, GemmSpec, LoopSpec, Spec
from tactica.backends.tactics import (
    DEFAULT_GPU_EFFORT,
    Backend,
    Candidate,
    Compiled,
    Implementation,
    KernelOptions,
    Source,
)
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, E4M3FN, F16, I8, DType
from tactica.ir.sizes import Shape

from . import libraries, loops, split_reduction, toolkit
from .compiler import Compiler
from .hopper import attention as hopper_attention
from .hopper import gemm as hopper_product
from .hopper import layouts as hopper_layouts
from .hopper import tilings as hopper_tilings
from .mma import kernels as mma
from .schedules import schedules
from .target import Target
from .triton import kernels as triton

# How many tactics of a family are tried, by effort. Without timing, the second stands in if the first fails.
_OF_BEST_FAMILY = (2, 4, 6, 10, 20, 48)
_OF_LOOPS = (0, 2, 3, 5, 7, 12)
_OF_LIBRARY = (1, 1, 2, 3, 6, 12)
_OF_RUNNER_UP = (1, 0, 1, 1, 3, 6)
_NARROW_GROUP = 8
"""A group with fewer outputs than this wastes the tensor cores."""
_FEW_ROWS = 8
_WHOLE_ROW = 64
_SMALL_PRODUCT = 1 << 15
_OLDEST_NVRTC_FOR_HOPPER = (12, 3)
_GENERATED = {"hopper", "mma", "triton"}
"""The families that write their own kernels for the tensor cores."""
_Heavy: TypeAlias = GemmSpec | AttentionSpec


def _first(candidates: Iterator[Candidate], count: int) -> list[Candidate]:
    return list(itertools.islice(candidates, count))


class CudaBackend(Backend):
    default_effort = DEFAULT_GPU_EFFORT
    tensor_cores = True

    def __init__(self, target: Target) -> None:
        self.target, self.notes = target, []
        self._compiler = Compiler(target)
        by_card = {"hopper": target.capability == 90, "mma": target.capability >= 75}
        self._families = {name for name, fits in by_card.items() if fits} - toolkit.disabled()
        if "hopper" in self._families and toolkit.nvrtc_version() < _OLDEST_NVRTC_FOR_HOPPER:
            self._families.remove("hopper")
            self.notes.append("Hopper's own kernels are not used, since they need NVRTC 12.3. Slower ones stand in.")
        for name, tool in toolkit.TOOLS.items():
            if name == "triton" and target.capability < 80:
                continue  # It has no code for these cards' tensor cores.
            if reason := toolkit.why_unusable(name):
                self.notes.append(f"{tool.title} is not used, since {reason}. That costs {tool.cost}.")
            else:
                self._families.add(name)
        used = (
            f"{tool.title} ({tool.package} {toolkit.version(n)})"
            for n, tool in toolkit.TOOLS.items()
            if n in self._families
        )
        self.toolchain = ", ".join(["NVRTC {}.{}".format(*toolkit.nvrtc_version()), *used])
        if self._families & _GENERATED:
            self.eight_bit_types = (I8, E4M3FN) if target.has_fp8 else (I8,)

    @classmethod
    def for_device(cls, device: Any) -> CudaBackend:
        return cls(Target.of(device))

    def narrow_type(self, precision: str) -> DType | None:
        if precision == "bf16" and self.target.capability < 80:
            return None
        return {"fp32": None, "tf32": None, "bf16": BF16}.get(precision, F16)

    def loop(self, spec: LoopSpec, setting: KernelOptions) -> Implementation:
        return loops.render(spec, next(schedules(spec, self.target, setting)), self.target, setting)

    def generic(self, spec: Spec, setting: KernelOptions) -> Implementation:
        if isinstance(spec, CustomSpec):
            return loops.native(spec, self.target, setting)
        if isinstance(spec, LoopSpec):
            return self.loop(spec, setting)
        return loops.render(spec.generic, loops.Schedule(), self.target, setting)

    def candidates(self, spec: Spec, setting: KernelOptions) -> list[Candidate]:
        if isinstance(spec, LoopSpec):
            return self._other_loops(spec, setting)
        if isinstance(spec, AttentionSpec):
            return self._tuned(spec, setting)
        return self._products(spec, setting) if isinstance(spec, GemmSpec) else []

    def _other_loops(self, spec: LoopSpec, setting: KernelOptions) -> list[Candidate]:
        """The first schedule is the generic kernel's."""
        if any(slot.dtype.is_complex for slot in specs.slots_of(spec)):
            return []  # The tuner compares only real numbers.
        others = _first(self._loops(spec, setting), max(_OF_LOOPS[setting.effort], 1))[1:]
        if parts := split_reduction.parts_for(spec, self.target, setting):
            render = partial(split_reduction.render, spec, parts, partial(self.loop, setting=setting))
            others.insert(0, Candidate("cuda", f"split{parts}", render))
        return others

    def _products(self, spec: GemmSpec, setting: KernelOptions) -> list[Candidate]:
        effort = setting.effort
        columns, rows, depth = setting.point.all((spec.columns, spec.rows, spec.depth))
        narrow = columns < _NARROW_GROUP and bool(spec.batch)
        suits_loops = narrow or depth < _NARROW_GROUP or (rows < _FEW_ROWS and effort)
        as_loops = _first(self._loops(spec.generic, setting), max(_OF_LOOPS[effort], 1)) if suits_loops else []
        if narrow and spec.space:
            return as_loops + _first(self._cudnn(spec, setting), effort > 3)
        return self._tuned(spec, setting, as_loops)

    def _own(self, spec: _Heavy, setting: KernelOptions) -> list[Candidate]:
        """The generated CUDA kernels for the tensor cores."""
        best = _OF_BEST_FAMILY[setting.effort]
        on_hopper = _first(self._on_hopper(spec, setting), best)
        if not on_hopper:
            return _first(self._on_warps(spec, setting), best)
        # The copy engine moves a row at a time, so plain loads can win only where rows are short.
        short = isinstance(spec, GemmSpec) and setting.point(spec.b.shape[1]) % _WHOLE_ROW != 0
        return on_hopper + _first(self._on_warps(spec, setting), short * (_OF_RUNNER_UP[setting.effort] + 2))

    def _tuned(self, spec: _Heavy, setting: KernelOptions, as_loops: Sequence[Candidate] = ()) -> list[Candidate]:
        effort, own = setting.effort, self._own(spec, setting)
        if own and "hopper" in self._families:
            of_triton = of_library = _OF_RUNNER_UP[effort]
        else:
            of_triton, of_library = max(_OF_BEST_FAMILY[effort] // 2, 2), _OF_LIBRARY[effort]
        triton = list(self._triton(spec, setting))
        cudnn = _first(self._cudnn(spec, setting), of_library)
        found = [*as_loops, *own, *triton[:of_triton], *cudnn]
        if isinstance(spec, AttentionSpec) or spec.space:
            # Stored patches or scores lose to any kernel that needs none, so there cuBLASLt is only the last resort.
            found += _first(self._cublaslt(spec, setting), not own and not (cudnn and triton))
        else:
            cublaslt = _first(self._cublaslt(spec, setting), of_library)
            is_best_guess = not own and setting.point(specs.volume(spec.generic.variables)) > _SMALL_PRODUCT
            found = cublaslt + found if is_best_guess else found + cublaslt
        if not own and not triton and isinstance(spec, GemmSpec):
            found += _first(self._loops(spec.generic, setting), 1 + bool(effort))
        return found

    def _loops(self, spec: LoopSpec, setting: KernelOptions) -> Iterator[Candidate]:
        for schedule in dict.fromkeys(schedules(spec, self.target, setting)):
            yield Candidate("cuda", str(schedule), partial(loops.render, spec, schedule, self.target, setting))

    def _on_hopper(self, spec: _Heavy, setting: KernelOptions) -> Iterator[Candidate]:
        if "hopper" not in self._families:
            return
        if isinstance(spec, AttentionSpec):
            for shape in hopper_attention.tilings(spec, self.target, setting):
                yield Candidate("hopper", str(shape), partial(hopper_attention.render, spec, shape, setting))
        else:
            ways, count = hopper_layouts.operands(spec, setting), _OF_BEST_FAMILY[setting.effort]
            for way, tiling in hopper_tilings.ranked(ways, self.target, setting.point, count):
                settings = f"{tiling}{' slide' * (way.slide > 1)}"
                yield Candidate("hopper", settings, partial(hopper_product.render, way, tiling, self.target, setting))

    def _on_warps(self, spec: _Heavy, setting: KernelOptions) -> Iterator[Candidate]:
        if "mma" not in self._families:
            return
        if isinstance(spec, AttentionSpec):
            for shape in mma.attention_tilings(spec, self.target, setting):
                yield Candidate("mma", str(shape), partial(mma.attention, spec, shape, self.target, setting))
        else:
            for tiling in mma.product_tilings(spec, self.target, setting):
                yield Candidate("mma", str(tiling), partial(mma.product, spec, tiling, self.target, setting))

    def _triton(self, spec: _Heavy, setting: KernelOptions) -> Iterator[Candidate]:
        if "triton" not in self._families:
            return
        if isinstance(spec, AttentionSpec):
            for tiling in triton.attention_tilings(spec, self.target, setting):
                yield Candidate(
                    "triton", f"attention {tiling}", partial(triton.attention, spec, tiling, self.target, setting)
                )
        else:
            for tiling in triton.product_tilings(spec, self.target, setting):
                yield Candidate("triton", str(tiling), partial(triton.product, spec, tiling, self.target, setting))

    def _cublaslt(self, spec: _Heavy, setting: KernelOptions) -> Iterator[Candidate]:
        if "cublaslt" not in self._families or not libraries.has_product(spec):
            return
        loop = partial(self.loop, setting=setting)
        for rank in itertools.count():
            yield Candidate(
                "cublaslt", str(rank), partial(libraries.product, spec, rank, loop, setting), is_library=True
            )

    def _cudnn(self, spec: _Heavy, setting: KernelOptions) -> Iterator[Candidate]:
        if "cudnn" not in self._families or not isinstance(spec, GemmSpec) or not libraries.has_convolution(spec):
            return
        # Planning a shape is slow, so where other kernels can use the tensor cores it keeps to the timed shape.
        only_here: Shape = ()
        if self._families & _GENERATED:
            only_here = tuple(sizes.eq(n, setting.point(n)) for n in spec.a.shape if not isinstance(n, int))

        def render(rank: int) -> Implementation:
            rendered = libraries.convolution(spec, rank, partial(self.loop, setting=setting), setting)
            return replace(rendered, guard=(*rendered.guard, *only_here))

        where = f" at {'x'.join(map(str, setting.point.all(spec.a.shape)))}" if only_here else ""
        for rank in itertools.count():
            yield Candidate("cudnn", f"{rank}{where}", partial(render, rank), is_library=True)

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        return self._compiler.compile(sources, advance)

    def close(self) -> None:
        self._compiler.close()
