// Words the failures.
#include <stdarg.h>

#include "runtime.h"

static _Thread_local char last_error[4096];

const char *tactica_MODEL_last_error(void) { return last_error; }

tactica_status tr_fail(tactica_status status, const char *format, ...) {
  char text[sizeof last_error];  // An argument may be the last error itself.
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(last_error, text);
  return status;
}

tactica_status tr_no_host_memory(int64_t bytes) {
  return tr_fail(TACTICA_OUT_OF_MEMORY, "the host is out of memory: %" PRId64 " bytes are needed. Use smaller inputs.", bytes);
}

tr_text tr_format_shape(const tactica_shape *shape) {
  tr_text made = {"scalar"};
  char *end = made.text;
  for (int axis = 0; axis < shape->rank; ++axis)
    end += shape->dims[axis] < 0 ? sprintf(end, "%s?", axis ? "x" : "") : sprintf(end, "%s%" PRId64, axis ? "x" : "", shape->dims[axis]);
  return made;
}

tactica_status tr_unmet(const tr_context *c, const char *message, const tr_size *sizes) {
  char *end = last_error, *const limit = last_error + sizeof last_error - sizeof(tr_text) - 1;
  for (; *message && end < limit; ++message) {
    if (*message != '%' || *++message == '%') {
      *end++ = *message;
      continue;
    }
    const int at = atoi(message + 1);
    end += *message == 'v' ? sprintf(end, "%" PRId64, tr_clamp(sizes[at])) : sprintf(end, "%s", tr_format_shape(&c->inputs[at].given.shape).text);
    message = strchr(message, ';');
  }
  *end = 0;
  return TACTICA_BAD_SHAPE;
}

tactica_status tr_check_faults(tr_context *c) {
  if (!c->flag[0] && !c->flag[1]) return TACTICA_OK;
  TRY(tr_wait(c->queue));  // Work in flight could report it again.
  const int blame = c->flag[0], overflowed = c->flag[1];
  c->flag[0] = c->flag[1] = c->has_results = 0;
  c->state.is_spoiled = 1;
  tr_forget_bindings(c);  // What was computed once for a shape may be the cause.
  if (overflowed)  // It comes first, since it may have made the bad index.
    return tr_fail(TACTICA_OVERFLOW, "float16 overflowed, or an input was too faint for it, or a kernel met NaN or an infinity "
                   "that it cannot carry, so the results since the last wait are wrong. Build with such inputs as "
                   "`sample_inputs`, or in bf16, and export again.");
  if (blame < 0 && -blame <= c->plan->reported.count) {
    tr_size subjects[MAX_REPORTED_SUBJECTS];
    for (int i = 0; i < MAX_REPORTED_SUBJECTS; ++i) subjects[i] = ((volatile int64_t *)c->flag)[1 + i];
    return tr_unmet(c, c->plan->reported.at[-blame - 1], subjects);
  }
  return tr_fail(TACTICA_BAD_INDEX, "%s was given an index that is out of range. Check the inputs that it comes from.",
                 blame > 0 && blame <= c->plan->blamed.count ? c->plan->blamed.at[blame - 1] : "a node");
}
