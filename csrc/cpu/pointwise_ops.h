// The three public ops.
#pragma once

#include "cpu/latent_panel.h"

namespace vadfast {
namespace {

// Which of up to `count` cells, starting at `offset` in the table, are observed.
VAD_VECTOR IVec observed_cells(const GaussianArgs& a, int64_t offset, Vec x, int count) {
  IVec lane, flags{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  if (!a.mask) return (x == x) & (lane < count);
  if (count >= kLanes) {
    // Each lane takes the word that holds its byte: compilers widen bytes one at a time.
    UVec words{};
    VAD_UNROLL for (int i = 0; i < kLanes; ++i) {
      uint32_t word;
      __builtin_memcpy(&word, a.mask + offset + (i & ~3), 4);
      words[i] = word;
    }
    return (words & (0xFFu << UVec(8 * (lane & 3)))) != 0;
  }
  for (int i = 0; i < count; ++i) flags[i] = a.mask[offset + i];
  return flags != 0;
}

// Here lanes are columns, since that is how the caller's arrays lie.
void masked_gaussian(const GaussianArgs& args, Worker& worker) {
  const GaussianArgs a = args;
  const int blocks = (a.columns + kLanes - 1) / kLanes;
  Vec* const log_std = allocate<Vec>(worker, 4 * blocks);  // [blocks] each, for a std per column
  Vec *const inverse_std = log_std + blocks, *const recent = inverse_std + blocks,
             *const total = recent + blocks;
  for (int b = 0; b < blocks && !a.per_cell; ++b) {
    log_std[b] = load_up_to(a.log_std + b * kLanes, a.columns - b * kLanes);
    inverse_std[b] = exp_of(-log_std[b]);
  }
  const auto [begin, end] = worker.share(a.batch, 1);
  for (int64_t place = begin; place < end; ++place) {
    const int64_t row = (a.rows ? a.rows[place] : place) * a.columns;
    for (int64_t item = place; item < a.samples * a.batch; item += a.batch) {
      Vec sum{};
      for (int b = 0; b < blocks; ++b) {
        const int left = a.columns - b * kLanes;
        const int64_t in_table = row + b * kLanes, at = item * a.columns + b * kLanes;
        const Vec x = load_up_to(a.x + in_table, left);
        const Vec s = a.per_cell ? load_up_to(a.log_std + at, left) : log_std[b];
        const Cell<Vec> cell =
            gaussian_cell<Vec>(observed_cells(a, in_table, x, left), x, load_up_to(a.mean + at, left), s,
                               a.per_cell ? exp_of(-s) : inverse_std[b]);
        sum += cell.log_lik;
        if (!a.weights) continue;
        store_up_to(a.d_mean + at, a.weights[item] * cell.d_mean, left);
        if (a.per_cell)
          store_up_to(a.d_log_std + at, a.weights[item] * cell.d_log_std, left);
        else
          recent[b] += a.weights[item] * cell.d_log_std;
      }
      a.log_lik[item] = sum_lanes(sum);
    }
    // Summing in two levels keeps float32 accurate over millions of rows.
    if (place % 1024 != 1023 && place != end - 1) continue;
    for (int b = 0; b < blocks; ++b) {
      total[b] += recent[b];
      recent[b] = Vec{};
    }
  }
  for (int b = 0; b < blocks && a.weights && !a.per_cell; ++b)
    store_up_to(a.d_log_std + int64_t(worker.index) * a.columns + b * kLanes, total[b],
                a.columns - b * kLanes);
}

// Calls visit(panel, places in the batch) for this worker's share of the batch.
template <class Visit>
void for_each_panel(const LatentBatch& posteriors, const Stream& stream, Worker& worker, Visit visit) {
  LatentPanel panel;
  panel.init(posteriors, stream, worker);
  const auto [begin, end] = worker.share(posteriors.batch, kPanelRows);
  for (int64_t first = begin; first < end; first += kPanelRows) {
    PanelRows places;
    places.set(nullptr, first, end);
    panel.read(first, end);
    panel.begin_step();
    visit(panel, places);
  }
}

void reparameterize(const ReparameterizeArgs& a, Worker& worker) {
  const int latents = a.posteriors.latents, size = LatentPanel::noise_size(latents);
  Vec *const eps = allocate<Vec>(worker, 2 * size), *const z = eps + size;
  for_each_panel(a.posteriors, a.stream, worker, [&](LatentPanel& panel, const PanelRows& places) {
    for (int k = 0; k < a.samples; ++k) {
      const int64_t start = k * a.posteriors.batch;
      Vec log_ratio[2];
      panel.draw(k, eps);
      panel.shift(eps, z, log_ratio);
      scatter(z, latents, places, a.z + start * latents);
      store_lanes(log_ratio, places.count, a.log_ratio + start + places.index[0]);
    }
  });
}

void latent_adam(const LatentAdamArgs& a, Worker& worker) {
  const int latents = a.posteriors.latents, size = LatentPanel::noise_size(latents);
  Vec *const eps = allocate<Vec>(worker, 2 * size), *const dz = eps + size;
  for_each_panel(a.posteriors, a.stream, worker, [&](LatentPanel& panel, const PanelRows& places) {
    const Vec one[2] = {splat(1), splat(1)};
    for (int k = 0; k < a.samples; ++k) {
      const int64_t start = k * a.posteriors.batch;
      Vec weight[2];
      if (a.weights) gather(a.weights + start, 1, places, weight);
      gather(a.dz + start * latents, latents, places, dz);
      panel.draw(k, eps);
      panel.add_sample(a.rule.prior, dz, one, a.weights ? weight : one, eps);
    }
    panel.finish_step(a.rule);
    panel.write();
  });
}

}  // namespace
}  // namespace vadfast
