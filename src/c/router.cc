#include "tokenyard/router.h"

#include "c/tensors.h"

using namespace tokenyard;
using namespace tokenyard::c;

static_assert(TY_SQRT_SOFTPLUS == static_cast<int>(Scoring::kSqrtSoftplus));

ty_status ty_choose_experts(const ty_tensor* logits, int64_t top_k, const ty_router_options* options,
                            const ty_context* context, ty_rows** choices) {
  clear(choices);
  return guarded([&] {
    required("choices", choices);
    const ty_router_options from = read("options", options, TY_ROUTER_OPTIONS_INIT);
    const Choices made = route(to_tensor("logits", logits), top_k,
                               {.scoring = to_enum("options->scoring", from.scoring, Scoring::kSqrtSoftplus),
                                .bias = to_optional("options->bias", from.bias),
                                .groups = unless_auto(from.groups),
                                .top_groups = unless_auto(from.top_groups),
                                .group_top = from.group_top,
                                .renormalize = from.renormalize != 0,
                                .scale = static_cast<float>(from.scale)},
                               to_context(context));
    *choices = new ty_rows(made.ids, made.weights);
  });
}
