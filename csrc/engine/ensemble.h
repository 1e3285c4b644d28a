// A tile of rows through the latent model, the regressions and the group-bys.
// The reference is vadfast/inference/ensemble.py, with vadfast/regressions/stage.py.
#pragma once

#include "engine/extrapolation.h"
#include "engine/lookups.h"
#include "engine/sweep.h"

namespace vadfast::engine {

class Ensemble {
 public:
  const Columns columns;
  const Lookups lookups;

  Ensemble(const Record& r, Ops ops)
      : columns(r["columns"]),
        lookups(r["lookups"], columns),
        ops_(ops),
        latent_(r, columns, ops),
        ends_(columns.count, kWhole),
        needs_latent_(columns.count, 1),
        is_regressed_(columns.count) {
    for (const Record& each : r["blocks"].items) {
      const Block& block = blocks_.emplace_back(each, columns, ops);
      plans_.emplace_back(each, block), extrapolations_.emplace_back(each, block);
      for (const FeatureSpan& span : block.spans) {
        ends_[span.column] = extrapolations_.back().ends[span.first];
        if (!span.is_own) continue;
        is_regressed_[span.column] = 1;
        needs_latent_[span.column] = any(&block.latent[span.first], span.stop - span.first);
      }
    }
    for (int c = 0; c < columns.count; ++c) needs_latent_[c] &= !columns.is_key[c];
  }

  size_t blocks() const { return blocks_.size(); }
  double allowed(int column, double cell) const { return columns.allowed(column, cell, !blocks_.empty()); }

  // [rows, width] of the latent model and the regressions. It holds only in the `wanted` gaps.
  Rows expectations(const Rows& rows, const Flags& wanted) const {
    Rows result(rows.rows, columns.width());
    Flags latent = wanted;
    for (int r = 0; r < rows.rows; ++r)
      for (int c = 0; c < columns.count; ++c) {
        latent[r][c] &= needs_latent_[c];
        if (c < columns.numeric) result[r][c] = columns.is_key[c] ? kNan : columns.centre[c];
      }
    const Places used = places_where(rows.rows, [&](int r) { return any(latent[r], columns.count); });
    const Rows found = used.empty() ? Rows() : latent_.expectations(rows.take(used), latent.take(used));
    for (int i = 0; i < found.rows; ++i)
      for (int c = 0; c < columns.count; ++c)
        if (latent[used[i]][c])
          std::copy_n(found[i] + columns.starts[c], columns.size_of(c), result[used[i]] + columns.starts[c]);
    for (const Block& block : blocks_) block.blend(rows, wanted, result);
    return result;
  }

  // Fills the gaps in the columns that are `asked`, and any that the group-bys determine.
  void fill(Rows& rows, const uint8_t* asked) const {
    lookups.fill(rows);
    Flags wanted = gaps_of(rows);
    for (int r = 0; r < rows.rows; ++r)
      for (int c = 0; c < columns.count; ++c) wanted[r][c] &= asked[c];
    Unfamiliar unfamiliar = unfamiliar_in(rows);
    put_means(rows, wanted);
    if (unfamiliar.rows.empty()) return;
    put_means(unfamiliar.values, wanted.take(unfamiliar.rows));
    for (int i = 0; i < unfamiliar.values.rows; ++i)
      for (int c = 0, r = unfamiliar.rows[i]; c < columns.count; ++c) {
        if (!wanted[r][c] || columns.is_key[c]) continue;
        const double trust = unfamiliar.trust[i][c];  // a class is one or the other
        rows[r][c] =
            allowed(c, lerp(unfamiliar.values[i][c], rows[r][c], c < columns.numeric ? trust : trust > 0.5));
      }
  }

  // [rows x draws, columns]. There are `coefficients` for each block.
  Rows draw(Rows rows, const Draws& draws, const std::vector<Coefficients>& coefficients,
            Truncation* truncation) const {
    lookups.fill(rows);
    Rows cases = drawn(rows, draws, coefficients, truncation);
    if (const Unfamiliar unfamiliar = unfamiliar_in(rows); !unfamiliar.rows.empty()) {
      // Each cell stays by the chance of its trust. The mixture is wider than either.
      const Draws own = draws.of_rows(unfamiliar.rows);
      const Rows cautious = drawn(unfamiliar.values, own, coefficients, nullptr);
      for (int draw = 0; draw < draws.count(); ++draw) {
        const Grid<float> noise = ops_.normals(draws.keys[draw].trust, own.positions, 1);
        for (int i = 0; i < noise.rows; ++i) {
          const double chance = uniform_of(noise[i][0]);
          for (int c = 0; c < columns.count; ++c)
            if (!(chance < unfamiliar.trust[i][c]))
              cases[unfamiliar.rows[i] * draws.count() + draw][c] = cautious[i * draws.count() + draw][c];
        }
      }
    }
    for (int r = 0, at = 0; r < rows.rows; ++r)
      for (int draw = 0; draw < draws.count(); ++draw, ++at)
        for (int c = 0; c < columns.count; ++c)
          cases[at][c] = is_gap(rows[r][c]) ? allowed(c, cases[at][c]) : rows[r][c];
    return cases;
  }

