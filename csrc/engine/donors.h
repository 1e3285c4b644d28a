// A drawn number's noise, and its rounding. The reference is donors.py and rounding.py in
// vadfast/regressions.
#pragma once

#include "engine/block.h"

namespace vadfast::engine {

class Donors {
 public:
  const Span<double> spread;

  explicit Donors(const Record& r)
      : spread(r.array<double>("donors.spread")),
        firsts_(r.array<int64_t>("donors.firsts")),
        inputs_(r.array<uint8_t>("donors.splits.inputs")),
        thresholds_(r.array<int16_t>("donors.splits.thresholds")),
        residuals_(r.array<int8_t>("donors.residuals")),
        nodes_(r.whole("donors.nodes")),
        starts_(1, 0) {
    for (const int16_t count : r.array<int16_t>("donors.counts")) starts_.push_back(starts_.back() + count);
    for (const int64_t first : firsts_) {
      const int64_t tree = first / kTrees * kTrees;
      int most = 0;
      for (int64_t i = starts_[tree * (nodes_ + 1)]; i < starts_[(tree + kTrees) * (nodes_ + 1)]; ++i)
        most = std::max(most, std::abs(residuals_[i]));
      reach_.push_back(std::max(std::sinh(most / kSteps), kLeastReach));
    }
  }

  // The size of the feature's largest residual.
  double reach(int feature) const { return reach_[feature]; }

  // A cell's residual. The uniform `chance` picks a tree, a donor, and a place in its step.
  double draw(int feature, const Cells& cells, int cell, double chance) const {
    const int turn = int(chance * kTrees);
    const int64_t tree = firsts_[feature] + turn;
    chance = chance * kTrees - turn;
    int node = 0;
    while (node < nodes_) {
      const int64_t at = tree * nodes_ + node;
      node = 2 * node + 1 + (cells.tree_inputs[inputs_[at] * cells.stride + cell] > thresholds_[at]);
    }
    const int64_t leaf = tree * (nodes_ + 1) + node - nodes_, count = starts_[leaf + 1] - starts_[leaf];
    if (!count) return ndtri(clamp(chance, 1e-6, 1 - 1e-6));
    const double share = chance * double(count);
    const int64_t donor = int64_t(share);
    const double grown =
        std::exp((residuals_[starts_[leaf] + donor] + (share - double(donor)) - 0.5) / kSteps);
    return (grown - 1 / grown) / 2;
  }

 private:
  static constexpr int kTrees = 4;
  static constexpr double kSteps = 24, kLeastReach = 4;

  const Span<int64_t> firsts_;
  const Span<uint8_t> inputs_;
  const Span<int16_t> thresholds_;
  const Span<int8_t> residuals_;
  const int nodes_;
  std::vector<int64_t> starts_;  // [leaves + 1] of each one's donors
  std::vector<double> reach_;
};

class Rounding {
 public:
  explicit Rounding(const Record& r) {
    const Span<double> all = r.array<double>("rounding.levels");
    int64_t first = 0;
    for (const int64_t count : r.array<int64_t>("rounding.counts")) {
      const auto row = [&](int i) { return all.part(i * (all.size / 3) + first, count); };
      levels_.push_back({row(0), row(1), row(2)});
      first += count;
    }
  }

  bool has_levels(int feature) const { return levels_[feature].values.size; }

  // A draw that its interval would move too far takes the nearest level, or else stays.
  double operator()(int feature, double drawn, double spread) const {
    constexpr double kFurthest = 3;
    const auto& [values, lows, highs] = levels_[feature];
    if (!values.size) return drawn;
    const int64_t level = std::max<int64_t>(count_below(lows, drawn, true) - 1, 0);
    if (!(lows[level] <= drawn && drawn <= highs[level])) return drawn;
    if (std::abs(values[level] - drawn) < kFurthest * spread) return values[level];
    const double nearest = nearest_of(values, drawn);
    return std::abs(nearest - drawn) < 2 * kFurthest * spread ? nearest : drawn;
  }

 private:
  struct Levels {
    Span<double> values, lows, highs;
  };

  std::vector<Levels> levels_;
};

}  // namespace vadfast::engine
