// The scalar maths of csrc/common/maths.h, with C names for ctypes.
#include "common/maths.h"

using namespace vadfast;

extern "C" {

void probe_philox(uint32_t (&words)[4], uint64_t key) { philox(words, key); }

void probe_normals(uint64_t key, uint64_t stream, uint32_t block, uint32_t step, uint32_t sample,
                   float (&eps)[4]) {
  normals(key, uint32_t(stream), uint32_t(stream >> 32), block, step, sample, eps);
}

void probe_gaussian_cell(bool observed, float x, float mean, float log_std, Cell<float>& cell) {
  cell = gaussian_cell(observed, x, mean, log_std, exp_of(-log_std));
}

float probe_log_ratio_term(float z, float eps, float log_std) { return log_ratio_term(z, eps, log_std); }

void probe_add_sample_gradient(bool prior, float dz, float weight, float eps, float mean, float std,
                               float (&gradient)[2]) {
  add_sample_gradient(prior, dz, weight, eps, mean, std, 1 / std, gradient[0], gradient[1]);
}

float probe_one_minus_exp(float x) { return one_minus_exp(x); }

// `state` is (value, m, v). The other fields of the rule are Adam's usual ones.
void probe_descend(bool adam, float rate, float clip, float step, float gradient, float (&state)[3]) {
  const LatentRule rule{rate, 0.1f, 0.001f, 1e-8f, float(log(0.9)), float(log(0.999)),
                        clip, adam, true, true};
  descend(rule, adam_scale(rule, step), gradient, state[0], state[1], state[2]);
}
}
