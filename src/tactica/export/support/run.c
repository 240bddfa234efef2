// Runs the engine on .npy files, through the C API alone.
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "tactica_MODEL.h"

#define MAX_TIMED 10000

static const char USAGE[] =
    "usage: run [--weights FILE] [--device N] CALL [--then CALL]...\n"
    "A CALL is: [--reset] [--input NAME=FILE.npy]... [-o FOLDER] [--bench]\n\n"
    "It writes FOLDER/NAME.npy for each output. Calls share one context, with its state and its inputs.\n"
    "--bench repeats the call for a second, each time with an empty state, and prints its median time.\n";

static tactica_MODEL_engine *engine;
static tactica_MODEL_context *context;
static struct stat *files_read;
static int read_count;
static double load_seconds;

__attribute__((format(printf, 2, 3), noreturn)) static void quit(int status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  va_end(arguments);
  tactica_MODEL_destroy_context(context);
  tactica_MODEL_destroy_engine(engine);
  fflush(stdout);
  _exit(status);
}

static void check(tactica_status status) {
  if (status) quit(1, "%s", tactica_MODEL_last_error());
}

static void *allocate(size_t bytes) {
  void *memory = calloc(bytes + 1, 1);
  if (!memory) quit(1, "the host is out of memory: %zu bytes are needed.", bytes);
  return memory;
}

// SIZE_MAX where that is too many to count.
static size_t bytes_of(const tactica_shape *shape, size_t bytes) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (__builtin_mul_overflow(bytes, shape->dims[axis], &bytes)) bytes = SIZE_MAX;
  return bytes;
}

static const char *field(const char *header, const char *key, const char *path) {
  const char *found = strstr(header, key);
  if (!found) quit(1, "'%s' is a damaged .npy file: its header lacks %s.", path, key);
  found += strlen(key);
  return found + strspn(found, ": ");
}

static tactica_shape parse_shape(const char *text, const char *path) {
  tactica_shape shape = {0};
  for (char *end; *(text += strspn(text, "(, ")) != ')'; text = end) {
    if (shape.rank == TACTICA_MAX_RANK) quit(1, "'%s' has more than %d dims.", path, TACTICA_MAX_RANK);
    if ((shape.dims[shape.rank++] = strtoll(text, &end, 10)) < 0 || end == text) quit(1, "'%s' is a damaged .npy file: its shape cannot be read.", path);
  }
  return shape;
}

// NumPy saves a transposed array in Fortran's order.
static char *in_c_order(char *data, const tactica_shape *shape, size_t itemsize) {
  const size_t count = bytes_of(shape, 1);
  char *ordered = allocate(count * itemsize);
  for (size_t to = 0; to < count; ++to) {
    size_t from = 0, rest = to;
    for (int axis = shape->rank - 1; axis >= 0; rest /= shape->dims[axis--]) from = from * shape->dims[axis] + rest % shape->dims[axis];
    memcpy(ordered + to * itemsize, data + from * itemsize, itemsize);
  }
  free(data);
  return ordered;
}

static void read_input(const tactica_tensor *input, const char *path) {
  FILE *file = fopen(path, "rb");
  unsigned char start[12] = {0};
  if (!file || fstat(fileno(file), &files_read[read_count++])) quit(1, "cannot read '%s': %m.", path);
  if (fread(start, 1, 10, file) != 10 || memcmp(start, "\x93NUMPY", 6) || (start[6] > 1 && fread(start + 10, 1, 2, file) != 2))
    quit(1, "'%s' is no .npy file. Write it with numpy.save.", path);
  const size_t length = start[8] | start[9] << 8;
  char header[1 << 16] = {0};
  if (start[10] || start[11] || fread(header, 1, length, file) != length) quit(1, "'%s' is a damaged .npy file: its header is cut short.", path);
  const char *dtype = field(header, "'descr'", path), *wanted = input->npy_dtype;
  const int named = *dtype ? (int)strcspn(++dtype, "'") : 0;
  if (named != (int)strlen(wanted) || *dtype == '>' || strncmp(dtype + 1, wanted + 1, named - 1))
    quit(1, "input '%s' takes %s (%s), but '%s' holds %.*s. Convert it with astype.", input->name, input->dtype, wanted, path, named, dtype);
  const tactica_shape shape = parse_shape(field(header, "'shape'", path), path);
  check(tactica_MODEL_set_input_shape(context, input->name, &shape));
  const size_t bytes = bytes_of(&shape, input->itemsize);
  const struct stat *facts = &files_read[read_count - 1];
  char *data = bytes > (S_ISREG(facts->st_mode) ? (size_t)facts->st_size : SIZE_MAX - 1) ? NULL : allocate(bytes);
  if (!data || fread(data, 1, bytes, file) != bytes) quit(1, "'%s' is a damaged .npy file: its data is cut short.", path);
  fclose(file);
  if (*field(header, "'fortran_order'", path) == 'T') data = in_c_order(data, &shape, input->itemsize);
  check(tactica_MODEL_upload(context, input->name, data, bytes));
  free(data);
}

// A name may itself hold "=", so the longest that fits is taken.
static void give_input(const char *argument) {
  const tactica_tensor *found = NULL, *input;
  for (int i = 0; (input = tactica_MODEL_input(i)); ++i) {
    const size_t length = strlen(input->name);
    if (!strncmp(argument, input->name, length) && argument[length] == '=' && (!found || length > strlen(found->name))) found = input;
  }
  if (!found && !strchr(argument, '=')) quit(2, "--input takes NAME=FILE.npy, not '%s'.", argument);
  if (!found) check(tactica_MODEL_upload(context, strndup(argument, strcspn(argument, "=")), NULL, 0));  // Its failure lists the inputs.
  read_input(found, argument + strlen(found->name) + 1);
}

