// Conditions a normal on each row's observed cells. A vector's lanes are rows, so the Cholesky
// factorisation is the textbook's scalar one. An identity pads the rows that have fewer gaps, which
// adds only zeros to their sums: a row's result does not depend on its neighbours.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vadfast {
namespace {

constexpr int kDoubles = kLanes / 2;
typedef double DVec __attribute__((vector_size(8 * kDoubles)));
typedef double LooseDVec __attribute__((vector_size(8 * kDoubles), aligned(8)));

class Conditioner {
 public:
  Conditioner(const ConditionArgs& a, Worker& worker)
      : a_(a),
        stride_((a.most_gaps + kShared) | 1),  // odd, so that rows fall in different cache sets
        root_(vectors(worker, (a.most_gaps + kBlock) * stride_)),
        inverse_(vectors(worker, (a.most_gaps + kBlock) * stride_)),
        pull_(vectors(worker, stride_)),
        whitened_(vectors(worker, stride_)),
        gaps_(static_cast<int*>(worker.allocate(sizeof(int) * kDoubles * a.features))),
        covariance_(a.covariance ? a.covariance + int64_t(worker.index) * a.features * a.features : nullptr) {
  }

  void run(int64_t first, int rows) {
    gather(first, rows);
    factorise();
    invert();
    write_moments(first, rows);
    if (covariance_) add_covariances(rows);
    if (a_.factor) write_factors(first, rows);
  }

 private:
  // Dot products are taken between kShared rows and kBlock others, which with their sums fill 16 registers.
  static constexpr int kShared = 3, kBlock = 4;
  typedef DVec Sums[kShared][kBlock];

  static DVec* vectors(Worker& worker, int64_t count) {
    return static_cast<DVec*>(worker.allocate(sizeof(DVec) * count));
  }

  // Over begin..end.
  __attribute__((always_inline)) void dots(const DVec* shared, const DVec* rows, int begin, int end,
                                           Sums& result) const {
    Sums sums = {};
    const int64_t stride = stride_;
    for (int k = begin; k < end; ++k) {
      VAD_UNROLL for (int b = 0; b < kBlock; ++b) {
        const DVec cell = rows[b * stride + k];
        VAD_UNROLL for (int s = 0; s < kShared; ++s) sums[s][b] += shared[s * stride + k] * cell;
      }
    }
    VAD_UNROLL for (int i = 0; i < kShared * kBlock; ++i) result[i / kBlock][i % kBlock] =
        sums[i / kBlock][i % kBlock];
  }

  double dot(const double* a, const double* b) const {
    const auto at = [](const double* cells) { return *reinterpret_cast<const LooseDVec*>(cells); };
    DVec sums[4] = {};  // apart, so that no addition waits for the last
    int f = 0;
    for (; f + 4 * kDoubles <= a_.features; f += 4 * kDoubles) {
      VAD_UNROLL for (int i = 0; i < 4; ++i) sums[i] += at(a + f + i * kDoubles) * at(b + f + i * kDoubles);
    }
    DVec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (; f + kDoubles <= a_.features; f += kDoubles) sum += at(a + f) * at(b + f);
    double total = 0;
    for (int lane = 0; lane < kDoubles; ++lane) total += sum[lane];
    for (; f < a_.features; ++f) total += a[f] * b[f];
    return total;
  }

  // A row's gaps, last first: the inverse of P's factor is then the factor of the covariance.
  int* gaps(int lane) const { return gaps_ + lane * a_.features; }

  // root = P[m, m], and pull = P[m, o] x[o].
  void gather(int64_t first, int rows) {
    size_ = 0;
    for (int lane = 0; lane < rows; ++lane) {
      const int features = a_.features;
      const int64_t at = (first + lane) * features;
      const double* const x = a_.x + at;
      int count = 0, *const own = gaps(lane);
      for (int f = features - 1; f >= 0; --f) {  // with no branch, which would often be mispredicted
        own[count] = f;
        count += x[f] != x[f];
      }
      __builtin_memcpy(a_.mean + at, x, sizeof(double) * features);
      __builtin_memset(a_.variance + at, 0, sizeof(double) * features);
      for (int i = 0; i < count; ++i) a_.mean[at + own[i]] = 0;
      counts_[lane] = count;
      size_ = count > size_ ? count : size_;
    }
    for (int i = 0; i < size_; ++i) {
      DVec* const row = root_ + i * stride_;
      for (int j = 0; j < i; ++j) row[j] = DVec{};
      row[i] = DVec{} + 1;
      pull_[i] = DVec{};
      for (int lane = 0; lane < rows; ++lane) {
        if (i >= counts_[lane]) continue;
        const double* const precision = a_.precision + int64_t(gaps(lane)[i]) * a_.features;
        for (int j = 0; j <= i; ++j) row[j][lane] = precision[gaps(lane)[j]];
        pull_[i][lane] = dot(precision, a_.mean + (first + lane) * a_.features);
      }
    }
  }

  // root = G, where G G' = P[m, m], with the reciprocals on its diagonal.
  void factorise() {
    for (int left = 0; left < size_; left += kShared) {
      factorise_block<true>(left, left);
      for (int top = left + kBlock; top < size_; top += kBlock) factorise_block<false>(top, left);
    }
  }

