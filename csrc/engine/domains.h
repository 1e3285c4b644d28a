// The interval that each cell of a row can still lie in. The reference is vadfast/rules/domains.py.
#pragma once

#include <utility>

#include "engine/constraints.h"

namespace vadfast::engine {

// The values that a column can take, whatever the rest of its row.
struct Axis {
  Interval ends;
  double spread, spacing;
  Span<double> levels;  // all of them, if they are few and uneven

  Interval inward(Interval x) const {
    if (levels.size) {
      const int64_t first = count_below(levels, x.low), last = count_below(levels, x.high, true) - 1;
      return {first < levels.size ? levels[first] : kInf, last >= 0 ? levels[last] : -kInf};
    }
    if (!spacing) return x;
    const double first = x.low / spacing, last = x.high / spacing;
    return {std::ceil(first * (1 - std::copysign(1e-13, first))) * spacing + 0.0,
            std::floor(last * (1 + std::copysign(1e-13, last))) * spacing + 0.0};
  }

  double nearest(double x) const {
    if (levels.size) return nearest_of(levels, x);
    x = clamp(x, ends);
    return spacing ? std::nearbyint(x / spacing) * spacing + 0.0 : x;
  }

  // NaN if the interval has room for several. A narrow one gives a short decimal.
  double only_value(Interval x) const {
    constexpr double kNarrow = 1e-8;
    const double width = x.high - x.low;
    if (width == 0) return x.low;
    if (!(width > 0 && width <= kNarrow * spread)) return kNan;
    if (x.low <= 0 && x.high >= 0) return 0;
    const double scale = std::pow(10.0, std::ceil(1 - std::log10(width)));
    return std::fmax(std::fmin(std::nearbyint((x.low / 2 + x.high / 2) * scale) / scale, x.high), x.low);
  }
};

struct Network {
  std::vector<std::unique_ptr<Constraint>> constraints;  // in order of their priority
  std::vector<Axis> axes;                                // [columns]
  std::vector<Places> readers;                           // [columns] the constraints that read each

  explicit Network(const Record& r) {
    const Span<int64_t> starts = r.array<int64_t>("level_starts");
    for (int c = 0; c + 1 < starts.size; ++c)
      axes.push_back({r.intervals("ends")[c], r.array<double>("spreads")[c], r.array<double>("spacings")[c],
                      r.array<double>("levels").part(starts[c], starts[c + 1] - starts[c])});
    readers.resize(axes.size());
    for (const Record& each : r["constraints"].items) {
      constraints.push_back(read_constraint(each));
      for (const int64_t column : constraints.back()->columns) readers[column].push_back(size() - 1);
    }
  }

  int size() const { return int(constraints.size()); }
};

// A view of one row's arrays.
struct Domains {
  const Network& network;
  Interval* ends;           // [columns]
  const uint8_t* observed;  // [columns]
  uint8_t* active;          // [constraints]; one that the row cannot meet is off

  double only_value(int column) const { return network.axes[column].only_value(ends[column]); }

  // Narrows by the first constraints first. One that can no longer hold gives way, and the row starts again.
  void settle() const {
    for (int i = 0; i < network.size(); ++i) {
      const Span<int64_t> columns = network.constraints[i]->columns;
      active[i] &=
          !std::all_of(columns.begin(), columns.end(), [&](int64_t column) { return observed[column]; });
    }
    for (bool has_given_way = true; has_given_way;) {
      Trial trial(*this);
      trial.wait_for_all();
      has_given_way = !trial.propagate(true);
      if (has_given_way) trial.undo();
    }
  }

  // Gives those `columns` their values in `row`, if the constraints allow that. NaN leaves a cell free.
  bool fix(const Places& columns, const double* row) const {
    Trial trial(*this);
    const bool is_within =
        std::all_of(columns.begin(), columns.end(), [&](int c) { return trial.set(c, row[c]); });
    return (is_within && trial.propagate(false)) || trial.undo();
  }

  bool fix(int column, double value) const {
    Trial trial(*this);
    return (trial.set(column, value) && trial.propagate(false)) || trial.undo();
  }

  bool allows(int column, double value) const {
    Trial trial(*this);
    const bool is_allowed = std::isfinite(value) && trial.set(column, value) && trial.propagate(false);
    trial.undo();
    return is_allowed;
  }

 private:
  // Narrows in place, and remembers how to take that back. A thread has one at a time.
  class Trial {
   public:
    explicit Trial(const Domains& domains) : d_(domains), own_(scratch()) {
      own_.changes.clear();
      own_.waiting.assign(d_.network.size(), 0);
    }

    void wait_for_all() { own_.waiting.assign(d_.active, d_.active + d_.network.size()), is_idle_ = false; }

    bool set(int column, double value) {
      if (value < d_.ends[column].low || value > d_.ends[column].high) return false;
      if (!is_gap(value)) update(column, {value, value}, -1);
      return true;
    }

    // Returns whether every constraint could hold.
    bool propagate(bool gives_way) {
      constexpr int kRounds = 64;
      bool holds = true;
      for (int round = 0; round < kRounds && !is_idle_; ++round) {
        is_idle_ = true;
        for (int i = 0; i < d_.network.size(); ++i) {
          if (!std::exchange(own_.waiting[i], 0) || !d_.active[i] || revise(i)) continue;
          if (!gives_way) return false;
          d_.active[i] = holds = false;
        }
      }
      return holds;
    }

    // Returns false, as what has failed does.
    bool undo() {
      for (auto each = own_.changes.rbegin(); each != own_.changes.rend(); ++each)
        d_.ends[each->first] = each->second;
      return false;
    }

   private:
    struct Scratch {
      Asked asked, changes;  // the second has the intervals that they replaced
      std::vector<uint8_t> waiting;
    };

    static Scratch& scratch() {
      thread_local Scratch own;
      return own;
    }

    // `cause` is the constraint that narrowed it.
    void update(int column, Interval now, int cause) {
      constexpr double kProgress = 0.01;
      const Interval old = std::exchange(d_.ends[column], now);
      if (now.low == old.low && now.high == old.high) return;
      own_.changes.emplace_back(column, old);
      const double width = now.high - now.low;
      if (width > (1 - kProgress) * (old.high - old.low) && std::isfinite(width)) return;
      for (const int reader : d_.network.readers[column])
        if (reader != cause || d_.network.constraints[reader]->repeats)
          own_.waiting[reader] = 1, is_idle_ = false;
    }

    bool revise(int index) {
      own_.asked.clear();
      if (d_.network.constraints[index]->narrow(d_.ends, d_.observed, own_.asked)) return false;
      for (auto& [column, wanted] : own_.asked) {
        // What is asked may miss an interval by a rounding error, so it only moves the ends within that.
        const auto [least, most] = d_.ends[column];
        wanted.low = wanted.low > least ? std::min(wanted.low, most) : least;
        wanted.high = wanted.high < most ? std::max(wanted.high, wanted.low) : most;
        if (!(wanted.low > least || wanted.high < most)) continue;
        wanted = d_.network.axes[column].inward(wanted);
        if (wanted.low > wanted.high || wanted.low == kInf || wanted.high == -kInf) return false;
      }
      for (const auto& [column, wanted] : own_.asked) update(column, wanted, index);
      return true;
    }

    const Domains& d_;
    Scratch& own_;
    bool is_idle_ = true;
  };
};

}  // namespace vadfast::engine
