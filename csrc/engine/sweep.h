// Draws a block's gaps one column after another. The reference is vadfast/regressions/sweep.py, with
// mending.py and linear/coefficients.py beside it.
#pragma once

#include "engine/donors.h"
#include "engine/latent.h"
#include "engine/truncation.h"

namespace vadfast::engine {

// Each draw's departures from a block's fitted regressions.
struct Coefficients {
  Span<double> whiten;               // [features, features], upper triangular
  Span<float> slopes;                // [features, features, draws]
  Span<double> intercepts, factors;  // [features, draws]
  Span<int64_t> seeds;               // [draws] of the errors in the keys' effects

  explicit Coefficients(const Record& r)
      : whiten(r.array<double>("whiten")),
        slopes(r.array<float>("slopes")),
        intercepts(r.array<double>("intercepts")),
        factors(r.array<double>("factors")),
        seeds(r.array<int64_t>("seeds")) {}
};

// What a sweep of a block needs beyond the block itself.
struct SweepPlan {
  const Block& block;
  const Donors donors;
  const Rounding rounding;
  const Span<uint8_t> is_done;     // [features] that an earlier block has drawn
  std::vector<FeatureSpan> turns;  // the columns in their order

  SweepPlan(const Record& r, const Block& block)
      : block(block), donors(r), rounding(r), is_done(r.array<uint8_t>("is_done")), turns(block.spans) {
    const auto is_before = [&](auto& a, auto& b) { return block.place[a.first] < block.place[b.first]; };
    std::sort(turns.begin(), turns.end(), is_before);
  }

  // Once the regressions have drawn a cell they draw the rest, so a row's first gap bounds the latent model's
  // chance of drawing any.
  double most_latent_share(const double* row) const {
    for (const FeatureSpan& span : turns)
      if (span.is_own && is_gap(row[span.column]))
        return *std::max_element(&block.latent_draws[span.first], block.latent_draws.begin() + span.stop);
    return 0;
  }
};

class Sweep {
 public:
  // `noise` [cases, 1 + columns] is normal. Its last column decides between the regressions and the latent
  // model.
  Sweep(const SweepPlan& plan, const Coefficients& coefficients, const Rows& rows, const Draws& draws,
        const Grid<float>& noise, Rows& cases, Truncation* truncation)
      : plan_(plan),
        block_(plan.block),
        coefficients_(coefficients),
        draws_(draws.count()),
        first_draw_(draws.first_parameters),
        noise_(noise),
        cases_(cases),
        truncation_(truncation),
        given_(block_.normal.given(block_.encode(rows), true)),
        means_(rows.rows, int64_t(block_.normal.size) * draws_),
        whitened_(rows.rows, block_.normal.size),
        levels_(cases.rows, block_.keys.count),
        next_(rows.rows) {
    for (int r = 0; r < rows.rows; ++r) {
      for (int f = 0; f < block_.normal.size; ++f)
        std::fill_n(means_[r] + f * draws_, draws_, given_.mean[r][f]);
      if (!given_.gaps[r].empty()) whiten(given_.mean[r], whitened_[r]);
    }
    for (int i = 0; i < cases.rows; ++i) {
      mixing_.push_back(uniform_of(noise[i][cases.width]));
      for (int key = 0; key < levels_.width; ++key) levels_[i][key] = block_.keys.level_of(key, cases[i]);
    }
  }

  // Completes the cases, whose gaps hold any draws of the latent model.
  void run() {
    for (const FeatureSpan& span : plan_.turns) {
      if (!span.is_own && !plan_.is_done[span.first]) break;  // such columns come last
      Places features(span.stop - span.first);
      std::iota(features.begin(), features.end(), span.first);
      std::sort(features.begin(), features.end(),
                [&](int a, int b) { return block_.place[a] < block_.place[b]; });
      rows_ = places_where(means_.rows, [&](int r) {
        return next_[r] < int(given_.gaps[r].size()) && given_.gaps[r][next_[r]] == block_.place[features[0]];
      });
      if (rows_.empty()) continue;
      if (span.is_own && block_.features[span.first].is_class())
        draw_classes(span);
      else if (span.is_own)
        draw_numbers(features[0]);
      for (const int feature : features) observe(feature);
    }
  }

 private:
  static constexpr double kMostSurprise = 50, kLeastChance = 1e-4, kGolden = 0.6180339887498949;
  static constexpr int kCandidates = 8;

  // Under a draw's own parameters.
  struct Drawn : Predicted {
    double mending;  // the shift of a latent draw
  };

  int case_of(int cell) const { return rows_[cell / draws_] * draws_ + cell % draws_; }

