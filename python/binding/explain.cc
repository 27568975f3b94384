// Tensors cross as descriptions here, and not as capsules, so that they need have no memory.
#include "explain.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "tokenyard/errors.h"
#include "tokenyard/explain.h"
#include "tokenyard/repack.h"

namespace tokenyard::python {
namespace {

namespace nb = nanobind;

using Sizes = std::vector<std::int64_t>;
using Count = std::optional<std::int64_t>;

// The address, the DType, the GPU or -1 for the CPU, the shape and the strides.
using TensorSpec = std::tuple<std::uintptr_t, int, int, Sizes, Sizes>;
using OptionalSpec = std::optional<TensorSpec>;

// The Format, the data, the scales, the outer scale, the zero points and the layout of repacked weights.
using ValuesSpec =
    std::tuple<int, TensorSpec, OptionalSpec, OptionalSpec, OptionalSpec, std::optional<std::string>>;

// The starts, the counts and the expected rows.
using GroupsSpec = std::tuple<TensorSpec, TensorSpec, std::int64_t>;

// gate_up, up, down and the two biases. Then whether the activation is gated, interleaved and a callable.
using ExpertsSpec = std::tuple<ValuesSpec, std::optional<ValuesSpec>, ValuesSpec, OptionalSpec, OptionalSpec,
                               bool, bool, bool>;

Device device_of(int gpu) { return gpu < 0 ? Device::cpu() : Device::cuda(gpu); }

Tensor tensor_of(const TensorSpec& spec) {
  const auto& [address, dtype, gpu, shape, strides] = spec;
  if (shape.size() > Tensor::kMaxDims || strides.size() != shape.size()) {
    throw ValueError("A tensor has " + std::to_string(shape.size()) +
                     " dimensions, but no argument has more than 3.");
  }
  Tensor tensor{std::bit_cast<void*>(address), static_cast<DType>(dtype), device_of(gpu),
                static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::ranges::copy(strides, tensor.strides.begin());
  return tensor;
}

std::optional<Tensor> tensor_of(const OptionalSpec& spec) {
  return spec ? std::optional(tensor_of(*spec)) : std::nullopt;
}

Values values_of(const ValuesSpec& spec) {
  const auto& [format, data, scales, outer_scale, zero_points, layout] = spec;
  if (layout)
    return tokenyard::values_of({tensor_of(data), *layout, tensor_of(outer_scale).value_or(Tensor{})});
  return {static_cast<Format>(format), tensor_of(data), tensor_of(scales).value_or(Tensor{}),
          tensor_of(outer_scale).value_or(Tensor{}), tensor_of(zero_points).value_or(Tensor{})};
}

Groups groups_of(const GroupsSpec& spec) {
  const auto& [starts, counts, expected_rows] = spec;
  return {tensor_of(starts), tensor_of(counts), expected_rows};
}

// Activations that agree in these two have the same kernels.
Activation activation_like(bool gated, bool interleaved) {
  return {.kind = gated ? Activation::Kind::kSwiglu : Activation::Kind::kRelu, .interleaved = interleaved};
}

Experts experts_of(const ExpertsSpec& spec) {
  const auto& [gate_up, up, down, gate_up_bias, down_bias, gated, interleaved, custom] = spec;
  Experts experts{.gate_up_bias = tensor_of(gate_up_bias),
                  .down_bias = tensor_of(down_bias),
                  .activation = activation_like(gated, interleaved)};
  const auto take = [](const ValuesSpec& given, Scaling& scaling) {
    const Values values = values_of(given);
    scaling = scaling_of(values);
    return values.data;
  };
  experts.gate_up = take(gate_up, experts.gate_up_scaling);
  experts.down = take(down, experts.down_scaling);
  if (up) experts.up = take(*up, experts.up_scaling);
  if (custom) experts.custom_activation = [](const Tensor& never_called) { return never_called; };
  return experts;
}

nb::list to_list(const std::vector<KernelChoice>& choices) {
  nb::list all;
  for (const KernelChoice& one : choices) {
    all.append(nb::make_tuple(one.gemm, one.kernel, one.reason,
                              nb::make_tuple(one.tile_m, one.tile_n, one.tile_k), one.stages, one.cluster,
                              one.expected_rows, nb::tuple(nb::cast(one.passes))));
  }
  return all;
}

class Explainer {
 public:
  // `device` is a GPU's name, or its index, or -1 for the CPU.
  Explainer(const std::variant<int, std::string>& device, std::optional<int> sms, bool log)
      : on_{device.index() == 0 ? device_info(device_of(std::get<0>(device)), sms)
                                : named_gpu_info(std::get<1>(device), sms),
            log} {}

  int capability() const { return on_.device.capability; }
  int sms() const { return on_.device.sms; }

  nb::list grouped_gemm(const ValuesSpec& rows, const ValuesSpec& w, const GroupsSpec& groups,
                        const OptionalSpec& bias, int format, const OptionalSpec& out) const {
    const GemmOptions options{
        .bias = tensor_of(bias), .out = tensor_of(out), .format = static_cast<Format>(format)};
    return to_list(explain_grouped_gemm(values_of(rows), values_of(w), groups_of(groups), options, on_));
  }

  nb::list grouped_gemm_wgrad(const TensorSpec& grad, const ValuesSpec& rows, const GroupsSpec& groups,
                              const OptionalSpec& out, bool accumulate, int format) const {
    const WgradOptions options{tensor_of(out), accumulate, static_cast<Format>(format)};
    return to_list(
        explain_grouped_gemm_wgrad(tensor_of(grad), values_of(rows), groups_of(groups), options, on_));
  }

  nb::list experts(const ValuesSpec& rows, const ExpertsSpec& weights, const GroupsSpec& groups,
                   const OptionalSpec& row_weights, int format, const OptionalSpec& out) const {
    const ExpertsOptions options{
        .weights = tensor_of(row_weights), .out = tensor_of(out), .format = static_cast<Format>(format)};
    return to_list(explain_experts(values_of(rows), experts_of(weights), groups_of(groups), options, on_));
  }

  nb::list moe(const TensorSpec& x, const TensorSpec& topk_ids, const TensorSpec& topk_weights,
               const ExpertsSpec& weights, const std::optional<ExpertsSpec>& shared, Count exchange_slots,
               Count capacity, int format, bool saves_for_backward, bool invariant, bool recompute) const {
    const std::optional<Experts> of_shared = shared ? std::optional(experts_of(*shared)) : std::nullopt;
    const MoeTraits traits{exchange_slots,
                           capacity,
                           static_cast<Format>(format),
                           saves_for_backward,
                           of_shared ? &*of_shared : nullptr,
                           invariant,
                           recompute};
    return to_list(explain_moe(tensor_of(x), tensor_of(topk_ids), tensor_of(topk_weights),
                               experts_of(weights), traits, on_));
  }

 private:
  ExplainOptions on_;
};

// `first` has the shape, the strides and the storage offset of gate_up, or of gate and up. A compiler's fake
// tensors have these too, so it gives the answer that eager mode does. Each storage is taken to be aligned.
bool call_preactivation_is_free(int gpu, const std::vector<std::tuple<Sizes, Sizes, std::int64_t>>& first,
                                bool gated, bool interleaved) {
  const Device device = device_of(gpu);
  if (why_unsupported(device, {}) || std::get<0>(first.at(0)).size() != 3 ||
      std::get<0>(first.back()).size() != 3)
    return false;
  const auto weight = [&](std::size_t index) {
    const auto& [shape, strides, offset] = first[index];
    const std::uintptr_t storage = (index + 1) << 39;
    return tensor_of(
        TensorSpec{storage + 2 * offset, static_cast<int>(DType::kBFloat16), gpu, shape, strides});
  };
  return preactivation_is_free(weight(0), first.size() > 1 ? std::optional(weight(1)) : std::nullopt,
                               activation_like(gated, interleaved), device_info(device));
}

// The caller may hold the GIL or not, as with the allocator.
void log_warning(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("logging").attr("getLogger")("tokenyard").attr("warning")("%s", message);
}

}  // namespace

void bind_explain(nb::module_& module) {
  set_kernel_log(log_warning);
  nb::class_<Explainer>(module, "Explainer")
      .def(nb::init<std::variant<int, std::string>, std::optional<int>, bool>())
      .def_prop_ro("capability", &Explainer::capability)
      .def_prop_ro("sms", &Explainer::sms)
      .def("grouped_gemm", &Explainer::grouped_gemm)
      .def("grouped_gemm_wgrad", &Explainer::grouped_gemm_wgrad)
      .def("experts", &Explainer::experts)
      .def("moe", &Explainer::moe);
  module.def("preactivation_is_free", call_preactivation_is_free);
}

}  // namespace tokenyard::python
