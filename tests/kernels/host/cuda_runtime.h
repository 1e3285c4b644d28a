// Stands in for CUDA's header, so that a C++ compiler builds csrc/cuda unchanged and the CPU runs it.
//
// Blocks run one after another, and a block's threads are fibres. A warp runs as far as it can before
// the next one starts, so a missing __syncthreads gives wrong answers. Threads that disagree about a
// shuffle or a barrier make the launch fail. Memory ordering, the device's own exp, log and sincos,
// and races between blocks are beyond it.
#pragma once

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <functional>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(4) uchar4 {
  uint8_t x, y, z, w;
};
struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorLaunchFailure };
enum { cudaDevAttrComputeCapabilityMajor };

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "a bad grid, or threads that diverged";
}
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
inline cudaError_t cudaDeviceGetAttribute(int*, int, int) { return cudaErrorInvalidDevice; }

namespace host {

constexpr unsigned kWarp = 32, kThreads = 256;
enum class Stop { kShuffle, kBarrier, kEnd, kDiverged };

inline jmp_buf scheduler, fibres[kThreads];
inline Stop last_stop;
inline std::function<void()> kernel;

// Switches with _longjmp, since swapcontext makes a system call each time.
inline void pause(Stop stop) {
  last_stop = stop;
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

inline Stop resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread], 1);
  return last_stop;
}

inline void fibre() {
  for (;;) pause(Stop::kEnd), kernel();
}

inline void start_fibre(unsigned thread) {
  static char stacks[kThreads][1 << 16];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof stacks[thread];
  makecontext(&context, fibre, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// To the warp's next barrier, or its end.
inline Stop run_warp(unsigned first) {
  for (;;) {
    const Stop stop = resume(first);
    for (unsigned lane = 1; lane < kWarp; ++lane)
      if (resume(first + lane) != stop) return Stop::kDiverged;
    if (stop != Stop::kShuffle) return stop;
  }
}

inline bool run_block() {
  for (;;) {
    const Stop stop = run_warp(0);
    for (unsigned first = kWarp; first < kThreads; first += kWarp)
      if (run_warp(first) != stop) return false;
    if (stop != Stop::kBarrier) return stop == Stop::kEnd;
  }
}

}  // namespace host

inline void __syncthreads() { host::pause(host::Stop::kBarrier); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  static float offered[host::kWarp];
  offered[threadIdx.x % host::kWarp] = value;
  host::pause(host::Stop::kShuffle);
  value = offered[(threadIdx.x ^ distance) % host::kWarp];
  host::pause(host::Stop::kShuffle);
  return value;
}

template <class A, class B>
cudaError_t cudaLaunchKernel(void (*kernel)(A, B), dim3 grid, dim3 block, void** arguments, int,
                             cudaStream_t) {
  if (grid.x == 0 || block.x != host::kThreads) return cudaErrorLaunchFailure;
  host::kernel = [=] { kernel(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1])); };
  for (unsigned thread = 0; thread < host::kThreads; ++thread) host::start_fibre(thread);
  gridDim = grid;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
    if (!host::run_block()) return cudaErrorLaunchFailure;
  return cudaSuccess;
}
