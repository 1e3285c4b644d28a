// What an expression does to values, to intervals, and back from a result's interval.
// The reference is vadfast/rules/operations.py, whose names these are. True is 1, and NaN is unknown.
#pragma once

#include <array>

#include "engine/basics.h"

namespace vadfast::engine {

enum class Op {
  kConstant,
  kCell,
  kFlag,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kRisingPower,
  kAbs,
  kSqrt,
  kLog,
  kLog10,
  kExp,
  kFloor,
  kRound,
  kCeil,
  kYear,
  kMin,
  kMax,
  kLess,
  kEqual,
  kNot,
  kAnd,
  kOr,
  kChoice,
  kByClass,
  kClassOf
};

inline Op op_named(const std::string& name) {
  static const std::vector<std::string> names = {
      "constant", "cell",         "flag", "add",  "subtract", "multiply", "divide",
      "power",    "rising_power", "abs",  "sqrt", "log",      "log10",    "exp",
      "floor",    "round",        "ceil", "year", "min",      "max",      "less",
      "equal",    "not",          "and",  "or",   "choice",   "by_class", "class_of"};
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("the engine has no operation " + name);
  return Op(found - names.begin());
}

constexpr Interval kWhole = {-kInf, kInf};

inline double above(double x) { return x + (std::abs(x) * 1e-12 + 1e-300); }
inline double below(double x) { return -above(-x); }
// Unlike fmin and fmax, these keep a NaN.
inline double minimum(double a, double b) { return a < b || is_gap(a) ? a : b; }
inline double maximum(double a, double b) { return a > b || is_gap(a) ? a : b; }

class Operation {
 public:
  using Inputs = std::array<Interval, 3>;

  Op op;
  Span<double> table;  // the exponent, or the entries by class

  double value(double a, double b, double c) const {
    switch (op) {
      case Op::kAdd:
        return a + b;
      case Op::kSubtract:
        return a - b;
      case Op::kMultiply:
        return a * b;
      case Op::kDivide:
        return a / b;
      case Op::kPower:
        return std::pow(a, b);
      case Op::kRisingPower:
        return table[0] == 2 ? a * a : table[0] == 0.5 ? std::sqrt(a) : std::pow(a, table[0]);
      case Op::kAbs:
        return std::abs(a);
      case Op::kSqrt:
        return std::sqrt(a);
      case Op::kLog:
        return std::log(a);
      case Op::kLog10:
        return std::log10(a);
      case Op::kExp:
        return std::exp(a);
      case Op::kFloor:
        return std::floor(a);
      case Op::kRound:
        return std::nearbyint(a);
      case Op::kCeil:
        return std::ceil(a);
      case Op::kYear:
        return year(a);
      case Op::kMin:
        return minimum(a, b);
      case Op::kMax:
        return maximum(a, b);
      case Op::kLess:
        return is_gap(a) || is_gap(b) ? kNan : a < b;
      case Op::kEqual:
        return is_gap(a) || is_gap(b) ? kNan : are_equal(a, b);
      case Op::kNot:
        return 1 - a;
      case Op::kAnd:
        return a == 0 || b == 0 ? 0 : minimum(a, b);
      case Op::kOr:
        return a == 1 || b == 1 ? 1 : maximum(a, b);
      case Op::kChoice:
        return (a == 1 ? b : c) + 0 * a;
      case Op::kByClass:
        return table[a >= 0 && a < table.size ? int64_t(a) : table.size - 1];
      case Op::kClassOf: {
        const double* const found = std::find(table.begin(), table.end(), a);
        return found == table.end() ? kNan : double(found - table.begin());
      }
      default:
        return kNan;
    }
  }

