// What one instruction set's build offers. kernels/steps.py defines the tile ops.
#pragma once

#include "common/ops.h"
#include "cpu/team.h"

namespace vadfast {

enum class Noise { kFixed, kColumn, kCell };

// The decoder of kernels/decoder.py.
struct Mlp {
  float* weights;       // per layer [out, in] then [out]; last, [columns] for Noise::kColumn
  const float* floor;   // [columns] std = floor + exp(raw)
  const float* limits;  // [2, columns] x is -inf where censored at the first, inf at the second
  const int* hidden;    // [depth] widths
  const int* classes;   // [categoricals] how many each has
  int depth, latents, columns, categoricals;
  int logits;  // the sum of the classes
  bool silu, skip;
  Noise noise;

  __attribute__((always_inline)) int cells() const { return columns + categoricals; }  // in a row of x
};

struct TileArgs {
  Mlp mlp;
  const float* x;  // [table rows, columns + categoricals], NaN in the gaps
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
  float* cells;          // [batch, 2, columns] weighted means of the mean and of mean² + std², or null
  float* probabilities;  // [batch, logits] weighted means, or null
};

struct DecodeArgs {
  Mlp mlp;
  const float* z;  // [rows, samples, latents]
  const float* x;  // [rows, columns + categoricals], or null
  float* result;   // [rows, samples] the log-likelihoods of x or, with no x, [rows, samples, outputs]
  int64_t rows, samples;
};

// kernels/gauss_newton.py defines this op.
struct NewtonArgs {
  Mlp mlp;
  const float* x;  // [rows, columns + categoricals]
  const float* z;  // [rows, latents] where the round starts
  float* mode;     // [rows, latents]
  float* outputs;  // [rows, outputs] of the network there
  float* log_lik;  // [rows]
  float* left;     // [rows]
  float* log_det;  // [rows]
  float* root;     // [rows, latents, latents], or null
  int64_t rows;
  int steps;
};

// kernels/torch_ops/bank.py defines this op. `packed_attention` takes the keys and values from `pack_bank`.
struct BankArgs {
  const float* queries;       // [rows, features]
  const float* keys;          // [entries, features]
  const float* values;        // [entries, width]
  const int32_t* query_tags;  // [rows], or null
  const int32_t* entry_tags;  // [entries]
  const float* uniforms;      // [rows, picks]; a negative one asks for no pick
  float* mean;                // [rows, width]
  float* log_mass;            // [rows]
  float* concentration;       // [rows]
  int64_t* picked;            // [rows, picks]
  int64_t rows, entries;
  int features, width, picks;
  const uint8_t* wanted = nullptr;  // [rows, width] the means that are not to be 0, or null for all
};

constexpr int kMostBankChunk = 128;  // entries; a packed table has a whole number of these

struct PackBankArgs {
  const float* table;  // [entries, width]
  float* packed;       // zeros at first
  int64_t entries;
  int width;
};

// kernels/torch_ops/conditional.py defines this op.
struct ConditionArgs {
  const double* precision;  // [features, features]
  const double* x;          // [rows, features], NaN in the gaps
  const int64_t* ends;      // [rows] the gaps up to the end of each row
  double* mean;             // [rows, features]
  double* variance;         // [rows, features]
  double* covariance;       // [threads, features, features] to add to, or null
  double* factor;           // [gaps, features] of zeros, or null
  int64_t rows;
  int features, most_gaps;  // in any row
};

// kernels/torch_ops/networks.py defines these two ops.
struct TrainNetworksArgs {
  float* state;           // [networks, 3, weights] the weights, and Adam's m and v
  const float* examples;  // [networks, rows, design + 2]
  const int64_t* counts;  // [networks]
  const float* lasso;     // [networks]
  const float* rates;     // [steps, 2] Adam's, and the lasso's
  int64_t networks, rows, steps_done;
  int design, steps;
};

struct RunNetworkArgs {
  const float* weights;     // [networks, weights]
  const int64_t* chosen;    // [networks, inputs] features
  const int64_t* networks;  // [count] that of each row, or null for the first
  const double* mean;       // [table rows, features, draws]
  const double* std;        // [table rows, features]
  const int64_t* rows;      // [count]
  double* shifts;           // [count, draws]
  double* factors;          // [count, draws]
  int64_t count, draws;
  int features, inputs;
};

// kernels/torch_ops/trees.py defines these two ops.
constexpr int kTreeInputStep = 16, kMostTreeInputs = 64, kMostTreeTargets = 4;

struct GrowTreesArgs {
  const float* inputs;    // [cells, width]
  const float* targets;   // [cells, outputs]
  const int64_t* ranges;  // [trees, 2] of the cells that each tree grows on
  const float* chances;   // [trees, nodes, 2]
  uint8_t* splits;        // [trees, nodes] zeros at first
  float* thresholds;      // [trees, nodes] infinite at first
  int64_t trees, most_cells;
  int width, outputs, nodes, least_cells;
  bool refines;
};

struct RunTreesArgs {
  const uint8_t* splits;        // [trees, nodes]
  const float* thresholds;      // [trees, nodes]
  const float* leaves;          // [trees, nodes + 1]
  const float* inputs;          // [cells, width]
  const int64_t *first, *stop;  // [cells] of the trees that each goes through
  float* sums;                  // [cells]
  int64_t cells;
  int width, nodes;
};

// kernels/torch_ops/quadrature.py defines this op.
struct CurveArgs {
  const float* curves;      // [7, 2, columns]
  const float *mean, *std;  // [rows, columns]
  float* result;            // [rows, columns]
  int64_t rows, columns;
};

// One of the boosted trees. A threshold is in the form of `half_order`, and a leaf is a half. Each is there
// twice, so that a plain load spreads it over a vector.
constexpr int kTreeNodes = 63;

struct Tree {
  uint32_t thresholds[kTreeNodes], leaves[kTreeNodes + 1];
  uint8_t inputs[kTreeNodes];
};

// The parts of `Block.predict` in vadfast/regressions/block.py that read the inputs of one feature's cells.
constexpr int kInputs = 16, kMostPanelRows = 32;

struct CorrectArgs {
  const float *means, *stds;  // [kInputs, stride]
  int64_t cells, stride;      // the second is a multiple of kMostPanelRows
  const float* network;       // its weights, or null
  const Tree* trees;
  int64_t tree_count;
  const float* key_slopes;  // [keys, kInputs], with rows `key_stride` apart
  int64_t key_stride;
  int keys;
  const float* mending;         // [terms, 2] the slopes of the products and of the inputs, or null
  float *shifts, *log_factors;  // [stride] the network's outputs
  float* sums;                  // [stride] of the trees' leaves
  float* lines;                 // [keys, stride]
  float* mended;                // [2, stride]
  int32_t* tree_inputs;         // [kInputs, stride] in the form of `half_order`, or null
};

struct NormalsArgs {
  uint64_t key;
  const int64_t* rows;  // [count] their places in the stream
  int64_t count;
  int size;
  float* result;  // [count, size]
};

struct Kernels {
  void (*masked_gaussian)(const GaussianArgs&, Worker&);
  void (*reparameterize)(const ReparameterizeArgs&, Worker&);
  void (*latent_adam)(const LatentAdamArgs&, Worker&);
  void (*train_step)(const TrainArgs&, Worker&);
  void (*infer_steps)(const InferArgs&, Worker&);
  void (*weigh_samples)(const WeighArgs&, Worker&);
  void (*decode)(const DecodeArgs&, Worker&);
  void (*gauss_newton)(const NewtonArgs&, Worker&);
  void (*bank_attention)(const BankArgs&, Worker&);
  void (*condition)(const ConditionArgs&, Worker&);
  void (*train_networks)(const TrainNetworksArgs&, Worker&);
  void (*run_network)(const RunNetworkArgs&, Worker&);
  void (*curve_means)(const CurveArgs&, Worker&);
  void (*grow_trees)(const GrowTreesArgs&, Worker&);
  void (*run_trees)(const RunTreesArgs&, Worker&);
  // Only the engine calls these.
  void (*pack_bank)(const PackBankArgs&, Worker&);
  void (*packed_attention)(const BankArgs&, Worker&);
  void (*correct)(const CorrectArgs&, Worker&);
  void (*standard_normals)(const NormalsArgs&, Worker&);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace vadfast
