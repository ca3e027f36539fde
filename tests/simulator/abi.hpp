// What passes between the simulator and a kernel that was compiled for it.
#pragma once

namespace sim {

using Word = unsigned long long;

struct Dim {
  unsigned x, y, z;
};

// What each lane of a warp brought to an exchange. Lanes outside `mask` hold junk.
struct Lanes {
  Word values[64];
  Word mask;
};

// The running thread's view of the device.
struct Processor {
  Dim thread, block, block_size, grid_size;
  unsigned lane;
  int (*barrier)(int vote);
  const Lanes& (*exchange)(Word value);
  void (*pause)();
  Word (*clock)();
  void (*steer)(Word condition, unsigned value);
  void (*await_predecessor)();
};

struct Parameter {
  unsigned size;
  bool is_pointer;
};

// A module exports one of these for each kernel, as `sim_kernel_<name>`.
struct Entry {
  void (*run)(const Word* arguments);
  unsigned count;
  const Parameter* parameters;
  unsigned most_threads;
};

}  // namespace sim
