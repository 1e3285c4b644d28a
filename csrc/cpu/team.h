// The threads of one kernel call. They start and end with the call, so a forked child has
// nothing to inherit, and calls from several threads share nothing.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vadfast {

struct Team;

struct Range {
  int64_t begin, end;
};

// Nothing here is inline: a shared inline function, compiled for AVX-512 in one object, could be
// the copy that the linker keeps for all.
struct Worker {
  Team* team;
  int index, count;

  // Zeroed, cache-line aligned, and freed when the whole team has finished.
  void* allocate(size_t bytes);
  // This worker's fixed share of 0..total, cut at multiples of `grain`.
  Range share(int64_t total, int64_t grain) const;
  // 0, 1, 2, ... across the team, for work whose result does not depend on who does it.
  int64_t next_ticket();
  void barrier();
  // Offers a buffer, and returns every worker's by index. Includes a barrier.
  float* const* exchange(float* buffer);
};

// Runs job(context, worker) on `threads` threads, the caller's among them, and rethrows a failure.
void run_team(int threads, void (*job)(const void* context, Worker& worker), const void* context);

template <class Job>
void run_team(int threads, const Job& job) {
  run_team(threads, [](const void* own, Worker& worker) { (*static_cast<const Job*>(own))(worker); }, &job);
}

}  // namespace vadfast
