// Fetches the next tile's scattered rows a few lines at a time, between blocks of arithmetic.
// Asked for all at once, they would fill the miss buffers and stall the core.
#pragma once

#include "cpu/panel.h"

namespace vadfast {
namespace {

class Prefetcher {
 public:
  // Queues places begin..end of the batch, to be spread over as many ticks as the last tile had.
  void queue(const TileArgs& args, int64_t begin, int64_t end) {
    args_ = &args;
    next_ = begin;
    end_ = args.posteriors.rows ? end : begin;  // the hardware follows consecutive rows by itself
    part_ = 0;
    at_ = stop_ = nullptr;
    const int64_t lines = (end - begin) * ((6 * args.posteriors.latents + args.mlp.cells()) / 16 + 1);
    per_tick_ = int(least(16, lines / (ticks_ + 1) + 1));
    ticks_ = 0;
    // A prefetch that needs a page walk stalls the core. Asked for together, the walks overlap.
    for (int64_t place = next_; place < end_; ++place) {
      const int64_t row = args.posteriors.rows[place];
      if (place > next_ && row == args.posteriors.rows[place - 1] + 1) continue;
      __builtin_prefetch(args.posteriors.table + row * 6 * args.posteriors.latents, 0, 2);
      __builtin_prefetch(args.x + row * args.mlp.cells(), 0, 2);
    }
    // The next call reads the places after these at once.
    const int64_t beyond = least(args.posteriors.batch, 2 * end_ - next_);
    for (int64_t place = end_; place < beyond; place += 8)
      __builtin_prefetch(args.posteriors.rows + place, 0, 2);
  }

  void tick() {
    ++ticks_;
    if (at_ >= stop_ && !advance()) return;
    const char* const stop = at_ + least(64 * per_tick_, stop_ - at_);
    for (; at_ < stop; at_ += 64) __builtin_prefetch(at_, 0, 2);
  }

 private:
  bool advance() {
    if (next_ >= end_) return false;
    const LatentBatch& posteriors = args_->posteriors;
    const int64_t row = posteriors.rows[next_], state = 6 * posteriors.latents, columns = args_->mlp.cells();
    int64_t run = 1;  // of consecutive rows
    while (next_ + run < end_ && posteriors.rows[next_ + run] == row + run) ++run;
    if (part_ == 0) aim(posteriors.table + row * state, run * state);
    if (part_ == 1) aim(args_->x + row * columns, run * columns);
    if (part_ == 2) aim(posteriors.steps + row, run);
    part_ = (part_ + 1) % 3;
    next_ += part_ == 0 ? run : 0;
    return true;
  }

  void aim(const void* start, int64_t words) {
    stop_ = static_cast<const char*>(start) + 4 * words;
    at_ = reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(start) & ~uintptr_t(63));
  }

  const TileArgs* args_ = nullptr;
  const char *at_ = nullptr, *stop_ = nullptr;
  int64_t next_ = 0, end_ = 0, ticks_ = 0;
  int part_ = 0, per_tick_ = 0;
};

}  // namespace
}  // namespace vadfast
