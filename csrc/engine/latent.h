// The latent model's means and draws. The reference is means.py, amortised.py and draws.py in
// vadfast/inference.
#pragma once

#include <deque>

#include "engine/member.h"

namespace vadfast::engine {

// The keys of one draw's streams.
struct DrawKeys {
  uint64_t picks, refine, cells, sweep, trust, truncation;
};

// Several draws of some rows. A row's draws lie together, and each pair of the two is called a case.
struct Draws {
  Span<DrawKeys> keys;             // [draws]
  int64_t first_number;            // of the draws, by which the members take turns
  int first_parameters;            // their place among the draws of `Coefficients`
  std::vector<int64_t> positions;  // [rows] in the streams

  int count() const { return int(keys.size); }

  Draws of_rows(const Places& rows) const {
    Draws part{keys, first_number, first_parameters, {}};
    for (const int row : rows) part.positions.push_back(positions[row]);
    return part;
  }

  Draws only(int draw) const {
    return {keys.part(draw, 1), first_number + draw, first_parameters + draw, positions};
  }
};

class LatentModel {
 public:
  LatentModel(const Record& r, const Columns& columns, Ops ops) : columns_(columns), ops_(ops) {
    for (const Record& member : r["members"].items) members_.emplace_back(member, columns, ops);
    const Record* const route = r.find("amortised");
    if (!route) return;
    for (const Record& encoder : (*route)["encoders"].items) encoders_.push_back(read_mlp(encoder));
    entries_ = route->whole("entries");
    least_cells_ = (*route)["least_cells"].number, least_fit_ = (*route)["least_fit"].number;
  }

  // [rows, width], which hold only in the `wanted` columns of each row.
  Rows expectations(const Rows& rows, const Flags& wanted) const {
    const Grid<float> x = columns_.encode(rows);
    if (encoders_.empty()) return from_banks(x, wanted);
    std::vector<Answer> answers;
    for (size_t i = 0; i < encoders_.size(); ++i)
      answers.push_back(from_encoder(members_[i], encoders_[i], x, wanted));
    Answer all = average(answers);
    const Places unusual = places_where(x.rows, [&](int r) {
      const int cells = x.width - int(std::count_if(x[r], x[r] + x.width, is_gap));
      return !(all.evidence[r] / std::max(cells, 1) >= least_fit_ && cells >= least_cells_);
    });
    if (!unusual.empty()) all.means.put(unusual, from_banks(x.take(unusual), wanted.take(unusual)));
    return std::move(all.means);
  }

  // Draws the gaps of the `cases` [rows x draws, columns] that are `needed` [rows, draws].
  void draw(const Rows& rows, const Draws& draws, const Flags& needed, Rows& cases) const {
    const Grid<float> x = columns_.encode(rows);
    const int turn = int(members_.size());
    for (int first = 0; first < std::min(turn, draws.count()); ++first) {
      const Places own = places_where(draws.count(), [&](int draw) { return draw % turn == first; });
      const Places used = places_where(x.rows, [&](int r) {
        return std::any_of(own.begin(), own.end(), [&](int draw) { return needed[r][draw]; });
      });
      const Member& member = members_[(draws.first_number + first) % turn];
      std::vector<Case> picked = pick(member, x, draws, needed, used, own);
      Grid<float> z(picked.size(), member.decoder.latents);
      for (int i = 0; i < z.rows; ++i) z.set(i, member.latents_of(picked[i].entry));
      refine(member, x, draws, picked, z);
      draw_cells(member, member.run(z), draws, picked, cases);
    }
  }

 private:
  static constexpr int kSamples = 8;  // of which importance resampling takes one

  struct Answer {
    Rows means;
    std::vector<double> evidence;
  };

  struct Case {
    int row, draw;
    int64_t entry;
    bool is_refined;
  };

  Rows from_banks(const Grid<float>& x, const Flags& wanted) const {
    std::vector<Answer> answers;
    for (const Member& member : members_) answers.push_back(from_bank(member, x, wanted));
    return average(answers).means;
  }

