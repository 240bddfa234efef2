// The objects behind the driver's handles. All work is done during the call that asks for it, under one lock.
#pragma once
#include <functional>
#include <memory>

#include "../gpu/kernel.h"

// A handle is its object's address. Objects are never freed, so that a stale handle is noticed.
struct Object {
  Object();
  virtual ~Object() = default;
  bool is_destroyed = false;
  u64 id;
};
bool is_object(const void *handle);

template <class T> T &live(T *handle, Status status = INVALID_HANDLE) {
  if (!is_object(handle) || !dynamic_cast<T *>((Object *)handle)) fail(status, "%p is no handle of the kind that the call takes", handle);
  if (handle->is_destroyed) fail(status, "the handle has been destroyed");
  return *handle;
}

struct Stream;
struct Context : Object {
  int device = 0;
  Stream *default_streams[2] = {};  // The legacy one, and the one that stands for every thread's own.
  Failure fault{SUCCESS, ""};       // As on a card, a kernel's fault is given by every later call.
};
// The thread's context, which must be sound.
Context &current_context();

struct Function : Object {
  Function(const Module &module, const string &name, Context &context) : kernel(module, name), context(context) {}
  Kernel kernel;
  Context &context;
  u32 max_dynamic_shared = 0;
  bool allows_large_clusters = false;
};

// A kernel's launch, or anything else that a stream or a graph does.
struct Work {
  Launch launch;
  Function *function = nullptr;
  std::function<void()> other;
  bool is_cooperative = false;
};

struct Graph;
struct Node : Object {
  struct Edge { Node *from; bool is_programmatic; };
  Graph *graph;
  Work work;
  vector<Edge> edges;
};

struct Graph : Object {
  vector<Node *> nodes;
  Node *add(Work work, const vector<Node *> &after, bool is_programmatic = false);
};

struct Capture {
  Graph *graph;
  Stream *origin;
  int mode;
  const void *thread;
  bool is_invalid = false;
  vector<Stream *> streams;
};

struct Stream : Object {
  Context *context = nullptr;
  bool is_blocking = true, is_legacy = false;
  Unfinished unfinished;
  Capture *capture = nullptr;
  vector<Node *> frontier;  // What the next captured node follows.
};
Stream &stream_of(Stream *handle);
// Does the work, or adds it to the stream's capture.
void enqueue(Stream *handle, Work work);
void perform(const Work &work, Context &context, Unfinished &unfinished);
// Refuses a call that a capture's mode forbids, and spoils that capture.
void refuse_in_capture(const char *call);

// The layout that CUDA_KERNEL_NODE_PARAMS and cuLaunchKernel's arguments start with.
struct KernelCall {
  Function *function;
  u32 grid[3], block[3], shared;
  void **parameters, **extra;
};
Work work_of(const KernelCall &call);
void set_attribute(Work &work, int attribute, const u32 *value);
void check_launch(const Work &work);

int guarded(void (*body)(void *), void *state);
template <class F> int guarded(F body) { return guarded([](void *f) { (*(F *)f)(); }, &body); }

// Defines an exported function, whose body may `fail`.
#define API(name, parameters, ...) \
  extern "C" [[gnu::visibility("default")]] int name parameters { return guarded([&] __VA_ARGS__); }
