// A softmax over the bank's entries, streamed a chunk at a time, so that rows x entries is never stored.
// A vector's lanes are entries. So a row pays only for its features that are not 0 and for the values that
// it wants, and one row costs no more alone than in a batch.
#pragma once

#include "cpu/panel.h"

namespace vadfast {
namespace {

constexpr int kBankVectors = 8, kBankChunk = kBankVectors * kLanes;
constexpr int kBankRows = 64;                            // that share one pass over the keys
constexpr int kBankFeatures = 20480 / (4 * kBankChunk);  // whose keys stay in L1 for those rows
constexpr float kNoScore = -0x1p126f;
constexpr float kFarBehind = -24.0f;  // nats; an entry so far behind the best has no weight

inline int64_t chunks_of(int64_t entries) { return (entries + kBankChunk - 1) / kBankChunk; }

// From [entries, width] to [chunks, width, kBankChunk], for some of the chunks. `packed` starts as zeros.
void pack_chunks(const float* table, int64_t entries, int width, Range chunks, float* packed) {
  for (int64_t entry = chunks.begin * kBankChunk; entry < least(entries, chunks.end * kBankChunk); ++entry) {
    float* const to = packed + entry / kBankChunk * width * kBankChunk + entry % kBankChunk;
    for (int f = 0; f < width; ++f) to[f * kBankChunk] = table[entry * width + f];
  }
}

void pack_bank(const PackBankArgs& a, Worker& worker) {
  pack_chunks(a.table, a.entries, a.width, worker.share(chunks_of(a.entries), 1), a.packed);
}

template <int Run = kLanes / 2>
VAD_VECTOR float largest_lane(Vec v) {
  if constexpr (Run == 0)
    return v[0];
  else
    return largest_lane<Run / 2>(larger(v, shuffle<PairRuns<Run, 1>>(v, v)));
}

class BankTile {
 public:
  BankTile(const BankArgs& a, Worker& worker) : a_(a), chunks_(chunks_of(a.entries)) {
    const int64_t rows = least(kBankRows, a.rows);
    Term* const terms = allocate<Term>(worker, rows * (a.features + 1));
    int* const wanted = allocate<int>(worker, rows * a.width);
    Vec* const sums = allocate<Vec>(worker, rows * a.width);
    Past* const history = allocate<Past>(worker, a.picks ? rows * chunks_ : 0);
    rows_ = allocate<Row>(worker, rows);
    for (int64_t r = 0; r < rows; ++r) {
      rows_[r].terms = terms + r * (a.features + 1);
      rows_[r].wanted = wanted + r * a.width;
      rows_[r].sums = sums + r * a.width;
      rows_[r].history = a.picks ? history + r * chunks_ : nullptr;
    }
  }

  void run(int64_t first) {
    const int count = int(least(kBankRows, a_.rows - first));
    for (int r = 0; r < count; ++r) begin(rows_[r], first + r);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (int start = 0; start < a_.features; start += kBankFeatures)
        for (int r = 0; r < count; ++r) score(rows_[r], chunk, start, start + kBankFeatures);
      for (int r = 0; r < count; ++r) {
        if (chunk + 1 < chunks_) prefetch(a_.keys, a_.features, chunk + 1, r, count);
        if (chunk + 1 < chunks_) prefetch(a_.values, a_.width, chunk + 1, r, count);
        add_chunk(rows_[r], chunk);
      }
    }
    for (int r = 0; r < count; ++r) finish(rows_[r]);
  }

 private:
  struct Term {
    int offset;  // of its feature in a chunk of keys
    float value;
  };

  struct Past {
    float top, mass;  // after a chunk
  };

  struct Row {
    Vec scores[kBankVectors];  // of the chunk in hand, and then their weights
    Vec mass, square;          // the sums of w and w², with w = exp(score - top)
    float top;
    int width;  // of the values that it wants
    int64_t index;
    Term *terms, *next;
    int* wanted;
    Vec* sums;
    Past* history;
  };

