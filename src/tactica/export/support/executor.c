// Picks the plan for a call, and walks its tree of segments.
#include "runtime.h"

static int64_t element_count(const tactica_shape *shape) {
  int64_t count = 0;
  tr_bytes(shape, 1, &count);
  return count;
}

static tactica_status check_input(const tr_context *c, int at) {
  const tr_io *io = &MODEL->inputs.at[at];
  const tr_array *given = &c->inputs[at].given;
  int64_t bytes;
  TRY(tr_bytes(&given->shape, io->tensor.itemsize, &bytes));
  if (bytes && !given->address)
    return tr_fail(TACTICA_BAD_ARGUMENT, "input %s has no address%s.", io->label, io->read ? ", and its values decide shapes" : "");
  if (bytes > given->bytes)
    return tr_fail(TACTICA_BAD_ARGUMENT, "input %s is %s in %s, which takes %" PRId64 " bytes, but its memory has %" PRId64 ".", io->label,
                   tr_format_shape(&given->shape).text, io->tensor.dtype, bytes, given->bytes);
  return TACTICA_OK;
}

// Says whether an input is outside its range, and if so leaves the reason.
static int is_outside(const tr_context *c, const tr_range *range, char *reason, size_t room) {
  const tr_io *io = &MODEL->inputs.at[range->input];
  const tr_array *given = &c->inputs[range->input].given;
  const int64_t count = range->is_value ? element_count(&given->shape) : given->shape.rank;
  if (count != range->bounds.count) {
    if (range->is_value) return snprintf(reason, room, "input %s holds %" PRId64 " values, but %s has %d", io->label, count, range->text, range->bounds.count), 1;
    return snprintf(reason, room, "input %s is %s, of another rank than %s", io->label, tr_format_shape(&given->shape).text, range->text), 1;
  }
  EACH(i, range->bounds) {
    const tr_bounds bounds = range->bounds.at[i];
    const int64_t actual = range->is_value ? io->read((const void *)given->address, i) : given->shape.dims[i];
    if (actual >= bounds.low && actual <= bounds.high) continue;
    if (range->is_value) return snprintf(reason, room, "input %s holds %" PRId64 " at position %d, outside %s", io->label, actual, i, range->text), 1;
    snprintf(reason, room, "input %s is %s, outside %s: on axis %d, %" PRId64 " is %s of %" PRId64, io->label, tr_format_shape(&given->shape).text,
             range->text, i, actual, actual < bounds.low ? "below the min" : "above the max", actual < bounds.low ? bounds.low : bounds.high);
    return 1;
  }
  return 0;
}

static tactica_status take_symbols(tr_context *c, const tr_plan *plan) {
  memset(c->known, 0, MODEL->symbols);
  EACH(i, plan->origins) {
    const tr_origin *origin = &plan->origins.at[i];
    const tr_io *io = &MODEL->inputs.at[origin->input];
    const tr_array *given = &c->inputs[origin->input].given;
    if (origin->is_value && origin->position >= element_count(&given->shape))
      return tr_fail(TACTICA_BAD_SHAPE, "input %s decides shapes, and needs at least %d values.", io->label, origin->position + 1);
    tr_set_symbol(c, origin->symbol, origin->is_value ? io->read((const void *)given->address, origin->position) : given->shape.dims[origin->position]);
  }
  return TACTICA_OK;
}

static int misses_profile(const tr_context *c, const tr_plan *plan, char *reason, size_t room) {
  EACH(i, plan->profile) if (is_outside(c, &plan->profile.at[i], reason, room)) return 1;
  return 0;
}

// Finds the first profile that holds the call.
static tactica_status first_plan(tr_context *c, const tr_plan **plan) {
  for (int i = 0; i < MODEL->given; ++i) {
    if (!c->inputs[i].has_shape) return tr_fail(TACTICA_BAD_SHAPE, "the shape of input %s is missing.", MODEL->inputs.at[i].label);
    if (MODEL->inputs.at[i].read) TRY(check_input(c, i));
  }
  TRY(tr_begin_state(c));
  char reasons[3072], reason[1024];
  size_t used = 0;
  int profiles = 0;
  EACH(i, MODEL->plans) {
    if ((*plan = &MODEL->plans.at[i])->is_general) continue;
    if (!misses_profile(c, *plan, reason, sizeof reason)) return TACTICA_OK;
    if (used < sizeof reasons) used += snprintf(reasons + used, sizeof reasons - used, "%sprofile %d: %s", i ? "; " : "", profiles, reason);
    ++profiles;
  }
  return tr_fail(TACTICA_BAD_SHAPE, "%s. Resize the input, or build again with a wider profile.", profiles > 1 ? reasons : reason);
}

