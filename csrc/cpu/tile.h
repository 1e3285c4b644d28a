// A tile: a few panels of rows times K samples, taken through a whole step while they are in cache.
#pragma once

#include "cpu/latent_panel.h"
#include "cpu/mlp_panels.h"

namespace vadfast {
namespace {

// Rows times samples in a tile, unless K alone makes it more: enough to pay for a pass over the
// weight gradients, and few enough to stay in L2.
constexpr int kTileRows = 128;

class Tile {
 public:
  MlpPanels mlp;

  Tile(const TileArgs& args, Worker& worker)
      : mlp(args.mlp, groups_for(args.samples) * args.samples, worker),
        args_(args),
        samples_(args.samples),
        noise_size_(LatentPanel::noise_size(args.mlp.latents)),
        x_size_(2 * args.mlp.cells()) {
    const int groups = groups_for(samples_), panels = groups * samples_;
    latents_ = allocate<LatentPanel>(worker, groups);
    for (int group = 0; group < groups; ++group) latents_[group].init(args.posteriors, args.stream, worker);
    x_ = allocate<Vec>(worker, groups * x_size_);
    bound_ = allocate<Vec>(worker, 2 * groups);
    eps_ = allocate<Vec>(worker, panels * noise_size_);
    weight_ = allocate<Vec>(worker, 2 * panels);
    scale_ = allocate<Vec>(worker, 2 * panels);
  }

  int most_rows() const { return groups_for(samples_) * kPanelRows; }

  // Takes places first..end of the batch: at most most_rows().
  void read(int64_t first, int64_t end) {
    first_ = first;
    groups_ = int((end - first + kPanelRows - 1) / kPanelRows);
    for (int group = 0; group < groups_; ++group) {
      latents_[group].read(first + group * kPanelRows, end);
      gather(args_.x, args_.mlp.cells(), latents_[group].rows, x_ + group * x_size_);
      bound_[2 * group] = bound_[2 * group + 1] = Vec{};
    }
  }

  // Samples, decodes, weighs the samples and moves the posteriors.
  void step(const LatentRule& rule) {
    for (int group = 0; group < groups_; ++group) {
      latents_[group].begin_step();
      for (int k = 0, panel = group * samples_; k < samples_; ++k, ++panel) {
        latents_[group].draw(k, eps_ + panel * noise_size_);
        latents_[group].shift(eps_ + panel * noise_size_, mlp.z(panel), weight_ + 2 * panel);
      }
    }
    mlp.forward(panels());
    for (int panel = 0; panel < panels(); ++panel) {
      Vec log_lik[2], *const log_weight = weight_ + 2 * panel;
      mlp.score(panel, x_ + panel / samples_ * x_size_, log_lik);
      for (int half = 0; half < 2; ++half)
        log_weight[half] = rule.prior ? log_weight[half] + log_lik[half] : log_lik[half];
    }
    mlp.backward(panels());
    for (int group = 0; group < groups_; ++group) {
      for (int half = 0; half < 2; ++half)
        bound_[2 * group + half] += normalise(weight_ + 2 * group * samples_ + half);
      for (int k = 0, panel = group * samples_; k < samples_; ++k, ++panel) {
        const Vec *const weight = weight_ + 2 * panel, to_loss[2] = {-weight[0], -weight[1]};
        latents_[group].add_sample(rule.prior, mlp.dz(panel), to_loss, weight, eps_ + panel * noise_size_);
      }
      latents_[group].finish_step(rule);
    }
  }

  // Adds the last step's gradient of the rows' summed loss. `row_weights` may be null.
  void add_weight_gradient(const float* row_weights, float* total) {
    for (int group = 0; group < groups_; ++group) {
      const PanelRows& rows = latents_[group].rows;
      Vec to_loss[2] = {};
      for (int lane = 0; lane < rows.count; ++lane)
        to_loss[lane / kLanes][lane % kLanes] = row_weights ? -row_weights[rows.index[lane]] : -1.0f;
      for (int i = 2 * group * samples_; i < 2 * (group + 1) * samples_; ++i)
        scale_[i] = weight_[i] * to_loss[i & 1];
    }
    mlp.add_weight_gradient(panels(), scale_, total);
  }

  // Writes the posteriors back, with each row's mean bound over the `steps` since read().
  void write(int steps) const {
    for (int group = 0; group < groups_; ++group) {
      latents_[group].write();
      const Vec mean[2] = {bound_[2 * group] / float(steps), bound_[2 * group + 1] / float(steps)};
      store_lanes(mean, latents_[group].rows.count, args_.bound + first_ + group * kPanelRows);
    }
  }

 private:
  static int groups_for(int samples) {
    const int groups = kTileRows / kPanelRows / samples;
    return groups > 1 ? groups : 1;
  }

  int panels() const { return groups_ * samples_; }

  // Turns K log weights, two vectors apart, into weights that sum to 1. Returns the log of their mean.
  Vec normalise(Vec* weight) const {
    if (samples_ > 1) return softmax(weight, samples_, weight) - log_of(float(samples_));
    const Vec only = weight[0];
    weight[0] = splat(1);
    return only;
  }

  const TileArgs args_;
  const int samples_;
  const int64_t noise_size_, x_size_;
  int64_t first_ = 0;
  int groups_ = 0;        // a group is one panel of rows, and has K panels in the decoder
  LatentPanel* latents_;  // [groups]
  Vec* x_;                // [groups, x size]
  Vec* bound_;            // [groups, 2]
  Vec* eps_;              // [panels, noise size]
  Vec *weight_, *scale_;  // [panels, 2]
};

}  // namespace
}  // namespace vadfast