  // Row r's share of a chunk. The processor cannot foresee reads that skip features.
  static void prefetch(const float* table, int width, int64_t chunk, int r, int rows) {
    constexpr int kLine = 16, kMostLines = 32;
    const int64_t lines = int64_t(width) * kBankChunk / kLine,
                  share = least((lines + rows - 1) / rows, kMostLines);
    for (int64_t line = r * share; line < least(lines, (r + 1) * share); ++line)
      __builtin_prefetch(table + (chunk * lines + line) * kLine, 0, 2);
  }

  void begin(Row& row, int64_t index) const {
    row.index = index, row.top = kNoScore, row.mass = row.square = Vec{}, row.width = 0;
    Term* term = row.terms;
    for (int f = 0; f < a_.features; ++f) {
      *term = {f * kBankChunk, a_.queries[index * a_.features + f]};
      term += term->value != 0;
    }
    *term = {INT32_MAX, 0};
    for (int v = 0; v < a_.width; ++v) {
      row.sums[v] = Vec{};
      row.wanted[row.width] = v;
      row.width += !a_.wanted || a_.wanted[index * a_.width + v];
    }
  }

  // Adds the features from `start` to `stop` to the row's scores.
  void score(Row& row, int64_t chunk, int start, int stop) const {
    const float* const keys = a_.keys + chunk * a_.features * kBankChunk;
    Vec sums[kBankVectors];
    VAD_UNROLL for (int i = 0; i < kBankVectors; ++i) sums[i] = start ? row.scores[i] : Vec{};
    Term* term = start ? row.next : row.terms;
    for (const int end = stop * kBankChunk; term->offset < end; ++term) {
      const float* const own = keys + term->offset;
      const Vec value = splat(term->value);
      VAD_UNROLL for (int i = 0; i < kBankVectors; ++i) sums[i] += value * load(own + i * kLanes);
    }
    row.next = term;
    VAD_UNROLL for (int i = 0; i < kBankVectors; ++i) row.scores[i] = sums[i];
  }

  // Takes the score from the entries that are closed to the row, or past the last. Returns the best left.
  float best_open(Row& row, int64_t chunk) const {
    const int64_t first = chunk * kBankChunk, size = least(kBankChunk, a_.entries - first);
    float* const scores = reinterpret_cast<float*>(row.scores);
    for (int64_t e = size; e < kBankChunk; ++e) scores[e] = 2 * kNoScore;
    if (a_.query_tags) {
      const int32_t tag = a_.query_tags[row.index], *const tags = a_.entry_tags + first;
      for (int64_t e = 0; e < size; ++e) scores[e] = tags[e] == tag ? 2 * kNoScore : scores[e];
    }
    Vec best = row.scores[0];
    VAD_UNROLL for (int i = 1; i < kBankVectors; ++i) best = larger(best, row.scores[i]);
    return largest_lane(best);
  }

  void add_chunk(Row& row, int64_t chunk) const {
    const float best = best_open(row, chunk);
    if (best > row.top) {
      const Vec keep = weight_of(splat(row.top - best));
      for (int v = 0; v < row.width; ++v) row.sums[v] *= keep;
      row.mass *= keep, row.square *= keep * keep, row.top = best;
    }
    if (!(best - row.top < kFarBehind)) add_weights(row, chunk);
    if (a_.picks) row.history[chunk] = {row.top, sum_lanes(row.mass)};
  }

  void add_weights(Row& row, int64_t chunk) const {
    Vec weights[kBankVectors], mass{}, square{};
    VAD_UNROLL for (int i = 0; i < kBankVectors; ++i) {
      weights[i] = weight_of(row.scores[i] - row.top);
      mass += weights[i];
      square += weights[i] * weights[i];
    }
    row.mass += mass, row.square += square;
    for (int v = 0; v < row.width; ++v) {
      const float* const values = a_.values + (chunk * a_.width + row.wanted[v]) * kBankChunk;
      Vec sums[2] = {row.sums[v], Vec{}};
      VAD_UNROLL for (int i = 0; i < kBankVectors; ++i) sums[i & 1] += weights[i] * load(values + i * kLanes);
      row.sums[v] = sums[0] + sums[1];
    }
  }

