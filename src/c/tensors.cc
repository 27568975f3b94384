#include "c/tensors.h"

#include <cstddef>
#include <limits>
#include <new>
#include <utility>

#include "formats/scaling.h"

namespace tokenyard::c {
namespace {

static_assert(TY_UINT8 == static_cast<int>(DType::kUInt8) && TY_INT4_G128 == static_cast<int>(kLastFormat));

constexpr int kMaxInt = std::numeric_limits<int>::max();

std::int32_t from_device(Device device) { return device.is_cuda() ? device.index : TY_CPU; }

ty_tensor read_tensor(const std::string& name, const ty_tensor* given) {
  return read(name, &required(name, given), TY_TENSOR_INIT(nullptr, TY_BFLOAT16, TY_CPU, 0, 0));
}

Tensor elements_of(const std::string& name, const ty_tensor& given) {
  Tensor tensor{.data = given.data,
                .dtype = to_enum(name + "->dtype", given.dtype, DType::kUInt8),
                .device = to_device(name + "->device", given.device),
                .ndim = in_range(name + "->ndim", given.ndim, 1, Tensor::kMaxDims)};
  std::int64_t dense = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.shape[dim] = in_range("a size in " + name + "->shape", given.shape[dim], 0, kMaxInt);
    tensor.strides[dim] = given.strides != nullptr ? given.strides[dim] : dense;
    if (__builtin_mul_overflow(dense, tensor.shape[dim], &dense))
      throw ValueError(name + "->shape has more elements than 64 bits can count.");
  }
  return tensor;
}

ty_tensor view_of(const Tensor& tensor) {
  ty_tensor view =
      TY_TENSOR_INIT(tensor.data, static_cast<ty_dtype>(tensor.dtype), from_device(tensor.device),
                     tensor.ndim, tensor.shape[0], tensor.shape[1], tensor.shape[2]);
  view.strides = tensor.strides.data();
  // A caller from before zero_points may copy a result and pass the copy back, so a result claims no more
  // fields than it uses.
  view.size = offsetof(ty_tensor, zero_points);
  return view;
}

struct AllocatorFailed : std::bad_alloc {
  const char* what() const noexcept override { return "context->allocate returned null."; }
};

void allocate_with(const ty_context& context, Tensor& tensor) {
  const std::size_t bytes = tensor.elements() * size_of(tensor.dtype);
  if (bytes == 0) return;
  const std::int32_t device = from_device(tensor.device);
  tensor.data = context.allocate(context.user, bytes, device, context.stream);
  if (tensor.data == nullptr) throw AllocatorFailed();
  if (context.release != nullptr) {
    tensor.owner = {tensor.data,
                    [=](void* data) { context.release(context.user, data, bytes, device, context.stream); }};
  }
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % 16 != 0)
    throw std::runtime_error("context->allocate returned memory that is not aligned to 16 bytes.");
}

}  // namespace

Device to_device(const std::string& name, std::int32_t device) {
  return device == TY_CPU ? Device::cpu() : Device::cuda(in_range(name, device, TY_CPU, kMaxInt));
}

Format to_format(const std::string& name, std::int64_t format) { return to_enum(name, format, kLastFormat); }

std::optional<int> to_sms(const std::string& name, std::int64_t sms) {
  return sms == TY_AUTO ? std::nullopt : std::optional(in_range(name, sms, 1, kMaxInt));
}

Values to_values(const std::string& name, const ty_tensor* given) {
  const ty_tensor tensor = read_tensor(name, given);
  const Format format = to_format(name + "->format", tensor.format);
  if (format == Format::kPlain) return to_tensor(name, given);
  return {format, elements_of(name, tensor), to_tensor(name + "->scales", tensor.scales),
          to_optional(name + "->outer_scale", tensor.outer_scale).value_or(Tensor{}),
          to_optional(name + "->zero_points", tensor.zero_points).value_or(Tensor{})};
}

Tensor to_tensor(const std::string& name, const ty_tensor* given) {
  const ty_tensor tensor = read_tensor(name, given);
  if (tensor.format != TY_PLAIN) throw TypeError(name + " has a format, but must be TY_PLAIN.");
  if (tensor.scales != nullptr || tensor.outer_scale != nullptr || tensor.zero_points != nullptr)
    throw ValueError(name + " has scales, but its format is TY_PLAIN.");
  return elements_of(name, tensor);
}

std::optional<Tensor> to_optional(const std::string& name, const ty_tensor* given) {
  return given == nullptr ? std::nullopt : std::optional(to_tensor(name, given));
}

Groups to_groups(const ty_groups* given) {
  const ty_groups groups = read("groups", &required("groups", given), TY_GROUPS_INIT);
  return {to_tensor("groups->starts", groups.starts), to_tensor("groups->counts", groups.counts),
          groups.expected_rows};
}

Context to_context(const ty_context* given) {
  const ty_context from = read("context", given, TY_CONTEXT_INIT);
  Context context{.stream = from.stream, .sms = to_sms("context->sms", from.sms)};
  if (from.allocate != nullptr) {
    context.allocator = [from](Tensor& tensor) { allocate_with(from, tensor); };
  } else if (from.release != nullptr) {
    throw ValueError("context->release is set, so context->allocate must be too.");
  }
  return context;
}

HeldValues::HeldValues(Values values)
    : values_(std::move(values)),
      data_(view_of(values_.data)),
      scales_(view_of(values_.scales)),
      outer_scale_(view_of(values_.outer_scale)),
      zero_points_(view_of(values_.zero_points)) {
  data_.format = static_cast<ty_format>(values_.format);
  if (scales_.ndim != 0) data_.scales = &scales_;
  if (outer_scale_.ndim != 0) data_.outer_scale = &outer_scale_;
  if (zero_points_.ndim != 0) data_.zero_points = &zero_points_;
  if (is_int4(values_.format)) data_.size = sizeof(ty_tensor);
}

}  // namespace tokenyard::c

const ty_tensor* ty_rows_values(const ty_rows* rows) {
  return rows != nullptr ? rows->values.view() : nullptr;
}

const ty_tensor* ty_rows_weights(const ty_rows* rows) {
  return rows != nullptr ? rows->weights.view() : nullptr;
}

void ty_rows_destroy(ty_rows* rows) { delete rows; }
