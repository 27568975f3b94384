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
  remote_tokens = RouteView::kRemoteTokens;
  received = in_words(offsetof(RouteHeader, recv_tokens));
  groups = RouteView::kStarts;
  sources = view.recv_tokens_offset() + in_words(offsetof(RecvToken, source));
  indices = view.recv_tokens_offset() + in_words(offsetof(RecvToken, token));
  stride = in_words(sizeof(RecvToken));
  rows = view.recv_tokens_offset() + stride * ranks * max_tokens;
}

}  // namespace tokenyard
