// The decoder's outputs against a panel of data. A column is one step of a scalar loop here, so
// another kind of likelihood is a branch that costs the other columns nothing.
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

class Likelihood {
 public:
  Likelihood(const Mlp& mlp, Worker& worker) : mlp_(mlp), spreads_(allocate<Spread<float>>(worker, mlp.columns)) {}

  // Call when the weights have changed. `raw` is [columns], and read only for Noise::kColumn.
  void refresh(const float* raw) {
    for (int c = 0; c < mlp_.columns && mlp_.noise != Noise::kCell; ++c)
      spreads_[c] = mlp_.noise == Noise::kFixed ? Spread<float>{0, 1, 0} : spread_of(raw[c], mlp_.floor[c]);
  }

  // `out` holds the means, then for Noise::kCell the raw stds. d_out gets the gradients of log_lik by
  // the means, then by the raw stds of either kind.
  void evaluate(const Vec* x, const Vec* out, Vec* d_out, Vec* log_lik) const {
    if (mlp_.noise == Noise::kCell) evaluate<true>(x, out, d_out, log_lik);
    else evaluate<false>(x, out, d_out, log_lik);
  }

 private:
  template <bool PerCell>
  void evaluate(const Vec* x, const Vec* out, Vec* d_out, Vec* log_lik) const {
    const int columns = mlp_.columns;
    Vec sum[2] = {};
    for (int c = 0; c < columns; ++c) {
      VAD_UNROLL for (int half = 0; half < 2; ++half) {
        const int i = 2 * c + half;
        Spread<Vec> s;
        if (PerCell) s = spread_of<Vec>(out[2 * columns + i], mlp_.floor[c]);
        else s = {splat(spreads_[c].log_std), splat(spreads_[c].inverse_std), splat(spreads_[c].slope)};
        const Cell<Vec> cell = gaussian_cell<Vec>(x[i] == x[i], x[i], out[i], s.log_std, s.inverse_std);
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
