// What cuTensorMapEncode* write into a CUtensorMap, for the TMA instructions to read.
#pragma once
#include "basics.h"

struct TensorMap {
  static constexpr u32 SIGNATURE = 0x70616d74;
  u64 address, strides[4];  // In bytes, of all dims but the first.
  u32 signature, last[5];   // Each dim's last index.
  u16 box[5];               // For im2col: the channels and the pixels.
  i16 lower[3], upper[3];
  u8 steps[5], rank, type, element_bytes, swizzle_bytes;
  bool is_im2col, fills_with_nan;
};
static_assert(sizeof(TensorMap) <= 128);

// Swizzling permutes the 16-byte chunks of each span by the bits of the address above 128.
inline u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 7 & (span / 16 - 1)) << 4 : address; }
