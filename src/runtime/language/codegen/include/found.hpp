// For a launch that reads lengths from memory. Its geometry and arguments are those of the
// capacities, and the entry point lowers each argument that stands for a length.
namespace anabranch {

constexpr i64 NEEDS_ITEMS = 8;     // a flag of `IndexSpace`: an empty extent is an error
constexpr u32 EMPTY_EXTENT = ~0u;  // the status code of that error

// After a failure the memory may hold anything, so the length is kept within the capacity.
AB_INLINE i64 found_length(const i64* length, i64 capacity) {
  return lesser(greater(*length, i64(0)), capacity);
}

// Where the interior ends, which is as far from the extent's end as it is at the capacity.
AB_INLINE i64 found_interior(const i64* length, i64 capacity, i64 high) {
  return high - (capacity - found_length(length, capacity));
}

AB_INLINE LaunchContext check_items(LaunchContext context, const i64* length, i64 flags) {
#if AB_ON_DEVICE
  if (blockIdx.x || threadIdx.x) return context;
#endif
  if (flags & NEEDS_ITEMS && *length <= 0 && !context.halted(false)) context.report(EMPTY_EXTENT);
  return context;
}

#if AB_ON_DEVICE

#define AB_FOUND_LAMBDA
template <class Launch> AB_INLINE void with_lengths(Launch launch) { launch(); }

#else

#define AB_FOUND_LAMBDA AB_LAMBDA

// A helper thread may arrive after the launch has ended, when the lengths have changed or been
// freed. So the cursor's last word counts the threads inside, and the last to leave shuts it.
template <class Launch> AB_INLINE int with_lengths(u64* cursor, Launch launch) {
  constexpr u64 SHUT = 1ull << 63;
  if (cursor && __atomic_fetch_add(cursor + 3, 1, __ATOMIC_ACQUIRE) & SHUT) return 0;
  const int completed = launch(cursor);
  if (!cursor) return completed;
  u64 inside = __atomic_sub_fetch(cursor + 3, 1, __ATOMIC_ACQ_REL);
  return !inside && __atomic_compare_exchange_n(cursor + 3, &inside, SHUT, false, __ATOMIC_ACQ_REL,
                                                __ATOMIC_RELAXED);
}

#endif

}  // namespace anabranch