// In a file's name, "/" and "%" are written as in a URL, so that it stays in the folder and differs from the others.
static void write_output(const tactica_tensor *output, const char *folder) {
  tactica_shape shape;
  check(tactica_MODEL_result(context, output->name, &shape, NULL));
  const size_t bytes = bytes_of(&shape, output->itemsize);
  char *data = allocate(bytes), *path = allocate(strlen(folder) + 3 * strlen(output->name) + 5), *end = path + sprintf(path, "%s/", folder);
  check(tactica_MODEL_download(context, output->name, data, bytes));
  for (const char *at = output->name; *at; ++at) end += sprintf(end, *at == '/' || *at == '%' ? "%%%02X" : "%c", *at);
  strcpy(end, ".npy");
  struct stat facts;
  for (int i = 0; i < read_count; ++i)
    if (!stat(path, &facts) && facts.st_dev == files_read[i].st_dev && facts.st_ino == files_read[i].st_ino)
      quit(2, "the output '%s' is also a file that this command reads. Choose another folder.", path);
  char header[512] = "\x93NUMPY\x01\x00\xf6\x01";
  end = header + 10 + sprintf(header + 10, "{'descr': '%s', 'fortran_order': False, 'shape': (", output->npy_dtype);
  for (int axis = 0; axis < shape.rank; ++axis) end += sprintf(end, "%" PRId64 ",", shape.dims[axis]);
  end += sprintf(end, ")}");
  memset(end, ' ', header + sizeof header - end);
  header[sizeof header - 1] = '\n';
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(header, sizeof header, 1, file) != 1 || fwrite(data, 1, bytes, file) != bytes || fclose(file)) quit(1, "cannot write '%s': %m.", path);
  free(data);
  free(path);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static void bench(double first) {
  static double latency[MAX_TIMED], host[MAX_TIMED];
  int count = 0;
  for (const double end = now() + 1; count < MAX_TIMED && (count < 5 || now() < end); ++count) {
    check(tactica_MODEL_reset(context));
    const double start = now();
    check(tactica_MODEL_enqueue(context, NULL));
    host[count] = now() - start;
    check(tactica_MODEL_synchronize(context));
    latency[count] = now() - start;
  }
  qsort(latency, count, sizeof *latency, ascending);
  qsort(host, count, sizeof *host, ascending);
  printf("load %.1f ms, first call %.4f ms\n", load_seconds * 1e3, first * 1e3);
  printf("median of %d calls: latency %.4f ms, enqueue %.4f ms\n", count, latency[count / 2] * 1e3, host[count / 2] * 1e3);
}

static void call(const char *folder, int is_timed) {
  static char warned[512];
  const double start = now();
  check(tactica_MODEL_enqueue(context, NULL));
  check(tactica_MODEL_synchronize(context));
  const double first = now() - start;
  if (folder && mkdir(folder, 0777) && errno != EEXIST) quit(1, "cannot make the folder '%s': %m.", folder);
  for (int i = 0; folder && tactica_MODEL_output(i); ++i) write_output(tactica_MODEL_output(i), folder);
  if (is_timed) bench(first);
  if (strcmp(warned, tactica_MODEL_last_warning(context))) {
    snprintf(warned, sizeof warned, "%s", tactica_MODEL_last_warning(context));
    fprintf(stderr, "warning: %s\n", warned);
  }
}

static const char *weights_beside_program(void) {
  static char path[PATH_MAX + sizeof "tactica_MODEL.weights"];
  if (readlink("/proc/self/exe", path, PATH_MAX - 1) < 0) quit(2, "the program cannot find its own folder. Give --weights.");
  strcpy(strrchr(path, '/') + 1, "tactica_MODEL.weights");
  return path;
}

int main(int count, char **arguments) {
  const char *weights = NULL, *folder = NULL;
  long device = 0;
  for (int i = 1; i < count; ++i) {
    const char *word = arguments[i];
    char *end;
    if (!strcmp(word, "-h") || !strcmp(word, "--help")) return fputs(USAGE, stdout), 0;
    if (!strcmp(word, "--bench") || !strcmp(word, "--then") || !strcmp(word, "--reset")) continue;
    if (strcmp(word, "--weights") && strcmp(word, "--device") && strcmp(word, "--input") && strcmp(word, "-o")) quit(2, "unknown argument '%s'.\n%s", word, USAGE);
    if (++i == count) quit(2, "%s needs a value.", word);
    if (!strcmp(word, "--weights")) weights = arguments[i];
    if (!strcmp(word, "--device") && (device = strtol(arguments[i], &end, 10), *end || end == arguments[i] || device != (int)device))
      quit(2, "--device takes a number, not '%s'.", arguments[i]);
  }
  files_read = allocate(count * sizeof *files_read);
  const double start = now();
  check(tactica_MODEL_load(weights ? weights : weights_beside_program(), (int)device, &engine));
  check(tactica_MODEL_create_context(engine, &context));
  load_seconds = now() - start;
  for (int i = 1, is_timed = 0; i <= count; ++i) {
    const char *word = i < count ? arguments[i] : "--then";
    if (!strcmp(word, "--then")) call(folder, is_timed), folder = NULL, is_timed = 0;
    else if (!strcmp(word, "--bench")) is_timed = 1;
    else if (!strcmp(word, "--reset")) check(tactica_MODEL_reset(context));
    else if (!strcmp(word, "--input")) give_input(arguments[++i]);
    else if (!strcmp(word, "-o")) folder = arguments[++i];
    else ++i;
  }
  tactica_MODEL_destroy_context(context);
  tactica_MODEL_destroy_engine(engine);
  free(files_read);
  return 0;
}