  void whiten(const double* mean, float* result) const {
    const int size = block_.normal.size;
    std::vector<double> sums(size);
    for (int f = 0; f < size; ++f) {
      const double centred = mean[block_.place[f]] - block_.normal.mean[block_.place[f]];
      for (int axis = f; axis < size; ++axis)
        sums[axis] += centred * coefficients_.whiten[int64_t(f) * size + axis];
    }
    std::copy(sums.begin(), sums.end(), result);
  }

  // [rows x draws]
  std::vector<Drawn> predict(int f) {
    constexpr int kCorrectionTerm = 31;
    constexpr double kCorrectionScale = 4, kMostTerm = 4, kMostShift = 8;
    const int keys = levels_.width, size = block_.normal.size, all = int(coefficients_.seeds.size);
    cells_.resize(int(rows_.size()) * draws_, keys);
    for (size_t i = 0; i < rows_.size(); ++i) {
      block_.set_cells(cells_, int(i) * draws_, draws_, f, means_[rows_[i]], given_.variance[rows_[i]]);
      std::copy_n(levels_[rows_[i] * draws_], keys * draws_, cells_.levels.data() + i * draws_ * keys);
    }
    const std::vector<Predicted> plain = block_.predict(f, cells_, true);
    const float* const slopes = block_.mending_of(f) + 2 * kCorrectionTerm;  // and then the constant's
    std::vector<Drawn> result(cells_.count);
    std::vector<float> shifts(draws_);
    for (int row = 0, i = 0; i < cells_.count; ++row) {
      std::fill(shifts.begin(), shifts.end(), 0.0f);
      for (int axis = 0; axis < size; ++axis) {
        const float along = whitened_[rows_[row]][axis];
        const float* const own = &coefficients_.slopes[(int64_t(f) * size + axis) * all + first_draw_];
        for (int draw = 0; draw < draws_; ++draw) shifts[draw] += along * own[draw];
      }
      for (int draw = 0; draw < draws_; ++draw, ++i) {
        const int64_t at = int64_t(f) * all + first_draw_ + draw,
                      seed = coefficients_.seeds[first_draw_ + draw];
        const double spread = plain[i].std * plan_.donors.spread[f];
        double error = spread * clamp(shifts[draw] + coefficients_.intercepts[at], -kMostShift, kMostShift);
        for (int key = 0; key < keys; ++key)
          error += cells_.std[i] * block_.keys.error(key, f, cells_.levels[i * keys + key], seed);
        const double term = clamp(kCorrectionScale * (plain[i].mean - cells_.mean[i]), -kMostTerm, kMostTerm);
        const double own = cells_.mended[i] + term * slopes[0] + slopes[2];
        const double latent = cells_.mended[cells_.stride + i] + term * slopes[1] + slopes[3];
        const double mean = plain[i].mean + cells_.std[i] * own + error;
        result[i] = {{mean, spread * coefficients_.factors[at], plain[i].latent_share}, latent + error};
      }
    }
    return result;
  }

  void draw_numbers(int f) {
    const Feature& feature = block_.features[f];
    const std::vector<Drawn> predicted = predict(f);
    for (int i = 0; i < cells_.count; ++i) {
      const Drawn& own = predicted[i];
      const int at = case_of(i);
      bool is_latent = mixing_[at] < own.latent_share;
      double drawn = is_latent ? feature.encode_one(cases_[at][feature.column]) + own.mending : 0;
      // A draw that misses by more than any training cell did comes from a stray entry of the bank.
      is_latent = is_latent && std::abs(drawn - own.mean) <= plan_.donors.reach(f) * own.std;
      if (!is_latent)
        drawn = own.mean + own.std * plan_.donors.draw(f, cells_, i, uniform_of(noise_[at][feature.column]));
      const double linear_std = plan_.rounding.has_levels(f) ? cells_.std[i] * feature.slope(drawn) : 0;

      // Further donors' values, or where none of those will do, the normal's between the bounds.
      const auto others = [&](Interval ends, double offset) {
        Candidates found(2 * kCandidates);
        for (int step = 0; step < kCandidates; ++step) {
          const double residual = plan_.donors.draw(f, cells_, i, std::fmod(offset + step * kGolden, 1));
          found[step] = {feature.decode(own.mean + own.std * residual), 1};
          found[kCandidates + step] = {
              feature.truncated(own.mean, own.std, ends, (step + offset) / kCandidates), kLeastChance};
        }
        for (Candidate& each : found) each.value = plan_.rounding(f, each.value, linear_std);
        return found;
      };
      keep(at, feature.column, plan_.rounding(f, feature.decode(drawn), linear_std), is_latent, others);
    }
  }

