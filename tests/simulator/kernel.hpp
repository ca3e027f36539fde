// Runs a kernel's blocks, each thread as a fiber.
//
// A warp runs until all its lanes are at a barrier before the next warp starts, and warps take
// turns in a new order after every barrier: the order that shows a missing barrier most often.
#pragma once

#include <dlfcn.h>

#include <numeric>

#include "memory.hpp"

// Saves the registers that a call must preserve, and continues on another stack (x86-64).
extern "C" void sim_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden sim_switch
  .globl sim_switch
sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace sim {

struct Module : Object {
  void* library = nullptr;
  size_t shared_size = 0;
  char* shared = nullptr;  // The device thread's block of its thread-local storage.
  char* dynamic = nullptr;
  bool unloaded = false;
  vector<Handle> functions;
  ~Module() {
    if (library) dlclose(library);
  }
};

struct Function : Object {
  shared_ptr<Module> module;
  const Entry* entry;
  size_t most_dynamic;
  bool signals;  // It is the back end's own kernel, which reports the end of a graph.
};

struct Launch {
  shared_ptr<Function> function;
  Dim grid, block;
  unsigned shared;
  vector<Word> arguments;
};

inline Word volume(Dim size) { return Word(size.x) * size.y * size.z; }

inline Dim position(Word rank, Dim size) {
  if (rank < size.x) return {unsigned(rank), 0, 0};
  Word row = rank / size.x;
  return {unsigned(rank % size.x), unsigned(row % size.y), unsigned(row / size.y)};
}

inline Processor processor;

// A launch in progress. Only the device thread touches it, without the lock.
class Kernel {
 public:
  enum Outcome { FINISHED, PREEMPTED, DOZING, FAULTED };
  inline static Kernel* running = nullptr;
  Status fault = SUCCESS;
  bool predecessor_done = true;
  bool split = false;  // Some of a run of 32 lanes shuffled while others waited at a barrier.

  Kernel(const Launch& launch, Word seed)
      : launch(launch), module(*launch.function->module), random{seed},
        warp_size(launch.function->gpu->warp), blocks(volume(launch.grid)),
        threads(volume(launch.block)), warps((threads.size() + warp_size - 1) / warp_size),
        block(random.below(blocks)), stride(random.below(blocks) + 1), remaining(blocks) {
    while (std::gcd(stride, blocks) != 1) ++stride;
    std::iota(warps.begin(), warps.end(), 0);
    for (size_t rank = 0; rank < threads.size(); ++rank)
      threads[rank].index = position(rank, launch.block);
  }

  ~Kernel() {
    for (Thread& thread : threads)
      if (thread.stack) stacks.push_back(thread.stack);
  }

  // Runs some of the blocks, so that kernels which nothing orders really do overlap.
  Outcome run() {
    if (!module.shared) {
      dlsym(module.library, "sim_anchor");
      dlinfo(module.library, RTLD_DI_TLS_DATA, &module.shared);
    }
    processor.grid_size = launch.grid;
    processor.block_size = launch.block;
    running = this;
    Outcome outcome = run_blocks(1 + random.below(std::min<Word>(blocks, 256)));
    running = nullptr;
    return outcome;
  }

  int barrier(int vote) {
    votes += vote;
    stop(AT_BARRIER);
    return tally;
  }

  const Lanes& exchange(Word value) {
    thread->value = value;
    stop(EXCHANGING);
    return lanes;
  }

  void pause() { stop(PAUSED); }

  // Leaves the running thread for good, from a signal handler if need be.
  void abandon(Status status) {
    fault = status;
    stop(PAUSED);
  }

 private:
  enum State { FRESH, RUNNABLE, PAUSED, EXCHANGING, AT_BARRIER, EXITED };
  struct Thread {
    State state;
    Dim index;
    char* stack;
    void* saved;
    Word value;
  };

  static constexpr size_t STACK = 256 << 10;
  inline static auto& stacks = *new vector<char*>;

  const Launch& launch;
  Module& module;
  Random random;
  unsigned warp_size;
  Word blocks;
  vector<Thread> threads;
  vector<unsigned> warps;
  Word block, stride, remaining;
  vector<char> parked;  // The shared memory of a block that dozes; empty between blocks.
  Thread *thread = nullptr, *first = nullptr, *last = nullptr;
  int step = 1, votes = 0, tally = 0;
  Lanes lanes;
  void* scheduler = nullptr;

  void stop(State state) {
    thread->state = state;
    sim_switch(&thread->saved, scheduler);
  }

  Outcome run_blocks(Word count) {
    for (; count && remaining; --count, --remaining, block = (block + stride) % blocks) {
      processor.block = position(block, launch.grid);
      if (parked.empty()) {
        memset(module.shared, junk, module.shared_size);
        memset(module.dynamic, junk, launch.shared);
        for (Thread& each : threads) each.state = FRESH;
      } else {
        memcpy(module.shared, parked.data(), module.shared_size);
        memcpy(module.dynamic, parked.data() + module.shared_size, launch.shared);
        parked.clear();
        release(PAUSED);
      }
      if (run_block()) continue;
      if (fault) return FAULTED;
      parked.assign(module.shared, module.shared + module.shared_size);
      parked.insert(parked.end(), module.dynamic, module.dynamic + launch.shared);
      return DOZING;
    }
    return remaining ? PREEMPTED : FINISHED;
  }

  void release(State state) {
    for (Thread& each : threads)
      if (each.state == state) each.state = RUNNABLE;
  }

  // False if the block has not finished.
  bool run_block() {
    for (;;) {
      for (size_t n = warps.size(); n > 1; --n) std::swap(warps[n - 1], warps[random.below(n)]);
      step = random.below(2) ? 1 : -1;
      unsigned states = 0;
      for (unsigned warp : warps) {
        states |= run_warp(warp);
        if (fault) return false;
      }
      if (states & 1 << PAUSED) return false;
      if (!(states & 1 << AT_BARRIER)) return true;
      tally = votes;
      votes = 0;
      release(AT_BARRIER);
    }
  }

  // Returns the set of states that its lanes are left in.
  unsigned run_warp(unsigned warp) {
    first = threads.data() + warp * warp_size;
    last = first + std::min<size_t>(warp_size, threads.size() - warp * warp_size) - 1;
    for (;;) {
      for (thread = step > 0 ? first : last;; thread += step) {
        if (thread->state <= RUNNABLE) resume();
        if (fault) return 0;
        if (at_end()) break;
      }
      unsigned states = 0;
      for (Thread* each = first; each <= last; ++each) states |= 1 << each->state;
      if (states & 1 << PAUSED || !(states & 1 << EXCHANGING)) return states;
      for (Thread* run = first; run <= last; run += 32) {
        unsigned own = 0;
        for (Thread* each = run; each <= last && each < run + 32; ++each) own |= 1 << each->state;
        split |= own & 1 << EXCHANGING && own & 1 << AT_BARRIER;
      }
      memset(&lanes, junk, sizeof lanes);
      lanes.mask = 0;
      for (Thread* each = first; each <= last; ++each) {
        if (each->state != EXCHANGING) continue;
        each->state = RUNNABLE;
        lanes.values[each - first] = each->value;
        lanes.mask |= 1ull << (each - first);
      }
    }
  }

  bool at_end() const { return thread == (step > 0 ? last : first); }

  void enter() {
    processor.thread = thread->index;
    processor.lane = thread - first;
  }

  void resume() {
    if (thread->state == FRESH) {
      thread->stack = take_stack();
      // Six registers, the address to continue at, and the return address that it never uses.
      auto frame = reinterpret_cast<void**>(thread->stack) - 8;
      frame[6] = reinterpret_cast<void*>(start);
      thread->saved = frame;
    }
    enter();
    sim_switch(&scheduler, thread->saved);
    if (thread->state != EXITED) return;
    stacks.push_back(thread->stack);
    thread->stack = nullptr;
  }

  // Threads that never stop follow one another on one stack, with no switch between them.
  static void start() {
    Kernel& self = *running;
    for (;;) {
      self.launch.function->entry->run(self.launch.arguments.data());
      Thread* done = self.thread;
      if (self.at_end() || done[self.step].state != FRESH) self.stop(EXITED);
      done->state = EXITED;
      self.thread += self.step;
      std::swap(done->stack, self.thread->stack);
      self.enter();
    }
  }

  static char* take_stack() {
    static size_t made = 0;
    if (stacks.empty()) {
      char* pages = map_pages(nullptr, STACK, PROT_READ | PROT_WRITE);
      mprotect(pages, PAGE, PROT_NONE);
      // Staggered, or the tops of all stacks would compete for the same cache lines.
      return pages + STACK - made++ % 61 * 320;
    }
    char* stack = stacks.back();
    stacks.pop_back();
    return stack;
  }
};

}  // namespace sim
