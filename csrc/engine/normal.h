// A block's multivariate normal, given each row's observed cells.
// The reference is normal.py and sparse_rows.py in vadfast/regressions/linear.
#pragma once

#include "engine/basics.h"

namespace vadfast::engine {

struct Conditional {
  Rows mean, variance;  // [rows, features]
  // If asked for: each row's gaps, and the upper Cholesky factor [gaps, gaps] of their covariance.
  std::vector<Places> gaps;
  std::vector<Rows> factors;
};

class Normal {
 public:
  const Span<double> mean, covariance;
  const int size;

  Normal(const Record& r, Ops ops)
      : mean(r.array<double>("normal.mean")),
        covariance(r.array<double>("normal.covariance")),
        size(int(mean.size)),
        precision_(r.array<double>("normal.precision")),
        ops_(ops) {}

  Conditional given(Rows x, bool factors = false) const {
    constexpr int kWide = 96;
    constexpr double kSparse = 0.75;  // the share of gaps from which the observed cells are the cheaper side
    Conditional result{Rows(x.rows, size), Rows(x.rows, size), {}, {}};
    if (factors) result.gaps.resize(x.rows), result.factors.resize(x.rows);
    Places counts(x.rows), dense;
    for (int r = 0; r < x.rows; ++r) {
      for (int f = 0; f < size; ++f) x[r][f] -= mean[f], counts[r] += is_gap(x[r][f]);
      if (size >= kWide && counts[r] > kSparse * size && !factors)
        given_few(x[r], result.mean[r], result.variance[r]);
      else
        dense.push_back(r);
    }
    // The rows in a vector all pay for the one with most gaps.
    std::stable_sort(dense.begin(), dense.end(), [&](int a, int b) { return counts[a] < counts[b]; });
    const size_t step = factors ? std::max(8, (1 << 17) / (size * size) / 8 * 8) : dense.size();
    for (size_t first = 0; first < dense.size(); first += step)
      given_many(x, {dense.begin() + first, dense.begin() + std::min(first + step, dense.size())}, counts,
                 result);
    for (int r = 0; r < x.rows; ++r)
      for (int f = 0; f < size; ++f) result.mean[r][f] += mean[f];
    return result;
  }

 private:
  void given_many(const Rows& all, const Places& rows, const Places& counts, Conditional& result) const {
    const Rows x = all.take(rows);
    const bool factors = !result.factors.empty();
    std::vector<int64_t> ends;
    for (const int r : rows) ends.push_back((ends.empty() ? 0 : ends.back()) + counts[r]);
    Rows means(x.rows, size), variances(x.rows, size), factor(factors ? ends.back() : 0, size);
    ops_(&Kernels::condition, {precision_.data, x[0], ends.data(), means[0], variances[0], nullptr,
                               factor.rows ? factor[0] : nullptr, x.rows, size, counts[rows.back()]});
    result.mean.put(rows, means), result.variance.put(rows, variances);
    for (int i = 0; i < x.rows && factors; ++i) {
      const Places& gaps = result.gaps[rows[i]] = places_where(size, [&](int f) { return is_gap(x[i][f]); });
      Rows& own = result.factors[rows[i]] = Rows(gaps.size(), gaps.size());
      for (int a = 0; a < own.rows; ++a)
        for (int b = a; b < own.rows; ++b) own[a][b] = factor[ends[i] - own.rows + a][gaps[b]];
    }
  }

  // By Gram-Schmidt: each observed cell in turn explains a part of what the earlier ones have left.
  void given_few(const double* x, double* means, double* variances) const {
    const Places seen = places_where(size, [&](int f) { return !is_gap(x[f]); });
    Rows gains(seen.size(), size);
    for (int f = 0; f < size; ++f) variances[f] = covariance[int64_t(f) * size + f];
    for (int i = 0; i < gains.rows; ++i) {
      double* const own = gains[i];
      gains.set(i, &covariance[int64_t(seen[i]) * size]);
      for (int j = 0; j < i; ++j) {
        const double *const earlier = gains[j], shared = earlier[seen[i]];
        for (int f = 0; f < size; ++f) own[f] -= shared * earlier[f];
      }
      const double inverse = 1 / std::sqrt(own[seen[i]]), surprise = (x[seen[i]] - means[seen[i]]) * inverse;
      for (int f = 0; f < size; ++f)
        own[f] *= inverse, means[f] += own[f] * surprise, variances[f] -= square(own[f]);
    }
    for (int f = 0; f < size; ++f) variances[f] = std::max(variances[f], 0.0);
    for (const int f : seen) means[f] = x[f], variances[f] = 0;
  }

  const Span<double> precision_;
  const Ops ops_;
};

}  // namespace vadfast::engine
