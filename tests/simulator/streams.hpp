// A driver's calls on streams and events, with the rules that each one checks.
#pragma once

#include "graphs.hpp"

namespace sim {

// Streams

inline shared_ptr<Stream> find_stream(Handle handle) {
  static auto& defaults = *new std::map<Gpu*, shared_ptr<Stream>>;
  Gpu& gpu = context();
  if (handle > (gpu.vendor == CUDA ? 2 : 0)) return own<Stream>(handle);
  auto& stream = defaults[&gpu];
  if (!stream) (stream = std::make_shared<Stream>())->gpu = &gpu;
  return stream;
}

inline Handle create_stream(int priority, bool ours) {
  current();
  auto stream = create<Stream>();
  stream->priority = priority;
  stream->ours = ours;
  return stream->handle;
}

inline void append(Stream& stream, const Op& op) {
  follow(op, stream.tail);
  stream.tail = op;
}

// Waits for a place in the stream's launch queue. The caller releases the operation.
inline Op admit(const shared_ptr<Stream>& stream, shared_ptr<const Work> work = nullptr) {
  Gpu& gpu = *stream->gpu;
  require(!stream->broken, CAPTURE_INVALIDATED);
  if (gpu.monopolists) blocks("while another thread loads, frees or pins");
  if (stream->depth >= QUEUE_DEPTH) blocks("until the launch queue has room");
  wait_until([&] { return gpu.fault || (!gpu.monopolists && stream->depth < QUEUE_DEPTH); });
  current();
  Op op = operation(&gpu, instant && !(work && work->kind == WORD) ? nullptr : std::move(work));
  op->queue = stream;
  ++stream->depth;
  append(*stream, op);
  return op;
}

inline void commit(const Op& op) {
  if (instant && op->waits == 1) advance(op);
  else release(op);
}

// Null if the stream is being captured.
inline Op submit(Handle handle, Work work) {
  current();
  auto stream = find_stream(handle);
  if (auto capture = stream->frontier.capture.lock()) {
    require(!capture->invalidated, CAPTURE_INVALIDATED);
    auto& last = stream->frontier.nodes;
    last = {add_node(*capture->graph, last.data(), last.size(), work)};
    return nullptr;
  }
  require(work.kind != HOST && work.kind != ALLOCATE, NOT_SUPPORTED);
  Op op = admit(stream, std::make_shared<Work>(std::move(work)));
  commit(op);
  return op;
}

inline void await(Gpu& gpu, Op op, const char* why) {
  blocks(why);
  wait_until([&] { return !op || op->done || gpu.fault; });
  require(!gpu.fault, gpu.fault);
}

inline void synchronize_stream(Handle handle) {
  auto stream = find_stream(handle);
  forbid_in_capture(*stream);
  unsafe_in_capture();
  await(*stream->gpu, stream->tail, "to synchronise");
}

inline void copy(Word destination, Word source, size_t size, Handle stream) {
  Gpu& gpu = current();
  require(check_range(gpu, destination, size) && check_range(gpu, source, size));
  Allocation *to = holding(destination), *from = holding(source);
  const char* why = !to || !from ? "to copy pageable memory"
                    : to->memory == PINNED && from->memory == PINNED ? "to copy pinned to pinned"
                    : nullptr;
  Op op = submit(stream, {COPY, {}, source, destination, size});
  if (op && why) await(gpu, op, why);
}

inline void fill(Word destination, int byte, size_t size, Handle stream) {
  require(check_range(current(), destination, size) && holding(destination));
  submit(stream, {FILL, {}, 0, destination, size, byte});
}

inline void write_word(Handle stream, Word address, Word value) {
  require(check_range(current(), address, sizeof value) && holding(address) && address % 8 == 0);
  submit(stream, {WORD, {}, value, address});
}

inline void launch_graph(Handle handle, Handle stream_handle) {
  current();
  auto executable = own<Executable>(handle);
  auto stream = find_stream(stream_handle);
  forbid_in_capture(*stream);
  Op start = admit(stream);
  if (instant) {
    for (auto& node : executable->graph->nodes) {
      const Work& work = *node->work;
      if (work.kind == RECORD) set_record(work.event, start);
      if (!work.launch.function || !work.launch.function->signals) continue;
      auto& words = work.launch.arguments;
      start->work = std::make_shared<Work>(Work{COUNT, {}, words[0], words[1]});
    }
    return commit(start);
  }
  Op end = operation(stream->gpu);
  end->queue = std::move(start->queue);
  append(*stream, end);
  follow(start, executable->last);
  executable->last = end;
  for (auto& condition : executable->conditions)
    if (condition->resets) condition->value = condition->initial;
  release(end);
  release(start);
  unfold(*executable->graph, start, end);
}

inline void begin_capture(Handle handle, int mode) {
  current();
  auto stream = own<Stream>(handle);
  require(!stream->broken, CAPTURE_INVALIDATED);
  require(stream->frontier.capture.expired(), ILLEGAL_STATE);
  if (mode == GLOBAL && stream->ours) violate("a capture in global mode breaks other threads' calls");
  captures.push_back(std::make_shared<Capture>(Capture{create<Graph>(), pthread_self(), mode}));
  stream->frontier = {captures.back()};
}

inline Handle end_capture(Handle handle) {
  auto stream = own<Stream>(handle);
  auto capture = stream->frontier.capture.lock();
  require(bool(capture), ILLEGAL_STATE);
  require(is_mine(*capture), CAPTURE_WRONG_THREAD);
  captures.erase(std::find(captures.begin(), captures.end(), capture));
  if (capture->invalidated) forget(*capture->graph);
  stream->broken = capture->invalidated && stream->gpu->vendor == HIP;
  require(!capture->invalidated, CAPTURE_INVALIDATED);
  return capture->graph->handle;
}

inline void exchange_capture_mode(int* mode) {
  require(GLOBAL <= *mode && *mode <= RELAXED);
  std::swap(*mode, capture_mode);
}

// Events

inline Handle create_event(bool timed) {
  current();
  auto event = create<Event>();
  event->timed = timed;
  return event->handle;
}

inline void record(Handle event, Handle stream) {
  current();
  own<Event>(event)->frontier = find_stream(stream)->frontier;
  if (!own<Event>(event)->frontier.capture.expired()) return;
  if (Op op = submit(stream, record_work(event))) set_record(event, op);
  own<Event>(event)->stream = stream;
}

inline shared_ptr<Event> recorded(Handle handle) {
  auto event = find<Event>(handle);
  if (!event->last) violate("a wait on an event that was never recorded orders nothing");
  return event;
}

inline void wait_event(Handle handle, Handle event) {
  current();
  auto stream = find_stream(handle);
  if (Frontier& mark = find<Event>(event)->frontier; auto capture = mark.capture.lock()) {
    // The stream joins the capture in which the event was recorded.
    if (stream->frontier.capture.lock() != capture) stream->frontier = {capture};
    auto& nodes = stream->frontier.nodes;
    for (Handle node : mark.nodes)
      if (std::find(nodes.begin(), nodes.end(), node) == nodes.end()) nodes.push_back(node);
    return;
  }
  forbid_in_capture(*stream);
  Op earlier = recorded(event)->last, op = admit(stream);
  follow(op, earlier);
  commit(op);
}

// Polling is too frequent to answer "not ready" by an exception.
inline int query(const char* name, Gpu* gpu, Handle handle) {
  bool pending = false;
  int status = serve(name, gpu, [&] {
    unsafe_in_capture();
    current();
    auto event = own<Event>(handle);
    if (gpu->vendor == HIP && event->stream) {
      auto stream = look_up<Stream>(event->stream);
      if (!stream) violate("HIP reads the stream of the event's last record, which was destroyed");
      else forbid_in_capture(*stream);
    }
    pending = event->last && !event->last->done;
    if (unfinished) hurry();
  });
  return pending ? NOT_READY : status;
}

inline int query_stream(const char* name, Gpu* gpu, Handle handle) {
  bool pending = false;
  int status = serve(name, gpu, [&] {
    unsafe_in_capture();
    current();
    auto stream = find_stream(handle);
    forbid_in_capture(*stream);
    pending = stream->tail && !stream->tail->done;
    if (unfinished) hurry();
  });
  return pending ? NOT_READY : status;
}

inline void synchronize_event(Handle event) {
  unsafe_in_capture();
  await(current(), recorded(event)->last, "to synchronise");
}

inline float elapsed_ms(Handle start, Handle end) {
  current();
  auto first = own<Event>(start), second = own<Event>(end);
  require(first->timed && second->timed && first->last && second->last, INVALID_HANDLE);
  require(first->last->done && second->last->done, NOT_READY);
  return static_cast<long long>(second->last->time - first->last->time) / 1e6;
}

template <class T> void destroy(Handle handle) { objects.erase(own<T>(handle)->handle); }

}  // namespace sim
