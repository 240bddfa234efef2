// A backend for Triton Inference Server. Each instance holds an engine and a context, and tensors pass through the host.
// TACTICA_BATCHED is 1 where every tensor's first axis counts rows that are proved independent.
#define _GNU_SOURCE
#include <stdbool.h>
#include <time.h>

#include "runtime.h"

// No package has the server's headers. Its functions give NULL, or an error that the caller owns.
typedef struct triton_error triton_error;
enum { ERROR_INTERNAL = 1, ERROR_INVALID_ARG = 3, MEMORY_CPU = 0, MEMORY_GPU = 2, RELEASE_ALL = 1, RESPONSE_FINAL = 1, LOG_WARNING = 1 };
static const char *const DATATYPES[] = {"", "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "", "bfloat16"};
triton_error *TRITONSERVER_ErrorNew(int code, const char *message);
void TRITONSERVER_ErrorDelete(triton_error *error);
triton_error *TRITONSERVER_LogMessage(int level, const char *file, int line, const char *message);
triton_error *TRITONBACKEND_ModelRepository(void *model, int *kind, const char **location);
triton_error *TRITONBACKEND_ModelVersion(void *model, uint64_t *version);
triton_error *TRITONBACKEND_ModelInstanceModel(void *instance, void **model);
triton_error *TRITONBACKEND_ModelInstanceDeviceId(void *instance, int32_t *device);
triton_error *TRITONBACKEND_ModelInstanceState(void *instance, void **state);
triton_error *TRITONBACKEND_ModelInstanceSetState(void *instance, void *state);
triton_error *TRITONBACKEND_ModelInstanceReportStatistics(void *instance, void *request, bool success, uint64_t start, uint64_t run, uint64_t ran, uint64_t end);
triton_error *TRITONBACKEND_ModelInstanceReportBatchStatistics(void *instance, uint64_t rows, uint64_t start, uint64_t run, uint64_t ran, uint64_t end);
triton_error *TRITONBACKEND_RequestInput(void *request, const char *name, void **input);
triton_error *TRITONBACKEND_RequestOutputCount(void *request, uint32_t *count);
triton_error *TRITONBACKEND_RequestOutputName(void *request, uint32_t index, const char **name);
triton_error *TRITONBACKEND_RequestRelease(void *request, uint32_t flags);
triton_error *TRITONBACKEND_InputProperties(void *input, const char **name, int *datatype, const int64_t **dims, uint32_t *rank, uint64_t *bytes, uint32_t *buffers);
triton_error *TRITONBACKEND_InputBuffer(void *input, uint32_t index, const void **buffer, uint64_t *bytes, int *memory, int64_t *device);
triton_error *TRITONBACKEND_ResponseNew(void **response, void *request);
triton_error *TRITONBACKEND_ResponseOutput(void *response, void **output, const char *name, int datatype, const int64_t *dims, uint32_t rank);
triton_error *TRITONBACKEND_OutputBuffer(void *output, void **buffer, uint64_t bytes, int *memory, int64_t *device);
triton_error *TRITONBACKEND_ResponseSend(void *response, uint32_t flags, triton_error *error);

#define PASS(call) do { triton_error *error_ = (call); if (error_) return error_; } while (0)

typedef struct { void *input; tactica_shape shape; uint64_t bytes; uint32_t buffers; } sent_tensor;

static triton_error *error_of(tactica_status status) {
  const int is_callers = status == TACTICA_BAD_SHAPE || status == TACTICA_BAD_INDEX || status == TACTICA_BAD_ARGUMENT;
  return status ? TRITONSERVER_ErrorNew(is_callers ? ERROR_INVALID_ARG : ERROR_INTERNAL, tactica_MODEL_last_error()) : NULL;
}

static void drop(triton_error *error) {
  if (error) TRITONSERVER_ErrorDelete(error);
}

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Copies between any two of the host and the GPU.
static tactica_status transfer(tr_context *c, void *target, int to_gpu, const void *source, int from_gpu, int64_t bytes) {
  if (!bytes) return TACTICA_OK;
  if (!to_gpu && !from_gpu) return memcpy(target, source, bytes), TACTICA_OK;
  if (!tr_on_gpu) return tr_fail(TACTICA_BAD_ARGUMENT, "this model was exported for the CPU, and takes no tensors in a GPU's memory.");
  int token;
  TRY(tr_enter(c->engine->device, &token));
  tactica_status status = tr_begin(c->queue, tr_own_stream(c->queue));
  if (!status) {
    status = to_gpu ? tr_copy(c->queue, (uintptr_t)target, (uintptr_t)source, bytes) : tr_to_host(c->queue, target, (uintptr_t)source, bytes);
    if (!status) status = tr_wait(c->queue);
    tr_end(c->queue);
  }
  tr_leave(token);
  return status;
}

static triton_error *describe(void *request, const tactica_tensor *tensor, sent_tensor *sent) {
  const int64_t *dims;
  uint32_t rank;
  PASS(TRITONBACKEND_RequestInput(request, tensor->name, &sent->input));
  PASS(TRITONBACKEND_InputProperties(sent->input, NULL, NULL, &dims, &rank, &sent->bytes, &sent->buffers));
  // Triton has no scalars, so config.pbtxt gives them a last axis of size 1.
  sent->shape = (tactica_shape){.rank = tensor->shape.rank};
  if (rank != (uint32_t)tensor->shape.rank + (tensor->shape.rank == TACTICA_BATCHED))
    return error_of(tr_fail(TACTICA_BAD_SHAPE, "input '%s' has %u dims, which config.pbtxt should not have let in.", tensor->name, rank));
  memcpy(sent->shape.dims, dims, sent->shape.rank * sizeof *dims);
  int64_t needed;
  PASS(error_of(tr_bytes(&sent->shape, tensor->itemsize, &needed)));
  if (sent->bytes == (uint64_t)needed) return NULL;
  return error_of(tr_fail(TACTICA_BAD_ARGUMENT, "input '%s' takes %" PRId64 " bytes, but %" PRIu64 " were sent.", tensor->name, needed, sent->bytes));
}

static triton_error *gather(tr_context *c, void **requests, uint32_t count, const tactica_tensor *tensor, char *joined) {
  for (uint32_t i = 0; i < count; ++i) {
    sent_tensor sent;
    PASS(describe(requests[i], tensor, &sent));
    for (uint32_t part = 0; part < sent.buffers; ++part) {
      const void *buffer;
      uint64_t bytes;
      int memory = MEMORY_CPU;
      int64_t device = 0;
      PASS(TRITONBACKEND_InputBuffer(sent.input, part, &buffer, &bytes, &memory, &device));
      PASS(error_of(transfer(c, joined, 0, buffer, memory == MEMORY_GPU, bytes)));
      joined += bytes;
    }
  }
  return NULL;
}

static triton_error *give_input(tr_context *c, void **requests, uint32_t count, const tactica_tensor *tensor) {
  sent_tensor all, next;
  PASS(describe(requests[0], tensor, &all));
  for (uint32_t i = 1; i < count; ++i) {
    PASS(describe(requests[i], tensor, &next));
    if (memcmp(all.shape.dims + 1, next.shape.dims + 1, sizeof all.shape.dims - sizeof *all.shape.dims))
      return error_of(tr_fail(TACTICA_BAD_SHAPE, "the requests have rows of different shapes."));
    all.shape.dims[0] += next.shape.dims[0], all.bytes += next.bytes;
  }
  PASS(error_of(tactica_MODEL_set_input_shape(c, tensor->name, &all.shape)));
  char *joined = malloc(all.bytes + 1);
  triton_error *error = joined ? gather(c, requests, count, tensor, joined) : error_of(tr_no_host_memory(all.bytes));
  if (!error) error = error_of(tactica_MODEL_upload(c, tensor->name, joined, all.bytes));
  free(joined);
  return error;
}

// `first_row` moves on past the request's rows.
static triton_error *fill_response(tr_context *c, void *request, void *response, int64_t *first_row) {
  sent_tensor sent = {.shape = {1, {1}}};
  uint32_t count;
  if (TACTICA_BATCHED) PASS(describe(request, tactica_MODEL_input(0), &sent));
  const int64_t rows = sent.shape.dims[0], first = *first_row;
  *first_row += rows;
  PASS(TRITONBACKEND_RequestOutputCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const char *name;
    const void *address;
    const tactica_tensor *tensor;
    tactica_shape shape;
    PASS(TRITONBACKEND_RequestOutputName(request, i, &name));
    PASS(error_of(tactica_MODEL_result(c, name, &shape, &address)));
    for (int at = 0; strcmp((tensor = tactica_MODEL_output(at))->name, name);) ++at;
    int datatype = 0, memory = MEMORY_CPU;
    int64_t bytes, device = 0;
    while (strcmp(DATATYPES[datatype], tensor->dtype)) ++datatype;
    if (TACTICA_BATCHED) shape.dims[0] = rows;
    if (shape.rank == TACTICA_BATCHED) shape.dims[shape.rank++] = 1;
    PASS(error_of(tr_bytes(&shape, tensor->itemsize, &bytes)));
    void *output, *buffer;
    PASS(TRITONBACKEND_ResponseOutput(response, &output, name, datatype, shape.dims, shape.rank));
    PASS(TRITONBACKEND_OutputBuffer(output, &buffer, bytes, &memory, &device));
    PASS(error_of(transfer(c, buffer, memory == MEMORY_GPU, (const char *)address + (rows ? bytes / rows * first : 0), tr_on_gpu, bytes)));
  }
  return NULL;
}

// Runs the requests as one. If that fails, each runs alone, so that a bad one harms no other.
static void serve(void *instance, tr_context *c, void **requests, uint32_t count) {
  const uint64_t start = now();
  triton_error *failure = NULL;
  for (int i = 0; !failure && i < MODEL->given; ++i) failure = give_input(c, requests, count, tactica_MODEL_input(i));
  const uint64_t run = now();
  if (!failure) failure = error_of(tactica_MODEL_enqueue(c, tr_own_stream(c->queue)));
  if (!failure) failure = error_of(tactica_MODEL_synchronize(c));
  const uint64_t ran = now();
  if (failure && count > 1) {
    drop(failure);
    for (uint32_t i = 0; i < count; ++i) serve(instance, c, requests + i, 1);
    return;
  }
  int64_t rows = 0;
  for (uint32_t i = 0; i < count; ++i) {
    void *response = NULL;
    triton_error *error = TRITONBACKEND_ResponseNew(&response, requests[i]);
    if (!error && !failure) error = fill_response(c, requests[i], response, &rows);
    if (!response && !failure) failure = error, error = NULL;  // Its rows were not counted, so the later ones cannot be found.
    drop(TRITONBACKEND_ModelInstanceReportStatistics(instance, requests[i], !failure && !error, start, run, ran, now()));
    if (response) drop(TRITONBACKEND_ResponseSend(response, RESPONSE_FINAL, failure ? failure : error));
    drop(error);
    drop(TRITONBACKEND_RequestRelease(requests[i], RELEASE_ALL));
  }
  if (!failure) drop(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, rows, start, run, ran, now()));
  drop(failure);
}

