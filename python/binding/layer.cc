// The grouped GEMM, the experts and the whole layer, forward and backward.
#include <memory>
#include <utility>

#include "tensors.h"
#include "tokenyard/backward.h"
#include "tokenyard/check.h"

namespace tokenyard::python {
namespace {

// In the order of Wanted.
using WantedTuple = std::tuple<bool, bool, bool, bool, bool>;

// In the order of Kept.
using KeptTuple = std::pair<std::optional<ValuesTuple>, Capsule>;

using GroupsTuple = std::tuple<nb::capsule, nb::capsule, std::int64_t>;

// The kind, alpha, limit and up_offset. Then interleaved and bfloat16_inputs, as the two lowest bits.
using ActivationTuple = std::tuple<int, float, float, float, unsigned>;

// gate_up, up, down, the two biases, the activation, and a custom one that returns a tensor and its capsule.
using ExpertsTuple = std::tuple<ValuesTuple, std::optional<ValuesTuple>, ValuesTuple, Capsule, Capsule,
                                ActivationTuple, std::optional<nb::callable>>;

Groups to_groups(const GroupsTuple& groups) {
  const auto& [starts, counts, expected_rows] = groups;
  return {to_tensor("groups.starts", starts), to_tensor("groups.counts", counts), expected_rows};
}

Experts to_experts(const ExpertsTuple& tuple) {
  const auto& [gate_up, up, down, gate_up_bias, down_bias, activation, custom] = tuple;
  const auto& [kind, alpha, limit, up_offset, flags] = activation;
  Experts experts{.gate_up_bias = to_tensor("gate_up_bias", gate_up_bias),
                  .down_bias = to_tensor("down_bias", down_bias),
                  .activation = {static_cast<Activation::Kind>(kind), alpha, limit, up_offset,
                                 (flags & 1U) != 0, (flags & 2U) != 0}};
  const auto take = [](const char* name, const ValuesTuple& given, Scaling& scaling) {
    const Values values = to_values(name, given);
    scaling = scaling_of(values);
    return values.data;
  };
  experts.gate_up = take("gate_up", gate_up, experts.gate_up_scaling);
  experts.down = take("down", down, experts.down_scaling);
  if (up) experts.up = take("gate_up[1]", *up, experts.up_scaling);
  if (!custom) return experts;
  // The library never copies it, so the function's references are counted only under the GIL.
  experts.custom_activation = [function = *custom](const Tensor& preactivation) {
    const nb::gil_scoped_acquire gil;
    auto [object, capsule] =
        nb::cast<std::tuple<nb::object, nb::capsule>>(function(to_python(preactivation)));
    Tensor result = to_tensor("the activation's result", capsule);
    set_owner(result, std::move(object));
    return result;
  };
  return experts;
}

Wanted to_wanted(const WantedTuple& tuple) {
  return std::apply([](auto... wanted) { return Wanted{wanted...}; }, tuple);
}

Kept to_kept(const KeptTuple& tuple) {
  const auto& [transposed, sum] = tuple;
  Kept kept{.sum = to_tensor("sum", sum)};
  if (transposed) kept.transposed = to_values("transposed", *transposed);
  return kept;
}

nb::tuple convert(const Gradients& found) {
  return nb::make_tuple(to_python(found.rows), to_python(found.weights), to_python(found.gate_up),
                        to_python(found.up), to_python(found.down), to_python(found.gate_up_bias),
                        to_python(found.down_bias));
}

// Each of these holds the arguments that a call shares with its backward pass. They are made for one call,
// whose caller keeps the tensors alive.
class GemmCall {
 public:
  GemmCall(const ValuesTuple& rows, const ValuesTuple& w, const GroupsTuple& groups, const Capsule& bias,
           int format, const Capsule& out, const Capsule& weights)
      : rows_(to_values("rows", rows)),
        w_(to_values("w", w)),
        groups_(to_groups(groups)),
        options_{to_tensor("bias", bias), to_tensor("out", out), static_cast<Format>(format),
                 to_tensor("weights", weights)} {}