  // A block may reach past the matrix, into spare cells on which nothing depends.
  template <bool OnDiagonal>
  void factorise_block(int top, int left) {
    const int64_t stride = stride_;
    DVec *const cells = root_ + top * stride + left, *const pivots = root_ + left * stride + left;
    Sums sums;
    dots(root_ + left * stride, root_ + top * stride, 0, left, sums);
    VAD_UNROLL for (int j = 0; j < kShared; ++j) {
      VAD_UNROLL for (int i = OnDiagonal ? j : 0; i < kBlock; ++i) {
        DVec rest = cells[i * stride + j] - sums[j][i];
        VAD_UNROLL for (int k = 0; k < j; ++k) rest -= cells[i * stride + k] * pivots[j * stride + k];
        if (OnDiagonal && i == j)
          for (int lane = 0; lane < kDoubles; ++lane) rest[lane] = 1 / __builtin_sqrt(rest[lane]);
        cells[i * stride + j] = OnDiagonal && i == j ? rest : rest * pivots[j * stride + j];
      }
    }
  }

  // inverse = the transpose of G's inverse. Nothing is ever written below its diagonal.
  void invert() {
    const int64_t stride = stride_;
    for (int i = 0; i < size_; ++i) inverse_[i * stride + i] = root_[i * stride + i];
    for (int top = 0; top < size_; top += kBlock) {
      for (int left = top; left < size_; left += kShared) {
        DVec *const cells = inverse_ + top * stride + left, *const pivots = root_ + left * stride + left;
        Sums sums;
        dots(root_ + left * stride, inverse_ + top * stride, top, left, sums);
        VAD_UNROLL for (int j = 0; j < kShared; ++j) {
          VAD_UNROLL for (int i = 0; i < kBlock; ++i) {
            if (top + i >= left + j) continue;
            DVec sum = sums[j][i];
            VAD_UNROLL for (int k = 0; k < j; ++k) sum += pivots[j * stride + k] * cells[i * stride + k];
            cells[i * stride + j] = -sum * pivots[j * stride + j];
          }
        }
      }
    }
  }

  // The covariance is inverse @ inverse', and the mean is minus that times the pull.
  void write_moments(int64_t first, int rows) {
    for (int i = 0; i < size_; ++i) whitened_[i] = DVec{};
    for (int j = 0; j < size_; ++j)
      for (int i = j; i < size_; ++i) whitened_[i] += inverse_[j * stride_ + i] * pull_[j];
    for (int j = 0; j < size_; ++j) {
      DVec mean{}, variance{};
      for (int i = j; i < size_; ++i) {
        const DVec weight = inverse_[j * stride_ + i];
        mean -= weight * whitened_[i];
        variance += weight * weight;
      }
      for (int lane = 0; lane < rows; ++lane) {
        if (j >= counts_[lane]) continue;
        const int64_t at = (first + lane) * a_.features + gaps(lane)[j];
        a_.mean[at] = mean[lane];
        a_.variance[at] = variance[lane];
      }
    }
  }

  // Only the upper triangle.
  void add_covariances(int rows) {
    DVec* const block = root_;  // which is no longer needed
    for (int top = 0; top < size_; top += kShared) {
      const int end = int(least(top + kShared, size_));
      for (int j = 0; j < end; j += kBlock) {
        Sums sums;
        dots(inverse_ + top * stride_, inverse_ + j * stride_, top, size_, sums);
        for (int i = top; i < end; ++i)
          for (int b = 0; b < kBlock && j + b <= i; ++b)
            block[(i - top) * stride_ + j + b] = sums[i - top][b];
      }
      for (int lane = 0; lane < rows; ++lane) {
        for (int i = top; i < least(end, counts_[lane]); ++i) {
          double* const total = covariance_ + int64_t(gaps(lane)[i]) * a_.features;
          for (int j = 0; j <= i; ++j) total[gaps(lane)[j]] += block[(i - top) * stride_ + j][lane];
        }
      }
    }
  }

  void write_factors(int64_t first, int rows) const {
    for (int lane = 0; lane < rows; ++lane)
      for (int i = 0; i < counts_[lane]; ++i) {
        double* const column = a_.factor + (a_.ends[first + lane] - 1 - i) * a_.features;
        for (int j = 0; j <= i; ++j) column[gaps(lane)[j]] = inverse_[j * stride_ + i][lane];
      }
  }

  const ConditionArgs a_;
  const int64_t stride_;
  DVec *const root_, *const inverse_, *const pull_, *const whitened_;
  int* const gaps_;  // [lanes, features]
  double* const covariance_;
  int counts_[kDoubles] = {};
  int size_ = 0;  // the most gaps in any lane
};

void condition(const ConditionArgs& a, Worker& worker) {
  Conditioner conditioner(a, worker);
  const Range own = worker.share(a.rows, kDoubles);  // fixed, so that the sum has one order
  for (int64_t first = own.begin; first < own.end; first += kDoubles)
    conditioner.run(first, int(least(kDoubles, own.end - first)));
}

}  // namespace
}  // namespace vadfast
