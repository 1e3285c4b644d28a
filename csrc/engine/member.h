// One member of the latent model: its decoder, its bank, and the search for a row's mode.
// The reference is in vadfast/model/member.py and likelihoods.py, and vadfast/inference/laplace.py.
#pragma once

#include "engine/columns.h"

namespace vadfast::engine {

inline Mlp read_mlp(const Record& r) {
  const Span<int32_t> hidden = r.array<int32_t>("hidden"), classes = r.array<int32_t>("classes");
  const Span<float> floor = r.array<float>("floor");
  const std::string& noise = r["noise"].text;
  return {const_cast<float*>(r.array<float>("weights").data),  // which only training writes to
          floor.data,
          r.array<float>("limits").data,
          hidden.data,
          classes.data,
          int(hidden.size),
          r.whole("latents"),
          int(floor.size),
          int(classes.size),
          std::accumulate(classes.begin(), classes.end(), 0),
          r["activation"].text == "silu",
          bool(r.whole("skip")),
          noise == "cell"     ? Noise::kCell
          : noise == "column" ? Noise::kColumn
                              : Noise::kFixed};
}

inline Grid<float> run_mlp(Ops ops, const Mlp& mlp, const Grid<float>& z) {
  Grid<float> outputs(z.rows, (mlp.noise == Noise::kCell ? 2 : 1) * mlp.columns + mlp.logits);
  ops(&Kernels::decode, {mlp, z[0], nullptr, outputs[0], z.rows, 1});
  return outputs;
}

struct Attention {
  Grid<float> mean;
  std::vector<float> log_mass, concentration;
  Grid<int64_t> picked;

  // The weight of optimised latents against the bank, as in vadfast/model/bank.py.
  double refinement(int row) const {
    const double share = concentration[row] / (concentration[row] + 0.1), low = 0.25, high = 1 / 1.1;
    return log_mass[row] > -kInf ? clamp((share - low) / (high - low), 0, 1) : 1;
  }
};

struct Modes {
  Grid<float> z, outputs, root, log_lik, left, log_det;  // the last three have one column

  double log_evidence(int row) const {
    return log_lik[row][0] -
           0.5 * (std::inner_product(z[row], z[row] + z.width, z[row], 0.0) + log_det[row][0]);
  }
};

class Member {
 public:
  const Mlp decoder;
  const int entries;

  Member(const Record& r, const Columns& columns, Ops ops)
      : decoder(read_mlp(r["decoder"])),
        entries(int(r.array<float>("log_weight").size)),
        columns_(columns),
        ops_(ops),
        z_(r.array<float>("z")),
        raw_stds_(r["decoder"].array<float>("weights").end() -
                  (decoder.noise == Noise::kColumn) * columns.numeric) {
    for (int c = 0; c < columns.count; ++c) {
      const auto is_mass = [&](int side) {
        return std::isfinite(columns.limits[side * columns.numeric + c]);
      };
      first_feature_.push_back(features_);
      features_ += c >= columns.numeric ? columns.size_of(c) : 3 + 2 * (is_mass(0) || is_mass(1));
    }
    ++features_;  // for the entry's weight
    pack(r.array<float>("log_weight"));
  }

  const float* latents_of(int64_t entry) const { return z_.data + entry * decoder.latents; }

  Grid<float> run(const Grid<float>& z) const { return run_mlp(ops_, decoder, z); }

  float std_of(const float* outputs, int c) const {
    if (decoder.noise == Noise::kFixed) return 1;
    const float raw = decoder.noise == Noise::kCell ? outputs[columns_.width() + c] : raw_stds_[c];
    return decoder.floor[c] + std::exp(std::min(raw, 20.0f));
  }

  // Those of column c, into their places in an expectation.
  void probabilities(const float* outputs, int c, double* expectation) const {
    const int first = columns_.starts[c], stop = columns_.starts[c + 1];
    const float top = *std::max_element(outputs + first, outputs + stop);
    double total = 0;
    for (int i = first; i < stop; ++i) total += expectation[i] = std::exp(outputs[i] - top);
    for (int i = first; i < stop; ++i) expectation[i] /= total;
  }

