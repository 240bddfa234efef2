// Flash-decoding: attention for at most 16 rows, which are the queries of the heads that share their keys and values.
// The WARPS warps of SPLITS blocks take tiles of KEYS keys in turn, so the launch does not depend on the length. Their
// partial results are merged in a fixed order: first in each block, and then in a cluster or by the kernel that follows.
constexpr int THREADS = 32 * WARPS, WIDTH = 8 * WIDTH_CHUNKS, REGION = 16 * HEAD_CHUNKS + KEYS * (HEAD_CHUNKS + WIDTH_CHUNKS);
// A row of a partial result is its weighted values, its peak score, and the sum of its weights.
constexpr int PITCH = WIDTH + 4;
struct alignas(16) Four { float x[4]; };

template <int COUNT, int CHUNKS, class Source> INLINE void copy_rows(Chunk *target, Source source) {
#pragma unroll
  for (int first = 0; first < COUNT * CHUNKS; first += 32) {
    const int row = (first + threadIdx.x % 32) / CHUNKS, chunk = (first + threadIdx.x % 32) % CHUNKS;
    Copy copy;
    copy.start(target + swizzled<CHUNKS>(row, chunk), source(row, chunk));
    copy.end(target + swizzled<CHUNKS>(row, chunk));
  }
}

// Eight columns of a row, merged over COUNT partial results that lie STRIDE floats apart.
template <int COUNT, int STRIDE> struct Merged {
  Four values[2] = {};
  float peak, total = 0;

  INLINE Merged(const float *row, int unit) : peak(row[WIDTH]) {
#pragma unroll
    for (int part = 1; part < COUNT; ++part) peak = fmaxf(peak, row[part * STRIDE + WIDTH]);
#pragma unroll
    for (int part = 0; part < COUNT; ++part, row += STRIDE) {
      const float weight = row[WIDTH] == peak ? 1 : fast_exp(row[WIDTH] - peak);
      total = fmaf(row[WIDTH + 1], weight, total);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Four four = ((const Four *)row)[2 * unit + half];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[half].x[i] = fmaf(four.x[i], weight, values[half].x[i]);
      }
    }
  }

  INLINE void store(int batch, int row, int unit, PARAMETERS) const {
    Epilogue epilogue;
    epilogue.load(batch, row, unit, ARGUMENTS);
    float result[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = !ZERO_NANS || total > 0 ? values[i / 4].x[i % 4] * fast_reciprocal(total) : 0;
    epilogue.finish(result, batch, row, unit, ARGUMENTS);
  }
};

// To global memory, or to that place in the shared memory of the cluster's first block, whose barrier counts the bytes.
INLINE void send(float *target, u32 barrier, Four four) {
#if IS_CLUSTER
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(in_block(shared_address(target), 0)), "r"(in_block(barrier, 0)),
                 "f"(four.x[0]), "f"(four.x[1]), "f"(four.x[2]), "f"(four.x[3]) : "memory");
#else
  *(Four *)target = four;
#endif
}

extern "C" __global__ CLUSTER_SHAPE __launch_bounds__(THREADS) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, split = blockIdx.x % SPLITS;
  Chunk *q = memory + warp * REGION, *k = q + 16 * HEAD_CHUNKS, *v = k + KEYS * HEAD_CHUNKS;
  const int batch = locate(blockIdx.x / SPLITS, ARGUMENTS).batch;
#if IS_CLUSTER
  float *parts = (float *)(memory + WARPS * REGION);
  const u32 arrived = shared_address(parts + SPLITS * MOST_ROWS * PITCH);
  if (split == 0 && threadIdx.x == 0) init_barrier(arrived, 1), expect_bytes(arrived, 4 * SPLITS * MOST_ROWS * PITCH);
  __syncwarp();
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#else
  float *parts = (float *)PARTS + (i64)batch * SPLITS * MOST_ROWS * PITCH;
  const u32 arrived = 0;
