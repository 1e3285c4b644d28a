// Brings a row under all of a model's rules. The reference is solver.py and rules.py in vadfast/rules.
#pragma once

#include <deque>

#include "engine/search.h"

namespace vadfast::engine {

inline Places read_places(const Record& r, const std::string& name) {
  const Span<int64_t> places = r.array<int64_t>(name);
  return {places.begin(), places.end()};
}

struct Leeway {
  bool allows_rounding = false, only_stated = false;
};

struct Solver {
  // A column that is derived, or is asked only under a condition.
  struct Definition {
    int target;
    bool is_derived;
    Expression expression;
  };

  // The condition of a follow-up question, and the chance that one which is asked goes unanswered.
  struct FollowUp {
    Expression is_asked;
    double rate;
  };

  const int stated, numeric;                    // the user's constraints come first
  const Places free;                            // the columns whose gaps are chosen, in order
  const Span<uint8_t> is_stated, is_condition;  // [columns] that the user's rules, or their conditions, read
  std::vector<Places> twins;
  std::vector<Definition> definitions;
  std::vector<FollowUp> follow_ups;

  Solver(const Record& r, int numeric)
      : stated(r.whole("stated")),
        numeric(numeric),
        free(read_places(r, "free")),
        is_stated(r.array<uint8_t>("is_stated")),
        is_condition(r.array<uint8_t>("is_condition")) {
    for (const Record& each : r["networks"].items) networks_.emplace_back(each);
    for (const Record& each : r["twins"].items) twins.push_back(read_places(each, "constraints"));
    for (const Record& each : r["definitions"].items)
      definitions.push_back(
          {each.whole("target"), bool(each.whole("is_derived")), Expression(each["expression"])});
    for (const Record& each : r["follow_ups"].items)
      follow_ups.push_back({Expression(each["is_asked"]), each["rate"].number});
  }

  // With no rule of the user's, one network serves.
  const Network& network(Leeway leeway = {}) const {
    return networks_[stated ? leeway.allows_rounding + 2 * leeway.only_stated : 0];
  }

  int size() const { return network().size(); }
  int columns() const { return int(network().axes.size()); }

  // Computes the derived cells that are not `observed`, and empties those that were not asked.
  void apply(double* row, const uint8_t* observed) const {
    for (const auto& [target, is_derived, expression] : definitions) {
      if (observed[target]) continue;
      const double value = expression(row, observed);
      if (is_derived) row[target] = std::isfinite(value) ? value + 0.0 : kNan;
      if (!is_derived && value != 1) row[target] = kNan;
    }
  }

  // Fills the derived gaps that the row's other cells give.
  void derive(double* row) const {
    if (definitions.empty()) return;
    std::vector<uint8_t> is_known(columns());
    for (int c = 0; c < columns(); ++c) is_known[c] = !is_gap(row[c]);
    apply(row, is_known.data());
  }

 private:
  std::deque<Network> networks_;
};

// From a column to the chances of its classes.
using ClassChances = std::function<std::vector<double>(int)>;

// A row with its gaps, and what the rules leave open in it.
class Problem {
 public:
  std::vector<Interval> ends;
  std::vector<uint8_t> observed, excused,
      active;  // the second are the constraints that the observed cells break

  // With nothing set but the sizes.
  Problem(const Solver& solver, Leeway leeway = {})
      : ends(solver.columns()),
        observed(solver.columns()),
        excused(solver.size()),
        active(solver.size()),
        solver_(solver),
        network_(solver.network(leeway)) {}

  Problem(const Solver& solver, const double* values, Leeway leeway = {}) : Problem(solver, leeway) {
    values_ = values;
    for (int c = 0; c < solver.columns(); ++c) {
      observed[c] = !is_gap(values[c]);
      ends[c] = observed[c] ? Interval{values[c], values[c]} : network_.axes[c].ends;
    }
    for (int i = 0; i < solver.size(); ++i) {
      excused[i] = solver.network({true}).constraints[i]->broken(values, observed.data());
      active[i] = !excused[i];
    }
    domains().settle();
    for (const Places& twins : solver.twins) {
      const bool holds = std::all_of(twins.begin(), twins.end(), [&](int i) { return active[i]; });
      for (const int i : twins) active[i] = holds;
    }
  }

  Domains domains() { return within(ends.data()); }
  Domains within(Interval* own) { return {network_, own, observed.data(), active.data()}; }

  // Fills the gaps of `row` that have one value left.
  void add_known(double* row) {
    thread_local std::vector<double> known;
    known.assign(values_, values_ + ends.size());
    for (const int c : solver_.free)
      if (!observed[c]) known[c] = domains().only_value(c);
    solver_.derive(known.data());
    for (size_t c = 0; c < known.size(); ++c) row[c] = is_gap(row[c]) ? known[c] : row[c];
  }