  // [rows, 1] of a number between its `ends` [rows, 2], over the quantiles `shares`. It is NaN if no
  // regression draws the column.
  Rows truncated_means(const Rows& rows, int column, const Rows& ends, const Rows& shares) const {
    Rows means(rows.rows, 1, kNan);
    const Places gaps = places_where(rows.rows, [&](int r) { return is_gap(rows[r][column]); });
    for (const SweepPlan& plan : plans_)
      for (const FeatureSpan& span : plan.block.spans) {
        if (span.column != column || !span.is_own) continue;
        const Block& block = plan.block;
        const int f = int(std::min_element(&block.place[span.first], block.place.begin() + span.stop) -
                          block.place.begin());
        Cells cells;
        block.set_cells(cells, f, rows, Inputs(block.normal.given(block.encode(rows))), gaps);
        const std::vector<Predicted> predicted = block.predict(f, cells, true);
        for (int i = 0; i < cells.count; ++i) {
          const int r = gaps[i];
          const double spread = predicted[i].std * plan.donors.spread[f];
          double total = 0;
          for (int q = 0; q < shares.width; ++q)
            total += block.features[f].truncated(predicted[i].mean, spread, {ends[r][0], ends[r][1]},
                                                 shares[r][q]);
          means[r][0] = total / shares.width;
        }
      }
    return means;
  }

 private:
  // Rows that have cells beyond the training range, which some of their gaps should not wholly follow.
  struct Unfamiliar {
    Places rows;
    Rows values, trust;  // the first has gaps in place of those cells
  };

  Unfamiliar unfamiliar_in(const Rows& rows) const {
    constexpr double kAmpleTrust = 0.999;
    const auto is_outside = [&](const double* row, int c) {
      return row[c] < ends_[c].low || row[c] > ends_[c].high;
    };
    const Places outside = places_where(rows.rows, [&](int r) {
      bool found = false;
      for (int c = 0; c < columns.numeric; ++c) found |= is_outside(rows[r], c);
      return found && has_gap(rows[r], rows.width);
    });
    if (outside.empty()) return {};
    Rows values = rows.take(outside), trust(values.rows, values.width, 1);
    for (const Extrapolation& each : extrapolations_) each.trust(values, trust);
    const Places kept = places_where(values.rows, [&](int i) {
      bool found = false;
      for (int c = 0; c < columns.count; ++c) found |= trust[i][c] < kAmpleTrust && is_gap(values[i][c]);
      return found;
    });
    Unfamiliar result{{}, values.take(kept), trust.take(kept)};
    for (int i = 0; i < result.values.rows; ++i) {
      result.rows.push_back(outside[kept[i]]);
      for (int c = 0; c < columns.numeric; ++c)
        if (is_outside(result.values[i], c)) result.values[i][c] = kNan;
    }
    return result;
  }

  void put_means(Rows& rows, const Flags& wanted) const {
    Rows means = expectations(rows, wanted);
    lookups.blend(rows, wanted, ends_, means);
    for (int r = 0; r < rows.rows; ++r)
      for (int c = 0; c < columns.count; ++c)
        if (wanted[r][c]) rows[r][c] = allowed(c, columns.best_guess(c, means[r]));
  }

  Rows drawn(const Rows& rows, const Draws& draws, const std::vector<Coefficients>& coefficients,
             Truncation* truncation) const {
    const int count = draws.count();
    Rows cases(int64_t(rows.rows) * count, rows.width);
    Grid<float> noise(cases.rows, 1 + rows.width);
    for (int draw = 0; draw < count; ++draw) {
      const Grid<float> own = ops_.normals(draws.keys[draw].sweep, draws.positions, noise.width);
      for (int r = 0; r < rows.rows; ++r)
        noise.set(r * count + draw, own[r]), cases.set(r * count + draw, rows[r]);
    }
    // The latent model draws only the cases in which the sweep could take a cell of its own.
    Flags needed(rows.rows, count);
    for (int r = 0; r < rows.rows; ++r) {
      double share = 0;
      for (const SweepPlan& plan : plans_) share = std::max(share, plan.most_latent_share(rows[r]));
      for (int c = 0; c < columns.count; ++c)
        if (is_gap(rows[r][c]) && !is_regressed_[c] && !columns.is_key[c]) share = 1;
      for (int draw = 0; draw < count && share > 0; ++draw)
        needed[r][draw] = uniform_of(noise[r * count + draw][rows.width]) < share;
    }
    if (any(needed[0], needed.cells.size())) latent_.draw(rows, draws, needed, cases);
    for (size_t i = 0; i < plans_.size(); ++i)
      Sweep(plans_[i], coefficients[i], rows, draws, noise, cases, truncation).run();
    return cases;
  }

  const Ops ops_;
  const LatentModel latent_;
  std::deque<Block> blocks_;
  std::deque<SweepPlan> plans_;
  std::deque<Extrapolation> extrapolations_;
  std::vector<Interval> ends_;                        // [columns] of the training range
  std::vector<uint8_t> needs_latent_, is_regressed_;  // [columns]; the first is for its means
};

}  // namespace vadfast::engine