  // [rows, width] from the decoder's `outputs`. They hold only in the `wanted` columns.
  Rows expectations(const Grid<float>& outputs, const Flags& wanted) const {
    const int numeric = columns_.numeric;
    Grid<float> mean(outputs.rows, numeric), stds(outputs.rows, numeric, 1), ratio(outputs.rows, numeric);
    for (int r = 0; r < outputs.rows; ++r)
      for (int c = 0; c < numeric; ++c)
        if (wanted[r][c]) mean[r][c] = outputs[r][c], stds[r][c] = std_of(outputs[r], c);
    ops_(&Kernels::curve_means, {columns_.curves.data, mean[0], stds[0], ratio[0], outputs.rows, numeric});
    Rows result(outputs.rows, columns_.width());
    for (int r = 0; r < outputs.rows; ++r)
      for (int c = 0; c < columns_.count; ++c) {
        if (!wanted[r][c]) continue;
        if (c >= numeric)
          probabilities(outputs[r], c, result[r]);
        else if (decoder.noise == Noise::kFixed)
          result[r][c] = columns_.inverse(c, outputs[r][c]);
        else
          result[r][c] = clamp(columns_.centre[c] + ratio[r][c] * columns_.scale[c], columns_.curve_ends[c]);
      }
    return result;
  }

  // Over the first so many entries. With `wanted` [rows, columns], it also averages those columns.
  Attention attend(const Grid<float>& x, const Flags* wanted, const Grid<float>& uniforms, int count) const {
    const int width = wanted ? columns_.width() : 0;
    Attention result{
        {x.rows, width}, std::vector<float>(x.rows), std::vector<float>(x.rows), {x.rows, uniforms.width}};
    const Grid<float> queries = queries_of(x);
    Flags places(x.rows, width);
    for (int r = 0; r < x.rows && wanted; ++r)
      for (int c = 0; c < columns_.count; ++c)
        std::fill_n(places[r] + columns_.starts[c], columns_.size_of(c), (*wanted)[r][c]);
    ops_(&Kernels::packed_attention,
         {queries[0], keys_.data(), values_.data(), nullptr, nullptr, uniforms[0], result.mean[0],
          result.log_mass.data(), result.concentration.data(), result.picked[0], x.rows,
          std::min(count, entries), features_, width, uniforms.width, places[0]});
    return result;
  }

  // An average of the bank's values, as an expectation.
  double in_user_units(int place, float value) const {
    return place < columns_.numeric ? columns_.centre[place] + unit_of(place) * value : value;
  }

  // Each row takes rounds of `steps` until it has converged.
  Modes find_modes(const Grid<float>& x, const Grid<float>& start, int steps, bool root) const {
    constexpr int kMostRounds = 8;
    constexpr float kConverged = 0.5f;
    Modes modes = take_round(x, start, steps, root);
    for (int round = 1; round < kMostRounds; ++round) {
      const Places rows = places_where(x.rows, [&](int r) { return modes.left[r][0] > kConverged; });
      if (rows.empty()) break;
      const Modes part = take_round(x.take(rows), modes.z.take(rows), steps, root);
      for (auto field :
           {&Modes::z, &Modes::outputs, &Modes::root, &Modes::log_lik, &Modes::left, &Modes::log_det})
        (modes.*field).put(rows, part.*field);
    }
    return modes;
  }

 private:
  double unit_of(int c) const { return columns_.scale[c] / columns_.gain[c]; }

  Modes take_round(const Grid<float>& x, const Grid<float>& start, int steps, bool root) const {
    const int rows = x.rows, size = decoder.latents;
    const int outputs = columns_.width() + (decoder.noise == Noise::kCell) * columns_.numeric;
    Modes m{{rows, size}, {rows, outputs}, {rows, root * size * size}, {rows, 1}, {rows, 1}, {rows, 1}};
    ops_(&Kernels::gauss_newton, {decoder, x[0], start[0], m.z[0], m.outputs[0], m.log_lik[0], m.left[0],
                                  m.log_det[0], root ? m.root[0] : nullptr, rows, steps});
    return m;
  }

