"""The CPU's tactics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tactica.backends import library_gemm, portable, specs
from tactica.backends.specs import AttentionSpec, GemmSpec, PrimitiveSpec, Spec, Strided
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


def _blas(batch: Shape, a: Strided, b: Strided, c: Strided) -> Implementation:
    def described(matrix: Strided, order: int = 1) -> View[Size]:
        form = sizes.linear(matrix.offset, batch)
        assert form is not None
        # An axis of one element has a stride of 0 here, which NumPy would not hand to BLAS.
        own = [stride if extent != 1 else 1 for extent, stride in zip(matrix.shape, matrix.strides, strict=True)]
        return View(
            matrix.slot.index, form[0], (*map(specs.extent, batch), *matrix.shape[::order]), (*form[1], *own[::order])
        )

    return Implementation((PendingLaunch(BlasGemm(c.slot.dtype, described(a), described(b, -1), described(c))),))


def _for_few_rows(rows: Size, candidate: Candidate) -> list[Candidate]:
    """The candidate, kept to the shapes whose rows do not fill a tile, if the profile has any."""
    most = tiled_gemm.MIN_ROWS - 1

    def render() -> Implementation:
        return candidate.render().guarded(sizes.le(rows, most))

    few = Candidate(candidate.family, f"{candidate.settings} few rows".strip(), render, most_rows=most, is_untimed=True)
    return [few] if sizes.lo(rows) <= most < sizes.hi(rows) else []


class CpuBackend(Backend):
    default_effort = 0

    def __init__(self) -> None:
        self._compiler = find_compiler()
        self._kernels = c_kernels if self._compiler else numpy_kernels
        self.toolchain = f"generated C ({self._compiler.version}) and BLAS" if self._compiler else "NumPy and BLAS"
        flags = self._compiler.command if self._compiler else ()
        self._panel = max((tiled_gemm.PANEL_COLUMNS.get(flag, 0) for flag in flags), default=0)
        """The columns of the tiled GEMM's panels, or 0 where there is none."""
        self.notes = []
        if self._compiler is None:
            self.notes.append(
                "No working C compiler was found, so loops run in NumPy, many times slower. "
                "Install gcc or clang, or set CC."
            )

    def generic(self, spec: Spec, options: KernelOptions) -> Implementation:
        if not isinstance(spec, PrimitiveSpec):
            return self._kernels.loop(specs.as_loop(spec))
        kernel = portable.kernel(spec)
        return replace(self._kernels.portable(kernel), scratch=kernel.scratch)

    def _library(self, operand: DType, options: KernelOptions) -> library_gemm.Library:
        loop = partial(self.generic, options=options)
        return library_gemm.Library(
            loop, partial(self._multiply, options), _is_strided, operand.compute, operand.compute
        )

    def _own_gemm(self, spec: GemmSpec, options: KernelOptions) -> Candidate | None:
        """BLAS is avoided where it can be, since its threads go on spinning and take the cores from the next steps."""
        if self._panel and tiled_gemm.suits(spec, options.point):
            return Candidate("c", "tiled", partial(tiled_gemm.render, spec, self._panel, options.point))
        return self._gemv(spec) if sizes.hi(spec.rows) < tiled_gemm.MIN_ROWS else None

    def _gemv(self, spec: GemmSpec) -> Candidate | None:
        suits = self._panel and tiled_gemm.suits_gemv(spec)
        return Candidate("c", "gemv", partial(tiled_gemm.render_gemv, spec)) if suits else None

    def _multiply(self, options: KernelOptions, batch: Shape, a: Strided, b: Strided, c: Strided) -> Implementation:
        own = self._own_gemm(tiled_gemm.plain(batch, a, b, c), options)
        return own.render() if own else _blas(batch, a, b, c)

    def candidates(self, spec: Spec, options: KernelOptions) -> list[Candidate]:
        if not isinstance(spec, (GemmSpec, AttentionSpec)):
            return []
        library = self._library((spec.a if isinstance(spec, GemmSpec) else spec.q).slot.dtype, options)
        in_blas = replace(library, multiply=_blas)
        if isinstance(spec, AttentionSpec):
            attention = partial(library_gemm.attention, spec)
            blas, rows = Candidate("blas", "attention", partial(attention, in_blas)), spec.q.shape[0]
            if not self._panel or sizes.hi(rows) < tiled_gemm.MIN_ROWS:
                return [blas]
            return [Candidate("gemm", "attention", partial(attention, library)), *_for_few_rows(rows, blas)]
        is_depthwise = spec.space and spec.batch and options.point(spec.columns) < _MIN_GROUP_WIDTH
        if is_depthwise or not library.operand_type.is_float:
            return []
        staged = Candidate("gemm", "im2col" if spec.space else "", partial(library_gemm.gemm, spec, library))
        own = None if library.rounded else self._own_gemm(spec, options)
        if own is None:
            return [staged]
        gemv = self._gemv(spec) or Candidate("blas", "", partial(library_gemm.gemm, spec, in_blas))
        return [own] if spec.space else [own, *_for_few_rows(spec.rows, gemv)]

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
