// A group-by's table. The reference is vadfast/lookups/levels.py. A level's numbers lie together here.
#pragma once

#include "engine/basics.h"

namespace vadfast::engine {

// Of some values, as `hash_sources` gives it, but unsigned and in the same order. It is false if one is a
// gap.
template <class Value>
bool hash_values(int count, Value value_of, uint64_t& hash) {
  hash = 0;
  for (int i = 0; i < count; ++i) {
    const double value = value_of(i) + 0.0;  // -0 + 0 is 0
    if (is_gap(value)) return false;
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    for (const uint64_t odd : {0xBF58476D1CE4E5B9u, 0x94D049BB133111EBu})
      hash ^= bits, hash = (hash ^ hash >> 31) * odd;
  }
  hash ^= uint64_t(1) << 63;
  return true;
}

// Finds a hash among rising ones, from its leading bits.
class HashIndex {
 public:
  HashIndex() = default;

  explicit HashIndex(std::vector<uint64_t> hashes) : hashes_(std::move(hashes)) {
    while (size_t(4) << (64 - shift_) <= hashes_.size()) --shift_;
    starts_.resize((size_t(1) << (64 - shift_)) + 1);
    for (const uint64_t hash : hashes_) ++starts_[(hash >> shift_) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  // A search waits for two reads. This asks for the first of them, or for the second.
  void prefetch(uint64_t hash, bool second) const {
    const uint32_t* const start = &starts_[hash >> shift_];
    second ? __builtin_prefetch(hashes_.data() + *start) : __builtin_prefetch(start);
  }

  // The places that have it.
  Range find(uint64_t hash) const {
    const uint64_t *const all = hashes_.data(), bucket = hash >> shift_;
    const auto [first, stop] = std::equal_range(all + starts_[bucket], all + starts_[bucket + 1], hash);
    return {first - all, stop - all};
  }

 private:
  std::vector<uint64_t> hashes_;
  std::vector<uint32_t> starts_;
  int shift_ = 63;
};

struct Levels {
  const Span<int64_t> sources, targets, inputs, classes;
  const Span<uint8_t> is_class;
  const Span<double> units, limits, slopes;
  const Floats cells, values, counts, variances, centres;  // [levels, sources or targets or inputs]
  const int64_t size;
  std::vector<double> typical;  // [targets] the mean variance

  explicit Levels(const Record& r)
      : sources(r.array<int64_t>("sources")),
        targets(r.array<int64_t>("targets")),
        inputs(r.array<int64_t>("inputs")),
        classes(r.array<int64_t>("classes")),
        is_class(r.array<uint8_t>("is_class")),
        units(r.array<double>("units")),
        limits(r.array<double>("limits")),
        slopes(r.array<double>("slopes")),
        cells(r.floats("cells")),
        values(r.floats("values")),
        counts(r.floats("counts")),
        variances(r.floats("variances")),
        centres(r.floats("centres")),
        size(r["counts"].size / targets.size),
        typical(targets.size),
        totals_(targets.size) {
    for_each_cell(
        [&](int t, int64_t at) { totals_[t] += counts[at], typical[t] += counts[at] * variances[at]; });
    for (int t = 0; t < targets.size; ++t) typical[t] /= total(t);
  }

  // visit(target, place in [levels, targets])
  template <class Visit>
  void for_each_cell(Visit visit) const {
    for (int64_t level = 0, at = 0; level < size; ++level)
      for (int t = 0; t < targets.size; ++t, ++at) visit(t, at);
  }

  double total(int target) const { return std::max(totals_[target], 1.0); }

  // What a new cell's is expected to be, in the terms of the `variances`.
  double error(int target, int64_t at) const {
    const double count = counts[at], inverse = 1 / std::max(count, 1.0);
    return (count * variances[at] + typical[target]) * inverse * (1 + inverse);
  }

  // [inputs] of a row from a level's centre. A gap in either counts as 0.
  void distances(const double* row, int64_t level, std::vector<double>& result) const {
    result.resize(inputs.size);
    for (int i = 0; i < inputs.size; ++i) {
      const double cell = row[inputs[i]], input = classes[i] < 0 || is_gap(cell) ? cell : cell == classes[i];
      const double distance = clamp(input - centres[level * inputs.size + i], -limits[i], limits[i]);
      result[i] = is_gap(distance) ? 0 : distance;
    }
  }

  double shift(int target, const std::vector<double>& distances) const {
    return std::inner_product(distances.begin(), distances.end(), slopes.data + target * inputs.size, 0.0);
  }

 private:
  std::vector<double> totals_;  // [targets] of the counts
};

}  // namespace vadfast::engine
