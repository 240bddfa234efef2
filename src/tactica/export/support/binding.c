// A segment at one shape: its constraints checked, its tactics chosen and its memory laid out.
#include "runtime.h"

#define MAX_BINDINGS 64  // Of each segment.
#define MAX_PER_SHAPE_BYTES (256 << 20)
#define NOTICEABLE_FLOPS 10000000

static void destroy(tr_binding *b) {
  tr_free_calls(b);
  if (b->per_shape) --b->per_shape->users;
  void *parts[] = {b->key, b->offsets, b->per_shape_offsets, b->sizes, b->tactics, b->addresses, b->pointed_at, b->calls, b};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; ++i) free(parts[i]);
}

static void destroy_from(tr_binding **link) {
  for (tr_binding *b; (b = *link); destroy(b)) *link = b->next;
}

void tr_forget_bindings(tr_context *c) {
  for (int i = 0; c->bindings && i < MODEL->segments; ++i) destroy_from(&c->bindings[i]);
}

tactica_status tr_check_constraints(tr_context *c, tr_constraints constraints, const tr_size *sizes) {
  EACH(i, constraints) {
    const tr_constraint *need = &constraints.at[i];
    if (!sizes[need->condition]) return c->assumed_too_much = need->is_assumed, tr_unmet(c, need->message, sizes);
  }
  return TACTICA_OK;
}

static tactica_status choose(tr_context *c, const tr_step *step, const tr_size *sizes, const tr_tactic **chosen) {
  const char *refused = NULL;
  EACH(i, step->tactics) {
    const tr_tactic *tactic = *chosen = step->tactics.at[i];
    const char *refusal = NULL;
    int holds = 1;
    EACH(j, tactic->guard) holds &= sizes[tactic->guard.at[j]] != 0;
    EACH(j, tactic->launches) if (holds && !refusal) TRY(tr_examine(c, &tactic->launches.at[j], sizes, &refusal));
    if (refusal) refused = refusal;
    if (!holds || refusal) continue;
    if (refused)
      snprintf(c->warning, sizeof c->warning, "A tactic cannot run %s at this shape: %s. The next is taken.", step->node, refused);
    else if (tactic->is_generic && i && sizes[step->flops] > NOTICEABLE_FLOPS)
      snprintf(c->warning, sizeof c->warning, "At this shape, %s runs on its generic kernel, which is slow.", step->node);
    return TACTICA_OK;
  }
  c->assumed_too_much = !refused;
  return tr_fail(TACTICA_BAD_SHAPE, "%s cannot run at this shape: %s. Use smaller shapes, or build with a profile that is tuned for these.",
                 step->node, refused ? refused : "its indices do not fit in 32 bits");
}

// The arena's offsets are those of the lifetimes, and then those of each step's scratch.
static tactica_status lay_out(tr_context *c, const tr_segment *segment, tr_binding *b, tr_span *spans) {
  int count = 0;
  EACH(i, segment->lifetimes) {
    const tr_lifetime *life = &segment->lifetimes.at[i];
    spans[count++] = (tr_span){.bytes = tr_clamp(b->sizes[life->bytes]), life->first + segment->shape_steps, life->last + segment->shape_steps};
  }
  EACH(i, segment->steps) EACH(j, b->tactics[i]->scratch) spans[count++] = (tr_span){.bytes = tr_clamp(b->sizes[b->tactics[i]->scratch.at[j]]), i, i};
  TRY(tr_place(spans, count, b->offsets, &b->arena_bytes));
  if (!segment->per_shape.count) return TACTICA_OK;
  int64_t bytes;
  EACH(i, segment->per_shape) spans[i] = (tr_span){.bytes = tr_clamp(b->sizes[segment->per_shape.at[i]])};
  TRY(tr_place(spans, segment->per_shape.count, b->per_shape_offsets, &bytes));
  return tr_borrow(c, bytes, &b->per_shape);
}

