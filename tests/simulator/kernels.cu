// Kernels for the tests of the GPU back ends. NVRTC, hipRTC and the simulator all compile them.

extern "C" __global__ void __launch_bounds__(64) store(long long* place, long long value) {
  *place = value;
}

extern "C" __global__ void add(long long* out, const long long* in, long long amount) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = in[i] + amount;
}

extern "C" __global__ void widen(double* out, signed char a, short b, int c, float d, double e) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}

extern "C" __global__ void locate(long long* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int rank = block * blockDim.x * blockDim.y * blockDim.z + thread;
  out[rank] = rank;
}

// Each thread notes when its turn came.
extern "C" __global__ void queue_up(long long* out, unsigned* turn) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(turn, 1u);
}

extern "C" __global__ void reverse(long long* out, int count) {
  extern __shared__ long long staged[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = i;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] = staged[count - 1 - i];
}

extern "C" __global__ void peek(long long* out) {
  __shared__ volatile long long unset[2];
  out[blockIdx.x] = unset[1];
  unset[1] = 0;
}

extern "C" __global__ void next_lane(long long* out) {
#ifdef __CUDA_ARCH__
  out[threadIdx.x] = __shfl_down_sync(~0u, int(threadIdx.x), 1);
#else
  out[threadIdx.x] = __shfl_down(int(threadIdx.x), 1);
#endif
}

extern "C" __global__ void split_warp(long long* out) {
  if (threadIdx.x % 2) __syncthreads();
#ifdef __CUDA_ARCH__
  out[threadIdx.x] = __shfl_down_sync(~0u, 1, 1);
#else
  out[threadIdx.x] = __shfl_down(1, 1);
#endif
}

// Spins until word 0 is set, or for some seconds, with `value` in shared memory meanwhile.
extern "C" __global__ void gate(volatile long long* words, long long value) {
  __shared__ volatile long long kept;
  kept = value;
  words[1] = 1;
  for (long long start = clock64(); !words[0] && clock64() - start < 30000000000;) continue;
  words[2] = kept;
}

extern "C" __global__ void trap() {
#ifdef __CUDA_ARCH__
  __trap();
#else
  __builtin_trap();
#endif
}

extern "C" __global__ void add_chained(long long* out, const long long* in, long long amount) {
  anabranch::join_chain();
  *out = *in + amount;
}

extern "C" __global__ void count_to(long long* count, long long step, long long limit,
                                    unsigned long long condition) {
  *count = step ? *count + step : 0;
  anabranch::steer(condition, *count < limit);
}

struct Wide {
  long long first, second;
};

extern "C" __global__ void wide(long long* out, Wide value) { *out = value.second; }

__global__ void mangled(long long* out) { *out = 1; }
