// How the kernels divide their work. A team of 1 to 256 lanes takes a row, four elements to a lane,
// and a block's teams take a tile of neighbouring rows. So a warp covers several narrow rows with
// 16-byte accesses, and a whole block shares a wide row.
#pragma once

#include <climits>

#include "cuda/launch.h"

namespace vadfast::gpu {

constexpr int kWarp = 32, kThreads = 256;

struct Teams {
  int lanes;      // in a team: a power of two
  int tile_rows;  // teams in a block
  int64_t tiles;

  Teams(int64_t batch, int width) : lanes(1) {
    while (lanes < kThreads && 4 * lanes < width) lanes *= 2;
    tile_rows = kThreads / lanes;
    tiles = (batch + tile_rows - 1) / tile_rows;
  }

  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  // This team's place in the batch, which the last tile may overrun.
  __device__ int64_t place(int64_t tile) const { return tile * tile_rows + threadIdx.x / lanes; }

  // The sum over a team's lanes, in a fixed order. Every thread of the block must call it.
  __device__ float sum(float value) const {
    for (int distance = (lanes < kWarp ? lanes : kWarp) / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
    if (lanes <= kWarp) return value;
    __shared__ float warp_sums[kThreads / kWarp];
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int first_warp = (threadIdx.x - lane()) / kWarp;
    value = 0;
    for (int warp = 0; warp < lanes / kWarp; ++warp) value += warp_sums[first_warp + warp];
    __syncthreads();  // before the next call writes
    return value;
  }
};

// A lane's four elements of a row: first, first + stride, ..., as far as they lie inside `width`.
// kVector promises a stride of 1 and aligned rows of whole quads, so one access moves all four.
template <bool kVector>
struct Quad {
  int first, stride, width;

  __device__ bool has(int i) const { return first + (kVector ? 0 : i * stride) < width; }

  // Elements outside the row are left as they were.
  template <class T>
  __device__ void load(const T* row, T (&values)[4]) const {
    if constexpr (kVector) {
      if (has(0)) unpack(row + first, values);
    } else {
      for (int i = 0; i < 4; ++i)
        if (has(i)) values[i] = row[first + i * stride];
    }
  }

  __device__ void store(float* row, const float (&values)[4]) const {
    if constexpr (kVector) {
      if (has(0)) *reinterpret_cast<float4*>(row + first) = {values[0], values[1], values[2], values[3]};
    } else {
      for (int i = 0; i < 4; ++i)
        if (has(i)) row[first + i * stride] = values[i];
    }
  }

 private:
  static __device__ void unpack(const float* source, float (&values)[4]) {
    const float4 packed = *reinterpret_cast<const float4*>(source);
    values[0] = packed.x, values[1] = packed.y, values[2] = packed.z, values[3] = packed.w;
  }

  static __device__ void unpack(const uint8_t* source, uint8_t (&values)[4]) {
    const uchar4 packed = *reinterpret_cast<const uchar4*>(source);
    values[0] = packed.x, values[1] = packed.y, values[2] = packed.z, values[3] = packed.w;
  }
};

// Whether Quad<true> may be used on these arrays. A view of a tensor can start anywhere.
template <class... T>
bool whole_quads(int width, const T*... arrays) {
  return width % 4 == 0 && ((reinterpret_cast<uintptr_t>(arrays) % (4 * sizeof(T)) == 0) && ...);
}

template <class Args>
void launch(void (*kernel)(Args, Teams), int64_t blocks, cudaStream_t queue, Args args, Teams teams) {
  if (blocks == 0) return;
  if (blocks > INT_MAX) throw std::length_error("the batch is too large for one CUDA launch");
  void* arguments[] = {&args, &teams};
  check(cudaLaunchKernel(kernel, dim3(unsigned(blocks)), dim3(kThreads), arguments, 0, queue));
}

}  // namespace vadfast::gpu
