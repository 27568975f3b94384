// How ranks keep in step. The CPU and the GPU run this same code. A call has four steps:
//
//   open      wait for a buffer to write to
//   send      fill it, and announce that it is sent
//   meet      wait until every peer has sent
//   receive   read what they sent, and offer the buffers again
//
// To announce is to raise a flag in each peer's window. The flag "sent" says that a buffer is full, and
// "offered" that its reader has finished with it, so that it may be written again. Only open and meet ever
// wait. When dispatch and combine alternate, open finds its flags already set.
//
// Ranks may finish their pending calls in different orders, so a call's buffer is chosen by its owner, and
// the others find it by the call's number. A source takes any buffer of its outbox that every reader has
// offered back. A receiver offers each buffer of its inbox, as it comes free, to the next call that has none.
//
// Call numbers live in the window, so that a graph's replays advance them. Flags are compared for equality
// and every buffer is used in turn, so the numbers may wrap around. A flag that says "sent" also has the
// call's signature, so the data of a peer that has made another call is never taken.
//
// A call that goes by packets, as mailbox.h explains, takes none of these steps and no call number.
#pragma once

#include <cstdint>
#include <span>

#include "exchange/protocol/mailbox.h"
#include "exchange/protocol/peer_wait.h"
#include "exchange/protocol/signature.h"

namespace tokenyard {

// Numbers start just short of wrapping around, so that the wrap is exercised within seconds.
inline constexpr CallNumber kCallZero = 0xfffffff0U;

// Values of `stopped`, in a Control or a Report.
inline constexpr std::uint32_t kFailed = 1;  // A kernel found why.
inline constexpr std::uint32_t kByHost = 2;  // The host knew why.
inline constexpr std::uint32_t kStale = 3;   // Only graphs still use this window.

enum class Flag : std::uint8_t { kSent, kOffered };

TY_HD Signal* flags_of(WindowView window, Box box, Flag flag) {
  return flag == Flag::kSent ? window.sent(box) : window.offered(box);
}

// A condition for PeerWait: every peer has flagged some buffer with this signal. The call's state records
// which.
struct AllFlagged {
  const Endpoint& at;
  Box box;
  Flag flag;
  Signal signal;

  TY_HD bool missing(int peer) const {
    for (int buffer = 0; buffer < at.shape().in_flight; ++buffer) {
      if (!satisfies(load_acquire(flags_of(at.own(buffer), box, flag)[peer]), signal)) continue;
      at.state->buffer_of[peer] = static_cast<std::uint8_t>(buffer);
      return false;
    }
    return true;
  }
};

// A condition for PeerWait: some buffer of the outbox has no readers left. The call takes it.
struct OutboxFree {
  const Endpoint& at;
  CallNumber call;

  TY_HD bool holds(int peer, int buffer) const {
    return !satisfies(load_acquire(at.own(buffer).offered(kOutbox)[peer]),
                      signal_of(at.own().control().outbox_calls[buffer]));
  }

  // A peer is in the way if it holds a buffer that this rank has finished with.
  TY_HD bool missing(int peer) const {
    bool any_finished = false;
    for (int buffer = 0; buffer < at.shape().in_flight; ++buffer) {
      if (holds(at.rank, buffer)) continue;
      if (holds(peer, buffer)) return true;
      any_finished = true;
    }
    return !any_finished && peer == at.rank;
  }

  // -1 if there is none.
  template <class Threads>
  TY_HD int free_buffer(Threads& threads) const {
    for (int i = 0; i < at.shape().in_flight; ++i) {
      const int buffer = static_cast<int>((call % at.shape().in_flight + i) % at.shape().in_flight);
      if (!any_peer(threads, at, [&](int peer) { return holds(peer, buffer); })) return buffer;
    }
    return -1;
  }

