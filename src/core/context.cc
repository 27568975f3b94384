#include "tokenyard/context.h"

#include <new>

#include "core/checks.h"

#ifdef TOKENYARD_CUDA
#include "core/cuda/runtime.h"
#endif

namespace tokenyard {

Tensor Context::allocate(std::initializer_list<std::int64_t> shape, DType dtype, Device device) const {
  Tensor tensor = Tensor::dense(nullptr, shape, dtype, device);
  if (allocator) {
    allocator(tensor);
    return tensor;
  }
  const std::int64_t bytes = tensor.elements() * size_of(dtype);
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) tensor.owner = gpu::allocate(bytes, device, stream);
#endif
  if (!device.is_cuda()) tensor.owner = {::operator new(bytes), [](void* data) { ::operator delete(data); }};
  tensor.data = tensor.owner.get();
  return tensor;
}

std::optional<std::string> why_unsupported(Device device, Work /*work*/) {
  if (!device.is_cuda()) return std::nullopt;
#ifdef TOKENYARD_CUDA
  return gpu::why_unsupported(device);
#else
  return "this build of tokenyard has no CUDA back end. Install it again with nvcc on the PATH";
#endif
}

std::string describe_kernels(Device device) {
  require_supported(device);
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::describe_kernels(device);
#endif
  return "the CPU back end, with OpenBLAS";
}

}  // namespace tokenyard
