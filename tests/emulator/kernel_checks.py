"""The emulator runs right kernels, and catches wrong ones. test_emulated_suite.py runs these on sm_90 with two SMs."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import noise

import tactica
from tactica.backends.cuda import nvrtc
from tactica.runtime.cuda.driver import check
from tactica.runtime.discovery import open_device

HEAD = r"""
typedef unsigned u32;
typedef unsigned long long u64;
#define ASM(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define AT(x) "r"((u32)__cvta_generic_to_shared(x))
#define WAIT(barrier, parity) \
  ASM("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], " #parity "; @!p bra AGAIN; }", \
      AT(barrier))
extern __shared__ __align__(1024) float tile[];
"""


def launch(body, addresses, blocks=1, threads=32, shared=4096, **attributes):
    parameters = ", ".join(f"float *{name}" for name in addresses)
    text = f'{HEAD} extern "C" __global__ void probe({parameters}) {{ const int t = threadIdx.x; {body} }}'
    compiled = nvrtc.choose().compile(text, ["--gpu-architecture=sm_90a"], False)
    assert compiled.error is None
    function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(compiled.blob)), b"probe"))
    config, listed = cu.CUlaunchConfig(), []
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    for name, value in attributes.items():
        listed.append(attribute := cu.CUlaunchAttribute())
        attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        attribute.value.cooperative = value  # Each of these is an int at the union's start.
    config.attrs, config.numAttrs = listed, len(listed)
    arguments = tuple(addresses.values()), (ctypes.c_void_p,) * len(addresses)
    check(cu.cuLaunchKernelEx(config, function, arguments, 0))


@pytest.fixture(autouse=True)
def gpu():
    (device := open_device("cuda")).activate()
    return device


def uploaded(array):
    address = int(check(cu.cuMemAlloc(array.nbytes)))
    check(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
    return address


def downloaded(address, like):
    check(cu.cuMemcpyDtoH((array := np.empty_like(like)).ctypes.data, address, like.nbytes))
    return array


def run(body, x=None, y=None, **shape):
    """Gives y."""
    x = np.arange(1024, dtype=np.float32) if x is None else x
    y = np.zeros(1024, np.float32) if y is None else y
    launch(body, addresses := {"x": uploaded(x), "y": uploaded(y)}, **shape)
    return downloaded(addresses["y"], y)


def without(body, part):
    assert part in body
    return body.replace(part, "")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y[t] = x[t + 993];", "thread 31.*ld.global.*4 bytes at offset 4096 of an allocation of 4096"),
        ("y[t - 1] = 0;", "st.global.*at offset -4 of an allocation"),
        ("*(float4 *)(y + t) = {};", "thread 1,.*misaligned: 16 bytes"),
        ("tile[t * 64] = 1;", "thread 16,.*offset 4096 of 4096 bytes of shared memory"),
        ("float own[8]; for (int i = 0; i < 8; ++i) own[(int)x[i]] = i; y[t] = own[t];", "thread 8,.*local memory"),
        ('ASM("bar.sync 1, 64;");', "deadlock\n.*bar.sync 1, 64"),
        ("while (!*(volatile float *)y);", "deadlock\n.*ld.volatile"),
        ("WAIT(tile, 0);", "mbarrier at shared offset 0 is not initialized"),
        ('ASM("pmevent 1;");', "pmevent 1;`: the emulator lacks"),
    ],
)
def test_a_fault_names_its_kernel_and_line(body, words):
    with pytest.raises(tactica.DeviceError, match=f"kernel probe.*{words}"):
        run(body)


def test_fresh_memory_is_nan_and_freed_memory_faults():
    address, like = int(check(cu.cuMemAlloc(128))), np.empty(32, np.float32)
    assert np.isnan(downloaded(address, like)).all() and np.isnan(run("y[t] = tile[t];")[:32]).all()
    check(cu.cuMemFree(address))
    launch("y[t] = 0;", {"y": address})
    with pytest.raises(tactica.DeviceError, match="freed memory"):
        check(cu.cuCtxSynchronize())


@pytest.mark.parametrize(
    ("instruction", "dtype"),
    [("f16x2", np.float16), ("bf16x2", ml_dtypes.bfloat16), ("satfinite.e4m3x2", ml_dtypes.float8_e4m3fn)],
)
def test_narrow_floats_round_as_numpy_does(instruction, dtype):
    codes = np.arange(1 << 8 * np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    exact = np.sort(codes[np.isfinite(codes.astype(np.float32))].astype(np.float32))
    ties = exact[:-1] / 2 + exact[1:] / 2
    x = np.resize(np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]), 1 << 18)
    kind, code = ("u32", "r") if np.dtype(dtype).itemsize == 2 else ("unsigned short", "h")
    body = f"""const int at = blockIdx.x * 256 + t;
        asm("cvt.rn.{instruction}.f32 %0, %2, %1;"
            : "={code}"((({kind} *)y)[at]) : "f"(x[2 * at]), "f"(x[2 * at + 1]));"""
    assert run(body, x, np.zeros(len(x), dtype), blocks=512, threads=256).tobytes() == x.astype(dtype).tobytes()


def test_the_math_librarys_functions_and_their_calls():
    x = abs(noise(32)) * np.float32([1, 1e6] * 16)
    y = run(
        "y[t] = pow((double)x[t], .3); y[32 + t] = sin(x[t] * 1e9); y[64 + t] = cosf(x[t]); y[96 + t] = log1pf(x[t]);",
        x,
    )
    x = x.astype(np.float64)
    np.testing.assert_allclose(y[:128], np.concatenate([x**0.3, np.sin(x * 1e9), np.cos(x), np.log1p(x)]), 1e-6)


def test_lanes_that_branch_apart_meet_again():
    body = """float v = x[t];
        for (int i = 0; i < t % 5; ++i) v += x[i];
        if (t % 2) asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+f"(v));
        else asm volatile("shfl.sync.idx.b32 %0, %0, 31, 31, -1;" : "+f"(v));
        y[t] = v, y[32] = __popc(__ballot_sync(~0u, t % 3));"""
    own = [t + sum(range(t % 5)) for t in range(32)]
    assert run(body)[:33].tolist() == [own[t ^ 1 if t % 2 else 31] for t in range(32)] + [21]


def test_a_missing_barrier_gives_a_wrong_result():
    body = "tile[t] = x[t]; __syncthreads(); y[t] = tile[63 - t];"
    assert run(body, threads=64)[:64].tolist() == list(range(63, -1, -1))
    assert np.isnan(run(without(body, "__syncthreads();"), threads=64)[:32]).all()


def test_cp_async_lands_only_at_its_wait():
    body = """for (int at = t; at < 64; at += 32) {
          ASM("cp.async.ca.shared.global [%0], [%1], 4;", AT(tile + at), "l"(x + at)); ASM("cp.async.commit_group;"); }
        ASM("cp.async.wait_group 1;"); y[t] = tile[t], y[32 + t] = tile[32 + t];"""
    np.testing.assert_array_equal(run(body)[:64], [*range(32), *[np.nan] * 32])


GRID_BARRIER = """if (!t) { y[1 + blockIdx.x] = blockIdx.x; __threadfence(); atomicAdd((int *)y, 1);
      while (*(volatile int *)y < gridDim.x); }
    __syncthreads();
    if (t == 40) y[100 + blockIdx.x] = ((volatile float *)y)[gridDim.x - blockIdx.x];"""


def test_blocks_that_wait_for_each_other_run_only_if_all_fit():
    assert run(GRID_BARRIER, blocks=4, threads=1024, COOPERATIVE=1)[100:104].tolist() == [3, 2, 1, 0]
    with pytest.raises(tactica.DeviceError, match="5 blocks, and 4 can be resident"):
        run(GRID_BARRIER, blocks=5, threads=1024, COOPERATIVE=1)
    with pytest.raises(tactica.DeviceError, match="deadlock, with 1 clusters that the card has no room for"):
        run(GRID_BARRIER, blocks=5, threads=1024)


def test_a_dependent_launch_must_wait_before_it_reads():
    addresses, wait = {name: uploaded(np.zeros(32, np.float32)) for name in "xy"}, 'ASM("griddepcontrol.wait;");'
    launch("x[t] = 1;", addresses)
    launch(wait + "y[t] = x[t];", addresses, PROGRAMMATIC_STREAM_SERIALIZATION=1)
    check(cu.cuStreamSynchronize(0))
    launch("x[t] = 1;", addresses)
    launch("y[t] = x[t];" + wait, addresses, PROGRAMMATIC_STREAM_SERIALIZATION=1)
    with pytest.raises(tactica.DeviceError, match=r"before griddepcontrol\.wait"):
        check(cu.cuStreamSynchronize(0))


FENCE = 'ASM("fence.proxy.async.shared::cta;");'
BULK = f"""float *barrier = tile + 512;
    if (!t) {{ ASM("mbarrier.init.shared::cta.b64 [%0], 1;", AT(barrier));
      ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 128;", AT(barrier));
      ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 128, [%2];",
          AT(tile), "l"(x), AT(barrier)); }}
    __syncthreads(); WAIT(barrier, 0); tile[t] *= 2; {FENCE} __syncthreads();
    if (!t) {{ ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;", "l"(y), AT(tile));
      ASM("cp.async.bulk.commit_group;"); ASM("cp.async.bulk.wait_group.read 0;"); }}
    __syncthreads(); tile[t] = -1;"""


def test_bulk_copies_need_their_waits():
    assert run(BULK)[:32].tolist() == list(range(0, 64, 2))
    assert run(without(BULK, 'ASM("cp.async.bulk.wait_group.read 0;");'))[:32].tolist() == [-1] * 32


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (without(BULK, FENCE), "no fence.proxy.async"),
        (without(BULK, "WAIT(barrier, 0);"), "ends while copies into its shared memory are in flight"),
        (BULK.replace("_, [%0], 128", "_, [%0], 256"), "deadlock\n.*try_wait.*polling shared offset 2048"),
    ],
)
def test_faults_of_bulk_copies(body, words):
    with pytest.raises(tactica.DeviceError, match=words):
        run(body)


WGMMA_WAIT = 'ASM("wgmma.wait_group.sync.aligned 0;");'
# With no swizzle, an operand is 8 by 8 blocks: the two of a row are 128 bytes apart, and rows of them 256.
WGMMA = f"""for (int at = t; at < 576; at += 128) tile[at] = x[at];
    {FENCE} __syncthreads();
    const u64 a = 16ull << 32 | 8 << 16 | (u32)__cvta_generic_to_shared(tile) >> 4;
    float d[4];
    ASM("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%0, %1, %2, %3}}, %4, %5, 0, 1, 1, 0, 0;"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]) : "l"(a), "l"(a + 128) : "memory");
    ASM("wgmma.commit_group.sync.aligned;"); {WGMMA_WAIT}
    for (int i = 0; i < 4; ++i) y[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];"""


def test_wgmma_multiplies_operands_with_no_swizzle():
    rows = noise(72, 16, dtype=np.float16)
    y = run(WGMMA, np.ascontiguousarray(rows.reshape(9, 8, 2, 8).transpose(0, 2, 1, 3)), threads=128)
    np.testing.assert_allclose(y[:512].reshape(64, 8), rows[:64].astype("f8") @ rows[64:].T, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (without(WGMMA, WGMMA_WAIT), "reads the accumulator of a wgmma"),
        (WGMMA.replace(WGMMA_WAIT, "tile[t] = -1;" + WGMMA_WAIT), "overwritten while the wgmma"),
        (without(WGMMA, FENCE), "no fence.proxy.async"),
    ],
)
def test_faults_of_wgmma(body, words):
    with pytest.raises(tactica.DeviceError, match=words):
        run(body, threads=128)
