// Rows of buffers, and how a launch divides them. The headers in this folder are placed inside
// namespace anabranch, after the kernel compiler's own.
//
// `Work` is generated: it holds a View for each buffer, and names `Place`, an unsigned type that
// can index a row.

// A tile is `width` rows, each cut into `splits` spans of `span` elements. One span of one tile is
// a unit of work: a block's on a GPU, and a chunk on the host.
template <int Rank> struct RowTiling {
  Grid<Rank> rows;
  i64 length, width, tiles, splits, span;

  AB_INLINE i64 span_end(i64 split) const { return lesser(length, (split + 1) * span); }
};

template <class T> struct Mutable {
  using Type = T;
};
template <class T> struct Mutable<const T> : Mutable<T> {};

template <class T, bool Unit> struct Row {
  using Element = typename Mutable<T>::Type;
  T* data;
  i64 step, length;

  AB_INLINE T* address(i64 at) const { return data + (Unit ? at : at * step); }
  AB_INLINE Element get(i64 at) const { return *address(at); }
  template <class Value> AB_INLINE void set(i64 at, Value value) const {
    *address(at) = Element(value);
  }
};

// A buffer that the caller left out. Each element reads as its own index, and writes are dropped.
struct Absent {
  using Element = i64;
  static constexpr i64 length = 0;

  AB_INLINE i64 get(i64 at) const { return at; }
  template <class Value> AB_INLINE void set(i64, Value) const {}
};

template <class Buffer> constexpr bool is_absent = false;
template <> constexpr bool is_absent<Absent> = true;

template <class T, int Rank, bool Unit>
AB_INLINE Row<T, Unit> row_of(const View<T, Rank, Unit>& view, const Index<Rank - 1>& index) {
  T* data = view.data;
  for (int axis = 0; axis < Rank - 1; ++axis) data += index.along[axis] * view.strides[axis];
  return {data, view.strides[Rank - 1], view.shape[Rank - 1]};
}

template <int Rank> AB_INLINE Absent row_of(Absent, const Index<Rank>&) { return {}; }
