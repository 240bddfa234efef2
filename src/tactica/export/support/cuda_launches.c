// Launches a binding's kernels: directly the first time, so that a shape which comes once pays for no graph, and then as
// a CUDA graph, whose nodes are updated when buffers move.
#include <pthread.h>

#include "driver.h"

#define ANY_ADDRESS ((uintptr_t)1 << 32)
#define MAX_MAP_RANK 5

typedef struct { _Alignas(128) char bytes[128]; } tensor_map;
typedef struct { node_parameters parameters; void *node; uint64_t *words; tensor_map *maps; int is_empty; } prepared_kernel;
typedef struct { void *graph, *executable; } built_graph;  // With no executable, the kernels are launched one by one.

static int encode(const tr_tensor_map *described, const tr_size *sizes, uintptr_t address, tensor_map *map) {
  uint64_t dims[MAX_MAP_RANK] = {0}, strides[MAX_MAP_RANK] = {0};
  int lower[MAX_MAP_RANK] = {0}, upper[MAX_MAP_RANK] = {0};
  EACH(i, described->dims) dims[i] = sizes[described->dims.at[i]];
  EACH(i, described->strides) strides[i] = sizes[described->strides.at[i]];
  EACH(i, described->lower) lower[i] = sizes[described->lower.at[i]], upper[i] = sizes[described->upper.at[i]];
  address += (uintptr_t)sizes[described->offset];
  if (described->lower.count)
    return cu.TensorMapEncodeIm2col(map, described->dtype, described->dims.count, address, dims, strides, lower, upper, described->box.at[0], described->box.at[1],
                                    described->element_strides.at, NO_INTERLEAVE, described->swizzle, FETCH_128_BYTES, FILL_WITH_ZEROS);
  return cu.TensorMapEncodeTiled(map, described->dtype, described->dims.count, address, dims, strides, described->box.at, described->element_strides.at,
                                 NO_INTERLEAVE, described->swizzle, FETCH_128_BYTES, FILL_WITH_ZEROS);
}

// Launches may share a function, so its limit on shared memory is the most that any has asked.
static int allow_shared(loaded_function *function, int64_t bytes) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  const int refused = bytes > function->shared_limit && (bytes > INT32_MAX || cu.FuncSetAttribute(function->handle, MAX_DYNAMIC_SHARED_BYTES, bytes));
  if (!refused && bytes > function->shared_limit) function->shared_limit = bytes;
  pthread_mutex_unlock(&lock);
  return !refused;
}

static int is_empty(const tr_cuda_kernel *kernel, const tr_size *sizes) {
  EACH(i, kernel->grid) if (sizes[kernel->grid.at[i]] <= 0) return 1;
  return 0;
}

tactica_status tr_examine(tr_context *c, const tr_launch *launch, const tr_size *sizes, const char **refusal) {
  const tr_cuda_kernel *kernel = launch->cuda;
  loaded_function *function = &c->engine->device->functions[kernel->function];
  if (is_empty(kernel, sizes)) return TACTICA_OK;
  tr_size blocks = 1;
  EACH(i, kernel->grid) {
    if (sizes[kernel->grid.at[i]] > (i ? 65535 : INT32_MAX)) return *refusal = "it takes more blocks of threads than a GPU launches", TACTICA_OK;
    blocks *= sizes[kernel->grid.at[i]];
  }
  if (!allow_shared(function, tr_clamp(sizes[kernel->shared]))) return *refusal = "it takes more shared memory than this GPU has", TACTICA_OK;
  if (kernel->cooperative) {
    int each;
    CHECK(OccupancyMaxActiveBlocksPerMultiprocessor(&each, function->handle, kernel->threads, sizes[kernel->shared]), "preparing a kernel");
    if (blocks > each * c->engine->device->processors) *refusal = "its blocks must all be resident at once, and this GPU holds fewer";
  }
  EACH(i, kernel->arguments) {
    const tr_tensor_map *described = kernel->arguments.at[i].map;
    tensor_map map;
    if (described && (!cu.TensorMapEncodeTiled || encode(described, sizes, ANY_ADDRESS, &map))) *refusal = "the driver refuses its tensor map";
  }
  return TACTICA_OK;
}

static tactica_status prepare(tr_context *c, tr_call *call, const tr_size *sizes) {
  const tr_cuda_kernel *kernel = call->launch->cuda;
  prepared_kernel *p;
  NEW(p, 0);
  call->prepared = p;
  if ((p->is_empty = is_empty(kernel, sizes))) return TACTICA_OK;
  p->parameters = (node_parameters){.function = c->engine->device->functions[kernel->function].handle, {1, 1, 1}, {kernel->threads, 1, 1}, sizes[kernel->shared]};
  EACH(i, kernel->grid) p->parameters.grid[i] = sizes[kernel->grid.at[i]];
  NEW(p->words, kernel->arguments.count);
  NEW(p->parameters.arguments, kernel->arguments.count);
  int maps = 0;
  EACH(i, kernel->arguments) maps += kernel->arguments.at[i].kind == TR_TENSOR_MAP;
  if (maps && !(p->maps = aligned_alloc(sizeof *p->maps, maps * sizeof *p->maps))) return tr_no_host_memory(maps * sizeof *p->maps);
  EACH(i, kernel->arguments) {
    const tr_argument *argument = &kernel->arguments.at[i];
    p->parameters.arguments[i] = argument->kind == TR_TENSOR_MAP ? (void *)&p->maps[--maps] : &p->words[i];
    if (argument->kind == TR_INTEGER) p->words[i] = (uint64_t)sizes[argument->at];
    if (argument->kind == TR_DIVISOR) p->words[i] = (uint64_t)(INT64_MAX / (sizes[argument->at] > 1 ? sizes[argument->at] : 1)) + 1;
    if (argument->kind == TR_FLAG) p->words[i] = c->queue->flag_address;
  }
  return TACTICA_OK;
}

