#include "memory.h"

#include <sys/mman.h>

#include <map>

namespace memory {
namespace {

constexpr u64 SPAN = 1ull << 41, PAGE = 1 << 16;
auto &allocations = *new std::map<u64, Allocation>;  // Never destroyed, since finalizers free memory during exit.
u64 first, next, used;
u32 *writers;

void *reserve(u64 size) {
  void *start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail(OUT_OF_MEMORY, "the emulator cannot reserve its address space");
  return start;
}

const Allocation *at_or_before(u64 address) {
  auto after = allocations.upper_bound(address);
  return after == allocations.begin() ? nullptr : &(--after)->second;
}

}  // namespace

u64 allocate(u64 size, Kind kind, void *owner) {
  if (!first) next = first = round_up((u64)reserve(SPAN + PAGE), PAGE), writers = (u32 *)reserve(SPAN / 4);
  const u64 room = kind == Kind::Device ? setting("MEMORY_BYTES") - used : setting("MEMORY_BYTES");
  if (size > room || next + size + 2 * PAGE > first + SPAN) fail(OUT_OF_MEMORY, "out of memory");
  // A card promises 256 bytes of alignment, so an allocation gets no more.
  const u64 start = next + (kind == Kind::Device ? 256 : 0);
  next = round_up(start + size, PAGE) + PAGE;
  memset((void *)start, POISON, size);
  allocations[start] = {start, size, kind, owner};
  if (kind == Kind::Device) used += size;
  return start;
}

void adopt(u64 start, u64 size, void *owner) { allocations[start] = {start, size, Kind::Registered, owner}; }

void release(u64 start, Kind kind) {
  const auto found = allocations.find(start);
  if (found == allocations.end() || found->second.kind != kind)
    fail(INVALID_VALUE, "%#lx is not the start of a live allocation of that kind", start);
  const u64 size = found->second.size, page = start / PAGE * PAGE, length = round_up(start + size, PAGE) - page;
  if (kind != Kind::Registered) {
    madvise((void *)page, length, MADV_DONTNEED);
    madvise(&last_writer(page), length / 4, MADV_DONTNEED);
  }
  if (kind == Kind::Device) used -= size;
  allocations.erase(found);
}

void release_all(void *owner) {
  vector<Allocation> owned;
  for (auto &[start, allocation] : allocations)
    if (allocation.owner == owner) owned.push_back(allocation);
  for (auto &allocation : owned) release(allocation.start, allocation.kind);
}

u64 device_bytes() { return used; }

const Allocation *find(u64 address) {
  const Allocation *found = at_or_before(address);
  return found && found->holds(address, 1) ? found : nullptr;
}

const Allocation &require(u64 address, u64 bytes, Status status) {
  const Allocation *before = at_or_before(address);
  if (before && before->holds(address, bytes)) return *before;
  for (const Allocation *near : {before, at_or_before(address + PAGE / 2)})
    if (near && (i64)(address - near->start) < (i64)(near->size + PAGE / 2))
      fail(status, "out of bounds: %lu bytes at offset %ld of an allocation of %lu", bytes, address - near->start, near->size);
  fail(status, "out of bounds: %lu bytes at %#lx, which is %s", bytes, address,
       address >= first && address < next ? "freed memory, or far from any allocation" : "in no allocation");
}

u32 &last_writer(u64 address) {
  static u32 untracked;
  return address - first < SPAN ? writers[(address - first) / 16] : untracked = 0;
}

}  // namespace memory