  Answer from_bank(const Member& member, const Grid<float>& x, const Flags& wanted) const {
    const Attention attention = member.attend(x, &wanted, Grid<float>(x.rows, 1, 0.5f), member.entries);
    Answer answer{means_of(member, attention), {}};
    for (int r = 0; r < x.rows; ++r) {
      const auto exact =
          std::count_if(x[r], x[r] + columns_.numeric, [](float y) { return std::isfinite(y); });
      answer.evidence.push_back(attention.log_mass[r] - std::log(member.entries) -
                                kHalfLogTau * double(exact));
    }
    // Where the bank is too coarse, a row's mode takes its place.
    const Places coarse = places_where(x.rows, [&](int r) { return attention.refinement(r) != 0; });
    if (coarse.empty()) return answer;
    Grid<float> start(coarse.size(), member.decoder.latents);
    for (int i = 0; i < start.rows; ++i) start.set(i, member.latents_of(attention.picked[coarse[i]][0]));
    const Modes modes = member.find_modes(x.take(coarse), start, 3, false);
    const Rows refined = member.expectations(modes.outputs, wanted.take(coarse));
    for (int i = 0; i < start.rows; ++i) {
      const int r = coarse[i];
      move_towards(answer.means[r], refined[i], attention.refinement(r));
      answer.evidence[r] = std::max(modes.log_evidence(i), answer.evidence[r]);
    }
    return answer;
  }

  // Its evidence is the log-likelihood at the mode.
  Answer from_encoder(const Member& member, const Mlp& encoder, const Grid<float>& x,
                      const Flags& wanted) const {
    const Modes modes = member.find_modes(x, run_mlp(ops_, encoder, encoder_inputs(x)), 2, false);
    Answer answer{member.expectations(modes.outputs, wanted),
                  {modes.log_lik.cells.begin(), modes.log_lik.cells.end()}};
    if (!entries_) return answer;
    const Attention attention = member.attend(x, &wanted, Grid<float>(x.rows, 0), entries_);
    Rows means = means_of(member, attention);
    for (int r = 0; r < x.rows; ++r) move_towards(means[r], answer.means[r], attention.refinement(r));
    return {std::move(means), std::move(answer.evidence)};
  }

  // The numbers, the classes' indicators, and which numbers are missing.
  Grid<float> encoder_inputs(const Grid<float>& x) const {
    constexpr float kBeyond = 0.5f;
    const int numeric = columns_.numeric, width = columns_.width();
    Grid<float> inputs(x.rows, width + numeric);
    for (int r = 0; r < x.rows; ++r)
      for (int c = 0; c < x.width; ++c) {
        const float y = x[r][c];
        if (c >= numeric && y >= 0 && y < columns_.size_of(c)) inputs[r][columns_.starts[c] + int(y)] = 1;
        if (c >= numeric) continue;
        inputs[r][c] =
            is_gap(y) ? 0
                      : float(clamp(y, columns_.limits[c] - kBeyond, columns_.limits[numeric + c] + kBeyond));
        inputs[r][width + c] = is_gap(y);
      }
    return inputs;
  }

  Rows means_of(const Member& member, const Attention& attention) const {
    Rows means(attention.mean.rows, columns_.width());
    for (int r = 0; r < means.rows; ++r)
      for (int i = 0; i < means.width; ++i) means[r][i] = member.in_user_units(i, attention.mean[r][i]);
    return means;
  }

  void move_towards(double* means, const double* others, double weight) const {
    for (int i = 0; i < columns_.width(); ++i) means[i] = lerp(means[i], others[i], weight);
  }

