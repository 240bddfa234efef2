// What the CPU's device and its GEMM share.
#pragma once

#include "runtime.h"

#define GEMM_SCRATCH_BYTES (1 << 20)

// Does the tasks from `begin` to below `end`. `scratch` is the thread's own.
typedef void tr_job(const void *work, int64_t begin, int64_t end, void *scratch);

// `cost` is the rough count of operations in one task.
void tr_share_out(tr_queue *queue, tr_job *job, const void *work, int64_t tasks, int64_t cost);
void tr_run_gemm(tr_queue *queue, const tr_gemm *gemm, const tr_size *sizes, const uintptr_t *addresses);
