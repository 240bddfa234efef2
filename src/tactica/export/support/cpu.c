// The CPU as a device. Each context has threads of its own, which start when work first needs them.
#define _GNU_SOURCE
#include "cpu.h"

#include <pthread.h>
#include <sched.h>

#define WORK_PER_THREAD 400000
#define MAX_THREADS 256

typedef struct { tr_queue *queue; pthread_t thread; void *scratch; } worker;

struct tr_queue {
  int flag[2];
  pthread_mutex_t lock;
  pthread_cond_t posted, finished;
  worker workers[MAX_THREADS];  // The first is the caller's thread.
  int most, started, is_closing;
  tr_job *job;
  const void *work;
  int64_t tasks;
  int parts, taken, done;
};

const int tr_on_gpu = 0;

tactica_status tr_open_device(tr_engine *engine, int ordinal) {
  if (ordinal) return tr_fail(TACTICA_DEVICE_ERROR, "this engine was exported for the CPU, whose device is 0, not %d.", ordinal);
#ifdef TACTICA_AVX2
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    return tr_fail(TACTICA_DEVICE_ERROR, "this CPU lacks AVX2. Configure the library with -DTACTICA_AVX2=OFF.");
#endif
  return TACTICA_OK;
}

// The CPU has no context to enter, its kernels are linked in, and its work is done as it is given.
void tr_close_device(tr_device *device) {}
tactica_status tr_enter(tr_device *device, int *token) { return *token = 0, TACTICA_OK; }
void tr_leave(int token) {}
tactica_status tr_load_kernels(tr_device *device, const char *file) { return TACTICA_OK; }
void *tr_own_stream(tr_queue *queue) { return NULL; }
tactica_status tr_begin(tr_queue *queue, void *stream) { return TACTICA_OK; }
tactica_status tr_end(tr_queue *queue) { return TACTICA_OK; }
tactica_status tr_wait(tr_queue *queue) { return TACTICA_OK; }
tactica_status tr_examine(tr_context *c, const tr_launch *launch, const tr_size *sizes, const char **refusal) { return TACTICA_OK; }
void tr_free_calls(tr_binding *binding) {}

tactica_status tr_allocate(int64_t bytes, uintptr_t *address) {
  void *memory;
  if (bytes > MOST_BYTES || posix_memalign(&memory, ALIGNMENT, bytes ? bytes : 1)) return tr_no_host_memory(bytes);
  *address = (uintptr_t)memory;
  return TACTICA_OK;
}

void tr_free(uintptr_t address) { free((void *)address); }

tactica_status tr_copy(tr_queue *queue, uintptr_t target, uintptr_t source, int64_t bytes) {
  if (bytes) memmove((void *)target, (const void *)source, bytes);
  return TACTICA_OK;
}

tactica_status tr_to_device(tr_queue *queue, uintptr_t target, const void *source, int64_t bytes) { return tr_copy(queue, target, (uintptr_t)source, bytes); }
tactica_status tr_to_host(tr_queue *queue, void *target, uintptr_t source, int64_t bytes) { return tr_copy(queue, (uintptr_t)target, source, bytes); }
tactica_status tr_clear(tr_queue *queue, uintptr_t target, int64_t bytes) { return memset((void *)target, 0, bytes), TACTICA_OK; }

static int thread_count(void) {
  const char *chosen = getenv("TACTICA_THREADS");
  cpu_set_t allowed;
  const long count = chosen && *chosen ? strtol(chosen, NULL, 10) : sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  return count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : (int)count;
}

tactica_status tr_open_queue(tr_context *c) {
  NEW(c->queue, 0);
  tr_queue *q = c->queue;
  pthread_mutex_init(&q->lock, NULL);
  pthread_cond_init(&q->posted, NULL);
  pthread_cond_init(&q->finished, NULL);
  c->flag = q->flag, q->most = thread_count(), q->started = 1;
  return (q->workers[0].scratch = aligned_alloc(ALIGNMENT, GEMM_SCRATCH_BYTES)) ? TACTICA_OK : tr_no_host_memory(GEMM_SCRATCH_BYTES);
}