  void draw_classes(const FeatureSpan& span) {
    const Feature* const features = &block_.features[span.first];
    const int size = features->is_two_valued ? 1 : span.stop - span.first;
    std::vector<std::vector<Drawn>> predicted;
    std::vector<double> classes, regression(size + 1), chances,
        shifts(size + 1);  // the last has what is left
    for (int k = 0; k < size; ++k) {
      predicted.push_back(predict(span.first + k));
      classes.push_back(features->is_two_valued ? features->limits.high : features[k].level);
    }
    classes.push_back(features->is_two_valued ? features->limits.low : features->base);
    for (int i = 0; i < cells_.count; ++i) {
      double total = 0, share = 0;
      regression[size] = 1, shifts[size] = 0;
      for (int k = 0; k < size; ++k) {
        const auto [low, high] = features[k].support;
        total += regression[k] = clamp((predicted[k][i].mean - low) / (high - low), 0, 1);
        shifts[size] -= shifts[k] = predicted[k][i].mending / (high - low);
        share += predicted[k][i].latent_share / size;
      }
      for (int k = 0; k < size; ++k) regression[size] -= regression[k] /= std::max(total, 1.0);
      const int at = case_of(i);
      const double latent = cases_[at][span.column], chance = uniform_of(noise_[at][span.column]);
      const bool is_latent = mixing_[at] < share;
      chances = regression;
      if (is_latent)
        mend(std::find(classes.begin(), classes.end(), latent) - classes.begin(), shifts, chances);
      int chosen = 0;
      for (double sum = 0; chosen < size && (sum += chances[chosen]) < chance;) ++chosen;

      const auto others = [&](Interval, double) {
        Candidates found;
        for (int k = 0; k <= size; ++k) found.push_back({classes[k], std::max(regression[k], kLeastChance)});
        return found;
      };
      keep(at, span.column, classes[chosen], is_latent && classes[chosen] == latent, others);
    }
  }

  // From the regressions' `chances` to those of a new class, given the latent model's `drawn` one.
  static void mend(size_t drawn, const std::vector<double>& shifts, std::vector<double>& chances) {
    constexpr double kLeastOwn = 0.05;
    const bool is_known = drawn < chances.size();
    const double lost =
        is_known ? std::max(-shifts[drawn], 0.0) / std::max(chances[drawn] - shifts[drawn], kLeastOwn) : 0;
    const double leaves = std::min(lost, 1.0);
    double gains = 0;
    for (const double shift : shifts) gains += std::max(shift, 0.0);
    for (size_t k = 0; k < chances.size(); ++k)
      chances[k] = (k == drawn) * (1 - leaves) + leaves * std::max(shifts[k], 0.0) / std::max(gains, 1e-30);
  }

  template <class Others>
  void keep(int at, int column, double drawn, bool is_latent, const Others& others) {
    if (truncation_ && truncation_->restricts(at, column))
      is_latent &= truncation_->restrict(at, column, drawn, others);
    if (!is_latent)
      mixing_[at] = 1;  // the latent model's later cells know nothing of one that it did not draw
    cases_[at][column] = drawn;
  }

  // Conditions the rows' later gaps on this feature's drawn values.
  void observe(int f) {
    const Feature& feature = block_.features[f];
    std::vector<double> surprises(draws_);
    for (const int r : rows_) {
      const Places& gaps = given_.gaps[r];
      if (next_[r] == int(gaps.size())) continue;
      const int turn = next_[r]++;
      const double* const gains = given_.factors[r][turn];
      double* const own = means_[r] + gaps[turn] * draws_;
      for (int draw = 0; draw < draws_; ++draw) {
        const double value = feature.encode_one(cases_[r * draws_ + draw][feature.column]);
        surprises[draw] = clamp((value - own[draw]) / gains[turn], -kMostSurprise, kMostSurprise);
        own[draw] = value;
      }
      given_.variance[r][gaps[turn]] = 0;
      for (size_t later = turn + 1; later < gaps.size(); ++later) {
        double* const means = means_[r] + gaps[later] * draws_;
        for (int draw = 0; draw < draws_; ++draw) means[draw] += gains[later] * surprises[draw];
        given_.variance[r][gaps[later]] -= square(gains[later]);
      }
    }
  }

  const SweepPlan& plan_;
  const Block& block_;
  const Coefficients& coefficients_;
  const int draws_, first_draw_;
  const Grid<float>& noise_;
  Rows& cases_;
  Truncation* const truncation_;
  Conditional given_;
  Rows means_;  // [rows, features, draws]
  Grid<float> whitened_;
  Grid<int64_t> levels_;       // [cases, keys]
  std::vector<float> mixing_;  // [cases]
  Places next_;                // [rows] how many of its gaps are behind it
  Places rows_;                // that have a gap in the column in hand
  Cells cells_;
};

}  // namespace vadfast::engine
