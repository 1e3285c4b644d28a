#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace vadfast {
namespace {

constexpr std::align_val_t kLine{64};
// A waiting thread spins this often, then gives way: its partner may need the core.
constexpr int kSpins = 200;

struct Release {
  void operator()(void* memory) const { ::operator delete(memory, kLine); }
};

// Unwinds a worker whose partner has failed.
struct Abandoned {};

// Small importance weights make subnormal products, which many processors handle many times slower.
#ifdef __SSE2__
struct FlushSubnormals {
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
};
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
struct FlushSubnormals {
  uint64_t saved;
  FlushSubnormals() {
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    set(saved | 1 << 24);  // FZ, which covers inputs and results
  }
  ~FlushSubnormals() { set(saved); }
  static void set(uint64_t control) { __asm__ volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
};
void relax() { __asm__ volatile("yield"); }
#else
struct FlushSubnormals {};
void relax() {}
#endif

}  // namespace

struct Team {
  alignas(64) std::atomic<int> arrived{0};
  alignas(64) std::atomic<unsigned> generation{0};
  alignas(64) std::atomic<int64_t> ticket{0};
  alignas(64) std::atomic<bool> failed{false};
  std::vector<float*> buffers;
  std::mutex mutex;  // guards the two below
  std::vector<std::unique_ptr<void, Release>> memory;
  std::exception_ptr failure;

  void fail() {
    const std::lock_guard lock(mutex);
    if (!failure) failure = std::current_exception();
    failed = true;
  }
};

void* Worker::allocate(size_t bytes) {
#ifndef __SANITIZE_ADDRESS__       // padding would hide an overrun
  bytes = (bytes + 63) / 64 * 64;  // so that two workers never share a line
#endif
  std::unique_ptr<void, Release> block(::operator new(bytes, kLine));
  std::memset(block.get(), 0, bytes);
  const std::lock_guard lock(team->mutex);
  return team->memory.emplace_back(std::move(block)).get();
}

Range Worker::share(int64_t total, int64_t grain) const {
  const int64_t grains = (total + grain - 1) / grain;
  return {std::min(total, grains * index / count * grain),
          std::min(total, grains * (index + 1) / count * grain)};
}

int64_t Worker::next_ticket() { return team->ticket.fetch_add(1, std::memory_order_relaxed); }

void Worker::barrier() {
  const unsigned generation = team->generation.load(std::memory_order_relaxed);
  if (team->arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
    team->arrived.store(0, std::memory_order_relaxed);
    team->generation.store(generation + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; team->generation.load(std::memory_order_acquire) == generation;) {
    if (team->failed) throw Abandoned{};
    if (spins < kSpins) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

float* const* Worker::exchange(float* buffer) {
  team->buffers[index] = buffer;
  barrier();
  return team->buffers.data();
}

void run_team(int threads, void (*job)(const void*, Worker&), const void* context) {
  Team team;
  team.buffers.resize(threads);
  const auto work = [&](int index) {
    [[maybe_unused]] const FlushSubnormals flush;
    Worker worker{&team, index, threads};
    try {
      job(context, worker);
    } catch (...) {
      team.fail();
    }
  };
  std::vector<std::thread> others;
  try {
    for (int index = 1; index < threads; ++index) others.emplace_back(work, index);
    work(0);
  } catch (...) {
    team.fail();
  }
  for (auto& thread : others) thread.join();
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace vadfast
