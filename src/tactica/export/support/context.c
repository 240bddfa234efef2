// The API of a context.
#include "runtime.h"

#define NEEDS(pointer) do { if (!(pointer)) return tr_fail(TACTICA_BAD_ARGUMENT, "%s was given NULL for `%s`.", __func__, #pointer); } while (0)
#define GPU_ALIGNMENT 16  // Kernels load this many bytes at once.
// Makes a call with the device current, and returns its status.
#define RETURN_ON_DEVICE(c, call) do { int token; TRY(tr_enter((c)->engine->device, &token)); const tactica_status status = (call); tr_leave(token); return status; } while (0)

const tactica_tensor *tactica_MODEL_input(int index) { return index >= 0 && index < MODEL->given ? &MODEL->inputs.at[index].tensor : NULL; }
const tactica_tensor *tactica_MODEL_output(int index) { return index >= 0 && index < MODEL->outputs.count ? &MODEL->outputs.at[index].tensor : NULL; }
const char *tactica_MODEL_last_warning(const tr_context *context) { return context ? context->warning : ""; }

static tactica_status find(const tr_context *context, const char *name, int is_input, int *at) {
  NEEDS(context);
  NEEDS(name);
  const tr_io *io = is_input ? MODEL->inputs.at : MODEL->outputs.at;
  const int count = is_input ? MODEL->given : MODEL->outputs.count;
  for (*at = 0; *at < count; ++*at) if (!strcmp(io[*at].tensor.name, name)) return TACTICA_OK;
  tr_fail(TACTICA_BAD_ARGUMENT, "the model has no %s '%s'. It has", is_input ? "input" : "output", name);
  for (int i = 0; i < count; ++i) tr_fail(TACTICA_BAD_ARGUMENT, "%s%s %s", tactica_MODEL_last_error(), i ? "," : "", io[i].label);
  return tr_fail(TACTICA_BAD_ARGUMENT, "%s%s.", tactica_MODEL_last_error(), count ? "" : " none");
}

static tactica_status fill(tr_context *c) {
  NEW(c->inputs, MODEL->inputs.count);
  NEW(c->outputs, MODEL->outputs.count);
  NEW(c->values, MODEL->values.count);
  NEW(c->symbols, MODEL->symbols);
  NEW(c->known, MODEL->symbols);
  NEW(c->bindings, MODEL->segments);
  for (int i = 0; i < MODEL->given; ++i) {
    const tactica_shape *shape = &MODEL->inputs.at[i].tensor.shape;
    c->inputs[i].given.shape = *shape, c->inputs[i].has_shape = shape->rank >= 0;
    for (int axis = 0; axis < shape->rank; ++axis) c->inputs[i].has_shape &= shape->dims[axis] >= 0;
  }
  EACH(i, MODEL->values) {
    const tr_value *value = &MODEL->values.at[i];
    if (value->constant < 0) continue;
    c->values[i].address = c->engine->constants + value->constant, c->values[i].shape.rank = value->shape.count;
    EACH(axis, value->shape) c->values[i].shape.dims[axis] = value->shape.at[axis].constant;
    TRY(tr_bytes(&c->values[i].shape, value->itemsize, &c->values[i].bytes));
  }
  RETURN_ON_DEVICE(c, tr_open_queue(c));
}

tactica_status tactica_MODEL_create_context(tr_engine *engine, tr_context **context) {
  NEEDS(context);
  *context = NULL;
  NEEDS(engine);
  tr_context *c;
  NEW(c, 0);
  c->engine = engine;
  const tactica_status status = fill(c);
  if (status) tactica_MODEL_destroy_context(c);
  else *context = c;
  return status;
}

void tactica_MODEL_destroy_context(tr_context *c) {
  if (!c) return;
  int token = 0;
  tr_enter(c->engine->device, &token);
  if (c->queue) tr_close_queue(c->queue);
  tr_forget_bindings(c);
  for (tr_lease *lease = c->pool; lease; lease = lease->next) lease->users = 0;
  tr_trim_pool(c);
  tr_free(c->arena);
  tr_free(c->state.address);
  tr_leave(token);
  if (c->inputs) EACH(i, MODEL->inputs) free(c->inputs[i].host_copy);
  void *parts[] = {c->inputs, c->outputs, c->values, c->symbols, c->known, c->bindings, c};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; ++i) free(parts[i]);
}

