#include "core/checks.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <span>

namespace tokenyard {
namespace {

template <class Items, class Describe>
std::string join(const Items& items, std::string_view separator, Describe describe) {
  std::string joined;
  for (const auto& item : items) joined += text(joined.empty() ? "" : separator, describe(item));
  return joined;
}

std::string shape_of(const Tensor& tensor) {
  std::string sizes;
  for (int dim = 0; dim < tensor.ndim; ++dim) sizes += text(dim == 0 ? "" : ", ", tensor.shape[dim]);
  return text("[", sizes, "]");
}

// Whether two matrices certainly share an element. Views that only interleave, such as two column ranges of
// one tensor, do not.
bool overlap(const Tensor& a, const Tensor& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  const auto gap = (reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data));
  const Tensor& low = gap >= 0 ? a : b;
  const std::int64_t offset = std::abs(gap) / size_of(low.dtype);
  if (offset == 0) return true;
  const std::int64_t stride = low.strides[0];
  return low.strides[1] == 1 && stride > 0 && offset / stride < low.shape[0] &&
         offset % stride < low.shape[1];
}

}  // namespace

void require_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least) throw ValueError(text(name, " is ", value, ", but must be at least ", least, "."));
  if (value > most) throw ValueError(text(name, " is ", value, ", but the limit is ", most, "."));
}

void require_well_formed(std::string_view name, const Tensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > Tensor::kMaxDims)
    throw ValueError(
        text(name, " has ", tensor.ndim, " dimensions, but must have 0 to ", Tensor::kMaxDims, "."));
  const auto sizes = std::span(tensor.shape).first(tensor.ndim);
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; }))
    throw ValueError(text(name, " has shape ", shape_of(tensor), ", but no size may be negative."));
  if (tensor.data == nullptr && tensor.ndim > 0 && std::ranges::count(sizes, 0) == 0)
    throw ValueError(text(name, " has shape ", shape_of(tensor), ", but no memory: its address is null."));
}

void require_tensor(std::string_view name, const Tensor& tensor, Device device,
                    std::initializer_list<Dim> dims) {
  require_well_formed(name, tensor);
  if (tensor.device != device) {
    throw ValueError(
        text(name, " is on ", to_string(tensor.device), ", but must be on ", to_string(device), "."));
  }
  const auto fits = [](const Dim& dim, std::int64_t size) { return size == dim.size.value_or(size); };
  if (tensor.ndim != std::ssize(dims) || !std::equal(dims.begin(), dims.end(), tensor.shape.begin(), fits)) {
    const auto describe = [](const Dim& dim) {
      return dim.size ? text(dim.name, "=", *dim.size) : text(dim.name);
    };
    throw ValueError(
        text(name, " has shape ", shape_of(tensor), ", but must be [", join(dims, ", ", describe), "]."));
  }
}

void require_dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  const std::string names = join(allowed, " or ", [](DType dtype) { return to_string(dtype); });
  throw TypeError(text(name, " is ", to_string(tensor.dtype), ", but on ", to_string(tensor.device),
                       " it must be ", names, "."));
}

void require_values(std::string_view name, const Tensor& tensor) {
  if (tensor.device.is_cuda()) {
    require_dtype(name, tensor, {DType::kBFloat16, DType::kFloat16});
  } else {
    require_dtype(name, tensor, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  }
}

void require_output(const Tensor& out, const Tensor& like, std::initializer_list<Dim> dims) {
  require_tensor("out", out, like.device, dims);
  require_dtype("out", out, {like.dtype});
  for (int dim = 0; dim < out.ndim; ++dim) {
    if (out.strides[dim] == 0 && out.shape[dim] > 1 && out.elements() > 0) {
      throw ValueError(
          text("out has stride 0 in dimension ", dim, ", but each element needs its own memory."));
    }
  }
}

void require_separate(const Tensor& out, std::string_view input_name, const Tensor& input) {
  if (overlap(out, input))
    throw ValueError(text("out overlaps ", input_name, ", but must be separate memory."));
}

void require_sms(std::optional<int> sms) {
  if (sms) require_range("sms", *sms, 1, std::numeric_limits<int>::max());
}

void require_supported(Device device) {
  if (const auto reason = why_unsupported(device, Work::kProducts)) {
    throw ValueError(text("The device is ", to_string(device), ", but ", *reason, "."));
  }
}

}  // namespace tokenyard
