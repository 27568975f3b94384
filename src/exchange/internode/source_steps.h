// A rank's steps for its own tokens. It packs a parcel for each other host, and unpacks the replies into its
// inbox. They run in the caller's order, so the relay's own work never touches the caller's memory.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"

namespace tokenyard::relay {

TY_HD int own_expert(const Job& job, int token, int slot) {
  return job.errand == Errand::kNewRoute ? job.at.own_box().experts(token)[slot]
                                         : job.route.own_experts(job.at.shape(), token)[slot];
}

// Negative for a slot that is unused, or on this host.
TY_HD int remote_of_slot(const Job& job, int token, int slot) {
  const int expert = own_expert(job, token, slot);
  return expert < 0 ? -1 : job.table(job.depot.remote_of)[job.at.layout.placement.owner(expert)];
}

// The inbox place of a slot's rank, if this is its first slot. A host's sum takes that of its first slot.
TY_HD int place_of_slot(const Job& job, int token, int slot) {
  return job.at.shape().place(job.at.layout.placement.owner(own_expert(job, token, slot)), slot);
}

// A new route keeps its tokens' experts, and expects one sum from each other host rather than from each rank.
TY_HD void amend_route(const Job& job, int token) {
  const Shape& shape = job.at.shape();
  std::uint64_t of_ranks = 0, of_hosts = 0;
  for (int slot = 0; slot < shape.top_k; ++slot) {
    job.route.own_experts(shape, token)[slot] = own_expert(job, token, slot);
    const int remote = remote_of_slot(job, token, slot);
    if (remote < 0 || shape.invariant) continue;
    int first = 0;
    while (remote_of_slot(job, token, first) != remote) ++first;
    (first == slot ? of_hosts : of_ranks) |= std::uint64_t{1} << place_of_slot(job, token, slot);
  }
  std::uint64_t& places = job.route.arrivals()[token].places;
  places = (places & ~of_ranks) | of_hosts;
}

// Fills all of a parcel but its rows.
template <class Team>
TY_HD void address_parcel(Team& team, const Job& job, int remote) {
  const int top_k = job.at.shape().top_k;
  const Parcel parcel = job.outgoing(remote);
  const bool stopped = team.any(team.lane() == 0 && (job.at.stopped() || job.given_up()));
  const auto slots_of = [&](int token) {
    std::uint64_t slots = 0;
    for (int slot = 0; slot < top_k; ++slot)
      slots |= std::uint64_t{remote_of_slot(job, token, slot) == remote} << slot;
    return slots;
  };
  const auto describe = [&](int index, const Passenger& passenger) {
    for (int slot = 0; slot < top_k; ++slot) {
      const bool there = (passenger.slots >> slot & 1U) != 0;
      parcel.experts(index)[slot] =
          static_cast<std::int16_t>(there ? own_expert(job, passenger.token, slot) : -1);
      if (job.box() == kOutbox)
        parcel.values(index)[slot] = job.at.own_box().records(passenger.token)[slot].weight;
    }
  };
  ParcelHeader header = list_passengers(team, job, parcel, stopped ? 0 : job.tokens, slots_of, describe);
  header.signature = job.at.ticket->signature;
  header.sized_on_host = job.sized_on_host;
  header.call = static_cast<std::uint8_t>(job.at.ticket->call);
  if (team.lane() == 0) *parcel.header() = stopped ? ParcelHeader() : header;
}

// What the call needs besides its parcels.
template <class Team>
TY_HD void begin_call(Team& team, const Job& job) {
  if (team.lane() == 0) publish_progress(job.at, job.box(), 0);
  if (job.errand != Errand::kNewRoute || job.at.stopped()) return;
  for (std::int64_t token = team.lane(); token < job.tokens; token += team.size())
    amend_route(job, static_cast<int>(token));
}

template <class Mover>
TY_HD void pack_rows(const Mover& mover, const Job& job, int remote) {
  const Parcel parcel = job.outgoing(remote);
  mover.for_each(0, parcel.header()->tokens, [&](int index) {
    mover.copy(parcel.row(index), job.at.own_box().outbox(parcel.passengers()[index].token));
  });
}

// Stops this rank unless every reply has come.
TY_HD void check_replies(const Job& job) {
  if (job.at.stopped()) return;
  Fault& fault = job.at.own().control().fault;
  if (job.given_up()) {
    fault = job.ledger->fault;
  } else if (load_acquire(job.ledger->link.broken) != 0) {
    fault.blamed = job.ledger->link.silent;
  } else {
    for (int remote = 0; remote < job.depot.remotes; ++remote) {
      const ParcelHeader& header = *job.outgoing(remote).header();
      if (header.errand != Errand::kReply) fault.blamed.add(job.table(job.depot.relays)[remote]);
      if (header.overflow) job.at.report_overflow(header.overflow);
    }
    if (!fault) return;
  }
  record_stop(job.at, kInbox, job.at.ticket->call);
}

template <class Mover>
TY_HD void unpack_replies(const Mover& mover, const Job& job, int remote) {
  if (job.at.stopped()) return;
  const Parcel parcel = job.outgoing(remote);
  const WindowView box = job.at.own_box();
  mover.for_each(0, parcel.header()->tokens, [&](int index) {
    const Passenger passenger = parcel.passengers()[index];
    const int token = passenger.token;
    const bool returns = job.errand == Errand::kReturn && mover.leads();
    const bool shares = job.errand == Errand::kShares && mover.leads();
    int row = passenger.first_row;
    for_each_slot(passenger.slots, [&](int slot) {
      if (returns) job.returns.values(box, token)[slot] = parcel.values(index)[slot];
      if (job.row_per_slot()) {
        mover.copy(box.inbox(token, slot), parcel.row(row++));
      } else if (row == passenger.first_row) {
        const int place = place_of_slot(job, token, slot);
        if (returns) job.returns.masks(box, token)[place] = passenger.slots;
        for (int column = 0; shares && column < job.at.shape().top_k; ++column)
          job.returns.share(box, token, place)[column] = parcel.values(index)[column];
        mover.copy(box.inbox(token, place), parcel.row(row++));
      }
    });
  });
}

}  // namespace tokenyard::relay