  nb::object forward(const ContextTuple& where) const {
    return to_python(
        without_gil([&] { return grouped_gemm(rows_, w_, groups_, options_, to_context(where)); }));
  }

  nb::tuple backward(const nb::capsule& grad, const WantedTuple& wanted, const ContextTuple& where) const {
    const Tensor gradient = to_tensor("grad", grad);
    return convert(without_gil([&] {
      return grouped_gemm_backward(gradient, rows_, w_, groups_, options_, to_wanted(wanted),
                                   to_context(where));
    }));
  }

 private:
  Values rows_, w_;
  Groups groups_;
  GemmOptions options_;
};

class ExpertsCall {
 public:
  ExpertsCall(const ValuesTuple& rows, const ExpertsTuple& experts, const GroupsTuple& groups,
              const Capsule& weights, int format, const Capsule& out, const Capsule& preactivation)
      : rows_(to_values("rows", rows)),
        experts_(to_experts(experts)),
        groups_(to_groups(groups)),
        options_{to_tensor("weights", weights), to_tensor("out", out), static_cast<Format>(format),
                 to_tensor("preactivation", preactivation)} {}

  void check(const ContextTuple& where) const {
    check_experts(rows_, experts_, groups_, options_, to_context(where));
  }

  nb::object forward(const ContextTuple& where) const {
    return to_python(
        without_gil([&] { return experts(rows_, experts_, groups_, options_, to_context(where)); }));
  }

  // The rows are then the tokens of that route, which is a local one.
  nb::object forward_along(const RouteTuple& tuple, const ContextTuple& where) const {
    const Route route{.groups = groups_,
                      .tokens = std::get<1>(tuple),
                      .capacity = std::get<2>(tuple),
                      .plan = to_tensor("the route's plan", std::get<0>(tuple))};
    return to_python(without_gil(
        [&] { return experts_of_tokens(rows_.data, route, experts_, options_, to_context(where)); }));
  }

  nb::tuple backward(const nb::capsule& grad, const WantedTuple& wanted, const ContextTuple& where) const {
    const Tensor gradient = to_tensor("grad", grad);
    return convert(without_gil([&] {
      return experts_backward(gradient, rows_, experts_, groups_, options_, to_wanted(wanted),
                              to_context(where));
    }));
  }

 private:
  Values rows_;
  Experts experts_;
  Groups groups_;
  ExpertsOptions options_;
};

class MoeCall {
 public:
  MoeCall(const nb::capsule& x, const ExpertsTuple& experts, std::optional<Exchange*> exchange,
          std::optional<std::int64_t> max_tokens, std::optional<std::int64_t> capacity, int format,
          const Capsule& out, const Capsule& bias, const std::optional<ExpertsTuple>& shared, bool invariant)
      : x_(to_tensor("x", x)),
        experts_(to_experts(experts)),
        shared_(shared ? std::make_unique<Experts>(to_experts(*shared)) : nullptr),
        options_{exchange.value_or(nullptr),
                 max_tokens,
                 capacity,
                 to_tensor("out", out),
                 static_cast<Format>(format),
                 nullptr,
                 to_tensor("bias", bias),
                 shared_.get(),
                 invariant} {}

  void check(const nb::capsule& ids) const { check_moe(x_, to_tensor("topk_ids", ids), experts_, options_); }

  nb::object forward(const nb::capsule& ids, const nb::capsule& weights, const ContextTuple& where) const {
    const Tensor topk_ids = to_tensor("topk_ids", ids);
    const Tensor topk_weights = to_tensor("topk_weights", weights);
    return to_python(
        without_gil([&] { return moe(x_, topk_ids, topk_weights, experts_, options_, to_context(where)); }));
  }

