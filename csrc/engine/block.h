// The regressions of a block of columns, and their blend. The reference is block.py and keys.py in
// vadfast/regressions.
#pragma once

#include "engine/columns.h"
#include "engine/features.h"
#include "engine/normal.h"

namespace vadfast::engine {

// One feature's cells, with what `correct` reads and writes. Each float array is [..., stride].
struct Cells {
  int count = 0;
  int64_t stride = 0;
  std::vector<double> mean, std;  // the normal's
  std::vector<int64_t> levels;    // [cells, keys]
  std::vector<float> means, stds, shifts, log_factors, sums, lines, mended;
  std::vector<int32_t> tree_inputs;

  // Whatever lies past the cells is left over from earlier ones, and has no say in these.
  void resize(int cells, int keys) {
    count = cells, stride = (cells + kMostPanelRows - 1) / kMostPanelRows * kMostPanelRows;
    const auto make_room = [&](auto& array, size_t rows) {
      array.resize(std::max<size_t>(array.size(), rows * stride));
    };
    make_room(mean, 1), make_room(std, 1), make_room(levels, keys);
    make_room(means, kInputs), make_room(stds, kInputs), make_room(tree_inputs, kInputs);
    make_room(shifts, 1), make_room(log_factors, 1), make_room(sums, 1), make_room(lines, keys),
        make_room(mended, 2);
  }
};

// A conditional normal, and its moments as the cells take them: [features, rows].
struct Inputs {
  const Conditional given;
  Grid<float> means, stds;

  explicit Inputs(Conditional own)
      : given(std::move(own)), means(given.mean.width, given.mean.rows), stds(means) {
    constexpr int kLine = 16;  // rows that share a cache line of the results
    for (int first = 0; first < means.width; first += kLine)
      for (int f = 0; f < means.rows; ++f)
        for (int r = first; r < std::min(first + kLine, means.width); ++r)
          means[f][r] = float(given.mean[r][f]), stds[f][r] = float(given.variance[r][f]);
    for (float& each : stds.cells) each = std::sqrt(each > 0 ? each : 0);
  }
};

struct Predicted {
  double mean, std, latent_share;
};

// Each level's random effect.
struct Keys {
  const Span<int64_t> columns, starts;
  const Floats means, effects, counts;  // [levels, features]
  const Span<float> variances, slopes;
  const int count, features;

  Keys(const Record& r, int features)
      : columns(r.array<int64_t>("keys.columns")),
        starts(r.array<int64_t>("keys.starts")),
        means(r.floats("keys.means")),
        effects(r.floats("keys.effects")),
        counts(r.floats("keys.counts")),
        variances(r.array<float>("keys.variances")),
        slopes(r.array<float>("keys.slopes")),
        count(int(columns.size)),
        features(features) {}

  int64_t level_of(int key, const double* row) const {
    const double code = row[columns[key]];
    return starts[key] + (code >= 0 && code < starts[key + 1] - starts[key] - 1 ? 1 + int64_t(code) : 0);
  }

  // The share of an effect that is not shrunk away.
  double share(int key, int feature, int64_t level) const {
    const double signal = counts[level * features + feature] * variance(1, key, feature);
    return signal / (signal + variance(0, key, feature));
  }

  // Of an effect in the draw with this seed. It is a hash of the level, which all its rows thus share.
  double error(int key, int feature, int64_t level, int64_t seed) const {
    uint64_t bits = uint64_t(level * features + feature) + uint64_t(seed);
    for (const uint64_t odd : {0x2545F4914F6CDD1Du, 0x5851F42D4C957F2Du, 0x14057B7EF767814Fu})
      bits = (bits ^ bits >> 31) * odd;
    const double kept = share(key, feature, level);
    const double doubt = (1 - kept) * lerp(variance(2, key, feature), variance(1, key, feature), kept);
    return doubt > 0 ? std::sqrt(doubt) * ndtri((int32_t(bits >> 32) + 0.5) * 0x1p-32 + 0.5) : 0;
  }

  double variance(int sort, int key, int feature) const {
    return variances[(sort * features + feature) * count + key];
  }
};

// One column's features.
struct FeatureSpan {
  int first, stop, column;
  bool is_own;
};

class Block {
 public:
  const Normal normal;        // it has the features in the order of a sweep
  const Span<int64_t> place;  // of each feature in that order
  const Keys keys;
  const Span<double> latent, latent_draws;
  std::vector<Feature> features;
  std::vector<FeatureSpan> spans;

