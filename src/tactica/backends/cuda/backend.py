"""The GPU's back end, which asks the kernel families that suit its card."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tactica.backends.specs import Spec
from tactica.backends.tactics import (
    DEFAULT_GPU_EFFORT,
    Backend,
    Candidate,
    Compiled,
    Implementation,
    KernelOptions,
    Source,
)
from tactica.errors import DeviceError
from tactica.ir.dtypes import DType

from . import families, nvrtc, toolkit
from .compiler import Compiler
from .families import Request
from .target import Target


class CudaBackend(Backend):
    default_effort = DEFAULT_GPU_EFFORT
    tensor_cores = packs_weights = True

    def __init__(self, card: Target) -> None:
        compiler = nvrtc.choose(card.capability)
        self.target = target = card.within(compiler.version, compiler.capabilities)
        self.notes = []
        if target.capability != card.capability:
            form = "PTX, which the driver compiles as they load" if target.as_ptx else "cubins"
            outcome = f"kernels are {target.name} {form}. A newer NVRTC may give faster ones"
            self.notes.append(f"{compiler} does not know {card.name}, so {outcome}.")
        self._compiler = Compiler(target)
        disabled, usable = toolkit.disabled(), []
        for family in (family for family in families.load() if family.fits(target)):
            if note := family.why_unusable():
                self.notes.append(note)
            elif family.name not in disabled:
                usable.append(family)
        self._families = frozenset(usable)
        tools = ((tool, name) for name, tool in toolkit.TOOLS.items() if any(one.name == name for one in usable))
        used = (f"{tool.title} ({tool.package} {toolkit.version(name)})" for tool, name in tools)
        self.toolchain = ", ".join([str(compiler), *used])
        if any(family.tensor_cores for family in usable):
            self.eight_bit_types = target.eight_bit_types

    @classmethod
    def for_device(cls, device: Any) -> CudaBackend:
        compiler = nvrtc.choose(device.capability)
        if reason := nvrtc.why_unfit(compiler, device.capability):
            remedy = nvrtc.remedy(device.capability)
            raise DeviceError(f"the only compiler is {compiler}, {reason}, so an older one is needed. {remedy}")
        return cls(Target.of(device))

    def narrow_type(self, precision: str) -> DType | None:
        return self.target.narrow_type(precision)

    def generic(self, spec: Spec, options: KernelOptions) -> Implementation:
        return families.generic(spec, Request(self.target, options, self._families))

    def candidates(self, spec: Spec, options: KernelOptions) -> list[Candidate]:
        return families.candidates(spec, Request(self.target, options, self._families))

    def expect(self, count: int) -> None:
        self._compiler.expect(count)

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        return self._compiler.compile(sources, advance)

    def close(self) -> None:
        self._compiler.close()