  // `exchange` is the call's own, or a local one like that which made the route.
  nb::tuple backward(const nb::capsule& grad, const AnyExchange& exchange, const RouteTuple& route,
                     std::int64_t top_k, const nb::capsule& weights, const Capsule& preactivation,
                     const WantedTuple& which, const KeptTuple& gate_up, const KeptTuple& up,
                     const KeptTuple& down, const ContextTuple& where) const {
    const Tensor gradient = to_tensor("grad", grad);
    Wanted wanted = to_wanted(which);
    wanted.gate_up_kept = to_kept(gate_up);
    wanted.up_kept = to_kept(up);
    wanted.down_kept = to_kept(down);
    const MoeSaved saved{to_route(exchange, route), to_tensor("weights", weights),
                         to_tensor("preactivation", preactivation), top_k};
    return convert(without_gil(
        [&] { return moe_backward(gradient, x_, saved, experts_, options_, wanted, to_context(where)); }));
  }

 private:
  Tensor x_;
  Experts experts_;
  std::unique_ptr<Experts> shared_;
  MoeOptions options_;
};

nb::object call_wgrad(const nb::capsule& grad, const ValuesTuple& rows, const GroupsTuple& groups,
                      const Capsule& out, bool accumulate, int format, const ContextTuple& where) {
  const Tensor gradient = to_tensor("grad", grad);
  const Values input = to_values("rows", rows);
  const Groups spans = to_groups(groups);
  const WgradOptions options{to_tensor("out", out), accumulate, static_cast<Format>(format)};
  return to_python(
      without_gil([&] { return grouped_gemm_wgrad(gradient, input, spans, options, to_context(where)); }));
}

nb::tuple call_quantize(const nb::capsule& w, const ContextTuple& where) {
  const Tensor plain = to_tensor("w", w);
  const Fp8Weights made = without_gil([&] { return quantize_for_training(plain, to_context(where)); });
  return nb::make_tuple(to_python(made.weights), to_python(made.transposed));
}

nb::tuple call_local_route(const nb::capsule& x, const nb::capsule& ids, const nb::capsule& weights,
                           std::int64_t experts, const ContextTuple& where) {
  const Tensor tokens = to_tensor("x", x);
  const Tensor topk_ids = to_tensor("topk_ids", ids);
  const Tensor topk_weights = to_tensor("topk_weights", weights);
  const Dispatched got =
      without_gil([&] { return local_route(tokens, topk_ids, topk_weights, experts, to_context(where)); });
  return nb::make_tuple(to_python(got.weights), to_python(got.route.plan));
}

void call_clear(const nb::capsule& rows, const GroupsTuple& groups, const ContextTuple& where) {
  const Tensor target = to_tensor("rows", rows);
  const Groups spans = to_groups(groups);
  without_gil([&] { clear_unused_rows(target, spans, to_context(where)); });
}

}  // namespace

void bind_layer(nb::module_& module) {
  using Count = std::optional<std::int64_t>;
  nb::class_<GemmCall>(module, "GemmCall")
      .def(nb::init<ValuesTuple, ValuesTuple, GroupsTuple, Capsule, int, Capsule, Capsule>())
      .def("forward", &GemmCall::forward)
      .def("backward", &GemmCall::backward);
  nb::class_<ExpertsCall>(module, "ExpertsCall")
      .def(nb::init<ValuesTuple, ExpertsTuple, GroupsTuple, Capsule, int, Capsule, Capsule>())
      .def("check", &ExpertsCall::check)
      .def("forward", &ExpertsCall::forward)
      .def("forward_along", &ExpertsCall::forward_along)
      .def("backward", &ExpertsCall::backward);
  nb::class_<MoeCall>(module, "MoeCall")
      .def(nb::init<nb::capsule, ExpertsTuple, std::optional<Exchange*>, Count, Count, int, Capsule, Capsule,
                    std::optional<ExpertsTuple>, bool>())
      .def("check", &MoeCall::check)
      .def("forward", &MoeCall::forward)
      .def("backward", &MoeCall::backward);
  module.def("grouped_gemm_wgrad", call_wgrad);
  module.def("quantize_for_training", call_quantize);
  module.def("local_route", call_local_route);
  module.def("clear_unused_rows", call_clear);
  module.def("check", [] { without_gil([] { check(Device::cpu()); }); });
}

}  // namespace tokenyard::python
