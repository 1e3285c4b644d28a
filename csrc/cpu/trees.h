// Grows and runs regression trees, as kernels/torch_ops/trees.py defines them. In growing, a vector's lanes
// are inputs, so one pass over a node's cells tries a split on each of them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vadfast {
namespace {

template <int Outputs>
class TreeGrower {
 public:
  TreeGrower(const GrowTreesArgs& a, Worker& worker)
      : a_(a),
        order_(static_cast<int32_t*>(worker.allocate(sizeof(int32_t) * a.most_cells))),
        right_(static_cast<int32_t*>(worker.allocate(sizeof(int32_t) * a.most_cells))) {}

  void grow(int64_t tree) {
    const int64_t first = a_.ranges[2 * tree], count = a_.ranges[2 * tree + 1] - first;
    inputs_ = a_.inputs + first * a_.width;
    targets_ = a_.targets + first * Outputs;
    chances_ = a_.chances + tree * a_.nodes * 2;
    splits_ = a_.splits + tree * a_.nodes;
    thresholds_ = a_.thresholds + tree * a_.nodes;
    for (int32_t cell = 0; cell < count; ++cell) order_[cell] = cell;
    split(0, order_, count);
  }

 private:
  // Splits this node, and then those below it. A node that is not split keeps its infinite threshold.
  void split(int node, int32_t* cells, int64_t count) {
    if (node >= a_.nodes || count < 2 * a_.least_cells) return;
    float candidates[kMostTreeInputs], gains[kMostTreeInputs];
    const float* one = row(cells[least(int64_t(chances_[2 * node] * float(count)), count - 1)]);
    const float* other = row(cells[least(int64_t(chances_[2 * node + 1] * float(count)), count - 1)]);
    for (int i = 0; i < a_.width; i += kLanes)
      store(candidates + i, 0.5f * (load(one + i) + load(other + i)));
    for (int i = 0; i < a_.width; i += kTreeInputStep) score<false>(cells, count, i, candidates + i, gains + i);

    const int best = first_best(gains, a_.width);
    if (best < 0) return split(2 * node + 1, cells, count);  // which tries other thresholds
    splits_[node] = uint8_t(best);
    thresholds_[node] = a_.refines ? refined(cells, count, best, candidates[best]) : candidates[best];
    if (2 * node + 1 >= a_.nodes) return;
    const int64_t on_left = partition(cells, count, best, thresholds_[node]);
    split(2 * node + 1, cells, on_left);
    split(2 * node + 2, cells + on_left, count - on_left);
  }

  // The best of `threshold` and of the input's values in cells that are evenly spaced in the node's order.
  float refined(const int32_t* cells, int64_t count, int input, float threshold) const {
    float candidates[kTreeInputStep] = {threshold}, gains[kTreeInputStep];
    for (int i = 1; i < kTreeInputStep; ++i) candidates[i] = row(cells[i * count / kTreeInputStep])[input];
    score<true>(cells, count, input, candidates, gains);
    return candidates[first_best(gains, kTreeInputStep)];
  }

  // Or -1 if every gain is.
  static int first_best(const float* gains, int count) {
    int best = -1;
    float best_gain = -1;
    for (int i = 0; i < count; ++i) {
      best = gains[i] > best_gain ? i : best;
      best_gain = gains[i] > best_gain ? gains[i] : best_gain;
    }
    return best;
  }

  // The gains of kTreeInputStep thresholds, or -1 where a side would have too few cells. They are of the
  // inputs from `first`, or all of that one.
  template <bool OneInput>
  void score(const int32_t* cells, int64_t count, int first, const float* candidates, float* gains) const {
    constexpr int kVectors = kTreeInputStep / kLanes;
    Vec limit[kVectors], left_sums[kVectors][Outputs] = {}, sums[Outputs] = {};
    IVec left_counts[kVectors] = {};
    VAD_UNROLL for (int v = 0; v < kVectors; ++v) limit[v] = load(candidates + v * kLanes);
    for (int64_t i = 0; i < count; ++i) {
      const float *inputs = row(cells[i]) + first, *targets = targets_ + int64_t(cells[i]) * Outputs;
      VAD_UNROLL for (int k = 0; k < Outputs; ++k) sums[k] += splat(targets[k]);
      VAD_UNROLL for (int v = 0; v < kVectors; ++v) {
        const IVec is_left = (OneInput ? splat(*inputs) : load(inputs + v * kLanes)) <= limit[v];  // -1 where true
        left_counts[v] -= is_left;
        VAD_UNROLL for (int k = 0; k < Outputs; ++k) {
          left_sums[v][k] += Vec(is_left & IVec(splat(targets[k])));
        }
      }
    }
    VAD_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec on_left = to_float(UVec(left_counts[v])), on_right = float(count) - on_left;
      Vec gain{};
      VAD_UNROLL for (int k = 0; k < Outputs; ++k) {
        const Vec excess = left_sums[v][k] - sums[k] * on_left / float(count);
        gain += excess * excess / (on_left * on_right);
      }
      store(gains + v * kLanes, smaller(on_left, on_right) >= float(a_.least_cells) ? gain : splat(-1));
    }
  }

