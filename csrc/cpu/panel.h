// A panel holds kPanelRows table rows with one row in each lane: feature f is panel[2 f] and
// panel[2 f + 1]. So no width needs padding, and nothing a row needs lies in another lane.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vadfast {
namespace {

constexpr int kPanelRows = 2 * kLanes;

template <class T>
T* allocate(Worker& worker, int64_t count) {
  return static_cast<T*>(worker.allocate(count * sizeof(T)));
}

// The table rows in a panel. Spare lanes repeat the last row, and are never written back.
struct PanelRows {
  int64_t index[kPanelRows];
  int count;

  // Places first, first + 1, ... of `rows` (null for 0, 1, 2, ...), stopping before `end`.
  void set(const int64_t* rows, int64_t first, int64_t end) {
    count = int(least(kPanelRows, end - first));
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const int64_t place = first + least(lane, count - 1);
      index[lane] = rows ? rows[place] : place;
    }
  }
};

// Reads rows of a [table rows, width] array into a panel.
inline void gather(const float* table, int width, const PanelRows& rows, Vec* panel) {
  if (width < kLanes) {
    for (int f = 0; f < width; ++f)
      for (int lane = 0; lane < kPanelRows; ++lane)
        reinterpret_cast<float*>(panel)[f * kPanelRows + lane] = table[rows.index[lane] * width + f];
    return;
  }
  for (int half = 0; half < 2; ++half) {
    const float* row[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) row[lane] = table + rows.index[half * kLanes + lane] * width;
    for (int next = 0; next < width; next += kLanes) {
      const int64_t f = least(next, width - kLanes);  // the last block overlaps the one before
      Vec block[kLanes];
      VAD_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(row[i] + f);
      transpose(block);
      VAD_UNROLL for (int i = 0; i < kLanes; ++i) panel[2 * (f + i) + half] = block[i];
    }
  }
}

inline void scatter(const Vec* panel, int width, const PanelRows& rows, float* table) {
  const int whole = width < kLanes ? 0 : rows.count / kLanes;
  for (int half = 0; half < whole; ++half) {
    float* row[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) row[lane] = table + rows.index[half * kLanes + lane] * width;
    for (int next = 0; next < width; next += kLanes) {
      const int64_t f = least(next, width - kLanes);
      Vec block[kLanes];
      VAD_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = panel[2 * (f + i) + half];
      transpose(block);
      VAD_UNROLL for (int i = 0; i < kLanes; ++i) store(row[i] + f, block[i]);
    }
  }
  for (int lane = whole * kLanes; lane < rows.count; ++lane)
    for (int f = 0; f < width; ++f)
      table[rows.index[lane] * width + f] = reinterpret_cast<const float*>(panel)[f * kPanelRows + lane];
}

// Writes one feature's first `count` lanes to consecutive floats.
inline void store_lanes(const Vec* feature, int count, float* to) {
  store_up_to(to, feature[0], count);
  if (count > kLanes) store_up_to(to + kLanes, feature[1], count - kLanes);
}

}  // namespace
}  // namespace vadfast
