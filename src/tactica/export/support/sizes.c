// Gives sizes their values, once the symbols have theirs.
#include "runtime.h"

static int fits(int *too_large, double estimate) {
  const int holds = estimate < 0x1p125 && estimate > -0x1p125;
  *too_large |= !holds;
  return holds;
}

static int are_small(tr_size a, tr_size b) { return a == (int64_t)a && b == (int64_t)b; }

tr_size tr_add(int *too_large, tr_size a, tr_size b) { return are_small(a, b) || fits(too_large, (double)a + (double)b) ? a + b : 0; }
tr_size tr_mul(int *too_large, tr_size a, tr_size b) { return are_small(a, b) || fits(too_large, (double)a * (double)b) ? a * b : 0; }

// Division floors, and gives 0 for a divisor of 0.
tr_size tr_div(tr_size a, tr_size b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
tr_size tr_mod(tr_size a, tr_size b) { return b ? a % b + (a % b && (a < 0) != (b < 0) ? b : 0) : 0; }

int64_t tr_clamp(tr_size size) { return size > INT64_MAX ? INT64_MAX : size < INT64_MIN ? INT64_MIN : (int64_t)size; }

tactica_status tr_bytes(const tactica_shape *shape, int itemsize, int64_t *bytes) {
  *bytes = itemsize;
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (shape->dims[axis] < 0) return tr_fail(TACTICA_BAD_SHAPE, "these inputs give a tensor a dim of %" PRId64 ".", shape->dims[axis]);
    *bytes = tr_clamp((tr_size)*bytes * shape->dims[axis]);
  }
  return TACTICA_OK;
}

int tr_is_known(const tr_context *c, const tr_formula *formula) {
  if (formula) EACH(i, formula->symbols) if (!c->known[formula->symbols.at[i]]) return 0;
  return 1;
}

void tr_set_symbol(tr_context *c, int symbol, int64_t value) {
  if (symbol >= 0) c->symbols[symbol] = value, c->known[symbol] = 1;
}

static tactica_status compute(const tr_context *c, const tr_formula *formula, tr_size *sizes) {
  return formula->evaluate(c->symbols, sizes) ? tr_fail(TACTICA_BAD_SHAPE, "these inputs give sizes that are too large to compute.") : TACTICA_OK;
}

// The caller frees the sizes, even after a failure.
tactica_status tr_evaluate(const tr_context *c, const tr_formula *formula, tr_size **sizes) {
  NEW(*sizes, formula->count);
  return compute(c, formula, *sizes);
}

tactica_status tr_evaluate_dim(const tr_context *c, const tr_dim *dim, int64_t *value) {
  tr_size size = dim->constant;
  if (dim->formula) TRY(compute(c, dim->formula, &size));
  *value = tr_clamp(size);
  return TACTICA_OK;
}
