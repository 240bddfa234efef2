// Whether x holds nothing but faint values and zeros, as far as this warp can tell. Warps need not agree: nearly always
// a small sample shows each a loud value. Failing that it searches its own share, and only if that is faint, all of x.
INLINE bool is_loud(float x) { return !(fabsf(x) < FAINT); }

enum Level { SILENT, QUIET, LOUD };

INLINE Level loudest(const float *x, i64 start, i64 end) {
  bool is_heard = false;
  for (i64 at = start + threadIdx.x % 32; at - threadIdx.x % 32 < end; at += 8 * 32) {
    bool has_loud = false;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = at + 32 * i < end ? x[at + 32 * i] : 0;
      has_loud |= is_loud(value), is_heard |= value != 0;
    }
    if (__ballot_sync(~0u, has_loud)) return LOUD;
  }
  return __ballot_sync(~0u, is_heard) ? QUIET : SILENT;
}

INLINE bool is_faint(const float *x, i64 count, u32 warp, u32 warps) {
  if (count < LEAST_SIGNAL) return false;
  if (__ballot_sync(~0u, is_loud(x[count * (u64)(threadIdx.x % 32 * 2654435761u) >> 32]))) return false;
  const i64 share = (count + warps - 1) / warps, start = warp * share;
  return loudest(x, start, min(start + share, count)) == QUIET && loudest(x, 0, count) == QUIET;
}
