// The columns of a row: their transforms, and the values that they can have.
// The reference is `Transform` in vadfast/data/transform.py, and `Ensemble.allowed`.
#pragma once

#include "engine/basics.h"

namespace vadfast::engine {

struct Diverged : std::exception {};

class Columns {
 public:
  const Span<double> centre, scale, gain;
  const Span<int32_t> classes;  // of each categorical column
  const Span<uint8_t> is_key;
  const Span<float> limits, curves;
  const Intervals curve_ends;
  const int numeric, count;
  Places starts;  // [count + 1] where each begins in an expectation

  explicit Columns(const Record& r)
      : centre(r.array<double>("centre")),
        scale(r.array<double>("scale")),
        gain(r.array<double>("gain")),
        classes(r.array<int32_t>("classes")),
        is_key(r.array<uint8_t>("is_key")),
        limits(r.array<float>("limits")),
        curves(r.array<float>("curves")),
        curve_ends(r.intervals("curve_ends")),
        numeric(int(centre.size)),
        count(int(centre.size + classes.size)),
        starts(1, 0),
        offset_(r.array<double>("offset")),
        curved_(r.array<double>("curved")),
        clip_(r.array<double>("clip")),
        least_positive_(r.array<double>("least_positive")),
        spacing_(r.array<double>("spacing")),
        residual_std_(r.array<double>("residual_std")),
        codes_(r.array<double>("codes")),
        code_starts_(r.array<int64_t>("code_starts")),
        is_two_valued_(r.array<uint8_t>("is_two_valued")),
        censored_(r.intervals("censored")),
        bounds_(r.intervals("bounds")),
        furthest_(r.intervals("furthest")),
        reach_(r.intervals("reach")) {
    for (int c = 0; c < count; ++c)
      starts.push_back(starts.back() + (c < numeric ? 1 : classes[c - numeric]));
  }

  int width() const { return starts.back(); }
  int size_of(int c) const { return starts[c + 1] - starts[c]; }

  // What the kernels take: NaN in the gaps, and -inf or inf on a point mass.
  Grid<float> encode(const Rows& rows) const {
    Grid<float> x(rows.rows, count);
    for (int r = 0; r < rows.rows; ++r)
      for (int c = 0; c < count; ++c) x[r][c] = float(c < numeric ? encode(c, rows[r][c]) : rows[r][c]);
    return x;
  }

  double bound(int c, double x) const { return clamp(x, bounds_[c]); }

  double inverse(int c, double y) const {
    const double ratio = (clamp(y, furthest_[c]) - offset_[c]) / gain[c], inner = clamp(ratio, reach_[c]);
    const double grown = 0.5 * std::exp(inner),
                 shrunk = 0.25 / grown;  // sinh, and its tangent beyond the reach
    const double unbent = (ratio - inner) * (grown + shrunk) + (grown - shrunk);
    return bound(c, clamp(unbent * scale[c] + centre[c], censored_[c]));
  }

  // A drawn y in the user's units.
  double decode(int c, float y) const {
    const double x = inverse(c, y >= limits[numeric + c] ? kInf : y <= limits[c] ? -kInf : y);
    const auto [low, high] = censored_[c];
    return is_two_valued_[c] ? bound(c, x - low < high - x ? low : high) : x;
  }

  // For a decoder that has learned no spread.
  double with_residual(int c, float y, float eps) const {
    return bound(c, inverse(c, y) + residual_std_[c] * eps);
  }

  // A number's mean, or a category's likeliest class.
  double best_guess(int c, const double* expectation) const {
    if (c < numeric) return bound(c, expectation[c]);
    const double *const first = expectation + starts[c], *const last = expectation + starts[c + 1];
    return double(std::max_element(first, last) - first) + 0 * std::accumulate(first, last, 0.0);
  }

  // Only a key, or a column that was empty in training, may stay missing.
  double allowed(int c, double x, bool has_regressions) const {
    if (c < numeric && has_regressions) x = bound(c, x);
    if (!std::isfinite(x) && (c >= numeric || !(is_key[c] || is_gap(centre[c])))) throw Diverged();
    if (c >= numeric) return x;
    x = snap(c, x);
    return x == 0 && has_regressions && !is_gap(least_positive_[c]) ? snap(c, least_positive_[c]) : x;
  }

 private:
  double encode(int c, double x) const {
    if (is_gap(x)) return x;
    if (x >= censored_[c].high) return kInf;
    if (x <= censored_[c].low) return -kInf;
    const double ratio = scale[c] > 0 ? (x - centre[c]) / scale[c] : kNan, most = std::min(clip_[c], 1e15);
    return clamp((curved_[c] ? arsinh(ratio) : ratio) * gain[c] + offset_[c], -most, most);
  }

  double snap(int c, double x) const {
    if (spacing_[c] > 0) x = std::nearbyint(x / spacing_[c]) * spacing_[c] + 0.0;  // -0 + 0 is 0
    const Span<double> own = codes_.part(code_starts_[c], code_starts_[c + 1] - code_starts_[c]);
    return own.size ? nearest_of(own, x) : x;
  }

  const Span<double> offset_, curved_, clip_, least_positive_, spacing_, residual_std_, codes_;
  const Span<int64_t> code_starts_;
  const Span<uint8_t> is_two_valued_;
  const Intervals censored_, bounds_, furthest_, reach_;
};

}  // namespace vadfast::engine
