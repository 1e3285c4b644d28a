// The posteriors of one panel of rows: gathered, sampled, updated and written back.
#pragma once

#include "cpu/panel.h"

namespace vadfast {
namespace {

class LatentPanel {
 public:
  PanelRows rows;

  void init(const LatentBatch& posteriors, const Stream& stream, Worker& worker) {
    posteriors_ = posteriors;
    stream_ = stream;
    plane_ = 2 * posteriors.latents;
    state_ = allocate<Vec>(worker, 10 * plane_);
    std_ = state_ + 6 * plane_;
    inverse_std_ = std_ + plane_;
    gradient_ = inverse_std_ + plane_;
  }

  // Takes the batch's rows from place `first`, stopping before `end`.
  void read(int64_t first, int64_t end) {
    rows.set(posteriors_.rows, first, end);
    gather(posteriors_.table, 6 * posteriors_.latents, rows, state_);
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const uint64_t row = uint64_t(stream_.first_row + rows.index[lane] * stream_.row_stride);
      row_low_[lane / kLanes][lane % kLanes] = uint32_t(row);
      row_high_[lane / kLanes][lane % kLanes] = uint32_t(row >> 32);
      steps_[lane / kLanes][lane % kLanes] = uint32_t(posteriors_.steps[rows.index[lane]]);
    }
  }

  void write() const {
    scatter(state_, 6 * posteriors_.latents, rows, posteriors_.table);
    for (int lane = 0; lane < rows.count; ++lane)
      posteriors_.steps[rows.index[lane]] = int32_t(steps_[lane / kLanes][lane % kLanes]);
  }

  void begin_step() {
    for (int i = 0; i < plane_; ++i) {
      std_[i] = exp_of(state_[plane_ + i]);
      inverse_std_[i] = 1.0f / std_[i];
      gradient_[i] = gradient_[plane_ + i] = Vec{};
    }
  }

  // eps is a panel of the latents, rounded up to a multiple of four.
  static int noise_size(int latents) { return 2 * ((latents + 3) / 4 * 4); }

  void draw(int sample, Vec* eps) const {
    for (int block = 0; 8 * block < plane_; ++block) {
      VAD_UNROLL for (int half = 0; half < 2; ++half) {
        Vec four[4];
        normals(stream_.key, row_low_[half], row_high_[half], block, steps_[half], sample, four);
        VAD_UNROLL for (int i = 0; i < 4; ++i) eps[8 * block + 2 * i + half] = four[i];
      }
    }
  }

  // z = mean + std * eps, and log p(z) - log q(z).
  void shift(const Vec* eps, Vec* z, Vec* log_ratio) const {
    for (int half = 0; half < 2; ++half) {
      Vec sum{};
      for (int i = half; i < plane_; i += 2) {
        z[i] = state_[i] + std_[i] * eps[i];
        sum += log_ratio_term(z[i], eps[i], state_[plane_ + i]);
      }
      log_ratio[half] = sum;
    }
  }

  // Adds a sample whose loss gradient is dz_scale * dz.
  void add_sample(bool prior, const Vec* dz, const Vec* dz_scale, const Vec* weight, const Vec* eps) {
    for (int i = 0; i < plane_; ++i)
      add_sample_gradient<Vec>(prior, dz[i] * dz_scale[i & 1], weight[i & 1], eps[i], state_[i], std_[i],
                               inverse_std_[i], gradient_[i], gradient_[plane_ + i]);
  }

  void finish_step(const LatentRule rule) {
    AdamScale<Vec> scale[2];
    for (int half = 0; half < 2; ++half) scale[half] = adam_scale(rule, to_float(steps_[half] += 1));
    Vec *value = state_, *m = value + 2 * plane_, *v = m + 2 * plane_;
    const int learned = rule.learn_std ? 2 * plane_ : plane_;
    for (int i = 0; i < learned; ++i) descend<Vec>(rule, scale[i & 1], gradient_[i], value[i], m[i], v[i]);
  }

 private:
  UVec row_low_[2], row_high_[2], steps_[2];
  LatentBatch posteriors_;
  Stream stream_;
  int plane_;   // vectors in a panel of the latents
  Vec* state_;  // [3, 2, plane], as in the table
  Vec *std_, *inverse_std_;
  Vec* gradient_;  // [2, plane] of mean and log std
};

}  // namespace
}  // namespace vadfast
