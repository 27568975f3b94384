#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/cpu.h"
#include "exchange/cpu/rows.h"
#include "exchange/dispatch_plan.h"

namespace tokenyard::cpu {
namespace {

void plan(const DispatchCall& call) {
  const Endpoint& at = call.at;
  const Shape& shape = at.shape();
  std::vector<int> rows_per_expert(shape.experts);
  for (int peer = 0; peer < shape.ranks; ++peer) {
    std::fill_n(at.peer(peer).wanted(at.rank), ceil_div(call.tokens, 32), 0U);
  }
  for (int token = 0; token < call.tokens; ++token) {
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int expert = publish_expert(call, token, slot);
      if (expert >= 0) at.own().records(token)[slot].index = rows_per_expert[expert]++;
    }
    call.route.arrivals()[token] = plan_token(at.layout, at.rank, at.own().experts(token), [&](int owner) {
      std::uint32_t& word = at.peer(owner).wanted(at.rank)[token / 32];
      const std::uint32_t before = word;
      word |= 1U << (token % 32);
      return word != before;
    });
  }
  publish_counts(call, rows_per_expert.data(), 0, 1);
}

}  // namespace

void send(const DispatchCall& call, int threads) {
  const Endpoint& at = call.at;
  if (call.plan) plan(call);
  publish_weights(call, 0, 1);
  if (at.alone()) return;
  for_each_row(call.tokens, at.shape().hidden, threads, [&](int token) {
    copy(call.x.row(token), call.x.dtype, at.shape().hidden, {at.own().outbox(token), size_of(call.x.dtype)});
  });
}

void receive(const DispatchCall& call, int threads) {
  const Shape& shape = call.at.shape();
  for_each_row(call.route.header().visits, shape.hidden, threads, [&](int index) {
    Visit& visit = call.route.visits()[index];
    bool first = call.plan;
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int row = receive_slot(call, visit, slot);
      if (row == kElsewhere) continue;
      if (std::exchange(first, false)) visit.place = shape.place(call.at.rank, slot);
      if (row >= 0) copy(call.source_row(visit), call.x.dtype, shape.hidden, call.rows.row(row));
    }
  });
  for (int group = 0; group < call.at.groups(); ++group) {
    const Gap gap = gap_after(call.route, group, call.capacity);
    for (int row = gap.begin; row < gap.end; ++row) {
      std::memset(call.rows.row(row).data, 0, call.rows.row_step);
      if (call.row_weights) call.row_weights.row(row).at<float>(0) = 0;
    }
  }
}

}  // namespace tokenyard::cpu
