// Shares one arena among tensors whose lives do not overlap, and lends memory for those that outlive a segment.
#include "runtime.h"

int64_t tr_aligned(int64_t bytes) { return bytes > MOST_BYTES ? bytes : (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static int larger_first(const void *left, const void *right) {
  const tr_span *a = left, *b = right;
  return a->bytes != b->bytes ? (a->bytes < b->bytes) - (a->bytes > b->bytes) : a->index - b->index;
}

// The largest go first, each into the lowest gap among those that are alive with it. It reorders the spans.
tactica_status tr_place(tr_span *spans, int count, int64_t *offsets, int64_t *total) {
  for (int i = 0; i < count; ++i) {
    if (spans[i].bytes < 0) return tr_fail(TACTICA_BAD_SHAPE, "these inputs give a tensor a negative size.");
    spans[i].index = i, spans[i].bytes = tr_aligned(spans[i].bytes);
  }
  qsort(spans, count, sizeof *spans, larger_first);
  *total = 0;
  for (int placed = 0; placed < count; ++placed) {  // Those that are placed are kept in the order of their offsets.
    tr_span span = spans[placed];
    span.offset = 0;
    for (const tr_span *other = spans; other < spans + placed; ++other) {
      if (other->first > span.last || span.first > other->last) continue;
      if (span.bytes <= other->offset - span.offset) break;
      if (other->offset + other->bytes > span.offset) span.offset = other->offset + other->bytes;
    }
    const int64_t end = tr_clamp((tr_size)span.offset + span.bytes);
    if (end > *total) *total = end;
    if (end > MOST_BYTES) break;  // No device has that much, as allocating it will say.
    int at = placed;
    for (; at && spans[at - 1].offset > span.offset; --at) spans[at] = spans[at - 1];
    spans[at] = span, offsets[span.index] = span.offset;
  }
  return TACTICA_OK;
}

// No work may be in flight.
void tr_trim_pool(tr_context *c) {
  for (tr_lease **link = &c->pool, *lease; (lease = *link);) {
    if (lease->users) {
      link = &lease->next;
      continue;
    }
    *link = lease->next;
    tr_free(lease->address);
    free(lease);
  }
}

static tactica_status allocate(tr_context *c, int64_t bytes, uintptr_t *address) {
  const tactica_status status = tr_allocate(bytes, address);
  if (status != TACTICA_OUT_OF_MEMORY) return status;
  TRY(tr_wait(c->queue));
  tr_trim_pool(c);
  return tr_allocate(bytes, address);
}

// The first that is free is taken, so that a run like the last gets the same addresses.
tactica_status tr_borrow(tr_context *c, int64_t bytes, tr_lease **lease) {
  int64_t room = bytes > MOST_BYTES ? bytes : ALIGNMENT;
  while (room < bytes) room *= 2;
  tr_lease *found = c->pool;
  while (found && (found->users || found->bytes != room)) found = found->next;
  if (!found) {
    uintptr_t address;
    TRY(allocate(c, room, &address));
    if (!(found = malloc(sizeof *found))) return tr_free(address), tr_no_host_memory(sizeof *found);
    *found = (tr_lease){address, room, 0, NULL};
    tr_lease **link = &c->pool;
    while (*link) link = &(*link)->next;
    *link = found;
  }
  found->users = 1, *lease = found;
  return TACTICA_OK;
}

// Gives an array new memory, and leaves its shape.
tactica_status tr_temporary(tr_context *c, int64_t bytes, tr_array *array) {
  tr_release(array);
  TRY(tr_borrow(c, bytes, &array->lease));
  array->address = array->lease->address, array->bytes = bytes;
  return TACTICA_OK;
}

tactica_status tr_grow_arena(tr_context *c, int64_t bytes) {
  if (c->arena && bytes <= c->arena_bytes) return TACTICA_OK;
  TRY(tr_wait(c->queue));
  tr_free(c->arena);  // The old one goes first, so that the two need not both fit.
  c->arena = 0;
  TRY(allocate(c, bytes, &c->arena));
  c->arena_bytes = bytes;
  return TACTICA_OK;
}

void tr_release(tr_array *array) {
  if (array->lease) --array->lease->users;
  array->lease = NULL, array->address = 0, array->bytes = 0;
}

void tr_assign(tr_array *target, const tr_array *source) {
  if (source->lease) ++source->lease->users;
  if (target->lease) --target->lease->users;
  *target = *source;
}