void tr_close_queue(tr_queue *q) {
  pthread_mutex_lock(&q->lock);
  q->is_closing = 1;
  pthread_cond_broadcast(&q->posted);
  pthread_mutex_unlock(&q->lock);
  for (int i = 0; i < q->started; ++i) {
    if (i) pthread_join(q->workers[i].thread, NULL);
    free(q->workers[i].scratch);
  }
  pthread_cond_destroy(&q->posted);
  pthread_cond_destroy(&q->finished);
  pthread_mutex_destroy(&q->lock);
  free(q);
}

// It is entered and left with the lock held.
static void drain(tr_queue *q, void *scratch) {
  while (q->taken < q->parts) {
    const tr_size part = q->taken++;
    pthread_mutex_unlock(&q->lock);
    q->job(q->work, q->tasks * part / q->parts, q->tasks * (part + 1) / q->parts, scratch);
    pthread_mutex_lock(&q->lock);
    if (++q->done == q->parts) pthread_cond_signal(&q->finished);
  }
}

static void *serve(void *argument) {
  const worker *self = argument;
  tr_queue *q = self->queue;
  pthread_mutex_lock(&q->lock);
  for (drain(q, self->scratch); !q->is_closing; drain(q, self->scratch)) pthread_cond_wait(&q->posted, &q->lock);
  pthread_mutex_unlock(&q->lock);
  return NULL;
}

void tr_share_out(tr_queue *q, tr_job *job, const void *work, int64_t tasks, int64_t cost) {
  if (tasks <= 0) return;
  tr_size parts = (tr_size)tasks * cost / WORK_PER_THREAD;
  if (parts > q->most) parts = q->most;
  if (parts > tasks) parts = tasks;
  if (parts <= 1) {
    job(work, 0, tasks, q->workers[0].scratch);
    return;
  }
  for (; q->started < parts; ++q->started) {  // Where no more can start, those that have do all the parts.
    worker *new = &q->workers[q->started];
    new->queue = q, new->scratch = aligned_alloc(ALIGNMENT, GEMM_SCRATCH_BYTES);
    if (new->scratch && !pthread_create(&new->thread, NULL, serve, new)) continue;
    free(new->scratch);
    break;
  }
  pthread_mutex_lock(&q->lock);
  q->job = job, q->work = work, q->tasks = tasks, q->parts = parts, q->taken = q->done = 0;
  pthread_cond_broadcast(&q->posted);
  drain(q, q->workers[0].scratch);
  while (q->done < q->parts) pthread_cond_wait(&q->finished, &q->lock);
  pthread_mutex_unlock(&q->lock);
}

typedef struct { tr_function *function; const uintptr_t *addresses; const long long *parameters; int *flag; } kernel_call;

static void call_kernel(const void *work, int64_t begin, int64_t end, void *scratch) {
  const kernel_call *call = work;
  call->function((char *const *)call->addresses, call->parameters, call->flag, begin, end);
}

tactica_status tr_launch_calls(tr_context *c, tr_binding *b) {
  for (const tr_call *call = b->calls + (b->runs ? b->shape_calls : 0); call < b->calls + b->call_count; ++call) {
    const tr_c_kernel *kernel = call->launch->c;
    if (!kernel) {
      tr_run_gemm(c->queue, call->launch->gemm, b->sizes, call->addresses);
      continue;
    }
    long long parameters[kernel->parameters.count + 1];
    EACH(i, kernel->parameters) parameters[i] = (long long)b->sizes[kernel->parameters.at[i]];
    const kernel_call work = {kernel->function, call->addresses, parameters, c->queue->flag};
    tr_share_out(c->queue, call_kernel, &work, tr_clamp(b->sizes[kernel->tasks]), tr_clamp(b->sizes[kernel->work]));
  }
  return TACTICA_OK;
}
