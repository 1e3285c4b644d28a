// The regressions' variables. The reference is vadfast/regressions/features.py.
#pragma once

#include "engine/basics.h"

namespace vadfast::engine {

struct Feature {
  int column, level, base;
  double centre, scale;
  Interval credible, clip, limits, support;
  double bend_centre, bend_scale;
  bool is_two_valued;

  Feature(const Record& r, int64_t f)
      : column(int(r.array<int64_t>("column")[f])),
        level(int(r.array<int64_t>("level")[f])),
        base(int(r.array<int64_t>("base")[f])),
        centre(r.array<double>("centre")[f]),
        scale(r.array<double>("scale")[f]),
        credible(r.intervals("credible")[f]),
        clip(r.intervals("clip")[f]),
        limits(r.intervals("limits")[f]),
        bend_centre(r.intervals("bend")[f].low),
        bend_scale(r.intervals("bend")[f].high),
        is_two_valued(r.array<uint8_t>("is_two_valued")[f]) {
    support = {standardised(limits.low), standardised(limits.high)};
  }

  bool is_bent() const { return bend_scale > 0; }
  bool is_class() const { return level >= 0 || is_two_valued; }

  double standardised(double cell) const {
    if (is_bent() && std::isfinite(cell)) cell = arsinh((cell - bend_centre) / bend_scale);
    return (cell - centre) / scale;
  }

  // A cell of its column that is not a gap.
  double encode_one(double cell) const { return standardised(clamp(level < 0 ? cell : cell == level, clip)); }

  // A cell that is not credible counts as a gap.
  double encode(double cell) const {
    const bool is_wild = level < 0 && (cell < credible.low || cell > credible.high);
    return is_gap(cell) || is_wild ? kNan : encode_one(cell);
  }

  // To the user's units, in which a point mass must be hit exactly.
  double decode(double x) const {
    if (x <= support.low) return limits.low;
    if (x >= support.high) return limits.high;
    const double cell = x * scale + centre;
    return is_bent() ? clamp(std::sinh(cell) * bend_scale + bend_centre, clip) : cell;
  }

  double slope(double x) const {
    return is_bent() ? scale * std::cosh(x * scale + centre) * bend_scale : scale;
  }

  // A quantile of a normal between these `ends`, which are in the user's units, as the result is.
  double truncated(double mean, double spread, Interval ends, double share) const {
    // A point mass stands for all of the normal that lies beyond it.
    const double low = ends.low <= limits.low ? -kInf : (standardised(ends.low) - mean) / spread;
    const double high = ends.high >= limits.high ? kInf : (standardised(ends.high) - mean) / spread;
    return clamp(decode(mean + spread * truncated_normal({low, high}, share)), ends);
  }
};

}  // namespace vadfast::engine