  template <class Threads>
  TY_HD bool met(Threads& threads) const {
    const int buffer = free_buffer(threads);
    if (buffer >= 0 && threads.lane() == 0) {
      at.own().control().outbox_calls[buffer] = call;
      at.state->buffer_of[at.rank] = static_cast<std::uint8_t>(buffer);
    }
    return buffer >= 0;
  }
};

// A call's number as the user counts: from 1, and with the calls that went by packets.
TY_HD CallNumber user_number(const Endpoint& at, Box box, CallNumber call) {
  return call - kCallZero + at.own().control().packet_calls[box];
}

// Tells the peers that this rank has started the call with that user_number, however it will go.
TY_HD void publish_start(const Endpoint& at, Box box, CallNumber number) {
  store_unfenced(at.own().shared_control().started[box], number + kCallZero);
}

// Stops the exchange, and tells the peers and the host why. Control::fault is already complete.
TY_HD void record_stop(const Endpoint& at, Box box, CallNumber call, std::uint32_t how = kFailed) {
  Control& control = at.own().control();
  at.report->box = box;
  at.report->call = user_number(at, box, call);
  Fault& shared = at.own().shared_control().fault;
  at.report->fault.mismatch = shared.mismatch = control.fault.mismatch;
  // Word by word, so that it takes few registers from the kernels that have it inline.
  TY_NO_UNROLL
  for (int word = 0; word < kMaxRanks / 32; ++word)
    at.report->fault.blamed.words[word] = shared.blamed.words[word] = control.fault.blamed.words[word];
  at.raise_status();
  store_release(at.own().shared_control().stopped, how);
  store_release(control.stopped, how);
  store_release(at.report->stopped, how);
}

// For a fault that no wait has found. One lane calls it.
TY_HD void stop(const Endpoint& at, Box box, const Fault& fault) {
  if (at.stopped()) return;
  at.own().control().fault = fault;
  record_stop(at, box, at.own().control().calls[box] + 1, kByHost);
}

// It sets only the mismatch, because the code to copy a Fault would lie at the start of every small call.
TY_HD void stop_on_void_route(const Endpoint& at, Box box) {
  at.own().control().fault.mismatch = {Mismatch::About::kVoidRoute, {static_cast<std::int16_t>(at.rank)}};
  record_stop(at, box, at.own().control().calls[box] + 1);
}

// For a call that finds its window stopped. One lane calls it.
TY_HD void report_if_stale(const Endpoint& at) {
  if (at.own().control().stopped != kStale) return;
  if (!at.stop_request->status_is_gone) at.raise_status();
  if (load_acquire(at.report->stopped) != 0) return;
  at.report->fault.mismatch = {Mismatch::About::kVoidRoute, {static_cast<std::int16_t>(at.rank)}};
  store_release(at.report->stopped, kStale);
}

// `own` is what this rank sends in the call.
template <class Threads, class Condition>
TY_HD bool await_peers(Threads& threads, const Endpoint& at, Box box, Signal own,
                       const Condition& condition) {
  if (PeerWait<Threads, Condition>(threads, at, box, own, condition).run()) return true;
  if (threads.lane() == 0) record_stop(at, box, call_in(own));
  return false;
}

TY_HD Signal own_signal(const Endpoint& at) { return signal_of(at.state->call, at.state->signature); }

// For how many groups a pipelined peer has sent all rows in this call.
TY_HD int groups_sent_by(const Endpoint& at, Box box, int peer) {
  const Signal found = load_acquire(at.own().groups_sent(box)[peer]);
  return call_in(found) == at.state->call ? static_cast<int>(signature_in(found)) : 0;
}

// A condition for PeerWait: every peer has sent its metadata, and the rows for the first `groups` groups.
// Only "sent" has a signature, so a call's last wait must be for kAllGroups.
struct AllSent {
  AllFlagged sent;
  int groups;

  TY_HD AllSent(const Endpoint& at, Box box, int groups_needed)
      : sent{at, box, Flag::kSent, own_signal(at)}, groups(groups_needed) {}

