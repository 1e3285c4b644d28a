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

// Replaces the cells that are only known to lie beyond a limit: their likelihood is Phi(t).
VAD_VECTOR Cell<Vec> censor(const Cell<Vec>& exact, Vec x, Vec mean, Vec inverse_std, float low, float high) {
  const IVec below = x == -__builtin_inff(), censored = below | (x == __builtin_inff());
  const Vec t = censored ? (below ? low - mean : mean - high) * inverse_std : Vec{};
  // Mills' ratio (1 - Phi(a)) / phi(a) for a = |t|: a least-squares fit, good to 2e-6 of its value.
  const Vec u = 1.0f / (1.0f + 0.3f * larger(t, -t));
  const Vec rest =
      0.137438388f + u * (0.0703117835f + u * (0.0447755368f + u * (-0.146730986f + u * 0.0535111085f)));
  const Vec mills =
      u * (0.299999979f + u * (0.300008515f + u * (0.272751712f + u * (0.221250651f + u * rest))));
  const Vec log_density = -0.5f * t * t - kHalfLog2Pi, density = exp_of(log_density);
  const IVec tail = t < 0.0f;
  const Vec part = tail ? mills : 1.0f - density * mills;  // Phi(t), over phi(t) in the tail
  const Vec hazard = (tail ? splat(1) : density) / part;   // phi(t) / Phi(t)
  return {censored ? log_of(part) + (tail ? log_density : 0.0f * t) : exact.log_lik,
          censored ? (below ? -hazard : hazard) * inverse_std : exact.d_mean,
          censored ? -hazard * t : exact.d_log_std};
}

class Likelihood {
 public:
  Likelihood(const Mlp& mlp, Worker& worker)
      : mlp_(mlp), spreads_(allocate<Spread<float>>(worker, mlp.columns)) {}

  // Call when the weights have changed. `raw` is [columns], and read only for Noise::kColumn.
  void refresh(const float* raw) {
    for (int c = 0; c < mlp_.columns && mlp_.noise != Noise::kCell; ++c)
      spreads_[c] = mlp_.noise == Noise::kFixed ? Spread<float>{0, 1, 0} : spread_of(raw[c], mlp_.floor[c]);
  }

  // `out` holds the means, then for Noise::kCell the raw stds. d_out gets the gradients of log_lik by
  // the means, then by the raw stds of either kind.
  void evaluate(const Vec* x, const Vec* out, Vec* d_out, Vec* log_lik) const {
    if (mlp_.noise == Noise::kCell)
      evaluate<true>(x, out, d_out, log_lik);
    else
      evaluate<false>(x, out, d_out, log_lik);
  }

  // The std of vector i of a panel's means.
  Vec std_of(const Vec* out, int i) const {
    if (mlp_.noise != Noise::kCell) return splat(1.0f / spreads_[i / 2].inverse_std);
    return mlp_.floor[i / 2] + exp_of(smaller(splat(kMaxRawStd), out[2 * mlp_.columns + i]));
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
          s = spread_of<Vec>(out[2 * columns + i], mlp_.floor[c]);
        else
          s = {splat(spreads_[c].log_std), splat(spreads_[c].inverse_std), splat(spreads_[c].slope)};
        Cell<Vec> cell = gaussian_cell<Vec>(x[i] == x[i], x[i], out[i], s.log_std, s.inverse_std);
        if (limited) cell = censor(cell, x[i], out[i], s.inverse_std, low, high);
        sum[half] += cell.log_lik;
        d_out[i] = cell.d_mean;
        d_out[2 * columns + i] = cell.d_log_std * s.slope;
      }
    }
    log_lik[0] = sum[0];
    log_lik[1] = sum[1];
  }

  const Mlp mlp_;
  Spread<float>* const spreads_;  // [columns]
};

}  // namespace
}  // namespace vadfast
