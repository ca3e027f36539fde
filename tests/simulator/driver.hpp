// The calls of a GPU driver, in no vendor's spelling, with the rules that each one checks.
#pragma once

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine.hpp"

namespace sim {

constexpr int QUEUE_DEPTH = 1021;
inline std::string& scratch_directory = *new std::string;
inline auto& captures = *new vector<shared_ptr<Capture>>;
inline thread_local int capture_mode = GLOBAL;

inline bool is_mine(const Capture& capture) { return pthread_equal(capture.thread, pthread_self()); }

// Refuses the call if it conflicts with any captures, and invalidates those.
template <class Conflicts> void forbid_during(Conflicts conflicts) {
  bool refused = false;
  for (auto& capture : captures)
    if (conflicts(*capture)) refused = capture->invalidated = true;
  require(!refused, CAPTURE_UNSUPPORTED);
}

// For the calls that the vendors call potentially unsafe. The thread's mode decides.
inline void unsafe_in_capture() {
  forbid_during([](Capture& capture) {
    if (capture_mode == RELAXED || capture.mode == RELAXED) return false;
    return is_mine(capture) || (capture_mode == GLOBAL && capture.mode == GLOBAL);
  });
}

// For the calls that a capture of their stream cannot record.
inline void forbid_in_capture(const Stream& stream) {
  forbid_during([&](Capture& capture) { return &capture == stream.frontier.capture.lock().get(); });
}

inline void pause_unlocked(Word ns) {
  if (instant) return;
  Unlock unlock;
  timespec time = as_timespec(ns);
  nanosleep(&time, nullptr);
}

// Keeps other threads from launching, until the device is idle if asked, and then for `ns`.
inline void monopolise(Gpu& gpu, bool until_idle, Word ns, const char* why) {
  blocks(why);
  ++gpu.monopolists;
  if (until_idle) wait_until([&] { return !gpu.unfinished || gpu.fault; });
  pause_unlocked(ns);
  --gpu.monopolists;
  pthread_cond_broadcast(&progress);
}

// It cannot wait for a stream that is being captured, so it invalidates the capture of any thread.
inline void synchronize_device() {
  Gpu& gpu = current();
  blocks("until the device is idle");
  forbid_during([](Capture&) { return true; });
  wait_until([&] { return !gpu.unfinished || gpu.fault; });
}

// Memory

inline Word allocate(Memory memory, size_t size) {
  unsafe_in_capture();
  Gpu& gpu = current();
  Word pinning = std::min<Word>(50 * MICROSECOND + size / 4, 5 * MILLISECOND);
  if (memory == PINNED) monopolise(gpu, false, pinning, "to pin memory");
  return reserve(gpu, memory, size);
}

inline void deallocate(Word address, bool pinned) {
  unsafe_in_capture();
  Gpu& gpu = context();
  monopolise(gpu, true, 50 * MICROSECOND, "until the device is idle");
  Allocation* allocation = holding(address);
  bool valid = allocation && Word(allocation->start) == address &&
               pinned == (allocation->memory == PINNED);
  if (!valid) violate("not the start of a live allocation of that kind");
  require(valid);
  if (allocation->gpu != &gpu) violate("the memory's device is not the current one");
  // A fault ends the wait above, but not the kernel or copy that was under way.
  wait_until([&] { return !gpu.fault || busy != &gpu; });
  retire(*allocation);
  current();
}

inline void memory_info(size_t* free, size_t* total) {
  Gpu& gpu = current();
  *free = gpu.capacity - gpu.used;
  *total = CAPACITY;
}

inline void require_managed(Word address, size_t size) {
  Allocation* allocation = holding(address);
  require(size && allocation && allocation->memory == MANAGED);
  require(holding(address + size - 1) == allocation);
}

// Modules

inline Handle load_module(const char* image) {
  unsafe_in_capture();
  monopolise(current(), true, 50 * MICROSECOND, "until the device is idle");
  current();
  auto header = reinterpret_cast<const Elf64_Ehdr*>(image);
  require(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_X86_64, INVALID_IMAGE);
  // The loader knows a library by its path, so each load gets a new one.
  static long loads = 0;
  auto path = scratch_directory + "/" + std::to_string(getpid()) + "-" + std::to_string(++loads);
  void* library = nullptr;
  if (FILE* file = fopen(path.c_str(), "wb")) {
    Unlock unlock;
    fwrite(image, 1, header->e_shoff + header->e_shnum * header->e_shentsize, file);
    fclose(file);
    library = dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
  }
  if (!library) violate(std::string("cannot load a module: ") + (dlerror() ?: path.c_str()));
  require(library, INVALID_IMAGE);
  auto module = create<Module>();
  module->library = library;
  *static_cast<Processor**>(dlsym(library, "sim_processor")) = &processor;
  module->dynamic = static_cast<char*>(dlsym(library, "sim_shared"));
  auto segments = reinterpret_cast<const Elf64_Phdr*>(image + header->e_phoff);
  for (int n = 0; n < header->e_phnum; ++n)
    if (segments[n].p_type == PT_TLS) module->shared_size = segments[n].p_memsz;
  return module->handle;
}

inline void unload_module(Handle handle) {
  unsafe_in_capture();
  auto module = own<Module>(handle);
  monopolise(*module->gpu, true, 0, "until the device is idle");
  module->unloaded = true;
  for (Handle function : module->functions) objects.erase(function);
  objects.erase(handle);
}

// The shim's own byte, with its padding, is not the kernel's.
inline size_t static_shared(const Module& module) { return (module.shared_size - 1) / 16 * 16; }

inline Handle get_function(Handle handle, const std::string& name) {
  auto module = own<Module>(handle);
  void* entry = dlsym(module->library, ("sim_kernel_" + name).c_str());
  require(entry && dlsym(module->library, name.c_str()), NOT_FOUND);
  auto function = create<Function>();
  function->module = module;
  function->entry = static_cast<const Entry*>(entry);
  size_t room = module->gpu->default_shared;
  function->most_dynamic = room - std::min(room, static_shared(*module));
  module->functions.push_back(function->handle);
  return function->handle;
}

// Work

inline Work kernel_work(Handle handle, Dim grid, Dim block, unsigned shared, void** arguments) {
  Gpu& gpu = current();
  auto function = own<Function>(handle);
  require(volume(grid) && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536);
  require(volume(block) && block.x <= 1024 && block.y <= 1024 && volume(block) <= 1024);
  require(gpu.vendor == HIP ? Word(grid.x) * block.x < 1ull << 32 : block.z <= 64);
  require(shared <= function->most_dynamic);
  const Entry& entry = *function->entry;
  require(volume(block) <= entry.most_threads, gpu.vendor == HIP ? LAUNCH_FAILED : INVALID_VALUE);
  Work work{KERNEL, {function, grid, block, shared, vector<Word>(entry.count)}};
  for (unsigned n = 0; n < entry.count; ++n) {
    Word& word = work.launch.arguments[n];
    require(entry.parameters[n].size <= sizeof word, NOT_SUPPORTED);
    memcpy(&word, arguments[n], entry.parameters[n].size);
    if (entry.parameters[n].is_pointer && !instant) check_pointer_argument(gpu, word);
  }
  return work;
}

// Graphs

struct Executable : Object {
  shared_ptr<Graph> graph;
  std::unordered_map<Handle, Node*> nodes;
  vector<shared_ptr<Condition>> conditions;
  Op last;
};

// HIP numbers nodes without a lock, and loses one of two that share a number. A capture in global
// mode is another library's, which the back end can do nothing about.
inline int instantiating = 0;
inline void check_sole_builder() {
  bool others = instantiating;
  for (auto& capture : captures)
    others |= capture->graph->gpu->vendor == HIP && capture->mode != GLOBAL && !is_mine(*capture);
  if (context().vendor == HIP && others) violate("two threads make graph nodes at once");
}

inline Handle add_node(Graph& graph, const Handle* after, size_t count, Work work) {
  check_sole_builder();
  require(!graph.is_body || work.kind != RECORD, NOT_SUPPORTED);
  vector<size_t> ranks;
  for (size_t n = 0; n < count; ++n) {
    auto earlier = own<Node>(after[n]);
    require(earlier->graph == graph.handle);
    ranks.push_back(earlier->rank);
  }
  std::sort(ranks.begin(), ranks.end());
  require(std::adjacent_find(ranks.begin(), ranks.end()) == ranks.end());
  auto node = create<Node>();
  node->work = std::make_shared<Work>(std::move(work));
  node->graph = graph.handle;
  node->rank = graph.nodes.size();
  node->after = std::move(ranks);
  graph.nodes.push_back(node);
  return node->handle;
}

inline Handle add_node(Handle graph, const Handle* after, size_t count, Work work) {
  current();
  return add_node(*own<Graph>(graph), after, count, std::move(work));
}

inline Work record_work(Handle event) {
  Work work{RECORD};
  work.event = own<Event>(event)->handle;
  return work;
}

// A copy that later changes to the original leave alone. `executable` learns what is in it.
inline shared_ptr<Graph> snapshot(const Graph& graph, Executable* executable) {
  auto copy = std::make_shared<Graph>(graph);
  for (auto& node : copy->nodes) {
    node = std::make_shared<Node>(*node);
    if (executable) executable->nodes[node->handle] = node.get();
    if (!node->work->body) continue;
    auto work = std::make_shared<Work>(*node->work);
    work->body = snapshot(*work->body, work->kind == LOOP ? executable : nullptr);
    node->work = work;
  }
  if (executable)
    for (auto& condition : graph.conditions) executable->conditions.push_back(condition);
  return copy;
}

inline Work child_work(Handle graph) {
  Work work{CHILD};
  work.body = snapshot(*own<Graph>(graph), nullptr);
  for (auto& node : work.body->nodes) {
    Kind kind = node->work->kind;
    require(kind != ALLOCATE && kind != LOOP && kind != RECORD, NOT_SUPPORTED);
  }
  return work;
}

inline void forget(const Graph& graph) {
  for (auto& node : graph.nodes) {
    if (node->work->kind == LOOP) forget(*node->work->body);
    objects.erase(node->handle);
  }
  for (auto& condition : graph.conditions) objects.erase(condition->handle);
  objects.erase(graph.handle);
}

inline void destroy_graph(Handle handle) {
  auto graph = own<Graph>(handle);
  if (graph->is_body) violate("a loop's body belongs to its node");
  require(!graph->is_body);
  forget(*graph);
}

inline void list_nodes(Handle handle, Handle* nodes, size_t* count) {
  auto graph = own<Graph>(handle);
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  for (size_t n = 0; nodes && n < *count; ++n) nodes[n] = graph->nodes[n]->handle;
}

inline shared_ptr<const Work> node_work(Handle node, Kind kind) {
  auto work = own<Node>(node)->work;
  require(work->kind == kind);
  return work;
}

inline void list_edges(Handle handle, Handle* from, Handle* to, size_t* count) {
  auto graph = own<Graph>(handle);
  size_t found = 0;
  for (auto& node : graph->nodes)
    for (size_t earlier : node->after) {
      if (from && found < *count) from[found] = graph->nodes[earlier]->handle, to[found] = node->handle;
      ++found;
    }
  *count = from ? std::min(*count, found) : found;
}

inline void set_edge(Handle graph, Handle from, Handle to, bool present) {
  auto earlier = own<Node>(from), later = own<Node>(to);
  auto found = std::find(later->after.begin(), later->after.end(), earlier->rank);
  require(earlier->graph == graph && later->graph == graph);
  require(present == (found == later->after.end()));
  if (present) later->after.push_back(earlier->rank);
  else later->after.erase(found);
}

inline bool is_linear(const Graph& graph) {
  int roots = 0;
  vector<int> successors(graph.nodes.size());
  for (auto& node : graph.nodes) {
    if (node->after.size() > 1 || (node->work->body && !is_linear(*node->work->body))) return false;
    if (node->after.empty() ? roots++ : successors[node->after[0]]++) return false;
  }
  return true;
}

inline Handle instantiate(Handle handle) {
  unsafe_in_capture();
  auto graph = own<Graph>(handle);
  require(!graph->is_body);
  if (current().vendor == HIP) {
    if (!is_linear(*graph)) violate("HIP may lose the edges of a graph that has branches");
    check_sole_builder();
    ++instantiating;
    pause_unlocked(50 * MICROSECOND);
    --instantiating;
  }
  auto executable = create<Executable>();
  executable->graph = snapshot(*graph, executable.get());
  for (auto& condition : executable->conditions)
    if (!condition->used) violate("a condition belongs to no node");
  return executable->handle;
}

inline void update_kernel(Handle handle, Handle node, Work work) {
  auto executable = own<Executable>(handle);
  auto found = executable->nodes.find(own<Node>(node)->handle);
  require(found != executable->nodes.end() && found->second->work->kind == KERNEL);
  if (executable->gpu->vendor == HIP && executable->last && !executable->last->done)
    violate("a graph was updated in flight, which on HIP changes that launch too");
  found->second->work = std::make_shared<Work>(std::move(work));
}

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
    for (auto& node : executable->graph->nodes)
      if (node->work->kind == RECORD) set_record(node->work->event, start);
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
