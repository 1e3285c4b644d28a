// Predicts a gap in one of a group-by's own sources, by naive Bayes.
// The reference is vadfast/lookups/candidates.py.
#pragma once

#include "engine/levels.h"

namespace vadfast::engine {

// What all of a group-by's sources know of its levels.
struct LevelMoments {
  std::vector<double> mean, variance;  // [targets] of the whole table
  std::vector<float> largest;          // [levels] the most cells of any target

  explicit LevelMoments(const Levels& levels)
      : mean(levels.targets.size), variance(levels.targets.size), largest(levels.size) {
    levels.for_each_cell([&](int t, int64_t at) {
      mean[t] += levels.counts[at] * levels.values[at];
      float& most = largest[at / levels.targets.size];
      most = std::max(most, float(levels.counts[at]));
    });
    for (int t = 0; t < levels.targets.size; ++t) mean[t] /= levels.total(t);
    levels.for_each_cell(
        [&](int t, int64_t at) { variance[t] += levels.counts[at] * square(levels.values[at] - mean[t]); });
    for (int t = 0; t < levels.targets.size; ++t) {
      const double between = variance[t] / levels.total(t) / square(levels.units[t]);
      variance[t] = levels.is_class[t] ? 0.5 : std::max(between + levels.typical[t], kLeastVariance);
    }
  }

