// Runs a kernel of one item, with no reducer, in the calling thread.
namespace anabranch {

template <class Work, int Rank>
AB_INLINE void run_tail(const IndexSpace<Rank>&, const Work& work, const LaunchContext& context) {
  if (context.halted(true)) return;
  NoReducer::State state{};
  u32 failure = 0;
  work.template item<CHECKED>(Index<Rank>{}, 0, failure, state);
  context.report(failure);
}

}  // namespace anabranch
