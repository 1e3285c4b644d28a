// The columns' networks. A vector's lanes are hidden units, so the forward pass, the backward pass and the
// weights' gradients are all one kind of product. A thread trains a network alone, with all of it in cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vadfast {
namespace {

// As in kernels/torch_ops/networks.py.
constexpr int kUnits = 32, kNetworkBatch = 128;
constexpr float kMostLogFactor = 3, kMostSurprise = 4, kMeanSurprise = 0.8f, kSpreadWeight = 0.3f;
constexpr float kLeastError = 0.05f;
constexpr float kMostMean = 1e30f;  // squashed to the same 4 as any double that float32 cannot hold

constexpr int kUnitVectors = kUnits / kLanes;
constexpr int kUnitRows = kLanes == 16 ? 8 : kLanes == 8 ? 3 : 1;  // whose sums fit the registers

// Where each layer begins in a network's weights.
struct NetworkLayout {
  explicit NetworkLayout(int design)
      : design(design), second((design + 1) * kUnits), last(second + (kUnits + 1) * kUnits) {}
  int size() const { return last + 2 * kUnits + 2; }
  const int design, second, last;
};

// A matrix of any strides, so that a transpose costs nothing.
struct Strided {
  const float* at;
  int64_t row, column;
};

// finish(offset, unit, sums) gets each vector of a @ b from row i on, where b is [depth, kUnits].
template <int Rows = kUnitRows, class Finish>
VAD_VECTOR void unit_product(Strided a, const float* b, int rows, int depth, const Finish& finish,
                             int i = 0) {
  for (; i + Rows <= rows; i += Rows) {
    Vec sums[Rows][kUnitVectors] = {};
    for (int k = 0; k < depth; ++k) {
      VAD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(a.at[(i + r) * a.row + k * a.column]);
        VAD_UNROLL for (int v = 0; v < kUnitVectors; ++v) {
          sums[r][v] += factor * load(b + k * kUnits + v * kLanes);
        }
      }
    }
    VAD_UNROLL for (int r = 0; r < Rows; ++r) {
      VAD_UNROLL for (int v = 0; v < kUnitVectors; ++v) {
        finish((i + r) * kUnits + v * kLanes, v * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (Rows > 1) unit_product<Rows / 2>(a, b, rows, depth, finish, i);
}

// The activations of a batch.
struct NetworkPass {
  alignas(64) float first[kNetworkBatch * kUnits], second[kNetworkBatch * kUnits], outputs[2][kNetworkBatch];

  void forward(NetworkLayout layout, const float* weights, Strided design, int rows) {
    layer(design, weights, rows, layout.design, first);
    layer({first, kUnits, 1}, weights + layout.second, rows, kUnits, second);
    const float* const last = weights + layout.last;
    for (int r = 0; r < rows; ++r)
      for (int output = 0; output < 2; ++output) {
        Vec sum{};
        for (int u = 0; u < kUnits; u += kLanes)
          sum += load(second + r * kUnits + u) * load(last + output * kUnits + u);
        outputs[output][r] = sum_lanes(sum) + last[2 * kUnits + output];
      }
  }

  static void layer(Strided in, const float* weights, int rows, int depth, float* out) {
    const float* const bias = weights + depth * kUnits;
    unit_product(in, weights, rows, depth,
                 [=](int at, int unit, Vec sum) { store(out + at, larger(Vec{}, sum + load(bias + unit))); });
  }
};

VAD_VECTOR Vec within(float most, Vec x) { return smaller(splat(most), larger(splat(-most), x)); }
VAD_VECTOR Vec factor_of(Vec output) { return exp_of(within(kMostLogFactor, output)); }

class NetworkTrainer {
 public:
  NetworkTrainer(const TrainNetworksArgs& a, Worker& worker)
      : a_(a),
        layout_(a.design),
        pass_(*static_cast<NetworkPass*>(worker.allocate(sizeof(NetworkPass)))),
        gradient_(static_cast<float*>(worker.allocate(sizeof(float) * layout_.size()))),
        own_(static_cast<float*>(worker.allocate(sizeof(float) * 3 * padded()))) {}

  void train(int64_t network) {
    const int size = layout_.size(), width = a_.design + 2;
    float* const state = a_.state + network * 3 * size;
    for (int part = 0; part < 3; ++part)
      __builtin_memcpy(own_ + part * padded(), state + part * size, 4 * size);
    for (int step = 0; step < a_.steps; ++step) {
      const int64_t first = (a_.steps_done + step) * kNetworkBatch % a_.counts[network];
      const float* const batch = a_.examples + (network * a_.rows + first) * width;
      pass_.forward(layout_, own_, {batch, width, 1}, kNetworkBatch);
      differentiate_loss(batch + a_.design, width);
      backward(batch, width);
      descend(a_.rates[2 * step], a_.rates[2 * step + 1] * a_.lasso[network]);
    }
    for (int part = 0; part < 3; ++part)
      __builtin_memcpy(state + part * size, own_ + part * padded(), 4 * size);
  }

 private:
  int padded() const { return (layout_.size() + 15) / 16 * 16; }

  // The outputs become the mean loss's gradients.
  void differentiate_loss(const float* wanted, int width) {
    for (int r = 0; r < kNetworkBatch; r += kLanes) {
      Vec residual{}, std{};
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* const own = wanted + (r + lane) * width;
        residual[lane] = own[0], std[lane] = own[1];
      }
      const Vec error = std * load(pass_.outputs[0] + r) - residual;
      const Vec spread = larger(splat(1e-9f), std * factor_of(load(pass_.outputs[1] + r)));
      const Vec size = larger(std * kLeastError, larger(error, -error));
      const Vec surprise = smaller(splat(kMostSurprise), size / spread);
      store(pass_.outputs[0] + r, error * std * (1.0f / kNetworkBatch));
      store(pass_.outputs[1] + r, (kMeanSurprise - surprise) * (kSpreadWeight / kNetworkBatch));
    }
  }

  // Each layer's activations become their gradients, once the next layer's weights have had theirs.
  void backward(const float* batch, int width) {
    float *const first = pass_.first, *const second = pass_.second, *const last = gradient_ + layout_.last;
    const float* const back = pass_.outputs[0];
    unit_product({back, kNetworkBatch, 1}, second, 2, kNetworkBatch,
                 [=](int at, int, Vec sum) { store(last + at, sum); });
    for (int output = 0; output < 2; ++output) {
      Vec sum{};
      for (int r = 0; r < kNetworkBatch; r += kLanes) sum += load(pass_.outputs[output] + r);
      last[2 * kUnits + output] = sum_lanes(sum);
    }
    through({back, 1, kNetworkBatch}, own_ + layout_.last, 2, second);
    layer_gradient({first, 1, kUnits}, kUnits, second, gradient_ + layout_.second);

    const float* const matrix = own_ + layout_.second;
    alignas(64) float turned[kUnits * kUnits];
    for (int i = 0; i < kUnits; i += kLanes)
      for (int j = 0; j < kUnits; j += kLanes) {
        Vec block[kLanes];
        VAD_UNROLL for (int k = 0; k < kLanes; ++k) block[k] = load(matrix + (i + k) * kUnits + j);
        transpose(block);
        VAD_UNROLL for (int k = 0; k < kLanes; ++k) store(turned + (j + k) * kUnits + i, block[k]);
      }
    through({second, kUnits, 1}, turned, kUnits, first);
    layer_gradient({batch, 1, width}, a_.design, first, gradient_);
  }

  static void through(Strided back, const float* weights, int depth, float* units) {
    unit_product(back, weights, kNetworkBatch, depth,
                 [=](int at, int, Vec sum) { store(units + at, load(units + at) > 0 ? sum : Vec{}); });
  }

  static void layer_gradient(Strided inputs, int count, const float* back, float* gradient) {
    unit_product(inputs, back, count, kNetworkBatch,
                 [=](int at, int, Vec sum) { store(gradient + at, sum); });
    for (int u = 0; u < kUnits; u += kLanes) {
      Vec sum{};
      for (int r = 0; r < kNetworkBatch; ++r) sum += load(back + r * kUnits + u);
      store(gradient + count * kUnits + u, sum);
    }
  }

  // Adam, then the group lasso's proximal step on the weights that each input feeds.
  void descend(float rate, float shrinkage) {
    float *const m = own_ + padded(), *const v = m + padded();
    for (int i = 0; i < layout_.size(); i += kLanes) {
      const Vec gradient = load_up_to(gradient_ + i, layout_.size() - i);
      const Vec mean = 0.9f * load(m + i) + 0.1f * gradient;
      const Vec square = 0.99f * load(v + i) + 0.01f * gradient * gradient;
      store(m + i, mean);
      store(v + i, square);
      store(own_ + i, load(own_ + i) - rate * mean / (sqrt_of(square) + 1e-8f));
    }
    for (float* fan = own_; fan < own_ + a_.design * kUnits; fan += kUnits) {
      Vec squares{};
      for (int u = 0; u < kUnits; u += kLanes) squares += load(fan + u) * load(fan + u);
      const float norm = __builtin_sqrtf(sum_lanes(squares));
      const float kept = norm > shrinkage ? 1 - shrinkage / norm : 0;
      for (int u = 0; u < kUnits; u += kLanes) store(fan + u, load(fan + u) * kept);
    }
  }

  const TrainNetworksArgs a_;
  const NetworkLayout layout_;
  NetworkPass& pass_;
  float* const gradient_;
  float* const own_;  // [3, padded] an aligned copy of the state
};

void train_networks(const TrainNetworksArgs& a, Worker& worker) {
  NetworkTrainer trainer(a, worker);
  const Range own = worker.share(a.networks, 1);
  for (int64_t network = own.begin; network < own.end; ++network)
    if (a.counts[network] > 0) trainer.train(network);
}

void run_network(const RunNetworkArgs& a, Worker& worker) {
  const NetworkLayout layout(2 * a.inputs);
  NetworkPass& pass = *static_cast<NetworkPass*>(worker.allocate(sizeof(NetworkPass)));
  float* const design = static_cast<float*>(worker.allocate(sizeof(float) * layout.design * kNetworkBatch));
  const Range own = worker.share(a.count * a.draws, kNetworkBatch);
  const auto network_of = [&](int64_t place) { return a.networks ? a.networks[place / a.draws] : 0; };
  for (int64_t first = own.begin, count; first < own.end; first += count) {
    const int64_t network = network_of(first), *const chosen = a.chosen + network * a.inputs;
    for (count = 1; count < least(kNetworkBatch, own.end - first) && network_of(first + count) == network;)
      ++count;
    for (int r = 0; r < count; ++r) {  // design is [2 * inputs, batch]
      const int64_t row = a.rows[(first + r) / a.draws] * a.features, draw = (first + r) % a.draws;
      for (int i = 0; i < a.inputs; ++i) {
        design[i * kNetworkBatch + r] = float(a.mean[(row + chosen[i]) * a.draws + draw]);
        design[(a.inputs + i) * kNetworkBatch + r] = float(2 * a.std[row + chosen[i]]);
      }
    }
    for (int i = 0; i < a.inputs; ++i)
      for (int r = 0; r < count; r += kLanes) {
        const Vec mean = within(kMostMean, load(design + i * kNetworkBatch + r));
        store(design + i * kNetworkBatch + r, mean / (1.0f + 0.25f * larger(mean, -mean)));
      }
    pass.forward(layout, a.weights + network * layout.size(), {design, 1, kNetworkBatch}, int(count));
    for (int r = 0; r < count; r += kLanes) store(pass.outputs[1] + r, factor_of(load(pass.outputs[1] + r)));
    for (int r = 0; r < count; ++r) {
      a.shifts[first + r] = pass.outputs[0][r];
      a.factors[first + r] = pass.outputs[1][r];
    }
  }
}

}  // namespace
}  // namespace vadfast
