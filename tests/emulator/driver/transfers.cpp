// Allocations, copies and fills.
#include "../gpu/memory.h"
#include "driver.h"

using memory::Kind;

namespace {

u64 allocate(size_t size, Kind kind) {
  refuse_in_capture("an allocation");
  if (!size) fail(INVALID_VALUE, "an allocation of no bytes");
  return memory::allocate(size, kind, &current_context());
}

void give_back(u64 address, Kind kind) {
  refuse_in_capture("freeing memory");
  if (address) memory::release(address, kind);
}

// `is_on_device` is false where the address may also be any of the host's.
void check_range(u64 address, size_t size, bool is_on_device) {
  if (size && (is_on_device || memory::find(address))) memory::require(address, size, INVALID_VALUE);
}

void copy(u64 to, bool to_device, u64 from, bool from_device, size_t size, Stream *stream) {
  const auto check = [=] { check_range(to, size, to_device), check_range(from, size, from_device); };
  check();
  enqueue(stream, {{}, nullptr, [=] { check(), memmove((void *)to, (const void *)from, size); }});
}

template <class T> void fill(u64 to, T value, size_t count, Stream *stream) {
  if (to % sizeof(T)) fail(INVALID_VALUE, "a fill is misaligned");
  check_range(to, count * sizeof(T), true);
  enqueue(stream, {{}, nullptr, [=] { check_range(to, count * sizeof(T), true), std::fill_n((T *)to, count, value); }});
}

// By CUpointer_attribute.
void describe_pointer(void *answer, int attribute, u64 address) {
  const memory::Allocation *found = memory::find(address);
  const bool is_host = found && (found->kind == Kind::Pinned || found->kind == Kind::Registered);
  switch (attribute) {
    case 1: *(void **)answer = found ? found->owner : nullptr; return;
    case 2: *(u32 *)answer = !found ? 0 : is_host ? 1 : 2; return;
    case 3: *(u64 *)answer = found ? address : 0; return;
    case 4: *(u64 *)answer = is_host ? address : 0; return;
    case 8: *(bool *)answer = false; return;
    case 9: *(int *)answer = found ? ((Context *)found->owner)->device : -2; return;
    case 11: *(u64 *)answer = found ? found->start : 0; return;
    case 12: *(u64 *)answer = found ? found->size : 0; return;
    default: fail(NOT_SUPPORTED, "the emulator lacks pointer attribute %d", attribute);
  }
}

}  // namespace

API(cuMemAlloc_v2, (u64 *address, size_t size), { *address = allocate(size, Kind::Device); })
API(cuMemFree_v2, (u64 address), { give_back(address, Kind::Device); })
API(cuMemHostAlloc, (u64 *address, size_t size, unsigned), { *address = allocate(size, Kind::Pinned); })
API(cuMemAllocHost_v2, (u64 *address, size_t size), { *address = allocate(size, Kind::Pinned); })
API(cuMemFreeHost, (u64 address), { give_back(address, Kind::Pinned); })
API(cuMemHostRegister_v2, (u64 address, size_t size, unsigned), { memory::adopt(address, size, &current_context()); })
API(cuMemHostUnregister, (u64 address), { give_back(address, Kind::Registered); })
API(cuMemHostGetDevicePointer_v2, (u64 *on_device, u64 address, unsigned), { check_range(address, 1, true), *on_device = address; })
API(cuMemGetInfo_v2, (size_t *free, size_t *total), {
  current_context(), *total = setting("MEMORY_BYTES"), *free = *total - memory::device_bytes();
})
API(cuPointerGetAttribute, (void *answer, int attribute, u64 address), { check_range(address, 1, true), describe_pointer(answer, attribute, address); })
API(cuPointerGetAttributes, (unsigned count, int *attributes, void **answers, u64 address), {
  for (unsigned at = 0; at < count; ++at) describe_pointer(answers[at], attributes[at], address);
})

#define COPIES(name, async_name, to_device, from_device) \
  API(name, (u64 to, u64 from, size_t size), { copy(to, to_device, from, from_device, size, nullptr); }) \
  API(async_name, (u64 to, u64 from, size_t size, Stream *stream), { copy(to, to_device, from, from_device, size, stream); })
COPIES(cuMemcpy, cuMemcpyAsync, false, false)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, true, false)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, false, true)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, true, true)

#define FILLS(name, T) \
  API(name##_v2, (u64 to, T value, size_t count), { fill(to, value, count, nullptr); }) \
  API(name##Async, (u64 to, T value, size_t count, Stream *stream), { fill(to, value, count, stream); })
FILLS(cuMemsetD8, u8)
FILLS(cuMemsetD16, u16)
FILLS(cuMemsetD32, u32)
