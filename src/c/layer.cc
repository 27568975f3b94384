// Quantising, the products, and the whole layer.
#include "tokenyard/layer.h"

#include "c/handles.h"
#include "c/tensors.h"
#include "tokenyard/gemm.h"

namespace tokenyard::c {
namespace {

static_assert(TY_GELU == static_cast<int>(Activation::Kind::kGelu));

// Returns the elements.
Tensor to_weight(const std::string& name, const ty_tensor* given, Scaling& scaling) {
  const Values values = to_values(name, given);
  scaling = scaling_of(values);
  return values.data;
}

Experts to_experts(const std::string& name, const ty_expert_weights* given) {
  const ty_expert_weights from = read(name, &required(name, given), TY_EXPERT_WEIGHTS_INIT);
  Experts experts{
      .gate_up_bias = to_optional(name + "->gate_up_bias", from.gate_up_bias),
      .down_bias = to_optional(name + "->down_bias", from.down_bias),
      .activation = {.kind = to_enum(name + "->activation", from.activation, Activation::Kind::kGelu),
                     .alpha = static_cast<float>(from.alpha),
                     .up_offset = static_cast<float>(from.up_offset),
                     .interleaved = from.interleaved != 0}};
  if (from.limit != 0) experts.activation.limit = static_cast<float>(from.limit);
  experts.gate_up = to_weight(name + "->gate_up", from.gate_up, experts.gate_up_scaling);
  experts.down = to_weight(name + "->down", from.down, experts.down_scaling);
  if (from.up != nullptr) experts.up = to_weight(name + "->up", from.up, experts.up_scaling);
  return experts;
}

}  // namespace
}  // namespace tokenyard::c

using namespace tokenyard;
using namespace tokenyard::c;

ty_status ty_quantize(const ty_tensor* x, ty_format format, const ty_quantize_options* options,
                      const ty_context* context, ty_rows** rows) {
  clear(rows);
  return guarded([&] {
    required("rows", rows);
    const ty_quantize_options from = read("options", options, TY_QUANTIZE_OPTIONS_INIT);
    *rows = new ty_rows(quantize(to_tensor("x", x), to_format("format", format),
                                 {.round_scale = from.round_scale != 0,
                                  .outer_scale = to_optional("options->outer_scale", from.outer_scale),
                                  .matrix_rows = unless_auto(from.matrix_rows),
                                  .zero_points = from.zero_points != 0},
                                 to_context(context)));
  });
}

ty_status ty_grouped_gemm(const ty_tensor* rows, const ty_tensor* w, const ty_groups* groups,
                          const ty_gemm_options* options, const ty_context* context, const ty_tensor* out) {
  return guarded([&] {
    const ty_gemm_options from = read("options", options, TY_GEMM_OPTIONS_INIT);
    grouped_gemm(to_values("rows", rows), to_values("w", w), to_groups(groups),
                 {.bias = to_optional("options->bias", from.bias),
                  .out = to_tensor("out", out),
                  .format = to_format("options->format", from.format)},
                 to_context(context));
  });
}

ty_status ty_experts(const ty_tensor* rows, const ty_expert_weights* weights, const ty_groups* groups,
                     const ty_experts_options* options, const ty_context* context, const ty_tensor* out) {
  return guarded([&] {
    const ty_experts_options from = read("options", options, TY_EXPERTS_OPTIONS_INIT);
    experts(to_values("rows", rows), to_experts("weights", weights), to_groups(groups),
            {.weights = to_optional("options->weights", from.weights),
             .out = to_tensor("out", out),
             .format = to_format("options->format", from.format)},
            to_context(context));
  });
}

ty_status ty_moe(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                 const ty_tensor* topk_weights, const ty_expert_weights* weights,
                 const ty_moe_options* options, const ty_context* context, const ty_tensor* out) {
  return guarded([&] {
    const ty_moe_options from = read("options", options, TY_MOE_OPTIONS_INIT);
    const Experts shared = from.shared != nullptr ? to_experts("options->shared", from.shared) : Experts{};
    moe(to_tensor("x", x), to_tensor("topk_ids", topk_ids), to_tensor("topk_weights", topk_weights),
        to_experts("weights", weights),
        {.exchange = exchange,
         .max_tokens = unless_auto(from.max_tokens),
         .capacity = unless_auto(from.capacity),
         .out = to_tensor("out", out),
         .format = to_format("options->format", from.format),
         .bias = to_optional("options->bias", from.bias),
         .shared = from.shared != nullptr ? &shared : nullptr,
         .invariant = from.invariant != 0},
        to_context(context));
  });
}