// Tries the profile's plans until one holds. An attempt may find midway that its plan assumed too much.
static tactica_status try_plans(tr_context *c, const tr_plan **plan, tactica_status (*attempt)(tr_context *, const tr_plan *)) {
  TRY(first_plan(c, plan));
  char first_reason[4096];
  for (;; ++*plan) {
    c->assumed_too_much = 0;
    TRY(take_symbols(c, *plan));
    const tactica_status status = attempt(c, *plan);
    if (!c->assumed_too_much) return status;
    if (!(*plan)->is_general) snprintf(first_reason, sizeof first_reason, "%s", tactica_MODEL_last_error());
    const tr_plan *next = *plan + 1;
    if (next == MODEL->plans.at + MODEL->plans.count || !next->is_general || misses_profile(c, next, NULL, 0)) return tr_fail(status, "%s", first_reason);
  }
}

// Follows a block as far as the shapes alone decide, and raises what a run would.
static tactica_status infer_block(tr_context *c, const tr_block *block) {
  EACH(i, block->items) {
    const tr_item *item = &block->items.at[i];
    if (item->segment && item->segment->constraints.count && tr_is_known(c, item->segment->formula)) {
      tr_size *sizes = NULL;
      tactica_status status = tr_evaluate(c, item->segment->formula, &sizes);
      if (!status) status = tr_check_constraints(c, item->segment->constraints, sizes);
      free(sizes);
      TRY(status);
    } else if (item->branch && tr_is_known(c, item->branch->condition.formula)) {
      int64_t value;
      TRY(tr_evaluate_dim(c, &item->branch->condition, &value));
      const tr_block *taken = value ? &item->branch->then : &item->branch->otherwise;
      TRY(infer_block(c, taken));
      EACH(j, taken->outputs) {
        const tr_value *outer = &MODEL->values.at[item->branch->outputs.at[j]], *inner = &MODEL->values.at[taken->outputs.at[j]];
        EACH(axis, outer->shape) {
          if (axis >= inner->shape.count || !tr_is_known(c, inner->shape.at[axis].formula)) continue;
          TRY(tr_evaluate_dim(c, &inner->shape.at[axis], &value));
          tr_set_symbol(c, outer->shape.at[axis].symbol, value);
        }
      }
    }
  }
  return TACTICA_OK;
}

static tactica_status infer_plan(tr_context *c, const tr_plan *plan) { return infer_block(c, &plan->body); }

// Gives the plan that a run would take, and the symbols that are known before it their values.
tactica_status tr_infer(tr_context *c, const tr_plan **plan) { return try_plans(c, plan, infer_plan); }

// Lets a value stand for an array, whose shape gives the value's symbols theirs.
static void adopt(tr_context *c, int number, const tr_array *array) {
  const tr_value *value = &MODEL->values.at[number];
  tr_assign(&c->values[number], array);
  EACH(axis, value->shape) if (axis < array->shape.rank) tr_set_symbol(c, value->shape.at[axis].symbol, array->shape.dims[axis]);
}

static tactica_status read_sizes(tr_context *c, const tr_read_sizes *read) {
  const tr_array *source = &c->values[read->source];
  char *copy;
  NEW(copy, source->bytes);
  tactica_status status = tr_to_host(c->queue, copy, source->address, source->bytes);
  if (!status) status = tr_check_faults(c);  // Sizes that come from a fault could be vast, or keep a loop from ending.
  if (!status) EACH(i, read->symbols) tr_set_symbol(c, read->symbols.at[i], read->read(copy, i));
  free(copy);
  return status;
}

// An output is copied, since the caller's memory may have room for no more.
static tactica_status trim(tr_context *c, const tr_array *padded, const tr_result *result, const tr_size *sizes) {
  tr_array *array = &c->values[result->value];
  if (result->output >= 0) {
    TRY(tr_place_result(c, result, sizes));
    return tr_copy(c->queue, array->address, padded->address, array->bytes);
  }
  tr_assign(array, padded);
  EACH(axis, result->shape) array->shape.dims[axis] = tr_clamp(sizes[result->shape.at[axis]]);
  return tr_bytes(&array->shape, MODEL->values.at[result->value].itemsize, &array->bytes);
}

