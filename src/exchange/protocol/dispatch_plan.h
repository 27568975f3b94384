// The parts of a dispatch that move no rows: publishing slots and counts, and finding each slot's row. Both
// back ends run this code. Each comment begins with the step that it belongs to.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/layout/plan.h"
#include "exchange/protocol/call.h"
#include "exchange/protocol/outputs.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard {

TY_HD void report_bad_id(const DispatchCall& call, std::int64_t id) {
  if (call.at.local()) return call.errors->note_bad_id(id, call.at.shape().experts);
  call.at.report->bad_id = id;
  call.at.raise_status();
}

// Send: one slot's expert. It reports a bad id, and copies the id to the outputs.
TY_HD std::int16_t read_expert(const DispatchCall& call, const ExpertMap& expert_map, int token, int slot) {
  const std::int64_t id = call.ids.integer(token, slot);
  const std::int16_t expert = expert_map.physical(id, token * call.at.shape().top_k + slot);
  if (expert == kBadId && !call.skips_bad_ids) report_bad_id(call, id);
  if (call.has_outputs && call.outputs.ids) store_integer(call.outputs.ids, token, slot, id);
  return expert;
}

// Send: writes one slot's expert into the window, and returns it.
TY_HD std::int16_t publish_expert(const DispatchCall& call, const ExpertMap& expert_map, int token,
                                  int slot) {
  return call.at.own_box().experts(token)[slot] = read_expert(call, expert_map, token, slot);
}

TY_HD float weight_of(const DispatchCall& call, int token, int slot) {
  return call.weights ? call.weights.real(token, slot) : 1.0F;
}

// Send: writes every slot's weight into the window.
TY_HD void publish_weights(const DispatchCall& call, int lane, int lanes) {
  const int top_k = call.at.shape().top_k;
  SlotRecord* records = call.at.own_box().records(0);
  for (std::int64_t slot = lane; slot < std::int64_t{call.tokens} * top_k; slot += lanes) {
    const int index = static_cast<int>(slot);
    records[slot].weight = weight_of(call, index / top_k, index % top_k);
  }
}

// Send: records in a new route what combine will bring for each token. No peer waits for this.
TY_HD void plan_expected_sums(const DispatchCall& call, const ExpertMap& expert_map, int lane, int lanes) {
  for (std::int64_t token = lane; call.plan && token < call.tokens; token += lanes) {
    const int first_slot = static_cast<int>(token) * call.at.shape().top_k;
    ExpectedSums expected = plan_token(call.at.layout, call.at.rank, [&](int slot) {
      return expert_map.physical(call.ids.integer(token, slot), first_slot + slot);
    });
    expected.poisoned = expected.poisoned && !call.skips_bad_ids;
    call.route.expected_sums()[token] = expected;
  }
}

// Send: tells each peer this rank's number of tokens, and of rows for each of its experts.
TY_HD void publish_counts(const DispatchCall& call, const int* rows_per_expert, int lane, int lanes) {
  const Endpoint& at = call.at;
  for (int peer = lane; peer < at.shape().ranks; peer += lanes)
    at.metadata_for(peer).tokens()[at.rank] = call.tokens;
  for (int expert = lane; expert < at.shape().physical_experts; expert += lanes) {
    const int owner = at.layout.partition.owner(expert);
    at.metadata_for(owner).counts(at.rank)[at.layout.partition.group(expert, owner)] =
        rows_per_expert[expert];
  }
}

// Meet: the empty route of a dispatch that gave up on its peers.
template <class Threads>
TY_HD void plan_nothing(Threads& threads, const DispatchCall& call) {
  if (threads.lane() == 0) call.route.header() = {0, 0, 0, 1};
  for (int group = threads.lane(); group < call.at.groups(); group += threads.size())
    call.route.starts()[group] = call.route.counts()[group] = 0;
  if (call.has_outputs) zero_count_outputs(threads, call);
}

// Meet: stamps a new route with its call's user_number, and tells the host what it needs to know. One lane
// calls it.
TY_HD void report_route(const DispatchCall& call, CallNumber number) {
  const Endpoint& at = call.at;
  RouteHeader& header = call.route.header();
  const int needed = header.rows_needed;
  // A rank on its own has nobody to disagree with, so the same ids give it the same route.
  header.dispatch = at.shape().ranks > 1 ? number : 0;
  header.epoch = at.own().control().epoch_info.epoch;
  if (call.count_on_host) at.report->rows_needed = needed;
  if (needed > call.capacity && !call.drop && needed > at.report->overflow_needed) {
    at.report->overflow_capacity = call.capacity;
    at.raise_status();
    store_release(at.report->overflow_needed, needed);
  }
}

TY_HD std::uint64_t* row_counters(const Endpoint& at) {
  return at.counted ? at.own().row_counters() : nullptr;
}

// Meet: turns the peers' metadata into groups, and into the list of tokens to receive.
template <class Threads, class Metadata>
TY_HD void plan_route(Threads& threads, const DispatchCall& call, Metadata metadata) {
  const Endpoint& at = call.at;
  plan_groups(threads, at.layout, metadata, at.groups(), call.packing,
              call.by_token ? static_cast<int>(kMaxRows) : call.capacity, call.route, at.own().first_rows(0),
              row_counters(at));
  plan_recv_tokens(threads, at.layout, metadata, at.rank, call.route);
  if (call.has_outputs) fill_count_outputs(threads, call, metadata);
}

template <class Threads>
TY_HD void plan_receive(Threads& threads, const DispatchCall& call, bool met) {
  const Endpoint& at = call.at;
  if (!call.plan) return;
  if (!met) return plan_nothing(threads, call);
  plan_route(threads, call, [&](int source) { return at.metadata_from(source); });
  if (threads.lane() == 0 && !at.local()) report_route(call, user_number(at, kOutbox, at.state->call));
}

// What the source says of one slot of a received token.
struct RecvSlot {
  int where = kElsewhere;  // Its group, or on an earlier route its row. Negative if it has none here.
  SlotRecord record{};
};

// `source` has the slots of the token's source. With `at_once`, the record is read whether or not the slot is
// here, so that it does not wait for the expert to cross the link. That slows a large call.
TY_HD RecvSlot read_slot(const DispatchCall& call, WindowView source, const RecvToken& recv, int slot,
                         bool at_once = false) {
  const auto record = [&] { return source.records(recv.token)[slot]; };
  const auto where = [&] {
    return call.plan ? call.at.layout.partition.group(source.experts(recv.token)[slot], call.at.rank)
                     : call.route.rows(recv.source, recv.token)[slot];
  };
  if (at_once) {
    const SlotRecord early = record();
    return {where(), early};
  }
  const int found = where();
  return {found, found >= 0 ? record() : SlotRecord{}};
}

// Receive: the row of one slot, given its source's first row in each group. Records it in the route, and
// gives the row its weight.
TY_HD int receive_slot(const DispatchCall& call, const RecvToken& recv, int slot, const RecvSlot& read,
                       const std::int32_t* first_rows) {
  int row = read.where;
  if (call.plan) {
    row = read.where < 0 ? kElsewhere : first_rows[read.where] + read.record.index;
    const int stride = call.packing.stride;
    if (read.where >= 0 && row >= (stride != 0 ? (read.where + 1) * stride : call.capacity)) row = kDropped;
    call.route.rows(recv.source, recv.token)[slot] = row;
  }
  if (row >= 0 && call.row_weights) call.row_weights.row(row).at<float>(0) = read.record.weight;
  return row;
}

}  // namespace tokenyard