  TY_HD bool missing(int peer) const {
    return sent.missing(peer) && (groups == kAllGroups || groups_sent_by(sent.at, sent.box, peer) < groups);
  }
};

template <class Threads>
TY_HD void open_buffer(Threads& threads, const Endpoint& at, const CallInfo& info) {
  const Box box = info.box;
  Control& control = at.own().control();
  const CallNumber call = control.calls[box] + 1;
  const Signature signature = info.signature();
  const bool is_void = info.is_void(control.epoch_info);
  const Mailboxes mailboxes(at);
  if (at.stopped()) {
    if (threads.lane() == 0) report_if_stale(at);
    return;
  }
  threads.sync();
  if (is_void) {
    if (threads.lane() == 0) stop_on_void_route(at, box);
    return;
  }
  mailboxes.decline(threads.lane(), threads.size());
  if (threads.lane() == 0) {
    mailboxes.count_declined();
    ++control.pending_calls;
    at.state->call = control.calls[box] = call;
    at.state->signature = signature;
    publish_start(at, box, user_number(at, box, call));
  }
  if (box == kOutbox) {
    await_peers(threads, at, box, signal_of(call, signature), OutboxFree{at, call});
  } else {
    await_peers(threads, at, box, signal_of(call, signature),
                AllFlagged{at, box, Flag::kOffered, signal_of(call)});
  }
}

// Returns whether every peer's data has arrived.
template <class Threads>
TY_HD bool meet_peers(Threads& threads, const Endpoint& at, Box box, int groups = kAllGroups) {
  if (at.local()) return true;
  const AllSent all_sent(at, box, groups);
  if (at.stopped()) return false;
  if (threads.lane() == 0) {
    --at.own().control().pending_calls;
    if (box == kInbox) at.state->offer = ++at.own().control().last_offer;
  }
  return await_peers(threads, at, box, all_sent.sent.signal, all_sent);
}

// This rank's flag on one peer. It can be worked out before it is time to raise it.
struct Announcement {
  Signal* flag = nullptr;
  Signal signal = 0;

  Announcement() = default;
  TY_HD Announcement(const Endpoint& at, Box box, Flag kind, int peer)
      : signal(kind == Flag::kSent ? own_signal(at)
                                   : signal_of(box == kInbox ? at.state->offer : at.state->call)) {
    // An outbox is sent, and an inbox is offered, by its owner.
    const bool own_buffer = (box == kOutbox) == (kind == Flag::kSent);
    flag = flags_of(at.peer(peer, at.buffer_of(own_buffer ? at.rank : peer)), box, kind) + at.rank;
  }
};

// Tells peers first, first + step, and so on. Every read and write of the buffers must have completed.
TY_HD void announce(const Endpoint& at, Box box, Flag flag, int first, int step) {
  if (at.local() || at.stopped()) return;
  for (int peer = first; peer < at.shape().ranks; peer += step) {
    const Announcement announcement(at, box, flag, peer);
    store_release(*announcement.flag, announcement.signal);
  }
}

// A window's control section and flags, as they are before the first call.
inline void reset_signals(std::byte* head, const WindowLayout& layout, std::span<const int> excluded) {
  Control& control = WindowView(head, layout, 0).control();
  for (const Box box : {kOutbox, kInbox}) {
    control.calls[box] = control.started[box] = kCallZero;
    control.progress[box] = std::uint64_t{kCallZero} << 32;
  }
  control.last_offer = kCallZero;
  for (int buffer = 0; buffer < layout.shape.in_flight; ++buffer) {
    const WindowView window(head, layout, buffer);
    control.outbox_calls[buffer] = kCallZero;
    const auto set = [&](int peer, Signal last, Signal next) {
      window.sent(kOutbox)[peer] = window.sent(kInbox)[peer] = window.offered(kOutbox)[peer] = last;
      window.offered(kInbox)[peer] = next;
    };
    ++control.last_offer;
    for (int peer = 0; peer < layout.shape.ranks; ++peer)
      set(peer, signal_of(kCallZero), signal_of(control.last_offer));
    for (const int peer : excluded) set(peer, kGone, kGone);
  }
  const WindowView window(head, layout, 0);
  for (const int peer : excluded)
    window.headers(0)[peer].tag = window.headers(1)[peer].tag = window.trailers()[peer] = kGone;
}

}  // namespace tokenyard
