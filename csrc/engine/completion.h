// A tile of rows through every stage, under the model's rules. The reference is chunk.py, means.py and
// draws.py in vadfast/structure, for rows that stand alone.
#pragma once

#include "engine/ensemble.h"

namespace vadfast::engine {

// The parameters and the noise of some draws.
struct DrawPlan {
  int64_t first_number;
  Span<DrawKeys> keys, retry_keys;  // the second are for the gaps that are drawn anew, given a moved cell
  std::vector<Coefficients> coefficients;

  explicit DrawPlan(const Record& r) : first_number(int64_t(r["first_number"].number)) {
    const auto read = [&](const char* name) {
      const Span<uint64_t> words = r.array<uint64_t>(name);
      return Span<DrawKeys>{reinterpret_cast<const DrawKeys*>(words.data),
                            words.size * 8 / int64_t(sizeof(DrawKeys))};
    };
    keys = read("keys"), retry_keys = read("retry_keys");
    for (const Record& each : r["coefficients"].items) coefficients.emplace_back(each);
  }

  Draws for_rows(int64_t first, int rows) const {
    Draws draws{keys, first_number, 0, std::vector<int64_t>(rows)};
    std::iota(draws.positions.begin(), draws.positions.end(), first);
    return draws;
  }
};

class Completion {
 public:
  Flags excused, unmet;  // [rows, constraints] that the observed cells break, and that any result does

  Completion(const Ensemble& ensemble, const Solver& solver, const Rows& values)
      : excused(values.rows, solver.size()),
        unmet(excused),
        ensemble_(ensemble),
        solver_(solver),
        known_(values) {
    problems_.reserve(values.rows);
    for (int r = 0; r < values.rows && solver.size(); ++r) {
      solver.derive(known_[r]);
      problems_.emplace_back(solver, values[r]).add_known(known_[r]);
      excused.set(r, problems_[r].excused.data());
    }
    if (problems_.empty() || ensemble.lookups.empty()) return;
    ensemble.lookups.fill(known_);
    for (int r = 0; r < values.rows; ++r) {
      Problem::give(problems_[r].domains(), solver.free, known_[r]);
      problems_[r].add_known(known_[r]);
    }
  }

  // The columns that are `asked` have all those whose fills could move theirs.
  Rows means(const uint8_t* asked) {
    Rows rows = known_;
    ensemble_.fill(rows, asked);
    Places again;
    for (int r = 0; r < int(problems_.size()) && solver_.stated; ++r) {
      const std::vector<double> filled(rows[r], rows[r] + rows.width);
      solve(r, rows[r], false);
      if (keep_set(r, rows[r], [&](int c) { return rows[r][c] != filled[c]; })) again.push_back(r);
    }
    if (!again.empty()) {
      Rows part = rows.take(again);
      ensemble_.fill(part, asked);
      rows.put(again, part);
    }
    for (int r = 0; r < int(problems_.size()); ++r) finish(r, rows[r], false);
    return rows;
  }

  // [rows x draws, columns]
  Rows draws(const DrawPlan& plan, int64_t first_row) {
    const Draws draws = plan.for_rows(first_row, known_.rows);
    if (problems_.empty()) return ensemble_.draw(known_, draws, plan.coefficients, nullptr);
    const Restrictions restrictions{solver_.free, solver_.is_condition, true};
    const int count = draws.count();
    Truncation truncation(solver_, restrictions,
                          problems_of(places_where(known_.rows, [](int) { return true; })), known_, draws);
    Rows cases = ensemble_.draw(known_, draws, plan.coefficients, &truncation);
    for (int draw = 0; draw < count && solver_.stated; ++draw) {
      const Places rows = places_where(known_.rows, [&](int r) {
        return keep_moved(r, cases[r * count + draw], truncation.moved[r * count + draw]);
      });
      if (rows.empty()) continue;
      Places own;
      for (const int r : rows) own.push_back(r * count + draw);
      Draws retry = draws.of_rows(rows).only(draw);
      retry.keys = plan.retry_keys.part(draw, 1);
      const Rows given = cases.take(own);
      Truncation again(solver_, restrictions, problems_of(rows), given, retry);
      cases.put(own, ensemble_.draw(given, retry, plan.coefficients, &again));
    }
    for (int at = 0; at < cases.rows; ++at) finish(at / count, cases[at], true);
    return cases;
  }

 private:
  std::vector<Problem*> problems_of(const Places& rows) {
    std::vector<Problem*> found;
    for (const int r : rows) found.push_back(&problems_[r]);
    return found;
  }

  void solve(int r, double* raw, bool is_draw) {
    const auto chances = [&](int column) {
      Rows row = known_.take({r});
      Flags wanted(1, row.width);
      row[0][column] = kNan, wanted[0][column] = 1;
      const Rows found = ensemble_.expectations(row, wanted);
      const Places& starts = ensemble_.columns.starts;
      return std::vector<double>(found[0] + starts[column], found[0] + starts[column + 1]);
    };
    problems_[r].solve(raw, std::cref(chances), is_draw);
  }

  // If one of the user's rules has set a gap, the row's other gaps are emptied, to be completed given that.
  // Returns whether there are any.
  template <class IsSet>
  bool keep_set(int r, double* row, IsSet is_set) const {
    const auto is_kept = [&](int c) {
      return solver_.is_stated[c] && is_gap(known_[r][c]) && !is_gap(row[c]) && is_set(c);
    };
    const Places kept = places_where(known_.width, is_kept);
    if (kept.empty()) return false;
    std::vector<double> given(known_[r], known_[r] + known_.width);
    for (const int c : kept) given[c] = row[c];
    if (!has_gap(given.data(), known_.width)) return false;
    std::copy(given.begin(), given.end(), row);
    return true;
  }

  // As `keep_set`, for a draw in which the sweep has `moved` some cells. An unasked cell is not set.
  bool keep_moved(int r, double* row, const uint8_t* moved) {
    const std::vector<double> drawn(row, row + known_.width);
    solve(r, row, true);
    std::vector<double> applied(row, row + known_.width);
    solver_.apply(applied.data(), problems_[r].observed.data());
    return keep_set(
        r, row, [&](int c) { return (moved[c] || std::abs(row[c] - drawn[c]) > 0) && !is_gap(applied[c]); });
  }

  void finish(int r, double* raw, bool is_draw) {
    solve(r, raw, is_draw);
    for (int i = 0; i < unmet.width; ++i) unmet[r][i] |= problems_[r].is_unmet(i, raw, true);
    solver_.apply(raw, problems_[r].observed.data());
  }

  const Ensemble& ensemble_;
  const Solver& solver_;
  Rows known_;  // with the gaps filled that leave no doubt
  std::vector<Problem> problems_;
};

}  // namespace vadfast::engine