#endif
  let_next_start();  // This kernel leaves the memory mostly idle, so the next may as well load its weights.
  wait_for_previous();
  Softmax<WIDTH> softmax(batch, 0, ARGUMENTS);
  copy_rows<16, HEAD_CHUNKS>(q, [&](int row, int chunk) { return origin_q(batch, row, chunk, ARGUMENTS); });
  const int begin = HAS_RANGES ? softmax.ranges.begin : 0, end = HAS_RANGES ? min(softmax.ranges.end, KEY_COUNT) : KEY_COUNT;
  // The last tile needs no mask, since its scores past the end are set to -inf. A softcap would make those finite.
  if (HAS_RANGES && SOFTCAP == 0 && softmax.ranges.plain_end >= end) softmax.ranges.plain_end = KEY_COUNT;
  // Rows past the end may be stale, and a weight of 0 would not hide a NaN there.
  auto before_end = [&](int key, Origin origin) { return Origin{origin.pointer, origin.inside && key < end}; };
  auto copy_keys = [&](int start) {
    if (start < end)
      copy_rows<KEYS, HEAD_CHUNKS>(k, [&](int row, int chunk) { return before_end(start + row, origin_k(batch, start + row, chunk, ARGUMENTS)); });
    commit_copies();
  };
  auto copy_values = [&](int start) {
    if (start < end)
      copy_rows<KEYS, WIDTH_CHUNKS>(v, [&](int row, int chunk) { return before_end(start + row, origin_v(batch, start + row, chunk, ARGUMENTS)); });
    commit_copies();
  };
  constexpr int STRIDE = SPLITS * WARPS * KEYS;
  const int first = (begin / KEYS + warp * SPLITS + split) * KEYS;
  copy_keys(first);
  copy_values(first);
  if (first < end) softmax.prefetch(first, ARGUMENTS);
#pragma unroll 1
  for (int start = first; start < end; start += STRIDE) {
    wait_own_copies<1>();
    __syncwarp();
    float scores[KEYS / 2] = {};
    multiply_qk(scores, q, lane % 16, k, lane);
    __syncwarp();
    copy_keys(start + STRIDE);
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (HAS_RANGES && start + i / 4 * 8 + lane % 4 * 2 + i % 2 >= end) scores[i] = softmax.lowest();
    int weights[KEYS / 4];
    softmax.exponentiate(scores, start, start + STRIDE, end, ARGUMENTS);
    if (start != first) softmax.rescale();
    softmax.pack(scores, weights);
    wait_own_copies<1>();
    __syncwarp();
    multiply_pv(softmax.output, weights, v, lane);
    __syncwarp();
    copy_values(start + STRIDE);
  }

  // The warp's partial result takes the place of its operands.
  wait_own_copies<0>();
  __syncwarp();
#pragma unroll
  for (int half = 0; half < (MOST_ROWS + 7) / 8; ++half) {
    float *row = (float *)q + (8 * half + lane / 4) * PITCH, total = softmax.totals[half];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) row[i / 2 * 8 + lane % 4 * 2 + i % 2] = softmax.output[i / 2 * 4 + 2 * half + i % 2];
    if (lane % 4 == 0) row[WIDTH] = softmax.peaks[half], row[WIDTH + 1] = total;
  }
  __syncthreads();
#if IS_CLUSTER
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
#pragma unroll 1
  for (int at = threadIdx.x; at < MOST_ROWS * WIDTH_CHUNKS; at += THREADS) {
    const int row = at / WIDTH_CHUNKS, unit = at % WIDTH_CHUNKS;
    const Merged<WARPS, 4 * REGION> merged((const float *)memory + row * PITCH, unit);
    if (SPLITS == 1) {
      if (row < ROW_COUNT) merged.store(batch, row, unit, ARGUMENTS);
    } else {
      float *target = parts + (split * MOST_ROWS + row) * PITCH;
      send(target + 8 * unit, arrived, merged.values[0]);
      send(target + 8 * unit + 4, arrived, merged.values[1]);
      if (unit == 0) send(target + WIDTH, arrived, {{merged.peak, merged.total, 0, 0}});
    }
  }
#if IS_CLUSTER
  if (split) return;
  wait_barrier(arrived, 0);
#pragma unroll 1
  for (int at = threadIdx.x; at < ROW_COUNT * WIDTH_CHUNKS; at += THREADS) {
    const int row = at / WIDTH_CHUNKS, unit = at % WIDTH_CHUNKS;
    Merged<SPLITS, MOST_ROWS * PITCH>(parts + row * PITCH, unit).store(batch, row, unit, ARGUMENTS);
  }
#endif
}
