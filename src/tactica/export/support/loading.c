// Checks the weights file, and puts the weights on the device in the form that the kernels read.
#define _GNU_SOURCE
#include <sys/stat.h>

#include "runtime.h"

// That of zlib, eight bytes at a time.
static uint32_t crc32_of(const unsigned char *data, int64_t bytes) {
  uint32_t table[8][256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (int bit = 1; bit <= 64; ++bit) {
      value = value >> 1 ^ (value & 1 ? 0xedb88320u : 0);
      if (bit % 8 == 0) table[bit / 8 - 1][byte] = value;
    }
  }
  for (int64_t at = 0; at < bytes; at += 8) {  // The file's length is a multiple of 8.
    uint64_t word;
    memcpy(&word, data + at, 8);
    word ^= crc, crc = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) crc ^= table[7 - i][word >> 8 * i & 255];
  }
  return ~crc;
}

static tactica_status unreadable(const char *path) {
  return tr_fail(TACTICA_BAD_WEIGHTS, "cannot read the weights '%s': %m.", path);
}

static tactica_status read_checked(FILE *file, const char *path, char **data) {
  const char *const advice = "Copy again the file that was exported with this library.";
  const int64_t bytes = MODEL->file_bytes;
  struct stat facts;
  if (fstat(fileno(file), &facts)) return unreadable(path);
  if (S_ISREG(facts.st_mode) && facts.st_size != bytes)
    return tr_fail(TACTICA_BAD_WEIGHTS, "the weights '%s' are damaged, or of another export: they have %" PRId64 " bytes, not %" PRId64 ". %s",
                   path, (int64_t)facts.st_size, bytes, advice);
  if (!(*data = aligned_alloc(ALIGNMENT, bytes))) return tr_no_host_memory(bytes);
  const int is_whole = fread(*data, 1, bytes, file) == (size_t)bytes;
  if (ferror(file)) return unreadable(path);
  if (!is_whole || crc32_of((unsigned char *)*data, bytes) != MODEL->file_crc)
    return tr_fail(TACTICA_BAD_WEIGHTS, "the weights '%s' are damaged, or of another export: their checksum is wrong. %s", path, advice);
  return TACTICA_OK;
}

// Weights that only the setup reads are staged: they lie in a block that is freed after it.
static tactica_status set_up(tr_context *c, const tr_plan *plan, const char *file) {
  c->plan = plan;
  TRY(tr_allocate(plan->staged_bytes, &c->staged));
  EACH(i, plan->uploads) {
    const tr_upload *one = &plan->uploads.at[i];
    TRY(tr_to_device(c->queue, (one->is_staged ? c->staged : c->engine->constants) + one->offset, file + one->source, one->bytes));
  }
  TRY(tr_run_segment(c, plan->setup));
  TRY(tr_wait(c->queue));
  return tr_check_faults(c);
}

static tactica_status fill(tr_engine *engine, const char *file) {
  TRY(tr_load_kernels(engine->device, file));
  TRY(tr_allocate(MODEL->constant_bytes, &engine->constants));
  tr_context *c;
  TRY(tactica_MODEL_create_context(engine, &c));
  tactica_status status = tr_begin(c->queue, tr_own_stream(c->queue));
  for (int i = 0; !status && i < MODEL->plans.count; ++i) {
    if ((status = set_up(c, &MODEL->plans.at[i], file))) tr_wait(c->queue);
    tr_free(c->staged);
    c->staged = 0;
  }
  tactica_MODEL_destroy_context(c);
  return status;
}

tactica_status tactica_MODEL_load(const char *weights, int device, tr_engine **engine) {
  if (engine) *engine = NULL;
  if (!weights || !engine) return tr_fail(TACTICA_BAD_ARGUMENT, "%s was given NULL.", __func__);
  FILE *file = fopen(weights, "rbe");
  if (!file) return unreadable(weights);
  char *data = NULL;
  tr_engine *made = NULL;
  int token;
  tactica_status status = read_checked(file, weights, &data);
  fclose(file);
  if (!status && !(made = calloc(1, sizeof *made))) status = tr_no_host_memory(sizeof *made);
  if (!status && !(status = tr_open_device(made, device)) && !(status = tr_enter(made->device, &token))) {
    status = fill(made, data);
    tr_leave(token);
  }
  free(data);
  if (status) tactica_MODEL_destroy_engine(made);
  else *engine = made;
  return status;
}

void tactica_MODEL_destroy_engine(tr_engine *engine) {
  if (!engine) return;
  int token;
  if (engine->constants && !tr_enter(engine->device, &token)) {
    tr_free(engine->constants);
    tr_leave(token);
  }
  if (engine->device) tr_close_device(engine->device);
  free(engine);
}
