// Compiled once per instruction set. Everything below has internal linkage and calls no inline
// library code, so no wide instruction can leak into another build.
#include "cpu/bank_attention.h"
#include "cpu/condition.h"
#include "cpu/corrections.h"
#include "cpu/gauss_newton.h"
#include "cpu/networks.h"
#include "cpu/noise.h"
#include "cpu/pointwise_ops.h"
#include "cpu/quadrature.h"
#include "cpu/tile_ops.h"
#include "cpu/trees.h"

namespace vadfast {

const Kernels VAD_KERNELS = {masked_gaussian, reparameterize,   latent_adam,  train_step,      infer_steps,
                             weigh_samples,   decode,           gauss_newton, bank_attention,  condition,
                             train_networks,  run_network,      curve_means,  grow_trees,      run_trees,
                             pack_bank,       packed_attention, correct,      standard_normals};

}  // namespace vadfast
