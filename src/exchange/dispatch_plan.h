// The steps of a dispatch, other than moving rows, that both back ends run as they are.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/call.h"
#include "exchange/sequencing.h"
#include "routing/plan.h"

namespace tokenyard {

// Send: writes one slot's expert into the window, and returns it.
TY_HD std::int16_t publish_expert(const DispatchCall& call, int token, int slot) {
  const std::int64_t id = call.ids.integer(token, slot);
  const std::int16_t expert = expert_of(id, call.at.shape());
  if (expert == kBadId && !call.at.local()) call.at.report->bad_id = id;
  call.at.own_box().experts(token)[slot] = expert;
  return expert;
}

// Send: writes every slot's weight into the window.
TY_HD void publish_weights(const DispatchCall& call, int lane, int lanes) {
  const int top_k = call.at.shape().top_k;
  SlotRecord* records = call.at.own_box().records(0);
  for (std::int64_t slot = lane; slot < std::int64_t{call.tokens} * top_k; slot += lanes) {
    const int index = static_cast<int>(slot);
    records[slot].weight = call.weights ? call.weights.real(index / top_k, index % top_k) : 1.0F;
  }
}

// Send: tells each peer this rank's number of tokens, and of rows for each of its experts.
TY_HD void publish_counts(const DispatchCall& call, const int* rows_per_expert, int lane, int lanes) {
  const Endpoint& at = call.at;
  for (int peer = lane; peer < at.shape().ranks; peer += lanes)
    at.notices_for(peer).tokens()[at.rank] = call.tokens;
  for (int expert = lane; expert < at.shape().experts; expert += lanes) {
    const int owner = at.layout.placement.owner(expert);
    at.notices_for(owner).counts(at.rank)[at.layout.placement.group(expert, owner)] = rows_per_expert[expert];
  }
}

// Meet: turns the peers' notices into groups and visits. If they were not `met`, there are none.
template <class Team>
TY_HD void plan_receive(Team& team, const DispatchCall& call, bool met) {
  const Endpoint& at = call.at;
  const RouteView& route = call.route;

  if (!call.plan) return;
  if (!met) {
    if (team.lane() == 0) route.header() = {0, 0, 0, 1};
    for (int group = team.lane(); group < at.groups(); group += team.size()) {
      route.starts()[group] = route.counts()[group] = 0;
    }
    return;
  }
  const auto notices = [&](int source) { return at.notices_from(source); };
  plan_groups(team, at.layout, notices, at.groups(), call.align, call.capacity, route);
  plan_visits(team, at.layout, notices, at.rank, route);
  if (team.lane() != 0 || at.local()) return;
  const int needed = route.header().rows_needed;
  if (call.count_on_host) at.report->rows_needed = needed;
  if (needed > call.capacity && !call.drop && needed > at.report->overflow_needed) {
    at.report->overflow_capacity = call.capacity;
    store_release(at.report->overflow_needed, needed);
  }
}

// Receive: the row of one slot of a visiting token. Records it in the route, and gives the row its weight.
TY_HD int receive_slot(const DispatchCall& call, const Visit& visit, int slot) {
  const Endpoint& at = call.at;
  const WindowView source = at.box_of(visit.source);
  std::int32_t& recorded = call.route.rows(visit.source, visit.token)[slot];
  const int row = call.plan ? plan_row(at.layout, at.notices_from(visit.source), source, at.rank, visit, slot,
                                       call.capacity)
                            : recorded;
  if (call.plan) recorded = row;
  if (row >= 0 && call.row_weights)
    call.row_weights.row(row).at<float>(0) = source.records(visit.token)[slot].weight;
  return row;
}

}  // namespace tokenyard
