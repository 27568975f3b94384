#include "tokenyard/tensor.h"

#include <algorithm>
#include <cstddef>

#include "core/checks.h"

namespace tokenyard {

Tensor Tensor::dense(void* data, std::initializer_list<std::int64_t> shape, DType dtype, Device device) {
  Tensor tensor;
  tensor.data = data;
  tensor.dtype = dtype;
  tensor.device = device;
  tensor.ndim = static_cast<int>(shape.size());
  require_range("a tensor's number of dimensions", tensor.ndim, 0, kMaxDims);
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    stride *= tensor.shape[dim];
  }
  return tensor;
}

Tensor Tensor::slice(int dim, std::int64_t start, std::int64_t length, std::int64_t step) const {
  Tensor part = *this;
  if (data != nullptr) part.data = as<std::byte>() + start * strides[dim] * size_of(dtype);
  part.shape[dim] = length;
  part.strides[dim] *= step;
  return part;
}

std::int64_t Tensor::elements() const {
  std::int64_t count = 1;
  for (int dim = 0; dim < ndim; ++dim) count *= shape[dim];
  return count;
}

std::string to_string(DType dtype) {
  constexpr std::array kNames{"bfloat16", "float16", "float32", "int32", "int64", "8-bit"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : text("of the unknown type ", index);
}

std::string to_string(Device device) { return device.is_cuda() ? text("cuda:", device.index) : "cpu"; }

}  // namespace tokenyard
