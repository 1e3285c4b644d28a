// What one instruction set's build offers. kernels/general.py defines the tile ops.
#pragma once

#include "common/ops.h"
#include "cpu/team.h"

namespace vadfast {

enum class Noise { kFixed, kColumn, kCell };

// The decoder of kernels/decoder.py.
struct Mlp {
  float* weights;      // per layer [out, in] then [out]; last, [columns] for Noise::kColumn
  const float* floor;  // [columns] std = floor + exp(raw)
  const int* hidden;   // [depth] widths
  int depth, latents, columns;
  bool silu, skip;
  Noise noise;
};

struct TileArgs {
  Mlp mlp;
  const float* x;  // [table rows, columns], NaN in the gaps
  LatentBatch posteriors;
  Stream stream;
  int samples;
  float* bound;  // [batch] each row's importance-weighted bound
};

struct InferArgs {
  TileArgs tile;
  LatentRule rule;
  const float* schedule;  // [steps] factors on the rate
  int steps;
};

struct TrainArgs {
  TileArgs tile;
  LatentRule rule;
  const float* schedule;     // [batches] factors on both rates
  const float* row_weights;  // [table rows], or null for ones
  int64_t batch_size;
  float* gradient;  // as the weights: that of the last batch
  float* moments;   // [2, weights] Adam's m and v, or null to leave the weights alone
  LatentRule decoder_rule;
  int64_t decoder_steps;  // taken before this call
};

struct WeighArgs {
  TileArgs tile;
  float* concentration;  // [batch] sum of squared weights
  float* eps_moments;    // [batch, 2, latents] weighted means of eps and eps²
  float* cells;          // [batch, columns] weighted mean of the decoder's means, or null
};

struct Kernels {
  void (*masked_gaussian)(const GaussianArgs&, Worker&);
  void (*reparameterize)(const ReparameterizeArgs&, Worker&);
  void (*latent_adam)(const LatentAdamArgs&, Worker&);
  void (*train_step)(const TrainArgs&, Worker&);
  void (*infer_steps)(const InferArgs&, Worker&);
  void (*weigh_samples)(const WeighArgs&, Worker&);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace vadfast