static tactica_status read_counts(tr_context *c, const tr_read_counts *counts) {
  TRY(read_sizes(c, counts->read));
  tr_size *sizes = NULL;
  tactica_status status = tr_evaluate(c, counts->formula, &sizes);
  if (!status) status = tr_check_constraints(c, counts->constraints, sizes);
  EACH(i, counts->trimmed) if (!status) status = trim(c, &c->values[counts->padded.at[i]], &counts->trimmed.at[i], sizes);
  free(sizes);
  return status;
}

// Adds a row to a loop's scan output. It is copied at once, so that the next trip reuses its memory.
static tactica_status stack_row(tr_context *c, tr_array *stack, const tr_array *row, int64_t rows, const tr_value *described) {
  const size_t dims = row->shape.rank * sizeof(int64_t);
  if (rows && memcmp(stack->shape.dims + 1, row->shape.dims, dims)) {
    tactica_shape before = {.rank = row->shape.rank};
    memcpy(before.dims, stack->shape.dims + 1, dims);
    return tr_fail(TACTICA_BAD_SHAPE, "a loop stacks %s, whose shape must be the same on every trip, but it was %s and then %s.",
                   described->label, tr_format_shape(&before).text, tr_format_shape(&row->shape).text);
  }
  const int64_t filled = stack->bytes;
  if (!rows || filled + row->bytes > stack->lease->bytes) {
    tr_array grown = {0};
    TRY(tr_temporary(c, filled + row->bytes, &grown));
    const tactica_status status = tr_copy(c->queue, grown.address, stack->address, filled);
    tr_release(stack);
    *stack = grown;
    TRY(status);
  }
  stack->bytes = filled + row->bytes, stack->shape.rank = row->shape.rank + 1, stack->shape.dims[0] = rows + 1;
  memcpy(stack->shape.dims + 1, row->shape.dims, dims);
  return tr_copy(c->queue, stack->address + filled, row->address, row->bytes);
}

static tactica_status empty_stack(tr_context *c, tr_array *stack, const tr_value *described) {
  int64_t bytes;
  stack->shape.rank = described->shape.count;
  EACH(axis, described->shape) if (described->shape.at[axis].from_inputs) TRY(tr_evaluate_dim(c, &described->shape.at[axis], &stack->shape.dims[axis]));
  TRY(tr_bytes(&stack->shape, described->itemsize, &bytes));
  return tr_temporary(c, bytes, stack);
}

static tactica_status execute(tr_context *c, const tr_block *block);

// `held` has the carried arrays, and then the stacks.
static tactica_status iterate(tr_context *c, const tr_loop *loop, tr_array *held) {
  int64_t trips = 0, limit, going;
  EACH(i, loop->initial) tr_assign(&held[i], &c->values[loop->initial.at[i]]);
  TRY(tr_evaluate_dim(c, &loop->limit, &limit));
  TRY(tr_evaluate_dim(c, &loop->going_first, &going));
  for (; going && trips < limit; ++trips) {
    tr_set_symbol(c, loop->counter, trips);
    EACH(i, loop->initial) adopt(c, loop->body.inputs.at[i], &held[i]);
    TRY(execute(c, &loop->body));
    EACH(i, loop->outputs) {
      const tr_array *result = &c->values[loop->body.outputs.at[i]];
      if (i < loop->initial.count) tr_assign(&held[i], result);
      else TRY(stack_row(c, &held[i], result, trips, &MODEL->values.at[loop->outputs.at[i]]));
    }
    TRY(tr_evaluate_dim(c, &loop->going_next, &going));
  }
  tr_set_symbol(c, loop->counter, trips);
  EACH(i, loop->outputs) if (!trips && i >= loop->initial.count) TRY(empty_stack(c, &held[i], &MODEL->values.at[loop->outputs.at[i]]));
  EACH(i, loop->outputs) adopt(c, loop->outputs.at[i], &held[i]);
  return TACTICA_OK;
}

static tactica_status repeat(tr_context *c, const tr_loop *loop) {
  tr_array *held;
  NEW(held, loop->outputs.count);
  const tactica_status status = iterate(c, loop, held);
  EACH(i, loop->outputs) tr_release(&held[i]);
  free(held);
  return status;
}

