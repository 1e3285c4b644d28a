// Problems for the ops that only the engine calls.
#pragma once

#include "harness.h"

namespace vadfast {

inline int rounded_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

struct PackedBank {
  int rows, entries, features, width;
};

const PackedBank kPackedBanks[] = {{1, 1, 1, 1}, {9, 127, 3, 4}, {65, 129, 9, 17}};

inline void packed_attention(const PackedBank& s, Run& run) {
  Random random;
  const auto packed = [&](int width) {
    const Floats table = random.floats(s.entries * width);
    Floats result(rounded_up(s.entries, kMostBankChunk) * width);
    run.call(&Kernels::pack_bank, {table.data(), result.data(), s.entries, width});
    return result;
  };
  const Floats queries = random.floats(s.rows * s.features), keys = packed(s.features);
  const Floats values = packed(s.width);
  std::vector<uint8_t> wanted(s.rows * s.width);
  for (uint8_t& flag : wanted) flag = !random.below(3);
  Floats mean = blank(wanted.size()), log_mass = blank(s.rows), concentration = blank(s.rows);
  run.call(&Kernels::packed_attention, {queries.data(), keys.data(), values.data(), nullptr, nullptr, nullptr,
                                        mean.data(), log_mass.data(), concentration.data(), nullptr, s.rows,
                                        s.entries, s.features, s.width, 0, wanted.data()});
  for (size_t i = 0; i < mean.size(); ++i)
    require(wanted[i] == (mean[i] != 0), "just the wanted means are set");
  run.keep(mean, log_mass, concentration);
}

// Up to four panels of 32 cells go through a tree side by side.
struct Corrections {
  int cells, trees, keys;
  bool has_rest;  // a network, and slopes that mend
};

const Corrections kCorrections[] = {
    {1, 0, 0, true}, {31, 1, 1, false}, {129, 3, 2, true}, {257, 2, 0, false}};

inline void correct(const Corrections& s, Run& run) {
  constexpr int kNetworkSize = (2 * kInputs + 36) * 32 + 2, kTerms = 15 + kInputs;
  constexpr uint32_t kHalf = 0x3800, kTwice = 0x10001;  // 0.5 in half precision
  Random random;
  const int stride = rounded_up(s.cells, kMostPanelRows);
  const Floats means = random.floats(kInputs * stride), stds = random.floats(kInputs * stride, 0, 1);
  const Floats network = random.floats(s.has_rest * kNetworkSize, -0.25f, 0.25f);
  const Floats slopes = random.floats(s.keys * kInputs), mending = random.floats(s.has_rest * 2 * kTerms);
  std::vector<Tree> trees(s.trees);
  for (Tree& tree : trees) {
    for (uint32_t& threshold : tree.thresholds) threshold = random.below(kHalf) * kTwice;
    for (uint32_t& leaf : tree.leaves) leaf = (kHalf + random.below(1024)) * kTwice;
    for (uint8_t& input : tree.inputs) input = uint8_t(random.below(2 * kInputs));
  }
  Floats shifts = blank(s.has_rest * stride), log_factors = shifts, sums = blank(stride);
  Floats lines = blank(s.keys * stride), mended = blank(s.has_rest * 2 * stride);
  std::vector<int32_t> inputs(kInputs * stride);
  run.call(&Kernels::correct, {means.data(), stds.data(), s.cells, stride, network.data(), trees.data(),
                               s.trees, slopes.data(), kInputs, s.keys, mending.data(), shifts.data(),
                               log_factors.data(), sums.data(), lines.data(), mended.data(), inputs.data()});
  for (const Floats& each : {shifts, log_factors, sums, lines, mended, Floats(inputs.begin(), inputs.end())})
    for (auto line = each.begin(); line != each.end(); line += stride) run.keep(Floats(line, line + s.cells));
}

struct Normals {
  int count, size;
};

const Normals kNormals[] = {{1, 1}, {7, 4}, {33, 9}};

inline void standard_normals(const Normals& s, Run& run) {
  std::vector<int64_t> rows(s.count);
  for (int i = 0; i < s.count; ++i) rows[i] = int64_t(i) << i;
  Floats result = blank(s.count * s.size);
  run.call(&Kernels::standard_normals, {7, rows.data(), s.count, s.size, result.data()});
  run.keep(result);
}

}  // namespace vadfast