  Interval forward(Interval a, Interval b, Interval c) const {
    switch (op) {
      case Op::kAdd:
        return sum(a, b);
      case Op::kSubtract:
        return difference(a, b);
      case Op::kMultiply:
        return product(a, b);
      case Op::kDivide:
        return quotient(a, b);
      case Op::kPower: {
        const Interval all = corners(a, b, [](double x, double y) { return std::pow(x, y); });
        return only(a.low >= 0 || (is_point(a) && is_point(b)), all);
      }
      case Op::kAbs:
        return {maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high)};
      case Op::kMin:
      case Op::kAnd:
        return {minimum(a.low, b.low), minimum(a.high, b.high)};
      case Op::kMax:
      case Op::kOr:
        return {maximum(a.low, b.low), maximum(a.high, b.high)};
      case Op::kLess:
        return {double(a.high < b.low), double(a.low < b.high)};
      case Op::kEqual: {
        const double low = maximum(a.low, b.low), high = minimum(a.high, b.high);
        const bool is_possible = low <= high || are_equal(low, high);
        return {double(is_possible && is_point(a) && is_point(b)), double(is_possible)};
      }
      case Op::kNot:
        return {1 - a.high, 1 - a.low};
      case Op::kChoice:
        return a.low > 0 ? b : a.high < 1 ? c : Interval{minimum(b.low, c.low), maximum(b.high, c.high)};
      case Op::kByClass: {
        Interval found{value(a.low, 0, 0), value(a.high, 0, 0)};
        for (int k = 0; k < table.size - 1 && a.low < a.high; ++k)
          if (a.low <= k && k <= a.high)
            found = {std::fmin(found.low, table[k]), std::fmax(found.high, table[k])};
        return found;
      }
      case Op::kClassOf: {
        const double found = is_point(a) ? value(a.low, 0, 0) : kNan;
        return {std::fmax(found, 0), std::fmin(found, double(table.size - 1))};
      }
      default:
        return {value(a.low, 0, 0), value(a.high, 0, 0)};  // the rest rise
    }
  }

  // The intervals that the inputs must lie in, if the result is to lie in z.
  Inputs backward(Interval z, Interval a, Interval b, Interval c) const {
    const bool is_true = z.low > 0, is_false = z.high < 1;
    switch (op) {
      case Op::kAdd:
        return {difference(z, b), difference(z, a)};
      case Op::kSubtract:
        return {sum(z, b), difference(a, z)};
      case Op::kMultiply:
        return {factor(z, b), factor(z, a)};
      case Op::kDivide:
        return {product(z, b), factor(a, z)};
      case Op::kRisingPower:
        return inverted(z, [&](double y) { return std::copysign(std::pow(std::abs(y), 1 / table[0]), y); });
      case Op::kAbs:
        return {Interval{a.low > -z.low ? z.low : -z.high, a.high < z.low ? -z.low : z.high}};
      case Op::kSqrt:
        return inverted(z, [](double y) { return y * std::abs(y); });
      case Op::kLog:
        return inverted(z, [](double y) { return std::exp(y); });
      case Op::kLog10:
        return inverted(z, [](double y) { return std::pow(10.0, y); });
      case Op::kExp:
        return inverted(z, [](double y) { return std::log(y); });
      case Op::kFloor:
        return {sum(whole(z), {0, 1})};
      case Op::kRound:
        return {sum(whole(z), {-0.5, 0.5})};
      case Op::kCeil:
        return {sum(whole(z), {-1, 0})};
      case Op::kYear:
        return {Interval{new_year(whole(z).low), below(new_year(whole(z).high + 1))}};
      case Op::kMin:
      case Op::kAnd:
        return {Interval{z.low, b.low > z.high ? z.high : kInf}, {z.low, a.low > z.high ? z.high : kInf}};
      case Op::kMax:
      case Op::kOr:
        return {Interval{b.high < z.low ? z.low : -kInf, z.high}, {a.high < z.low ? z.low : -kInf, z.high}};
      case Op::kLess:
        return {Interval{is_false ? b.low : -kInf, is_true ? below(b.high) : kInf},
                {is_true ? above(a.low) : -kInf, is_false ? a.high : kInf}};
      case Op::kEqual:
        return {equal_given(z, a, b), equal_given(z, b, a)};
      case Op::kNot:
        return {Interval{1 - z.high, 1 - z.low}};
      case Op::kChoice: {
        const bool not_b = b.high < z.low || b.low > z.high, not_c = c.high < z.low || c.low > z.high;
        return {Interval{double(not_c), 1.0 - not_b}, only(a.low > 0 || not_c, z),
                only(a.high < 1 || not_b, z)};
      }
      case Op::kByClass:
        return {a.low < a.high ? classes_within(z, a) : a};
      case Op::kClassOf: {
        const auto entry = [&](double end) { return int64_t(clamp(end, 0, double(table.size - 1))); };
        return {only(entry(z.low) == entry(z.high), {table[entry(z.low)], table[entry(z.low)]})};
      }
      default:
        return {kWhole, kWhole, kWhole};
    }
  }

