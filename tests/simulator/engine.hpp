// The device thread. Streams and graphs both become operations with dependencies, and it runs
// whichever are ready in the order most likely to show that a dependency is missing.
#pragma once

#include <signal.h>
#include <sys/prctl.h>

#include <functional>

#include "kernel.hpp"

namespace sim {

// The types of graph node, as CUDA numbers them. HIP agrees on those that it has.
enum Kind { KERNEL, COPY, FILL, HOST, CHILD, EMPTY, RECORD = 7, ALLOCATE = 10, WORD = 12, LOOP = 13,
            COUNT = -1 };

struct Graph;
struct Operation;

struct Condition : Object {
  unsigned value = 1, initial = 0;
  bool resets = false, used = false;
};

struct Range {
  Word address;
  size_t size;
};

// A kernel of a vendor's library, which the simulator computes itself.
struct LibraryCall {
  vector<Range> ranges;  // All the memory that it touches.
  std::function<void()> run;
};

struct Work {
  Kind kind = EMPTY;
  Launch launch;
  Word source = 0, destination = 0;
  size_t size = 0;
  int byte = 0;
  Handle event = 0;
  shared_ptr<Graph> body;
  shared_ptr<Condition> condition;
  bool repeats = false;
  shared_ptr<const LibraryCall> library;  // For a KERNEL that has no launch.
};

struct Node : Object {
  shared_ptr<const Work> work;
  Handle graph;
  size_t rank;
  vector<size_t> after;
  long chained_to = -1;
};

struct Graph : Object {
  vector<shared_ptr<Node>> nodes;
  vector<shared_ptr<Condition>> conditions;
  bool is_body = false;
};

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
  shared_ptr<Graph> graph;
  pthread_t thread;
  int mode;
  bool invalidated = false;
};

// A place in a capture: the nodes that the next one will follow.
struct Frontier {
  std::weak_ptr<Capture> capture;
  vector<Handle> nodes;
};

struct Stream : Object {
  shared_ptr<Operation> tail;
  int depth = 0, priority = 0;
  Frontier frontier;
  bool ours = false;  // Made as the back ends make theirs, and not as another library's.
  bool broken = false;
};

struct Operation {
  Gpu* gpu;
  shared_ptr<const Work> work;
  shared_ptr<Stream> queue;  // Set if it takes a place in that stream's launch queue.
  int waits = 1;
  bool done = false, entered = false;
  Word time = 0;
  vector<shared_ptr<Operation>> followers, early_followers;
  shared_ptr<Operation> predecessor;
  std::unique_ptr<Kernel> kernel;
};
using Op = shared_ptr<Operation>;

struct Event : Object {
  Op last;
  bool timed;
  Frontier frontier;
  Handle stream = 0;  // Of its last record outside a graph.
};

inline auto& ready = *new vector<Op>;
inline auto& dozing = *new vector<Op>;
inline pthread_cond_t wake = PTHREAD_COND_INITIALIZER, progress = PTHREAD_COND_INITIALIZER;
inline bool hurried = false, sleeping = false, progressed = false;
inline long unfinished = 0;
inline Gpu* busy = nullptr;  // Whose operation the device thread is in.
inline thread_local bool is_device_thread = false;

// The device dawdles until someone asks after it, so that work piles up and can be reordered.
inline void hurry() {
  if (!hurried) pthread_cond_signal(&wake);
  hurried = true;
}

template <class Done> void wait_until(Done done) {
  while (!done()) {
    hurry();
    pthread_cond_wait(&progress, &mutex);
  }
}

inline void set_fault(Gpu& gpu, Status status) {
  if (!gpu.fault) gpu.fault = status;
  pthread_cond_broadcast(&progress);
}

// It waits for one `release`, besides what it is made to follow.
inline Op operation(Gpu* gpu, shared_ptr<const Work> work = nullptr) {
  auto op = std::make_shared<Operation>();
  op->gpu = gpu;
  op->work = std::move(work);
  ++gpu->unfinished;
  ++unfinished;
  return op;
}

inline void follow(const Op& op, const Op& earlier) {
  if (!earlier || earlier->done) return;
  ++op->waits;
  earlier->followers.push_back(op);
}

inline void release(const Op& op) {
  if (--op->waits) return;
  ready.push_back(op);
  if (sleeping) pthread_cond_signal(&wake);
}

inline void release_all(vector<Op>& ops) {
  for (const Op& op : ops) release(op);
  ops.clear();
}

