// How far a prediction may follow cells that lie beyond the training range.
// The reference, with the reasons, is vadfast/regressions/extrapolation.py.
#pragma once

#include "engine/block.h"

namespace vadfast::engine {

class Extrapolation {
 public:
  const Intervals ends;  // of each feature's training range

  Extrapolation(const Record& r, const Block& block)
      : ends(r.intervals("extrapolation.ends")),
        block_(block),
        curvature_(r.array<float>("extrapolation.curvature")),
        rows_(r.array<double>("normal.rows")[0]) {}

  // Writes the block's own columns of `result` [rows, columns].
  void trust(const Rows& rows, Rows& result) const {
    const Rows x = block_.encode(rows);
    Rows without = x;
    for (int r = 0; r < rows.rows; ++r)
      for (const FeatureSpan& span : block_.spans)
        for (int f = span.first; f < span.stop && excess(span.first, rows[r]) != 0; ++f)
          without[r][block_.place[f]] = kNan;
    const Conditional given = block_.normal.given(x), expected = block_.normal.given(without);
    for (int r = 0; r < rows.rows; ++r) {
      std::vector<Sums> sums(block_.features.size());
      for (int f = 0; f < block_.normal.size; ++f) {
        const int64_t at = block_.place[f];
        if (excess(f, rows[r]) != 0)
          add(f, rows[r], x[r][at] - expected.mean[r][at], expected.variance[r][at], sums);
      }
      for (const FeatureSpan& span : block_.spans)
        if (span.is_own) result[r][span.column] = pooled(span, sums, given.variance[r]);
    }
  }

 private:
  static constexpr double kRows = 16384, kMostBend = 6, kCurveError = 2, kNearlyExact = 0.4;
  static constexpr double kContradiction = 6, kSureness = 32, kSlopeError = 0.2;

  struct Sums {
    double gain = 0, error = 0, contradiction = 0;
  };

  double excess(int f, const double* row) const {
    const double cell = row[block_.features[f].column];
    return is_gap(cell) ? 0 : clamp((cell - clamp(cell, ends[f])) / block_.features[f].scale, -1e9, 1e9);
  }

  double covariance(int a, int b) const {
    return block_.normal.covariance[block_.place[a] * block_.normal.size + block_.place[b]];
  }

  // What the feature `outside` brings to each of the others.
  void add(int outside, const double* row, double surprise, double doubt, std::vector<Sums>& sums) const {
    const Feature& feature = block_.features[outside];
    const double beyond = excess(outside, row), end = clamp(row[feature.column], ends[outside]);
    const double edge = (end - feature.centre) / feature.scale - block_.normal.mean[block_.place[outside]];
    const double bend = beyond * clamp(2 * edge + beyond, -kMostBend, kMostBend);
    doubt = clamp(doubt, 1e-9, 1);
    const double miss =
        is_gap(surprise) ? 0 : std::max(std::abs(surprise) - kContradiction * std::sqrt(doubt), 0.0);
    const double contradiction = square(miss) * std::pow(1 - doubt, kSureness) / doubt;
    for (int f = 0; f < block_.normal.size; ++f) {
      const double slope = covariance(outside, f) / covariance(outside, outside);
      const double residual = covariance(f, f) - slope * covariance(outside, f);
      sums[f].gain += square(edge + beyond) * (square(slope) + residual / rows_);
      sums[f].error += kCurveError * square(bend) * curvature_[int64_t(outside) * block_.normal.size + f];
      sums[f].error += kSlopeError * square(beyond) * residual;
      sums[f].contradiction += contradiction * square(slope);
    }
  }

  // The gain of following the line, over that gain plus its error.
  double pooled(const FeatureSpan& span, const std::vector<Sums>& sums, const double* variances) const {
    double gain = 0, error = 0;
    for (int f = span.first; f < span.stop; ++f) {
      if (block_.features[f].is_bent()) continue;
      const double inexact =
          std::min(variances[block_.place[f]] * std::min(rows_, kRows) / kNearlyExact, 1.0);
      gain += sums[f].gain;
      error += sums[f].error * square(square(inexact)) + sums[f].contradiction;
    }
    return gain / std::max(gain + error, 1e-30);
  }

  const Block& block_;
  const Span<float> curvature_;
  const double rows_;
};

}  // namespace vadfast::engine