  // Members count alike, but for one that explains a row far worse than the best. The evidence is the least.
  Answer average(std::vector<Answer>& answers) const {
    constexpr double kFarWorse = 8;
    if (answers.size() == 1) return std::move(answers[0]);
    Answer all{Rows(answers[0].means.rows, columns_.width()), answers[0].evidence};
    for (int r = 0; r < all.means.rows; ++r) {
      double best = -kInf, total = 0, *const means = all.means[r];
      for (const Answer& each : answers) best = std::max(each.evidence[r], best);
      // About the centre, so that a constant column stays exact.
      const auto centre = [&](int i) { return i < columns_.numeric ? columns_.centre[i] : 0; };
      for (const Answer& each : answers) {
        const double weight = std::exp(std::min(each.evidence[r] - best + kFarWorse, 0.0));
        for (int i = 0; i < all.means.width; ++i) means[i] += weight * (each.means[r][i] - centre(i));
        total += weight;
        all.evidence[r] = std::min(each.evidence[r], all.evidence[r]);
      }
      for (int i = 0; i < all.means.width; ++i) means[i] = centre(i) + means[i] / total;
    }
    return all;
  }

  // An entry for each needed case of the `used` rows and the member's `own` draws, in order of draw.
  std::vector<Case> pick(const Member& member, const Grid<float>& x, const Draws& draws, const Flags& needed,
                         const Places& used, const Places& own) const {
    const Draws part = draws.of_rows(used);
    Grid<float> chances(used.size(), own.size(), -1), refines(used.size(), own.size());
    for (int j = 0; j < chances.width; ++j) {
      const Grid<float> noise = ops_.normals(draws.keys[own[j]].picks, part.positions, 2);
      for (int i = 0; i < chances.rows; ++i)
        if (needed[used[i]][own[j]])
          chances[i][j] = uniform_of(noise[i][0]), refines[i][j] = uniform_of(noise[i][1]);
    }
    const Attention attention = member.attend(x.take(used), nullptr, chances, member.entries);
    std::vector<Case> cases;
    for (int j = 0; j < chances.width; ++j)
      for (int i = 0; i < chances.rows; ++i)
        if (chances[i][j] >= 0)
          cases.push_back({used[i], own[j], attention.picked[i][j], refines[i][j] < attention.refinement(i)});
    return cases;
  }

  // [cases, size] each from its own draw's stream. The cases of a draw lie together.
  Grid<float> noise_for(const std::vector<Case>& cases, const Draws& draws, uint64_t DrawKeys::* key,
                        int size) const {
    Grid<float> result(cases.size(), size);
    for (size_t first = 0, stop = 0; first < cases.size(); first = stop) {
      std::vector<int64_t> positions;
      for (; stop < cases.size() && cases[stop].draw == cases[first].draw; ++stop)
        positions.push_back(draws.positions[cases[stop].row]);
      ops_(&Kernels::standard_normals, {draws.keys[cases[first].draw].*key, positions.data(),
                                        int64_t(stop - first), size, result[first]});
    }
    return result;
  }

  // Draws the latents anew about the mode that a pick leads to. A row's draws pick only a few entries, and
  // each of those is optimised once.
  void refine(const Member& member, const Grid<float>& x, const Draws& draws, const std::vector<Case>& cases,
              Grid<float>& z) const {
    const Places refined = places_where(z.rows, [&](int i) { return cases[i].is_refined; });
    if (refined.empty()) return;
    std::vector<Case> own;
    std::vector<int64_t> pairs;
    const auto pair_of = [&](const Case& each) { return int64_t(each.row) * member.entries + each.entry; };
    for (const int i : refined) own.push_back(cases[i]), pairs.push_back(pair_of(cases[i]));
    std::sort(pairs.begin(), pairs.end());
    pairs.erase(std::unique(pairs.begin(), pairs.end()), pairs.end());
    const int size = z.width;
    Grid<float> rows(pairs.size(), x.width), start(pairs.size(), size);
    for (int i = 0; i < rows.rows; ++i)
      rows.set(i, x[pairs[i] / member.entries]), start.set(i, member.latents_of(pairs[i] % member.entries));
    const Modes modes = member.find_modes(rows, start, 3, true);

    const Grid<float> noise = noise_for(own, draws, &DrawKeys::refine, 1 + kSamples * size);
    Grid<float> samples(own.size(), kSamples * size), log_ratio(own.size(), kSamples), log_lik = log_ratio;
    rows = Grid<float>(own.size(), x.width);
    for (int i = 0; i < samples.rows; ++i) {
      const int64_t mode = std::lower_bound(pairs.begin(), pairs.end(), pair_of(own[i])) - pairs.begin();
      sample_about(modes.z[mode], modes.root[mode], noise[i] + 1, size, samples[i], log_ratio[i]);
      rows.set(i, x[own[i].row]);
    }
    ops_(&Kernels::decode, {member.decoder, samples[0], rows[0], log_lik[0], samples.rows, kSamples});
    for (int i = 0; i < samples.rows; ++i) {
      float* const weights = log_ratio[i];
      for (int k = 0; k < kSamples; ++k) weights[k] += log_lik[i][k];
      const float top = *std::max_element(weights, weights + kSamples);
      for (int k = 0; k < kSamples; ++k) weights[k] = std::exp(weights[k] - top);
      z.set(refined[i], samples[i] + choose(weights, kSamples, ndtr(noise[i][0])) * size);
    }
  }

