// How a dispatch fills its DispatchOutputs. Both back ends run this code.
#pragma once

#include <cstdint>

#include "exchange/protocol/call.h"

namespace tokenyard {

TY_HD void store_integer(const Matrix& to, std::int64_t row, int column, std::int64_t value) {
  if (to.dtype == DType::kInt64) {
    to.row(row).at<std::int64_t>(column) = value;
  } else {
    to.row(row).at<std::int32_t>(column) = static_cast<std::int32_t>(value);
  }
}

TY_HD void store_if_wanted(Row to, int index, int value) {
  if (to.data != nullptr) to.at<std::int32_t>(index) = value;
}

// Meet, after plan_groups: fills `counts`, `totals`, `ends` and `source_ends`. With `by_token`, it then
// empties the groups and numbers the tokens instead.
template <class Threads, class Metadata>
TY_HD void fill_count_outputs(Threads& threads, const DispatchCall& call, Metadata metadata) {
  const Outputs& to = call.outputs;
  const RouteView& route = call.route;
  for (int group = threads.lane(); group < call.at.groups(); group += threads.size()) {
    const int count = route.counts()[group], end = route.starts()[group] + count;
    store_if_wanted(to.counts, group, count);
    store_if_wanted(to.ends, group, call.by_token ? round_up(end, call.packing.align) : end);
    if (to.totals.data != nullptr) to.totals.at<std::uint32_t>(group) += count;
    if (call.by_token) route.starts()[group] = route.counts()[group] = 0;
  }
  if (!call.by_token && to.source_ends.data == nullptr) return;
  const int tokens = number_tokens(
      threads, call.at.layout, metadata,
      [&](int source, int word, int first) { call.at.own().first_tokens(source)[word] = first; },
      [&](int source, int end) { store_if_wanted(to.source_ends, source, end); });
  if (!call.by_token || threads.lane() != 0) return;
  route.header().rows_needed = tokens;
  route.header().align = 1;
}

// Meet, if it gave up on the peers.
template <class Threads>
TY_HD void zero_count_outputs(Threads& threads, const DispatchCall& call) {
  for (int group = threads.lane(); group < call.at.groups(); group += threads.size()) {
    store_if_wanted(call.outputs.counts, group, 0);
    store_if_wanted(call.outputs.ends, group, 0);
  }
  for (int source = threads.lane(); source < call.at.shape().ranks; source += threads.size())
    store_if_wanted(call.outputs.source_ends, source, 0);
}

// Receive, by token. None of these reads waits for another.
struct TokenSlot {
  int group = -1;  // On a new route.
  float weight = 0;
  int row = kElsewhere;  // On an earlier one.

  TokenSlot() = default;
  TY_HD TokenSlot(const DispatchCall& call, const RecvToken& recv, int slot) {
    const WindowView source = call.at.box_of(recv.source);
    weight = source.records(recv.token)[slot].weight;
    if (call.plan) {
      group = call.at.layout.partition.group(source.experts(recv.token)[slot], call.at.rank);
    } else {
      row = call.route.rows(recv.source, recv.token)[slot];
    }
  }

  TY_HD void describe(const Outputs& to, int in_row, int slot) const {
    if (to.slot_experts) store_integer(to.slot_experts, in_row, slot, group);
    if (to.slot_weights)
      to.slot_weights.row(in_row).at<float>(slot) = group < 0 && to.local_weights ? 0.0F : weight;
  }
};

// Receive, by token on a new route: the token's row, which the route gives to its first slot here.
TY_HD int row_of_token(const DispatchCall& call, const RecvToken& recv) {
  const std::uint32_t bits = call.at.metadata_from(recv.source).wanted(recv.source)[recv.token / 32];
  const int row = call.at.own().first_tokens(recv.source)[recv.token / 32] +
                  count_bits(bits & ((1U << (recv.token % 32)) - 1));
  return row < call.capacity ? row : kDropped;
}

// Receive, by token: the slots of the rows from `first_row`, which have no token.
TY_HD void describe_spare_rows(const DispatchCall& call, int first_row, int lane, int lanes) {
  const Outputs& to = call.outputs;
  const int top_k = call.at.shape().top_k;
  const int rows_at_once = lanes / top_k > 0 ? lanes / top_k : 1;
  if (lane / top_k >= rows_at_once) return;
  for (std::int64_t row = std::int64_t{first_row} + lane / top_k; row < call.capacity; row += rows_at_once) {
    for (int slot = lane % top_k; slot < top_k; slot += lanes) {
      if (to.slot_experts) store_integer(to.slot_experts, row, slot, -1);
      if (to.slot_weights) to.slot_weights.row(row).at<float>(slot) = 0.0F;
    }
  }
}

// The words that hold a row's exponents.
TY_HD Row exponents_of(const DispatchCall& call, int row) {
  const Row words = call.outputs.exponents.row(row);
  return {words.data + row / call.packing.stride * call.outputs.group_gap, words.step};
}

TY_HD void store_exponent(Row words, int block, std::uint32_t scale_bits) {
  words.from(block / 4).data[block % 4] = static_cast<std::byte>(scale_bits >> 23);
}

}  // namespace tokenyard
