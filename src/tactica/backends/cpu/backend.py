"""The CPU's tactics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tactica.backends import library_gemm, portable, specs
from tactica.backends.specs import AttentionSpec, GemmSpec, LoopSpec, PrimitiveSpec, Spec, Strided
from tactica.backends.tactics import Backend, Candidate, Compiled, Implementation, KernelOptions, PendingLaunch, Source
from tactica.ir import sizes
from tactica.ir.dtypes import DType
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import BlasGemm, View
from tactica.runtime.cpu import thread_count
from tactica.runtime.threads import Workers

from . import c_kernels, numpy_kernels, tiled_gemm
from .compiler import Processes, find_compiler

_KERNELS_PER_LIBRARY = 12
_MIN_GROUP_WIDTH = 4


def _is_strided(matrix: Strided, batch: Shape) -> bool:
    return sizes.linear(matrix.offset, batch) is not None


def _multiply(batch: Shape, a: Strided, b: Strided, c: Strided) -> Implementation:
    def described(matrix: Strided, order: int = 1) -> View[Size]:
        form = sizes.linear(matrix.offset, batch)
        assert form is not None
        # An axis of one element has a stride of 0 here, which NumPy would not hand to BLAS.
        own = [stride if extent != 1 else 1 for extent, stride in zip(matrix.shape, matrix.strides, strict=True)]
        return View(
            matrix.slot.index,
            form[0],
            (*map(specs.extent, batch), *matrix.shape[::order]),
            (*form[1], *own[::order]),
        )

    return Implementation((PendingLaunch(BlasGemm(c.slot.dtype, described(a), described(b, -1), described(c))),))


def _where(condition: Size, candidate: Candidate) -> Implementation:
    made = candidate.render()
    return replace(made, guard=(*made.guard, condition))


class CpuBackend(Backend):
    default_effort = 0

    def __init__(self) -> None:
        self._compiler = find_compiler()
        self._kernels = c_kernels if self._compiler else numpy_kernels
        self.toolchain = f"generated C ({self._compiler.version}) and BLAS" if self._compiler else "NumPy and BLAS"
        # With AVX-512, BLAS has vectors twice as wide as those of the tiled GEMM.
        self._has_tiles = self._compiler is not None and "-march=x86-64-v3" in self._compiler.command
        self.notes = []
        if self._compiler is None:
            self.notes.append(
                "No working C compiler was found, so loops run in NumPy, many times slower. "
                "Install gcc or clang, or set CC."
            )

    def loop(self, spec: LoopSpec, options: KernelOptions) -> Implementation:
        rendered: Implementation = self._kernels.loop(spec)
        return rendered

    def generic(self, spec: Spec, options: KernelOptions) -> Implementation:
        if isinstance(spec, PrimitiveSpec):
            rendered: Implementation = self._kernels.portable(portable.kernel(spec))
            return rendered
        return self.loop(specs.as_loop(spec), options)

    def _library(self, operand: DType, options: KernelOptions) -> library_gemm.Library:
        loop = partial(self.loop, options=options)
        return library_gemm.Library(loop, _multiply, _is_strided, operand.compute, operand.compute)

    def candidates(self, spec: Spec, options: KernelOptions) -> list[Candidate]:
        if not isinstance(spec, (GemmSpec, AttentionSpec)):
            return []
        library = self._library((spec.a if isinstance(spec, GemmSpec) else spec.q).slot.dtype, options)
        if isinstance(spec, AttentionSpec):
            return [Candidate("blas", "attention", partial(library_gemm.attention, spec, library))]
        is_depthwise = spec.space and spec.batch and options.point(spec.columns) < _MIN_GROUP_WIDTH
        if is_depthwise or not library.operand_type.is_float:
            return []
        blas = Candidate("blas", "im2col" if spec.space else "", partial(library_gemm.gemm, spec, library))
        if not self._has_tiles or library.rounded or not tiled_gemm.suits(spec, options.point):
            return [blas]
        found = [Candidate("c", "tiled", partial(tiled_gemm.render, spec)), blas]
        if not spec.space and sizes.lo(spec.rows) < tiled_gemm.MIN_ROWS:
            most = tiled_gemm.MIN_ROWS - 1
            render = partial(_where, sizes.le(spec.rows, most), blas)
            found.append(Candidate("blas", "few rows", render, most_rows=most, is_untimed=True))
        return found

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        batches = [sources[at : at + _KERNELS_PER_LIBRARY] for at in range(0, len(sources), _KERNELS_PER_LIBRARY)]
        results, processes = [], Processes()
        with Workers(thread_count()) as pool:
            try:
                for batch in pool.map(partial(self._compile_together, processes), batches):
                    for compiled in batch:
                        results.append(compiled)
                        advance()
            finally:
                processes.stop()  # On Ctrl-C the pool would wait for every compiler.
        return results

    def _compile_together(self, processes: Processes, sources: Sequence[Source]) -> list[Compiled]:
        text = "\n".join(source.text for source in sources)
        if self._compiler is None:
            return [Compiled((numpy_kernels.PRELUDE + text).encode())] * len(sources)
        compiled = self._compiler.build(text, processes)
        if compiled.error and len(sources) > 1 and not processes.stopped:
            return [self._compile_together(processes, [source])[0] for source in sources]
        return [compiled] * len(sources)
