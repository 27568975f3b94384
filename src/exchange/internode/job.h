// A call's work across hosts, as its steps see it: plain data, passed to kernels by value.
//
// A token crosses the network once for each host that needs it, to a rank there called its source's relay. In
// a mirror of the source's window, the relay makes the source's call with the tokens that it got. So that
// host's ranks treat the mirror like any other peer. In a combine, the relay replies with their sums.
#pragma once

#include <cstdint>

#include "exchange/internode/staging_layout.h"
#include "exchange/protocol/call.h"
#include "transport/transport.h"

namespace tokenyard::relay {

// What the relay's steps tell the host. It lives in host memory.
struct Ledger {
  LinkState link;
  Fault fault;  // Complete once the link has been given up.

  // Of the latest call, if it is sized on the host. By remote, and by mirror.
  ParcelHeader sent[kMaxRanks], arrived[kMaxRanks];
};

struct Job {
  Endpoint at;
  RouteView route;
  ReturnLayout returns;
  Depot depot;
  Ledger* ledger = nullptr;
  Errand errand = Errand::kStop;
  bool vote = false;
  bool sized_on_host = false;  // If not, the host must allow for full parcels.
  int tokens = 0;
  int row_bytes = 0;
  int berth = 0;
  Pass pass;

  TY_HD Box box() const { return errand < Errand::kCombine ? kOutbox : kInbox; }
  TY_HD bool row_per_slot() const { return box() == kInbox && at.shape().invariant; }
  TY_HD bool given_up() const { return load_acquire(ledger->link.given_up) != 0; }

  TY_HD std::int16_t* table(std::int64_t offset) const { return at.own().section<std::int16_t>(offset); }
  TY_HD Parcel outgoing(int remote) const { return parcel(depot.outgoing(box(), berth, remote)); }
  TY_HD Parcel incoming(int mirror) const { return parcel(depot.incoming(mirror)); }
  TY_HD Parcel parcel(std::int64_t offset) const { return {at.window + offset, depot.parcel, row_bytes}; }

  TY_HD RouteView route_in(Parcel parcel) const {
    RouteView view(at.shape(), 0, 0);
    view.attach(parcel.plan());
    return view;
  }

  // The end of `source`, in its mirror.
  TY_HD Endpoint mirror_end(int mirror, int source) const {
    Endpoint end = at;
    end.rank = source;
    end.window = at.window + depot.mirror(mirror);
    end.report = at.own().section<Report>(depot.spare);
    end.ticket = &end.own().control().ticket;
    end.status = nullptr;
    end.by_id = end.counted = false;
    return end;
  }
  TY_HD Endpoint mirror_end(int mirror) const { return mirror_end(mirror, table(depot.sources)[mirror]); }
};

static_assert(sizeof(Report) <= Depot::kSpareBytes);

// Calls body(slot) for each bit that is set, from the lowest.
template <class Body>
TY_HD void for_each_slot(std::uint64_t slots, Body body) {
  for (int first = 0; slots != 0; first += 32, slots >>= 32) {
    for (auto left = static_cast<std::uint32_t>(slots); left != 0; left &= left - 1)
      body(first + lowest_bit(left));
  }
}

// Lists in `parcel` those of `tokens` that have any `slots_of(token)`, and calls body(index, passenger) for
// each. Returns a header with their counts.
template <class Team, class SlotsOf, class Body>
TY_HD ParcelHeader list_passengers(Team& team, const Job& job, Parcel parcel, int tokens, SlotsOf slots_of,
                                   Body body) {
  ParcelHeader header{job.errand, job.vote};
  for (std::int64_t first = 0; first < tokens; first += team.size()) {
    const auto token = static_cast<int>(first + team.lane());
    const std::uint64_t slots = first + team.lane() < tokens ? slots_of(token) : 0;
    int rows = 0;
    for_each_slot(slots, [&](int /*slot*/) { rows = job.row_per_slot() ? rows + 1 : 1; });
    // One sum counts the tokens in its low half, and the rows in its high half.
    int totals = 0;
    const int before = team.exclusive_sum(slots != 0 ? rows * 0x10000 + 1 : 0, totals);
    if (slots != 0) {
      const int index = header.tokens + before % 0x10000;
      body(index, parcel.passengers()[index] = {slots, token, header.rows + before / 0x10000});
    }
    header.tokens += totals % 0x10000;
    header.rows += totals / 0x10000;
  }
  return header;
}

}  // namespace tokenyard::relay
