// Encodes tensor maps, within the limits that the driver's documentation gives.
#include "../gpu/tensor_map.h"
#include "driver.h"

namespace {

#define NEED(condition) \
  if (!(condition)) fail(INVALID_VALUE, "a tensor map needs %s", #condition)

TensorMap common(void *target, u32 type, u32 rank, u64 address, const u64 *dims, const u64 *strides, const u32 *steps,
                 u32 inner, int interleave, int swizzle, int fill) {
  static constexpr u8 BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // By CUtensorMapDataType.
  if (setting("CAPABILITY") < 90 || interleave || swizzle > 3 || type >= sizeof BYTES) fail(NOT_SUPPORTED, "no such tensor map is emulated");
  NEED((u64)target % 64 == 0);
  NEED(rank >= 1 && rank <= 5);
  NEED(address % 16 == 0);
  TensorMap map{};
  map.signature = TensorMap::SIGNATURE, map.address = address, map.rank = rank, map.type = type;
  map.element_bytes = BYTES[type], map.swizzle_bytes = swizzle ? 16 << swizzle : 0, map.fills_with_nan = fill;
  for (u32 axis = 0; axis < rank; ++axis) {
    NEED(dims[axis] >= 1 && dims[axis] <= 1ull << 32);
    NEED(steps[axis] >= 1 && steps[axis] <= 8);
    NEED(!axis || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
    map.last[axis] = dims[axis] - 1, map.steps[axis] = steps[axis];
    if (axis) map.strides[axis - 1] = strides[axis - 1];
  }
  NEED(inner >= 1 && inner <= 256 && inner * map.element_bytes % 16 == 0);
  NEED(!swizzle || inner * map.element_bytes <= map.swizzle_bytes);
  map.box[0] = inner;
  return map;
}

}  // namespace

API(cuTensorMapEncodeTiled, (TensorMap *target, u32 type, u32 rank, u64 address, const u64 *dims, const u64 *strides,
                             const u32 *box, const u32 *steps, int interleave, int swizzle, int, int fill), {
  TensorMap map = common(target, type, rank, address, dims, strides, steps, box[0], interleave, swizzle, fill);
  for (u32 axis = 1; axis < rank; ++axis) {
    NEED(box[axis] >= 1 && box[axis] <= 256);
    map.box[axis] = box[axis];
  }
  *target = map;
})

API(cuTensorMapEncodeIm2col, (TensorMap *target, u32 type, u32 rank, u64 address, const u64 *dims, const u64 *strides,
                              const int *lower, const int *upper, u32 channels, u32 pixels, const u32 *steps,
                              int interleave, int swizzle, int, int fill), {
  TensorMap map = common(target, type, rank, address, dims, strides, steps, channels, interleave, swizzle, fill);
  NEED(rank >= 3);
  NEED(pixels >= 1 && pixels <= 1024);
  const int reach = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
  for (u32 axis = 0; axis + 2 < rank; ++axis) {
    NEED(std::min(lower[axis], upper[axis]) >= -reach && std::max(lower[axis], upper[axis]) < reach);
    NEED((i64)dims[axis + 1] + upper[axis] > lower[axis]);
    map.lower[axis] = lower[axis], map.upper[axis] = upper[axis];
  }
  map.is_im2col = true, map.box[1] = pixels;
  *target = map;
})

API(cuTensorMapReplaceAddress, (TensorMap *map, u64 address), {
  NEED(map->signature == TensorMap::SIGNATURE && address % 16 == 0);
  map->address = address;
})
