// The Python module vadfast.kernels._cuda. Importing it makes no CUDA call.
#include "common/bindings.h"
#include "cuda/launch.h"

namespace vadfast::gpu {
namespace {

// False too where the driver is missing, or older than the runtime linked here.
bool supports(int device) {
  int major = 0;
  const cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  return status == cudaSuccess && major >= 8;
}

// Selects the call's device, and queues the op there. ("stream" names the noise in these calls.)
template <auto op, auto read>
void run(const py::kwargs& call) {
  check(cudaSetDevice(call["device"].cast<int>()));
  op(read(call), reinterpret_cast<cudaStream_t>(call["queue"].cast<uintptr_t>()));
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("supports", supports);
  module.def("masked_gaussian", run<masked_gaussian, read_gaussian>);
  module.def("reparameterize", run<reparameterize, read_reparameterize>);
  module.def("latent_adam", run<latent_adam, read_latent_adam>);
}

}  // namespace vadfast::gpu
