// A softmax over the bank's entries, streamed a chunk at a time, so that rows x entries is never stored.
#pragma once

#include "cpu/matmul.h"

namespace vadfast {
namespace {

constexpr int kBankChunk = 96;  // entries whose scores stay in L1
constexpr int kBankPanels = 4;  // panels that share one pass over the keys
constexpr float kNoScore = -0x1p126f;

class BankTile {
 public:
  BankTile(const BankArgs& args, Worker& worker)
      : a_(args),
        chunks_((args.entries + kBankChunk - 1) / kBankChunk),
        score_(2 * args.features),
        sum_(score_ + 2 * kBankChunk),
        stride_(sum_ + 2 * args.width),
        panels_(allocate<Vec>(worker, kBankPanels * stride_)),
        history_(allocate<Vec>(worker, args.picks ? kBankPanels * 4 * chunks_ : 0)) {}

  void run(int64_t first) {
    const int count = int(least(kBankPanels, (a_.rows - first + kPanelRows - 1) / kPanelRows));
    for (int p = 0; p < count; ++p) begin(p, first + p * kPanelRows);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const int64_t start = chunk * kBankChunk;
      const int size = int(least(kBankChunk, a_.entries - start));
      for (int p = 0; p < count; ++p) {
        Vec* const panel = panels_ + p * stride_;
        multiply<false>({a_.keys + start * a_.features, a_.features, size, a_.features, panel, panel + score_,
                         nullptr, false, Finish::kNothing, nullptr},
                        1, 0, idle_);
        exponentiate(p, chunk, size);
        if (a_.width > 0)
          multiply<true>({a_.values + start * a_.width, a_.width, a_.width, size, panel + score_,
                          panel + sum_, nullptr, true, Finish::kNothing, nullptr},
                         1, 0, idle_);
      }
    }
    for (int p = 0; p < count; ++p) finish(p);
  }

 private:
  struct Running {
    Vec top[2], mass[2], square[2];  // the largest score, and the sums of w and w² with w = exp(score - top)
    IVec owner[2];
    PanelRows rows;
  };

  void begin(int p, int64_t first) {
    Running& r = running_[p];
    r = {{splat(kNoScore), splat(kNoScore)}, {}, {}, {}, {}};
    r.rows.set(nullptr, first, a_.rows);
    gather(a_.queries, a_.features, r.rows, panels_ + p * stride_);
    for (int lane = 0; lane < kPanelRows; ++lane)
      r.owner[lane / kLanes][lane % kLanes] = a_.query_tags[r.rows.index[lane]];
    __builtin_memset(panels_ + p * stride_ + sum_, 0, 2 * a_.width * sizeof(Vec));
  }

  // Turns a chunk's scores into weights, and rescales what came before if the top has risen.
  void exponentiate(int p, int64_t chunk, int size) {
    Running& r = running_[p];
    Vec *const score = panels_ + p * stride_ + score_, *const sum = panels_ + p * stride_ + sum_;
    const int32_t* const tags = a_.entry_tags + chunk * kBankChunk;
    Vec top[2] = {r.top[0], r.top[1]}, mass[2] = {}, square[2] = {};
    for (int e = 0; e < size; ++e) {
      VAD_UNROLL for (int half = 0; half < 2; ++half) {
        score[2 * e + half] = r.owner[half] == tags[e] ? splat(2 * kNoScore) : score[2 * e + half];
        top[half] = larger(top[half], score[2 * e + half]);
      }
    }
    for (int e = 0; e < size; ++e) {
      VAD_UNROLL for (int half = 0; half < 2; ++half) {
        const Vec weight = weight_of(score[2 * e + half] - top[half]);
        score[2 * e + half] = weight;
        mass[half] += weight;
        square[half] += weight * weight;
      }
    }
    for (int half = 0; half < 2; ++half) {
      const Vec keep = weight_of(r.top[half] - top[half]);
      for (int v = 0; v < a_.width; ++v) sum[2 * v + half] *= keep;
      r.top[half] = top[half];
      r.mass[half] = r.mass[half] * keep + mass[half];
      r.square[half] = r.square[half] * keep * keep + square[half];
      if (!a_.picks) continue;
      history_[(p * chunks_ + chunk) * 4 + half] = top[half];
      history_[(p * chunks_ + chunk) * 4 + 2 + half] = r.mass[half];
    }
  }

  // exp(x) for x <= 0, to five digits, and exactly 0 where it would make subnormal products.
  static Vec weight_of(Vec x) {
    const Vec power = x * 1.44269504f, rounded = power + kRound, r = power - (rounded - kRound);
    const Vec series =
        1.0f + r * (0.693121985f + r * (0.240237186f + r * (0.0559169775f + r * 0.00960040924f)));
    return x < -40.0f ? Vec{} : series * Vec((UVec(rounded) << 23) + 0x3F800000u);
  }

