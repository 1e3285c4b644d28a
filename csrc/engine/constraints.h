// Rules as constraints, each of which can narrow the intervals of its cells.
// The reference is expressions.py, formulas.py and constraints.py in vadfast/rules.
#pragma once

#include <memory>
#include <optional>

#include "engine/operations.h"

namespace vadfast::engine {

// What a constraint asks of some columns.
using Asked = std::vector<std::pair<int, Interval>>;

// Its nodes each come after their inputs.
class Expression {
 public:
  Places columns;

  explicit Expression(const Record& r) {
    for (const Record& each : r.items) {
      Node node{{op_named(each["name"].text), each.array<double>("table")}, {}, 0, each.whole("column")};
      for (const Record& input : each["inputs"].items) node.inputs.at(node.arity++) = int(input.number);
      if (node.column >= 0 && !reads(node.column)) columns.push_back(node.column);
      nodes_.push_back(node);
    }
  }

  bool reads(int column) const { return std::count(columns.begin(), columns.end(), column); }

  // `cell` gives a column's value, and `observed` is [columns].
  template <class Cell>
  double evaluate(Cell cell, const uint8_t* observed) const {
    thread_local std::vector<double> values;
    values.resize(nodes_.size());
    for (size_t i = 0; i < nodes_.size(); ++i) {
      const auto& [operation, at, arity, column] = nodes_[i];
      values[i] = arity                       ? operation.value(values[at[0]], values[at[1]], values[at[2]])
                  : operation.op == Op::kCell ? cell(column)
                  : operation.op == Op::kFlag ? observed[column]
                                              : operation.table[0];
    }
    return values.back();
  }

  double operator()(const double* row, const uint8_t* observed) const {
    return evaluate([&](int column) { return row[column]; }, observed);
  }

  // By HC4, as a condition that must be true. Returns whether it cannot be.
  bool narrow(const Interval* ends, const uint8_t* observed, Asked& asked) const {
    thread_local std::vector<Interval> has, wanted;
    has.resize(nodes_.size());
    for (size_t i = 0; i < nodes_.size(); ++i) {
      const auto& [operation, at, arity, column] = nodes_[i];
      if (arity) {
        has[i] = both(kWhole, operation.forward(has[at[0]], has[at[1]], has[at[2]]));  // NaN says nothing
      } else if (operation.op == Op::kCell) {
        has[i] = ends[column];
      } else {
        has[i].low = has[i].high = operation.op == Op::kFlag ? observed[column] : operation.table[0];
      }
    }
    wanted.assign(nodes_.size(), kWhole);
    wanted.back() = {1, 1};
    for (size_t i = nodes_.size(); i-- > 0;) {
      // Only a side that cuts into the node's own interval goes on, so that rounding narrows nothing.
      const bool cuts_low = wanted[i].low > has[i].low, cuts_high = wanted[i].high < has[i].high;
      if (!cuts_low && !cuts_high) continue;
      const Interval need{cuts_low ? wanted[i].low : -kInf, cuts_high ? wanted[i].high : kInf};
      const auto& [operation, at, arity, column] = nodes_[i];
      if (operation.op == Op::kCell) ask(asked, column, need);
      const Operation::Inputs needs = operation.backward(need, has[at[0]], has[at[1]], has[at[2]]);
      for (int input = 0; input < arity; ++input) wanted[at[input]] = both(wanted[at[input]], needs[input]);
    }
    return has.back().high < 1;
  }

 private:
  struct Node {
    Operation operation;
    std::array<int, 3> inputs;
    int arity, column;
  };

  static Interval both(Interval a, Interval b) {
    return {std::fmax(a.low, b.low), std::fmin(a.high, b.high)};
  }

  static void ask(Asked& asked, int column, Interval need) {
    const auto own =
        std::find_if(asked.begin(), asked.end(), [&](auto& each) { return each.first == column; });
    if (own == asked.end())
      asked.emplace_back(column, need);
    else
      own->second = both(own->second, need);
  }

  std::vector<Node> nodes_;
};

struct Constraint {
  const Span<int64_t> columns;
  const Span<double> constants;  // the values at which it may begin or cease to hold
  const bool repeats;
  std::optional<Expression> difference;  // between an equation's two sides

  explicit Constraint(const Record& r)
      : columns(r.array<int64_t>("columns")),
        constants(r.array<double>("constants")),
        repeats(r.whole("repeats")) {}
  virtual ~Constraint() = default;

