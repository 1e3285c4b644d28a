// The arguments of the three public ops, the same on the CPU and in CUDA.
// kernels/reference.py defines what each computes. Every array is contiguous.
#pragma once

#include <cstdint>

namespace vadfast {

// The posteriors of a whole table, and the batch of rows that one call works on.
struct LatentBatch {
  float* table;         // [table rows, 3, 2, latents]: (value, Adam's m, Adam's v) of (mean, log std)
  int32_t* steps;       // [table rows] updates so far
  const int64_t* rows;  // [batch], or null for 0, 1, 2, ...
  int64_t batch;
  int latents;
};

// Row i draws from the Philox stream first_row + i * row_stride.
struct Stream {
  uint64_t key;
  int64_t first_row;
  int64_t row_stride;
};

struct LatentRule {
  float rate;
  float blend1, blend2;  // 1 - beta, rounded from float64: beta itself may round to 1
  float epsilon;
  float log_beta1, log_beta2;  // rounded from float64, since 1 - beta^t magnifies beta's rounding
  float clip;                  // SGD's limit on each element of the gradient
  bool adam;                   // else plain SGD
  bool prior;
  bool learn_std;
};

struct GaussianArgs {
  const float* x;        // [table rows, columns]
  const uint8_t* mask;   // [table rows, columns], or null: then NaN marks the gaps
  const int64_t* rows;   // [batch], or null for 0, 1, 2, ...
  const float* mean;     // [samples, batch, columns]
  const float* log_std;  // [samples, batch, columns] if per_cell, else [columns]
  const float* weights;  // [samples, batch], or null for no gradients
  float* log_lik;        // [samples, batch]
  float* d_mean;         // as mean
  float* d_log_std;      // as mean if per_cell, else [parts, columns]: partial sums, all written
  int64_t batch;
  int samples, columns, parts;
  bool per_cell;
};

struct ReparameterizeArgs {
  LatentBatch posteriors;
  Stream stream;
  int samples;
  float* z;          // [samples, batch, latents]
  float* log_ratio;  // [samples, batch] log p(z) - log q(z)
};

struct LatentAdamArgs {
  LatentBatch posteriors;
  Stream stream;
  LatentRule rule;
  int samples;
  const float* dz;       // [samples, batch, latents]
  const float* weights;  // [samples, batch], or null for ones
};

}  // namespace vadfast