static tactica_status fill(tr_context *c, const tr_segment *segment, tr_binding *b) {
  const tr_ints symbols = segment->formula->symbols;
  NEW(b->key, symbols.count);
  EACH(i, symbols) b->key[i] = c->symbols[symbols.at[i]];
  TRY(tr_evaluate(c, segment->formula, &b->sizes));
  TRY(tr_check_constraints(c, segment->constraints, b->sizes));
  int slots = 0, scratch = 0, calls = 0;
  NEW(b->tactics, segment->steps.count);
  EACH(i, segment->steps) {
    TRY(choose(c, &segment->steps.at[i], b->sizes, &b->tactics[i]));
    slots += segment->steps.at[i].slots.count, scratch += b->tactics[i]->scratch.count, calls += b->tactics[i]->launches.count;
  }
  NEW(b->offsets, segment->lifetimes.count + scratch);
  NEW(b->per_shape_offsets, segment->per_shape.count);
  NEW(b->addresses, slots + scratch);
  NEW(b->pointed_at, 1 + segment->reads.count + segment->results.count);
  NEW(b->calls, calls);
  const uintptr_t *addresses = b->addresses;
  int wave = 0;
  EACH(i, segment->steps) {
    EACH(j, b->tactics[i]->launches) {
      wave += j || !segment->steps.at[i].overlaps;
      b->calls[b->call_count++] = (tr_call){&b->tactics[i]->launches.at[j], addresses, 1, wave, NULL};
    }
    addresses += segment->steps.at[i].slots.count + b->tactics[i]->scratch.count;
    if (i < segment->shape_steps) b->shape_calls = b->call_count;
  }
  tr_span *spans;
  NEW(spans, segment->lifetimes.count + scratch + segment->per_shape.count);
  const tactica_status status = lay_out(c, segment, b, spans);
  free(spans);
  return status;
}

static tactica_status bind(tr_context *c, const tr_segment *segment, tr_binding **found) {
  const tr_ints symbols = segment->formula->symbols;
  tr_binding **const head = &c->bindings[segment->number], **link = head, *b;
  int64_t held = 0;
  for (int count = 1; (b = *link); link = &b->next, ++count) {
    int same = 1;
    EACH(i, symbols) same &= b->key[i] == c->symbols[symbols.at[i]];
    if (same) {
      *link = b->next;
      break;
    }
    if (count == MAX_BINDINGS || (held += b->per_shape ? b->per_shape->bytes : 0) > MAX_PER_SHAPE_BYTES) {
      destroy_from(link);
      b = NULL;
      break;
    }
  }
  if (!b) {
    NEW(b, 0);
    const tactica_status status = fill(c, segment, b);
    if (status) return destroy(b), status;
  }
  b->next = *head, *found = *head = b;
  return TACTICA_OK;
}

tactica_status tr_place_result(tr_context *c, const tr_result *result, const tr_size *sizes) {
  tr_array *array = &c->values[result->value];
  int64_t bytes;
  array->shape.rank = result->shape.count;
  EACH(axis, result->shape) array->shape.dims[axis] = tr_clamp(sizes[result->shape.at[axis]]);
  TRY(tr_bytes(&array->shape, MODEL->values.at[result->value].itemsize, &bytes));
  if (result->output < 0 || !c->outputs[result->output].address) return tr_temporary(c, bytes, array);
  tr_release(array);
  array->address = c->outputs[result->output].address, array->bytes = bytes;
  return tr_check_room(c, result->output, array);
}

static uintptr_t address_of(const tr_context *c, const tr_binding *b, const tr_slot *slot) {
  switch (slot->kind) {
    case TR_ARENA: return c->arena + b->offsets[slot->at];
    case TR_PER_SHAPE: return b->per_shape->address + b->per_shape_offsets[slot->at];
    case TR_CONSTANT: return c->engine->constants + slot->at;
    case TR_STAGED: return c->staged + slot->at;
    default: return c->values[slot->at].address;
  }
}

// Stores an address, and says whether that is a change.
static int update(uintptr_t **cursor, uintptr_t address) {
  const int changed = **cursor != address;
  *(*cursor)++ = address;
  return changed;
}

static void point(const tr_context *c, const tr_segment *segment, tr_binding *b) {
  uintptr_t *cursor = b->pointed_at;
  int changed = update(&cursor, c->arena);
  EACH(i, segment->reads) changed |= update(&cursor, c->values[segment->reads.at[i]].address);
  EACH(i, segment->results) changed |= update(&cursor, c->values[segment->results.at[i].value].address);
  if (!changed) return;
  cursor = b->addresses;
  int scratch = segment->lifetimes.count, call = 0;
  EACH(i, segment->steps) {
    int moved = 0;
    EACH(j, segment->steps.at[i].slots) moved |= update(&cursor, address_of(c, b, &segment->steps.at[i].slots.at[j]));
    EACH(j, b->tactics[i]->scratch) moved |= update(&cursor, c->arena + b->offsets[scratch++]);
    EACH(j, b->tactics[i]->launches) b->calls[call++].moved |= moved;
  }
}

tactica_status tr_run_segment(tr_context *c, const tr_segment *segment) {
  tr_binding *b = NULL;
  TRY(bind(c, segment, &b));
  TRY(tr_grow_arena(c, b->arena_bytes));
  EACH(i, segment->results) TRY(tr_place_result(c, &segment->results.at[i], b->sizes));
  point(c, segment, b);
  c->has_launched = 1;
  const tactica_status status = tr_launch_calls(c, b);
  if (status) destroy_from(&c->bindings[segment->number]);  // It may be half prepared.
  else b->runs += b->runs < 2;
  return status;
}
