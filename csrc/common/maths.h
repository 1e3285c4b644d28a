// Philox and the per-element maths, for host and device.
//
// F is float or a vector of floats, and U its unsigned counterpart. Vector types have no
// argument-dependent lookup, so their overloads of the primitives below must be declared first.
#pragma once

#include <math.h>

#include "common/ops.h"

#ifdef __CUDACC__
#define VAD_INLINE static __host__ __device__ __forceinline__
#else
#define VAD_INLINE static inline __attribute__((always_inline))
#endif

namespace vadfast {

constexpr float kHalfLog2Pi = 0.91893853320467274f;

VAD_INLINE float exp_of(float x) { return expf(x); }
VAD_INLINE float log_of(float x) { return logf(x); }
VAD_INLINE float sqrt_of(float x) { return sqrtf(x); }
VAD_INLINE float to_float(uint32_t x) { return float(x); }

VAD_INLINE void sincos_of_turns(float turns, float& sine, float& cosine) {
#ifdef __CUDA_ARCH__
  sincospif(2.0f * turns, &sine, &cosine);
#else
  sine = float(sin(6.283185307179586 * turns));
  cosine = float(cos(6.283185307179586 * turns));
#endif
}

VAD_INLINE void multiply_wide(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
  const uint64_t product = uint64_t(a) * b;
  high = uint32_t(product >> 32);
  low = uint32_t(product);
}

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), in place.
template <class U>
VAD_INLINE void philox(U (&word)[4], uint64_t key) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  for (int round = 0; round < 10; ++round) {
    U high0, low0, high2, low2;
    multiply_wide(word[0], 0xD2511F53u, high0, low0);
    multiply_wide(word[2], 0xCD9E8D57u, high2, low2);
    word[0] = high2 ^ word[1] ^ key0;
    word[1] = low2;
    word[2] = high0 ^ word[3] ^ key1;
    word[3] = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

// The standard normals of latents 4 * block to 4 * block + 3. A stream's number has 48 bits:
// its high part shares a counter word with the block.
template <class F, class U>
VAD_INLINE void normals(uint64_t key, U row_low, U row_high, uint32_t block, U step, uint32_t sample,
                        F (&eps)[4]) {
  U word[4] = {row_low, (row_high << 16) | block, step, U{} + sample};
  philox(word, key);
  for (int pair = 0; pair < 4; pair += 2) {
    // 23 bits and a half are exact in float32, and never 0 or 1.
    const F uniform = (to_float(word[pair] >> 9) + 0.5f) * 0x1p-23f;
    const F turns = (to_float(word[pair + 1] >> 9) + 0.5f) * 0x1p-23f;
    const F radius = sqrt_of(-2.0f * log_of(uniform));
    F sine, cosine;
    sincos_of_turns(turns, sine, cosine);
    eps[pair] = radius * cosine;
    eps[pair + 1] = radius * sine;
  }
}

template <class F>
struct Cell {
  F log_lik, d_mean, d_log_std;
};

// log N(x; mean, std) and its gradients. Gaps are selected away, never multiplied by zero,
// so that NaN and inf under the mask have no effect.
template <class F, class Flag>
VAD_INLINE Cell<F> gaussian_cell(Flag observed, F x, F mean, F log_std, F inverse_std) {
  const F residual = (x - mean) * inverse_std, square = residual * residual;
  return {observed ? -0.5f * square - log_std - kHalfLog2Pi : F{}, observed ? residual * inverse_std : F{},
          observed ? square - 1.0f : F{}};
}

// One latent's share of log p(z) - log q(z).
template <class F>
VAD_INLINE F log_ratio_term(F z, F eps, F log_std) {
  return 0.5f * (eps * eps - z * z) + log_std;
}

// Adds one sample to the loss's gradient. dz carries the sample's weight once already, and the
// doubly reparameterised estimator (Tucker et al., 2019) wants it twice.
template <class F>
VAD_INLINE void add_sample_gradient(bool prior, F dz, F weight, F eps, F mean, F std, F inverse_std,
                                    F& d_mean, F& d_log_std) {
  const F offset = std * eps;
  if (prior) dz += weight * (mean + offset - eps * inverse_std);
  d_mean += weight * dz;
  d_log_std += weight * dz * offset;
}

template <class F>
struct AdamScale {
  F rate;          // rate / (1 - beta1^t)
  F inverse_root;  // 1 / sqrt(1 - beta2^t)
};

// 1 - exp(x) for x <= 0, by its series where the difference would cancel.
template <class F>
VAD_INLINE F one_minus_exp(F x) {
  const F series = -x * (1.0f + x * (0.5f + x * (1.0f / 6 + x * (1.0f / 24))));
  return x > -0.05f ? series : 1.0f - exp_of(x);
}

// Adam's bias corrections for a row's step number, counted from 1.
template <class F>
VAD_INLINE AdamScale<F> adam_scale(const LatentRule& rule, F step) {
  return {rule.rate / one_minus_exp(step * rule.log_beta1),
          1.0f / sqrt_of(one_minus_exp(step * rule.log_beta2))};
}

// One step down `gradient`. SGD leaves m and v alone.
template <class F>
VAD_INLINE void descend(const LatentRule& rule, const AdamScale<F>& scale, F gradient, F& value, F& m, F& v) {
  if (rule.adam) {
    m += rule.blend1 * (gradient - m);
    v += rule.blend2 * (gradient * gradient - v);
    value -= scale.rate * m / (sqrt_of(v) * scale.inverse_root + rule.epsilon);
  } else {
    const F limit = F{} + rule.clip;
    value -= rule.rate * (gradient > limit ? limit : gradient < -limit ? -limit : gradient);
  }
}

}  // namespace vadfast
