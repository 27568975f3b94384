// How a call crosses hosts. Start reading here.
//
// A rank sends each other host one message, with the tokens that have a slot there. It goes to one rank of
// that host, which is the source's relay. The relay holds a relay window for the source, laid out like any
// window, and in it makes the source's call with the tokens that it got. So the ranks of that host treat the
// source like any other peer. In a combine, the relay replies with their sums.
//
//   staging_layout.h   where relay windows and messages lie
//   source_steps.h     what a rank does for its own tokens
//   relay_steps.h      what it does for the sources that it relays
//   tasks.h            those steps by name, for a RelayExecutor to run
//   relay_call.h       the order of one call's transfers and tasks
//   relay.h            how all that fits around the four steps on one host
//
// A Job is one call's work across hosts as the steps see it: plain data, passed to kernels by value.
#pragma once

#include <cstdint>

#include "exchange/internode/staging_layout.h"
#include "exchange/protocol/call.h"
#include "transport/transport.h"

namespace tokenyard::internode {

// What the relay's steps tell the host. It lives in host memory.
struct RelayReport {
  LinkState link;
  Fault fault;  // Complete once the link has been given up.

  // Of the latest call, if it is sized on the host. By remote host, and by relay window.
  MessageHeader sent[kMaxRanks], arrived[kMaxRanks];
};

struct Job {
  Endpoint at;
  RouteView route;
  ReturnLayout returns;
  StagingLayout staging;
  RelayReport* report = nullptr;
  RelayOp op = RelayOp::kStop;
  bool vote = false;
  bool sized_on_host = false;  // Whether the host learns the messages' sizes. If not, they travel full.
  int tokens = 0;
  int row_bytes = 0;
  int staging_slot = 0;
  Chunk chunk;

  TY_HD Box box() const { return op < RelayOp::kCombine ? kOutbox : kInbox; }
  TY_HD bool row_per_slot() const { return box() == kInbox && at.shape().invariant; }
  TY_HD bool given_up() const { return load_acquire(report->link.given_up) != 0; }

  TY_HD std::int16_t* table(std::int64_t offset) const { return at.own().section<std::int16_t>(offset); }
  TY_HD MessageView outgoing(int remote_host) const {
    return message(staging.outgoing(box(), staging_slot, remote_host));
  }
  TY_HD MessageView incoming(int window) const { return message(staging.incoming(window)); }
  TY_HD MessageView message(std::int64_t offset) const {
    return {at.window + offset, staging.message, row_bytes};
  }

  TY_HD RouteView route_in(MessageView message) const {
    RouteView view(at.shape(), 0, 0);
    view.attach(message.plan());
    return view;
  }

  // The Endpoint as which the relay acts for `source`, in the relay window with that index.
  TY_HD Endpoint source_endpoint(int window, int source) const {
    Endpoint end = at;
    end.rank = source;
    end.window = at.window + staging.relay_window(window);
    end.report = at.own().section<Report>(staging.spare);
    end.state = &end.own().control().state;
    end.status = nullptr;
    end.by_id = end.counted = false;
    return end;
  }
  TY_HD Endpoint source_endpoint(int window) const {
    return source_endpoint(window, table(staging.sources)[window]);
  }
};

static_assert(sizeof(Report) <= StagingLayout::kSpareBytes);

// Calls body(slot) for each bit that is set, from the lowest.
template <class Body>
TY_HD void for_each_slot(std::uint64_t slots, Body body) {
  for (int first = 0; slots != 0; first += 32, slots >>= 32) {
    for (auto left = static_cast<std::uint32_t>(slots); left != 0; left &= left - 1)
      body(first + lowest_bit(left));
  }
}

// Lists in `message` those of `tokens` that have any `slots_of(token)`, and calls body(index, relayed) for
// each. Returns a header with their counts.
template <class Threads, class SlotsOf, class Body>
TY_HD MessageHeader list_relayed_tokens(Threads& threads, const Job& job, MessageView message, int tokens,
                                        SlotsOf slots_of, Body body) {
  MessageHeader header{job.op, job.vote};
  for (std::int64_t first = 0; first < tokens; first += threads.size()) {
    const auto token = static_cast<int>(first + threads.lane());
    const std::uint64_t slots = first + threads.lane() < tokens ? slots_of(token) : 0;
    int rows = 0;
    for_each_slot(slots, [&](int /*slot*/) { rows = job.row_per_slot() ? rows + 1 : 1; });
    // One sum counts the tokens in its low half, and the rows in its high half.
    int totals = 0;
    const int before = threads.exclusive_sum(slots != 0 ? rows * 0x10000 + 1 : 0, totals);
    if (slots != 0) {
      const int index = header.tokens + before % 0x10000;
      body(index, message.relayed_tokens()[index] = {slots, token, header.rows + before / 0x10000});
    }
    header.tokens += totals % 0x10000;
    header.rows += totals / 0x10000;
  }
  return header;
}

}  // namespace tokenyard::internode
