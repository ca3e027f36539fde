// The order of sorts and of top-k. Each element has an unsigned key, and lower keys come first.
// `Work` names the `Element`, and says whether the order is DESCENDING.

constexpr int DIGITS = 256;       // the values of one byte of a key
constexpr int SHORT_SORT = 4096;  // the longest row that is sorted in one launch
constexpr int MOST_KEPT = 128;    // the largest k that is selected without a sort

// Both zeros have one key, and every NaN has the highest.
template <class Key> AB_INLINE Key float_key(Key bits, Key infinity) {
  constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
  const Key size = bits & Key(SIGN - 1), negative = -Key(bits >> (8 * sizeof(Key) - 1));
  return Key(SIGN + ((size ^ negative) - negative)) | Key(-Key(size > infinity));
}

AB_INLINE u8 ascending_key(b8 element) { return decode(element); }
AB_INLINE u16 ascending_key(f16 element) { return float_key<u16>(u16(element), 0x7c00); }
AB_INLINE u16 ascending_key(bf16 element) { return float_key<u16>(u16(element), 0x7f80); }
AB_INLINE u32 ascending_key(f32 element) { return float_key(bits_as<u32>(element), 0xffu << 23); }
AB_INLINE u64 ascending_key(f64 element) {
  return float_key(bits_as<u64>(element), 0x7ffull << 52);
}
template <class T> AB_INLINE Bits<T> ascending_key(T element) { return element ^ lowest<T>(); }

template <class Work, class T> AB_INLINE Bits<T> key_of(T element) {
  return Work::DESCENDING ? ~ascending_key(element) : ascending_key(element);
}

template <class Work, class T> AB_INLINE u32 digit_of(const Work& work, T element) {
  return key_of<Work>(element) >> u32(work.shift) & (DIGITS - 1);
}

// A key with its element's index, which breaks ties.
template <class Key, class Place> struct alignas(8) Entry {
  Key key;
  Place place;

  // It comes after every element's entry.
  static AB_INLINE Entry none() { return {Key(~Key(0)), Place(~Place(0))}; }

  AB_INLINE bool precedes(const Entry& other) const {
    return (key < other.key) | ((key == other.key) & (place < other.place));
  }
};

template <class Work> using KeyOf = Bits<typename Work::Element>;
template <class Work> using EntryOf = Entry<KeyOf<Work>, typename Work::Place>;

// One row of the results. Those of top-k are shorter than the source's.
template <class Values, class Places> struct Results {
  Values values;
  Places places;

  template <class T> AB_INLINE void set(i64 rank, T element, i64 place) const {
    if (rank < values.length) values.set(rank, element);
    if (rank < places.length) places.set(rank, place);
  }
};

template <class Work, int Rank>
AB_INLINE auto results_of(const Work& work, const Index<Rank>& index) {
  auto values = row_of(work.values, index);
  auto places = row_of(work.places, index);
  return Results<decltype(values), decltype(places)>{values, places};
}
