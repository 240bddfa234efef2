// The tensors that a context keeps between calls, and how much of each is filled.
#include "runtime.h"

static tactica_shape room_of(const tr_context *c, const tr_state_tensor *tensor) {
  tactica_shape shape = {.rank = tensor->shape.count};
  EACH(axis, tensor->shape) {
    const tr_state_dim dim = tensor->shape.at[axis];
    shape.dims[axis] = dim.input < 0 ? dim.at : c->inputs[dim.input].begun.dims[dim.at];
  }
  return shape;
}

static int64_t new_tokens(const tr_context *c) { return MODEL->tokens_input < 0 ? 0 : c->inputs[MODEL->tokens_input].given.shape.dims[1]; }

// Checks a call against the state, and fills in the inputs that the state supplies.
tactica_status tr_begin_state(tr_context *c) {
  if (!MODEL->state.count) return TACTICA_OK;
  if (!c->state.is_begun) {
    c->state.is_spoiled = 0, c->state.tokens = 0;
    EACH(i, MODEL->inputs) c->inputs[i].begun = c->inputs[i].given.shape, c->inputs[i].length = 0;
  }
  if (c->state.is_spoiled) return tr_fail(TACTICA_NEEDS_RESET, "an earlier call failed after it had written the state. Call reset, and start again.");
  EACH(i, MODEL->state) {
    const tr_state_tensor *tensor = &MODEL->state.at[i];
    EACH(axis, tensor->shape) {
      const tr_state_dim dim = tensor->shape.at[axis];
      if (dim.input < 0) continue;
      const int64_t given = c->inputs[dim.input].given.shape.dims[dim.at], begun = c->inputs[dim.input].begun.dims[dim.at];
      if (given != begun)
        return tr_fail(TACTICA_BAD_SHAPE, "input %s has size %" PRId64 " on axis %" PRId64 ", but the state was begun with %" PRId64
                       ". Keep that size, or call reset first.", MODEL->inputs.at[dim.input].label, given, dim.at, begun);
    }
    if (tensor->input < 0) continue;
    tr_input *leader = &c->inputs[tensor->input];
    leader->given.shape = room_of(c, tensor);
    if (tensor->axis >= 0) leader->given.shape.dims[tensor->axis] = leader->length;
  }
  if (MODEL->capacity && new_tokens(c) > MODEL->capacity - c->state.tokens)
    return tr_fail(TACTICA_BAD_SHAPE, "the state holds %" PRId64 " tokens, and %" PRId64 " more would pass its capacity of %" PRId64
                   ". Call reset, or build with a larger capacity.", c->state.tokens, new_tokens(c), MODEL->capacity);
  // GroupQueryAttention would take a short mask, and write over the cache.
  const int64_t covered = MODEL->mask_input < 0 ? INT64_MAX : c->inputs[MODEL->mask_input].given.shape.dims[1];
  if (covered - c->state.tokens < new_tokens(c))
    return tr_fail(TACTICA_BAD_SHAPE, "input %s covers %" PRId64 " tokens, but the state holds %" PRId64 " and the call adds %" PRId64
                   ". Let it cover them all, or call reset to start a new sequence.", MODEL->inputs.at[MODEL->mask_input].label, covered, c->state.tokens, new_tokens(c));
  if (MODEL->switch_input >= 0) c->inputs[MODEL->switch_input].given = (tr_array){(uintptr_t)&c->state.is_begun, 8, NULL, {1, {1}}};
  return TACTICA_OK;
}

tactica_status tr_place_state(tr_context *c) {
  if (!MODEL->state.count) return TACTICA_OK;
  int64_t total = 0;
  EACH(i, MODEL->state) {
    tr_array *array = &c->values[c->plan->state.at[i].value];
    array->shape = room_of(c, &MODEL->state.at[i]), array->address = total;
    TRY(tr_bytes(&array->shape, MODEL->state.at[i].itemsize, &array->bytes));
    total = tr_clamp((tr_size)total + tr_aligned(array->bytes));
  }
  if (!c->state.address || total != c->state.bytes) {
    TRY(tr_wait(c->queue));
    tr_free(c->state.address);
    c->state.address = 0;
    TRY(tr_allocate(total, &c->state.address));
    c->state.bytes = total;
  }
  EACH(i, MODEL->state) c->values[c->plan->state.at[i].value].address += c->state.address;
  // It is zeroed, since a masked row of V is still multiplied, by a weight of 0.
  return c->state.is_begun ? TACTICA_OK : tr_clear(c->queue, c->state.address, total);
}

tactica_status tr_commit_state(tr_context *c) {
  EACH(i, MODEL->state) if (MODEL->state.at[i].input >= 0) TRY(tr_evaluate_dim(c, &c->plan->state.at[i].length, &c->inputs[MODEL->state.at[i].input].length));
  c->state.is_begun = 1, c->state.tokens += new_tokens(c);
  return TACTICA_OK;
}
