// What one feature's network, trees and slopes make of its cells' inputs. A vector's lanes are cells.
//
// The trees' inputs, thresholds and leaves have half precision, so a vector of 16-bit lanes holds a whole
// panel. Every node is tested for all of it, and the tests then select among the leaves, with no gather.
#pragma once

#include "cpu/matmul.h"
#include "cpu/networks.h"

namespace vadfast {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr int kSidePanels = kLanes == 16 ? 4 : 2;  // that go through a tree side by side
// As in kernels/torch_ops/cells.py, and in keys.py and mending.py of vadfast/regressions.
constexpr float kMostTreeInput = 6e4f, kGapOffset = 32, kMostKeyInput = 4, kMostFactor = 2.5f, kMostTerm = 4;
constexpr int kFactors = 6;

// Rounds to half precision. The result is a 16-bit integer that orders numbers as their values do.
VAD_VECTOR UVec half_order(Vec x) {
  const UVec size = UVec(x) & 0x7FFFFFFFu;
  const UVec normal = (size - (112u << 23) + 0xFFFu + (size >> 13 & 1)) >> 13;
  const UVec tiny = UVec(Vec(size) + 0.5f) - 0x3F000000u;  // the sum's last bit is worth 2^-24
  const UVec bits = Vec(size) < 0x1p-14f ? tiny : normal;
  return (x < 0.0f ? -bits : bits) & 0xFFFFu;
}

// From the half in each lane's upper 16 bits.
VAD_VECTOR Vec from_half(UVec bits) {
  const UVec size = (bits & 0x7FFF0000u) >> 3;
  const Vec value = IVec(size) < (1 << 23) ? Vec(size + (113u << 23)) - 0x1p-14f : Vec(size + (112u << 23));
  return Vec(UVec(value) | (bits & 0x80000000u));
}

template <int Panels>
struct Selected {
  Shorts leaf[Panels];
};

// `inputs` is [2 kInputs, kSidePanels].
template <int Panels, int Node = 0>
VAD_VECTOR Selected<Panels> select_leaves(const Tree& tree, const Shorts* inputs) {
  Selected<Panels> result;
  if constexpr (Node >= kTreeNodes) {
    VAD_UNROLL for (int p = 0; p < Panels; ++p) result.leaf[p] =
        Shorts(UVec{} + tree.leaves[Node - kTreeNodes]);
  } else {
    const Selected<Panels> left = select_leaves<Panels, 2 * Node + 1>(tree, inputs);
    const Selected<Panels> right = select_leaves<Panels, 2 * Node + 2>(tree, inputs);
    const Shorts threshold = Shorts(UVec{} + tree.thresholds[Node]);
    const Shorts* const own = inputs + tree.inputs[Node] * kSidePanels;
    VAD_UNROLL for (int p = 0; p < Panels; ++p) result.leaf[p] =
        own[p] > threshold ? right.leaf[p] : left.leaf[p];
  }
  return result;
}

class Corrector {
 public:
  explicit Corrector(const CorrectArgs& a) : a_(a) {}

  void run(int64_t first) {
    const int panels = int(least(kSidePanels, (a_.cells - first + kPanelRows - 1) / kPanelRows));
    for (int p = 0; p < panels; ++p) {
      const int64_t at = first + p * kPanelRows;
      for (int i = 0; i < 2 * kInputs; ++i) {
        means_[i] = load(a_.means + i / 2 * a_.stride + at + i % 2 * kLanes);
        stds_[i] = load(a_.stds + i / 2 * a_.stride + at + i % 2 * kLanes);
      }
      if (a_.network) run_network(at);
      if (a_.tree_count || a_.tree_inputs) set_tree_inputs(p, at);
      for (int half = 0; half < 2; ++half) add_slopes(half, at + half * kLanes);
    }
    if (panels == kSidePanels) return run_trees<kSidePanels>(0, first);
    for (int p = 0; p < panels; ++p) run_trees<1>(p, first + p * kPanelRows);
  }

 private:
  void run_network(int64_t at) {
    const NetworkLayout layout(2 * kInputs);
    Vec design[4 * kInputs], first[2 * kUnits], second[2 * kUnits], outputs[4];
    for (int i = 0; i < 2 * kInputs; ++i) {
      const Vec mean = within(kMostMean, means_[i]);
      design[i] = mean / (1.0f + 0.25f * larger(mean, -mean));
      design[2 * kInputs + i] = 2.0f * stds_[i];
    }
    layer(a_.network, 2 * kInputs, design, first);
    layer(a_.network + layout.second, kUnits, first, second);
    const float* const last = a_.network + layout.last;
    multiply<false>(
        {last, kUnits, 2, kUnits, second, outputs, last + 2 * kUnits, false, Finish::kNothing, nullptr}, 1, 0,
        idle_);
    for (int half = 0; half < 2; ++half) {
      store(a_.shifts + at + half * kLanes, outputs[half]);
      store(a_.log_factors + at + half * kLanes, within(kMostLogFactor, outputs[2 + half]));
    }
  }

