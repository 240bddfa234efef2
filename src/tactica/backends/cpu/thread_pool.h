// Shares a kernel's tasks among threads. Waking a thread takes longer than many kernels, so helpers spin between them.
// Every library has these functions, and all use the one pool that runtime/threads.py holds.
typedef void kernel(char *const *buffers, const i64 *parameters, i32 *flag, i64 begin, i64 end);
#define HOMES 32
typedef struct {
  i64 awake, is_taken, unclaimed, finished, tasks, parts;
  kernel *function;
  char *const *buffers;
  const i64 *parameters;
  i32 *flag;
  i64 homes, taken[HOMES];
} thread_pool;

#define SPINS 20000  // About a millisecond.
#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("isb")
#else
#define RELAX()
#endif
#ifdef _WIN32
#define sched_yield SwitchToThread
#endif
int sched_yield(void);

// The job's fields are read only after a part is claimed, and they stay as they are until every part is finished.
// A thread takes the same range of each kernel first, since its cache holds what the last kernel wrote there.
static bool run_a_part(thread_pool *p, i64 home) {
  i64 left = __atomic_load_n(&p->unclaimed, __ATOMIC_RELAXED);
  do {
    if (!left) return 0;
  } while (!__atomic_compare_exchange_n(&p->unclaimed, &left, left - 1, 1, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED));
  i64 part;  // The claim ensures that some range has a part left.
  do {
    home %= p->homes;
    part = p->parts * home / p->homes + __atomic_fetch_add(&p->taken[home], 1, __ATOMIC_RELAXED);
  } while (part >= p->parts * ++home / p->homes);
  p->function(p->buffers, p->parameters, p->flag, p->tasks * part / p->parts, p->tasks * (part + 1) / p->parts);
  __atomic_add_fetch(&p->finished, 1, __ATOMIC_RELEASE);
  return 1;
}

// Returns once no work has come for a while.
EXPORT void pool_help(thread_pool *p) {
  const i64 home = __atomic_add_fetch(&p->awake, 1, __ATOMIC_RELAXED);
  for (i64 idle = 0; idle < SPINS; ++idle) {
    if (run_a_part(p, home)) idle = 0;
    RELAX();
  }
  __atomic_sub_fetch(&p->awake, 1, __ATOMIC_RELAXED);
}

// Returns once every task is done, whether or not any helper came.
EXPORT void pool_run(thread_pool *p, kernel *function, char *const *buffers, const i64 *parameters, i32 *flag, i64 tasks, i64 parts) {
  if (__atomic_exchange_n(&p->is_taken, 1, __ATOMIC_ACQUIRE)) {
    function(buffers, parameters, flag, 0, tasks);
    return;
  }
  p->function = function, p->buffers = buffers, p->parameters = parameters, p->flag = flag;
  p->tasks = tasks, p->parts = parts, p->finished = 0;
  p->homes = __atomic_load_n(&p->awake, __ATOMIC_RELAXED) % HOMES + 1;
  for (i64 home = 0; home < p->homes; ++home) p->taken[home] = 0;
  __atomic_store_n(&p->unclaimed, parts, __ATOMIC_RELEASE);
  while (run_a_part(p, 0)) {}
  for (i64 waited = 0; __atomic_load_n(&p->finished, __ATOMIC_ACQUIRE) < parts; ++waited) {
    if (waited < SPINS) RELAX();
    else sched_yield();  // The helper may be waiting for this core.
  }
  __atomic_store_n(&p->is_taken, 0, __ATOMIC_RELEASE);
}