  virtual bool broken(const double* row, const uint8_t* observed) const = 0;
  // Returns whether it cannot hold.
  virtual bool narrow(const Interval* ends, const uint8_t* observed, Asked& asked) const = 0;
};

class Formula : public Constraint {
 public:
  explicit Formula(const Record& r) : Constraint(r), condition_(r["condition"]) {
    if (const Record* own = r.find("difference")) difference.emplace(*own);
  }

  bool broken(const double* row, const uint8_t* observed) const override {
    return condition_(row, observed) == 0;
  }

  bool narrow(const Interval* ends, const uint8_t* observed, Asked& asked) const override {
    return condition_.narrow(ends, observed, asked);
  }

 private:
  const Expression condition_;
};

// The sum of the columns, each with its sign, lies within some bounds.
class Linear : public Constraint {
 public:
  explicit Linear(const Record& r)
      : Constraint(r), signs_(r.array<double>("signs")), bounds_{r["low"].number, r["high"].number} {}

  bool broken(const double* row, const uint8_t*) const override {
    double total = 0;
    for (int i = 0; i < columns.size; ++i) total += signs_[i] * row[columns[i]];
    return total < bounds_.low || total > bounds_.high;
  }

  // An infinite term could not be taken off the total, so those before it and those after it are summed.
  bool narrow(const Interval* ends, const uint8_t*, Asked& asked) const override {
    const auto signed_by = [&](int i, Interval x) { return signs_[i] > 0 ? x : Interval{-x.high, -x.low}; };
    const auto add = [&](Interval& sum, int i) {
      sum.low += signed_by(i, ends[columns[i]]).low, sum.high += signed_by(i, ends[columns[i]]).high;
    };
    Interval before{0, 0}, after{0, 0};
    for (int i = 0; i < columns.size; add(before, i++)) asked.emplace_back(int(columns[i]), before);
    for (int i = int(columns.size) - 1; i >= 0; add(after, i--)) {
      Interval& own = asked[i].second;
      own = signed_by(i, {bounds_.low - (own.high + after.high), bounds_.high - (own.low + after.low)});
    }
    return before.high < bounds_.low || before.low > bounds_.high;
  }

 private:
  const Span<double> signs_;
  const Interval bounds_;
};

// In each clause, a source within one interval puts the target within another, or keeps it out of that.
class Implication : public Constraint {
 public:
  explicit Implication(const Record& r)
      : Constraint(r),
        sources_(r.intervals("sources")),
        targets_(r.intervals("targets")),
        excludes_(r.whole("excludes")) {}

  bool broken(const double* row, const uint8_t*) const override {
    return contradicts(clause_of(row[columns[0]]), {row[columns[1]], row[columns[1]]});
  }

  bool narrow(const Interval* ends, const uint8_t*, Asked& asked) const override {
    const Interval target = ends[columns[1]];
    const int64_t first = clause_of(ends[columns[0]].low), last = clause_of(ends[columns[0]].high);
    // The source leaves a clause at either of its ends, if the target contradicts that.
    const bool leaves_first = contradicts(first, target), leaves_last = contradicts(last, target);
    if (leaves_first || leaves_last)
      asked.push_back({int(columns[0]),
                       {leaves_first ? above(sources_[first].high) : -kInf,
                        leaves_last ? below(sources_[last].low) : kInf}});
    if (first != last || first < 0) return false;
    const auto [low, high] = targets_[first];
    const Interval outside{low <= target.low ? above(high) : kNan, high >= target.high ? below(low) : kNan};
    asked.emplace_back(int(columns[1]), excludes_ ? outside : targets_[first]);
    return leaves_first;
  }

 private:
  int64_t clause_of(double source) const {
    const int64_t clause = count_below(sources_.ends.part(0, sources_.ends.size / 2), source, true) - 1;
    return clause >= 0 && source <= sources_[clause].high ? clause : -1;
  }

  bool contradicts(int64_t clause, Interval target) const {
    if (clause < 0) return false;
    const auto [low, high] = targets_[clause];
    return excludes_ ? low <= target.low && target.high <= high : target.high < low || target.low > high;
  }

  const Intervals sources_, targets_;
  const bool excludes_;
};

inline std::unique_ptr<Constraint> read_constraint(const Record& r) {
  if (r.find("condition")) return std::make_unique<Formula>(r);
  if (r.find("signs")) return std::make_unique<Linear>(r);
  return std::make_unique<Implication>(r);
}

}  // namespace vadfast::engine
