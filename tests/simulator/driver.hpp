// A GPU driver's calls on memory and modules, in no vendor's spelling, and the rules of capture.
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
  function->signals = name == "signal_end";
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

}  // namespace sim