  // Keeps the order on each side, and has no branch that the data decide. Returns the cells on the left.
  int64_t partition(int32_t* cells, int64_t count, int input, float threshold) const {
    int64_t on_left = 0, on_right = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t cell = cells[i];
      const bool is_right = row(cell)[input] > threshold;
      cells[on_left] = right_[on_right] = cell;
      on_left += !is_right;
      on_right += is_right;
    }
    __builtin_memcpy(cells + on_left, right_, sizeof(int32_t) * on_right);
    return on_left;
  }

  const float* row(int32_t cell) const { return inputs_ + int64_t(cell) * a_.width; }

  const GrowTreesArgs& a_;
  int32_t *order_, *right_;
  const float *inputs_ = nullptr, *targets_ = nullptr, *chances_ = nullptr;
  uint8_t* splits_ = nullptr;
  float* thresholds_ = nullptr;
};

// The number of targets is compiled in, so that their sums stay in registers.
template <int Outputs = kMostTreeTargets>
void grow_with_targets(const GrowTreesArgs& a, Worker& worker) {
  if constexpr (Outputs > 1)
    if (a.outputs < Outputs) return grow_with_targets<Outputs - 1>(a, worker);
  TreeGrower<Outputs> grower(a, worker);
  for (int64_t tree; (tree = worker.next_ticket()) < a.trees;) grower.grow(tree);
}

void grow_trees(const GrowTreesArgs& a, Worker& worker) { grow_with_targets(a, worker); }

// Each step down a tree waits for two loads, so this many walks go side by side.
constexpr int kWalks = 16;

// Adds one tree's leaves to the sums of kWalks cells from `cell`. A constant `width` saves registers.
VAD_VECTOR void walk_one_tree(const RunTreesArgs& a, int64_t tree, int64_t cell, int64_t width) {
  const uint8_t* splits = a.splits + tree * a.nodes;
  const float *thresholds = a.thresholds + tree * a.nodes, *leaves = a.leaves + tree * (a.nodes + 1);
  const float* inputs = a.inputs + cell * width;
  int64_t node[kWalks] = {};
  for (int below = a.nodes; below > 0; below /= 2) {
    VAD_UNROLL for (int i = 0; i < kWalks; ++i) {
      node[i] = 2 * node[i] + 1 + (inputs[i * width + splits[node[i]]] > thresholds[node[i]]);
    }
  }
  VAD_UNROLL for (int i = 0; i < kWalks; ++i) a.sums[cell + i] += leaves[node[i] - a.nodes];
}

// Collects walks of any cells down any trees, and adds their leaves to the sums in the order that they came.
class MixedWalks {
 public:
  explicit MixedWalks(const RunTreesArgs& a) : a_(a) {}

  void add(int64_t tree, int64_t cell) {
    trees_[count_] = tree;
    cells_[count_] = cell;
    if (++count_ == kWalks) finish();
  }

  // Places past the count hold an earlier walk, or the first cell and tree, so they are safe to read.
  void finish() {
    if (!count_) return;
    int64_t node[kWalks] = {};
    for (int below = a_.nodes; below > 0; below /= 2) {
      VAD_UNROLL for (int i = 0; i < kWalks; ++i) {
        const int64_t at = trees_[i] * a_.nodes + node[i];
        node[i] = 2 * node[i] + 1 + (a_.inputs[cells_[i] * a_.width + a_.splits[at]] > a_.thresholds[at]);
      }
    }
    for (int i = 0; i < count_; ++i)
      a_.sums[cells_[i]] += a_.leaves[trees_[i] * (a_.nodes + 1) + node[i] - a_.nodes];
    count_ = 0;
  }

 private:
  const RunTreesArgs& a_;
  int64_t trees_[kWalks] = {}, cells_[kWalks] = {};
  int count_ = 0;
};

// Neighbours with the same trees go through them a tree at a time, which keeps that tree in cache.
void run_trees(const RunTreesArgs& a, Worker& worker) {
  constexpr int kTicket = 256;
  MixedWalks mixed(a);
  for (int64_t top; (top = worker.next_ticket() * kTicket) < a.cells;) {
    const int64_t bottom = least(top + kTicket, a.cells);
    for (int64_t cell = top; cell < bottom; ++cell) a.sums[cell] = 0;
    for (int64_t begin = top, end = top; begin < bottom; begin = end) {
      const int64_t first = a.first[begin], stop = a.stop[begin];
      while (end < bottom && a.first[end] == first && a.stop[end] == stop) ++end;
      for (int64_t tree = first; tree < stop; ++tree) {
        int64_t cell = begin;
        for (; cell + kWalks <= end; cell += kWalks) {
          if (a.width == kTreeInputStep)
            walk_one_tree(a, tree, cell, kTreeInputStep);
          else
            walk_one_tree(a, tree, cell, a.width);
        }
        for (; cell < end; ++cell) mixed.add(tree, cell);
      }
    }
  }
  mixed.finish();
}

}  // namespace
}  // namespace vadfast
