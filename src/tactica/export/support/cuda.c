// A GPU as a device, through the driver alone.
#include <dlfcn.h>
#include <pthread.h>

#include "driver.h"

const int tr_on_gpu = 1;
struct tr_driver cu;
static char driver_failure[512];

static void load_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  int (*get_version)(int *) = library ? (int (*)(int *))dlsym(library, "cuDriverGetVersion") : NULL, version = 0;
  if (!get_version) {
    snprintf(driver_failure, sizeof driver_failure, "%s", dlerror());
    return;
  }
  get_version(&version);
  // Before CUDA 12 the functions of kernel nodes have no suffix, and read only the start of the same struct.
#define FIND(name, suffix, since, ...) \
  if (version >= since && !(cu.name = (int (*)(__VA_ARGS__))dlsym(library, "cu" #name suffix)) && !since && \
      !(cu.name = (int (*)(__VA_ARGS__))dlsym(library, "cu" #name))) \
    snprintf(driver_failure, sizeof driver_failure, "it lacks cu" #name ". Install one for CUDA 11.4 or later");
  DRIVER_FUNCTIONS(FIND)
}

tactica_status tr_cuda_status(int result, const char *doing) {
  if (!result) return TACTICA_OK;
  const char *text = NULL;
  cu.GetErrorString(result, &text);
  return tr_fail(result == OUT_OF_MEMORY ? TACTICA_OUT_OF_MEMORY : TACTICA_DEVICE_ERROR, "%s failed: %s (CUDA error %d).", doing, text ? text : "unknown", result);
}

tactica_status tr_open_device(tr_engine *engine, int ordinal) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  if (*driver_failure) return tr_fail(TACTICA_DEVICE_ERROR, "the NVIDIA driver cannot be loaded: %s.", driver_failure);
  if (tr_cuda_status(cu.Init(0), "starting CUDA"))
    return tr_fail(TACTICA_DEVICE_ERROR, "no GPU can be used: %s Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.", tactica_MODEL_last_error());
  int count, major, minor, present;
  CHECK(DeviceGetCount(&count), "opening the GPU");
  if (ordinal < 0 || ordinal >= count) return tr_fail(TACTICA_DEVICE_ERROR, "there is no device cuda:%d: this machine has %d, numbered from 0.", ordinal, count);
  NEW(engine->device, 0);
  tr_device *d = engine->device;
  CHECK(DeviceGet(&d->handle, ordinal), "opening the GPU");
  CHECK(DeviceGetAttribute(&major, CAPABILITY_MAJOR, d->handle), "opening the GPU");
  CHECK(DeviceGetAttribute(&minor, CAPABILITY_MINOR, d->handle), "opening the GPU");
  CHECK(DeviceGetAttribute(&d->processors, MULTIPROCESSOR_COUNT, d->handle), "opening the GPU");
  if (major * 10 + minor != MODEL->capability)
    return tr_fail(TACTICA_DEVICE_ERROR, "this engine was exported for sm_%d, and this GPU is sm_%d%d. Export it with --target sm_%d%d.",
                   MODEL->capability, major, minor, major, minor);
  if (!cu.CtxGetCurrent(&d->context) && d->context && !cu.CtxGetDevice(&present) && present == d->handle) return TACTICA_OK;
  d->context = NULL;
  CHECK(DevicePrimaryCtxRetain(&d->context, d->handle), "opening the GPU");
  d->is_retained = 1;
  return TACTICA_OK;
}

void tr_close_device(tr_device *d) {
  int token;
  if (d->modules && !tr_enter(d, &token)) {
    EACH(i, MODEL->modules) if (d->modules[i]) cu.ModuleUnload(d->modules[i]);
    tr_leave(token);
  }
  if (d->is_retained) cu.DevicePrimaryCtxRelease(d->handle);
  free(d->modules);
  free(d->functions);
  free(d);
}

// In any stricter capture mode, to allocate or to wait would spoil a capture that another thread has begun.
// The token holds the mode to go back to, and whether a context was pushed.
tactica_status tr_enter(tr_device *d, int *token) {
  void *present = NULL;
  int mode = CAPTURE_RELAXED;
  cu.CtxGetCurrent(&present);
  if (present != d->context) CHECK(CtxPushCurrent(d->context), "entering the CUDA context");
  cu.ThreadExchangeStreamCaptureMode(&mode);
  *token = mode << 1 | (present != d->context);
  return TACTICA_OK;
}

void tr_leave(int token) {
  void *popped;
  int mode = token >> 1;
  cu.ThreadExchangeStreamCaptureMode(&mode);
  if (token & 1) cu.CtxPopCurrent(&popped);
}

tactica_status tr_load_kernels(tr_device *d, const char *file) {
  NEW(d->modules, MODEL->modules.count);
  NEW(d->functions, MODEL->functions.count);
  EACH(i, MODEL->modules) {
    const tactica_status status = tr_cuda_status(cu.ModuleLoadData(&d->modules[i], file + MODEL->modules.at[i]), "loading a kernel");
    if (status == TACTICA_DEVICE_ERROR) return tr_fail(status, "%s The driver may be older than the CUDA that compiled it.", tactica_MODEL_last_error());
    TRY(status);
  }
  EACH(i, MODEL->functions) {
    const tr_cuda_function *function = &MODEL->functions.at[i];
    CHECK(ModuleGetFunction(&d->functions[i].handle, d->modules[function->module], function->name), "loading a kernel");
    // Kernels with different carveouts cannot overlap on an SM.
    if (function->prefers_shared) cu.FuncSetAttribute(d->functions[i].handle, PREFERRED_CARVEOUT, 100);
  }
  return TACTICA_OK;
}

tactica_status tr_allocate(int64_t bytes, uintptr_t *address) {
  const int result = bytes > MOST_BYTES ? OUT_OF_MEMORY : cu.MemAlloc(address, bytes < 16 ? 16 : bytes);
  if (result) *address = 0;
  if (result != OUT_OF_MEMORY) return tr_cuda_status(result, "allocating memory");
  size_t spare = 0, total = 0;
  cu.MemGetInfo(&spare, &total);
  return tr_fail(TACTICA_OUT_OF_MEMORY, "the GPU is out of memory: %" PRId64 " bytes are needed, and %zu of %zu are free. "
                 "Use smaller inputs or a smaller workspace, or free what else uses the GPU.", bytes, spare, total);
}

void tr_free(uintptr_t address) {
  if (address) cu.MemFree(address);
}

tactica_status tr_open_queue(tr_context *c) {
  NEW(c->queue, 0);
  tr_queue *q = c->queue;
  CHECK(StreamCreate(&q->own, STREAM_NON_BLOCKING), "creating a stream");
  CHECK(EventCreate(&q->fence, EVENT_WITHOUT_TIMING), "creating an event");
  CHECK(MemHostAlloc(&q->flag, 64, HOST_MEMORY_MAPPED), "pinning host memory");
  c->flag = memset(q->flag, 0, 64);
  return tr_cuda_status(cu.MemHostGetDevicePointer(&q->flag_address, q->flag, 0), "pinning host memory");
}

void tr_close_queue(tr_queue *q) {
  if (q->has_worked) cu.EventSynchronize(q->fence);
  if (q->flag) cu.MemFreeHost(q->flag);
  if (q->fence) cu.EventDestroy(q->fence);
  if (q->own) cu.StreamDestroy(q->own);
  free(q);
}

void *tr_own_stream(tr_queue *q) { return q->own; }

tactica_status tr_begin(tr_queue *q, void *stream) {
  int capturing = 0;
  if (stream) CHECK(StreamIsCapturing(stream, &capturing), "looking at the stream");
  if (capturing) return tr_fail(TACTICA_BAD_ARGUMENT, "an exported engine cannot be captured. It replays CUDA graphs of its own, so enqueue it outside the capture.");
  // Work on both streams uses one arena, so the new one waits for the old. A handle cannot tell them apart: the driver
  // gives a destroyed stream's to the next, even while its work goes on, and each thread's own stream has the same.
  unsigned long long identity = 0;
  const int is_known = cu.StreamGetId && !cu.StreamGetId(stream, &identity);
  if (q->has_worked && !(is_known && identity == q->identity)) CHECK(StreamWaitEvent(stream, q->fence, 0), "ordering streams");
  q->stream = stream, q->identity = identity, q->is_open = 1;
  return TACTICA_OK;
}

// The caller may destroy its stream once a call has returned, so after that only the fence stands for its work.
tactica_status tr_end(tr_queue *q) {
  q->is_open = 0, q->has_worked = 1;
  return tr_cuda_status(cu.EventRecord(q->fence, q->stream), "a run");
}

tactica_status tr_wait(tr_queue *q) {
  return tr_cuda_status(q->is_open ? cu.StreamSynchronize(q->stream) : q->has_worked ? cu.EventSynchronize(q->fence) : 0, "a run");
}

tactica_status tr_to_device(tr_queue *q, uintptr_t target, const void *source, int64_t bytes) {
  return tr_cuda_status(bytes ? cu.MemcpyHtoDAsync(target, source, bytes, q->stream) : 0, "a copy to the GPU");
}

tactica_status tr_to_host(tr_queue *q, void *target, uintptr_t source, int64_t bytes) {
  if (bytes) CHECK(MemcpyDtoHAsync(target, source, bytes, q->stream), "a run");
  return tr_wait(q);
}

tactica_status tr_copy(tr_queue *q, uintptr_t target, uintptr_t source, int64_t bytes) {
  return tr_cuda_status(bytes ? cu.MemcpyDtoDAsync(target, source, bytes, q->stream) : 0, "a copy on the GPU");
}

tactica_status tr_clear(tr_queue *q, uintptr_t target, int64_t bytes) {
  return tr_cuda_status(bytes ? cu.MemsetD8Async(target, 0, bytes, q->stream) : 0, "clearing memory");
}
