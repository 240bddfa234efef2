// Streams, events and stream capture.
#include <chrono>
#include <set>

#include "driver.h"

namespace {

constexpr int GLOBAL = 0, RELAXED = 2, NON_BLOCKING = 1, DISABLE_TIMING = 2;
auto &captures = *new std::set<Capture *>;
thread_local int capture_mode = GLOBAL;

// The card's clock moves only as it works, by a count of instructions, so that timings repeat.
u64 card_nanoseconds;
int open_timers;

struct Event : Object {
  Context *context = nullptr;
  bool is_timed = false, is_recorded = false;
  u64 card_time = 0;
  std::chrono::steady_clock::time_point host_time;
  Capture *capture = nullptr;
  vector<Node *> frontier;
};

[[noreturn]] void spoil(Capture &capture, Status status, const char *call) {
  capture.is_invalid = true;
  fail(status, "%s is not permitted while a stream is captured", call);
}

// The legacy stream waits for every blocking one, and so cannot be used while one of those is captured.
void check_implicit_order(const Stream &stream) {
  for (Capture *capture : captures)
    if (stream.is_legacy && capture->origin->is_blocking && capture->origin->context == stream.context)
      spoil(*capture, CAPTURE_IMPLICIT, "using the legacy stream");
}

void synchronize(Stream &stream) {
  if (stream.capture) spoil(*stream.capture, CAPTURE_UNSUPPORTED, "waiting for it");
  refuse_in_capture("waiting for a stream"), check_implicit_order(stream);
  stream.unfinished.clear();
}

void synchronize(Event &event) {
  if (live(event.context, CONTEXT_IS_DESTROYED).fault.status) throw event.context->fault;
  if (captures.count(event.capture)) spoil(*event.capture, CAPTURED_EVENT, "waiting for one of its events");
  refuse_in_capture("waiting for an event");
}

Stream *new_stream(unsigned flags) {
  Context &context = current_context();
  Stream *made = new Stream;
  made->context = &context, made->is_blocking = !(flags & NON_BLOCKING);
  return made;
}

void describe_capture(Stream *handle, int *status, u64 *id, Graph **graph, Node ***frontier, size_t *count) {
  Stream &stream = stream_of(handle);
  *status = !stream.capture ? 0 : stream.capture->is_invalid ? 2 : 1;
  if (!stream.capture) return;
  if (id) *id = stream.capture->graph->id;
  if (graph) *graph = stream.capture->graph;
  if (frontier) *frontier = stream.frontier.data();
  if (count) *count = stream.frontier.size();
}

// The tuner repeats a kernel about a hundred times only to time it. With SKIPS_REPEATS, a launch between two timed
// events takes the time that it took before, and does not run.
u64 timed(const Launch &launch, Unfinished &unfinished) {
  static std::map<std::pair<const Kernel *, u64>, u64> earlier;
  if (!setting("SKIPS_REPEATS")) return execute(launch, unfinished);
  u64 &time = earlier[{launch.kernel, launch.blocks()}];
  return time && open_timers % 2 ? time : time = execute(launch, unfinished);
}

}  // namespace

void refuse_in_capture(const char *call) {
  for (Capture *capture : captures) {
    const bool is_own = capture->thread == &capture_mode;
    if (is_own ? capture_mode != RELAXED && capture->mode != RELAXED : capture_mode == GLOBAL && capture->mode == GLOBAL)
      spoil(*capture, CAPTURE_UNSUPPORTED, call);
  }
}

Stream &stream_of(Stream *handle) {
  if ((u64)handle <= 2) return *current_context().default_streams[(u64)handle == 2];
  Context &context = live(live(handle).context, CONTEXT_IS_DESTROYED);
  if (context.fault.status) throw context.fault;
  return *handle;
}

void perform(const Work &work, Context &context, Unfinished &unfinished) {
  try {
    if (context.fault.status) return;
    if (work.function) card_nanoseconds += timed(work.launch, unfinished);
    else if (work.other) work.other(), unfinished.clear(), card_nanoseconds += 1000;
  } catch (const Failure &failure) {
    context.fault = failure;
  }
}

void enqueue(Stream *handle, Work work) {
  current_context();
  Stream &stream = stream_of(handle);
  if (work.function && &work.function->context != stream.context) fail(INVALID_HANDLE, "the kernel and the stream are of different contexts");
  if (!stream.capture) return check_implicit_order(stream), perform(work, *stream.context, stream.unfinished);
  if (stream.capture->is_invalid) fail(CAPTURE_INVALIDATED, "the capture has been spoiled");
  const bool overlaps = work.launch.overlaps;
  stream.frontier = {stream.capture->graph->add(std::move(work), stream.frontier, overlaps)};
}

API(cuCtxSynchronize, (), {
  Context &context = current_context();
  for (Capture *capture : captures)
    if (capture->origin->context == &context) spoil(*capture, CAPTURE_UNSUPPORTED, "waiting for the context");
})

