// The last node of a CUDA graph: it counts the stream's next position, and tells the host.
extern "C" __global__ void signal_end(unsigned long long* counter,
                                      volatile unsigned long long* progress) {
  __threadfence_system();  // the host must see the results before it sees the count
  *progress = ++*counter;
}
