// The decoder, forward and back, over a few panels that stay in cache.
//
// A panel's features are [hidden 1 | ... | hidden n | z | outputs]. With z after the last hidden
// layer, the linear skip is no more than a wider last layer.
#pragma once

#include "cpu/likelihood.h"
#include "cpu/matmul.h"

namespace vadfast {
namespace {

class MlpPanels {
 public:
  Prefetcher prefetcher;

  MlpPanels(const Mlp& mlp, int most_panels, Worker& worker)
      : mlp_(mlp), likelihood_(mlp, worker), layers_(allocate<Layer>(worker, mlp.depth + 1)) {
    for (int i = 0; i < mlp.depth; ++i) z_ += 2 * mlp.hidden[i];
    out_ = z_ + 2 * mlp.latents;
    stride_ = out_ + 4 * mlp.columns + 2 * mlp.logits;
    for (int i = 0, at = 0; i <= mlp.depth; ++i) {
      const bool last = i == mlp.depth;
      Layer& layer = layers_[i];
      layer.inputs = i == 0 ? mlp.latents : mlp.hidden[i - 1] + (last && mlp.skip ? mlp.latents : 0);
      layer.outputs = !last ? mlp.hidden[i] : (mlp.noise == Noise::kCell ? 2 : 1) * mlp.columns + mlp.logits;
      layer.in = i == 0 ? z_ : layers_[i - 1].out;
      layer.out = last ? out_ : at;
      layer.weights = size_;
      layer.bias = size_ + int64_t(layer.outputs) * layer.inputs;
      size_ = layer.bias + layer.outputs;
      at += 2 * layer.outputs;
    }
    if (mlp.noise == Noise::kColumn) size_ += mlp.columns;
    value_ = allocate<Vec>(worker, most_panels * stride_);
    gradient_ = allocate<Vec>(worker, most_panels * stride_);
    slope_ = mlp.silu ? allocate<Vec>(worker, most_panels * stride_) : nullptr;
    packed_ = allocate<Vec>(worker, int64_t(most_panels) * 2 * kPanelRows);
    refresh();
  }

  int64_t weight_count() const { return size_; }
  Vec* z(int panel) { return value_ + panel * stride_ + z_; }
  const Vec* dz(int panel) const { return gradient_ + panel * stride_ + z_; }
  Vec* outputs(int panel) { return value_ + panel * stride_ + out_; }
  const Vec* means(int panel) const { return value_ + panel * stride_ + out_; }
  Vec std_of(int panel, int i) const { return likelihood_.std_of(means(panel), i); }
  void probabilities(int panel, Vec* result) const { likelihood_.probabilities(means(panel), result); }
  void curvatures(int panel, const Vec* x, Vec* result) const {
    likelihood_.curvatures(x, means(panel), result);
  }

  // Call when the weights have changed.
  void refresh() { likelihood_.refresh(mlp_.weights + size_ - mlp_.columns); }

  void forward(int panels) {
    for (int i = 0; i <= mlp_.depth; ++i) {
      const Layer& layer = layers_[i];
      const bool hidden = i < mlp_.depth;
      multiply<false>({mlp_.weights + layer.weights, layer.inputs, layer.outputs, layer.inputs,
                       value_ + layer.in, value_ + layer.out, mlp_.weights + layer.bias, false,
                       hidden && !mlp_.silu ? Finish::kRelu : Finish::kNothing, nullptr},
                      panels, stride_, prefetcher);
      for (int panel = 0; panel < panels && hidden && mlp_.silu; ++panel)
        apply_silu(value_ + panel * stride_ + layer.out, slope_ + panel * stride_ + layer.out,
                   2 * layer.outputs);
    }
  }

  // Scores one panel against x, and starts the gradient of that log-likelihood.
  void score(int panel, const Vec* x, Vec* log_lik) {
    likelihood_.evaluate(x, means(panel), gradient_ + panel * stride_ + out_, log_lik);
  }

  // Gradients are linear in a sample's weight, so they go back unweighted and are scaled where used.
  // They come from the first `outputs` of the network, or from all.
  void backward(int panels, int outputs = 0) {
    for (int i = mlp_.depth; i >= 0; --i) {
      const Layer& layer = layers_[i];
      const int hidden = i == 0 ? 0 : mlp_.hidden[i - 1];
      const int depth = i == mlp_.depth && outputs ? outputs : layer.outputs;
      const float* const weights = mlp_.weights + layer.weights;
      if (hidden > 0)
        multiply<true>({weights, layer.inputs, hidden, depth, gradient_ + layer.out, gradient_ + layer.in,
                        nullptr, false, mlp_.silu ? Finish::kTimes : Finish::kWherePositive,
                        (mlp_.silu ? slope_ : value_) + layer.in},
                       panels, stride_, prefetcher);
      if (layer.inputs > hidden)
        multiply<true>({weights + hidden, layer.inputs, mlp_.latents, depth, gradient_ + layer.out,
                        gradient_ + z_, nullptr, mlp_.skip && i < mlp_.depth, Finish::kNothing, nullptr},
                       panels, stride_, prefetcher);
    }
  }

  // The size of the scratch panel that `jacobian` takes.
  int tangent_features() const { return out_ / 2; }

