// The CUDA ops as the host sees them. Each queues one kernel on the current device and does not wait.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/ops.h"

namespace vadfast::gpu {

void masked_gaussian(const GaussianArgs& args, cudaStream_t queue);
void reparameterize(const ReparameterizeArgs& args, cudaStream_t queue);
void latent_adam(const LatentAdamArgs& args, cudaStream_t queue);

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace vadfast::gpu
