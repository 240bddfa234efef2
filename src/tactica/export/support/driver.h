// The part of the CUDA driver's interface that is used, so that no toolkit is needed to build.
#pragma once

#include "runtime.h"

enum {
  OUT_OF_MEMORY = 2,
  MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76,
  MAX_DYNAMIC_SHARED_BYTES = 8, PREFERRED_CARVEOUT = 9,
  LAUNCH_COOPERATIVE = 2, LAUNCH_PROGRAMMATIC = 6,
  PROGRAMMATIC_PORT = 1, PROGRAMMATIC_EDGE = 1,
  HOST_MEMORY_MAPPED = 2, EVENT_WITHOUT_TIMING = 2, STREAM_NON_BLOCKING = 1, CAPTURE_RELAXED = 2,
  NO_INTERLEAVE = 0, FETCH_128_BYTES = 2, FILL_WITH_ZEROS = 0,
};

typedef struct { int id; union { int flag; uint64_t padding[8]; } value; } launch_attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; launch_attribute *attributes; unsigned count; } launch_config;
typedef struct { void *function; unsigned grid[3], block[3], shared; void **arguments, **extra, *kernel, *context; } node_parameters;
typedef struct { unsigned char from_port, to_port, type, reserved[5]; } edge_data;

// X(name, suffix of its present version, first driver that has it, parameters)
#define DRIVER_FUNCTIONS(X) \
  X(Init, "", 0, unsigned) \
  X(GetErrorString, "", 0, int, const char **) \
  X(DeviceGetCount, "", 0, int *) \
  X(DeviceGet, "", 0, int *, int) \
  X(DeviceGetAttribute, "", 0, int *, int, int) \
  X(DevicePrimaryCtxRetain, "", 0, void **, int) \
  X(DevicePrimaryCtxRelease, "_v2", 0, int) \
  X(CtxGetCurrent, "", 0, void **) \
  X(CtxGetDevice, "", 0, int *) \
  X(CtxPushCurrent, "_v2", 0, void *) \
  X(CtxPopCurrent, "_v2", 0, void **) \
  X(ThreadExchangeStreamCaptureMode, "", 0, int *) \
  X(ModuleLoadData, "", 0, void **, const void *) \
  X(ModuleUnload, "", 0, void *) \
  X(ModuleGetFunction, "", 0, void **, void *, const char *) \
  X(FuncSetAttribute, "", 0, void *, int, int) \
  X(OccupancyMaxActiveBlocksPerMultiprocessor, "", 0, int *, void *, int, size_t) \
  X(MemAlloc, "_v2", 0, uintptr_t *, size_t) \
  X(MemFree, "_v2", 0, uintptr_t) \
  X(MemGetInfo, "_v2", 0, size_t *, size_t *) \
  X(MemHostAlloc, "", 0, void **, size_t, unsigned) \
  X(MemFreeHost, "", 0, void *) \
  X(MemHostGetDevicePointer, "_v2", 0, uintptr_t *, void *, unsigned) \
  X(MemcpyHtoDAsync, "_v2", 0, uintptr_t, const void *, size_t, void *) \
  X(MemcpyDtoHAsync, "_v2", 0, void *, uintptr_t, size_t, void *) \
  X(MemcpyDtoDAsync, "_v2", 0, uintptr_t, uintptr_t, size_t, void *) \
  X(MemsetD8Async, "", 0, uintptr_t, unsigned char, size_t, void *) \
  X(StreamCreate, "", 0, void **, unsigned) \
  X(StreamDestroy, "_v2", 0, void *) \
  X(StreamSynchronize, "", 0, void *) \
  X(StreamIsCapturing, "", 0, void *, int *) \
  X(StreamGetId, "", 12000, void *, unsigned long long *) \
  X(StreamWaitEvent, "", 0, void *, void *, unsigned) \
  X(EventCreate, "", 0, void **, unsigned) \
  X(EventDestroy, "_v2", 0, void *) \
  X(EventRecord, "", 0, void *, void *) \
  X(EventSynchronize, "", 0, void *) \
  X(LaunchKernel, "", 0, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **) \
  X(LaunchCooperativeKernel, "", 0, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **) \
  X(LaunchKernelEx, "", 11080, const launch_config *, void *, void **, void **) \
  X(GraphCreate, "", 0, void **, unsigned) \
  X(GraphDestroy, "", 0, void *) \
  X(GraphAddKernelNode, "_v2", 0, void **, void *, void *const *, size_t, const node_parameters *) \
  X(GraphAddDependencies, "_v2", 12030, void *, void *const *, void *const *, const edge_data *, size_t) \
  X(GraphKernelNodeSetAttribute, "", 0, void *, int, const void *) \
  X(GraphInstantiateWithFlags, "", 0, void **, void *, unsigned long long) \
  X(GraphExecKernelNodeSetParams, "_v2", 0, void *, void *, const node_parameters *) \
  X(GraphExecDestroy, "", 0, void *) \
  X(GraphLaunch, "", 0, void *, void *) \
  X(TensorMapEncodeTiled, "", 12000, void *, int, unsigned, uintptr_t, const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int) \
  X(TensorMapEncodeIm2col, "", 12000, void *, int, unsigned, uintptr_t, const uint64_t *, const uint64_t *, const int *, const int *, unsigned, unsigned, \
    const uint32_t *, int, int, int, int)

// A function that the driver is too old for is NULL.
#define DECLARE(name, suffix, since, ...) int (*name)(__VA_ARGS__);
extern struct tr_driver { DRIVER_FUNCTIONS(DECLARE) } cu;

tactica_status tr_cuda_status(int result, const char *doing);
#define CHECK(call, doing) TRY(tr_cuda_status(cu.call, doing))

typedef struct { void *handle; int64_t shared_limit; } loaded_function;

struct tr_device {
  int handle, processors, is_retained;
  void *context, **modules;
  loaded_function *functions;
};

struct tr_queue {
  void *stream, *own, *fence, *flag;  // The fence is the event at the end of the latest work.
  uintptr_t flag_address;
  unsigned long long identity;  // Of the stream.
  int is_open, has_worked;
};
