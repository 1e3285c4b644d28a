// One round of Gauss-Newton steps towards each row's posterior mode. A vector's lanes are rows, so the
// linear algebra is the textbook's scalar one. kernels/gauss_newton.py has the method.
#pragma once

#include "cpu/mlp_panels.h"

namespace vadfast {
namespace {

constexpr float kShorter = 0.35f, kLonger = 2.0f;  // as in kernels/gauss_newton.py

class NewtonPanel {
 public:
  NewtonPanel(const NewtonArgs& a, Worker& worker)
      : a_(a),
        mlp_(a.mlp, 1, worker),
        latents_(a.mlp.latents),
        located_(a.mlp.columns + a.mlp.logits),
        stds_(a.mlp.noise == Noise::kCell ? a.mlp.columns : 0) {
    const auto panel = [&](int64_t features) { return allocate<Vec>(worker, 2 * features); };
    x_ = panel(a.mlp.cells());
    z_ = panel(latents_), gradient_ = panel(latents_), step_ = panel(latents_);
    outputs_ = panel(located_ + stds_), tried_stds_ = panel(stds_), held_stds_ = panel(stds_);
    tangents_ = panel(mlp_.tangent_features());
    jacobian_ = panel(int64_t(latents_) * located_), curvature_ = panel(located_);
    root_ = panel(latents_ * latents_), inverse_diagonal_ = panel(latents_);
  }

  void run(int64_t first) {
    PanelRows rows;
    rows.set(nullptr, first, a_.rows);
    gather(a_.x, a_.mlp.cells(), rows, x_);
    gather(a_.z, latents_, rows, z_);
    Vec log_joint[2], tried[2], size[2] = {splat(1), splat(1)}, left[2];
    copy(z_, latents_, mlp_.z(0));
    mlp_.forward(1);
    copy(mlp_.outputs(0) + 2 * located_, stds_, held_stds_);
    evaluate(log_joint);
    const IVec all[2] = {~IVec{}, ~IVec{}};
    accept(all);
    factorise(rows.count);
    for (int step = 0; step < a_.steps; ++step) {
      solve(left);
      for (int i = 0; i < 2 * latents_; ++i) mlp_.z(0)[i] = z_[i] + size[i & 1] * step_[i];
      mlp_.forward(1);
      evaluate(tried);
      const IVec better[2] = {tried[0] > log_joint[0], tried[1] > log_joint[1]};
      accept(better);
      for (int half = 0; half < 2; ++half) {
        log_joint[half] = better[half] ? tried[half] : log_joint[half];
        size[half] = better[half] ? smaller(splat(1), kLonger * size[half]) : kShorter * size[half];
      }
    }
    solve(left);
    copy(outputs_, located_ + stds_, mlp_.outputs(0));
    mlp_.score(0, x_, tried);
    store_lanes(tried, rows.count, a_.log_lik + first);
    store_lanes(left, rows.count, a_.left + first);
    Vec log_det[2] = {};
    for (int i = 0; i < 2 * latents_; ++i) log_det[i & 1] += 2.0f * log_of(root(i / 2, i / 2, i & 1));
    store_lanes(log_det, rows.count, a_.log_det + first);
    scatter(z_, latents_, rows, a_.mode);
    scatter(outputs_, located_ + stds_, rows, a_.outputs);
    if (a_.root) scatter(root_, latents_ * latents_, rows, a_.root);
  }

 private:
  static void copy(const Vec* from, int features, Vec* to) {
    for (int i = 0; i < 2 * features; ++i) to[i] = from[i];
  }

  // The log joint of the point just decoded, under the held stds. Its likelihood's gradient is left in dz.
  void evaluate(Vec* log_joint) {
    Vec* const stds = mlp_.outputs(0) + 2 * located_;
    copy(stds, stds_, tried_stds_);
    copy(held_stds_, stds_, stds);
    mlp_.score(0, x_, log_joint);
    mlp_.backward(1, located_);
    for (int i = 0; i < 2 * latents_; ++i) log_joint[i & 1] -= 0.5f * mlp_.z(0)[i] * mlp_.z(0)[i];
  }

  // Moves these lanes to the point just evaluated.
  void accept(const IVec* lanes) {
    const Vec *const z = mlp_.z(0), *const dz = mlp_.dz(0), *const out = mlp_.outputs(0);
    for (int i = 0; i < 2 * latents_; ++i) {
      z_[i] = lanes[i & 1] ? z[i] : z_[i];
      gradient_[i] = lanes[i & 1] ? dz[i] - z[i] : gradient_[i];
    }
    for (int i = 0; i < 2 * located_; ++i) outputs_[i] = lanes[i & 1] ? out[i] : outputs_[i];
    Vec* const stds = outputs_ + 2 * located_;
    for (int i = 0; i < 2 * stds_; ++i) stds[i] = lanes[i & 1] ? tried_stds_[i] : stds[i];
  }

