// tokenyard._C. The package's Python modules are its only callers.
#include <exception>
#include <utility>

#include "tensors.h"
#include "tokenyard/errors.h"
#include "tokenyard/gemm.h"
#include "tokenyard/layer.h"

namespace tokenyard::python {
namespace {

using GroupsTuple = std::tuple<nb::capsule, nb::capsule, std::int64_t>;

// The kind, alpha, limit, up_offset and interleaved.
using ActivationTuple = std::tuple<int, float, float, float, bool>;

// gate_up, up, down, the two biases, the activation, and a custom one that returns a tensor and its capsule.
using ExpertsTuple = std::tuple<ValuesTuple, std::optional<ValuesTuple>, ValuesTuple, Capsule, Capsule,
                                ActivationTuple, std::optional<nb::callable>>;

Groups to_groups(const GroupsTuple& groups) {
  const auto& [starts, counts, expected_rows] = groups;
  return {to_tensor("groups.starts", starts), to_tensor("groups.counts", counts), expected_rows};
}

Experts to_experts(const ExpertsTuple& tuple) {
  const auto& [gate_up, up, down, gate_up_bias, down_bias, activation, custom] = tuple;
  const auto& [kind, alpha, limit, up_offset, interleaved] = activation;
  Experts experts{.gate_up_bias = to_tensor("gate_up_bias", gate_up_bias),
                  .down_bias = to_tensor("down_bias", down_bias),
                  .activation = {static_cast<Activation::Kind>(kind), alpha, limit, up_offset, interleaved}};
  const auto take = [](const char* name, const ValuesTuple& given, Scaling& scaling) {
    const Values values = to_values(name, given);
    scaling = {values.format, values.scales, values.outer_scale};
    return values.data;
  };
  experts.gate_up = take("gate_up", gate_up, experts.gate_up_scaling);
  experts.down = take("down", down, experts.down_scaling);
  if (up) experts.up = take("gate_up[1]", *up, experts.up_scaling);
  if (!custom) return experts;
  experts.custom_activation = [function = nb::handle(*custom)](const Tensor& product) {
    const nb::gil_scoped_acquire gil;
    auto [object, capsule] = nb::cast<std::tuple<nb::object, nb::capsule>>(function(to_python(product)));
    Tensor result = to_tensor("the activation's result", capsule);
    set_owner(result, std::move(object));
    return result;
  };
  return experts;
}

nb::object call_grouped_gemm(const ValuesTuple& rows, const ValuesTuple& w, const GroupsTuple& groups,
                             const Capsule& bias, const Capsule& out, const ContextTuple& where) {
  const Values input = to_values("rows", rows);
  const Values weight = to_values("w", w);
  const Groups spans = to_groups(groups);
  const GemmOptions options{to_tensor("bias", bias), to_tensor("out", out)};
  return to_python(
      without_gil([&] { return grouped_gemm(input, weight, spans, options, to_context(where)); }));
}

nb::object call_experts(const ValuesTuple& rows, const ExpertsTuple& tuple, const GroupsTuple& groups,
                        const Capsule& weights, int format, const Capsule& out, const ContextTuple& where) {
  const Values input = to_values("rows", rows);
  const Experts all = to_experts(tuple);
  const Groups spans = to_groups(groups);
  const ExpertsOptions options{to_tensor("weights", weights), to_tensor("out", out),
                               static_cast<Format>(format)};
  return to_python(without_gil([&] { return experts(input, all, spans, options, to_context(where)); }));
}

nb::object call_moe(const nb::capsule& x, const nb::capsule& ids, const nb::capsule& weights,
                    const ExpertsTuple& tuple, std::optional<Exchange*> exchange,
                    std::optional<std::int64_t> max_tokens, std::optional<std::int64_t> capacity, int format,
                    const Capsule& out, const ContextTuple& where) {
  const Tensor tokens = to_tensor("x", x);
  const Tensor topk_ids = to_tensor("topk_ids", ids);
  const Tensor topk_weights = to_tensor("topk_weights", weights);
  const Experts all = to_experts(tuple);
  const MoeOptions options{exchange.value_or(nullptr), max_tokens, capacity, to_tensor("out", out),
                           static_cast<Format>(format)};
  return to_python(
      without_gil([&] { return moe(tokens, topk_ids, topk_weights, all, options, to_context(where)); }));
}

nb::tuple call_quantize(const nb::capsule& x, int format, bool round_scale, const Capsule& outer_scale,
                        std::int64_t matrix_rows, const ContextTuple& where) {
  const Tensor input = to_tensor("x", x);
  const QuantizeOptions options{round_scale, to_tensor("outer_scale", outer_scale), matrix_rows};
  return to_python(
      without_gil([&] { return quantize(input, static_cast<Format>(format), options, to_context(where)); }));
}

template <class... Args>
void raise(const char* name, const Args&... args) {
  const nb::object type = nb::module_::import_("tokenyard.errors").attr(name);
  PyErr_SetObject(type.ptr(), type(args...).ptr());
}

// ValueError needs no case: nanobind raises it for any std::invalid_argument.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const RoutingError& error) {
    raise("RoutingError", error.what());
  } catch (const CapacityError& error) {
    raise("CapacityError", error.what(), error.rows_needed);
  } catch (const PeerTimeout& error) {
    raise("PeerTimeout", error.what(), error.ranks);
  }
}

}  // namespace
}  // namespace tokenyard::python

NB_MODULE(_C, module) {
  using namespace tokenyard::python;
  // Daemon threads may still hold an Exchange at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_exchange(module);
  module.def("grouped_gemm", call_grouped_gemm);
  module.def("experts", call_experts);
  module.def("moe", call_moe);
  module.def("quantize", call_quantize);
  module.def("why_unsupported", [](int gpu) {
    return tokenyard::why_unsupported(tokenyard::Device::cuda(gpu), tokenyard::Work::kProducts);
  });
}
