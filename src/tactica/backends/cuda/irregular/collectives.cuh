// Scans over the threads of a warp or a block. Values are combined in a fixed order, so float results repeat.

template <class T> struct Prefix { T before, total; };

struct Sum {
  template <class T> static INLINE T of(T a, T b) { return a + b; }
  static constexpr int NOTHING = 0;
};

struct Product {
  template <class T> static INLINE T of(T a, T b) { return a * b; }
  static constexpr int NOTHING = 1;
};

struct UnsignedMax {
  template <class T> static INLINE T of(T a, T b) { return a > b ? a : b; }
  static constexpr int NOTHING = 0;
};

INLINE u32 earlier_lanes() { return (1u << threadIdx.x % 32) - 1; }

// A thread group is one thread, one warp or the whole block. This scans over the group's threads that share a warp.
template <int GROUP_SIZE, class Op, class T> INLINE Prefix<T> within_warp(T x) {
  if constexpr (GROUP_SIZE == 1) {
    return {(T)Op::NOTHING, x};
  } else {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (u32 apart = 1; apart < 32; apart *= 2) {
      const T other = __shfl_up_sync(~0u, x, apart);
      if (lane >= apart) x = Op::of(other, x);
    }
    const T before = __shfl_up_sync(~0u, x, 1);
    return {lane ? before : (T)Op::NOTHING, __shfl_sync(~0u, x, 31)};
  }
}

// Scans over the group's warps, each of which gives one value in all its lanes.
template <int GROUP_SIZE, class Op, class T> INLINE Prefix<T> across_warps(T x) {
  if constexpr (GROUP_SIZE <= 32) {
    return {(T)Op::NOTHING, x};
  } else {
    __shared__ T parts[GROUP_SIZE / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
    __syncthreads();
    Prefix<T> found = {(T)Op::NOTHING, (T)Op::NOTHING};
#pragma unroll
    for (u32 warp = 0; warp < GROUP_SIZE / 32; ++warp) {
      if (warp == threadIdx.x / 32) found.before = found.total;
      found.total = Op::of(found.total, parts[warp]);
    }
    return found;
  }
}

template <int GROUP_SIZE, class Op, class T> INLINE Prefix<T> within_group(T x) {
  const Prefix<T> lanes = within_warp<GROUP_SIZE, Op>(x), warps = across_warps<GROUP_SIZE, Op>(lanes.total);
  return {Op::of(warps.before, lanes.before), warps.total};
}