tactica_status tactica_MODEL_set_input_shape(tr_context *c, const char *name, const tactica_shape *shape) {
  int at;
  TRY(find(c, name, 1, &at));
  NEEDS(shape);
  const char *label = MODEL->inputs.at[at].label;
  const tactica_shape *declared = &MODEL->inputs.at[at].tensor.shape;
  if (shape->rank < 0 || shape->rank > TACTICA_MAX_RANK)
    return tr_fail(TACTICA_BAD_SHAPE, "input %s has %d dims, but a tensor has from 0 to %d.", label, shape->rank, TACTICA_MAX_RANK);
  if (declared->rank >= 0 && shape->rank != declared->rank)
    return tr_fail(TACTICA_BAD_SHAPE, "input %s has %d dims (%s), but the model takes %d (%s).", label, shape->rank, tr_format_shape(shape).text,
                   declared->rank, tr_format_shape(declared).text);
  for (int axis = 0; axis < shape->rank; ++axis) {
    const int64_t actual = shape->dims[axis], fixed = declared->rank < 0 ? -1 : declared->dims[axis];
    if (actual < 0) return tr_fail(TACTICA_BAD_SHAPE, "input %s cannot have size %" PRId64 " on axis %d.", label, actual, axis);
    if (fixed >= 0 && actual != fixed)
      return tr_fail(TACTICA_BAD_SHAPE, "input %s is %s, but the model takes %s: axis %d must be %" PRId64 ", not %" PRId64 ".", label,
                     tr_format_shape(shape).text, tr_format_shape(declared).text, axis, fixed, actual);
  }
  c->inputs[at].given.shape = *shape, c->inputs[at].has_shape = 1, c->is_checked = 0;
  return TACTICA_OK;
}

static tactica_status check_memory(const tr_io *io, const void *address, size_t bytes) {
  const int alignment = tr_on_gpu && !io->tensor.on_host ? GPU_ALIGNMENT : io->tensor.itemsize;
  if ((uintptr_t)address % alignment) return tr_fail(TACTICA_BAD_ARGUMENT, "the address of %s must be a multiple of %d.", io->label, alignment);
  if (bytes > (size_t)MOST_BYTES) return tr_fail(TACTICA_BAD_ARGUMENT, "the memory of %s cannot have %zu bytes.", io->label, bytes);
  return TACTICA_OK;
}

tactica_status tactica_MODEL_set_input_address(tr_context *c, const char *name, const void *address, size_t bytes) {
  int at;
  TRY(find(c, name, 1, &at));
  TRY(check_memory(&MODEL->inputs.at[at], address, bytes));
  tr_array given = {(uintptr_t)address, address ? (int64_t)bytes : 0, c->pool, c->inputs[at].given.shape};
  // An earlier result may come back as an input. Its memory must then not serve another tensor.
  while (given.lease && given.address - given.lease->address >= (uintptr_t)given.lease->bytes) given.lease = given.lease->next;
  tr_assign(&c->inputs[at].given, &given);
  c->is_checked = 0;
  return TACTICA_OK;
}

tactica_status tactica_MODEL_set_output_address(tr_context *c, const char *name, void *address, size_t bytes) {
  int at;
  TRY(find(c, name, 0, &at));
  TRY(check_memory(&MODEL->outputs.at[at], address, bytes));
  c->outputs[at].address = (uintptr_t)address, c->outputs[at].room = address ? (int64_t)bytes : 0, c->is_checked = 0;
  return TACTICA_OK;
}

tactica_status tactica_MODEL_output_shape(tr_context *c, const char *name, tactica_shape *shape) {
  int at;
  const tr_plan *plan;
  TRY(find(c, name, 0, &at));
  NEEDS(shape);
  TRY(tr_infer(c, &plan));
  const tr_value *value = &MODEL->values.at[plan->body.outputs.at[at]];
  shape->rank = value->shape.count;
  EACH(axis, value->shape) {
    shape->dims[axis] = -1;
    if (tr_is_known(c, value->shape.at[axis].formula)) TRY(tr_evaluate_dim(c, &value->shape.at[axis], &shape->dims[axis]));
  }
  return TACTICA_OK;
}

