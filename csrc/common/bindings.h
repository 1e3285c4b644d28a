// Reads a call's keyword arguments into the structs of ops.h. Tensors arrive as Python objects and
// are asked for their address, so no torch header is needed and one build serves every torch.
// Shapes are the caller's promise (kernels/native/base.py).
#pragma once

#include <pybind11/pybind11.h>

#include <cmath>
#include <string>

#include "common/ops.h"

namespace vadfast {

namespace py = pybind11;

// The memory of a contiguous tensor of T, or null for None.
template <class T>
T* address(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  if (!tensor.attr("is_contiguous")().cast<bool>() || tensor.attr("itemsize").cast<size_t>() != sizeof(T))
    throw py::type_error("a kernel needs contiguous tensors of its own element type");
  return reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

inline int64_t extent(py::handle tensor, int axis) { return tensor.attr("size")(axis).cast<int64_t>(); }

inline LatentBatch read_posteriors(const py::kwargs& call) {
  const py::object table = call["latents"].attr("table"), rows = call["rows"];
  return {address<float>(table), address<int32_t>(call["latents"].attr("steps")), address<int64_t>(rows),
          extent(rows.is_none() ? table : rows, 0), int(extent(table, -1))};
}

inline Stream read_stream(py::handle stream) {
  return {stream.attr("key").cast<uint64_t>(), stream.attr("first_row").cast<int64_t>(),
          stream.attr("row_stride").cast<int64_t>()};
}

inline LatentRule read_rule(py::handle rule) {
  const auto [beta1, beta2] = rule.attr("betas").cast<std::pair<double, double>>();
  return {rule.attr("rate").cast<float>(),
          float(1 - beta1),
          float(1 - beta2),
          rule.attr("epsilon").cast<float>(),
          float(std::log(beta1)),
          float(std::log(beta2)),
          rule.attr("clip").cast<float>(),
          rule.attr("adam").cast<bool>(),
          rule.attr("prior").cast<bool>(),
          rule.attr("learn_std").cast<bool>()};
}

inline GaussianArgs read_gaussian(const py::kwargs& call) {
  const py::object mean = call["mean"];
  return {address<float>(call["x"]),
          address<uint8_t>(call["mask"]),
          address<int64_t>(call["rows"]),
          address<float>(mean),
          address<float>(call["log_std"]),
          address<float>(call["weights"]),
          address<float>(call["log_lik"]),
          address<float>(call["d_mean"]),
          address<float>(call["d_log_std"]),
          extent(mean, 1),
          int(extent(mean, 0)),
          int(extent(mean, 2)),
          call["parts"].cast<int>(),
          call["per_cell"].cast<bool>()};
}

inline ReparameterizeArgs read_reparameterize(const py::kwargs& call) {
  return {read_posteriors(call), read_stream(call["stream"]), int(extent(call["z"], 0)),
          address<float>(call["z"]), address<float>(call["log_ratio"])};
}

inline LatentAdamArgs read_latent_adam(const py::kwargs& call) {
  return {read_posteriors(call),      read_stream(call["stream"]), read_rule(call["rule"]),
          int(extent(call["dz"], 0)), address<float>(call["dz"]),  address<float>(call["weights"])};
}

}  // namespace vadfast
