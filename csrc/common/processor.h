// Which builds this processor can run. __builtin_cpu_supports would need a runtime library that
// clang-cl does not link, and <cpuid.h> clashes with Microsoft's <intrin.h>.
#pragma once

#include <cstdint>

namespace vadfast {

struct Processor {
  bool avx2 = false, avx512 = false;
};

#ifdef VAD_X86
inline Processor this_processor() {
  uint32_t a, b, c, d;
  const auto ask = [&](uint32_t leaf) {
    __asm__ volatile("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(0));
  };
  const auto has = [](uint32_t word, uint32_t bits) { return (word & bits) == bits; };
  constexpr uint32_t kFma = 1u << 12, kXgetbv = 1u << 27, kAvx = 1u << 28;  // leaf 1
  constexpr uint32_t kAvx2 = 1u << 5, kAvx512F = 1u << 16, kDq = 1u << 17, kBw = 1u << 30,
                     kVl = 1u << 31;  // leaf 7
  constexpr uint32_t kYmm = 0x06, kZmm = 0xE0;
  ask(0);
  if (a < 7) return {};
  ask(1);
  if (!has(c, kFma | kXgetbv | kAvx)) return {};
  uint32_t saved;  // the registers that the operating system keeps when it switches threads
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  ask(7);
  const bool avx2 = has(saved, kYmm) && has(b, kAvx2);
  return {avx2, avx2 && has(saved, kZmm) && has(b, kAvx512F | kDq | kBw | kVl)};
}
#else
inline Processor this_processor() { return {}; }
#endif

}  // namespace vadfast
