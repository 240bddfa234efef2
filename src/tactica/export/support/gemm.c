// A strided, batched GEMM, which stands in for BLAS. Each task is one block of the result, so that the order of each
// sum does not depend on the number of threads.
#include "cpu.h"

#ifdef __AVX__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define TILE_ROWS 6  // A tile of 6 rows by 2 vectors takes 12 of the 16 vector registers.
#define BLOCK_M 144
#define BLOCK_N 192
#define BLOCK_K 256
_Static_assert((BLOCK_M + BLOCK_N) * BLOCK_K * sizeof(double) <= GEMM_SCRATCH_BYTES, "the packed blocks must fit");

typedef struct { uintptr_t address; int64_t row, column; } matrix;  // Its strides count elements.
typedef struct { const tr_gemm *gemm; const tr_size *sizes; const uintptr_t *addresses; int64_t m, n, k, down, across; } problem;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static matrix block_of(const problem *p, const tr_view *view, int64_t batch, int64_t row, int64_t column) {
  const int rank = view->shape.count;
  matrix found = {0, p->sizes[view->strides.at[rank - 2]], p->sizes[view->strides.at[rank - 1]]};
  int64_t offset = (int64_t)p->sizes[view->offset] + row * found.row + column * found.column;
  for (int axis = rank - 3; axis >= 0; --axis) {
    const int64_t extent = p->sizes[view->shape.at[axis]];
    offset += batch % extent * (int64_t)p->sizes[view->strides.at[axis]], batch /= extent;
  }
  found.address = p->addresses[view->slot] + offset * p->gemm->itemsize;
  return found;
}

#define T float
#define NAMED(name) name##_float
#include "gemm_block.h"
#undef T
#undef NAMED
#define T double
#define NAMED(name) name##_double
#include "gemm_block.h"

static void multiply_blocks(const void *work, int64_t begin, int64_t end, void *scratch) {
  const problem *p = work;
  for (int64_t task = begin; task < end; ++task) {
    const int64_t batch = task / (p->down * p->across), row = task / p->across % p->down * BLOCK_M, column = task % p->across * BLOCK_N;
    const matrix a = block_of(p, &p->gemm->a, batch, row, 0), b = block_of(p, &p->gemm->b, batch, 0, column), c = block_of(p, &p->gemm->c, batch, row, column);
    (p->gemm->itemsize == sizeof(float) ? multiply_float : multiply_double)(a, b, c, least(p->m - row, BLOCK_M), least(p->n - column, BLOCK_N), p->k, scratch);
  }
}

void tr_run_gemm(tr_queue *queue, const tr_gemm *gemm, const tr_size *sizes, const uintptr_t *addresses) {
  const int rank = gemm->c.shape.count;
  problem p = {gemm, sizes, addresses, sizes[gemm->c.shape.at[rank - 2]], sizes[gemm->c.shape.at[rank - 1]], sizes[gemm->a.shape.at[rank - 1]], 0, 0};
  p.down = (p.m + BLOCK_M - 1) / BLOCK_M, p.across = (p.n + BLOCK_N - 1) / BLOCK_N;
  int64_t tasks = p.down * p.across;
  for (int axis = 0; axis < rank - 2; ++axis) tasks = tr_clamp(tasks * sizes[gemm->c.shape.at[axis]]);
  tr_share_out(queue, multiply_blocks, &p, tasks, (least(p.m, BLOCK_M) / 4 + 1) * least(p.n, BLOCK_N) * p.k);
}
