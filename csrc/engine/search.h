// Gives one cell the value that was proposed, or else another that the rules allow.
// The reference is vadfast/rules/search.py.
#pragma once

#include <functional>

#include "engine/domains.h"

namespace vadfast::engine {

struct Candidate {
  double value, weight;
};

using Candidates = std::vector<Candidate>;

struct Proposal {
  double value;
  std::function<Candidates(Interval)> others;
  std::function<double(int)> noise;  // in a draw, a uniform for each use; a fill takes the likeliest value
  std::function<double(double)> weight;  // from 0 to 1, or none
};

constexpr double kInside = 1e-7;  // of a column's spread

// The nearest value within the interval.
inline double inside(const Axis& axis, double value, Interval x) {
  if (axis.spacing || axis.levels.size) return clamp(value, x);
  const double margin = minimum(kInside * axis.spread, (x.high - x.low) / 2);
  return value < x.low ? x.low + margin : value > x.high ? x.high - margin : value;
}

// With the `candidate` in the column, and NaN in the cells that are not yet fixed.
inline double evaluated(const Domains& domains, const Expression& expression, int column, double candidate) {
  return expression.evaluate([&](int c) { return c == column ? candidate : domains.only_value(c); },
                             domains.observed);
}

// By the uniform `chance`, or the heaviest if that is NaN. It is NaN if no candidate has any weight.
inline double picked(const Candidates& candidates, double chance) {
  double total = 0, sum = 0;
  size_t which = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    total += candidates[i].weight;
    if (is_gap(chance) && candidates[i].weight > candidates[which].weight) which = i;
  }
  while (which + 1 < candidates.size() && (sum += candidates[which].weight) <= chance * total) ++which;
  return total > 0 ? candidates[which].value : kNan;
}

// The nearest on each side of the grid's middle, by bisection.
inline void add_roots(const Domains& domains, int column, const Expression& difference, Span<double> grid,
                      std::vector<double>& found) {
  constexpr int kBisections = 64;
  const auto sign = [&](double x) {
    const double value = evaluated(domains, difference, column, x);
    return value > 0 ? 1 : value < 0 ? -1 : value;
  };
  const int middle = int(grid.size / 2);
  for (const int way : {-1, 1}) {
    int at = middle - (way < 0);
    while (at >= 0 && at + 1 < grid.size && !(sign(grid[at]) * sign(grid[at + 1]) < 0)) at += way;
    if (at < 0 || at + 1 == grid.size) continue;
    double low = grid[at], high = grid[at + 1];
    const double first = sign(low);
    for (int step = 0; step < kBisections; ++step) {
      const double half = low / 2 + high / 2;
      (sign(half) == first ? low : high) = half;
    }
    found.push_back(high);
  }
}

// Of the rules' own constants, the roots of their equations, and values ever further away. Or NaN.
inline double nearest_allowed(const Domains& domains, int column, double wanted) {
  constexpr int kMostConstants = 32, kNeighbours = 8, kLeastReach = -6, kMostReach = 9;
  const Axis& axis = domains.network.axes[column];
  const Interval ends = domains.ends[column];
  const double step = axis.spacing ? axis.spacing : kInside * axis.spread;
  std::vector<double> grid, constants;
  for (int power = kMostReach; power >= kLeastReach; --power) grid.push_back(-std::ldexp(1, power));
  grid.push_back(0);
  for (int power = kLeastReach; power <= kMostReach; ++power) grid.push_back(std::ldexp(1, power));
  for (double& each : grid) each = clamp(wanted + axis.spread * each, ends);
  for (const int reader : domains.network.readers[column])
    for (const double each : domains.network.constraints[reader]->constants)
      if (std::isfinite(each)) constants.push_back(each);
  std::sort(constants.begin(), constants.end());
  constants.erase(std::unique(constants.begin(), constants.end()), constants.end());
  const int64_t all = int64_t(constants.size()), count = std::min<int64_t>(all, kMostConstants);
  const int64_t first =
      std::clamp<int64_t>(count_below({constants.data(), all}, wanted) - kMostConstants / 2, 0, all - count);

  std::vector<double> values = grid;
  for (const int side : {-1, 0, 1})
    for (int64_t i = first; i < first + count; ++i) values.push_back(constants[i] + step * side);
  for (int i = -kNeighbours; i <= kNeighbours; ++i) values.push_back(clamp(wanted, ends) + step * i);
  for (const int reader : domains.network.readers[column])
    if (const auto& difference = domains.network.constraints[reader]->difference)
      add_roots(domains, column, *difference, {grid.data(), int64_t(grid.size())}, values);
  Candidates candidates;
  for (const double each : values) {
    const double value = axis.nearest(each);
    candidates.push_back({value, domains.allows(column, value) ? 1 / (std::abs(value - wanted) + step) : 0});
  }
  return picked(candidates, kNan);
}

// Returns the value, which it also fixes. In a draw it follows the proposal, truncated.
inline double choose(const Domains& domains, int column, const Proposal& proposal) {
  const Axis& axis = domains.network.axes[column];
  const Interval ends = domains.ends[column];
  const auto is_within = [&](double value) { return ends.low <= value && value <= ends.high; };
  const double only = axis.only_value(ends), wanted = is_gap(only) ? axis.nearest(proposal.value) : only;
  const bool is_weighed = proposal.weight && proposal.noise && is_gap(only);
  const bool is_kept = is_within(wanted) && (!is_weighed || proposal.noise(0) < proposal.weight(wanted));
  if (is_gap(wanted) || (is_kept && domains.fix(column, wanted))) return wanted;

  Candidates candidates = proposal.others(ends);
  for (auto& [value, weight] : candidates) {
    value = axis.nearest(value);
    weight *= is_within(value) * (proposal.weight ? proposal.weight(value) : 1);
  }
  const double chance = proposal.noise ? proposal.noise(1) : kNan;
  double first = picked(candidates, chance);
  if (is_gap(first)) first = inside(axis, wanted, ends);
  if (domains.fix(column, first)) return first;

  // An interval can have holes, and only a trial of each candidate finds those.
  for (auto& [value, weight] : candidates) weight *= weight > 0 && domains.allows(column, value);
  double value = picked(candidates, chance);
  if (is_gap(value)) value = nearest_allowed(domains, column, wanted);
  if (is_gap(value)) value = first;
  if (!domains.fix(column, value)) domains.ends[column] = {value, value};
  return value;
}

}  // namespace vadfast::engine
