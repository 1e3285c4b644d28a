// Whole training and inference steps.
#pragma once

#include "cpu/tile.h"

namespace vadfast {
namespace {

// Sums the workers' gradients in a fixed order, and takes Adam's step on a share of the weights.
void update_decoder(const TrainArgs& a, int64_t batch, int64_t rows, int64_t size, float* const* partial,
                    Worker& worker) {
  LatentRule rule = a.decoder_rule;
  rule.rate *= a.schedule[batch];
  const AdamScale<Vec> scale = adam_scale(rule, splat(float(a.decoder_steps + batch + 1)));
  const auto [begin, end] = worker.share(size, 16);
  float *const weights = a.tile.mlp.weights, *const moments = a.moments;
  const float per_row = 1.0f / float(rows);
  for (int64_t i = begin; i < end; i += kLanes) {
    const int64_t left = end - i;
    Vec gradient{};
    for (int other = 0; other < worker.count; ++other) gradient += load(partial[other] + i);
    gradient *= per_row;
    store_up_to(a.gradient + i, gradient, left);
    if (!moments) continue;
    Vec value = load_up_to(weights + i, left);
    Vec m = load_up_to(moments + i, left), v = load_up_to(moments + size + i, left);
    descend(rule, scale, gradient, value, m, v);
    store_up_to(weights + i, value, left);
    store_up_to(moments + i, m, left);
    store_up_to(moments + size + i, v, left);
  }
}

// Each worker has a fixed share of every batch, so the result depends on the thread count alone.
void train_step(const TrainArgs& a, Worker& worker) {
  Tile tile(a.tile, worker);
  const int64_t size = tile.mlp.weight_count(), total = a.tile.posteriors.batch, most = tile.most_rows();
  float* const own = allocate<float>(worker, size + kLanes);
  float* const* const partial = worker.exchange(own);
  const auto share_of = [&](int64_t start) {
    const Range share = worker.share(start < total ? least(a.batch_size, total - start) : 0, kPanelRows);
    return Range{start + share.begin, start + share.end};
  };
  for (int64_t start = 0, batch = 0; start < total; start += a.batch_size, ++batch) {
    LatentRule rule = a.rule;
    rule.rate *= a.schedule[batch];
    const Range share = share_of(start);
    for (int64_t first = share.begin; first < share.end; first += most) {
      const int64_t end = least(share.end, first + most);
      const Range next = end < share.end ? Range{end, share.end} : share_of(start + a.batch_size);
      tile.mlp.prefetcher.queue(a.tile, next.begin, least(next.end, next.begin + most));
      tile.read(first, end);
      tile.step(rule);
      tile.write(1);
      tile.add_weight_gradient(a.row_weights, own);
    }
    worker.barrier();
    update_decoder(a, batch, least(a.batch_size, total - start), size, partial, worker);
    worker.barrier();
    __builtin_memset(own, 0, (size + kLanes) * sizeof(float));
    tile.mlp.refresh();
  }
}

void infer_steps(const InferArgs& a, Worker& worker) {
  Tile tile(a.tile, worker);
  const int64_t total = a.tile.posteriors.batch, most = tile.most_rows();
  for (int64_t first; (first = worker.next_ticket() * most) < total;) {
    tile.read(first, least(total, first + most));
    for (int step = 0; step < a.steps; ++step) {
      LatentRule rule = a.rule;
      rule.rate *= a.schedule[step];
      tile.step(rule);
    }
    tile.write(a.steps);
  }
}

void decode(const DecodeArgs& a, Worker& worker) {
  MlpPanels mlp(a.mlp, 1, worker);
  Vec* const x = allocate<Vec>(worker, 2 * a.mlp.cells());
  const int outputs = (a.mlp.noise == Noise::kCell ? 2 : 1) * a.mlp.columns + a.mlp.logits;
  for (int64_t first; (first = worker.next_ticket() * kPanelRows) < a.rows * a.samples;) {
    PanelRows places;
    places.set(nullptr, first, a.rows * a.samples);
    gather(a.z, a.mlp.latents, places, mlp.z(0));
    mlp.forward(1);
    if (!a.x) {
      scatter(mlp.outputs(0), outputs, places, a.result);
      continue;
    }
    for (int64_t& index : places.index) index /= a.samples;
    gather(a.x, a.mlp.cells(), places, x);
    Vec log_lik[2];
    mlp.score(0, x, log_lik);
    store_lanes(log_lik, places.count, a.result + first);
  }
}

// Self-normalised importance sampling with a running softmax, so memory does not grow with K.
void weigh_samples(const WeighArgs& a, Worker& worker) {
  constexpr int kPanels = kTileRows / kPanelRows;
  const TileArgs& t = a.tile;
  const int latents = t.mlp.latents, columns = t.mlp.columns, noise_size = LatentPanel::noise_size(latents);
  const int width = t.mlp.cells(), logits = a.probabilities ? t.mlp.logits : 0;
  const int classes_at = 4 * latents + (a.cells ? 4 * columns : 0), sums = classes_at + 2 * logits;
  MlpPanels mlp(t.mlp, kPanels, worker);
  LatentPanel panel;
  panel.init(t.posteriors, t.stream, worker);
  Vec *const x = allocate<Vec>(worker, 2 * width), *const eps = allocate<Vec>(worker, kPanels * noise_size);
  Vec* const sum = allocate<Vec>(worker, sums);  // [eps | eps² | cells | cells² | probabilities]
  Vec* const probability = allocate<Vec>(worker, 2 * logits);

  for (int64_t first; (first = worker.next_ticket() * kPanelRows) < t.posteriors.batch;) {
    panel.read(first, t.posteriors.batch);
    panel.begin_step();
    gather(t.x, width, panel.rows, x);
    __builtin_memset(sum, 0, sums * sizeof(Vec));
    Vec top[2] = {splat(-0x1p127f), splat(-0x1p127f)}, mass[2] = {}, square[2] = {};
    for (int start = 0; start < t.samples; start += kPanels) {
      const int count = int(least(kPanels, t.samples - start));
      Vec log_ratio[kPanels][2];
      for (int k = 0; k < count; ++k) {
        panel.draw(start + k, eps + k * noise_size);
        panel.shift(eps + k * noise_size, mlp.z(k), log_ratio[k]);
      }
      mlp.forward(count);
      for (int k = 0; k < count; ++k) {
        Vec log_lik[2], keep[2], weight[2];
        mlp.score(k, x, log_lik);
        for (int half = 0; half < 2; ++half) {
          const Vec log_weight = log_lik[half] + log_ratio[k][half], higher = larger(top[half], log_weight);
          keep[half] = exp_of(top[half] - higher);
          weight[half] = exp_of(log_weight - higher);
          top[half] = higher;
          mass[half] = mass[half] * keep[half] + weight[half];
          square[half] = square[half] * keep[half] * keep[half] + weight[half] * weight[half];
        }
        const auto add = [&](int i, Vec value) { sum[i] = sum[i] * keep[i & 1] + value * weight[i & 1]; };
        const Vec *const noise = eps + k * noise_size, *const means = mlp.means(k);
        for (int i = 0; i < 2 * latents; ++i) add(i, noise[i]), add(2 * latents + i, noise[i] * noise[i]);
        for (int i = 0; i < 2 * columns && a.cells; ++i) {
          const Vec std = mlp.std_of(k, i);
          add(4 * latents + i, means[i]);
          add(4 * latents + 2 * columns + i, means[i] * means[i] + std * std);
        }
        if (logits) mlp.probabilities(k, probability);
        for (int i = 0; i < 2 * logits; ++i) add(classes_at + i, probability[i]);
      }
    }
    for (int i = 0; i < sums; ++i) sum[i] /= mass[i & 1];
    for (int half = 0; half < 2; ++half) {
      top[half] += log_of(mass[half] / float(t.samples)) + 0.0f * mass[half];  // carries NaN past log_of
      square[half] /= mass[half] * mass[half];
    }
    PanelRows places;
    places.set(nullptr, first, t.posteriors.batch);
    store_lanes(top, places.count, t.bound + first);
    store_lanes(square, places.count, a.concentration + first);
    scatter(sum, 2 * latents, places, a.eps_moments);
    if (a.cells) scatter(sum + 4 * latents, 2 * columns, places, a.cells);
    scatter(sum + classes_at, logits, places, a.probabilities);
  }
}

}  // namespace
}  // namespace vadfast
