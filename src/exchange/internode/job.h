// How a call crosses hosts. Start reading here.
//
// A rank sends each other host one message, with the tokens that have a slot there. It goes to one rank of
// that host, which is the source's relay. The relay holds a relay window for the source, laid out like any
// window, and in it makes the source's call with the tokens that it got. So the ranks of that host treat the
// source like any other peer. In a combine, the relay replies with their sums, and needs no request.
//
//   staging_layout.h   where relay windows and messages lie
//   message_parts.h    which of a message's bytes travel
//   source_steps.h     what a rank does for its own tokens
//   sums.h             what it does for the rows that it holds
//   relay_checks.h     when it gives up on the sources that it relays
//   relay_steps.h      what it does for them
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

// How a transfer gets its size.
enum class Sizing : std::uint8_t {
  kOnHost,    // The headers go first, and the host waits for them.
  kBySender,  // The transport reads the count where the data is.
  kFull       // Every message has room for the call's `max_tokens`, and all of that travels.
};

struct Job {
  Endpoint at;
  RouteView route;
  CallInfo info;
  ReturnLayout returns;
  StagingLayout staging;
  RelayReport* report = nullptr;
  RelayOp op = RelayOp::kStop;
  Sizing sizing = Sizing::kOnHost;
  bool vote = false;
  int tokens = 0;
  int max_tokens = 0;  // The exchange's, or with kFull the call's own. All ranks must agree on it.
  int row_bytes = 0;
  int staging_slot = 0;
  Chunk chunk;
  CombineCall combine;  // If it is one.

  TY_HD Box box() const { return info.box; }
  TY_HD bool sized_on_host() const { return sizing == Sizing::kOnHost; }
  TY_HD bool row_per_slot() const { return box() == kInbox && at.shape().invariant; }
  TY_HD bool given_up() const { return load_acquire(report->link.given_up) != 0; }

  TY_HD std::int16_t* table(std::int64_t offset) const { return at.own().section<std::int16_t>(offset); }
  TY_HD bool is_remote(int rank) const { return table(staging.remote_host_of)[rank] >= 0; }

  // The rank at the other end of an outgoing or an incoming message.
  TY_HD int partner(bool is_outgoing, int index) const {
    return table(is_outgoing ? staging.relays : staging.sources)[index];
  }
  TY_HD MessageView outgoing(int remote_host) const {
    return message(staging.outgoing(box(), staging_slot, remote_host));
  }
  TY_HD MessageView incoming(int window) const { return message(staging.incoming(window)); }
  TY_HD MessageView message(std::int64_t offset) const {
    return {at.window + offset, staging.message, row_bytes};
  }

  // All of this rank's headers say the same of the call.
  TY_HD const MessageHeader& own_header() const { return *outgoing(0).header(); }

  // The Endpoint as which the relay acts for a source, in the relay window with that index.
  TY_HD Endpoint source_endpoint(int window) const {
    Endpoint end = at;
    end.rank = partner(false, window);
    end.window = at.window + staging.relay_window(window);
    end.report = at.own().section<Report>(staging.spare);
    end.state = &end.own().control().state;
    end.status = nullptr;
    end.by_id = end.counted = false;
    return end;
  }
};

static_assert(sizeof(Report) <= StagingLayout::kSpareBytes);

// Calls body(slot) for each bit that is set, from the lowest.
template <class Body>
TY_HD void for_each_slot(std::uint64_t slots, Body body) {
  for (; slots != 0; slots &= slots - 1) {
    const auto low = static_cast<std::uint32_t>(slots);
    body(low != 0 ? lowest_bit(low) : 32 + lowest_bit(static_cast<std::uint32_t>(slots >> 32)));
  }
}

// Lists in `message` those of `tokens` that have any `slots_of(token)`, and calls body(index, relayed) for
// each. With `leading`, they all come before the first that has none. Returns a header with their counts.
template <class Threads, class SlotsOf, class Body>
TY_HD MessageHeader list_relayed_tokens(Threads& threads, const Job& job, MessageView message, int tokens,
                                        bool leading, SlotsOf slots_of, Body body) {
  constexpr int kRow = 2048;  // One sum counts the tokens below this, and the rows in multiples of it.
  MessageHeader header;
  for (std::int64_t first = 0; first < tokens && (!leading || header.tokens == first);
       first += threads.size()) {
    const auto token = static_cast<int>(first + threads.lane());
    const std::uint64_t slots = first + threads.lane() < tokens ? slots_of(token) : 0;
    int rows = 0;
    for_each_slot(slots, [&](int /*slot*/) { rows = job.row_per_slot() ? rows + 1 : 1; });
    int totals = 0;
    const int before = threads.exclusive_sum(slots != 0 ? rows * kRow + 1 : 0, totals);
    if (slots != 0) {
      const int index = header.tokens + before % kRow;
      body(index, message.relayed_tokens()[index] = {slots, token, header.rows + before / kRow});
    }
    header.tokens += totals % kRow;
    header.rows += totals / kRow;
  }
  return header;
}

}  // namespace tokenyard::internode