  static constexpr double kLeastVariance = 1e-4;
};

class SourceCandidates {
 public:
  SourceCandidates(const Levels& levels, const LevelMoments& moments, int source)
      : levels_(levels), moments_(moments), source_(source), others_(int(levels.sources.size) - 1) {
    struct Entry {
      uint64_t hash;
      float size;
      int level;
    };
    std::vector<Entry> entries(levels.size);
    for (int level = 0; level < levels.size; ++level) {
      entries[level] = {0, moments.largest[level], level};
      hash_values(others_, [&](int i) { return cell_of(level, other(i)); }, entries[level].hash);
    }
    std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
      return a.hash != b.hash ? a.hash < b.hash : a.size != b.size ? a.size > b.size : a.level < b.level;
    });
    std::vector<uint64_t> hashes;
    for (const Entry& each : entries) hashes.push_back(each.hash), order_.push_back(each.level);
    index_ = HashIndex(std::move(hashes));
    if (!others_) set_normals();
  }

  // The mean or the likeliest class, and the error that it expects of that. It is false if no level is like
  // the row.
  bool predict(const double* row, bool is_class, double& value, double& error) const {
    int found[kMostCandidates];
    const int count = others_ ? sharing(row, found) : nearest(row, found);
    if (!count) return false;
    for (int i = 0; i < count; ++i) {
      for (const Floats& each : {levels_.values, levels_.counts, levels_.variances})
        each.prefetch(found[i] * levels_.targets.size, levels_.targets.size);
      levels_.centres.prefetch(found[i] * levels_.inputs.size, levels_.inputs.size);
      levels_.cells.prefetch(found[i] * levels_.sources.size + source_, 1);
    }
    double scores[kMostCandidates];
    thread_local std::vector<double> distances;
    for (int i = 0; i < count; ++i) {
      levels_.distances(row, found[i], distances);
      scores[i] = log_posterior(row, found[i], distances);
    }
    const double best = *std::max_element(scores, scores + count);
    if (!(best >= log_posterior(row, -1, distances))) return false;
    double total = 0, sum = 0, likeliest = 0, squares = 0;
    for (int i = 0; i < count; ++i) {
      total += scores[i] = std::exp(scores[i] - best);
      sum += scores[i] * cell_of(found[i], source_);
      if (scores[i] == 1) likeliest = std::max(likeliest, cell_of(found[i], source_));
    }
    for (int i = 0; i < count; ++i) squares += scores[i] * square(cell_of(found[i], source_) - sum / total);
    value = is_class ? likeliest : sum / total;
    error = is_class ? 1 - 1 / total : squares / total;
    return true;
  }

 private:
  static constexpr int kMostCandidates = 64, kMostScreened = 32768, kNearest = 8;
  static constexpr double kLeastChance = 0.01;

  int other(int i) const { return i + (i >= source_); }
  double cell_of(int64_t level, int source) const {
    return levels_.cells[level * levels_.sources.size + source];
  }

  // Those of the whole table serve for level -1, and for a level that has too few cells.
  std::pair<double, double> moments_of(int64_t level, int t) const {
    const int64_t at = level * levels_.targets.size + t;
    if (level < 0 || levels_.counts[at] == 0) return {moments_.mean[t], moments_.variance[t]};
    return {levels_.values[at], std::max(levels_.error(t, at), LevelMoments::kLeastVariance)};
  }

  // The largest levels that have the row's other sources.
  int sharing(const double* row, int* found) const {
    uint64_t hash;
    if (!hash_values(others_, [&](int i) { return row[levels_.sources[other(i)]]; }, hash)) return 0;
    const auto [first, stop] = index_.find(hash);
    const int count = int(std::min<int64_t>(stop - first, kMostCandidates));
    std::copy_n(order_.begin() + first, count, found);
    return count;
  }

  double scale_of(int t) const {
    return std::sqrt(moments_.variance[t]) * (levels_.is_class[t] ? 1 : levels_.units[t]);
  }

  // [3 targets, screened] the log density's coefficients of z², z and 1.
  void set_normals() {
    normals_ = Grid<float>(3 * levels_.targets.size, std::min<int64_t>(levels_.size, kMostScreened));
    for (int i = 0; i < normals_.width; ++i)
      for (int t = 0; t < levels_.targets.size; ++t) {
        const int64_t at = order_[i] * levels_.targets.size + t;
        const auto [own_mean, own_variance] = moments_of(order_[i], t);
        const double mean = (own_mean - moments_.mean[t]) / scale_of(t);
        const double variance = std::max(own_variance / moments_.variance[t], kLeastChance);
        const bool agrees = levels_.counts[at] > 0 && levels_.variances[at] == 0;
        const double precision = !levels_.is_class[t] || agrees ? 1 / variance : 0;
        normals_[3 * t][i] = float(-precision);
        normals_[3 * t + 1][i] = float(2 * precision * mean);
        normals_[3 * t + 2][i] = float(-precision * square(mean) - std::log(variance));
      }
  }

  // The likeliest levels under plain normals.
  int nearest(const double* row, int* found) const {
    std::vector<float> scores(normals_.width);
    for (int t = 0; t < levels_.targets.size; ++t) {
      const float z = float(clamp((row[levels_.targets[t]] - moments_.mean[t]) / scale_of(t), -1e3, 1e3));
      const float *const a = normals_[3 * t], *const b = normals_[3 * t + 1], *const c = normals_[3 * t + 2];
      for (int i = 0; i < normals_.width && !is_gap(z); ++i) scores[i] += (a[i] * z + b[i]) * z + c[i];
    }
    const int count = std::min(kNearest, normals_.width);
    for (int i = 0; i < normals_.width; ++i) {  // by insertion, so that the first of equals wins
      if (i >= count && !(scores[i] > scores[found[count - 1]])) continue;
      int at = std::min(i, count - 1);
      for (; at > 0 && scores[i] > scores[found[at - 1]]; --at) found[at] = found[at - 1];
      found[at] = i;
    }
    for (int i = 0; i < count; ++i) found[i] = order_[found[i]];
    return count;
  }

  // Student's t with four degrees of freedom. The densities are multiplied, to spare most of the logarithms.
  double log_posterior(const double* row, int64_t level, const std::vector<double>& distances) const {
    double total = 0, product = level < 0 ? 1 : 1 / square(moments_.largest[level]);  // of 1 / density²
    for (int t = 0; t < levels_.targets.size; ++t) {
      if (is_gap(row[levels_.targets[t]])) continue;
      const auto [mean, variance] = moments_of(level, t);
      const bool varies = level >= 0 && levels_.variances[level * levels_.targets.size + t] > 0;
      const double error = row[levels_.targets[t]] - mean - (varies ? levels_.shift(t, distances) : 0);
      if (levels_.is_class[t]) {
        const double miss = clamp(variance, kLeastChance, 1 - kLeastChance);
        product /= square(error == 0 ? 1 - miss : miss / 2);
      } else {
        const double tail = 1 + square(clamp(error / levels_.units[t], -1e9, 1e9)) / (4 * variance);
        product *= variance * square(square(tail)) * tail;
      }
      if (product > 1e100 || product < 1e-100) total += std::log(product), product = 1;
    }
    return -(total + std::log(product)) / 2;
  }

  const Levels& levels_;
  const LevelMoments& moments_;
  const int source_, others_;
  Places order_;     // the levels by their other sources' hash, the largest first
  HashIndex index_;  // of those hashes
  Grid<float> normals_;
};

}  // namespace vadfast::engine
