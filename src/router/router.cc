// The router's checks, and its loop on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/checks.h"
#include "core/cpu.h"
#include "core/trace.h"
#include "router/token.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

struct OneThread {
  static constexpr int kSize = 1;

  static int lane() { return 0; }
  static void sync() {}
  static IndexedKey max(IndexedKey own) { return own; }
  static IndexedKey max_among(int /*lanes*/, IndexedKey own) { return own; }
  static float sum(float own) { return own; }
};

template <Scoring kScoring>
void route_on_cpu(const RouterJob& job, const Context& context) {
  cpu::for_each_row(job.tokens, job.experts * job.top_k, cpu::threads(context), [&](std::int64_t token) {
    thread_local std::vector<std::uint32_t> scratch;
    scratch.resize(job.scratch_words());
    TokenRouter<OneThread, kScoring>(job, token, scratch.data()).run();
  });
}

void require_floats(std::string_view name, const Tensor& tensor) {
  require_dtype(name, tensor, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

void require_among(std::string_view name, std::int64_t value, std::int64_t most, std::string_view what) {
  if (value < 1 || value > most)
    throw ValueError(
        text(name, " is ", value, ", but must be from 1 to ", most, ", the number of ", what, "."));
}

// Returns the number of groups, or 0 if a token may choose any expert.
int check_expert_groups(const RouterOptions& options, std::int64_t experts, std::int64_t top_k) {
  if (!options.groups && !options.top_groups) return 0;
  if (!options.groups || !options.top_groups)
    throw ValueError(text("Only ", options.groups ? "groups" : "top_groups",
                          " is given, but groups and top_groups go together."));
  const std::int64_t groups = *options.groups;
  require_range("groups", groups, 1, kMaxExpertGroups);
  if (experts % groups != 0)
    throw ValueError(text("groups is ", groups, ", but must divide the ", experts, " experts."));
  require_among("top_groups", *options.top_groups, groups, "groups");
  if (*options.top_groups == groups) return 0;
  require_among("group_top", options.group_top, experts / groups, "experts in a group");
  require_among("top_k", top_k, experts / groups * *options.top_groups, "experts in top_groups groups");
  return static_cast<int>(groups);
}

void check_route(const Tensor& logits, std::int64_t top_k, const RouterOptions& options,
                 const Context& context) {
  require_sms(context.sms);
  require_supported(logits.device);
  require_tensor("logits", logits, logits.device, {{"tokens"}, {"experts"}});
  require_floats("logits", logits);
  const std::int64_t experts = logits.shape[1];
  require_range("the number of tokens", logits.shape[0], 0, kMaxRows);
  require_range("the number of experts", experts, 1, kMaxExperts);
  require_range("top_k", top_k, 1, kMaxTopK);
  require_among("top_k", top_k, experts, "experts");
  require_range("scoring", static_cast<int>(options.scoring), 0, static_cast<int>(Scoring::kSqrtSoftplus));
  if (!std::isfinite(options.scale))
    throw ValueError(text("scale is ", options.scale, ", but must be finite."));
  if (!options.bias) return;
  require_tensor("bias", *options.bias, logits.device, {{"experts", experts}});
  require_floats("bias", *options.bias);
}

}  // namespace

Choices route(const Tensor& logits, std::int64_t top_k, const RouterOptions& options,
              const Context& context) {
  const Traced range("tokenyard route");
  check_route(logits, top_k, options, context);
  const int groups = check_expert_groups(options, logits.shape[1], top_k);
  const std::int64_t tokens = logits.shape[0];
  Choices choices{context.allocate({tokens, top_k}, DType::kInt32, logits.device),
                  context.allocate({tokens, top_k}, DType::kFloat32, logits.device)};
  if (tokens == 0) return choices;
  RouterJob job{.logits = Matrix(logits),
                .bias = Matrix(options.bias),
                .ids = choices.ids.as<int>(),
                .weights = choices.weights.as<float>(),
                .tokens = tokens,
                .experts = static_cast<int>(logits.shape[1]),
                .top_k = static_cast<int>(top_k),
                .groups = groups,
                .group_size = static_cast<int>(logits.shape[1] / std::max(groups, 1)),
                .top_groups = static_cast<int>(options.top_groups.value_or(0)),
                .group_top = static_cast<int>(options.group_top),
                .scoring = options.scoring,
                .renormalize = options.renormalize,
                .scale = options.scale};
  job.bias.column_step = job.bias.row_step;
#ifdef TOKENYARD_CUDA
  if (logits.device.is_cuda()) {
    gpu::route(job, logits.device, context);
    return choices;
  }
#endif
  // In the order of Scoring.
  constexpr std::array kLoops{route_on_cpu<Scoring::kSoftmax>, route_on_cpu<Scoring::kSigmoid>,
                              route_on_cpu<Scoring::kSqrtSoftplus>};
  kLoops.at(static_cast<int>(job.scoring))(job, context);
  return choices;
}

}  // namespace tokenyard