// Brings a call's arguments up to date, and those of its node if it has one.
static tactica_status refresh(tr_context *c, tr_binding *b, tr_call *call) {
  if (!call->prepared) TRY(prepare(c, call, b->sizes));
  const prepared_kernel *p = call->prepared;
  const built_graph *built = b->graph;
  call->moved = 0;
  if (p->is_empty) return TACTICA_OK;
  EACH(i, call->launch->cuda->arguments) {
    const tr_argument *argument = &call->launch->cuda->arguments.at[i];
    if (argument->kind == TR_POINTER) p->words[i] = call->addresses[argument->at];
    if (argument->kind == TR_TENSOR_MAP)
      TRY(tr_cuda_status(encode(argument->map, b->sizes, call->addresses[argument->map->slot], p->parameters.arguments[i]), "encoding a tensor map"));
  }
  if (built && built->executable) CHECK(GraphExecKernelNodeSetParams(built->executable, p->node, &p->parameters), "updating a graph");
  return TACTICA_OK;
}

static int launch(const tr_call *call, void *stream) {
  const tr_cuda_kernel *kernel = call->launch->cuda;
  const prepared_kernel *prepared = call->prepared;
  const node_parameters *p = &prepared->parameters;
  if (prepared->is_empty) return 0;
  if (kernel->cooperative) return cu.LaunchCooperativeKernel(p->function, p->grid[0], p->grid[1], p->grid[2], p->block[0], 1, 1, p->shared, stream, p->arguments);
  if (!kernel->dependent_launch || !cu.LaunchKernelEx)
    return cu.LaunchKernel(p->function, p->grid[0], p->grid[1], p->grid[2], p->block[0], 1, 1, p->shared, stream, p->arguments, NULL);
  launch_attribute attribute = {LAUNCH_PROGRAMMATIC, {1}};
  const launch_config config = {{p->grid[0], p->grid[1], p->grid[2]}, {p->block[0], 1, 1}, p->shared, stream, &attribute, 1};
  return cu.LaunchKernelEx(&config, p->function, p->arguments, NULL);
}

// It is built node by node, since a capture would fail any thread that synchronizes the device meanwhile.
static int build(const tr_binding *b, built_graph *built) {
  const launch_attribute cooperative = {LAUNCH_COOPERATIVE, {1}};
  const edge_data edge = {.from_port = PROGRAMMATIC_PORT, .type = PROGRAMMATIC_EDGE};
  enum { WIDEST = 8 };
  void *waves[2][WIDEST], **ahead = waves[0], **current = waves[1], *executable;
  const tr_call *last = NULL;
  int ahead_count = 0, count = 0, may_lead = 0, result = cu.GraphCreate(&built->graph, 0);
  for (const tr_call *call = b->calls + b->shape_calls; !result && call < b->calls + b->call_count; ++call) {
    const tr_cuda_kernel *kernel = call->launch->cuda;
    prepared_kernel *p = call->prepared;
    if (p->is_empty) continue;
    if (last && (last->wave != call->wave || count == WIDEST)) {  // A kernel follows all of the wave before its own.
      void **spare = ahead;
      ahead = current, current = spare, ahead_count = count, count = 0, may_lead = !last->launch->cuda->cooperative;
    }
    const int overlaps = may_lead && kernel->dependent_launch && cu.GraphAddDependencies, follows = overlaps ? 0 : ahead_count;
    result = cu.GraphAddKernelNode(&p->node, built->graph, follows ? ahead : NULL, follows, &p->parameters);
    for (int i = 0; !result && overlaps && i < ahead_count; ++i) result = cu.GraphAddDependencies(built->graph, ahead + i, &p->node, &edge, 1);
    if (!result && kernel->cooperative) result = cu.GraphKernelNodeSetAttribute(p->node, cooperative.id, &cooperative.value);
    current[count++] = p->node, last = call;
  }
  if (!result && !(result = cu.GraphInstantiateWithFlags(&executable, built->graph, 0))) built->executable = executable;
  return result;
}

tactica_status tr_launch_calls(tr_context *c, tr_binding *b) {
  tr_call *const first = b->calls + (b->runs ? b->shape_calls : 0), *const end = b->calls + b->call_count;
  for (tr_call *call = first; call < end; ++call) if (call->moved) TRY(refresh(c, b, call));
  built_graph *built = b->graph;
  if (b->runs && !built && end - first > 1) {
    NEW(built, 0);
    const int result = build(b, b->graph = built);
    if (result) snprintf(c->warning, sizeof c->warning, "Kernels are launched one by one, which costs the host more, since building a graph gave CUDA error %d.", result);
  }
  if (built && built->executable) return tr_cuda_status(cu.GraphLaunch(built->executable, c->queue->stream), "launching a graph");
  for (const tr_call *call = first; call < end; ++call) TRY(tr_cuda_status(launch(call, c->queue->stream), "launching a kernel"));
  return TACTICA_OK;
}

void tr_free_calls(tr_binding *b) {
  built_graph *built = b->graph;
  if (built && built->executable) cu.GraphExecDestroy(built->executable);  // The driver lets one that is in flight end.
  if (built && built->graph) cu.GraphDestroy(built->graph);
  free(built);
  for (int i = 0; i < b->call_count; ++i) {
    prepared_kernel *p = b->calls[i].prepared;
    if (p) free(p->words), free(p->maps), free(p->parameters.arguments), free(p);
  }
}
