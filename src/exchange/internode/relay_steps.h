// A relay's steps for the sources of other hosts. Nothing is kept between calls: a parcel has all that its
// call needs.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"
#include "exchange/layout/plan.h"
#include "exchange/protocol/returns.h"

namespace tokenyard::relay {

// The relay gives up. Ranks that wait for its mirrors then stop at once, for the same reason.
TY_HD void give_up(const Job& job, const Fault& fault) {
  job.ledger->fault = fault;
  for (int mirror = 0; mirror < job.depot.mirrors; ++mirror) {
    Control& control = *job.at.own().section<Control>(job.depot.mirror(mirror));
    if (control.stopped != 0) continue;
    control.fault = fault;
    store_release(control.stopped, 1U);
  }
  store_release(job.ledger->link.given_up, 1U);
}

// Gives up if the link has broken or a mirror has stopped. Returns whether the relay goes on.
TY_HD bool check_mirrors(const Job& job) {
  if (job.given_up()) return false;
  Fault fault;
  if (load_acquire(job.ledger->link.broken) != 0) fault.blamed = job.ledger->link.silent;
  for (int mirror = 0; mirror < job.depot.mirrors; ++mirror) {
    const Control& control = *job.at.own().section<Control>(job.depot.mirror(mirror));
    if (control.stopped != 0) fault.add(control.fault);
  }
  if (fault) give_up(job, fault);
  return !fault;
}

// After a transfer, and before anything trusts what it brought.
TY_HD void admit_parcels(const Job& job) {
  if (!check_mirrors(job)) return;
  const ParcelHeader own = *job.outgoing(0).header();
  if (own.errand == Errand::kStop) return give_up(job, job.at.own().control().fault);
  Fault fault;
  for (int mirror = 0; mirror < job.depot.mirrors; ++mirror) {
    const ParcelHeader header = *job.incoming(mirror).header();
    const std::int16_t source = job.table(job.depot.sources)[mirror];
    if (header.errand == Errand::kStop) {
      fault.blamed.add(source);
    } else if (header.signature != own.signature) {
      fault.dispute = {Dispute::About::kSignature,
                       {static_cast<std::int16_t>(job.at.rank), source},
                       {own.signature, header.signature}};
    } else if (header.sized_on_host != own.sized_on_host || header.call != own.call) {
      // The two ends of the transfer had unlike sizes, so this may be what an earlier one left.
      fault.dispute = {Dispute::About::kCapture, {static_cast<std::int16_t>(job.at.rank), source}};
    }
    if (job.sized_on_host) job.ledger->arrived[mirror] = header;
  }
  for (int remote = 0; job.sized_on_host && remote < job.depot.remotes; ++remote)
    job.ledger->sent[remote] = *job.outgoing(remote).header();
  if (fault) give_up(job, fault);
}

// Before replies leave.
TY_HD void seal_replies(const Job& job) {
  const Errand errand = check_mirrors(job) ? Errand::kReply : Errand::kStop;
  for (int mirror = 0; mirror < job.depot.mirrors; ++mirror) {
    ParcelHeader& header = *job.incoming(mirror).header();
    header.errand = errand;
    if (errand == Errand::kReply) header.overflow = load_acquire(job.mirror_end(mirror).own_box().overflow());
  }
}

// A mirror has no experts here, so in a combine it has nothing to send but its flag.
template <class Team>
TY_HD void plan_combine(Team& team, const Job& job, const Endpoint& at, Parcel parcel, int planned) {
  const ParcelHeader header = *parcel.header();
  const RouteView route = job.route_in(parcel);
  for (std::int64_t token = team.lane(); token < planned; token += team.size()) {
    route.arrivals()[token] = plan_token(at.layout, at.rank, [&](int slot) {
      return token < header.tokens ? parcel.experts(token)[slot] : kUnused;
    });
  }
  const auto slots_of = [&](int token) {
    std::uint64_t slots = 0;
    for (int slot = 0; slot < at.shape().top_k; ++slot)
      slots |= std::uint64_t{parcel.experts(token)[slot] >= 0} << slot;
    return slots;
  };
  list_passengers(team, job, parcel, header.tokens, slots_of, [](int, const Passenger&) {});
  cast_vote(at, kInbox, header.vote, team.lane(), team.size());
  announce(at, kInbox, Flag::kSent, team.lane(), team.size());
}

// Where the host has allowed for a full parcel, tokens with no slots make up the rest.
template <class Team>
TY_HD void open_mirror(Team& team, const Job& job, int mirror) {
  const Endpoint at = job.mirror_end(mirror);
  const Parcel parcel = job.incoming(mirror);
  open_buffer(team, at, {job.box(), parcel.header()->signature});
  team.sync();
  if (at.stopped()) return;
  const std::int64_t tokens = parcel.header()->tokens;
  const int planned = job.sized_on_host ? parcel.header()->tokens : at.shape().max_tokens;
  if (job.box() == kInbox) return plan_combine(team, job, at, parcel, planned);
  if (job.errand != Errand::kNewRoute) return;
  const std::int64_t top_k = at.shape().top_k;
  for (std::int64_t slot = team.lane(); slot < planned * top_k; slot += team.size())
    parcel.ids()[slot] = slot < tokens * top_k ? parcel.experts(0)[slot] : -1;
}

// Calls body(token) for the mirror's tokens in the job's pass.
template <class Mover, class Body>
TY_HD void for_each_in_pass(const Mover& mover, const Job& job, const Endpoint& at, Parcel parcel,
                            Body body) {
  if (at.stopped()) return;
  const int tokens = parcel.header()->tokens;
  mover.for_each(job.pass.begin, tokens < job.pass.end ? tokens : job.pass.end, body);
}

template <class Mover>
TY_HD void land_rows(const Mover& mover, const Job& job, int mirror) {
  const Endpoint at = job.mirror_end(mirror);
  const Parcel parcel = job.incoming(mirror);
  for_each_in_pass(mover, job, at, parcel,
                   [&](int token) { mover.copy(at.own_box().outbox(token), parcel.row(token)); });
}

// What a reply has besides the sums of rows.
template <class Mover>
TY_HD void gather_slots(const Mover& mover, const Job& job, int mirror) {
  const Endpoint at = job.mirror_end(mirror);
  const Parcel parcel = job.incoming(mirror);
  for_each_in_pass(mover, job, at, parcel, [&](int token) {
    const Passenger passenger = parcel.passengers()[token];
    for (int column = 0; job.errand == Errand::kShares && mover.leads() && column < at.shape().top_k;
         ++column) {
      const std::uint64_t places = job.route_in(parcel).arrivals()[token].places;
      parcel.values(token)[column] = job.returns.add_shares(0, at.own_box(), token, places, column);
    }
    int row = passenger.first_row;
    for_each_slot(passenger.slots, [&](int slot) {
      if (job.errand == Errand::kReturn && mover.leads())
        parcel.values(token)[slot] = job.returns.values(at.own_box(), token)[slot];
      if (job.row_per_slot()) mover.copy(parcel.row(row++), at.own_box().inbox(token, slot));
    });
  });
}

// A combine that is not sized on the host has no passes, so its mirrors meet their peers here.
template <class Team>
TY_HD void await_sums(Team& team, const Job& job, int mirror) {
  const Endpoint at = job.mirror_end(mirror);
  if (job.sized_on_host) return await_progress(team, job, at);
  meet_peers(team, at, kInbox);
}

template <class Team>
TY_HD void close_mirror(Team& team, const Job& job, int mirror) {
  const Endpoint at = job.mirror_end(mirror);
  if (job.box() == kOutbox && team.lane() == 0) publish_progress(at, kOutbox, Pass::kEnd);
  if (job.box() == kOutbox || job.sized_on_host) meet_peers(team, at, job.box());
  if (job.box() == kInbox && team.lane() == 0) store_unfenced(at.own_box().overflow(), Overflow{});
  team.sync();
  announce(at, job.box(), Flag::kOffered, team.lane(), team.size());
}

}  // namespace tokenyard::relay
