// Standard normals for any rows of a stream, as `normal` in kernels/randomness.py gives them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vadfast {
namespace {

void standard_normals(const NormalsArgs& a, Worker& worker) {
  const Range own = worker.share(a.count, kLanes);
  for (int64_t first = own.begin; first < own.end; first += kLanes) {
    const int count = int(least(kLanes, own.end - first));
    UVec low{}, high{};
    for (int lane = 0; lane < count; ++lane) {
      low[lane] = uint32_t(a.rows[first + lane]);
      high[lane] = uint32_t(uint64_t(a.rows[first + lane]) >> 32);
    }
    for (int start = 0; start < a.size; start += 4) {
      Vec four[4];
      normals(a.key, low, high, 0, UVec{}, start / 4, four);
      for (int lane = 0; lane < count; ++lane)
        for (int i = 0; i < least(4, a.size - start); ++i)
          a.result[(first + lane) * a.size + start + i] = four[i][lane];
    }
  }
}

}  // namespace
}  // namespace vadfast
