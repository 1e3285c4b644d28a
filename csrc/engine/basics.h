// What every stage uses: tables of rows, calls of the SIMD kernels, and a little scalar maths.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/kernels.h"
#include "engine/record.h"

namespace vadfast::engine {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN(),
                 kInf = std::numeric_limits<double>::infinity();
constexpr double kHalfLogTau = 0.91893853320467274;

using Places = std::vector<int>;

// [rows, width]
template <class T>
struct Grid {
  int rows = 0, width = 0;
  std::vector<T> cells;

  Grid() = default;
  Grid(int64_t rows, int64_t width, T value = T{})
      : rows(int(rows)), width(int(width)), cells(rows * width, value) {}

  T* operator[](int64_t row) { return cells.data() + row * width; }
  const T* operator[](int64_t row) const { return cells.data() + row * width; }
  void set(int64_t row, const T* values) { std::copy_n(values, width, (*this)[row]); }

  Grid take(const Places& places) const {
    Grid result(places.size(), width);
    for (size_t i = 0; i < places.size(); ++i) result.set(i, (*this)[places[i]]);
    return result;
  }

  void put(const Places& places, const Grid& part) {
    for (size_t i = 0; i < places.size(); ++i) set(places[i], part[i]);
  }
};

// Rows are in the user's units, with NaN in the gaps: the numbers, and then the categories' class numbers.
using Rows = Grid<double>;
using Flags = Grid<uint8_t>;

// The numbers below `count` that pass.
template <class Test>
Places places_where(int count, Test passes) {
  Places places(count);
  int found = 0;
  for (int i = 0; i < count; ++i)
    places[found] = i, found += bool(passes(i));  // with no branch to mispredict
  places.resize(found);
  return places;
}

template <class T>
bool any(const T* flags, int64_t count) {
  return std::any_of(flags, flags + count, [](T flag) { return bool(flag); });
}

inline bool is_gap(double x) { return x != x; }
inline bool has_gap(const double* row, int width) { return std::any_of(row, row + width, is_gap); }

inline Flags gaps_of(const Rows& rows) {
  Flags gaps(rows.rows, rows.width);
  std::transform(rows.cells.begin(), rows.cells.end(), gaps.cells.begin(), is_gap);
  return gaps;
}

// Runs a kernel on this thread.
struct Ops {
  const Kernels* kernels;

  template <class Args>
  void operator()(void (*Kernels::*op)(const Args&, Worker&), const Args& args) const {
    run_team(1, [&](Worker& worker) { (kernels->*op)(args, worker); });
  }

  // [rows, size] for the rows at these places in the stream.
  Grid<float> normals(uint64_t key, const std::vector<int64_t>& rows, int size) const {
    Grid<float> result(rows.size(), size);
    if (!rows.empty()) (*this)(&Kernels::standard_normals, {key, rows.data(), result.rows, size, result[0]});
    return result;
  }
};

// A NaN cell stays NaN, and a NaN end is no end.
inline double clamp(double x, double low, double high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

inline double clamp(double x, Interval ends) { return clamp(x, ends.low, ends.high); }
inline double square(double x) { return x * x; }

// Exact at both ends.
inline double lerp(double from, double to, double weight) {
  return weight < 0.5 ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

// The library's own takes several times as long, for digits near 0 that a standardised cell does not need.
inline double arsinh(double x) {
  const double size = clamp(std::abs(x), 0, 1e150);
  return std::copysign(std::log(size + std::sqrt(size * size + 1)), x);
}

// How many of the rising `values` are below x, or with `or_equal` at most x. NaN is above them all.
inline int64_t count_below(Span<double> values, double x, bool or_equal = false) {
  const auto is_below = [&](double value) { return !(or_equal ? x < value : x <= value); };
  return std::partition_point(values.begin(), values.end(), is_below) - values.begin();
}

// The nearest of some rising values. A tie goes down, and NaN stays.
inline double nearest_of(Span<double> values, double x) {
  const int64_t above = std::min(count_below(values, x), values.size - 1),
                below = std::max<int64_t>(above - 1, 0);
  return values[x <= (values[below] + values[above]) / 2 ? below : above] + 0 * x;
}

inline double ndtr(double x) { return 0.5 * std::erfc(-x * 0.70710678118654752); }

inline double log_ndtr(double x) {
  if (x > 0) return std::log1p(-ndtr(-x));
  if (x > -30) return std::log(ndtr(x));
  const double inverse = 1 / square(x);
  return -square(x) / 2 - kHalfLogTau - std::log(-x) + std::log1p(inverse * (3 * inverse - 1));
}

// A rough start (Abramowitz and Stegun, 26.2.23), and one of Halley's steps, which leaves eight digits.
inline double ndtri(double share) {
  if (share > 0.5) return -ndtri(1 - share);
  if (!(share > 1e-300)) return is_gap(share) ? kNan : -kInf;
  const double t = std::sqrt(-2 * std::log(share));
  const double x =
      (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308))) - t;
  const double step = (ndtr(x) - share) * std::exp(square(x) / 2 + kHalfLogTau);
  return x - step / (1 + x * step / 2);
}

// As `uniform` and `truncated_normal` in kernels/randomness.py.
inline float uniform_of(float normal) { return std::min(float(ndtr(normal)), 1 - 0x1p-24f); }

inline double truncated_normal(Interval ends, double chance) {
  const double sign = ends.low + ends.high > 0 ? -1 : 1;  // the lower tail is the one that floats can hold
  const double low = std::min(sign * ends.low, sign * ends.high),
               high = std::max(sign * ends.low, sign * ends.high);
  const double last = log_ndtr(high),
               log_share = std::log(chance + (1 - chance) * std::exp(log_ndtr(low) - last));
  const double exact = ndtri(std::exp(last + log_share));
  return sign * clamp(std::isfinite(exact) ? exact : high - log_share / high, low, high);
}

}  // namespace vadfast::engine
