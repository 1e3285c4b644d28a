// The group-bys' exact fills and votes. The reference is vadfast/lookups/lookup.py.
#pragma once

#include <deque>
#include <optional>

#include "engine/candidates.h"
#include "engine/columns.h"

namespace vadfast::engine {

struct Vote {
  int row, column;
  double value, odds;
};

class Lookup {
 public:
  explicit Lookup(const Record& r)
      : levels_(r),
        source_is_class_(r.array<uint8_t>("source_is_class")),
        is_exact_(r.array<uint8_t>("is_exact")),
        source_units_(r.array<double>("source_units")),
        odds_(r.array<double>("odds")),
        targets_(int(levels_.targets.size)),
        exact_(places_where(targets_, [&](int t) { return any(&is_exact_[t * kGrades], kGrades); })),
        voting_(places_where(targets_, [&](int t) { return any(&odds_[t * kGrades], kGrades); })) {
    const int sources = int(levels_.sources.size);
    std::vector<uint64_t> hashes(levels_.size);
    for (int64_t level = 0; level < levels_.size; ++level)
      hash_values(sources, [&](int i) { return levels_.cells[level * sources + i]; }, hashes[level]);
    index_ = HashIndex(std::move(hashes));
    grades_.resize(levels_.size * targets_);
    levels_.for_each_cell([&](int t, int64_t at) { grades_[at] = grade_of(t, at); });
    for (int source = 0; source < sources; ++source) {
      if (!any(&odds_[(targets_ + source) * kGrades], kGrades)) continue;
      if (!moments_) moments_.emplace(levels_);
      candidates_.emplace_back(source, SourceCandidates(levels_, *moments_, source));
    }
  }

  // Returns whether it filled any gap.
  bool fill(double* row) const {
    const auto is_open = [&](int t) { return is_gap(row[levels_.targets[t]]); };
    const int64_t level = std::any_of(exact_.begin(), exact_.end(), is_open) ? find(row) : -1;
    bool has_filled = false;
    for (const int t : exact_)
      if (level >= 0 && is_open(t) && is_exact(t, level))
        row[levels_.targets[t]] = levels_.values[level * targets_ + t], has_filled = true;
    return has_filled;
  }

  // Adds its votes on the `wanted` gaps of row r.
  void cast(int r, const double* row, const uint8_t* wanted, std::vector<Vote>& votes) const {
    const auto is_open = [&](int t) { return wanted[levels_.targets[t]]; };
    if (const int64_t level = std::any_of(voting_.begin(), voting_.end(), is_open) ? find(row) : -1;
        level >= 0) {
      thread_local std::vector<double> distances;
      levels_.distances(row, level, distances);
      for (const int t : voting_) {
        const int grade = grades_[level * targets_ + t];
        if (!is_open(t) || !odds_[t * kGrades + grade]) continue;
        const double shift = grade >= kConstantGrades ? levels_.shift(t, distances) : 0;
        votes.push_back({r, int(levels_.targets[t]), levels_.values[level * targets_ + t] + shift,
                         odds_[t * kGrades + grade]});
      }
    }
    for (const auto& [source, candidates] : candidates_) {
      const int column = int(levels_.sources[source]);
      const bool is_class = source_is_class_[source];
      double value, error;
      if (!wanted[column] || !candidates.predict(row, is_class, value, error)) continue;
      const int grade = by_error(error / source_units_[source] / (is_class ? 1 : source_units_[source]));
      if (const double odds = odds_[(targets_ + source) * kGrades + grade])
        votes.push_back({r, column, value, odds});
    }
  }

 private:
  static constexpr int kConstantGrades = 4, kGrades = 14;

  static int by_error(double error) {
    int grade = kConstantGrades;
    for (const double edge : {0.03, 0.1, 0.2, 0.35, 0.55, 0.8, 1.2, 2.0}) grade += !(error < edge);
    return grade;
  }

  uint8_t grade_of(int t, int64_t at) const {
    const double count = levels_.counts[at];
    if (count == 0) return kGrades - 1;
    if (levels_.variances[at] == 0) return uint8_t((count >= 3) + (count >= 4) + (count >= 7));
    return uint8_t(by_error(levels_.error(t, at) / (levels_.is_class[t] ? levels_.units[t] : 1)));
  }

