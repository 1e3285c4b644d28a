// The three matrix products of a layer. Each keeps a block of up to kBlock x 2 vectors in registers,
// broadcasting one operand and streaming the other. Weights are read where they lie, unpacked.
#pragma once

#include "cpu/prefetch.h"

namespace vadfast {
namespace {

#if VAD_LANES == 16 || defined(__aarch64__)
constexpr int kBlock = 12;  // 32 registers
#else
constexpr int kBlock = 6;  // 16 registers
#endif
constexpr int kDepthChunk = 16384 / (4 * kPanelRows);  // features of a panel that fill half of L1
constexpr int kBlockChunk = 32;                        // blocks whose weights stay in L2 across panels

// Cuts 0..total into near-equal blocks, since a short last block would leave the FMA units idle.
struct Blocks {
  int count, size, longer;
  explicit Blocks(int total, int most)
      : count((total + most - 1) / most), size(total / count), longer(total % count) {}
  int start(int block) const { return block * size + int(least(block, longer)); }
  int length(int block) const { return size + (block < longer); }
};

// Calls run(std::integral_constant<int, rows>).
template <int Most = kBlock, class Run>
VAD_VECTOR void with_rows(int rows, Run run) {
  if (rows == Most)
    run(std::integral_constant<int, Most>{});
  else if constexpr (Most > 1)
    with_rows<Most - 1>(rows, run);
}

// sum[m] += a[m * row_step + d * depth_step] * b[2 d], over d.
template <int M, int Halves>
VAD_VECTOR void accumulate(Vec (&sum)[M][Halves], const float* a, int64_t row_step, int64_t depth_step,
                           const Vec* b, int depth) {
  _Pragma("GCC unroll 4") for (int d = 0; d < depth; ++d, a += depth_step, b += 2) {
    VAD_UNROLL for (int m = 0; m < M; ++m) {
      const Vec factor = splat(a[m * row_step]);
      VAD_UNROLL for (int half = 0; half < Halves; ++half) sum[m][half] += factor * b[half];
    }
  }
}

enum class Finish { kNothing, kRelu, kWherePositive, kTimes };

// out = finish(start + weights x in), for each panel.
struct Product {
  const float* weights;  // [outputs, depth], or [depth, outputs] if transposed
  int64_t weight_stride;
  int outputs, depth;
  const Vec* in;
  Vec* out;
  const float* bias;  // start from this, if not null
  bool add;           // or from out
  Finish finish;
  const Vec* gate;  // as out: the operand of kWherePositive and kTimes
};

template <int M, bool Transposed>
__attribute__((noinline)) void product_block(const Product& p, int first, int64_t panel) {
  Vec sum[M][2];
  Vec* const out = p.out + panel + 2 * first;
  if (p.add) {
    VAD_UNROLL for (int m = 0; m < M; ++m) sum[m][0] = out[2 * m], sum[m][1] = out[2 * m + 1];
  } else if (p.bias) {
    VAD_UNROLL for (int m = 0; m < M; ++m) sum[m][0] = sum[m][1] = splat(p.bias[first + m]);
  } else {
    VAD_UNROLL for (int m = 0; m < M; ++m) sum[m][0] = sum[m][1] = Vec{};
  }
  if (Transposed)
    accumulate(sum, p.weights + first, 1, p.weight_stride, p.in + panel, p.depth);
  else
    accumulate(sum, p.weights + first * p.weight_stride, p.weight_stride, 1, p.in + panel, p.depth);

  const auto put = [&](auto finish) __attribute__((always_inline)) {
    VAD_UNROLL for (int m = 0; m < M; ++m) {
      out[2 * m] = finish(sum[m][0], 2 * m);
      out[2 * m + 1] = finish(sum[m][1], 2 * m + 1);
    }
  };
  if (p.finish == Finish::kNothing) return put([](Vec v, int) { return v; });
  if (!Transposed) return put([](Vec v, int) { return larger(Vec{}, v); });
  const Vec* const gate = p.gate + panel + 2 * first;
  if (p.finish == Finish::kTimes) return put([gate](Vec v, int i) { return v * gate[i]; });
  put([gate](Vec v, int i) { return gate[i] > 0.0f ? v : Vec{}; });
}

template <bool Transposed>
void multiply(const Product& whole, int panels, int64_t panel_stride, Prefetcher& prefetcher) {
  const Blocks chunks(whole.depth, kDepthChunk), blocks(whole.outputs, kBlock);
  for (int chunk = 0; chunk < chunks.count; ++chunk) {
    Product p = whole;
    p.weights += chunks.start(chunk) * (Transposed ? p.weight_stride : 1);
    p.in += 2 * chunks.start(chunk);
    p.depth = chunks.length(chunk);
    p.add |= chunk > 0;
    if (chunk < chunks.count - 1) p.finish = Finish::kNothing;
    for (int start = 0; start < blocks.count; start += kBlockChunk)
      for (int panel = 0; panel < panels; ++panel)
        for (int block = start; block < least(blocks.count, start + kBlockChunk); ++block) {
          prefetcher.tick();
          with_rows(blocks.length(block), [&](auto m) {
            product_block<m, Transposed>(p, blocks.start(block), panel * panel_stride);
          });
        }
  }
}

// gradient[o][i] += sum over the panels' rows r of d_out[o][r] * scale[r] * in[i][r].
struct OuterProduct {
  const Vec *d_out, *in;
  const Vec* scale;  // [panels, 2]
  int outputs, inputs, panels;
  int64_t panel_stride;
  float* gradient;  // [outputs, inputs], and a vector's room after it
};

template <int M, int Halves>
__attribute__((noinline)) void outer_block(const OuterProduct& p, int first, const Vec* packed,
                                           float* gradient) {
  Vec sum[M][Halves];
  VAD_UNROLL for (int m = 0; m < M; ++m) {
    VAD_UNROLL for (int half = 0; half < Halves; ++half) sum[m][half] = Vec{};
  }
  const Vec* d_out = p.d_out + 2 * first;
  for (int panel = 0; panel < p.panels; ++panel, d_out += p.panel_stride, packed += 2 * kPanelRows)
    accumulate(sum, reinterpret_cast<const float*>(d_out), kPanelRows, 1, packed, kPanelRows);
  // Lanes past the row's end hold zeros, so adding them to what follows is harmless.
  const int64_t inputs = p.inputs;
  VAD_UNROLL for (int m = 0; m < M; ++m) {
    VAD_UNROLL for (int half = 0; half < Halves; ++half) {
      float* const to = gradient + (first + m) * inputs + half * kLanes;
      store(to, load(to) + sum[m][half]);
    }
  }
}

// This product sums over rows, so its lanes are inputs: `packed` takes kPanelRows of them at a time,
// transposed, as [panels * kPanelRows, 2] vectors.
inline void add_outer_product(const OuterProduct& p, Vec* packed, Prefetcher& prefetcher) {
  const Blocks blocks(p.outputs, kBlock);
  for (int first = 0; first < p.inputs; first += kPanelRows) {
    const int halves = p.inputs - first > kLanes ? 2 : 1;
    for (int part = 0; part < 2 * p.panels; ++part) {
      const Vec scale = p.scale[part];
      for (int half = 0; half < halves; ++half) {
        const int feature = first + half * kLanes, left = p.inputs - feature;
        const Vec* const in = p.in + part / 2 * p.panel_stride + 2 * feature + part % 2;
        Vec block[kLanes];
        if (left >= kLanes) {
          VAD_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = in[2 * i] * scale;
        } else {
          VAD_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = i < left ? in[2 * i] * scale : Vec{};
        }
        transpose(block);
        VAD_UNROLL for (int i = 0; i < kLanes; ++i) packed[2 * (part * kLanes + i) + half] = block[i];
      }
    }
    for (int block = 0; block < blocks.count; ++block) {
      prefetcher.tick();
      with_rows(blocks.length(block), [&](auto m) {
        if (halves == 2)
          outer_block<m, 2>(p, blocks.start(block), packed, p.gradient + first);
        else
          outer_block<m, 1>(p, blocks.start(block), packed, p.gradient + first);
      });
    }
  }
}

}  // namespace
}  // namespace vadfast
