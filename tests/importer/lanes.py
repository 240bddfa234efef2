"""Runs a `CustomKernel` on the CPU as a GPU does, with 256 lanes, which here take turns from barrier to barrier."""

from dataclasses import replace

from tactica.backends import c_operations
from tactica.backends.cpu import c_kernels
from tactica.backends.tactics import NAME

# The order of the turns flips from barrier to barrier and from task to task, so that a missing barrier shows.
_HARNESS = """
#include <ucontext.h>
#undef LANES
#undef SYNC
#undef __shared__
#define LANES 256
#define __shared__ static __thread
#define SYNC() swapcontext(contexts + lane, contexts + LANES)
typedef struct {{ char *const *buffers; const i64 *parameters; i64 task, ended; ucontext_t *contexts; }} {name}_work;
static __thread {name}_work {name}_now;
static void {name}_lane(int number) {{
  const i64 lane = number, task = {name}_now.task;
  ucontext_t *contexts = {name}_now.contexts;
  {declarations}
  {{{source}}}
  ++{name}_now.ended;
}}
void {name}(char *const *buffers, const i64 *parameters, i32 *flag, i64 begin, i64 end) {{
  ucontext_t *contexts = __builtin_malloc((LANES + 1) * sizeof(ucontext_t));
  char *stacks = __builtin_malloc(LANES << 16);
  for (i64 task = begin; task < end; ++task) {{
    {name}_now = ({name}_work){{buffers, parameters, task, 0, contexts}};
    for (int lane = 0; lane < LANES; ++lane) {{
      getcontext(contexts + lane);
      contexts[lane].uc_stack = (stack_t){{.ss_sp = stacks + (lane << 16), .ss_size = 1 << 16}};
      contexts[lane].uc_link = contexts + LANES;
      makecontext(contexts + lane, (void (*)(void)){name}_lane, 1, lane);
    }}
    for (i64 round = task; !{name}_now.ended; ++round)
      for (int turn = 0; turn < LANES; ++turn)
        swapcontext(contexts + LANES, contexts + (round % 2 ? turn : LANES - 1 - turn));
    if ({name}_now.ended != LANES) *flag = 1;  // Some lanes met more barriers than others.
  }}
  __builtin_free(contexts);
  __builtin_free(stacks);
}}
"""


def emulate(monkeypatch):
    usual = c_kernels.native

    def native(spec):
        declarations = [
            *(
                f"{c_operations.storage_type(s.dtype)} *b{k} = (void *){NAME}_now.buffers[{s.index}];"
                for k, s in enumerate(spec.slots)
            ),
            *(f"const i64 p{k} = {NAME}_now.parameters[{k}];" for k in range(len(spec.parameters))),
        ]
        text = _HARNESS.format(name=NAME, declarations=" ".join(declarations), source=spec.source)
        rendered = usual(spec)
        (pending,) = rendered.launches
        return replace(rendered, launches=(replace(pending, source=replace(pending.source, template=text)),))

    monkeypatch.setattr(c_kernels, "native", native)
