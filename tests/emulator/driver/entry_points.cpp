// Starts the driver, finds its functions by name and version, and words its errors.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <unordered_set>

#include "driver.h"

#define EXPORTED extern "C" [[gnu::visibility("default")]] int

namespace {

auto &objects = *new std::unordered_set<const void *>;
auto *lock = new std::recursive_mutex;
pid_t started_by;
thread_local Failure last_failure;

// Functions that not every driver has, or whose parameters have changed. The newest of a name comes first.
const struct { const char *name; int since; const char *symbol; } VERSIONS[] = {
  {"cuCtxCreate", 12050, "cuCtxCreate_v4"}, {"cuCtxCreate", 11040, "cuCtxCreate_v3"}, {"cuCtxCreate", 0, "cuCtxCreate_v2"},
  {"cuCtxGetDevice", 13000, "cuCtxGetDevice_v2"}, {"cuCtxGetDevice", 0, "cuCtxGetDevice"},
  {"cuCtxGetId", 12000, "cuCtxGetId"},
  {"cuGetProcAddress", 12000, "cuGetProcAddress_v2"}, {"cuGetProcAddress", 11030, "cuGetProcAddress"},
  {"cuGraphAddDependencies", 12030, "cuGraphAddDependencies_v2"}, {"cuGraphAddDependencies", 0, "cuGraphAddDependencies"},
  {"cuGraphInstantiateWithFlags", 11040, "cuGraphInstantiateWithFlags"},
  {"cuLaunchKernelEx", 11060, "cuLaunchKernelEx"},
  {"cuOccupancyMaxActiveClusters", 11070, "cuOccupancyMaxActiveClusters"},
  {"cuStreamGetCaptureInfo", 12030, "cuStreamGetCaptureInfo_v3"}, {"cuStreamGetCaptureInfo", 11030, "cuStreamGetCaptureInfo_v2"},
  {"cuStreamGetCaptureInfo", 0, "cuStreamGetCaptureInfo"},
  {"cuTensorMapEncodeIm2col", 12000, "cuTensorMapEncodeIm2col"},
  {"cuTensorMapEncodeTiled", 12000, "cuTensorMapEncodeTiled"},
};

void *exported(const string &symbol) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, symbol.c_str());
}

}  // namespace

Object::Object() : id(objects.size() + 1) { objects.insert(this); }
bool is_object(const void *handle) { return objects.count(handle); }

int guarded(void (*body)(void *), void *state) {
  const std::lock_guard held(*lock);
  try {
    if (started_by != getpid()) fail(NOT_INITIALIZED, started_by ? "CUDA was started before the process forked" : "cuInit has not been called");
    body(state);
    return SUCCESS;
  } catch (const Failure &failure) {
    last_failure = failure;
  } catch (const std::exception &error) {
    last_failure = {NOT_SUPPORTED, format("the emulator failed: %s", error.what())};
  }
  return last_failure.status;
}

EXPORTED cuInit(unsigned) {
  const std::lock_guard held(*lock);
  if (!setting("DEVICES")) return (last_failure = {NO_DEVICE, "no CUDA-capable device is detected"}).status;
  if (!started_by) started_by = getpid(), pthread_atfork(nullptr, nullptr, [] { lock = new std::recursive_mutex; });
  return guarded([] {});
}

EXPORTED cuDriverGetVersion(int *version) { return *version = setting("DRIVER"), SUCCESS; }

// Unlike a card's, the text says what the thread's last failure of that kind was.
EXPORTED cuGetErrorString(int status, const char **text) {
  return *text = status == last_failure.status ? last_failure.message.c_str() : "", SUCCESS;
}

EXPORTED cuGetProcAddress_v2(const char *name, void **function, int version, u64, int *outcome) {
  *function = nullptr;
  if (version > setting("DRIVER")) return INVALID_VALUE;
  bool is_listed = false;
  for (const auto &one : VERSIONS)
    if (!strcmp(one.name, name) && (is_listed = true) && !*function && version >= one.since) *function = exported(one.symbol);
  if (!is_listed && !(*function = exported(string(name) + "_v2"))) *function = exported(name);
  if (outcome) *outcome = *function ? 0 : is_listed ? 2 : 1;
  return SUCCESS;
}

EXPORTED cuGetProcAddress(const char *name, void **function, int version, u64 flags) {
  const int status = cuGetProcAddress_v2(name, function, version, flags, nullptr);
  return status || *function ? status : NOT_FOUND;
}

// NVIDIA's own libraries ask for undocumented tables of functions, and call this without checking that it exists.
EXPORTED cuGetExportTable(const void **table, const void *) { return *table = nullptr, NOT_SUPPORTED; }