  // Fixes those `columns` that have a value in `row` and are still open, if the rules allow all of them.
  static void give(const Domains& domains, const Places& columns, const double* row) {
    Places open;
    for (const int c : columns)
      if (domains.ends[c].low < domains.ends[c].high && !is_gap(row[c])) open.push_back(c);
    if (!open.empty()) domains.fix(open, row);
  }

  // Whether `raw` breaks constraint i, although the observed cells do not.
  bool is_unmet(int i, const double* raw, bool allows_rounding) const {
    const bool binds = i < solver_.stated ? !excused[i] : active[i];
    return binds && solver_.network({allows_rounding}).constraints[i]->broken(raw, observed.data());
  }

  // Moves as few cells of the raw row as will meet the rules.
  void solve(double* raw, const ClassChances& chances, bool is_draw) {
    Places unmet = unmet_in(raw, false);
    if (unmet.empty()) return;
    const Places reversed(solver_.free.rbegin(), solver_.free.rend());
    for (int turn = 0; turn < 3; ++turn) {
      if (std::none_of(unmet.begin(), unmet.end(), [&](int i) { return active[i]; })) continue;
      std::vector<Interval> own = ends;
      if (turn == 0) keep_bystanders(within(own.data()), raw, unmet);
      move(raw, within(own.data()), turn < 2 ? solver_.free : reversed, chances, is_draw, false, unmet);
    }
    // What is given up in turn, in a row that cannot meet the user's rules otherwise.
    for (const Leeway leeway : {Leeway{true, false}, Leeway{false, true}, Leeway{true, true}}) {
      if (!has_stated(unmet) || !has_stated(unmet = unmet_in(raw, true))) return;
      Problem looser(solver_, values_, leeway);
      Places turns;
      for (const int c : solver_.free)
        if (!looser.network_.readers[c].empty()) turns.push_back(c);
      move(raw, looser.domains(), turns, chances, is_draw, true, unmet);
    }
  }

 private:
  Places unmet_in(const double* raw, bool allows_rounding) const {
    return places_where(solver_.size(), [&](int i) { return is_unmet(i, raw, allows_rounding); });
  }

  bool has_stated(const Places& unmet) const { return !unmet.empty() && unmet[0] < solver_.stated; }

  // Fixes at once the cells that no broken rule reads, if that leaves a way out.
  void keep_bystanders(const Domains& domains, const double* raw, const Places& unmet) const {
    std::vector<double> cells(ends.size());
    for (size_t c = 0; c < cells.size(); ++c) cells[c] = observed[c] ? kNan : raw[c];
    for (const int i : unmet)
      for (const int64_t c : network_.constraints[i]->columns) cells[c] = kNan;
    domains.fix(solver_.free, cells.data());
  }

  // A fill goes to the nearest end of its interval. A draw is reflected there, so that none pile up.
  static double moved(const Axis& axis, double cell, Interval ends, bool is_draw) {
    const double nearest = inside(axis, cell, ends), room = minimum(ends.high - ends.low, axis.spread);
    return is_draw ? inside(axis, nearest + (room > 0 ? std::fmod(nearest - cell, room) : 0), ends) : nearest;
  }

  // Changes `raw` and what is `unmet`, if that breaks fewer rules.
  void move(double* raw, const Domains& domains, const Places& order, const ClassChances& chances,
            bool is_draw, bool allows_rounding, Places& unmet) const {
    std::vector<double> row(raw, raw + ends.size());
    for (const int c : order) {
      if (observed[c] || (domains.ends[c].low == domains.ends[c].high && domains.ends[c].low == row[c]))
        continue;
      const auto others = [&](Interval within) {
        if (c < solver_.numeric)
          return Candidates{{moved(domains.network.axes[c], row[c], within, is_draw), 1}};
        Candidates classes;
        for (const double chance : chances(c))
          classes.push_back({double(classes.size()), maximum(chance, 1e-9)});
        return classes;
      };
      row[c] = choose(domains, c, {row[c], std::cref(others), {}, {}});
    }
    const auto cost = [&](const Places& broken) {
      int64_t total = 0;
      for (const int i : broken) total += i < solver_.stated ? solver_.size() : 1;
      return total;
    };
    const Places after = unmet_in(row.data(), allows_rounding);
    if (cost(after) < cost(unmet)) std::copy(row.begin(), row.end(), raw), unmet = after;
  }

  const Solver& solver_;
  const Network& network_;
  const double* values_ = nullptr;
};

}  // namespace vadfast::engine