  Block(const Record& r, const Columns& columns, Ops ops)
      : normal(r, ops),
        place(r.array<int64_t>("place")),
        keys(r, normal.size),
        latent(r.array<double>("weights.latent")),
        latent_draws(r.array<double>("weights.latent_draws")),
        columns_(columns),
        ops_(ops),
        inputs_(r.array<int64_t>("inputs")),
        tree_starts_(r.array<int64_t>("forest.starts")),
        networks_(r.array<float>("networks.weights")),
        mending_(r.array<float>("slopes")),
        shrinkage_(r.array<double>("weights.shrinkage")),
        network_(r.array<double>("weights.network")),
        forest_(r.array<double>("weights.trees")),
        usual_std_(r.array<double>("weights.usual_std")),
        exact_std_(r.array<double>("weights.exact_std")),
        most_std_(r.array<double>("weights.most_std")),
        linear_range_(r.intervals("weights.linear_range")) {
    for (int f = 0; f < normal.size; ++f) {
      const int column = features.emplace_back(r["features"], f).column;
      if (spans.empty() || spans.back().column != column)
        spans.push_back({f, f, column, bool(r.array<uint8_t>("is_own")[f])});
      ++spans.back().stop;
    }
    const Span<uint8_t> inputs = r.array<uint8_t>("forest.splits.inputs");
    const Span<uint16_t> thresholds = r.array<uint16_t>("forest.splits.thresholds");
    const Span<uint16_t> leaves = r.array<uint16_t>("forest.leaves");
    trees_.resize(inputs.size / kTreeNodes);
    for (size_t t = 0; t < trees_.size(); ++t) {
      std::copy_n(&inputs[t * kTreeNodes], kTreeNodes, trees_[t].inputs);
      for (int i = 0; i < kTreeNodes; ++i)
        trees_[t].thresholds[i] = thresholds[t * kTreeNodes + i] * 0x10001u;
      for (int i = 0; i <= kTreeNodes; ++i) trees_[t].leaves[i] = leaves[t * (kTreeNodes + 1) + i] * 0x10001u;
    }
  }

  // [rows, features] in the normal's order.
  Rows encode(const Rows& rows) const {
    Rows x(rows.rows, normal.size);
    for (int r = 0; r < rows.rows; ++r)
      for (int f = 0; f < normal.size; ++f) x[r][place[f]] = features[f].encode(rows[r][features[f].column]);
    return x;
  }

  // Sets so many cells from `first` on, for the draws of one row. `means` is [features, draws].
  void set_cells(Cells& cells, int first, int draws, int feature, const double* means,
                 const double* variances) const {
    for (int i = 0; i < kInputs; ++i) {
      const int64_t input = place[inputs_[feature * kInputs + i]], at = i * cells.stride + first;
      std::copy_n(means + input * draws, draws, &cells.means[at]);
      std::fill_n(&cells.stds[at], draws, std::sqrt(float(std::max(variances[input], 0.0))));
    }
    std::copy_n(means + place[feature] * draws, draws, &cells.mean[first]);
    std::fill_n(&cells.std[first], draws, std::sqrt(std::max(variances[place[feature]], 1e-24)));
  }

  // The feature's cells in these of the `rows`.
  void set_cells(Cells& cells, int feature, const Rows& rows, const Inputs& inputs, const Places& own) const {
    cells.resize(int(own.size()), keys.count);
    for (int i = 0; i < kInputs; ++i) {
      const int64_t input = place[inputs_[feature * kInputs + i]];
      const float *const means = inputs.means[input], *const stds = inputs.stds[input];
      for (int64_t cell = 0, at = i * cells.stride; cell < cells.count; ++cell, ++at)
        cells.means[at] = means[own[cell]], cells.stds[at] = stds[own[cell]];
    }
    for (int i = 0; i < cells.count; ++i) {
      cells.mean[i] = inputs.given.mean[own[i]][place[feature]];
      cells.std[i] = std::sqrt(std::max(inputs.given.variance[own[i]][place[feature]], 1e-24));
      for (int key = 0; key < keys.count; ++key)
        cells.levels[i * keys.count + key] = keys.level_of(key, rows[own[i]]);
    }
  }

