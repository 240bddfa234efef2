// Runs one exported engine. No function aborts or prints: each gives a status, and leaves a message for last_error.
// An engine may be shared by threads. A context serves one thread at a time.
#ifndef tactica_MODEL_H
#define tactica_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifndef TACTICA_TYPES
#define TACTICA_TYPES
#define TACTICA_MAX_RANK 16
#define TACTICA_API __attribute__((visibility("default")))

typedef enum {
  TACTICA_OK,
  TACTICA_BAD_ARGUMENT,
  TACTICA_BAD_SHAPE,  // Outside the profile, or not what a node needs.
  TACTICA_BAD_INDEX,  // A node was given an index that is out of range.
  TACTICA_OVERFLOW,   // Float16 overflowed, or an input was too faint for it.
  TACTICA_BAD_WEIGHTS,
  TACTICA_OUT_OF_MEMORY,
  TACTICA_DEVICE_ERROR,
  TACTICA_NEEDS_RESET,  // A call that failed has left its mark on the state.
} tactica_status;

// -1 is a dim, or a rank, that is not known yet.
typedef struct {
  int rank;
  int64_t dims[TACTICA_MAX_RANK];
} tactica_shape;

typedef struct {
  const char *name;
  const char *dtype;      // Such as "float32".
  const char *npy_dtype;  // As a .npy file names it.
  int itemsize;
  int on_host;  // Its values decide shapes, so its address is in the host's memory even with a GPU.
  tactica_shape shape;
} tactica_tensor;
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tactica_MODEL_engine tactica_MODEL_engine;
typedef struct tactica_MODEL_context tactica_MODEL_context;

// The message of this thread's latest failure.
TACTICA_API const char *tactica_MODEL_last_error(void);

// The inputs and outputs, in order. Past the last, they give NULL.
TACTICA_API const tactica_tensor *tactica_MODEL_input(int index);
TACTICA_API const tactica_tensor *tactica_MODEL_output(int index);

// `device` numbers a GPU, and is 0 for the CPU. The thread's CUDA context is used if it is on that GPU, and else the
// primary one. Destroy an engine's contexts before the engine.
TACTICA_API tactica_status tactica_MODEL_load(const char *weights, int device, tactica_MODEL_engine **engine);
TACTICA_API void tactica_MODEL_destroy_engine(tactica_MODEL_engine *engine);
TACTICA_API tactica_status tactica_MODEL_create_context(tactica_MODEL_engine *engine, tactica_MODEL_context **context);
TACTICA_API void tactica_MODEL_destroy_context(tactica_MODEL_context *context);

// Only an input with a dynamic dim needs this. The first profile that holds all the shapes is taken.
TACTICA_API tactica_status tactica_MODEL_set_input_shape(tactica_MODEL_context *context, const char *name, const tactica_shape *shape);

// Row-major memory on the device, with room for `bytes`. On a GPU it is aligned to 16 bytes. No output may overlap
// another tensor. An output with no address is put in the context's own memory, where `result` finds it.
TACTICA_API tactica_status tactica_MODEL_set_input_address(tactica_MODEL_context *context, const char *name, const void *address, size_t bytes);
TACTICA_API tactica_status tactica_MODEL_set_output_address(tactica_MODEL_context *context, const char *name, void *address, size_t bytes);

// What the present inputs will give, with -1 for a dim that depends on the data.
TACTICA_API tactica_status tactica_MODEL_output_shape(tactica_MODEL_context *context, const char *name, tactica_shape *shape);

// `stream` is a cudaStream_t that is not being captured. The CPU ignores it, and has finished on return.
TACTICA_API tactica_status tactica_MODEL_enqueue(tactica_MODEL_context *context, void *stream);

// Waits for the context's work. Call it before you trust a GPU's results: it reports overflows and bad indices.
TACTICA_API tactica_status tactica_MODEL_synchronize(tactica_MODEL_context *context);

// An output of the latest enqueue, valid until the next. `shape` or `address` may be NULL.
TACTICA_API tactica_status tactica_MODEL_result(tactica_MODEL_context *context, const char *name, tactica_shape *shape, const void **address);

// For a program with no device memory of its own. `upload` copies an input from the host and sets its address.
// `download` synchronizes, and copies an output to the host.
TACTICA_API tactica_status tactica_MODEL_upload(tactica_MODEL_context *context, const char *name, const void *source, size_t bytes);
TACTICA_API tactica_status tactica_MODEL_download(tactica_MODEL_context *context, const char *name, void *target, size_t bytes);

// Empties the state.
TACTICA_API tactica_status tactica_MODEL_reset(tactica_MODEL_context *context);

// The latest slow fallback that the context took, or "".
TACTICA_API const char *tactica_MODEL_last_warning(const tactica_MODEL_context *context);

#ifdef __cplusplus
}
#endif
#endif
