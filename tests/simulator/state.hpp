// The devices, the handles that name their objects, and the record of broken rules.
// One lock guards everything; only kernels and copies run without it.
#pragma once

#include <pthread.h>
#include <time.h>

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "abi.hpp"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

using std::shared_ptr;
using std::vector;
using Handle = Word;

// Both vendors use these numbers.
enum Status {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
  INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_STATE = 401,
  NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700, LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
  CAPTURE_WRONG_THREAD = 908,
};

enum Vendor { CUDA, HIP };
constexpr int DEVICES = 2, PROCESSORS = 2;
constexpr size_t CAPACITY = 16ull << 30;
constexpr Word MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND;

struct Gpu {
  Vendor vendor;
  int index;
  unsigned warp, default_shared, most_shared;
  Status fault = SUCCESS;
  size_t used = 0, capacity = CAPACITY;
  long unfinished = 0;
  int monopolists = 0;  // Threads inside a call that keeps other threads from launching.
};

inline Gpu gpus[2][DEVICES] = {
    {{CUDA, 0, 32, 48 << 10, 227 << 10}, {CUDA, 1, 32, 48 << 10, 227 << 10}},
    {{HIP, 0, 64, 64 << 10, 64 << 10}, {HIP, 1, 64, 64 << 10, 64 << 10}}};

struct Object {
  Gpu* gpu = nullptr;
  Handle handle = 0;
  virtual ~Object() = default;
};

// Containers are never destroyed, because the device thread may outlive `exit`.
inline auto& objects = *new std::unordered_map<Handle, shared_ptr<Object>>;
inline auto& violations = *new std::map<std::string, long>;
inline auto& call_counts = *new std::unordered_map<const char*, long>;
inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
inline bool instant = false, forked = false;
inline unsigned char junk = 0xCB;

struct Caller {
  const char* call = "the device";
  Gpu* gpu = nullptr;
  bool watched = false;
};
inline thread_local Caller caller;

struct Lock {
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

struct Unlock {
  Unlock() { pthread_mutex_unlock(&mutex); }
  ~Unlock() { pthread_mutex_lock(&mutex); }
};

inline Word now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

inline timespec as_timespec(Word ns) { return {long(ns / 1000000000), long(ns % 1000000000)}; }

struct Random {
  Word state = 0;
  Word below(Word bound) {
    Word z = state += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return (z ^ z >> 31) % bound;
  }
};
inline Random chance;

inline void violate(const std::string& rule) { ++violations[caller.call + (": " + rule)]; }

inline void require(bool condition, Status status = INVALID_VALUE) {
  if (!condition) throw status;
}

inline void blocks(const char* why) {
  if (caller.watched) violate(std::string("blocks the event loop's thread, ") + why);
}

// The caller's device, whether or not it has faulted.
inline Gpu& context() {
  if (!caller.gpu) violate("no context is current");
  require(caller.gpu, INVALID_CONTEXT);
  return *caller.gpu;
}

inline Gpu& current() {
  Gpu& gpu = context();
  require(!gpu.fault, gpu.fault);
  return gpu;
}

inline Gpu& numbered(Vendor vendor, int index) {
  require(0 <= index && index < DEVICES, INVALID_DEVICE);
  return gpus[vendor][index];
}

// Handles are never reused, so a stale one is always caught.
inline Handle last_handle = 1ull << 40;

template <class T> shared_ptr<T> create() {
  auto object = std::make_shared<T>();
  object->gpu = &context();
  object->handle = last_handle += 16;
  objects[object->handle] = object;
  return object;
}

template <class T> shared_ptr<T> look_up(Handle handle) {
  auto found = objects.find(handle);
  return found == objects.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
}

// One of any device's objects.
template <class T> shared_ptr<T> find(Handle handle) {
  auto object = look_up<T>(handle);
  if (!object) violate("a handle was destroyed, or never existed");
  require(bool(object), INVALID_HANDLE);
  return object;
}

// One of the current device's objects.
template <class T> shared_ptr<T> own(Handle handle) {
  auto object = find<T>(handle);
  if (object->gpu != &context()) violate("the object's device is not the current one");
  return object;
}

// Runs one call of a front, turning a thrown status into a returned one.
template <class Body> int serve(const char* name, Gpu* gpu, Body body) {
  Lock lock;
  ++call_counts[name];
  caller.call = name;
  caller.gpu = gpu;
  try {
    if (forked) violate("called in a forked child");
    require(!forked, NOT_INITIALIZED);
    body();
    return SUCCESS;
  } catch (Status status) {
    return status;
  }
}

}  // namespace sim
