"""The kernel that copies several tensors into one block. It is PTX, so that running an engine needs no compiler."""

from __future__ import annotations

from collections.abc import Sequence

from tactica.plan.launches import Argument, CudaKernel, Integer, Pointer

_THREADS, _VECTOR_BYTES = 512, 16
_PARAMETERS = ".param .u64 source{0}, .param .u64 start{0}, .param .u64 end{0}"
# The spans ascend, so a thread ends up with the last that starts at or before its place.
_PICK = """
    ld.param.u64 first, [start{0}];
    setp.ge.u64 holds, place, first;
    @holds sub.u64 within, place, first;
    @holds ld.param.u64 from, [source{0}];
    @holds ld.param.u64 last, [end{0}];"""
_KERNEL = """.version 6.3
.target sm_75
.address_size 64
.visible .entry gather({parameters}, .param .u64 target) {{
    .reg .pred holds;
    .reg .u32 block, thread;
    .reg .u64 place, first, last, within, from, to, low, high;
    .reg .s64 left;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, {threads}, thread;
    mul.wide.u32 place, thread, {vector};{picks}
    ld.param.u64 to, [target];
    add.u64 to, to, place;
    add.u64 from, from, within;
    sub.s64 left, last, place;
    setp.lt.s64 holds, left, {vector};
    @holds bra bytes;
    ld.global.v2.u64 {{low, high}}, [from];
    st.global.v2.u64 [to], {{low, high}};
    ret;
bytes:
    setp.le.s64 holds, left, 0;
    @holds ret;
    ld.global.u8 low, [from];
    st.global.u8 [to], low;
    add.u64 from, from, 1;
    add.u64 to, to, 1;
    sub.s64 left, left, 1;
    bra bytes;
}}
"""


def source(count: int) -> bytes:
    parameters, picks = (map(part.format, range(count)) for part in (_PARAMETERS, _PICK))
    text = _KERNEL.format(
        parameters=", ".join(parameters), picks="".join(picks), threads=_THREADS, vector=_VECTOR_BYTES
    )
    return text.encode() + b"\0"


def kernel(spans: Sequence[tuple[int, int]]) -> CudaKernel[int]:
    arguments: list[Argument[int]] = []
    for slot, (start, end) in enumerate(spans):
        arguments += Pointer(slot), Integer(start), Integer(end)
    blocks = -(-spans[-1][1] // (_THREADS * _VECTOR_BYTES))
    return CudaKernel((blocks,), _THREADS, (*arguments, Pointer(len(spans))), name="gather")
