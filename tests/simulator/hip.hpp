// The front that answers as libamdhip64.so.
#pragma once

#include <utility>

#include "streams.hpp"

namespace sim::hip {

inline thread_local Gpu* selected = &gpus[HIP][0];
inline thread_local int last_error = SUCCESS;

inline int remember(int status) {
  if (status && status != NOT_READY) last_error = status;
  return status;
}

#define CALL(name, parameters, ...) \
  EXPORT int name parameters { return remember(serve(#name, selected, [&] { __VA_ARGS__; })); }

struct KernelNode {
  Dim block;
  void** extra;
  Handle function;
  Dim grid;
  void** arguments;
  unsigned shared;
  Work work() const { return kernel_work(function, grid, block, shared, arguments); }
};
struct PointerAttribute { int type, device; Word on_device, on_host; int managed; unsigned flags; };
struct CopyEnd { Word array, x, y, z, address, pitch, width, height; };
struct CopyNode { CopyEnd source, destination; size_t width, height, depth; int kind; };

// The fields of hipDeviceProp_tR0600 that are filled in, at their offsets.
inline void describe(char* out, const Gpu& gpu) {
  auto put = [&](size_t offset, auto value) { memcpy(out + offset, &value, sizeof value); };
  memset(out, 0, 1472);
  strcpy(out, "Simulated HIP device");
  memset(out + 256, 0xA0, 15);  // uuid
  put(271, char(gpu.index));
  put(296, size_t(gpu.default_shared));  // sharedMemPerBlock
  put(308, gpu.warp);  // warpSize
  put(352, size_t(64 << 10));  // totalConstMem
  put(388, PROCESSORS);  // multiProcessorCount
  put(584, 0x20 + gpu.index);  // pciBusID
  put(676, 1);  // concurrentManagedAccess
  strcpy(out + 1160, "gfx90a:sramecc+:xnack-");  // gcnArchName
}

inline PointerAttribute pointer_attribute(Word address) {
  Allocation* found = holding(address);
  if (!found || found->gpu->vendor != HIP) return {0, -2};
  int type = found->memory == PINNED ? 1 : found->memory == DEVICE ? 2 : 3;
  return {type, found->gpu->index, address, type == 2 ? 0 : address, type == 3};
}

inline void check_place(int device) {
  if (device != -1) numbered(HIP, device);
}

inline void drain_and_destroy(Handle handle) {
  auto stream = own<Stream>(handle);
  objects.erase(handle);
  if (stream->tail && !stream->tail->done && !stream->gpu->fault)
    await(*stream->gpu, stream->tail, "until the stream is idle");
}

EXPORT int hipGetLastError() { return std::exchange(last_error, SUCCESS); }

CALL(hipInit, (unsigned flags), require(!flags); start_device())
CALL(hipRuntimeGetVersion, (int* version), *version = 60342134)
CALL(hipGetDeviceCount, (int* count), start_device(); *count = DEVICES)
CALL(hipGetDevicePropertiesR0600, (char* out, int index), describe(out, numbered(HIP, index)))
CALL(hipGetDevice, (int* index), *index = selected->index)
CALL(hipSetDevice, (int index), selected = &numbered(HIP, index))
CALL(hipDeviceGetStreamPriorityRange, (int* least, int* greatest),
     current(); *least = 1; *greatest = -1)
CALL(hipDeviceSynchronize, (), synchronize_device())

CALL(hipMalloc, (Word* address, size_t size), *address = allocate(DEVICE, size))
CALL(hipHostMalloc, (Word* address, size_t size, unsigned flags),
     if (!(flags & 0x40000000)) violate("kernels' writes need hipHostMallocCoherent to be seen");
     *address = allocate(PINNED, size))
CALL(hipMallocManaged, (Word* address, size_t size, unsigned flags),
     require(flags == 1); *address = allocate(MANAGED, size))
CALL(hipMallocAsync, (Word* address, size_t, Handle stream),
     submit(stream, {ALLOCATE}); *address = 0)
CALL(hipFree, (Word address), deallocate(address, false))
CALL(hipHostFree, (Word address), deallocate(address, true))
CALL(hipMemGetInfo, (size_t* free, size_t* total), memory_info(free, total))
CALL(hipPointerGetAttributes, (PointerAttribute* out, Word address),
     *out = pointer_attribute(address))
CALL(hipMemAdvise, (Word address, size_t size, int advice, int device),
     current(); require_managed(address, size); require(1 <= advice && advice <= 6);
     check_place(device))
CALL(hipMemPrefetchAsync, (Word address, size_t size, int device, Handle stream),
     require_managed(address, size); check_place(device); submit(stream, {}))
CALL(hipMemcpyAsync, (Word to, Word from, size_t size, int kind, Handle stream),
     require(0 <= kind && kind <= 4); copy(to, from, size, stream))
CALL(hipMemsetAsync, (Word to, int byte, size_t size, Handle stream), fill(to, byte, size, stream))

CALL(hipModuleLoadData, (Handle* module, const char* image), *module = load_module(image))
CALL(hipModuleUnload, (Handle module), unload_module(module))
CALL(hipModuleGetFunction, (Handle* function, Handle module, const char* name),
     *function = get_function(module, name))
CALL(hipModuleLaunchKernel, (Handle function, unsigned x, unsigned y, unsigned z, unsigned width,
                             unsigned height, unsigned depth, unsigned shared, Handle stream,
                             void** arguments, void** extra),
     require(!extra);
     submit(stream, kernel_work(function, {x, y, z}, {width, height, depth}, shared, arguments)))

CALL(hipStreamCreateWithFlags, (Handle* stream, unsigned), *stream = create_stream(0, false))
CALL(hipStreamCreateWithPriority, (Handle* stream, unsigned flags, int priority),
     if (flags != 1) violate("the stream would wait for the default stream");
     *stream = create_stream(priority, true))
CALL(hipStreamGetPriority, (Handle stream, int* priority),
     *priority = find_stream(stream)->priority)
CALL(hipStreamDestroy, (Handle stream), drain_and_destroy(stream))
CALL(hipStreamSynchronize, (Handle stream), synchronize_stream(stream))
CALL(hipStreamWaitEvent, (Handle stream, Handle event, unsigned), wait_event(stream, event))
CALL(hipStreamWriteValue64, (Handle stream, Word address, Word value, unsigned),
     write_word(stream, address, value))
CALL(hipStreamBeginCapture, (Handle stream, int mode), begin_capture(stream, mode))
CALL(hipStreamEndCapture, (Handle stream, Handle* graph), *graph = end_capture(stream))
CALL(hipThreadExchangeStreamCaptureMode, (int* mode), exchange_capture_mode(mode))
CALL(hipLaunchHostFunc, (Handle stream, void*, void*), submit(stream, {HOST}))

CALL(hipEventCreateWithFlags, (Handle* event, unsigned flags),
     if (!(flags & 0x80000000)) violate("the host needs hipEventReleaseToSystem to see results");
     *event = create_event(!(flags & 2)))
CALL(hipEventDestroy, (Handle event), destroy<Event>(event))
CALL(hipEventRecord, (Handle event, Handle stream), record(event, stream))
CALL(hipEventElapsedTime, (float* ms, Handle start, Handle end), *ms = elapsed_ms(start, end))
EXPORT int hipStreamQuery(Handle stream) {
  return remember(query_stream("hipStreamQuery", selected, stream));
}
EXPORT int hipEventQuery(Handle event) { return remember(query("hipEventQuery", selected, event)); }

#define NODE Handle *node, Handle graph, const Handle *after, size_t count
CALL(hipGraphCreate, (Handle* graph, unsigned), *graph = create<Graph>()->handle)
CALL(hipGraphDestroy, (Handle graph), destroy_graph(graph))
CALL(hipGraphAddKernelNode, (NODE, const KernelNode* kernel),
     *node = add_node(graph, after, count, kernel->work()))
CALL(hipGraphAddEmptyNode, (NODE), *node = add_node(graph, after, count, {}))
CALL(hipGraphAddEventRecordNode, (NODE, Handle event),
     *node = add_node(graph, after, count, record_work(event)))
CALL(hipGraphAddChildGraphNode, (NODE, Handle child),
     *node = add_node(graph, after, count, child_work(child)))
CALL(hipGraphGetNodes, (Handle graph, Handle* nodes, size_t* count),
     list_nodes(graph, nodes, count))
CALL(hipGraphGetEdges, (Handle graph, Handle* from, Handle* to, size_t* count),
     list_edges(graph, from, to, count))
#define EDGES Handle graph, const Handle *from, const Handle *to, size_t count
CALL(hipGraphAddDependencies, (EDGES), while (count--) set_edge(graph, *from++, *to++, true))
CALL(hipGraphRemoveDependencies, (EDGES), while (count--) set_edge(graph, *from++, *to++, false))
#undef EDGES
CALL(hipGraphNodeGetType, (Handle node, int* kind), *kind = own<Node>(node)->work->kind)
CALL(hipGraphMemcpyNodeGetParams, (Handle node, CopyNode* out),
     auto work = node_work(node, COPY);
     *out = {{0, 0, 0, 0, work->source}, {0, 0, 0, 0, work->destination}, work->size, 1, 1, 4})
CALL(hipGraphInstantiateWithFlags, (Handle* executable, Handle graph, Word),
     *executable = instantiate(graph))
CALL(hipGraphExecKernelNodeSetParams, (Handle executable, Handle node, const KernelNode* kernel),
     update_kernel(executable, node, kernel->work()))
CALL(hipGraphLaunch, (Handle executable, Handle stream), launch_graph(executable, stream))
CALL(hipGraphExecDestroy, (Handle executable), unsafe_in_capture(); destroy<Executable>(executable))

#undef NODE
#undef CALL

}  // namespace sim::hip
