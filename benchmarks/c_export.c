// What `c_export.py` must time from C. As a program it times a load in a new process, and as a library, calls.
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

#include "tactica_model.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// Leaves in `seconds` the time for which each call held the host.
tactica_status enqueue_many(tactica_model_context *context, void *stream, int count, double *seconds) {
  for (int i = 0; i < count; ++i) {
    const double began = now();
    const tactica_status status = tactica_model_enqueue(context, stream);
    seconds[i] = now() - began;
    if (status) return status;
  }
  return TACTICA_OK;
}

static int open_cuda(int ordinal) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
  int device;
  return !driver || ((int (*)(unsigned))dlsym(driver, "cuInit"))(0) || ((int (*)(int *, int))dlsym(driver, "cuDeviceGet"))(&device, ordinal) ||
         ((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, device) || ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
}

// It takes the weights and "cpu" or "cuda:N", and prints the seconds for the CUDA context, and from there to ready.
int main(int count, char **arguments) {
  tactica_model_engine *engine;
  tactica_model_context *context;
  int ordinal = 0;
  if (count != 3) return 2;
  const double began = now();
  if (sscanf(arguments[2], "cuda:%d", &ordinal) == 1 && open_cuda(ordinal)) return fputs("no CUDA context can be made", stderr), 1;
  const double opened = now();
  if (tactica_model_load(arguments[1], ordinal, &engine) || tactica_model_create_context(engine, &context)) return fputs(tactica_model_last_error(), stderr), 1;
  printf("%f %f\n", opened - began, now() - opened);
  return 0;
}
