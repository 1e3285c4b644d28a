// masked_gaussian: the log-likelihoods and, given weights, their gradients, in one pass.
#include <algorithm>

#include "common/maths.h"
#include "cuda/teams.cuh"

namespace vadfast::gpu {
namespace {

// Several waves of blocks on any card, and few enough that each spreads its set-up over many tiles.
constexpr int64_t kMaxBlocks = 8192;

// Sums each lane's four values over the block's teams, in a fixed order. The first team gets the totals.
__device__ void sum_over_teams(const Teams& teams, float (&values)[4]) {
  __shared__ float sums[4][kThreads];
  for (int half = kThreads / 2; half >= teams.lanes; half /= 2) {
    for (int i = 0; i < 4; ++i) sums[i][threadIdx.x] = values[i];
    __syncthreads();
    if (int(threadIdx.x) < half)
      for (int i = 0; i < 4; ++i) values[i] += sums[i][threadIdx.x + half];
    __syncthreads();
  }
}

// One lane's cells of one sample of one row. Writes the cells' gradients and returns their log-likelihood.
// `log_std` and `inverse_std` arrive filled if they are per column.
template <bool kVector, bool kPerCell>
__device__ float visit(const GaussianArgs& args, const Quad<kVector>& quad, int64_t place, int64_t pair,
                       float (&log_std)[4], float (&inverse_std)[4], float (&column_sums)[4]) {
  const int64_t row_start = (args.rows ? args.rows[place] : place) * args.columns;
  const int64_t pair_start = pair * args.columns;
  // Every load is issued before the first is needed.
  float x[4] = {}, mean[4] = {};
  uint8_t mask[4] = {};
  quad.load(args.mean + pair_start, mean);
  if (kPerCell) quad.load(args.log_std + pair_start, log_std);
  const float weight = args.weights ? args.weights[pair] : 0.0f;
  quad.load(args.x + row_start, x);
  if (args.mask) quad.load(args.mask + row_start, mask);

  float log_lik = 0, d_mean[4], d_log_std[4];
  for (int i = 0; i < 4; ++i) {
    if (kPerCell) inverse_std[i] = exp_of(-log_std[i]);
    const bool observed = quad.has(i) && (args.mask ? mask[i] != 0 : x[i] == x[i]);
    const Cell<float> cell = gaussian_cell(observed, x[i], mean[i], log_std[i], inverse_std[i]);
    log_lik += cell.log_lik;
    d_mean[i] = weight * cell.d_mean;
    d_log_std[i] = weight * cell.d_log_std;
    column_sums[i] += d_log_std[i];
  }
  if (args.weights) {
    quad.store(args.d_mean + pair_start, d_mean);
    if (kPerCell) quad.store(args.d_log_std + pair_start, d_log_std);
  }
  return log_lik;
}

// The columns are the outer loop, so that a lane's per-column sums stay in registers at any width.
template <bool kVector, bool kPerCell>
__global__ void __launch_bounds__(kThreads) gaussian_kernel(GaussianArgs args, Teams teams) {
  const int lane = teams.lane();
  for (int start = 0; start < args.columns; start += 4 * teams.lanes) {
    // Without vectors, neighbouring lanes take neighbouring cells, which keeps the accesses coalesced.
    const Quad<kVector> quad{start + (kVector ? 4 * lane : lane), teams.lanes, args.columns};
    float log_std[4] = {}, inverse_std[4] = {}, column_sums[4] = {};
    if (!kPerCell) {
      quad.load(args.log_std, log_std);
      for (int i = 0; i < 4; ++i) inverse_std[i] = exp_of(-log_std[i]);
    }
    // Neighbouring blocks take the samples of one tile, and so share its x through the cache.
    for (int64_t job = blockIdx.x; job < teams.tiles * args.samples; job += gridDim.x) {
      const int64_t place = teams.place(job / args.samples), pair = job % args.samples * args.batch + place;
      const bool active = place < args.batch;
      float log_lik = 0;
      if (active)
        log_lik = visit<kVector, kPerCell>(args, quad, place, pair, log_std, inverse_std, column_sums);
      log_lik = teams.sum(log_lik);
      // The same thread meets this pair on every round of columns.
      if (active && lane == 0) args.log_lik[pair] = start == 0 ? log_lik : args.log_lik[pair] + log_lik;
    }
    if (!kPerCell && args.d_log_std) {
      sum_over_teams(teams, column_sums);
      if (int(threadIdx.x) < teams.lanes)
        quad.store(args.d_log_std + int64_t(blockIdx.x) * args.columns, column_sums);
    }
  }
}

}  // namespace

void masked_gaussian(const GaussianArgs& args, cudaStream_t queue) {
  const Teams teams(args.batch, args.columns);
  const bool vector =
      whole_quads(args.columns, args.x, args.mask, args.mean, args.log_std, args.d_mean, args.d_log_std);
  const auto kernel = args.per_cell ? (vector ? gaussian_kernel<true, true> : gaussian_kernel<false, true>)
                                    : (vector ? gaussian_kernel<true, false> : gaussian_kernel<false, false>);
  // Each row of partial sums has a block to write it, even one that meets no tile.
  const bool partial_sums = args.d_log_std && !args.per_cell;
  const int64_t blocks = partial_sums ? args.parts : std::min(teams.tiles * args.samples, kMaxBlocks);
  launch(kernel, blocks, queue, args, teams);
}

}  // namespace vadfast::gpu