// Ends the work that tr_begin began, and gives the first failure.
static tactica_status finish(tr_context *c, tactica_status status) {
  const tactica_status ended = tr_end(c->queue);
  return ended ? ended : status;
}

static tactica_status enqueue(tr_context *c, void *stream) {
  c->has_results = c->has_launched = 0;
  TRY(tr_check_faults(c));
  TRY(tr_begin(c->queue, stream));
  const tactica_status status = finish(c, tr_run(c));
  c->has_results = !status;
  if (status && c->has_launched) {  // No work is left in flight, and no fault for the next run to be blamed for.
    c->state.is_spoiled |= c->plan->overwrites_state;
    TRY(tr_wait(c->queue));
  }
  if (status || !tr_on_gpu) TRY(tr_check_faults(c));
  return status;
}

tactica_status tactica_MODEL_enqueue(tr_context *context, void *stream) {
  NEEDS(context);
  RETURN_ON_DEVICE(context, enqueue(context, stream));
}

static tactica_status synchronize(tr_context *c) {
  TRY(tr_wait(c->queue));
  return tr_check_faults(c);
}

tactica_status tactica_MODEL_synchronize(tr_context *context) {
  NEEDS(context);
  RETURN_ON_DEVICE(context, synchronize(context));
}

static tactica_status find_result(const tr_context *c, const char *name, const tr_array **result) {
  int at;
  TRY(find(c, name, 0, &at));
  *result = &c->outputs[at].result;
  return c->has_results ? TACTICA_OK : tr_fail(TACTICA_BAD_ARGUMENT, "there are no results: nothing was enqueued, or the latest run failed.");
}

tactica_status tactica_MODEL_result(tr_context *c, const char *name, tactica_shape *shape, const void **address) {
  const tr_array *result;
  TRY(find_result(c, name, &result));
  if (shape) *shape = result->shape;
  if (address) *address = (const void *)result->address;
  return TACTICA_OK;
}

static tactica_status upload(tr_context *c, tr_array *given, const void *source, int64_t bytes) {
  TRY(tr_temporary(c, bytes, given));
  TRY(tr_begin(c->queue, tr_own_stream(c->queue)));
  TRY(finish(c, tr_to_device(c->queue, given->address, source, bytes)));
  return tr_wait(c->queue);  // The source may be pinned, and so be read later.
}

tactica_status tactica_MODEL_upload(tr_context *c, const char *name, const void *source, size_t bytes) {
  int at;
  TRY(find(c, name, 1, &at));
  if (bytes) NEEDS(source);
  TRY(check_memory(&MODEL->inputs.at[at], NULL, bytes));
  tr_input *input = &c->inputs[at];
  c->is_checked = 0;
  if (!MODEL->inputs.at[at].read) RETURN_ON_DEVICE(c, upload(c, &input->given, source, bytes));
  char *copy;
  NEW(copy, (int64_t)bytes);
  if (bytes) memcpy(copy, source, bytes);
  tr_release(&input->given);
  free(input->host_copy);
  input->host_copy = copy, input->given.address = (uintptr_t)copy, input->given.bytes = bytes;
  return TACTICA_OK;
}

static tactica_status download(tr_context *c, void *target, const tr_array *result) {
  TRY(tr_begin(c->queue, tr_own_stream(c->queue)));
  TRY(finish(c, tr_to_host(c->queue, target, result->address, result->bytes)));
  return tr_check_faults(c);
}

tactica_status tactica_MODEL_download(tr_context *c, const char *name, void *target, size_t bytes) {
  const tr_array *result;
  TRY(find_result(c, name, &result));
  if (result->bytes) NEEDS(target);
  if ((size_t)result->bytes > bytes)
    return tr_fail(TACTICA_BAD_ARGUMENT, "output '%s' takes %" PRId64 " bytes, but the target has %zu.", name, result->bytes, bytes);
  RETURN_ON_DEVICE(c, download(c, target, result));
}

tactica_status tactica_MODEL_reset(tr_context *context) {
  NEEDS(context);
  context->state.is_begun = 0;
  return TACTICA_OK;
}
