// A rank's steps for its own tokens. It packs a message for each other host, and unpacks the replies into its
// inbox. They run in the caller's order, so the relay's own work never touches the caller's memory.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"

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

// Fills all of a message but its rows.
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
    for (int slot = 0; slot < top_k; ++slot) {
      const bool there = (relayed.slots >> slot & 1U) != 0;
      message.experts(index)[slot] =
          static_cast<std::int16_t>(there ? own_expert(job, relayed.token, slot) : -1);
      if (job.box() == kOutbox)
        message.values(index)[slot] = job.at.own_box().records(relayed.token)[slot].weight;
    }
  };
  MessageHeader header =
      list_relayed_tokens(threads, job, message, stopped ? 0 : job.tokens, slots_of, describe);
  header.signature = job.at.state->signature;
  header.sized_on_host = job.sized_on_host;
  header.call = static_cast<std::uint8_t>(job.at.state->call);
  if (threads.lane() == 0) *message.header() = stopped ? MessageHeader() : header;
}

// What the call needs besides its messages.
template <class Threads>
TY_HD void begin_call(Threads& threads, const Job& job) {
  if (threads.lane() == 0) publish_progress(job.at, job.box(), 0);
  if (job.op != RelayOp::kNewRoute || job.at.stopped()) return;
  for (std::int64_t token = threads.lane(); token < job.tokens; token += threads.size())
    amend_route(job, static_cast<int>(token));
}

template <class Copier>
TY_HD void pack_rows(const Copier& copier, const Job& job, int remote_host) {
  const MessageView message = job.outgoing(remote_host);
  copier.for_each(0, message.header()->tokens, [&](int index) {
    copier.copy(message.row(index), job.at.own_box().outbox(message.relayed_tokens()[index].token));
  });
}

// Stops this rank unless every reply has come.
TY_HD void check_replies(const Job& job) {
  if (job.at.stopped()) return;
  Fault& fault = job.at.own().control().fault;
  if (job.given_up()) {
    fault = job.report->fault;
  } else if (load_acquire(job.report->link.broken) != 0) {
    fault.blamed = job.report->link.silent;
  } else {
    for (int remote_host = 0; remote_host < job.staging.remote_hosts; ++remote_host) {
      const MessageHeader& header = *job.outgoing(remote_host).header();
      if (header.op != RelayOp::kReply) fault.blamed.add(job.table(job.staging.relays)[remote_host]);
      if (header.overflow) job.at.report_overflow(header.overflow);
    }
    if (!fault) return;
  }
  record_stop(job.at, kInbox, job.at.state->call);
}

template <class Copier>
TY_HD void unpack_replies(const Copier& copier, const Job& job, int remote_host) {
  if (job.at.stopped()) return;
  const MessageView message = job.outgoing(remote_host);
  const WindowView box = job.at.own_box();
  copier.for_each(0, message.header()->tokens, [&](int index) {
    const RelayedToken relayed = message.relayed_tokens()[index];
    const int token = relayed.token;
    const bool returns = job.op == RelayOp::kReturn && copier.leads();
    const bool shares = job.op == RelayOp::kShares && copier.leads();
    int row = relayed.first_row;
    for_each_slot(relayed.slots, [&](int slot) {
      if (returns) job.returns.values(box, token)[slot] = message.values(index)[slot];
      if (job.row_per_slot()) {
        copier.copy(box.inbox(token, slot), message.row(row++));
      } else if (row == relayed.first_row) {
        const int place = place_of_slot(job, token, slot);
        if (returns) job.returns.masks(box, token)[place] = relayed.slots;
        for (int column = 0; shares && column < job.at.shape().top_k; ++column)
          job.returns.share(box, token, place)[column] = message.values(index)[column];
        copier.copy(box.inbox(token, place), message.row(row++));
      }
    });
  });
}

}  // namespace tokenyard::internode
