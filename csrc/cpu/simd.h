// A vector of VAD_LANES floats in the compiler's generic vector types, with the primitives that
// common/maths.h is written in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define VAD_VECTOR static inline __attribute__((always_inline))
#define VAD_UNROLL _Pragma("GCC unroll 16")

namespace vadfast {

constexpr int kLanes = VAD_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t UVec __attribute__((vector_size(4 * kLanes)));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));

VAD_VECTOR Vec splat(float x) { return x - Vec{}; }  // x - 0 folds to a broadcast; x + 0 may not
VAD_VECTOR Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
VAD_VECTOR void store(float* to, Vec v) { *reinterpret_cast<LooseVec*>(to) = v; }
// These two give b where either is NaN. Beside a constant, GCC would spend two instructions on each.
#if defined(__AVX512F__) && VAD_LANES == 16
VAD_VECTOR Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
VAD_VECTOR Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
#else
VAD_VECTOR Vec larger(Vec a, Vec b) { return a > b ? a : b; }
VAD_VECTOR Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif
VAD_VECTOR int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// At most `count` floats, with zeros after them.
VAD_VECTOR Vec load_up_to(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec v{};
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
}

VAD_VECTOR void store_up_to(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

template <class Pick, size_t... Lane>
VAD_VECTOR Vec shuffle_lanes(Vec a, Vec b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(Lane)...);
#else
  return __builtin_shuffle(a, b, IVec{Pick::at(Lane)...});
#endif
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick>
VAD_VECTOR Vec shuffle(Vec a, Vec b) {
  return shuffle_lanes<Pick>(a, b, std::make_index_sequence<kLanes>{});
}

namespace {

// Within each four lanes: a0 b0 a1 b1, or with High a2 b2 a3 b3.
template <int High>
struct Interleave {
  static constexpr int at(int i) { return (i & ~3) + 2 * High + (i >> 1 & 1) + (i & 1) * kLanes; }
};

// Of each two runs of Run lanes: a's first then b's first, or with High the second ones.
template <int Run, int High>
struct PairRuns {
  static constexpr int at(int i) { return (i & ~Run) + Run * High + (i & Run ? kLanes : 0); }
};

}  // namespace

template <int Run = kLanes / 2>
VAD_VECTOR float sum_lanes(Vec v) {
  if constexpr (Run == 0)
    return v[0];
  else
    return sum_lanes<Run / 2>(v + shuffle<PairRuns<Run, 1>>(v, v));
}

template <int Run>
VAD_VECTOR void transpose_runs(Vec (&v)[kLanes]) {
  if constexpr (Run < kLanes) {
    VAD_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Vec a = v[i], b = v[i + Run];
      v[i] = shuffle<PairRuns<Run, 0>>(a, b);
      v[i + Run] = shuffle<PairRuns<Run, 1>>(a, b);
    }
    transpose_runs<2 * Run>(v);
  }
}

// Transposes each 4 x 4 block, then the blocks.
VAD_VECTOR void transpose(Vec (&v)[kLanes]) {
  VAD_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec a = shuffle<Interleave<0>>(v[i], v[i + 1]), b = shuffle<Interleave<0>>(v[i + 2], v[i + 3]);
    const Vec c = shuffle<Interleave<1>>(v[i], v[i + 1]), d = shuffle<Interleave<1>>(v[i + 2], v[i + 3]);
    v[i] = shuffle<PairRuns<2, 0>>(a, b);
    v[i + 1] = shuffle<PairRuns<2, 1>>(a, b);
    v[i + 2] = shuffle<PairRuns<2, 0>>(c, d);
    v[i + 3] = shuffle<PairRuns<2, 1>>(c, d);
  }
  transpose_runs<4>(v);
}

// For values below 2^31: a signed conversion is one instruction everywhere.
VAD_VECTOR Vec to_float(UVec x) { return __builtin_convertvector(IVec(x), Vec); }

VAD_VECTOR Vec sqrt_of(Vec x) {
#if defined(__AVX512F__) && VAD_LANES == 16
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__) && VAD_LANES == 8
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

VAD_VECTOR void multiply_wide(UVec a, uint32_t b, UVec& high, UVec& low) {
  typedef uint64_t Wide __attribute__((vector_size(4 * kLanes)));
  // The 64-bit products of the even lanes.
  const auto even = [b](Wide x) {
#if defined(__AVX512F__) && VAD_LANES == 16
    return Vec(_mm512_maskz_mul_epu32(0xFF, __m512i(x), _mm512_set1_epi64(b)));
#elif defined(__AVX2__) && VAD_LANES == 8
    return Vec(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(b)));
#elif defined(__SSE2__) && VAD_LANES == 4
    return Vec(_mm_mul_epu32(__m128i(x), _mm_set1_epi64x(b)));
#else
    return Vec((x & 0xFFFFFFFFu) * uint64_t(b));
#endif
  };
  const Wide first = Wide(even(Wide(a))), second = Wide(even(Wide(a) >> 32));
  high = UVec(first >> 32 | (second & 0xFFFFFFFF00000000u));
  low = a * b;
}

// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
constexpr float kRound = 0x1.8p23f;

// exp(x) = 2^n exp(r) with |r| <= ln 2 / 2. It saturates near float32's limits, and NaN stays NaN.
VAD_VECTOR Vec exp_of(Vec x) {
  x = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Vec rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
  const Vec tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
  return (1.0f + r * (1.0f + r * (0.5f + r * tail))) * Vec((UVec(rounded) << 23) + 0x3F800000u);
}

// For normal x > 0: x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
VAD_VECTOR Vec log_of(Vec x) {
  const IVec n = IVec(UVec(x) - 0x3F3504F3u) >> 23;  // the constant is sqrt(1/2)
  const Vec m = Vec(UVec(x) - (UVec(n) << 23)), s = (m - 1.0f) / (m + 1.0f), q = s * s;
  const Vec series = 2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  return __builtin_convertvector(n, Vec) * 0.693147181f + s * series;
}

// Taylor series about the nearest quarter turn.
VAD_VECTOR void sincos_of_turns(Vec turns, Vec& sine, Vec& cosine) {
  const Vec rounded = 4.0f * turns + kRound;
  const UVec quarter = UVec(rounded);
  const Vec a = (4.0f * turns - (rounded - kRound)) * 1.57079633f, q = a * a;
  const Vec s = a * (1.0f + q * (-1.0f / 6 + q * (1.0f / 120 + q * (-1.0f / 5040 + q * (1.0f / 362880)))));
  const Vec c = 1.0f + q * (-0.5f + q * (1.0f / 24 + q * (-1.0f / 720 + q * (1.0f / 40320))));
  const IVec even = (quarter & 1) == 0;
  sine = Vec(UVec(even ? s : c) ^ (quarter & 2) << 30);
  cosine = Vec(UVec(even ? c : s) ^ ((quarter + 1) & 2) << 30);
}

}  // namespace vadfast

#include "common/maths.h"
