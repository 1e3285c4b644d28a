// Keeps the regressions' sweep within the rules. The reference is vadfast/rules/truncation.py.
#pragma once

#include "engine/latent.h"
#include "engine/solver.h"

namespace vadfast::engine {

// What a call restricts. Detection limits and series add to the columns of the model's own rules.
struct Restrictions {
  Places free;
  Span<uint8_t> is_informed;  // [columns] whose intervals tell what the model has not learned
  bool weighs_follow_ups;
};

class Truncation {
 public:
  Flags moved;  // [cases, columns] that the row's earlier draws should have followed

  // Each of the `given` rows has its problem.
  Truncation(const Solver& solver, const Restrictions& restrictions, std::vector<Problem*> problems,
             const Rows& given, const Draws& draws)
      : moved(int64_t(given.rows) * draws.count(), given.width),
        solver_(solver),
        restrictions_(restrictions),
        problems_(std::move(problems)),
        given_(given),
        draws_(draws),
        is_free_(given.width),
        start_(given.rows, given.width),
        ends_(moved.rows, given.width),
        in_doubt_(given.rows, restrictions.weighs_follow_ups ? solver.follow_ups.size() : 0) {
    for (const int column : restrictions.free) is_free_[column] = 1;
    for (int r = 0; r < given.rows; ++r) {
      start_.set(r, problems_[r]->ends.data());
      const Domains start = problems_[r]->within(start_[r]);
      Problem::give(start, restrictions.free, given[r]);
      for (int i = 0; i < in_doubt_.width; ++i)
        in_doubt_[r][i] = is_gap(evaluated(start, solver.follow_ups[i].is_asked, -1, 0));
      for (int draw = 0; draw < draws.count(); ++draw) ends_.set(r * draws.count() + draw, start_[r]);
    }
  }

  // The sweep also draws a wild cell that was observed.
  bool restricts(int at, int column) const {
    return is_free_[column] && is_gap(given_[at / draws_.count()][column]);
  }

  // Puts one of the `others` in the place of a `drawn` value that the rules forbid. Returns whether it stays.
  template <class Others>
  bool restrict(int at, int column, double& drawn, const Others& others) {
    constexpr double kFar = 1;  // spreads of a column
    const int row = at / draws_.count();
    const Domains domains = problems_[row]->within(ends_[at]);
    const Axis& axis = domains.network.axes[column];
    const double first = axis.nearest(drawn);
    const double distance =
        maximum(start_[row][column].low - first, first - start_[row][column].high) / axis.spread;
    moved[at][column] = distance > (restrictions_.is_informed[column] ? 0 : kFar);

    const auto noise = [&](int use) {
      return uniform(draws_.keys[at % draws_.count()].truncation, row, 3 * column + use);
    };
    const auto candidates = [&](Interval ends) { return others(ends, noise(2)); };
    // The chance that the follow-ups would be empty. They go unanswered together, so one counts.
    const auto weight = [&](double candidate) {
      double least = 1;
      for (int i = 0; i < in_doubt_.width; ++i) {
        const auto& [is_asked, rate] = solver_.follow_ups[i];
        if (in_doubt_[row][i] && is_asked.reads(column) &&
            evaluated(domains, is_asked, column, candidate) == 1)
          least = std::min(least, rate);
      }
      return least;
    };
    Proposal proposal{drawn, std::cref(candidates), std::cref(noise), {}};
    if (in_doubt_.width) proposal.weight = std::cref(weight);
    drawn = choose(domains, column, proposal);
    return drawn == first;
  }

 private:
  // Through SplitMix64's finaliser.
  double uniform(uint64_t bits, int row, int use) const {
    for (const int64_t part : {draws_.positions[row], int64_t(use)}) {
      bits += uint64_t(part) * 0x9E3779B97F4A7C15u;
      bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
      bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
      bits ^= bits >> 31;
    }
    return (double(bits >> 12) + 0.5) * 0x1p-52;
  }

  const Solver& solver_;
  const Restrictions& restrictions_;
  const std::vector<Problem*> problems_;
  const Rows& given_;
  const Draws& draws_;
  std::vector<uint8_t> is_free_;
  Grid<Interval> start_, ends_;  // of the rows, and of the cases
  Flags in_doubt_;               // [rows, follow-ups]
};

}  // namespace vadfast::engine