  bool is_exact(int t, int64_t level) const { return is_exact_[t * kGrades + grades_[level * targets_ + t]]; }

  // The row's level, or -1. A row that contradicts its level shares the sources' values by chance.
  int64_t find(const double* row) const {
    uint64_t hash;
    if (!hash_values(int(levels_.sources.size), [&](int i) { return row[levels_.sources[i]]; }, hash))
      return -1;
    const auto [level, stop] = index_.find(hash);
    if (level == stop) return -1;
    for (const int t : exact_)
      if (std::abs(row[levels_.targets[t]] - levels_.values[level * targets_ + t]) > 0 && is_exact(t, level))
        return -1;
    return level;
  }

  const Levels levels_;
  const Span<uint8_t> source_is_class_, is_exact_;
  const Span<double> source_units_, odds_;
  const int targets_;
  const Places exact_, voting_;  // among the targets
  HashIndex index_;
  std::vector<uint8_t> grades_;  // [levels, targets]
  std::optional<LevelMoments> moments_;
  std::vector<std::pair<int, SourceCandidates>> candidates_;  // of the sources that get votes
};

// Each group-by takes all the rows in turn, which keeps its index in cache.
class Lookups {
 public:
  Lookups(const Record& r, const Columns& columns) : columns_(columns) {
    for (const Record& each : r.items) each_.emplace_back(each);
  }

  bool empty() const { return each_.empty(); }

  // A cell that one group-by fills can be a source of another, so a row that has changed gets a second round.
  void fill(Rows& rows) const {
    std::vector<uint8_t> has_changed(rows.rows);
    for (const Lookup& lookup : each_)
      for (int r = 0; r < rows.rows; ++r) has_changed[r] |= lookup.fill(rows[r]);
    for (const Lookup& lookup : each_)
      for (int r = 0; r < rows.rows; ++r)
        if (has_changed[r]) lookup.fill(rows[r]);
  }

  // Adds the votes to the `expectations`. A number's stay within the `ends` of its training range.
  void blend(const Rows& rows, const Flags& wanted, const std::vector<Interval>& ends,
             Rows& expectations) const {
    if (empty()) return;
    std::vector<Vote> votes, on_keys;
    for (const Lookup& lookup : each_)
      for (int r = 0; r < rows.rows; ++r) lookup.cast(r, rows[r], wanted[r], votes);
    Rows pulls(rows.rows, columns_.numeric), totals(rows.rows, columns_.numeric, 1);
    for (const Vote& vote : votes) {
      const auto [r, c, value, odds] = vote;
      if (columns_.is_key[c])
        on_keys.push_back(vote);
      else if (c < columns_.numeric)
        pulls[r][c] += odds * (clamp(value, ends[c]) - expectations[r][c]), totals[r][c] += odds;
      else
        expectations[r][columns_.starts[c] + int(value)] += odds;
    }
    for (int r = 0; r < rows.rows; ++r)
      for (int c = 0; c < columns_.numeric; ++c) expectations[r][c] += pulls[r][c] / totals[r][c];
    elect(on_keys, expectations);
  }

 private:
  // A key gets the class with most votes, or the last of equals.
  static void elect(std::vector<Vote>& votes, Rows& expectations) {
    const auto order = [](const Vote& vote) { return std::tie(vote.row, vote.column, vote.value); };
    std::stable_sort(votes.begin(), votes.end(),
                     [&](const Vote& a, const Vote& b) { return order(a) < order(b); });
    double most = 0;
    for (size_t first = 0, stop = 0; first < votes.size(); first = stop) {
      const Vote& vote = votes[first];
      double total = 0;
      while (stop < votes.size() && order(votes[stop]) == order(vote)) total += votes[stop++].odds;
      double& cell = expectations[vote.row][vote.column];
      if (is_gap(cell) || total >= most) cell = vote.value, most = total;
    }
  }

  const Columns& columns_;
  std::deque<Lookup> each_;
};

}  // namespace vadfast::engine
