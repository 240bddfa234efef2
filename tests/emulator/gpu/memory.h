// Global memory. A device address is the host's own, and none is given out twice, so a stale pointer always faults.
#pragma once
#include "basics.h"

namespace memory {

enum class Kind { Device, Pinned, Registered, Variable };
struct Allocation {
  u64 start = 0, size = 0;
  Kind kind = Kind::Device;
  void *owner = nullptr;
  bool holds(u64 address, u64 bytes) const { return address - start < size && bytes <= size - (address - start); }
};

u64 allocate(u64 size, Kind kind, void *owner);
void adopt(u64 start, u64 size, void *owner);
void release(u64 start, Kind kind);
void release_all(void *owner);
u64 device_bytes();
const Allocation *find(u64 address);
// The allocation that holds all of these bytes. If none does, fails with `status` and names the nearest.
const Allocation &require(u64 address, u64 bytes, Status status);
// The number of the launch that last wrote the 16 bytes around an address.
u32 &last_writer(u64 address);

}  // namespace memory
