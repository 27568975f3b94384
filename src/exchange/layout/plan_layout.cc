#include "tokenyard/plan_layout.h"

#include <cstddef>

#include "exchange/layout/route_layout.h"

namespace tokenyard {
namespace {

constexpr std::int64_t in_words(std::size_t bytes) {
  return static_cast<std::int64_t>(bytes / sizeof(std::int32_t));
}

}  // namespace

PlanLayout::PlanLayout(int ranks, int local_experts, int top_k, int max_tokens, bool relayed, int tokens) {
  const Shape shape{.ranks = ranks, .top_k = top_k, .max_tokens = max_tokens, .relayed = relayed};
  const RouteView view(shape, local_experts, tokens);
  words = view.words();
  rows_needed = RouteView::kRowsNeeded;
  remote_tokens = RouteView::kRemoteVisits;
  received = in_words(offsetof(RouteHeader, visits));
  groups = RouteView::kStarts;
  sources = view.visits_offset() + in_words(offsetof(Visit, source));
  indices = view.visits_offset() + in_words(offsetof(Visit, token));
  stride = in_words(sizeof(Visit));
  rows = view.visits_offset() + stride * ranks * max_tokens;
}

}  // namespace tokenyard
