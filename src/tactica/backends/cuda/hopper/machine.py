"""An SM's limits, and its tensor cores' instructions."""

from __future__ import annotations

from tactica.backends.cuda.parts import PTX_TYPES
from tactica.ir.dtypes import DType

SM_SHARED_BYTES = 228 << 10
BLOCK_OVERHEAD_BYTES = 1024
BARRIER_BYTES = 512
COPY_HEAD = "const TensorMap *map, u32 target, u32 barrier"


def shared_budget(blocks_per_sm: int) -> int:
    """The bytes of tiles that a block may have, if `blocks_per_sm` blocks are to fit an SM."""
    return SM_SHARED_BYTES // blocks_per_sm - BLOCK_OVERHEAD_BYTES - BARRIER_BYTES


def register_budget(warps: int) -> int:
    """The registers that a thread may have, if `warps` are to fit an SM."""
    return min(512 // -(-warps // 4) // 8 * 8, 248)


def _accumulators(count: int, code: str) -> tuple[str, str]:
    places = ", ".join(f"%{at}" for at in range(count))
    return f"{{{places}}}", ", ".join(f'"+{code}"(d[{at}])' for at in range(count))


def wgmma_from_shared(columns: int, a: DType, b: DType) -> str:
    """A function for d = a . b + (keep ? d : 0), over 32 bytes of K, with both operands in shared memory."""
    count, (kind, code, total) = columns // 2, ("float", "f", "f32") if a.is_float else ("int", "r", "s32")
    places, bound = _accumulators(count, code)
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // a.itemsize}.{total}"
    scales = (", 1, 1" if a.is_float else "") + (", 0, 0" if a.itemsize == 2 else "")
    return (
        f"INLINE void wgmma_ss({kind} (&d)[{count}], u64 a, u64 b, int keep) {{\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; '
        f'{name}.{PTX_TYPES[a.name]}.{PTX_TYPES[b.name]} {places}, %{count}, %{count + 1}, p{scales}; }}"\n'
        f'    : {bound} : "l"(a), "l"(b), "r"(keep));\n}}'
    )


def wgmma_from_registers(columns: int, dtype: DType) -> str:
    """A function for d += a . b, with `a` in registers and `b` lying across K."""
    count, kind = columns // 2, PTX_TYPES[dtype.name]
    places, bound = _accumulators(count, "f")
    held = ", ".join(f"%{count + at}" for at in range(4))
    return (
        f"INLINE void wgmma_rs(float (&d)[{count}], const int *a, u64 b) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} '
        f'{places}, {{{held}}}, %{count + 4}, 1, 1, 1, 1;"\n'
        f'    : {bound} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));\n}}'
    )