TACTICA_API triton_error *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  void *state;
  PASS(TRITONBACKEND_ModelInstanceState(instance, &state));
  tr_context *c = state;
  for (uint32_t i = 0; i < count; i += TACTICA_BATCHED ? count : 1) serve(instance, c, requests + i, TACTICA_BATCHED ? count : 1);
  if (*c->warning) drop(TRITONSERVER_LogMessage(LOG_WARNING, "tactica_MODEL", 0, c->warning));
  *c->warning = 0;
  return NULL;
}

TACTICA_API triton_error *TRITONBACKEND_ModelInstanceInitialize(void *instance) {
  void *model;
  const char *folder;
  uint64_t version;
  int32_t kind, device = 0;
  PASS(TRITONBACKEND_ModelInstanceModel(instance, &model));
  PASS(TRITONBACKEND_ModelRepository(model, &kind, &folder));
  PASS(TRITONBACKEND_ModelVersion(model, &version));
  if (tr_on_gpu) PASS(TRITONBACKEND_ModelInstanceDeviceId(instance, &device));
  char path[8192];
  snprintf(path, sizeof path, "%s/%" PRIu64 "/tactica_MODEL.weights", folder, version);
  tr_engine *engine;
  tr_context *c;
  PASS(error_of(tactica_MODEL_load(path, device, &engine)));
  triton_error *error = error_of(tactica_MODEL_create_context(engine, &c));
  if (!error) error = TRITONBACKEND_ModelInstanceSetState(instance, c);
  if (error) tactica_MODEL_destroy_context(c), tactica_MODEL_destroy_engine(engine);
  return error;
}

TACTICA_API triton_error *TRITONBACKEND_ModelInstanceFinalize(void *instance) {
  void *state;
  PASS(TRITONBACKEND_ModelInstanceState(instance, &state));
  tr_context *c = state;
  tr_engine *engine = c ? c->engine : NULL;
  tactica_MODEL_destroy_context(c);
  tactica_MODEL_destroy_engine(engine);
  return NULL;
}
