// Shares a call's rows among threads, a tile at a time. As in csrc/cpu, the threads end with the call.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <thread>

#include "engine/basics.h"

namespace vadfast::engine {

// One of the caller's arrays [rows, width], with any strides.
template <class T>
struct Strided {
  T* data;
  int64_t rows, width, row_step, column_step;

  Grid<std::remove_const_t<T>> read(Range part) const {
    Grid<std::remove_const_t<T>> tile(part.end - part.begin, width);
    for_each_cell(part, [&](int r, int c, T& cell) { tile[r][c] = cell; });
    return tile;
  }

  // From every `step`th row of the tile, beginning with `first`.
  void write(Range part, const Grid<T>& tile, int first = 0, int step = 1) const {
    for_each_cell(part, [&](int r, int c, T& cell) { cell = tile[first + int64_t(r) * step][c]; });
  }

  // In the order of memory.
  template <class Visit>
  void for_each_cell(Range part, Visit visit) const {
    const int count = int(part.end - part.begin);
    T* const first = data + part.begin * row_step;
    if (std::abs(column_step) <= std::abs(row_step)) {
      for (int r = 0; r < count; ++r)
        for (int c = 0; c < width; ++c) visit(r, c, first[r * row_step + c * column_step]);
    } else {
      for (int c = 0; c < width; ++c)
        for (int r = 0; r < count; ++r) visit(r, c, first[r * row_step + c * column_step]);
    }
  }
};

struct Schedule {
  int threads;
  int64_t tile_rows;
  std::function<void()> check;  // the caller's thread runs it now and then, and it throws to stop the call
};

template <class Job>
void for_each_tile(int64_t rows, const Schedule& schedule, const Job& job) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kBetweenChecks(100);
  const int64_t tiles = (rows + schedule.tile_rows - 1) / schedule.tile_rows;
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto fail = [&] {
    const std::lock_guard lock(mutex);
    if (!failure) failure = std::current_exception();
    next = tiles;
  };
  const auto work = [&](bool is_caller) {
    try {
      Clock::time_point checked;  // long ago
      for (int64_t tile; (tile = next++) < tiles;) {
        if (is_caller && tile > 0 && Clock::now() - checked > kBetweenChecks) {
          schedule.check();
          checked = Clock::now();
        }
        job(Range{tile * schedule.tile_rows, std::min(rows, (tile + 1) * schedule.tile_rows)});
      }
    } catch (...) {
      fail();
    }
  };
  std::vector<std::thread> others;
  try {
    for (int64_t i = 1; i < std::min<int64_t>(schedule.threads, tiles); ++i) others.emplace_back(work, false);
  } catch (...) {
    fail();
  }
  work(true);
  for (std::thread& thread : others) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace vadfast::engine