  void finish(int p) {
    Running& r = running_[p];
    Vec *const sum = panels_ + p * stride_ + sum_, log_mass[2], concentration[2];
    for (int half = 0; half < 2; ++half) {
      const IVec none = r.mass[half] == 0.0f;
      const Vec inverse = none ? Vec{} : 1.0f / r.mass[half];
      for (int v = 0; v < a_.width; ++v) sum[2 * v + half] *= inverse;
      log_mass[half] = none ? splat(-__builtin_inff()) : r.top[half] + log_of(r.mass[half]) + 0.0f * inverse;
      concentration[half] = none ? splat(1) : r.square[half] * inverse * inverse;
      // The running mass after each chunk becomes its share of the whole.
      for (int64_t chunk = 0; chunk < chunks_ && a_.picks; ++chunk) {
        Vec* const past = history_ + (p * chunks_ + chunk) * 4 + half;
        past[2] *= weight_of(past[0] - r.top[half]) * inverse;
      }
    }
    scatter(sum, a_.width, r.rows, a_.mean);
    store_lanes(log_mass, r.rows.count, a_.log_mass + r.rows.index[0]);
    store_lanes(concentration, r.rows.count, a_.concentration + r.rows.index[0]);
    for (int lane = 0; lane < r.rows.count; ++lane)
      for (int64_t i = r.rows.index[lane] * a_.picks; i < (r.rows.index[lane] + 1) * a_.picks; ++i)
        a_.picked[i] = pick(p, lane, a_.uniforms[i]);
  }

  // The first entry at which the running weight passes `uniform`. Only its chunk is scored again.
  int64_t pick(int p, int lane, float uniform) const {
    const auto share_after = [&](int64_t chunk) {
      return history_[(p * chunks_ + chunk) * 4 + 2 + lane / kLanes][lane % kLanes];
    };
    if (running_[p].mass[lane / kLanes][lane % kLanes] == 0) return 0;  // no entry is open
    uniform = __builtin_fminf(uniform, 0.99999f * share_after(chunks_ - 1));
    int64_t chunk = 0;
    for (int64_t last = chunks_ - 1; chunk < last;) {
      const int64_t middle = (chunk + last) / 2;
      if (share_after(middle) > uniform)
        last = middle;
      else
        chunk = middle + 1;
    }
    const Running& r = running_[p];
    const int64_t row = r.rows.index[lane], start = chunk * kBankChunk;
    const int size = int(least(kBankChunk, a_.entries - start));
    const float* const query = a_.queries + row * a_.features;
    alignas(64) float score[kBankChunk], weight[kBankChunk];
    float top = kNoScore, total = 0;
    for (int e = 0; e < kBankChunk; ++e) {
      const bool open = e < size && a_.entry_tags[start + e] != a_.query_tags[row];
      score[e] = open ? dot(query, a_.keys + (start + e) * a_.features) : 2 * kNoScore;
      top = score[e] > top ? score[e] : top;
    }
    for (int e = 0; e < kBankChunk; e += kLanes) store(weight + e, weight_of(load(score + e) - top));
    for (int e = 0; e < size; ++e) total += weight[e];
    const float before = chunk > 0 ? share_after(chunk - 1) : 0;
    float left = total * (uniform - before) / (share_after(chunk) - before);
    int found = 0;
    for (int e = 0; e < size && !(left < 0); ++e) {
      if (weight[e] > 0) found = e;
      left -= weight[e];
    }
    return start + found;
  }

  float dot(const float* query, const float* key) const {
    Vec sum{};
    int f = 0;
    for (; f + kLanes <= a_.features; f += kLanes) sum += load(query + f) * load(key + f);
    float total = sum_lanes(sum);
    for (; f < a_.features; ++f) total += query[f] * key[f];
    return total;
  }

  Running running_[kBankPanels];
  const BankArgs a_;
  const int64_t chunks_;
  const int64_t score_, sum_, stride_;  // a panel is [query | scores | sums]
  Vec* const panels_;
  Vec* const history_;  // [panels, chunks, (top, running mass), 2]
  Prefetcher idle_;
};

void bank_attention(const BankArgs& a, Worker& worker) {
  BankTile tile(a, worker);
  for (int64_t first; (first = worker.next_ticket() * kBankPanels * kPanelRows) < a.rows;) tile.run(first);
}

}  // namespace
}  // namespace vadfast