  // [cells]. In drawing, it also leaves the cells' `mended` and `tree_inputs`.
  std::vector<Predicted> predict(int f, Cells& cells, bool drawing) const {
    constexpr double kMostWeight = 0.99, kUnshrinking = 3, kLatentNoise = 0.05, kExactNoise = 0.3;
    const double network = drawing ? std::min(kUnshrinking * network_[f], 1.0) : network_[f];
    const double forest = drawing ? std::min(forest_[f], 1 - network) : forest_[f];
    const double weight = std::min((drawing ? latent_draws : latent)[f], kMostWeight);
    correct(f, cells, network > 0, forest > 0, drawing);
    std::vector<Predicted> result(cells.count);
    for (int i = 0; i < cells.count; ++i) {
      const double mean = cells.mean[i], spread = cells.std[i];
      const double unit = spread > exact_std_[f] ? std::min(spread, most_std_[f]) : 0;
      double correction = (network > 0 ? network * cells.shifts[i] : 0) + forest * cells.sums[i];
      for (int key = 0; key < keys.count; ++key) {
        const int64_t level = cells.levels[i * keys.count + key];
        correction += keys.effects[level * normal.size + f];
        if (keys.counts[level * normal.size + f] > 0) correction += key_line(key, f, level, cells, i);
      }
      const double odds = weight / (1 - weight) * square(std::min(spread / usual_std_[f], 1.0));
      const double beyond = (mean - clamp(mean, linear_range_[f])) / spread;
      double share = odds / (1 + odds) * (beyond == 0 ? 1 : std::exp(-square(beyond))) * unit / spread;
      if (drawing) {
        share /= 1 + square(kLatentNoise / spread);
        const bool is_scaled = network > 0 && !features[f].is_class();
        const double factor = unit == 0   ? kExactNoise
                              : is_scaled ? std::exp(float(network) * cells.log_factors[i])
                                          : 1;
        result[i] = {mean + unit * correction, spread * factor, share};
      } else {
        const double linear = lerp(mean, normal.mean[place[f]], shrinkage_[f] * std::min(square(unit), 1.0));
        result[i] = {linear + unit * correction, spread, share};
      }
    }
    return result;
  }

  // Turns the latent model's `expectations` into the whole model's, in the `wanted` gaps.
  void blend(const Rows& all, const Flags& wanted, Rows& expectations) const {
    const Places used = places_where(all.rows, [&](int r) {
      return std::any_of(spans.begin(), spans.end(),
                         [&](auto& span) { return span.is_own && wanted[r][span.column]; });
    });
    const Rows rows = all.take(used);
    const Inputs inputs(normal.given(encode(rows)));
    Cells cells;
    for (const FeatureSpan& span : spans) {
      const Places own = places_where(rows.rows, [&](int i) { return wanted[used[i]][span.column]; });
      for (int f = span.first; f < span.stop && span.is_own && !own.empty(); ++f) {
        const Feature& feature = features[f];
        if (feature.is_bent()) continue;
        set_cells(cells, f, rows, inputs, own);
        const std::vector<Predicted> predicted = predict(f, cells, false);
        for (int i = 0; i < cells.count; ++i) {
          double* const column = expectations[used[own[i]]] + columns_.starts[span.column];
          double& mean = column[std::max(feature.level, 0)];
          const double theirs = is_gap(mean) ? 0 : feature.standardised(mean);
          mean = feature.decode(
              lerp(clamp(predicted[i].mean, feature.support), theirs, predicted[i].latent_share));
          // A category's commonest class has what the others leave.
          if (feature.level >= 0) column[feature.base] = (f == span.first ? 1 : column[feature.base]) - mean;
        }
      }
    }
  }

  // [terms, 2] of the regressions' draws and of the latent model's.
  const float* mending_of(int f) const { return &mending_[f * (mending_.size / normal.size)]; }

 private:
  // The kernel has left the half that is the same in all levels. Observed inputs add nothing to the other.
  double key_line(int key, int f, int64_t level, const Cells& cells, int cell) const {
    const float* const slopes = &keys.slopes[((int64_t(key) * normal.size + f) * 2 + 1) * kInputs];
    double line = cells.lines[key * cells.stride + cell];
    for (int i = 0; i < kInputs; ++i)
      if (const float doubt = cells.stds[i * cells.stride + cell]; doubt > 0)
        line += slopes[i] * doubt * keys.means[level * normal.size + inputs_[f * kInputs + i]];
    return line;
  }

  void correct(int f, Cells& c, bool has_network, bool has_trees, bool drawing) const {
    const float* const network = has_network ? &networks_[f * (networks_.size / normal.size)] : nullptr;
    const int64_t trees = has_trees ? tree_starts_[f + 1] - tree_starts_[f] : 0;
    const float* const slopes = keys.count ? &keys.slopes[f * 2 * kInputs] : nullptr;
    ops_(&Kernels::correct,
         {c.means.data(), c.stds.data(), c.count, c.stride, network, trees_.data() + tree_starts_[f], trees,
          slopes, normal.size * 2 * kInputs, keys.count, drawing ? mending_of(f) : nullptr, c.shifts.data(),
          c.log_factors.data(), c.sums.data(), c.lines.data(), c.mended.data(),
          drawing ? c.tree_inputs.data() : nullptr});
  }

  const Columns& columns_;
  const Ops ops_;
  const Span<int64_t> inputs_, tree_starts_;
  const Span<float> networks_, mending_;
  const Span<double> shrinkage_, network_, forest_, usual_std_, exact_std_, most_std_;
  const Intervals linear_range_;
  std::vector<Tree> trees_;
};

}  // namespace vadfast::engine