static tactica_status take_branch(tr_context *c, const tr_branch *branch) {
  int64_t condition;
  TRY(tr_evaluate_dim(c, &branch->condition, &condition));
  const tr_block *taken = condition ? &branch->then : &branch->otherwise;
  TRY(execute(c, taken));
  EACH(i, branch->outputs) adopt(c, branch->outputs.at[i], &c->values[taken->outputs.at[i]]);
  return TACTICA_OK;
}

static tactica_status execute(tr_context *c, const tr_block *block) {
  EACH(i, block->items) {
    const tr_item *item = &block->items.at[i];
    if (item->segment) TRY(tr_run_segment(c, item->segment));
    else if (item->read) TRY(read_sizes(c, item->read));
    else if (item->counts) TRY(read_counts(c, item->counts));
    else TRY(item->branch ? take_branch(c, item->branch) : repeat(c, item->loop));
  }
  return TACTICA_OK;
}

tactica_status tr_check_room(const tr_context *c, int output, const tr_array *result) {
  if (result->bytes <= c->outputs[output].room) return TACTICA_OK;
  return tr_fail(TACTICA_BAD_ARGUMENT, "output %s is %s, which takes %" PRId64 " bytes, but its memory has %" PRId64 ". Give it more, or no address.",
                 MODEL->outputs.at[output].label, tr_format_shape(&result->shape).text, result->bytes, c->outputs[output].room);
}

static tactica_status check_addresses(const tr_context *c) {
  for (int i = 0; i < MODEL->given; ++i) TRY(check_input(c, i));
  EACH(i, MODEL->outputs) {
    const tr_output *output = &c->outputs[i];
    for (int j = -MODEL->given; j < i && output->room; ++j) {  // The inputs, and then the outputs before it.
      const uintptr_t start = j < 0 ? c->inputs[~j].given.address : c->outputs[j].address;
      const int64_t room = j < 0 ? c->inputs[~j].given.bytes : c->outputs[j].room;
      if (room && start < output->address + output->room && output->address < start + room)
        return tr_fail(TACTICA_BAD_ARGUMENT, "output %s overlaps %s. Give it memory of its own.", MODEL->outputs.at[i].label,
                       j < 0 ? MODEL->inputs.at[~j].label : MODEL->outputs.at[j].label);
    }
  }
  return TACTICA_OK;
}

static tactica_status place_inputs(tr_context *c) {
  EACH(i, c->plan->body.inputs) {
    const tr_array *given = &c->inputs[i].given;
    tr_array *array = &c->values[c->plan->body.inputs.at[i]];
    tr_assign(array, given);
    TRY(tr_bytes(&given->shape, MODEL->inputs.at[i].tensor.itemsize, &array->bytes));
    if (!array->address || (tr_on_gpu && MODEL->inputs.at[i].read)) {
      TRY(tr_temporary(c, array->bytes, array));
      TRY(tr_to_device(c->queue, array->address, (const void *)given->address, array->bytes));
    }
  }
  return TACTICA_OK;
}

static tactica_status deliver(tr_context *c, int at) {
  tr_output *output = &c->outputs[at];
  const tr_array *found = &c->values[c->plan->body.outputs.at[at]];
  tr_assign(&output->result, found);
  if (output->address ? output->address == found->address : found->lease != NULL) return output->address ? tr_check_room(c, at, found) : TACTICA_OK;
  if (output->address) {
    TRY(tr_check_room(c, at, found));
    tr_release(&output->result);
    output->result.address = output->address, output->result.bytes = found->bytes;
  } else {
    TRY(tr_temporary(c, found->bytes, &output->result));
  }
  return tr_copy(c->queue, output->result.address, found->address, found->bytes);
}

static tactica_status run_plan(tr_context *c, const tr_plan *plan) {
  if (plan->is_general && tr_on_gpu) strcpy(c->warning, "These inputs run on an untuned plan. Build with a profile whose opt they are.");
  if (!c->is_checked) TRY(check_addresses(c));
  c->is_checked = 1, c->plan = plan;
  EACH(i, MODEL->values) if (MODEL->values.at[i].constant < 0) tr_release(&c->values[i]);
  EACH(i, MODEL->outputs) tr_release(&c->outputs[i].result);
  TRY(place_inputs(c));
  TRY(tr_place_state(c));
  TRY(execute(c, &plan->body));
  EACH(i, MODEL->outputs) TRY(deliver(c, i));
  return tr_commit_state(c);
}

tactica_status tr_run(tr_context *c) {
  const tr_plan *plan;
  return try_plans(c, &plan, run_plan);
}
