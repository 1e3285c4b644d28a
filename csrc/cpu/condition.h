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
        stride_(a.most_gaps | 1),  // odd, so that rows fall in different cache sets
        root_(vectors(worker, (a.most_gaps + kBlock) * stride_)),
        inverse_(vectors(worker, (a.most_gaps + kBlock) * stride_)),
        pull_(vectors(worker, stride_)),
        whitened_(vectors(worker, stride_)),
        gaps_(static_cast<int*>(worker.allocate(sizeof(int) * kDoubles * a.features))),
        covariance_(a.covariance ? a.covariance + int64_t(worker.index) * a.features * a.features : nullptr) {}

  void run(int64_t first, int rows) {
    gather(first, rows);
    factorise();
    invert();
    write_moments(first, rows);
    if (covariance_) add_covariances(rows);
    if (a_.factor) write_factors(first, rows);
  }

 private:
  static constexpr int kBlock = 4;

  static DVec* vectors(Worker& worker, int64_t count) {
    return static_cast<DVec*>(worker.allocate(sizeof(DVec) * count));
  }

  // Dot products of `shared` with kBlock rows of a matrix, over begin..end.
  void dots(const DVec* shared, const DVec* rows, int begin, int end, DVec (&sums)[kBlock]) const {
    VAD_UNROLL for (int b = 0; b < kBlock; ++b) sums[b] = DVec{};
    for (int k = begin; k < end; ++k) {
      VAD_UNROLL for (int b = 0; b < kBlock; ++b) sums[b] += shared[k] * rows[b * stride_ + k];
    }
  }

  double dot(const double* a, const double* b) const {
    DVec sum{};
    int f = 0;
    for (; f + kDoubles <= a_.features; f += kDoubles)
      sum += *reinterpret_cast<const LooseDVec*>(a + f) * *reinterpret_cast<const LooseDVec*>(b + f);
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
      const int64_t at = (first + lane) * a_.features;
      int count = 0;
      for (int f = a_.features - 1; f >= 0; --f) {
        const bool gap = a_.x[at + f] != a_.x[at + f];
        a_.mean[at + f] = gap ? 0 : a_.x[at + f];
        a_.variance[at + f] = 0;
        gaps(lane)[count] = f;
        count += gap;
      }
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
    for (int j = 0; j < size_; ++j) {
      DVec reciprocal{}, sums[kBlock];
      for (int i = j; i < size_; i += kBlock) {
        dots(root_ + j * stride_, root_ + i * stride_, 0, j, sums);
        for (int b = 0; b < kBlock && i + b < size_; ++b) {
          DVec& cell = root_[(i + b) * stride_ + j];
          const DVec left = cell - sums[b];
          if (i + b == j)
            for (int lane = 0; lane < kDoubles; ++lane) reciprocal[lane] = 1 / __builtin_sqrt(left[lane]);
          cell = i + b == j ? reciprocal : left * reciprocal;
        }
      }
    }
  }

  // inverse = the transpose of G's inverse. Nothing is ever written below its diagonal.
  void invert() {
    for (int i = 0; i < size_; ++i) {
      const DVec reciprocal = root_[i * stride_ + i];
      DVec sums[kBlock];
      for (int j = 0; j < i; j += kBlock) {
        dots(root_ + i * stride_, inverse_ + j * stride_, j, i, sums);
        for (int b = 0; b < kBlock && j + b < i; ++b) inverse_[(j + b) * stride_ + i] = -sums[b] * reciprocal;
      }
      inverse_[i * stride_ + i] = reciprocal;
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
    for (int i = 0; i < size_; ++i) {
      DVec* const row = root_;  // which is no longer needed
      for (int j = 0; j <= i; j += kBlock) {
        DVec sums[kBlock];
        dots(inverse_ + i * stride_, inverse_ + j * stride_, i, size_, sums);
        for (int b = 0; b < kBlock; ++b) row[j + b] = sums[b];
      }
      for (int lane = 0; lane < rows; ++lane) {
        if (i >= counts_[lane]) continue;
        double* const total = covariance_ + int64_t(gaps(lane)[i]) * a_.features;
        for (int j = 0; j <= i; ++j) total[gaps(lane)[j]] += row[j][lane];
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
