// The whole library: the fronts, and the controls that the Python package calls.

#include "blas_fronts.hpp"
#include "cuda.hpp"
#include "hip.hpp"

using namespace sim;

namespace {

auto& holds = *new std::map<Word, Op>;

template <class Action> void for_each_gpu(Action action) {
  for (auto& vendor : gpus)
    for (Gpu& gpu : vendor) action(gpu);
}

// Lines of a count and a name, valid until this thread's next report.
const char* report(const std::map<std::string, long>& counts) {
  thread_local std::string text;
  text.clear();
  for (auto& [name, count] : counts) text += std::to_string(count) + " " + name + "\n";
  return text.c_str();
}

}  // namespace

EXPORT void sim_set_directory(const char* path) { scratch_directory = path; }

EXPORT void sim_reset(Word seed) {
  Lock lock;
  for (auto& [token, hold] : holds) release(hold);
  holds.clear();
  // Faulting drops whatever the last test left running.
  for_each_gpu([](Gpu& gpu) { set_fault(gpu, LAUNCH_FAILED); });
  wait_until([] { return !unfinished || forked; });
  for_each_gpu([](Gpu& gpu) { gpu.fault = SUCCESS, gpu.capacity = CAPACITY; });
  chance = {seed};
  junk = "\xCB\xFF\x7B"[chance.below(3)];
  instant = false;
  cuda::driver_version = cuda::DRIVER_VERSION, cuda::capability = cuda::CAPABILITY;
  violations.clear();
  call_counts.clear();
  take_signals();
}

EXPORT int sim_watch(int on) { return std::exchange(caller.watched, on); }

EXPORT void sim_blocks(const char* call, const char* why) {
  Lock lock;
  caller.call = call;
  blocks(why);
}

// Returns 0 if there is no such stream.
EXPORT Word sim_hold(Handle handle) {
  static Word tokens = 0;
  Lock lock;
  auto stream = look_up<Stream>(handle);
  if (!stream) return 0;
  append(*stream, holds[++tokens] = operation(stream->gpu));
  return tokens;
}

EXPORT void sim_release(Word token) {
  Lock lock;
  if (auto hold = holds.extract(token)) release(hold.mapped());
}

EXPORT void sim_limit_memory(Word size) {
  Lock lock;
  for_each_gpu([&](Gpu& gpu) { gpu.capacity = std::min<Word>(gpu.used + size, CAPACITY); });
}

EXPORT void sim_fault(int index) {
  Lock lock;
  for_each_gpu([&](Gpu& gpu) {
    if (index < 0 || index == gpu.index) set_fault(gpu, ILLEGAL_ADDRESS);
  });
}

EXPORT void sim_pose_as(int driver_version, int capability) {
  Lock lock;
  cuda::driver_version = driver_version, cuda::capability = capability;
}

EXPORT void sim_instant(int on) {
  Lock lock;
  instant = on;
}

EXPORT const char* sim_violations() {
  Lock lock;
  return report(violations);
}

EXPORT const char* sim_calls() {
  Lock lock;
  return report({call_counts.begin(), call_counts.end()});
}

EXPORT const char* sim_live() {
  Lock lock;
  std::map<std::string, long> counts;
  for (auto name : {"bytes", "allocations", "streams", "events", "graphs", "modules", "blas"})
    counts[name];
  for (auto& [end, allocation] : allocations) {
    if (allocation.freed) continue;
    counts["bytes"] += allocation.size;
    ++counts["allocations"];
  }
  for (auto& [handle, shared] : objects) {
    Object* object = shared.get();
    if (dynamic_cast<Stream*>(object)) ++counts["streams"];
    if (dynamic_cast<Event*>(object)) ++counts["events"];
    if (dynamic_cast<Graph*>(object) || dynamic_cast<Executable*>(object)) ++counts["graphs"];
    if (dynamic_cast<Module*>(object)) ++counts["modules"];
    if (dynamic_cast<Blas*>(object)) ++counts["blas"];
  }
  return report(counts);
}