  Vec* tangent(int latent) const { return jacobian_ + 2 * int64_t(latent) * located_; }
  Vec& root(int i, int j, int half) const { return root_[2 * (i * latents_ + j) + half]; }

  // root = the Cholesky factor of I + J' W J.
  void factorise(int rows) {
    if (rows == 1)
      mlp_.jacobian_of_first_row(tangents_, jacobian_);
    else
      mlp_.jacobian(tangents_, jacobian_);
    mlp_.curvatures(0, x_, curvature_);
    for (int i = 0; i < latents_; ++i) centre_logits(tangent(i));
    for (int o = 0; o < 2 * located_; ++o) curvature_[o] = sqrt_of(curvature_[o]);
    for (int i = 0; i < latents_; ++i) {
      Vec* const own = tangent(i);
      for (int o = 0; o < 2 * located_; ++o) own[o] *= curvature_[o];
      for (int j = 0; j <= i; j += 4) {
        const Vec* other[4];
        for (int b = 0; b < 4; ++b) other[b] = tangent(int(least(j + b, i)));
        Vec sum[4][2] = {};
        for (int o = 0; o < 2 * located_; o += 2) {
          VAD_UNROLL for (int b = 0; b < 8; ++b) sum[b / 2][b & 1] +=
              own[o + (b & 1)] * other[b / 2][o + (b & 1)];
        }
        VAD_UNROLL for (int b = 0; b < 8; ++b) if (j + b / 2 <= i) root(i, j + b / 2, b & 1) =
            sum[b / 2][b & 1];
      }
    }
    for (int j = 0; j < latents_; ++j) {
      for (int i = j; i < latents_; ++i) {
        for (int half = 0; half < 2; ++half) {
          Vec rest = root(i, j, half);
          for (int k = 0; k < j; ++k) rest -= root(i, k, half) * root(j, k, half);
          Vec& inverse = inverse_diagonal_[2 * j + half];
          // The prior alone makes a pivot 1, so anything less is rounding.
          if (i == j) inverse = 1.0f / (root(j, j, half) = sqrt_of(1.0f + larger(Vec{}, rest)));
          if (i > j) root(i, j, half) = rest * inverse;
        }
      }
    }
  }

  // A softmax's Fisher information is the covariance of its logits' slopes under its probabilities.
  void centre_logits(Vec* slopes) const {
    for (int c = 0, at = 2 * a_.mlp.columns; c < a_.mlp.categoricals; at += 2 * a_.mlp.classes[c++]) {
      const int end = at + 2 * a_.mlp.classes[c];
      Vec mean[2] = {};
      for (int o = at; o < end; ++o) mean[o & 1] += curvature_[o] * slopes[o];
      for (int o = at; o < end; ++o) slopes[o] -= mean[o & 1];
    }
  }

  // The full step, and the gain that the quadratic model expects of it.
  void solve(Vec* gain) {
    gain[0] = gain[1] = Vec{};
    for (int i = 0; i < 2 * latents_; ++i) {
      Vec rest = gradient_[i];
      for (int k = 0; k < i / 2; ++k) rest -= root(i / 2, k, i & 1) * step_[2 * k + (i & 1)];
      step_[i] = rest * inverse_diagonal_[i];
      gain[i & 1] += 0.5f * step_[i] * step_[i];
    }
    for (int i = 2 * latents_ - 1; i >= 0; --i) {
      Vec rest = step_[i];
      for (int k = latents_ - 1; k > i / 2; --k) rest -= root(k, i / 2, i & 1) * step_[2 * k + (i & 1)];
      step_[i] = rest * inverse_diagonal_[i];
    }
  }

  const NewtonArgs a_;
  MlpPanels mlp_;
  const int latents_, located_, stds_;  // the means and logits, and the raw stds that follow them
  Vec *x_, *z_, *gradient_, *step_;
  Vec *outputs_, *tried_stds_, *held_stds_;
  Vec *tangents_, *jacobian_, *curvature_;  // the second is [latents, located]
  Vec *root_, *inverse_diagonal_;
};

void gauss_newton(const NewtonArgs& a, Worker& worker) {
  NewtonPanel panel(a, worker);
  for (int64_t first; (first = worker.next_ticket() * kPanelRows) < a.rows;) panel.run(first);
}

}  // namespace
}  // namespace vadfast
