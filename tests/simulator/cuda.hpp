// The front that answers as libcuda.so.1. Names are unsuffixed, as cuGetProcAddress is asked.
#pragma once

#include "streams.hpp"

namespace sim::cuda {

inline thread_local vector<Gpu*> contexts;
constexpr int DRIVER_VERSION = 13000, CAPABILITY = 90;
inline int driver_version = DRIVER_VERSION, capability = CAPABILITY;
inline Gpu* top() { return contexts.empty() ? nullptr : contexts.back(); }

#define CALL(name, parameters, ...) \
  EXPORT int name parameters { return serve(#name, top(), [&] { __VA_ARGS__; }); }

struct Location { int type, id; };
struct Edge { unsigned char from_port, to_port, type, reserved[5]; };
struct KernelNode {
  Handle function;
  Dim grid, block;
  unsigned shared;
  void **arguments, **extra;
  Work work() const { return kernel_work(function, grid, block, shared, arguments); }
};
struct ConditionalNode {
  int type, reserved[3];
  Handle condition;
  int repeats;
  unsigned size;
  Handle* bodies;
  Gpu* context;
};
struct CopyEnd {
  size_t x, y, z, level;
  int type;
  Word host, device, array, reserved, pitch, height;
};
struct CopyNode { CopyEnd source, destination; size_t width, height, depth; };

inline int attribute(int number, const Gpu& gpu) {
  switch (number) {
    case 8: return gpu.default_shared;
    case 9: return 64 << 10;  // Constant memory.
    case 10: return gpu.warp;
    case 16: return PROCESSORS;
    case 33: return 0x10 + gpu.index;  // PCI bus, device and domain.
    case 34: case 50: return 0;
    case 75: return capability / 10;
    case 76: return capability % 10;
    case 89: return 1;  // Concurrent managed access.
    case 97: return gpu.most_shared;
    default: throw INVALID_VALUE;
  }
}

inline void pointer_attribute(int number, void* out, Word address) {
  Allocation* found = holding(address);
  if (found && found->gpu->vendor != CUDA) found = nullptr;
  switch (number) {
    case 2: *static_cast<unsigned*>(out) = !found ? 0 : found->memory == PINNED ? 1 : 2; break;
    case 3: *static_cast<Word*>(out) = found ? address : 0; break;
    case 4: *static_cast<Word*>(out) = found && found->memory == DEVICE ? 0 : address; break;
    case 8: *static_cast<bool*>(out) = found && found->memory == MANAGED; break;
    case 9: *static_cast<int*>(out) = found ? found->gpu->index : -2; break;
    default: throw INVALID_VALUE;
  }
}

inline void check(Location place) {
  require(place.type == 1 || place.type == 2);
  if (place.type == 1) numbered(CUDA, place.id);
}

inline CopyEnd copy_end(Word address) {
  Allocation* allocation = holding(address);
  bool on_host = !allocation || allocation->memory == PINNED;
  return {0, 0, 0, 0, on_host ? 1 : 2, on_host ? address : 0, on_host ? 0 : address};
}

inline void add_edge(Handle graph, Handle from, Handle to, const Edge* edge) {
  auto earlier = own<Node>(from), later = own<Node>(to);
  require(earlier->graph == graph && later->graph == graph && earlier->rank < later->rank);
  if (!edge || !edge->type) return later->after.push_back(earlier->rank);
  require(edge->from_port == 1 && earlier->work->kind == KERNEL && later->work->kind == KERNEL);
  later->chained_to = earlier->rank;
}

inline Handle add_loop(Handle graph, const Handle* after, size_t count, ConditionalNode& node) {
  require(node.type == LOOP && node.size == 1 && node.repeats <= 1 && node.context == &current());
  Work work{LOOP};
  work.condition = own<Condition>(node.condition);
  require(!work.condition->used);
  work.condition->used = true;
  work.repeats = node.repeats;
  work.body = create<Graph>();
  work.body->is_body = true;
  node.bodies = &work.body->handle;
  return add_node(graph, after, count, work);
}

// NVRTC asks for this table, and copes with a refusal.
EXPORT int cuGetExportTable(const void**, const void*) { return NOT_SUPPORTED; }

EXPORT int cuGetProcAddress_v2(const char* name, void** function, int, Word, int*) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, name);
  return *function ? SUCCESS : NOT_FOUND;
}

CALL(cuInit, (unsigned flags), require(!flags); start_device())
CALL(cuDriverGetVersion, (int* version), *version = driver_version)
CALL(cuDeviceGetCount, (int* count), *count = DEVICES)
CALL(cuDeviceGet, (int* device, int index), *device = numbered(CUDA, index).index)
CALL(cuDeviceGetName, (char* name, int size, int), snprintf(name, size, "Simulated CUDA device"))
CALL(cuDeviceGetUuid, (char* uuid, int index), memset(uuid, 0xC0, 15); uuid[15] = index)
CALL(cuDeviceGetAttribute, (int* value, int number, int index),
     *value = attribute(number, numbered(CUDA, index)))
CALL(cuDevicePrimaryCtxRetain, (Gpu** gpu, int index), *gpu = &numbered(CUDA, index))
CALL(cuCtxGetCurrent, (Gpu** gpu), *gpu = top())
CALL(cuCtxPushCurrent, (Gpu* gpu), require(gpu); contexts.push_back(gpu))
CALL(cuCtxPopCurrent, (Gpu** gpu), *gpu = &context(); contexts.pop_back())
EXPORT int cuCtxPushCurrent_v2(Gpu* gpu) { return cuCtxPushCurrent(gpu); }
EXPORT int cuCtxPopCurrent_v2(Gpu** gpu) { return cuCtxPopCurrent(gpu); }
CALL(cuCtxSetCurrent, (Gpu* gpu), if (top()) contexts.pop_back(); if (gpu) contexts.push_back(gpu))
CALL(cuCtxGetStreamPriorityRange, (int* least, int* greatest),
     current(); *least = 0; *greatest = -5)
CALL(cuCtxSynchronize, (), synchronize_device())
CALL(cuProfilerStart, (), current())
CALL(cuProfilerStop, (), current())

CALL(cuMemAlloc, (Word* address, size_t size), *address = allocate(DEVICE, size))
CALL(cuMemHostAlloc, (Word* address, size_t size, unsigned), *address = allocate(PINNED, size))
CALL(cuMemAllocManaged, (Word* address, size_t size, unsigned flags),
     require(flags == 1); *address = allocate(MANAGED, size))
CALL(cuMemAllocAsync, (Word* address, size_t, Handle stream),
     submit(stream, {ALLOCATE}); *address = 0)
CALL(cuMemFree, (Word address), deallocate(address, false))
CALL(cuMemFreeHost, (Word address), deallocate(address, true))
CALL(cuMemGetInfo, (size_t* free, size_t* total), memory_info(free, total))
CALL(cuPointerGetAttributes, (unsigned count, int* numbers, void** values, Word address),
     for (unsigned n = 0; n < count; ++n) pointer_attribute(numbers[n], values[n], address))
CALL(cuMemAdvise, (Word address, size_t size, int advice, Location place),
     current(); require_managed(address, size); require(1 <= advice && advice <= 6); check(place))
CALL(cuMemPrefetchAsync, (Word address, size_t size, Location place, unsigned flags, Handle stream),
     require_managed(address, size); check(place); require(!flags); submit(stream, {}))
CALL(cuMemcpyAsync, (Word to, Word from, size_t size, Handle stream), copy(to, from, size, stream))
CALL(cuMemsetD8Async, (Word to, unsigned char byte, size_t size, Handle stream),
     fill(to, byte, size, stream))

CALL(cuModuleLoadData, (Handle* module, const char* image), *module = load_module(image))
CALL(cuModuleUnload, (Handle module), unload_module(module))
CALL(cuModuleGetFunction, (Handle* function, Handle module, const char* name),
     *function = get_function(module, name))
CALL(cuFuncGetAttribute, (int* value, int number, Handle function),
     require(number == 1); *value = static_shared(*own<Function>(function)->module))
CALL(cuFuncSetAttribute, (Handle handle, int number, int value),
     auto function = own<Function>(handle);
     require(number == 8 && value + static_shared(*function->module) <= current().most_shared);
     function->most_dynamic = value)
CALL(cuFuncGetParamInfo, (Handle function, size_t index, size_t* offset, size_t* size),
     const Entry& entry = *own<Function>(function)->entry;
     require(index < entry.count); *offset = index * sizeof(Word);
     *size = entry.parameters[index].size)
CALL(cuLaunchKernel, (Handle function, unsigned x, unsigned y, unsigned z, unsigned width,
                      unsigned height, unsigned depth, unsigned shared, Handle stream,
                      void** arguments, void** extra),
     require(!extra);
     submit(stream, kernel_work(function, {x, y, z}, {width, height, depth}, shared, arguments)))

CALL(cuStreamCreate, (Handle* stream, unsigned), *stream = create_stream(0, false))
CALL(cuStreamCreateWithPriority, (Handle* stream, unsigned flags, int priority),
     if (flags != 1) violate("the stream would wait for the default stream");
     *stream = create_stream(priority, true))
CALL(cuStreamGetPriority, (Handle stream, int* priority), *priority = find_stream(stream)->priority)
CALL(cuStreamDestroy, (Handle stream), destroy<Stream>(stream))
CALL(cuStreamSynchronize, (Handle stream), synchronize_stream(stream))
CALL(cuStreamWaitEvent, (Handle stream, Handle event, unsigned), wait_event(stream, event))
CALL(cuStreamWriteValue64, (Handle stream, Word address, Word value, unsigned flags),
     require(!flags); write_word(stream, address, value))
CALL(cuStreamBeginCapture, (Handle stream, int mode), begin_capture(stream, mode))
CALL(cuStreamEndCapture, (Handle stream, Handle* graph), *graph = end_capture(stream))
CALL(cuThreadExchangeStreamCaptureMode, (int* mode), exchange_capture_mode(mode))
CALL(cuLaunchHostFunc, (Handle stream, void*, void*), submit(stream, {HOST}))

CALL(cuEventCreate, (Handle* event, unsigned flags), *event = create_event(!(flags & 2)))
CALL(cuEventDestroy, (Handle event), destroy<Event>(event))
CALL(cuEventRecord, (Handle event, Handle stream), record(event, stream))
CALL(cuEventSynchronize, (Handle event), synchronize_event(event))
CALL(cuEventElapsedTime, (float* ms, Handle start, Handle end), *ms = elapsed_ms(start, end))
EXPORT int cuStreamQuery(Handle stream) { return query_stream("cuStreamQuery", top(), stream); }
EXPORT int cuEventQuery(Handle event) { return query("cuEventQuery", top(), event); }

#define NODE Handle *node, Handle graph, const Handle *after
CALL(cuGraphCreate, (Handle* graph, unsigned), *graph = create<Graph>()->handle)
CALL(cuGraphDestroy, (Handle graph), destroy_graph(graph))
CALL(cuGraphAddKernelNode, (NODE, size_t count, const KernelNode* kernel),
     *node = add_node(graph, after, count, kernel->work()))
CALL(cuGraphAddEmptyNode, (NODE, size_t count), *node = add_node(graph, after, count, {}))
CALL(cuGraphAddEventRecordNode, (NODE, size_t count, Handle event),
     *node = add_node(graph, after, count, record_work(event)))
CALL(cuGraphAddChildGraphNode, (NODE, size_t count, Handle child),
     *node = add_node(graph, after, count, child_work(child)))
CALL(cuGraphAddNode, (NODE, const Edge* edges, size_t count, ConditionalNode* loop),
     require(!edges); *node = add_loop(graph, after, count, *loop))
CALL(cuGraphAddDependencies,
     (Handle graph, const Handle* from, const Handle* to, const Edge* edges, size_t count),
     for (size_t n = 0; n < count; ++n)
       add_edge(graph, from[n], to[n], edges ? edges + n : nullptr))
CALL(cuGraphConditionalHandleCreate,
     (Handle* handle, Handle graph, Gpu* gpu, unsigned initial, unsigned flags),
     require(gpu == &current());
     auto condition = own<Graph>(graph)->conditions.emplace_back(create<Condition>());
     condition->initial = initial; condition->resets = flags; *handle = condition->handle)
CALL(cuGraphGetNodes, (Handle graph, Handle* nodes, size_t* count), list_nodes(graph, nodes, count))
CALL(cuGraphNodeGetType, (Handle node, int* kind), *kind = own<Node>(node)->work->kind)
CALL(cuGraphMemcpyNodeGetParams, (Handle node, CopyNode* out),
     auto work = node_work(node, COPY);
     *out = {copy_end(work->source), copy_end(work->destination), work->size, 1, 1})
CALL(cuGraphInstantiateWithFlags, (Handle* executable, Handle graph, Word),
     *executable = instantiate(graph))
CALL(cuGraphExecKernelNodeSetParams, (Handle executable, Handle node, const KernelNode* kernel),
     update_kernel(executable, node, kernel->work()))
// It takes its context from the stream, whatever is current.
CALL(cuGraphLaunch, (Handle executable, Handle stream),
     if (auto known = look_up<Stream>(stream)) caller.gpu = known->gpu;
     launch_graph(executable, stream))
CALL(cuGraphExecDestroy, (Handle executable), unsafe_in_capture(); destroy<Executable>(executable))

#undef NODE
#undef CALL

}  // namespace sim::cuda
