#include "tensors.h"

#include <nanobind/ndarray.h>

#include <memory>
#include <string>
#include <utility>

#include "tokenyard/errors.h"
#include "tokenyard/repack.h"

namespace tokenyard::python {
namespace {

struct Owner {
  nb::object object;
  const void* data;
  decltype(Tensor::shape) shape, strides;
};

std::vector<std::int64_t> to_list(const decltype(Tensor::shape)& sizes, int ndim) {
  return {sizes.begin(), sizes.begin() + ndim};
}

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python has addresses as integers.
void* to_pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

DType to_dtype(const char* name, nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(dtype.code);
  if (code == Code::Bfloat && dtype.bits == 16) return DType::kBFloat16;
  if (code == Code::Float && dtype.bits == 16) return DType::kFloat16;
  if (dtype == nb::dtype<float>()) return DType::kFloat32;
  if (dtype == nb::dtype<std::int32_t>()) return DType::kInt32;
  if (dtype == nb::dtype<std::int64_t>()) return DType::kInt64;
  if (dtype == nb::dtype<std::uint8_t>()) return DType::kUInt8;
  throw TypeError(std::string(name) + " has a type that tokenyard does not take.");
}

}  // namespace

Tensor to_tensor(const char* name, const nb::capsule& capsule) {
  const auto array = nb::cast<nb::ndarray<nb::ro>>(capsule, false);
  if (array.ndim() > Tensor::kMaxDims) {
    throw ValueError(std::string(name) + " has " + std::to_string(array.ndim()) +
                     " dimensions, but no argument has more than 3.");
  }
  Tensor tensor;
  tensor.data = const_cast<void*>(array.data());
  tensor.dtype = to_dtype(name, array.dtype());
  if (array.device_type() == nb::device::cuda::value) tensor.device = Device::cuda(array.device_id());
  tensor.ndim = static_cast<int>(array.ndim());
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    tensor.shape[dim] = static_cast<std::int64_t>(array.shape(dim));
    tensor.strides[dim] = array.stride(dim);
  }
  return tensor;
}

std::optional<Tensor> to_tensor(const char* name, const Capsule& capsule) {
  return capsule ? std::optional(to_tensor(name, *capsule)) : std::nullopt;
}

Values to_values(const std::string& name, const ValuesTuple& tuple) {
  const auto& [format, data, scales, outer_scale, zero_points, layout] = tuple;
  if (layout) {
    return values_of(Repacked{to_tensor(name.c_str(), data), *layout,
                              to_tensor((name + ".outer_scale").c_str(), outer_scale).value_or(Tensor{})});
  }
  if (!scales) return to_tensor(name.c_str(), data);
  return {static_cast<Format>(format), to_tensor(name.c_str(), data),
          to_tensor((name + ".scales").c_str(), *scales),
          to_tensor((name + ".outer_scale").c_str(), outer_scale).value_or(Tensor{}),
          to_tensor((name + ".zero_points").c_str(), zero_points).value_or(Tensor{})};
}

Route to_route(const AnyExchange& exchange, const RouteTuple& tuple) {
  const auto& [plan, tokens, capacity, expected_rows, max_tokens] = tuple;
  Route route = exchange.restore_route(to_tensor("the route's plan", plan), tokens, capacity);
  route.groups.expected_rows = expected_rows;
  route.max_tokens = max_tokens;
  return route;
}

void set_owner(Tensor& tensor, nb::object object) {
  tensor.owner = std::shared_ptr<Owner>(
      new Owner{std::move(object), tensor.data, tensor.shape, tensor.strides}, [](const Owner* owner) {
        const nb::gil_scoped_acquire gil;
        delete owner;
      });
}

nb::object to_python(const Tensor& tensor) {
  const auto* owner = static_cast<const Owner*>(tensor.owner.get());
  if (owner == nullptr) return nb::none();
  if (tensor.shape == owner->shape && tensor.strides == owner->strides) return owner->object;
  const auto first =
      (tensor.as<const char>() - static_cast<const char*>(owner->data)) / size_of(tensor.dtype);
  return owner->object.attr("as_strided")(to_list(tensor.shape, tensor.ndim),
                                          to_list(tensor.strides, tensor.ndim), first);
}

nb::object to_python(const std::optional<Tensor>& tensor) { return tensor ? to_python(*tensor) : nb::none(); }

nb::tuple to_python(const Values& values) {
  return nb::make_tuple(to_python(values.data), to_python(values.scales), to_python(values.outer_scale));
}

Context to_context(const ContextTuple& tuple) {
  const auto allocate = [&tuple](Tensor& tensor) {
    const nb::gil_scoped_acquire gil;
    const nb::object made =
        std::get<2>(tuple)(to_list(tensor.shape, tensor.ndim), static_cast<int>(tensor.dtype));
    auto [object, address] = nb::cast<std::tuple<nb::object, std::uintptr_t>>(made);
    tensor.data = to_pointer(address);
    set_owner(tensor, std::move(object));
  };
  return {to_pointer(std::get<0>(tuple)), std::get<1>(tuple), allocate};
}

}  // namespace tokenyard::python
