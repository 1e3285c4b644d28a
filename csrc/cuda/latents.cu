// reparameterize and latent_adam. A lane takes four neighbouring latents: one Philox block.
#include "common/maths.h"
#include "cuda/teams.cuh"

namespace vadfast::gpu {
namespace {

// One row of the table, and its noise at its present step.
struct Posterior {
  float* state;  // [3, 2, latents]
  int32_t* step_count;
  int32_t step;
  uint64_t key, stream_number;

  __device__ Posterior(const LatentBatch& posteriors, const Stream& stream, int64_t place) : key(stream.key) {
    const int64_t row = posteriors.rows ? posteriors.rows[place] : place;
    state = posteriors.table + row * 6 * posteriors.latents;
    step_count = posteriors.steps + row;
    step = *step_count;
    stream_number = stream.first_row + row * stream.row_stride;
  }

  __device__ void draw(int first_latent, int sample, float (&eps)[4]) const {
    normals(key, uint32_t(stream_number), uint32_t(stream_number >> 32), first_latent / 4, uint32_t(step),
            sample, eps);
  }
};

// A block draws one sample of one tile. Its neighbours draw the others, and share the rows through the cache.
template <bool kVector>
__global__ void __launch_bounds__(kThreads) reparameterize_kernel(ReparameterizeArgs args, Teams teams) {
  const int latents = args.posteriors.latents, sample = blockIdx.x % args.samples;
  const int64_t place = teams.place(blockIdx.x / args.samples), pair = sample * args.posteriors.batch + place;
  const bool active = place < args.posteriors.batch;
  float log_ratio = 0;
  if (active) {
    const Posterior row(args.posteriors, args.stream, place);
    for (int first = 4 * teams.lane(); first < latents; first += 4 * teams.lanes) {
      const Quad<kVector> quad{first, 1, latents};
      float mean[4] = {}, log_std[4] = {}, eps[4], z[4];
      quad.load(row.state, mean);
      quad.load(row.state + latents, log_std);
      row.draw(first, sample, eps);
      for (int i = 0; i < 4; ++i) {
        z[i] = mean[i] + exp_of(log_std[i]) * eps[i];
        if (quad.has(i)) log_ratio += log_ratio_term(z[i], eps[i], log_std[i]);
      }
      quad.store(args.z + pair * latents, z);
    }
  }
  log_ratio = teams.sum(log_ratio);
  if (active && teams.lane() == 0) args.log_ratio[pair] = log_ratio;
}

template <bool kVector>
__device__ void update(const LatentAdamArgs& args, const Posterior& row, const Quad<kVector>& quad,
                       int64_t place) {
  const LatentRule& rule = args.rule;
  const int latents = args.posteriors.latents;
  // [mean or log std][latent]. The moments load first, and arrive while the noise is drawn.
  float value[2][4] = {}, m[2][4] = {}, v[2][4] = {}, gradient[2][4] = {};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    quad.load(row.state + part * latents, value[part]);
    if (rule.adam && (part == 0 || rule.learn_std)) {
      quad.load(row.state + (2 + part) * latents, m[part]);
      quad.load(row.state + (4 + part) * latents, v[part]);
    }
  }
  float std[4], inverse_std[4];
  for (int i = 0; i < 4; ++i) std[i] = exp_of(value[1][i]), inverse_std[i] = exp_of(-value[1][i]);

  for (int sample = 0; sample < args.samples; ++sample) {
    const int64_t pair = sample * args.posteriors.batch + place;
    const float weight = args.weights ? args.weights[pair] : 1.0f;
    float dz[4] = {}, eps[4];
    quad.load(args.dz + pair * latents, dz);
    row.draw(quad.first, sample, eps);
    for (int i = 0; i < 4; ++i)
      add_sample_gradient(rule.prior, dz[i], weight, eps[i], value[0][i], std[i], inverse_std[i],
                          gradient[0][i], gradient[1][i]);
  }

  const AdamScale<float> scale = adam_scale(rule, float(row.step + 1));
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    if (part == 1 && !rule.learn_std) break;
    for (int i = 0; i < 4; ++i)
      descend(rule, scale, gradient[part][i], value[part][i], m[part][i], v[part][i]);
    quad.store(row.state + part * latents, value[part]);
    if (rule.adam) {
      quad.store(row.state + (2 + part) * latents, m[part]);
      quad.store(row.state + (4 + part) * latents, v[part]);
    }
  }
}

template <bool kVector>
__global__ void __launch_bounds__(kThreads) latent_adam_kernel(LatentAdamArgs args, Teams teams) {
  const int latents = args.posteriors.latents;
  const int64_t place = teams.place(blockIdx.x);
  int32_t* step_count = nullptr;
  int32_t step = 0;
  if (place < args.posteriors.batch) {
    const Posterior row(args.posteriors, args.stream, place);
    for (int first = 4 * teams.lane(); first < latents; first += 4 * teams.lanes)
      update(args, row, Quad<kVector>{first, 1, latents}, place);
    step_count = row.step_count, step = row.step;
  }
  __syncthreads();  // every lane has read the count before one overwrites it
  if (step_count && teams.lane() == 0) *step_count = step + 1;
}

}  // namespace

void reparameterize(const ReparameterizeArgs& args, cudaStream_t queue) {
  const Teams teams(args.posteriors.batch, args.posteriors.latents);
  const bool vector = whole_quads(args.posteriors.latents, args.posteriors.table, args.z);
  launch(vector ? reparameterize_kernel<true> : reparameterize_kernel<false>, teams.tiles * args.samples,
         queue, args, teams);
}

void latent_adam(const LatentAdamArgs& args, cudaStream_t queue) {
  const Teams teams(args.posteriors.batch, args.posteriors.latents);
  const bool vector = whole_quads(args.posteriors.latents, args.posteriors.table, args.dz);
  launch(vector ? latent_adam_kernel<true> : latent_adam_kernel<false>, teams.tiles, queue, args, teams);
}

}  // namespace vadfast::gpu
