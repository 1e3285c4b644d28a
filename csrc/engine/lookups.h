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

  // Fills those `used` rows, and marks each that changes.
  void fill(Rows& rows, const Places& used, uint8_t* has_changed) const {
    if (exact_.empty()) return;
    const auto is_open = [&](int r, int t) { return is_gap(rows[r][levels_.targets[t]]); };
    for (const auto& [r, level] : find(rows, used, exact_, is_open))
      for (const int t : exact_)
        if (is_open(r, t) && is_exact(t, level))
          rows[r][levels_.targets[t]] = levels_.values[level * targets_ + t], has_changed[r] = 1;
  }

  // Adds its votes on the `wanted` gaps of those `used` rows.
  void cast(const Rows& rows, const Places& used, const Flags& wanted, std::vector<Vote>& votes) const {
    const auto is_open = [&](int r, int t) { return wanted[r][levels_.targets[t]]; };
    std::vector<double> distances;
    for (const auto& [r, level] : find(rows, voting_.empty() ? Places() : used, voting_, is_open)) {
      levels_.distances(rows[r], level, distances);
      for (const int t : voting_) {
        const int grade = grades_[level * targets_ + t];
        const double odds = odds_[t * kGrades + grade];
        if (!is_open(r, t) || !odds) continue;
        const double shift = grade >= kConstantGrades ? levels_.shift(t, distances) : 0;
        votes.push_back({r, int(levels_.targets[t]), levels_.values[level * targets_ + t] + shift, odds});
      }
    }
    for (const auto& [source, candidates] : candidates_) {
      const int column = int(levels_.sources[source]);
      const bool is_class = source_is_class_[source];
      for (const int r : used) {
        double value, error;
        if (!wanted[r][column] || !candidates.predict(rows[r], is_class, value, error)) continue;
        const int grade = by_error(error / source_units_[source] / (is_class ? 1 : source_units_[source]));
        const double odds = odds_[(targets_ + source) * kGrades + grade];
        if (odds) votes.push_back({r, column, value, odds});
      }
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

  // The rows in which one of these `targets` is open and that belong to a level, each with that level. Every
  // step waits for memory, so all the rows take it together.
  template <class IsOpen>
  std::vector<std::pair<int, int64_t>> find(const Rows& rows, const Places& used, const Places& targets,
                                            IsOpen is_open) const {
    std::vector<std::pair<int, uint64_t>> hashed;
    hashed.reserve(used.size());
    for (const int r : used) {
      bool is_wanted = false;
      for (const int t : targets) is_wanted |= is_open(r, t);
      const auto source = [&](int i) { return rows[r][levels_.sources[i]]; };
      if (uint64_t hash; is_wanted && hash_values(int(levels_.sources.size), source, hash))
        hashed.emplace_back(r, hash), index_.prefetch(hash, false);
    }
    for (const auto& each : hashed) index_.prefetch(each.second, true);
    std::vector<std::pair<int, int64_t>> found;
    found.reserve(hashed.size());
    for (const auto& [r, hash] : hashed) {
      const auto [level, stop] = index_.find(hash);
      if (level == stop) continue;
      found.emplace_back(r, level);
      levels_.values.prefetch(level * targets_, targets_), __builtin_prefetch(&grades_[level * targets_]);
    }
    // A row that contradicts its level shares the sources' values by chance.
    const auto contradicts = [&](std::pair<int, int64_t> each) {
      bool differs = false;
      for (const int t : exact_) {
        const double miss = rows[each.first][levels_.targets[t]] - levels_.values[each.second * targets_ + t];
        differs |= std::abs(miss) > 0 && is_exact(t, each.second);
      }
      return differs;
    };
    found.erase(std::remove_if(found.begin(), found.end(), contradicts), found.end());
    return found;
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
    if (empty()) return;
    std::vector<uint8_t> has_changed(rows.rows);
    const Places incomplete = places_where(rows.rows, [&](int r) { return has_gap(rows[r], rows.width); });
    for (const Lookup& lookup : each_) lookup.fill(rows, incomplete, has_changed.data());
    const Places changed =
        places_where(rows.rows, [&](int r) { return has_changed[r] && has_gap(rows[r], rows.width); });
    for (const Lookup& lookup : each_) lookup.fill(rows, changed, has_changed.data());
  }

  // Adds the votes to the `expectations`. A number's stay within the `ends` of its training range.
  void blend(const Rows& rows, const Flags& wanted, const std::vector<Interval>& ends,
             Rows& expectations) const {
    if (empty()) return;
    std::vector<Vote> votes, on_keys;
    const Places used = places_where(rows.rows, [&](int r) { return any(wanted[r], wanted.width); });
    for (const Lookup& lookup : each_) lookup.cast(rows, used, wanted, votes);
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