  // [latents, means and logits]: their slopes at panel 0's last forward pass, one latent at a time.
  void jacobian(Vec* tangents, Vec* result) {
    const int outputs = mlp_.columns + mlp_.logits;
    for (int latent = 0; latent < mlp_.latents; ++latent, result += 2 * outputs)
      push_tangents([&](const float* of_latents, int) { return splat(of_latents[latent]); },
                    [](const Vec* of_rows, int i) { return of_rows[i]; }, tangents, result);
  }

  // The same bits for the panel's first row alone, whose latents can then take the lanes.
  void jacobian_of_first_row(Vec* tangents, Vec* result) {
    const int64_t size = 2 * (mlp_.columns + mlp_.logits);
    Vec* const side_by_side = result + (mlp_.latents - 1) * size;  // the last to be written
    for (int first = 0; first < mlp_.latents; first += kPanelRows) {
      const int count = int(least(kPanelRows, mlp_.latents - first));
      const auto columns = [&](const float* of_latents, int half) {
        Vec own{};
        for (int lane = 0; lane < least(kLanes, count - half * kLanes); ++lane)
          own[lane] = of_latents[first + half * kLanes + lane];
        return own;
      };
      push_tangents(
          columns, [](const Vec* of_rows, int i) { return splat(of_rows[i & ~1][0]); }, tangents,
          side_by_side);
      for (int i = 0; i < count; ++i)
        for (int64_t o = 0; o < size; o += 2) {
          Vec* const own = result + (first + i) * size + o;
          own[0] = own[1] = splat(side_by_side[o + i / kLanes][i % kLanes]);
        }
    }
  }

  // Adds the gradient of sum(scale * log_lik), with `scale` [panels, 2].
  void add_weight_gradient(int panels, const Vec* scale, float* total) {
    for (int i = 0; i <= mlp_.depth; ++i) {
      const Layer& layer = layers_[i];
      add_outer_product({gradient_ + layer.out, value_ + layer.in, scale, layer.outputs, layer.inputs, panels,
                         stride_, total + layer.weights},
                        packed_, prefetcher);
      // The columns' raw stds follow the last bias, in the weights as in the panel.
      const int64_t biases = (i == mlp_.depth ? size_ : layers_[i + 1].weights) - layer.bias;
      for (int64_t o = 0; o < biases; ++o) {
        const Vec* d_out = gradient_ + layer.out + 2 * o;
        Vec low{}, high{};
        for (int panel = 0; panel < panels; ++panel, d_out += stride_) {
          low += d_out[0] * scale[2 * panel];
          high += d_out[1] * scale[2 * panel + 1];
        }
        total[layer.bias + o] += sum_lanes(low + high);
      }
    }
  }

 private:
  // A latent's tangent is a unit vector, so `picked` gives each lane a weight. `in_lanes` reads a forward
  // pass.
  template <class Picked, class InLanes>
  void push_tangents(Picked picked, InLanes in_lanes, Vec* tangents, Vec* result) {
    for (int i = 0; i <= mlp_.depth; ++i) {
      const Layer& layer = layers_[i];
      const bool last = i == mlp_.depth;
      const int hidden = i == 0 ? 0 : mlp_.hidden[i - 1];
      const int count = last ? mlp_.columns + mlp_.logits : layer.outputs;
      const float* const weights = mlp_.weights + layer.weights;
      Vec* const out = last ? result : tangents + layer.out;
      const bool reads_z = layer.inputs > hidden;
      for (int64_t o = 0; o < count && reads_z; ++o)
        for (int half = 0; half < 2; ++half)
          out[2 * o + half] = picked(weights + o * layer.inputs + hidden, half);
      if (hidden > 0)
        multiply<false>({weights, layer.inputs, count, hidden, tangents + layer.in, out, nullptr, reads_z,
                         Finish::kNothing, nullptr},
                        1, 0, prefetcher);
      if (last) break;
      if (mlp_.silu)
        for (int o = 0; o < 2 * count; ++o) out[o] *= in_lanes(slope_ + layer.out, o);
      else
        for (int o = 0; o < 2 * count; ++o) out[o] = in_lanes(value_ + layer.out, o) > 0.0f ? out[o] : Vec{};
    }
  }

  struct Layer {
    int inputs, outputs;
    int in, out;            // in a panel, in vectors
    int64_t weights, bias;  // in the weights
  };

  static void apply_silu(Vec* value, Vec* slope, int count) {
    // Two passes: one long chain of dependent operations would leave too few vectors in flight.
    for (int i = 0; i < count; ++i) slope[i] = exp_of(-value[i]);
    for (int i = 0; i < count; ++i) {
      const Vec sigmoid = 1.0f / (1.0f + slope[i]), silu = value[i] * sigmoid;
      value[i] = silu;
      slope[i] = sigmoid + silu * (1.0f - sigmoid);
    }
  }

  const Mlp mlp_;
  Likelihood likelihood_;
  Layer* const layers_;
  int z_ = 0, out_;  // in a panel, in vectors
  int64_t stride_, size_ = 0;
  Vec *value_, *gradient_, *slope_;  // [panels, stride]
  Vec* packed_;
};

}  // namespace
}  // namespace vadfast
