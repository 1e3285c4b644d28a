// Runs a problem on every build and thread count, and compares the results.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "common/processor.h"
#include "cpu/kernels.h"

namespace vadfast {

// Never grown, so each ends where its heap block does. An empty one is null, as in torch.
using Floats = std::vector<float>;

inline char context[100];  // what is running
inline bool prints_results = false;

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED %s: %s\n", context, what);
  std::_Exit(1);
}

// An output that a kernel leaves unwritten is then not finite.
inline Floats blank(size_t size) { return Floats(size, NAN); }

// The same numbers with every standard library.
struct Random {
  uint64_t state = 1;

  int below(int count) { return int((state = state * 6364136223846793005u + 1) >> 33) % count; }
  float between(float low, float high) { return low + (high - low) * 0x1p-24f * float(below(1 << 24)); }
  Floats floats(size_t size, float low = -1, float high = 1) {
    Floats values(size);
    for (float& value : values) value = between(low, high);
    return values;
  }
};

// One way to run an op, and what came of it.
struct Run {
  const Kernels* kernels;
  int threads;
  Floats results = {};

  template <class Args>
  void call(void (*Kernels::*op)(const Args&, Worker&), const Args& args) const {
    const auto job = [&](Worker& worker) { (kernels->*op)(args, worker); };
    run_team(
        threads, [](const void* erased, Worker& worker) { (*static_cast<decltype(&job)>(erased))(worker); },
        &job);
  }

  template <class... Buffers>
  void keep(const Buffers&... buffers) {
    for (const Floats* buffer : {&buffers...}) results.insert(results.end(), buffer->begin(), buffer->end());
  }
};

struct Build {
  const char* name;
  const Kernels* kernels;
};

// The portable build first, since the others are compared with it.
inline std::vector<Build> usable_builds() {
  std::vector<Build> builds{{"portable", &portable_kernels}};
#ifdef VAD_X86
  if (this_processor().avx2) builds.push_back({"avx2", &avx2_kernels});
#endif
  return builds;
}

inline void require_close(const Floats& found, const Floats& expected) {
  require(found.size() == expected.size(), "the number of results differs");
  for (size_t i = 0; i < found.size(); ++i) {
    require(std::isfinite(found[i]), "a result is not finite");
    if (std::fabs(found[i] - expected[i]) <= 1e-4f * (1 + std::fabs(expected[i]))) continue;
    std::fprintf(stderr, "result %zu is %.9g, not %.9g\n", i, found[i], expected[i]);
    require(false, "differs from the portable build on one thread");
  }
}

template <class Shape, size_t Count>
void check(const char* op, void (*problem)(const Shape&, Run&), const Shape (&shapes)[Count]) {
  for (size_t i = 0; i < Count; ++i) {
    Floats expected;
    for (const Build& build : usable_builds()) {
      for (const int threads : {1, 2, 3, 5}) {
        std::snprintf(context, sizeof context, "%s, shape %zu, %s, %d threads", op, i, build.name, threads);
        Run run{build.kernels, threads}, repeat = run;
        problem(shapes[i], run);
        problem(shapes[i], repeat);
        if (expected.empty()) expected = run.results;
        require(!expected.empty(), "no results");
        require_close(run.results, expected);
        require(!std::memcmp(run.results.data(), repeat.results.data(), expected.size() * sizeof(float)),
                "a repeat gives other bits");
      }
    }
    if (prints_results)
      for (const float value : expected) std::printf("= %s %.9g\n", op, value);
  }
  std::printf("%s: %zu shapes passed\n", op, Count);
}

}  // namespace vadfast