  // A query's product with an entry's key is the row's log-likelihood there, plus the entry's log weight.
  Grid<float> queries_of(const Grid<float>& x) const {
    Grid<float> queries(x.rows, features_);
    for (int r = 0; r < x.rows; ++r) {
      for (int c = 0; c < columns_.count; ++c) {
        float* const own = queries[r] + first_feature_[c];
        const float y = x[r][c];
        if (c >= columns_.numeric && y >= 0 && y < columns_.size_of(c)) own[int(y)] = 1;
        if (c >= columns_.numeric || is_gap(y)) continue;
        if (std::isfinite(y))
          own[0] = y * y, own[1] = y, own[2] = 1;
        else if (std::isfinite(columns_.limits[(y > 0) * columns_.numeric + c]))
          own[3 + (y > 0)] = 1;
      }
      queries[r][features_ - 1] = 1;
    }
    return queries;
  }

  void set_key(const float* outputs, const double* expectation, float* key) const {
    for (int c = 0; c < columns_.numeric; ++c) {
      float* const own = key + first_feature_[c];
      const float mean = outputs[c], spread = std_of(outputs, c), precision = 1 / (spread * spread);
      own[0] = -0.5f * precision, own[1] = precision * mean;
      own[2] = -0.5f * precision * mean * mean - std::log(spread);
      const float low = columns_.limits[c], high = columns_.limits[columns_.numeric + c];
      if (std::isfinite(low)) own[3] = float(log_ndtr((low - mean) / spread));
      if (std::isfinite(high)) own[4] = float(log_ndtr((mean - high) / spread));
    }
    for (int c = columns_.numeric; c < columns_.count; ++c) {
      const float* const logits = outputs + columns_.starts[c];
      const int64_t top = std::max_element(logits, logits + columns_.size_of(c)) - logits;
      const float normaliser = logits[top] - float(std::log(expectation[columns_.starts[c] + top]));
      for (int i = 0; i < columns_.size_of(c); ++i) key[first_feature_[c] + i] = logits[i] - normaliser;
    }
  }

  // Decodes the bank, a part at a time. Its values are standardised, so that float32 holds them.
  void pack(Span<float> log_weight) {
    const int64_t padded = (entries + kMostBankChunk - 1) / kMostBankChunk * kMostBankChunk,
                  width = columns_.width();
    keys_.resize(padded * features_ + kAlignment), values_.resize(padded * width + kAlignment);
    for (int64_t first = 0; first < entries; first += kMostBankChunk) {
      const int count = int(std::min<int64_t>(kMostBankChunk, entries - first));
      Grid<float> z(count, decoder.latents), keys(count, features_), values(count, width);
      std::copy_n(latents_of(first), z.cells.size(), z[0]);
      const Grid<float> outputs = run(z);
      const Rows means = expectations(outputs, Flags(count, columns_.count, 1));
      for (int e = 0; e < count; ++e) {
        set_key(outputs[e], means[e], keys[e]);
        keys[e][features_ - 1] = log_weight[first + e];
        for (int i = 0; i < width; ++i) {
          const double value =
              i < columns_.numeric ? (means[e][i] - columns_.centre[i]) / unit_of(i) : means[e][i];
          values[e][i] = std::isfinite(value) ? float(value) : 0;
        }
      }
      ops_(&Kernels::pack_bank, {keys[0], keys_.data() + first * features_, count, features_});
      ops_(&Kernels::pack_bank, {values[0], values_.data() + first * width, count, int(width)});
    }
  }

  // A load that straddles two cache lines takes twice as long.
  static constexpr int kAlignment = 16;
  struct Aligned : std::vector<float> {
    float* data() const {
      return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(vector::data()) + 63) / 64 * 64);
    }
  };

  const Columns& columns_;
  const Ops ops_;
  const Span<float> z_;
  const float* const raw_stds_;  // with Noise::kColumn
  Places first_feature_;         // of each column in a query
  int features_ = 0;
  Aligned keys_, values_;
};

}  // namespace vadfast::engine
