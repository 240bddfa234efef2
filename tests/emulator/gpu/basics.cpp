#include "basics.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

static string formatted(const char *pattern, va_list arguments) {
  char text[4096];
  vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

string format(const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  string text = formatted(pattern, arguments);
  va_end(arguments);
  return text;
}

void fail(Status status, const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  string text = formatted(pattern, arguments);
  va_end(arguments);
  throw Failure{status, text};
}

const char *setting_text(const char *name) {
  const char *text = getenv(format("EMULATED_%s", name).c_str());
  if (!text) fail(NOT_INITIALIZED, "EMULATED_%s is not set: start the emulator through its Python package", name);
  return text;
}

i64 setting(const char *name) { return atoll(setting_text(name)); }