API(cuStreamCreate, (Stream **stream, unsigned flags), { *stream = new_stream(flags); })
API(cuStreamCreateWithPriority, (Stream **stream, unsigned flags, int), { *stream = new_stream(flags); })
API(cuStreamDestroy_v2, (Stream *stream), { live(stream).is_destroyed = true; })
API(cuStreamGetCtx, (Stream *stream, Context **context), { *context = stream_of(stream).context; })
API(cuStreamGetId, (Stream *stream, u64 *id), { *id = stream_of(stream).id; })
API(cuStreamSynchronize, (Stream *stream), { synchronize(stream_of(stream)); })
API(cuStreamQuery, (Stream *stream), { synchronize(stream_of(stream)); })
API(cuLaunchHostFunc, (Stream *stream, void (*function)(void *), void *data), { enqueue(stream, {{}, nullptr, [=] { function(data); }}); })

API(cuEventCreate, (Event **event, unsigned flags), {
  Context &context = current_context();
  *event = new Event, (*event)->context = &context, (*event)->is_timed = !(flags & DISABLE_TIMING);
})
API(cuEventDestroy_v2, (Event *event), { live(event).is_destroyed = true; })
API(cuEventRecord, (Event *handle, Stream *on), {
  Event &event = live(handle);
  Stream &stream = stream_of(on);
  check_implicit_order(stream);
  event.capture = stream.capture, event.frontier = stream.frontier, event.is_recorded = true;
  event.card_time = card_nanoseconds, event.host_time = std::chrono::steady_clock::now();
  open_timers += event.is_timed, stream.unfinished.clear();
})
API(cuEventSynchronize, (Event *event), { synchronize(live(event)); })
API(cuEventQuery, (Event *event), { synchronize(live(event)); })
// Where the card did nothing between them, it is the host's time.
API(cuEventElapsedTime, (float *milliseconds, Event *start, Event *end), {
  for (Event *event : {start, end})
    if (!live(event).is_timed || !event->is_recorded) fail(INVALID_HANDLE, "the event has no time");
  const i64 worked = end->card_time - start->card_time;
  *milliseconds = (worked ? worked : std::chrono::nanoseconds(end->host_time - start->host_time).count()) / 1e6;
  open_timers = 0;
})
API(cuStreamWaitEvent, (Stream *handle, Event *awaited, unsigned flags), {
  Stream &stream = stream_of(handle);
  Event &event = live(awaited);
  check_implicit_order(stream);
  Capture *capture = captures.count(event.capture) ? event.capture : nullptr;
  if (stream.capture && stream.capture != capture && event.is_recorded && !flags)
    spoil(*stream.capture, CAPTURE_ISOLATION, "waiting for work outside the capture");
  if (!capture) return;
  if (!stream.capture) stream.capture = capture, capture->streams.push_back(&stream);
  for (Node *node : event.frontier)
    if (!std::count(stream.frontier.begin(), stream.frontier.end(), node)) stream.frontier.push_back(node);
})

API(cuThreadExchangeStreamCaptureMode, (int *mode), { std::swap(*mode, capture_mode); })
API(cuStreamBeginCapture_v2, (Stream *handle, int mode), {
  Stream &stream = stream_of(handle);
  if (stream.is_legacy) fail(CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
  if (stream.capture) fail(ILLEGAL_STATE, "the stream is being captured already");
  captures.insert(stream.capture = new Capture{new Graph, &stream, mode, &capture_mode, false, {&stream}});
})
API(cuStreamEndCapture, (Stream *handle, Graph **graph), {
  Stream &origin = stream_of(handle);
  if (!origin.capture || origin.capture->origin != &origin) fail(ILLEGAL_STATE, "no capture began on the stream");
  Capture &capture = *origin.capture;
  std::set<Node *> joined(origin.frontier.begin(), origin.frontier.end());
  for (size_t at = capture.graph->nodes.size(); at--;)
    if (Node *node = capture.graph->nodes[at]; joined.count(node))
      for (const Node::Edge &edge : node->edges) joined.insert(edge.from);
  for (Stream *stream : capture.streams) stream->capture = nullptr, stream->frontier.clear();
  captures.erase(&capture), *graph = nullptr;
  if (capture.is_invalid) fail(CAPTURE_INVALIDATED, "the capture has been spoiled");
  if (joined.size() < capture.graph->nodes.size()) fail(CAPTURE_UNJOINED, "a forked stream has not been joined");
  *graph = capture.graph;
})
API(cuStreamIsCapturing, (Stream *stream, int *status), { describe_capture(stream, status, nullptr, nullptr, nullptr, nullptr); })
API(cuStreamGetCaptureInfo, (Stream *stream, int *status, u64 *id), { describe_capture(stream, status, id, nullptr, nullptr, nullptr); })
API(cuStreamGetCaptureInfo_v2, (Stream *stream, int *status, u64 *id, Graph **graph, Node ***frontier, size_t *count), {
  describe_capture(stream, status, id, graph, frontier, count);
})
API(cuStreamGetCaptureInfo_v3, (Stream *stream, int *status, u64 *id, Graph **graph, Node ***frontier, const void **edges, size_t *count), {
  static const u64 DEFAULT_EDGES[256] = {};
  describe_capture(stream, status, id, graph, frontier, count);
  if (edges) *edges = DEFAULT_EDGES;
})