  // exp(x) for x <= 0, to five digits.
  static Vec weight_of(Vec x) {
    const Vec power = x * 1.44269504f, rounded = power + kRound, r = power - (rounded - kRound);
    const Vec series =
        1.0f + r * (0.693121985f + r * (0.240237186f + r * (0.0559169775f + r * 0.00960040924f)));
    return x < kFarBehind ? Vec{} : series * Vec((UVec(rounded) << 23) + 0x3F800000u);
  }

  void finish(Row& row) const {
    const float mass = sum_lanes(row.mass), inverse = mass == 0 ? 0 : 1 / mass;
    float* const mean = a_.mean + row.index * a_.width;
    for (int v = 0; v < a_.width; ++v) mean[v] = 0;
    for (int v = 0; v < row.width; ++v) mean[row.wanted[v]] = sum_lanes(row.sums[v]) * inverse;
    a_.log_mass[row.index] = mass == 0 ? -__builtin_inff() : row.top + log_of(mass);
    a_.concentration[row.index] = mass == 0 ? 1 : sum_lanes(row.square) * inverse * inverse;
    if (!a_.picks) return;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk)  // each running mass becomes a share of the whole
      row.history[chunk].mass *= weight_of(splat(row.history[chunk].top - row.top))[0] * inverse;
    for (int64_t i = row.index * a_.picks; i < (row.index + 1) * a_.picks; ++i)
      a_.picked[i] = mass == 0 || a_.uniforms[i] < 0 ? 0 : pick(row, a_.uniforms[i]);
  }

  // The first entry at which the running weight passes `uniform`. Only its chunk is scored again.
  int64_t pick(Row& row, float uniform) const {
    uniform = __builtin_fminf(uniform, 0.99999f * row.history[chunks_ - 1].mass);
    int64_t chunk = 0;
    for (int64_t last = chunks_ - 1; chunk < last;) {
      const int64_t middle = (chunk + last) / 2;
      if (row.history[middle].mass > uniform)
        last = middle;
      else
        chunk = middle + 1;
    }
    score(row, chunk, 0, a_.features);
    const float best = best_open(row, chunk);
    Vec total{};
    for (Vec& each : row.scores) total += each = weight_of(each - best);
    const float before = chunk > 0 ? row.history[chunk - 1].mass : 0;
    const float* const weights = reinterpret_cast<const float*>(row.scores);
    float left = sum_lanes(total) * (uniform - before) / (row.history[chunk].mass - before);
    int found = 0;
    for (int e = 0; e < least(kBankChunk, a_.entries - chunk * kBankChunk) && !(left < 0); ++e) {
      found = weights[e] > 0 ? e : found;
      left -= weights[e];
    }
    return chunk * kBankChunk + found;
  }

  const BankArgs a_;
  const int64_t chunks_;
  Row* rows_;
};

void packed_attention(const BankArgs& a, Worker& worker) {
  BankTile tile(a, worker);
  for (int64_t first; (first = worker.next_ticket() * kBankRows) < a.rows;) tile.run(first);
}

// The workers pack one copy of the bank between them.
void bank_attention(const BankArgs& a, Worker& worker) {
  const int64_t chunks = chunks_of(a.entries), keys = chunks * kBankChunk * a.features;
  const int64_t size = worker.index ? 0 : keys + chunks * kBankChunk * a.width;
  float* const packed = worker.exchange(allocate<float>(worker, size))[0];
  pack_chunks(a.keys, a.entries, a.features, worker.share(chunks, 1), packed);
  pack_chunks(a.values, a.entries, a.width, worker.share(chunks, 1), packed + keys);
  worker.barrier();
  BankArgs own = a;
  own.keys = packed, own.values = packed + keys;
  packed_attention(own, worker);
}

}  // namespace
}  // namespace vadfast
