// What the files of the support library share.
#pragma once

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"

#define MODEL (&tr_the_model)
#define MAX_REPORTED_SUBJECTS 7
#define ALIGNMENT 256
#define MOST_BYTES ((int64_t)1 << 46)
#define TRY(call) do { tactica_status failed_ = (call); if (failed_) return failed_; } while (0)
#define EACH(i, list) for (int i = 0; i < (list).count; ++i)
// Allocates zeroed elements on the host, or returns from the function.
#define NEW(pointer, n) do { if (!((pointer) = calloc((size_t)(n) + 1, sizeof *(pointer)))) return tr_no_host_memory((n) * (int64_t)sizeof *(pointer)); } while (0)

typedef tactica_MODEL_engine tr_engine;
typedef tactica_MODEL_context tr_context;
typedef struct tr_device tr_device;
typedef struct tr_queue tr_queue;

// Memory of the context's pool. Its work runs in order, so a block with no users may be used again at once.
typedef struct tr_lease { uintptr_t address; int64_t bytes; int users; struct tr_lease *next; } tr_lease;
typedef struct { uintptr_t address; int64_t bytes; tr_lease *lease; tactica_shape shape; } tr_array;

// A launch at one shape. `moved` says that its addresses have changed since it last ran. Neighbours of one
// `wave` may run side by side.
typedef struct { const tr_launch *launch; const uintptr_t *addresses; int moved, wave; void *prepared; } tr_call;

// A segment at one shape: its tactics chosen and its memory laid out.
typedef struct tr_binding {
  struct tr_binding *next;
  int64_t *key, *offsets, *per_shape_offsets, arena_bytes;
  tr_size *sizes;
  const tr_tactic **tactics;
  tr_lease *per_shape;
  uintptr_t *addresses, *pointed_at;  // Those of each step's slots, and those from which they were worked out.
  tr_call *calls;
  int call_count, shape_calls, runs;
  void *graph;
} tr_binding;

typedef struct {
  tr_array given;  // Its bytes are the room that the caller gave.
  int has_shape;
  tactica_shape begun;  // Its shape when the state was begun.
  int64_t length;       // Of a state tensor.
  void *host_copy;
} tr_input;

typedef struct { uintptr_t address; int64_t room; tr_array result; } tr_output;

struct tactica_MODEL_engine { tr_device *device; uintptr_t constants; };

struct tactica_MODEL_context {
  tr_engine *engine;
  tr_queue *queue;
  // 1 + the number of the node whose index was out of range, and whether float16 overflowed. The first may instead be
  // -1 - the number of a broken constraint, whose sizes then follow as int64.
  volatile int *flag;
  const tr_plan *plan;  // That of the latest run, which gives the flag's numbers their meaning.
  tr_input *inputs;
  tr_output *outputs;
  tr_array *values;
  int64_t *symbols;
  char *known;
  tr_binding **bindings;  // By segment, the latest first.
  tr_lease *pool;
  uintptr_t arena, staged;
  int64_t arena_bytes;
  int is_checked, has_results, has_launched;
  int assumed_too_much;  // Whether the latest failure was only that of its plan.
  struct { uintptr_t address; int64_t bytes, tokens, is_begun; int is_spoiled; } state;
  char warning[512];
};

// errors.c
typedef struct { char text[TACTICA_MAX_RANK * 21]; } tr_text;
__attribute__((format(printf, 2, 3))) tactica_status tr_fail(tactica_status status, const char *format, ...);
tactica_status tr_no_host_memory(int64_t bytes);
tactica_status tr_unmet(const tr_context *c, const char *message, const tr_size *sizes);
tactica_status tr_check_faults(tr_context *c);
tr_text tr_format_shape(const tactica_shape *shape);

// sizes.c
int64_t tr_clamp(tr_size size);
tactica_status tr_bytes(const tactica_shape *shape, int itemsize, int64_t *bytes);
int tr_is_known(const tr_context *c, const tr_formula *formula);
tactica_status tr_evaluate(const tr_context *c, const tr_formula *formula, tr_size **sizes);
tactica_status tr_evaluate_dim(const tr_context *c, const tr_dim *dim, int64_t *value);
void tr_set_symbol(tr_context *c, int symbol, int64_t value);

// memory.c
typedef struct { int64_t bytes; int first, last, index; int64_t offset; } tr_span;
int64_t tr_aligned(int64_t bytes);
tactica_status tr_place(tr_span *spans, int count, int64_t *offsets, int64_t *total);
tactica_status tr_borrow(tr_context *c, int64_t bytes, tr_lease **lease);
tactica_status tr_temporary(tr_context *c, int64_t bytes, tr_array *array);
tactica_status tr_grow_arena(tr_context *c, int64_t bytes);
void tr_assign(tr_array *target, const tr_array *source);
void tr_release(tr_array *array);
void tr_trim_pool(tr_context *c);

// binding.c
tactica_status tr_check_constraints(tr_context *c, tr_constraints constraints, const tr_size *sizes);
tactica_status tr_place_result(tr_context *c, const tr_result *result, const tr_size *sizes);
tactica_status tr_run_segment(tr_context *c, const tr_segment *segment);
void tr_forget_bindings(tr_context *c);

// executor.c
tactica_status tr_infer(tr_context *c, const tr_plan **plan);
tactica_status tr_run(tr_context *c);
tactica_status tr_check_room(const tr_context *c, int output, const tr_array *result);

// state.c
tactica_status tr_begin_state(tr_context *c);
tactica_status tr_place_state(tr_context *c);
tactica_status tr_commit_state(tr_context *c);

// cpu.c or cuda.c. All but the first two are called between tr_enter and tr_leave.
extern const int tr_on_gpu;
tactica_status tr_open_device(tr_engine *engine, int ordinal);
void tr_close_device(tr_device *device);
tactica_status tr_enter(tr_device *device, int *token);
void tr_leave(int token);
tactica_status tr_load_kernels(tr_device *device, const char *file);
tactica_status tr_allocate(int64_t bytes, uintptr_t *address);
void tr_free(uintptr_t address);
tactica_status tr_open_queue(tr_context *c);
void tr_close_queue(tr_queue *queue);
void *tr_own_stream(tr_queue *queue);
tactica_status tr_begin(tr_queue *queue, void *stream);
tactica_status tr_end(tr_queue *queue);
tactica_status tr_wait(tr_queue *queue);
tactica_status tr_to_device(tr_queue *queue, uintptr_t target, const void *source, int64_t bytes);
tactica_status tr_to_host(tr_queue *queue, void *target, uintptr_t source, int64_t bytes);  // It waits.
tactica_status tr_copy(tr_queue *queue, uintptr_t target, uintptr_t source, int64_t bytes);
tactica_status tr_clear(tr_queue *queue, uintptr_t target, int64_t bytes);
// Leaves in `refusal` why a launch cannot run at these sizes, if it cannot.
tactica_status tr_examine(tr_context *c, const tr_launch *launch, const tr_size *sizes, const char **refusal);
tactica_status tr_launch_calls(tr_context *c, tr_binding *binding);
void tr_free_calls(tr_binding *binding);
