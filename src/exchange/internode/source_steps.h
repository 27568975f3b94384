// A rank's steps for its own tokens. It packs a message for each other host, and unpacks the replies into its
// inbox. They run in the caller's order, so the relay's own work never touches the caller's memory.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"
#include "exchange/internode/sums.h"
#include "exchange/protocol/source_weights.h"

namespace tokenyard::internode {

TY_HD int own_expert(const Job& job, int token, int slot) {
  return job.op == RelayOp::kNewRoute ? job.at.own_box().experts(token)[slot]
                                      : job.route.own_experts(job.at.shape(), token)[slot];
}

// Negative for a slot that is unused, or on this host.
TY_HD int remote_host_of_slot(const Job& job, int token, int slot) {
  const int expert = own_expert(job, token, slot);
  return expert < 0 ? -1 : job.table(job.staging.remote_host_of)[job.at.layout.partition.owner(expert)];
}

// The inbox place of a slot's rank, if this is that rank's first slot. A host's sum takes the place of the
// host's first slot.
TY_HD int place_of_slot(const Job& job, int token, int slot) {
  return job.at.shape().place(job.at.layout.partition.owner(own_expert(job, token, slot)), slot);
}

// A new route keeps its tokens' experts, and expects one sum from each other host rather than from each rank.
TY_HD void amend_route(const Job& job, int token) {
  const Shape& shape = job.at.shape();
  std::uint64_t of_ranks = 0, of_hosts = 0;
  for (int slot = 0; slot < shape.top_k; ++slot) {
    job.route.own_experts(shape, token)[slot] = own_expert(job, token, slot);
    const int remote_host = remote_host_of_slot(job, token, slot);
    if (remote_host < 0 || shape.invariant) continue;
    int first = 0;
    while (remote_host_of_slot(job, token, first) != remote_host) ++first;
    (first == slot ? of_hosts : of_ranks) |= std::uint64_t{1} << place_of_slot(job, token, slot);
  }
  std::uint64_t& places = job.route.expected_sums()[token].places;
  places = (places & ~of_ranks) | of_hosts;
}

// Fills all of a message but its rows. In a combine it only lists the tokens that the reply will have.
template <class Threads>
TY_HD void prepare_message(Threads& threads, const Job& job, int remote_host) {
  const int top_k = job.at.shape().top_k;
  const MessageView message = job.outgoing(remote_host);
  const bool stopped = threads.any(threads.lane() == 0 && (job.at.stopped() || job.given_up()));
  const auto slots_of = [&](int token) {
    std::uint64_t slots = 0;
    for (int slot = 0; slot < top_k; ++slot)
      slots |= std::uint64_t{remote_host_of_slot(job, token, slot) == remote_host} << slot;
    return slots;
  };
  const auto describe = [&](int index, const RelayedToken& relayed) {
    for (int slot = 0; job.box() == kOutbox && slot < top_k; ++slot) {
      const bool there = (relayed.slots >> slot & 1U) != 0;
      message.experts(index)[slot] =
          static_cast<std::int16_t>(there ? own_expert(job, relayed.token, slot) : -1);
      message.records(index)[slot] = job.at.own_box().records(relayed.token)[slot];
    }
  };
  const MessageHeader listed =
      list_relayed_tokens(threads, job, message, stopped ? 0 : job.tokens, false, slots_of, describe);
  if (threads.lane() != 0) return;
  *message.header() = stopped ? MessageHeader()
                              : MessageHeader{.op = job.op,
                                              .vote = job.vote,
                                              .sized_on_host = job.sized_on_host(),
                                              .call = job.at.state->call,
                                              .signature = job.at.state->signature,
                                              .max_tokens = job.max_tokens,
                                              .tokens = listed.tokens,
                                              .rows = listed.rows};
}

// Weights that a combine is given at the source stay there, beside its buffer of the inbox.
TY_HD float* kept_weights(const Job& job, int token) { return job.returns.values(job.at.own_box(), token); }

// What the call needs besides its messages.
TY_HD void begin_call(const Job& job, int lane, int lanes) {
  if (job.at.stopped()) return;
  if (job.sized_on_host() && lane == 0) publish_progress(job.at, job.box(), 0);
  for (std::int64_t token = lane; job.op == RelayOp::kNewRoute && token < job.tokens; token += lanes)
    amend_route(job, static_cast<int>(token));
  if (job.box() == kOutbox) return;
  mark_held_slots(job, lane, lanes);
  cast_vote(job.at, kInbox, job.vote, lane, lanes);
  const std::int64_t weights = job.combine.source_weights ? job.tokens * job.at.shape().top_k : 0;
  for (std::int64_t index = lane; index < weights; index += lanes)
    kept_weights(job, 0)[index] = own_weight(job.combine, static_cast<int>(index));
}

template <class Rows>
TY_HD void pack_rows(Rows& rows, const Job& job, int remote_host) {
  const MessageView message = job.outgoing(remote_host);
  rows.for_each(0, message.header()->tokens, [&](int index) {
    rows.copy(message.row(index), job.at.own_box().outbox(message.relayed_tokens()[index].token));
  });
}

// With weights at the source, each slot's row comes back as it is, and is weighted here.
template <class Rows>
TY_HD void weigh_slot(Rows& rows, const Job& job, int token, int slot, std::byte* from) {
  rows.sum(
      {.to = job.at.own_box().inbox(token, slot), .from = from, .scale = kept_weights(job, token)[slot]});
}

template <class Rows>
TY_HD void weigh_own_host(Rows& rows, const Job& job) {
  if (job.at.stopped()) return;
  const int top_k = job.at.shape().top_k;
  rows.for_each(0, job.tokens * top_k, [&](int index) {
    const int token = index / top_k, slot = index % top_k;
    if (own_expert(job, token, slot) >= 0 && remote_host_of_slot(job, token, slot) < 0)
      weigh_slot(rows, job, token, slot, job.at.own_box().inbox(token, slot));
  });
}

template <class Rows>
TY_HD void unpack_replies(Rows& rows, const Job& job, int remote_host) {
  if (job.at.stopped()) return;
  const MessageView message = job.outgoing(remote_host);
  const WindowView box = job.at.own_box();
  rows.for_each(0, message.header()->tokens, [&](int index) {
    const RelayedToken relayed = message.relayed_tokens()[index];
    const int token = relayed.token;
    const bool returns = job.op == RelayOp::kReturn && rows.leads();
    const bool shares = job.op == RelayOp::kShares && rows.leads();
    int row = relayed.first_row;
    for_each_slot(relayed.slots, [&](int slot) {
      if (returns) job.returns.values(box, token)[slot] = message.values(index)[slot];
      if (job.combine.source_weights) {
        weigh_slot(rows, job, token, slot, message.row(row++));
      } else if (job.row_per_slot()) {
        rows.copy(box.inbox(token, slot), message.row(row++));
      } else if (row == relayed.first_row) {
        const int place = place_of_slot(job, token, slot);
        if (returns) job.returns.masks(box, token)[place] = relayed.slots;
        for (int column = 0; shares && column < job.at.shape().top_k; ++column)
          job.returns.share(box, token, place)[column] = message.values(index)[column];
        rows.copy(box.inbox(token, place), message.row(row++));
      }
    });
  });
}

}  // namespace tokenyard::internode
