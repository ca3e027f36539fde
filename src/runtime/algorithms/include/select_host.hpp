// The best k entries of each row on the host. The call that completes the launch selects among what
// the spans have left in the workspace.

constexpr i64 BATCH = 64;  // elements that are tested together, as vectors

// The best so far, as a heap whose root is the worst of them.
template <class E> struct Best {
  E heap[MOST_KEPT];
  i64 count;

  AB_INLINE explicit Best(i64 k) : count(k) {
    for (i64 slot = 0; slot < k; ++slot) heap[slot] = E::none();
  }

  AB_INLINE void replace_worst(E entry) {
    i64 slot = 0;
    for (i64 child; (child = 2 * slot + 1) < count; slot = child) {
      child += child + 1 < count && heap[child].precedes(heap[child + 1]);
      if (!entry.precedes(heap[child])) break;
      heap[slot] = heap[child];
    }
    heap[slot] = entry;
  }

  AB_INLINE void offer(E entry) {
    if (entry.precedes(heap[0])) replace_worst(entry);
  }

  AB_INLINE E take_worst() {
    const E worst = heap[0];
    replace_worst(heap[--count]);
    return worst;
  }
};

template <class Work, int Rank>
AB_INLINE int select_best(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                          const LaunchContext& context) {
  using E = EntryOf<Work>;
  const i64 k = work.k, splits = tiling.splits;
  E* partials = context.partials<E>();
  auto write = [&](const Index<Rank>& index, Best<E>& best) AB_LAMBDA {
    for (i64 rank = k - 1; rank >= 0; --rank) {
      const i64 place = best.take_worst().place;
      results_of(work, index).set(rank, row_of(work.source, index).get(place), place);
    }
  };
  auto span = [&](i64 row, const Index<Rank>& index, i64 split) AB_LAMBDA {
    if (!k) return;
    const auto source = row_of(work.source, index);
    const i64 end = tiling.span_end(split);
    Best<E> best(k);
    for (i64 at = split * tiling.span; at < end; at += BATCH) {
      const i64 count = lesser(end - at, BATCH);
      KeyOf<Work> keys[BATCH], least = E::none().key;
      for (i64 j = 0; j < count; ++j) {
        keys[j] = key_of<Work>(source.get(at + j));
        least = lesser(least, keys[j]);
      }
      if (!E{least, typename Work::Place(at)}.precedes(best.heap[0])) continue;
      for (i64 j = 0; j < count; ++j)
        if (keys[j] <= best.heap[0].key) best.offer({keys[j], typename Work::Place(at + j)});
    }
    if (splits == 1) return write(index, best);
    for (i64 slot = 0; slot < k; ++slot)
      partials[(row * splits + split) * k + slot] = best.heap[slot];
  };
  return for_spans(cursor, tiling, context, span, [&]() AB_LAMBDA {
    for (i64 row = 0; splits > 1 && row < tiling.rows.count(); ++row) {
      Best<E> best(k);
      for (i64 slot = 0; slot < splits * k; ++slot) best.offer(partials[row * splits * k + slot]);
      write(tiling.rows.unravel(row), best);
    }
  });
}
