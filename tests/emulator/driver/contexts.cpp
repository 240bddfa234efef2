// Devices and contexts.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "../gpu/memory.h"
#include "driver.h"

namespace {

constexpr int MAX_DEVICES = 16, PROHIBITED = 2, EXCLUSIVE_PROCESS = 3;
struct Device {
  Context *primary;
  int retained, contexts, lock_file;
} devices[MAX_DEVICES];
auto &every_context = *new vector<Context *>;
thread_local Context *stack[64];
thread_local int depth;

Device &device_at(int ordinal) {
  if (ordinal < 0 || ordinal >= std::min<i64>(setting("DEVICES"), MAX_DEVICES)) fail(INVALID_DEVICE, "invalid device ordinal");
  return devices[ordinal];
}

Context *create(int ordinal) {
  Device &device = device_at(ordinal);
  bool is_free = setting("COMPUTE_MODE") != PROHIBITED;
  if (setting("COMPUTE_MODE") == EXCLUSIVE_PROCESS && (is_free = !device.contexts)) {
    device.lock_file = open(format("%s/device%d", setting_text("FOLDER"), ordinal).c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    if (!(is_free = !flock(device.lock_file, LOCK_EX | LOCK_NB))) close(device.lock_file);
  }
  if (!is_free) fail(DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable");
  Context *made = every_context.emplace_back(new Context);
  made->device = ordinal, ++device.contexts;
  for (Stream *&stream : made->default_streams) (stream = new Stream)->context = made;
  made->default_streams[0]->is_legacy = true;
  return made;
}

void destroy(Context &context) {
  context.is_destroyed = true, memory::release_all(&context);
  Device &device = devices[context.device];
  if (!--device.contexts && setting("COMPUTE_MODE") == EXCLUSIVE_PROCESS) close(device.lock_file);
  if (device.primary == &context) device.primary = nullptr, device.retained = 0;
}

void push(Context *context) {
  if (depth == 63) fail(OUT_OF_MEMORY, "too many contexts are pushed");
  stack[++depth] = &live(context, INVALID_CONTEXT);
}

Context &given_or_current(Context *context) {
  if (!context && !stack[depth]) fail(INVALID_CONTEXT, "the thread has no current context");
  return context ? live(context, INVALID_CONTEXT) : live(stack[depth], CONTEXT_IS_DESTROYED);
}

// By CUdevice_attribute.
int attribute(int which) {
  const int capability = setting("CAPABILITY"), reserved = capability >= 80 ? 1024 : 0;
  switch (which) {
    case 1: case 2: case 3: return 1024;
    case 4: return 64;
    case 5: return INT32_MAX;
    case 6: case 7: return 65535;
    case 8: return 48 << 10;
    case 9: case 12: case 82: return 65536;
    case 10: return 32;
    case 13: case 36: return 1500000;
    case 16: return setting("PROCESSORS");
    case 18: return capability == 87;
    case 15: case 19: case 31: case 41: case 95: case 99: return 1;
    case 20: return setting("COMPUTE_MODE");
    case 37: return 5120;
    case 38: return setting("L2_BYTES");
    case 39: return setting("THREADS_PER_PROCESSOR");
    case 75: return capability / 10;
    case 76: return capability % 10;
    case 81: return setting("SHARED_BYTES") + reserved;
    case 97: return setting("SHARED_BYTES");
    case 106: return setting("BLOCKS_PER_PROCESSOR");
    case 111: return reserved;
    case 120: case 127: return capability >= 90;
    default: return 0;
  }
}

}  // namespace

Context &current_context() {
  Context &context = given_or_current(nullptr);
  if (context.fault.status) throw context.fault;
  return context;
}

// No driver has this. It lets one test's fault fail that test alone.
API(emulatorForgetFaults, (), { for (Context *context : every_context) context->fault = {SUCCESS, ""}; })

API(cuDeviceGetCount, (int *count), { *count = setting("DEVICES"); })
API(cuDeviceGet, (int *device, int ordinal), { device_at(ordinal), *device = ordinal; })
API(cuDeviceGetName, (char *name, int length, int device), {
  device_at(device), strncpy(name, format("Emulated sm_%ld", setting("CAPABILITY")).c_str(), length);
})
API(cuDeviceGetUuid_v2, (u8 *uuid, int device), { device_at(device), memset(uuid, device + 1, 16); })
API(cuDeviceTotalMem_v2, (size_t *bytes, int device), { device_at(device), *bytes = setting("MEMORY_BYTES"); })
API(cuDeviceGetAttribute, (int *value, int which, int device), { device_at(device), *value = attribute(which); })

API(cuDevicePrimaryCtxRetain, (Context **context, int ordinal), {
  Device &device = device_at(ordinal);
  if (!device.primary) device.primary = create(ordinal);
  *context = device.primary, ++device.retained;
})
API(cuDevicePrimaryCtxRelease_v2, (int ordinal), {
  Device &device = device_at(ordinal);
  if (!device.primary) fail(INVALID_CONTEXT, "the primary context is not retained");
  if (!--device.retained) destroy(*device.primary);
})
API(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), { *flags = 0, *active = device_at(device).retained > 0; })

API(cuCtxCreate_v2, (Context **context, unsigned, int device), { push(*context = create(device)); })
API(cuCtxCreate_v3, (Context **context, void *, int, unsigned, int device), { push(*context = create(device)); })
API(cuCtxCreate_v4, (Context **context, void *, unsigned, int device), { push(*context = create(device)); })
API(cuCtxDestroy_v2, (Context *context), {
  destroy(live(context, INVALID_CONTEXT));
  if (stack[depth] == context) --depth;
})
API(cuCtxPushCurrent_v2, (Context *context), { push(context); })
API(cuCtxPopCurrent_v2, (Context **context), {
  if (!depth) fail(INVALID_CONTEXT, "the thread has no current context");
  if (context) *context = stack[depth];
  --depth;
})
API(cuCtxSetCurrent, (Context *context), {
  if (context) live(context, INVALID_CONTEXT);
  depth -= depth > 0;
  if (context) push(context);
})
API(cuCtxGetCurrent, (Context **context), { *context = stack[depth]; })
API(cuCtxGetDevice, (int *device), { *device = given_or_current(nullptr).device; })
API(cuCtxGetDevice_v2, (int *device, Context *context), { *device = given_or_current(context).device; })
API(cuCtxGetId, (Context *context, u64 *id), { *id = given_or_current(context).id; })
API(cuCtxGetApiVersion, (Context *context, unsigned *version), { given_or_current(context), *version = 3020; })
