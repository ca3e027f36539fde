// Allocations. Each ends at a guard page, and its addresses are never used again.
//
// Device memory is unreadable whenever the devices are idle. The device thread opens an allocation
// when it touches it; any other thread that touches it has broken a rule.
#pragma once

#include <string.h>
#include <sys/mman.h>

#include <algorithm>

#include "state.hpp"

namespace sim {

enum Memory { DEVICE, PINNED, MANAGED };
constexpr size_t PAGE = 4096, ALIGNMENT = 256;
// Beyond this size only the two ends get junk, and an allocation stays open once it is touched.
constexpr size_t LARGE = 32 << 20;

struct Allocation {
  Gpu* gpu;
  Memory memory;
  char *pages, *start;
  size_t length, size;  // Of the pages without their guard, and as asked for.
  bool freed = false, open = true;
};

// By the address past their guard page.
inline auto& allocations = *new std::map<Word, Allocation>;
inline auto& opened = *new vector<Allocation*>;

// The allocation, live or freed, whose pages or guard hold the address.
inline Allocation* around(Word address) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.end() || address < Word(found->second.pages)) return nullptr;
  return &found->second;
}

inline Allocation* holding(Word address) {
  Allocation* allocation = around(address);
  if (!allocation || allocation->freed) return nullptr;
  return address - Word(allocation->start) < allocation->size ? allocation : nullptr;
}

inline void set_open(Allocation& allocation, bool open) {
  if (allocation.open == open || allocation.freed) return;
  allocation.open = open;
  mprotect(allocation.pages, allocation.length, open ? PROT_READ | PROT_WRITE : PROT_NONE);
  if (open && allocation.size <= LARGE) opened.push_back(&allocation);
}

inline void close_device_memory() {
  if (instant) return;
  for (Allocation* allocation : opened) set_open(*allocation, false);
  opened.clear();
}

inline char* map_pages(void* where, size_t length, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where ? MAP_FIXED : 0);
  void* pages = mmap(where, length, protection, flags, -1, 0);
  require(pages != MAP_FAILED, OUT_OF_MEMORY);
  return static_cast<char*>(pages);
}

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

inline Word reserve(Gpu& gpu, Memory memory, size_t size) {
  require(size);
  require(size <= (memory == PINNED ? CAPACITY : gpu.capacity - gpu.used), OUT_OF_MEMORY);
  size_t length = round_up(size, PAGE), ends = std::min(length, LARGE / 2);
  char* pages = map_pages(nullptr, length + PAGE, PROT_READ | PROT_WRITE);
  mprotect(pages + length, PAGE, PROT_NONE);
  if (memory != PINNED) gpu.used += size;
  {
    unsigned char byte = junk;
    Unlock unlock;
    memset(pages, byte, ends);
    if (length > ends) memset(pages + length - ends, byte, ends);
  }
  char* start = pages + length - round_up(size, ALIGNMENT);
  Allocation& allocation = allocations[Word(pages + length + PAGE)];
  allocation = {&gpu, memory, pages, start, length, size};
  if (memory == DEVICE) set_open(allocation, false);
  return Word(start);
}

inline void retire(Allocation& allocation) {
  allocation.freed = true;
  if (allocation.memory != PINNED) allocation.gpu->used -= allocation.size;
  map_pages(allocation.pages, allocation.length + PAGE, PROT_NONE);
}

// Whether a copy or fill on `gpu` may cover the range. Pageable memory is taken on trust.
inline bool check_range(Gpu& gpu, Word address, size_t size) {
  Allocation* allocation = around(address);
  if (!allocation) return address >= PAGE;
  if (allocation->freed) violate("use after free");
  else if (!holding(address) || holding(address + size - 1) != allocation)
    violate("the range is not inside one allocation");
  else if (allocation->gpu->vendor != gpu.vendor) violate("the memory is another vendor's");
  else return true;
  return false;
}

// Kernels run on the host here, and so could reach memory that a GPU cannot.
inline void check_pointer_argument(Gpu& gpu, Word address) {
  unsigned char resident;
  if (Allocation* allocation = around(address)) {
    if (allocation->memory == DEVICE && allocation->gpu != &gpu && !allocation->freed)
      violate("a kernel was given another device's memory");
  } else if (address && !mincore(reinterpret_cast<void*>(address & -PAGE), 1, &resident)) {
    violate("a kernel was given pageable host memory");
  }
}

}  // namespace sim
