// The decoder's outputs against a panel of data. A column is one step of a scalar loop here, so
// its kind of likelihood is a branch that costs the other columns nothing.
#pragma once

#include "cpu/panel.h"

namespace vadfast {
namespace {

constexpr float kMaxRawStd = 20.0f;  // as in kernels/decoder.py

template <class F>
struct Spread {
  F log_std, inverse_std;
  F slope;  // d log_std / d raw
};

template <class F>
VAD_INLINE Spread<F> spread_of(F raw, float floor) {
  const auto capped = raw > kMaxRawStd;
  const F excess = exp_of(capped ? F{} + kMaxRawStd : raw), std = floor + excess, inverse_std = 1.0f / std;
  return {log_of(std), inverse_std, capped ? F{} : excess * inverse_std};
}

// (1 - Phi(a)) / phi(a) for a >= 0: a least-squares fit, good to 2e-6 of its value.
VAD_VECTOR Vec mills_ratio(Vec a) {
  const Vec u = 1.0f / (1.0f + 0.3f * a);
  const Vec rest =
      0.137438388f + u * (0.0703117835f + u * (0.0447755368f + u * (-0.146730986f + u * 0.0535111085f)));
  return u * (0.299999979f + u * (0.300008515f + u * (0.272751712f + u * (0.221250651f + u * rest))));
}

// Replaces the cells that are only known to lie beyond a limit: their likelihood is Phi(t).
VAD_VECTOR Cell<Vec> censor(const Cell<Vec>& exact, Vec x, Vec mean, Vec inverse_std, float low, float high) {
  const IVec below = x == -__builtin_inff(), censored = below | (x == __builtin_inff());
  const Vec t = censored ? (below ? low - mean : mean - high) * inverse_std : Vec{};
  const Vec mills = mills_ratio(larger(t, -t));
  const Vec log_density = -0.5f * t * t - kHalfLog2Pi, density = exp_of(log_density);
  const IVec tail = t < 0.0f;
  const Vec part = tail ? mills : 1.0f - density * mills;  // Phi(t), over phi(t) in the tail
  const Vec hazard = (tail ? splat(1) : density) / part;   // phi(t) / Phi(t)
  return {censored ? log_of(part) + (tail ? log_density : 0.0f * t) : exact.log_lik,
          censored ? (below ? -hazard : hazard) * inverse_std : exact.d_mean,
          censored ? -hazard * t : exact.d_log_std};
}

// Of `count` logits that lie two vectors apart, as one half of a panel's do. Returns the log normaliser.
VAD_VECTOR Vec softmax(const Vec* logits, int count, Vec* probability) {
  Vec top = logits[0], sum{};
  for (int j = 1; j < count; ++j) top = larger(top, logits[2 * j]);
  for (int j = 0; j < count; ++j) sum += probability[2 * j] = exp_of(logits[2 * j] - top);
  const Vec inverse = 1.0f / sum;
  for (int j = 0; j < count; ++j) probability[2 * j] *= inverse;
  return top + log_of(sum) + 0.0f * sum;  // the last term carries NaN past log_of
}

// The log probability of class x, and its gradient by the logits.
VAD_VECTOR Vec categorical_cell(Vec x, const Vec* logits, int count, Vec* d_logits) {
  const IVec observed = x == x;
  const Vec normaliser = softmax(logits, count, d_logits);
  Vec chosen{};
  for (int j = 0; j < count; ++j) {
    const IVec hit = x == float(j);
    chosen = hit ? logits[2 * j] : chosen;
    d_logits[2 * j] = observed ? (hit ? splat(1) : Vec{}) - d_logits[2 * j] : Vec{};
  }
  return observed ? chosen - normaliser : Vec{};
}

class Likelihood {
 public:
  Likelihood(const Mlp& mlp, Worker& worker)
      : mlp_(mlp),
        raw_(2 * (mlp.columns + mlp.logits)),
        spreads_(allocate<Spread<float>>(worker, mlp.columns)) {}

  // Call when the weights have changed. `raw` is [columns], and read only for Noise::kColumn.
  void refresh(const float* raw) {
    for (int c = 0; c < mlp_.columns && mlp_.noise != Noise::kCell; ++c)
      spreads_[c] = mlp_.noise == Noise::kFixed ? Spread<float>{0, 1, 0} : spread_of(raw[c], mlp_.floor[c]);
  }