 private:
  static constexpr double kDay = 86400;

  static bool is_point(Interval x) { return x.low == x.high; }
  static bool holds_zero(Interval x) { return x.low <= 0 && x.high >= 0; }
  static Interval only(bool holds, Interval x) { return holds ? x : kWhole; }
  static Interval sum(Interval a, Interval b) { return {a.low + b.low, a.high + b.high}; }
  static Interval difference(Interval a, Interval b) { return {a.low - b.high, a.high - b.low}; }
  static Interval product(Interval a, Interval b) { return corners(a, b, std::multiplies<double>()); }
  static Interval whole(Interval z) { return {std::ceil(z.low - 1e-9), std::floor(z.high + 1e-9)}; }

  static bool are_equal(double a, double b) {
    return a == b || std::abs(a - b) <= 1e-14 * minimum(std::abs(a), std::abs(b));
  }

  template <class Function>
  static Interval corners(Interval a, Interval b, Function of) {
    const double p = of(a.low, b.low), q = of(a.low, b.high), r = of(a.high, b.low), s = of(a.high, b.high);
    return {std::fmin(std::fmin(p, q), std::fmin(r, s)), std::fmax(std::fmax(p, q), std::fmax(r, s))};
  }

  static Interval quotient(Interval a, Interval b) {
    const Interval ends{b.low + 0.0, -(0.0 - b.high)};  // an end at 0 takes the sign of the interval's inside
    return only(b.low >= 0 || b.high <= 0, corners(a, ends, std::divides<double>()));
  }

  static Interval factor(Interval total, Interval other) {
    return only(!(holds_zero(total) && holds_zero(other)), quotient(total, other));
  }

  template <class Inverse>
  static Inputs inverted(Interval z, Inverse inverse) {
    return {Interval{z.low > -kInf ? inverse(z.low) : -kInf, inverse(z.high)}};
  }

  static Interval equal_given(Interval z, Interval own, Interval other) {
    const Interval same = only(z.low > 0, other);
    const bool is_excluded = z.high < 1 && is_point(other);
    return {is_excluded && own.low == other.low ? above(own.low) : same.low,
            is_excluded && own.high == other.low ? below(own.high) : same.high};
  }

  Interval classes_within(Interval z, Interval x) const {
    Interval found{kNan, kNan};
    for (int k = 0; k < table.size - 1; ++k) {
      const double slack = 1e-9 * minimum(std::abs(table[k]), 1);
      if (z.low <= table[k] + slack && table[k] - slack <= z.high && x.low <= k && k <= x.high)
        found = {std::fmin(found.low, k), double(k)};
    }
    return found;
  }

  // In seconds from 1970.
  static double new_year(double year) {
    const auto leap_days = [](double y) {
      return std::floor(y / 4) - std::floor(y / 100) + std::floor(y / 400);
    };
    if (!std::isfinite(year)) return year;
    year = clamp(year, -1e6, 1e6);
    return (365 * (year - 1970) + leap_days(year - 1) - leap_days(1969)) * kDay;
  }

  static double year(double seconds) {
    if (!std::isfinite(seconds)) return seconds;
    const double guess = std::floor(1970 + seconds / (365.2425 * kDay));
    return guess + (seconds >= new_year(guess + 1)) - (seconds < new_year(guess));
  }
};

}  // namespace vadfast::engine