inline void set_record(Handle handle, const Op& op) {
  auto event = own<Event>(handle);
  if (event->gpu->vendor == HIP && event->last && !event->last->done)
    violate("an event was recorded again while pending, which HIP leaves undefined");
  event->last = op;
}

// Puts one pass over a graph's nodes after `start` and before `end`.
inline void unfold(const Graph& graph, const Op& start, const Op& end) {
  vector<Op> ops;
  for (auto& node : graph.nodes) ops.push_back(operation(end->gpu, node->work));
  for (auto& node : graph.nodes) {
    const Op& op = ops[node->rank];
    if (node->after.empty()) follow(op, start);
    for (size_t earlier : node->after) follow(op, ops[earlier]);
    if (node->chained_to >= 0) {
      op->predecessor = ops[node->chained_to];
      op->predecessor->early_followers.push_back(op);
      ++op->waits;
    }
    follow(end, op);
  }
  for (const Op& op : ops) release(op);
  for (const Op& op : ops)
    if (op->work->kind == RECORD) set_record(op->work->event, op);
}

inline void finish(const Op& op) {
  op->done = progressed = true;
  op->time = now();
  if (op->queue) --op->queue->depth;
  op->kernel.reset();
  op->work.reset();
  op->queue.reset();
  op->predecessor.reset();
  release_all(op->early_followers);
  release_all(op->followers);
  --op->gpu->unfinished;
  if (!--unfinished) close_device_memory();
}

inline void run_kernel(const Op& op) {
  // Only one kernel of a chain is ever ahead of its turn, or a long chain would all doze at once.
  bool in_turn = !op->predecessor || op->predecessor->done;
  if (in_turn && !op->early_followers.empty()) {
    ready.push_back(op);
    return release_all(op->early_followers);
  }
  const Launch& launch = op->work->launch;
  if (!op->kernel) {
    if (launch.function->module->unloaded) violate("a kernel ran after its module was unloaded");
    op->kernel = std::make_unique<Kernel>(launch, chance.below(~0ull));
    // The signal handler would open these too, but more slowly.
    for (Word word : launch.arguments)
      if (Allocation* allocation = holding(word)) set_open(*allocation, true);
  }
  op->kernel->predecessor_done = in_turn;
  Kernel::Outcome outcome;
  {
    Unlock unlock;
    outcome = op->kernel->run();
  }
  if (op->kernel->split) violate("a warp is split between a shuffle and a barrier");
  if (outcome == Kernel::FAULTED) set_fault(*op->gpu, op->kernel->fault);
  if (outcome == Kernel::PREEMPTED) ready.push_back(op);
  else if (outcome == Kernel::DOZING) dozing.push_back(op);
  else finish(op);
}

// Lets the device thread reach some memory, or faults the device.
inline bool reach(Gpu& gpu, const vector<Range>& ranges) {
  for (auto [address, size] : ranges) {
    if (!check_range(gpu, address, size)) return set_fault(gpu, ILLEGAL_ADDRESS), false;
    if (Allocation* allocation = holding(address)) set_open(*allocation, true);
  }
  return true;
}

inline void run_library_call(Gpu& gpu, const LibraryCall& call) {
  if (!reach(gpu, call.ranges)) return;
  Unlock unlock;
  call.run();
}

inline void run_transfer(Gpu& gpu, const Work& work) {
  Word source = work.kind == COPY ? work.source : work.destination;
  if (!reach(gpu, {{work.destination, work.size}, {source, work.size}})) return;
  Unlock unlock;
  auto destination = reinterpret_cast<void*>(work.destination);
  if (work.kind == FILL) memset(destination, work.byte, work.size);
  else memmove(destination, reinterpret_cast<void*>(work.source), work.size);
}

// A WORD stores its `source`. A COUNT stands in for the kernel that signals, when none is run.
inline void store_word(const Work& work) {
  for (Word address : {work.destination, work.kind == COUNT ? work.source : work.destination}) {
    if (!holding(address)) return violate("a word was written after it was freed");
    set_open(*holding(address), true);
  }
  Word value = work.kind == COUNT ? ++*reinterpret_cast<Word*>(work.source) : work.source;
  __atomic_store_n(reinterpret_cast<Word*>(work.destination), value, __ATOMIC_RELEASE);
}

