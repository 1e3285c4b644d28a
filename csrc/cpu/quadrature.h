// The mean of each column's curve at a normal, as kernels/torch_ops/quadrature.py defines it. A vector's
// lanes are columns.
#pragma once

#include "cpu/likelihood.h"

namespace vadfast {
namespace {

constexpr float kNodes[7] = {-3.75043972f, -2.36675941f, -1.15440539f, 0,
                             1.15440539f,  2.36675941f,  3.75043972f};
constexpr float kWeights[7] = {5.48268856e-4f, 0.0307571240f, 0.240123179f,  0.457142857f,
                               0.240123179f,   0.0307571240f, 5.48268856e-4f};
constexpr float kWidest = 4.0f;

struct Curves {
  Vec linear[2], spread[2], furthest[2], reach[2], ends[2], kinks[2], slopes[2];
};

// NaN stays NaN.
VAD_VECTOR Vec within(Vec x, Vec low, Vec high) { return smaller(high, larger(low, x)); }

VAD_VECTOR Vec hinge_error(Vec t) {
  Vec error = exp_of(-0.5f * t * t - kHalfLog2Pi) * (1.0f - t * mills_ratio(t));
  VAD_UNROLL for (int i = 4; i < 7; ++i) error -= kWeights[i] * larger(Vec{}, kNodes[i] - t);
  return error;
}

VAD_VECTOR Vec curve_mean(const Curves& c, Vec mean, Vec std) {
  const IVec massed[2] = {c.kinks[0] > -__builtin_inff(), c.kinks[1] < __builtin_inff()};
  const IVec shrunk = (massed[0] | massed[1]) & (std > kWidest);
  const Vec kink = massed[0] ? c.kinks[0] : c.kinks[1], inverse_gain = 1.0f / c.linear[1];
  mean = shrunk ? kink + (mean - kink) * (kWidest / std) : mean;
  std = shrunk ? splat(kWidest) : std;
  const Vec low = smaller(c.spread[0], mean), high = larger(c.spread[1], mean);
  Vec total{};
  VAD_UNROLL for (int i = 0; i < 7; ++i) {
    const Vec y = within(within(mean + kNodes[i] * std, low, high), c.furthest[0], c.furthest[1]);
    const Vec u = (y - c.linear[0]) * inverse_gain, inner = within(u, c.reach[0], c.reach[1]);
    const Vec grown = 0.5f * exp_of(inner), fallen = 0.25f / grown;
    total += kWeights[i] * within(grown - fallen + (grown + fallen) * (u - inner), c.ends[0], c.ends[1]);
  }
  VAD_UNROLL for (int side = 0; side < 2; ++side) {
    const Vec offset = mean - c.kinks[side];
    const Vec distance = smaller(splat(12), larger(offset, -offset) / larger(splat(1e-9f), std));
    total += massed[side] ? (side ? -std : std) * c.slopes[side] * hinge_error(distance) : Vec{};
  }
  return total;
}

void curve_means(const CurveArgs& a, Worker& worker) {
  constexpr int kRows = 64, kFields = sizeof(Curves) / sizeof(Vec);
  for (int64_t top; (top = worker.next_ticket() * kRows) < a.rows;) {
    for (int64_t first = 0; first < a.columns; first += kLanes) {
      const int64_t left = a.columns - first;
      Vec fields[kFields];
      for (int i = 0; i < kFields; ++i) fields[i] = load_up_to(a.curves + i * a.columns + first, left);
      Curves curves;
      __builtin_memcpy(&curves, fields, sizeof curves);
      for (int64_t row = top; row < least(top + kRows, a.rows); ++row) {
        const int64_t at = row * a.columns + first;
        store_up_to(a.result + at,
                    curve_mean(curves, load_up_to(a.mean + at, left), load_up_to(a.std + at, left)), left);
      }
    }
  }
}

}  // namespace
}  // namespace vadfast
