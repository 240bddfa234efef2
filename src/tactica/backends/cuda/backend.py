"""The GPU's tactics."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tactica.backends import specs
from tactica.backends.specs import AttentionSpec, LoopSpec, NativeSpec, ProductSpec, Spec
from tactica.backends.tactics import Backend, Candidate, Compiled, Rendered, Setting, Source
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, E4M3FN, F16, I8, DType
from tactica.ir.sizes import Shape

from . import libraries, loops, split, toolkit
from .compiler import Compiler
from .hopper import attention as hopper_attention
from .hopper import layouts as hopper_layouts
from .hopper import product as hopper_product
from .hopper import tilings as hopper_tilings
from .schedules import schedules
from .target import Target
from .templates import kernels as templates
from .warps import kernels as warps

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


class CudaBackend(Backend):
    default_effort = 3
    tensor_cores = True

    def __init__(self, target: Target) -> None:
        self.target, self.notes = target, []
        self._compiler = Compiler(target)
        self._hopper = target.capability == 90 and "hopper" not in toolkit.disabled()
        if self._hopper and toolkit.nvrtc_version() < _OLDEST_NVRTC_FOR_HOPPER:
            self._hopper = False
            self.notes.append("Hopper's own kernels are not used, since they need NVRTC 12.3. Slower ones stand in.")
        self._families = {"mma"} - toolkit.disabled() if target.capability >= 75 else set()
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
        if self._hopper or self._families & {"mma", "triton"}:
            self.eight_bit_types = (I8, E4M3FN) if target.has_fp8 else (I8,)

    @classmethod
    def for_device(cls, device: Any) -> CudaBackend:
        return cls(Target.of(device))

    def narrow_type(self, precision: str) -> DType | None:
        if precision == "bf16" and self.target.capability < 80:
            return None
        return {"fp32": None, "tf32": None, "bf16": BF16}.get(precision, F16)

    def loop(self, spec: LoopSpec, setting: Setting) -> Rendered:
        return loops.render(spec, next(schedules(spec, self.target, setting)), self.target, setting)

    def generic(self, spec: Spec, setting: Setting) -> Rendered:
        if isinstance(spec, NativeSpec):
            return loops.native(spec, self.target, setting)
        if isinstance(spec, LoopSpec):
            return self.loop(spec, setting)
        return loops.render(spec.generic, loops.Schedule(), self.target, setting)

    def candidates(self, spec: Spec, setting: Setting) -> list[Candidate]:
        if isinstance(spec, LoopSpec):
            if any(slot.dtype.is_complex for slot in specs.slots_of(spec)):
                return []  # The tuner compares only real numbers.
            others = list(itertools.islice(self._loops(spec, setting), 1, max(_OF_LOOPS[setting.effort], 1)))
            if parts := split.parts_for(spec, self.target, setting):
                render = partial(split.render, spec, parts, partial(self.loop, setting=setting))
                others.insert(0, Candidate(f"cuda split{parts}", render))
            return others
        if not isinstance(spec, (ProductSpec, AttentionSpec)):
            return []
        effort, found = setting.effort, list[Candidate]()
        if isinstance(spec, ProductSpec):
            columns, rows, depth = setting.point.all((spec.columns, spec.rows, spec.depth))
            narrow = columns < _NARROW_GROUP and bool(spec.batch)
            if narrow or depth < _NARROW_GROUP or (rows < _FEW_ROWS and effort):
                found += itertools.islice(self._loops(spec.generic, setting), max(_OF_LOOPS[effort], 1))
            if narrow and spec.space:
                return [*found, *itertools.islice(self._cudnn(spec, setting), effort > 3)]
        best, runner_up = _OF_BEST_FAMILY[effort], _OF_RUNNER_UP[effort]
        own = list(self._on_hopper(spec, setting))[:best] if self._hopper else []
        if "mma" in self._families:
            # The copy engine moves a row at a time, so on Hopper plain loads can win only where rows are short.
            short = isinstance(spec, ProductSpec) and setting.point(spec.b.shape[1]) % _WHOLE_ROW != 0
            own += itertools.islice(self._on_warps(spec, setting), short * (runner_up + 2) if own else best)
        triton = list(self._triton(spec, setting)) if "triton" in self._families else []
        on_hopper = self._hopper and bool(own)
        found += own + triton[: runner_up if on_hopper else max(best // 2, 2)]
        count = runner_up if on_hopper else _OF_LIBRARY[effort]
        by_cudnn = list(itertools.islice(self._cudnn(spec, setting), count)) if isinstance(spec, ProductSpec) else []
        found += by_cudnn
        if "cublaslt" in self._families and libraries.has_product(spec):
            # Stored patches or scores lose to any kernel that needs none, so there it is only the last resort.
            stores_more = isinstance(spec, AttentionSpec) or bool(spec.space)
            count = count if not stores_more else 0 if own or (by_cudnn and triton) else 1
            loop = partial(self.loop, setting=setting)
            found += [
                Candidate(f"cublaslt {n}", partial(libraries.product, spec, n, loop, setting)) for n in range(count)
            ]
            if not own and not stores_more and setting.point(specs.volume(spec.generic.variables)) > _SMALL_PRODUCT:
                found = [*found[-count:], *found[:-count]]  # With no tensor-core kernel, the library is the best guess.
        if not own and not triton and isinstance(spec, ProductSpec):
            found += itertools.islice(self._loops(spec.generic, setting), 1 + bool(effort))
        return found

    def _loops(self, spec: LoopSpec, setting: Setting) -> Iterator[Candidate]:
        for schedule in dict.fromkeys(schedules(spec, self.target, setting)):
            yield Candidate(f"cuda {schedule}", partial(loops.render, spec, schedule, self.target, setting))

    def _on_hopper(self, spec: ProductSpec | AttentionSpec, setting: Setting) -> Iterator[Candidate]:
        if isinstance(spec, AttentionSpec):
            for shape in hopper_attention.tilings(spec, self.target, setting):
                yield Candidate(f"hopper {shape}", partial(hopper_attention.render, spec, shape, setting))
        else:
            ways, count = hopper_layouts.operands(spec, setting), _OF_BEST_FAMILY[setting.effort]
            for way, tiling in hopper_tilings.ranked(ways, self.target, setting.point, count):
                name = f"hopper {tiling}{' slide' * (way.slide > 1)}"
                yield Candidate(name, partial(hopper_product.render, way, tiling, self.target, setting))

    def _on_warps(self, spec: ProductSpec | AttentionSpec, setting: Setting) -> Iterator[Candidate]:
        if isinstance(spec, AttentionSpec):
            for shape in warps.attention_tilings(spec, self.target, setting):
                yield Candidate(f"mma {shape}", partial(warps.attention, spec, shape, self.target, setting))
        else:
            for tiling in warps.product_tilings(spec, self.target, setting):
                yield Candidate(f"mma {tiling}", partial(warps.product, spec, tiling, self.target, setting))

    def _triton(self, spec: ProductSpec | AttentionSpec, setting: Setting) -> Iterator[Candidate]:
        if isinstance(spec, AttentionSpec):
            for tiling in templates.attention_tilings(spec, self.target, setting):
                yield Candidate(
                    f"triton attention {tiling}", partial(templates.attention, spec, tiling, self.target, setting)
                )
        else:
            for tiling in templates.product_tilings(spec, self.target, setting):
                yield Candidate(f"triton {tiling}", partial(templates.product, spec, tiling, self.target, setting))

    def _cudnn(self, spec: ProductSpec, setting: Setting) -> Iterator[Candidate]:
        if "cudnn" not in self._families or not libraries.has_convolution(spec):
            return
        # Planning a shape is slow, so where other kernels can use the tensor cores it keeps to the timed shape.
        only_here: Shape = ()
        if self._hopper or self._families & {"mma", "triton"}:
            only_here = tuple(sizes.eq(n, setting.point(n)) for n in spec.a.shape if not isinstance(n, int))

        def render(rank: int) -> Rendered:
            rendered = libraries.convolution(spec, rank, partial(self.loop, setting=setting), setting)
            return replace(rendered, guard=(*rendered.guard, *only_here))

        where = f" at {'x'.join(map(str, setting.point.all(spec.a.shape)))}" if only_here else ""
        for rank in itertools.count():
            yield Candidate(f"cudnn {rank}{where}", partial(render, rank))

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        return self._compiler.compile(sources, advance)

    def close(self) -> None:
        self._compiler.close()
