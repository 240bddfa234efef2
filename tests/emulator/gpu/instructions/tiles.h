// The arithmetic that mma and wgmma share. Products of eight-bit integers are exact in floats over one instruction.
#pragma once
#include "../decoder.h"

using Floats = float __attribute__((vector_size(32), aligned(4)));

// product[8][8] = a[8][depth] . b[depth][8], where a's rows are `a_stride` floats apart and b's `b_stride`.
inline void multiply_tile(const float *a, int a_stride, const float *b, int b_stride, int depth, Floats *product) {
  Floats sums[8] = {};
  for (int k = 0; k < depth; ++k) {
    const Floats row = *(const Floats *)(b + k * b_stride);
#pragma GCC unroll 8
    for (int m = 0; m < 8; ++m) sums[m] += a[m * a_stride + k] * row;
  }
  memcpy(product, sums, sizeof sums);
}

// Adds an 8 by 8 product to its accumulators, of which each lane has two neighbours. In f16 they share one register.
[[gnu::always_inline]] inline void accumulate(Warp &w, const Floats *product, const Reg *from, const Reg *to, Type type, bool keeps, bool saturates) {
  const float *values = (const float *)product;
  if (type == F16) {
    for (int lane = 0; lane < 32; ++lane) {
      const u32 old = keeps ? w.get(*from, lane) : 0;
      w.set(*to, lane, float_bits(values[2 * lane] + float_value(old, F16), F16) |
                           float_bits(values[2 * lane + 1] + float_value(old >> 16, F16), F16) << 16);
    }
    return;
  }
  if (type == F32) {
    using Picks = i32 __attribute__((vector_size(32)));
    for (int odd = 0; odd < 2; ++odd)
      for (int at = 0; at < 4; ++at) {
        const Floats own = __builtin_shuffle(product[2 * at], product[2 * at + 1], Picks{0, 2, 4, 6, 8, 10, 12, 14} + odd);
        ((Floats *)w.lanes<float>(to[odd]))[at] = keeps ? own + ((const Floats *)w.lanes<float>(from[odd]))[at] : own;
      }
    return;
  }
  for (int odd = 0; odd < 2; ++odd)
    for (int lane = 0; lane < 32; ++lane) {
      const i64 sum = (keeps ? w.lanes<i32>(from[odd])[lane] : 0) + (i64)values[2 * lane + odd];
      w.lanes<i32>(to[odd])[lane] = saturates ? std::clamp<i64>(sum, INT32_MIN, INT32_MAX) : sum;
    }
}

// Writes a register's fragment as 8 rows, which are `stride` floats apart.
inline void unpack_rows(const Warp &w, Reg fragment, Type type, float *rows, int stride) {
  float flat[256];
  const int width = 128 / bits_of(type);
  unpack(w.lanes<u32>(fragment), 32, type, flat);
  for (int row = 0; row < 8; ++row)
    if (width == 8) memcpy(rows + row * stride, flat + 8 * row, 32);
    else for (int at = 0; at < width; at += 4) memcpy(rows + row * stride + at, flat + row * width + at, 16);
}

// Whether the whole warp is here, as the tensor cores' instructions need.
inline bool is_whole(Warp &w, u32 mask) {
  if (w.live != ALL) w.fault(ILLEGAL_INSTRUCTION, __builtin_ctz(mask), "it needs all 32 lanes, and some have exited");
  return w.meet(mask);
}