  void layer(const float* weights, int depth, const Vec* in, Vec* out) {
    const float* const bias = weights + depth * kUnits;
    multiply<true>({weights, kUnits, kUnits, depth, in, out, bias, false, Finish::kNothing, nullptr}, 1, 0,
                   idle_);
    for (int i = 0; i < 2 * kUnits; ++i) out[i] = larger(Vec{}, out[i]);
  }

  // As `tree_inputs` in kernels/torch_ops/cells.py. A panel's first half takes each lane's lower 16 bits.
  void set_tree_inputs(int panel, int64_t at) {
    for (int i = 0; i < kInputs; ++i) {
      UVec plain[2], moved[2];
      for (int half = 0; half < 2; ++half) {
        const Vec mean = means_[2 * i + half], mirror = stds_[2 * (kInputs - 1 - i) + half];
        const Vec input = i == 0 ? mean : i == kInputs - 1 ? mirror : mean == means_[half] ? mirror : mean;
        const Vec offset = stds_[2 * i + half] > 0.0f ? splat(kGapOffset) : Vec{};
        plain[half] = half_order(within(kMostTreeInput, input));
        moved[half] = half_order(within(kGapOffset / 2, mean) + offset);
        if (a_.tree_inputs)
          store(reinterpret_cast<float*>(a_.tree_inputs) + i * a_.stride + at + half * kLanes,
                Vec(IVec(plain[half] << 16) >> 16));
      }
      tree_inputs_[i * kSidePanels + panel] = Shorts(plain[0] | plain[1] << 16);
      tree_inputs_[(kInputs + i) * kSidePanels + panel] = Shorts(moved[0] | moved[1] << 16);
    }
  }

  template <int Panels>
  void run_trees(int panel, int64_t at) const {
    Vec sums[2 * Panels] = {};
    for (int64_t tree = 0; tree < a_.tree_count; ++tree) {
      const Selected<Panels> found = select_leaves<Panels>(a_.trees[tree], tree_inputs_ + panel);
      VAD_UNROLL for (int p = 0; p < Panels; ++p) {
        sums[2 * p] += from_half(UVec(found.leaf[p]) << 16);
        sums[2 * p + 1] += from_half(UVec(found.leaf[p]));
      }
    }
    for (int i = 0; i < 2 * Panels; ++i) store(a_.sums + at + i * kLanes, sums[i]);
  }

  void add_slopes(int half, int64_t at) const {
    const Vec* const means = means_ + half;
    for (int key = 0; key < a_.keys; ++key) {
      Vec line{};
      for (int i = 0; i < kInputs; ++i)
        line += a_.key_slopes[key * a_.key_stride + i] * within(kMostKeyInput, means[2 * i]);
      store(a_.lines + key * a_.stride + at, line);
    }
    if (!a_.mending) return;
    Vec factors[kFactors], sums[2] = {};
    const float* slopes = a_.mending;
    const auto add = [&](Vec term) {
      for (Vec& sum : sums) sum += *slopes++ * within(kMostTerm, term);
    };
    for (int i = 0; i < kFactors; ++i)
      factors[i] = means[2 * i + 2] == means[0] ? Vec{} : within(kMostFactor, means[2 * i + 2]);
    for (int i = 0; i < kFactors; ++i)
      for (int j = i + 1; j < kFactors; ++j) add(factors[i] * factors[j]);
    for (int i = 0; i < kInputs; ++i) add(means[2 * i]);
    for (int sort = 0; sort < 2; ++sort) store(a_.mended + sort * a_.stride + at, sums[sort]);
  }

  const CorrectArgs a_;
  Vec means_[2 * kInputs], stds_[2 * kInputs];  // of one panel
  Shorts tree_inputs_[2 * kInputs * kSidePanels];
  Prefetcher idle_;
};

void correct(const CorrectArgs& a, Worker& worker) {
  Corrector corrector(a);
  const Range own = worker.share(a.cells, kSidePanels * kPanelRows);
  for (int64_t first = own.begin; first < own.end; first += kSidePanels * kPanelRows) corrector.run(first);
}

}  // namespace
}  // namespace vadfast