  // `out` holds the means, the logits, then for Noise::kCell the raw stds. d_out gets the gradients of
  // log_lik by the means, the logits, then the raw stds of either kind.
  void evaluate(const Vec* x, const Vec* out, Vec* d_out, Vec* log_lik) const {
    if (mlp_.noise == Noise::kCell)
      evaluate<true>(x, out, d_out, log_lik);
    else
      evaluate<false>(x, out, d_out, log_lik);
    for (int c = 0, at = 2 * mlp_.columns; c < mlp_.categoricals; at += 2 * mlp_.classes[c++])
      VAD_UNROLL for (int half = 0; half < 2; ++half) log_lik[half] += categorical_cell(
          x[2 * (mlp_.columns + c) + half], out + at + half, mlp_.classes[c], d_out + at + half);
  }

  // The panel of every class's probability.
  void probabilities(const Vec* out, Vec* result) const {
    for (int c = 0, at = 0; c < mlp_.categoricals; at += 2 * mlp_.classes[c++])
      for (int half = 0; half < 2; ++half)
        softmax(out + 2 * mlp_.columns + at + half, mlp_.classes[c], result + at + half);
  }

  // Minus the log-likelihood's second derivative by each mean, then each class's probability. 0 in a gap.
  void curvatures(const Vec* x, const Vec* out, Vec* result) const {
    const int columns = mlp_.columns;
    for (int i = 0; i < 2 * columns; ++i) {
      const float low = mlp_.limits[i / 2], high = mlp_.limits[columns + i / 2];
      const Vec inverse_std = 1.0f / std_of(out, i), precision = inverse_std * inverse_std;
      result[i] = x[i] == x[i] ? precision : Vec{};
      if (low == -__builtin_inff() && high == __builtin_inff()) continue;
      // For a censored cell it is hazard (hazard + t) / std². These slopes leave any other cell as it is.
      const Cell<Vec> cell = censor({Vec{}, Vec{}, splat(-1)}, x[i], out[i], inverse_std, low, high);
      result[i] = smaller(result[i], larger(Vec{}, cell.d_mean * cell.d_mean - cell.d_log_std * precision));
    }
    probabilities(out, result + 2 * columns);
    for (int c = columns, at = 2 * columns; c < mlp_.cells(); ++c)
      for (const int end = at + 2 * mlp_.classes[c - columns]; at < end; ++at)
        result[at] = x[2 * c + (at & 1)] == x[2 * c + (at & 1)] ? result[at] : Vec{};
  }

  // The std of vector i of a panel's means.
  Vec std_of(const Vec* out, int i) const {
    if (mlp_.noise != Noise::kCell) return splat(1.0f / spreads_[i / 2].inverse_std);
    return mlp_.floor[i / 2] + exp_of(smaller(splat(kMaxRawStd), out[raw_ + i]));
  }

 private:
  template <bool PerCell>
  void evaluate(const Vec* x, const Vec* out, Vec* d_out, Vec* log_lik) const {
    const int columns = mlp_.columns;
    Vec sum[2] = {};
    for (int c = 0; c < columns; ++c) {
      const float low = mlp_.limits[c], high = mlp_.limits[columns + c];
      const bool limited = low > -__builtin_inff() || high < __builtin_inff();
      VAD_UNROLL for (int half = 0; half < 2; ++half) {
        const int i = 2 * c + half;
        Spread<Vec> s;
        if (PerCell)
          s = spread_of<Vec>(out[raw_ + i], mlp_.floor[c]);
        else
          s = {splat(spreads_[c].log_std), splat(spreads_[c].inverse_std), splat(spreads_[c].slope)};
        Cell<Vec> cell = gaussian_cell<Vec>(x[i] == x[i], x[i], out[i], s.log_std, s.inverse_std);
        if (limited) cell = censor(cell, x[i], out[i], s.inverse_std, low, high);
        sum[half] += cell.log_lik;
        d_out[i] = cell.d_mean;
        d_out[raw_ + i] = cell.d_log_std * s.slope;
      }
    }
    log_lik[0] = sum[0];
    log_lik[1] = sum[1];
  }

  const Mlp mlp_;
  const int raw_;                 // where the raw stds start among the outputs, in vectors
  Spread<float>* const spreads_;  // [columns]
};

}  // namespace
}  // namespace vadfast