inline void advance(const Op& op) {
  if (!op->work || op->gpu->fault) return finish(op);
  const Work& work = *op->work;
  if (work.library) run_library_call(*op->gpu, *work.library);
  else if (work.kind == KERNEL) return run_kernel(op);
  if (work.kind == COPY || work.kind == FILL) run_transfer(*op->gpu, work);
  if (work.kind == WORD || work.kind == COUNT) store_word(work);
  bool may_enter = work.body && (!op->entered || work.repeats);
  if (may_enter && (work.kind == CHILD || work.condition->value)) {
    op->entered = true;
    op->waits = 1;
    unfold(*work.body, nullptr, op);
    return release(op);
  }
  finish(op);
}

inline void nap(Word ns) {
  timespec until = as_timespec(now() + ns);
  pthread_cond_clockwait(&wake, &mutex, CLOCK_MONOTONIC, &until);
}

inline void* run_device(void*) {
  static char signal_stack[1 << 16];
  stack_t alternate = {signal_stack, 0, sizeof signal_stack};
  sigaltstack(&alternate, nullptr);
  prctl(PR_SET_NAME, "simulated gpu");
  is_device_thread = true;
  Lock lock;
  for (unsigned turn = 1;; ++turn) {
    if (ready.empty()) {
      hurried = false;
      sleeping = true;
      if (!dozing.empty() && !progressed) nap(100 * MICROSECOND);
      progressed = false;
      while (ready.empty() && dozing.empty()) pthread_cond_wait(&wake, &mutex);
      sleeping = false;
      if (!hurried && dozing.empty()) nap(MILLISECOND);
      hurried = true;
      turn = 0;
    }
    if (turn % 64 == 0) {
      ready.insert(ready.end(), dozing.begin(), dozing.end());
      dozing.clear();
    }
    // Half the time the newest goes first, which overtakes the most.
    if (chance.below(2)) std::swap(ready.back(), ready[chance.below(ready.size())]);
    Op op = std::move(ready.back());
    ready.pop_back();
    busy = op->gpu;
    advance(op);
    busy = nullptr;
    pthread_cond_broadcast(&progress);
  }
}

inline struct sigaction other_handlers[NSIG];

// A bad access or a trap in a kernel faults its device. Other crashes are not ours to handle.
inline void on_signal(int number, siginfo_t* signal, void*) {
  static bool passed_on = false;
  bool in_kernel = is_device_thread && Kernel::running;
  if (number == SIGSEGV && signal->si_code > 0) {
    Lock lock;
    if (Allocation* allocation = around(Word(signal->si_addr))) {
      bool in_pages = signal->si_addr < allocation->pages + allocation->length;
      caller.call = in_kernel ? "a kernel" : "the host";
      if (allocation->freed) violate("use after free");
      else if (!in_kernel) violate("access to device memory");
      caller.call = "the device";
      if (in_pages && !allocation->freed) {
        allocation->open = false;
        return set_open(*allocation, true);
      }
      // The test must live to report it.
      if (in_pages && !in_kernel)
        return void(mprotect(allocation->pages, allocation->length, PROT_READ | PROT_WRITE));
    }
  }
  if (in_kernel) Kernel::running->abandon(number == SIGSEGV ? ILLEGAL_ADDRESS : LAUNCH_FAILED);
  if (passed_on) other_handlers[number] = {};
  passed_on = true;
  sigaction(number, &other_handlers[number], nullptr);
  raise(number);
}

// Python's faulthandler may have taken the signals since the last time.
inline void take_signals() {
  struct sigaction ours = {}, theirs;
  ours.sa_sigaction = on_signal;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP}) {
    sigaction(number, &ours, &theirs);
    if (theirs.sa_sigaction != on_signal) other_handlers[number] = theirs;
  }
}

inline void steer(Handle condition, unsigned value) {
  {
    Lock lock;
    if (auto known = look_up<Condition>(condition)) return void(known->value = value);
  }
  Kernel::running->abandon(ILLEGAL_ADDRESS);
}

inline void start_device() {
  static bool started = false;
  if (started) return;
  started = true;
  processor.barrier = [](int vote) { return Kernel::running->barrier(vote); };
  processor.exchange = [](Word value) -> const Lanes& { return Kernel::running->exchange(value); };
  processor.pause = [] { Kernel::running->pause(); };
  processor.clock = [] { return Kernel::running->pause(), now(); };
  processor.steer = steer;
  processor.await_predecessor = [] {
    while (!Kernel::running->predecessor_done) Kernel::running->pause();
  };
  take_signals();
  pthread_atfork([] { pthread_mutex_lock(&mutex); }, [] { pthread_mutex_unlock(&mutex); },
                 [] { forked = true, pthread_mutex_unlock(&mutex); });
  pthread_t thread;
  pthread_create(&thread, nullptr, run_device, nullptr);
}

}  // namespace sim