  // mode + inverse(root') eps, and the log of the prior over that normal, but for a constant.
  static void sample_about(const float* mode, const float* root, const float* eps, int size, float* samples,
                           float* log_ratio) {
    thread_local std::vector<float> offsets;  // [latents, samples]
    offsets.resize(size * kSamples);
    for (int i = size - 1; i >= 0; --i) {
      float rest[kSamples];
      for (int k = 0; k < kSamples; ++k) rest[k] = eps[k * size + i];
      for (int k = 0; k < kSamples; ++k) log_ratio[k] += 0.5f * rest[k] * rest[k];
      for (int j = i + 1; j < size; ++j)
        for (int k = 0; k < kSamples; ++k) rest[k] -= root[j * size + i] * offsets[j * kSamples + k];
      for (int k = 0; k < kSamples; ++k) offsets[i * kSamples + k] = rest[k] /= root[i * size + i];
      for (int k = 0; k < kSamples; ++k) log_ratio[k] -= 0.5f * (mode[i] + rest[k]) * (mode[i] + rest[k]);
      for (int k = 0; k < kSamples; ++k) samples[k * size + i] = mode[i] + rest[k];
    }
  }

  // The first at which the running share of the weights reaches `chance`.
  template <class T>
  static int choose(const T* weights, int count, double chance) {
    double left = chance * std::accumulate(weights, weights + count, 0.0);
    int chosen = 0;
    while (chosen < count - 1 && (left -= weights[chosen]) > 0) ++chosen;
    return chosen;
  }

  void draw_cells(const Member& member, const Grid<float>& outputs, const Draws& draws,
                  const std::vector<Case>& picked, Rows& cases) const {
    const Grid<float> eps = noise_for(picked, draws, &DrawKeys::cells, columns_.count);
    std::vector<double> chances(columns_.width());
    for (int i = 0; i < outputs.rows; ++i) {
      double* const row = cases[picked[i].row * draws.count() + picked[i].draw];
      for (int c = 0; c < columns_.count; ++c) {
        if (!is_gap(row[c]) || columns_.is_key[c]) continue;
        if (c >= columns_.numeric) {
          member.probabilities(outputs[i], c, chances.data());
          const double* const own = &chances[columns_.starts[c]];
          row[c] = choose(own, columns_.size_of(c), ndtr(eps[i][c])) + 0 * own[0];
        } else if (member.decoder.noise == Noise::kFixed) {
          row[c] = columns_.with_residual(c, outputs[i][c], eps[i][c]);
        } else {
          row[c] = columns_.decode(c, outputs[i][c] + member.std_of(outputs[i], c) * eps[i][c]);
        }
      }
    }
  }

  const Columns& columns_;
  const Ops ops_;
  std::deque<Member> members_;
  std::vector<Mlp> encoders_;  // of amortised inference, for the members that take part
  int entries_ = 0;
  double least_cells_ = 0, least_fit_ = 0;
};

}  // namespace vadfast::engine
