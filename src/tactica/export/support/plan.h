// The tables in which model.c describes an engine's plans. They mirror the Python package's `plan`.
#pragma once

#include "tactica_MODEL.h"

#define TR_LIST(type) struct { int count; const type *at; }
typedef TR_LIST(int) tr_ints;

// Sizes have 128 bits, since a model may add to an int64 limit before it clamps that.
typedef __int128 tr_size;
tr_size tr_add(int *too_large, tr_size a, tr_size b);
tr_size tr_mul(int *too_large, tr_size a, tr_size b);
tr_size tr_div(tr_size a, tr_size b);
tr_size tr_mod(tr_size a, tr_size b);

// Computes `count` sizes from the symbols, and says whether one was too large. In a segment's tables, a size is a
// position among those of its formula.
typedef struct {
  int count;
  tr_ints symbols;
  int (*evaluate)(const int64_t *symbols, tr_size *sizes);
} tr_formula;

// One size outside a segment.
typedef struct {
  const tr_formula *formula;  // NULL for a constant.
  int64_t constant;
  int symbol;       // The symbol that it consists of, or -1.
  int from_inputs;  // Whether it is known before anything has run.
} tr_dim;

// Gives an element as a symbol holds it: a float as the bits of a double.
typedef int64_t tr_reader(const void *elements, int64_t position);

// Launches

typedef struct { int slot, offset; tr_ints shape, strides; } tr_view;
typedef struct { int itemsize; tr_view a, b, c; } tr_gemm;
typedef void tr_function(char *const *buffers, const long long *parameters, int *flag, long long begin, long long end);
typedef struct { tr_function *function; tr_ints parameters; int tasks, work; } tr_c_kernel;

typedef struct {
  int slot, offset, dtype, swizzle;  // The last two are the driver's numbers.
  tr_ints dims, strides, lower, upper;
  TR_LIST(uint32_t) box, element_strides;
} tr_tensor_map;

enum { TR_POINTER, TR_INTEGER, TR_DIVISOR, TR_FLAG, TR_TENSOR_MAP };
typedef struct { int kind, at; const tr_tensor_map *map; } tr_argument;

typedef struct {
  int function, threads, shared, dependent_launch, cooperative;
  tr_ints grid;
  TR_LIST(tr_argument) arguments;
} tr_cuda_kernel;

// One of them is set.
typedef struct { const tr_c_kernel *c; const tr_gemm *gemm; const tr_cuda_kernel *cuda; } tr_launch;

// Segments

typedef struct { tr_ints guard, scratch; TR_LIST(tr_launch) launches; int is_generic; } tr_tactic;

// `at` is a position among the segment's lifetimes or per-shape tensors, a byte offset, or the number of a value.
enum { TR_ARENA, TR_PER_SHAPE, TR_CONSTANT, TR_STAGED, TR_VALUE };
typedef struct { int kind; int64_t at; } tr_slot;

typedef struct { const char *node; int flops, overlaps; TR_LIST(tr_slot) slots; TR_LIST(tr_tactic *const) tactics; } tr_step;
typedef struct { int bytes, first, last; } tr_lifetime;
typedef struct { int value, output; tr_ints shape; } tr_result;  // `output` is -1 unless the engine gives it out.

// In `message`, "%v7;" stands for size 7, "%s2;" for the shape of input 2, and "%%" for "%".
// It is assumed where the model allows otherwise, and only this plan does not.
typedef struct { int condition; const char *message; int is_assumed; } tr_constraint;
typedef TR_LIST(tr_constraint) tr_constraints;

typedef struct {
  int number, shape_steps;  // The first `shape_steps` of its steps run once for each shape.
  const tr_formula *formula;
  tr_constraints constraints;
  TR_LIST(tr_step) steps;
  TR_LIST(tr_lifetime) lifetimes;
  tr_ints per_shape, reads;
  TR_LIST(tr_result) results;
} tr_segment;

// Control flow. A value is a tensor that passes between items.

typedef struct { const char *label; int itemsize; int64_t constant; TR_LIST(tr_dim) shape; } tr_value;
typedef struct tr_item tr_item;
typedef struct { tr_ints inputs, outputs; TR_LIST(tr_item) items; } tr_block;
typedef struct { int source; tr_reader *read; tr_ints symbols; } tr_read_sizes;
typedef struct {
  const tr_read_sizes *read;
  const tr_formula *formula;
  tr_constraints constraints;
  tr_ints padded;
  TR_LIST(tr_result) trimmed;
} tr_read_counts;
typedef struct { tr_dim condition; tr_block then, otherwise; tr_ints outputs; } tr_branch;
typedef struct { tr_ints initial, outputs; tr_block body; int counter; tr_dim limit, going_first, going_next; } tr_loop;

// One of them is set.
struct tr_item { const tr_segment *segment; const tr_read_sizes *read; const tr_read_counts *counts; const tr_branch *branch; const tr_loop *loop; };

// Plans. The inputs go on, after the caller's, with those that the state supplies.

typedef struct { tactica_tensor tensor; const char *label; tr_reader *read; } tr_io;
typedef struct { int symbol, input, position, is_value; } tr_origin;
typedef struct { int64_t low, high; } tr_bounds;
typedef struct { int input, is_value; const char *text; TR_LIST(tr_bounds) bounds; } tr_range;
typedef struct { int is_staged; int64_t offset, source, bytes; } tr_upload;  // `source` is in the weights file.
typedef struct { int value; tr_dim length; } tr_state_buffer;

typedef struct {
  TR_LIST(tr_range) profile;
  int is_general;  // It has the profile of the plan before it, and is tried where that one assumed too much.
  TR_LIST(tr_origin) origins;
  TR_LIST(char *const) blamed, reported;  // In a message of `reported`, the sizes are those that follow the flag.
  TR_LIST(tr_upload) uploads;
  int64_t staged_bytes;
  const tr_segment *setup;
  tr_block body;
  TR_LIST(tr_state_buffer) state;
  int overwrites_state;
} tr_plan;

typedef struct { int input; int64_t at; } tr_state_dim;  // An axis of an input, or with input -1 a constant.
typedef struct { int input, axis, itemsize; TR_LIST(tr_state_dim) shape; } tr_state_tensor;  // Only a leader has an input.
typedef struct { const char *name; int module, prefers_shared; } tr_cuda_function;

typedef struct {
  int given;  // How many of the inputs are the caller's.
  TR_LIST(tr_io) inputs, outputs;
  TR_LIST(tr_value) values;
  TR_LIST(tr_plan) plans;
  int symbols, segments;
  int64_t constant_bytes, file_bytes;
  uint32_t file_crc;
  TR_LIST(tr_state_tensor) state;
  int64_t capacity;
  int tokens_input, mask_input, switch_input;  // -1 where there is none. The mask is one that must cover all tokens.
  int capability;
  TR_LIST(int64_t) modules;  // Where each is in the weights file.
  TR_LIST(tr_cuda_function) functions;
} tr_model;

extern const tr_model tr_the_model;
