// A relay's steps for the sources of other hosts, which it takes in their relay windows. Nothing is kept
// between calls: a message has all that its call needs.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"
#include "exchange/layout/plan.h"
#include "exchange/protocol/returns.h"

namespace tokenyard::internode {

// The relay gives up. Ranks that wait for its relay windows then stop at once, for the same reason.
TY_HD void give_up(const Job& job, const Fault& fault) {
  job.report->fault = fault;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    Control& control = *job.at.own().section<Control>(job.staging.relay_window(window));
    if (control.stopped != 0) continue;
    control.fault = fault;
    store_release(control.stopped, 1U);
  }
  store_release(job.report->link.given_up, 1U);
}

// Gives up if the link has broken or a relay window has stopped. Returns whether the relay goes on.
TY_HD bool check_relay_windows(const Job& job) {
  if (job.given_up()) return false;
  Fault fault;
  if (load_acquire(job.report->link.broken) != 0) fault.blamed = job.report->link.silent;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    const Control& control = *job.at.own().section<Control>(job.staging.relay_window(window));
    if (control.stopped != 0) fault.add(control.fault);
  }
  if (fault) give_up(job, fault);
  return !fault;
}

// After a transfer, and before anything trusts what it brought: gives up unless every source has made the
// same call as this rank.
TY_HD void validate_messages(const Job& job) {
  if (!check_relay_windows(job)) return;
  const MessageHeader own = *job.outgoing(0).header();
  if (own.op == RelayOp::kStop) return give_up(job, job.at.own().control().fault);
  Fault fault;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    const MessageHeader header = *job.incoming(window).header();
    const std::int16_t source = job.table(job.staging.sources)[window];
    if (header.op == RelayOp::kStop) {
      fault.blamed.add(source);
    } else if (header.signature != own.signature) {
      fault.mismatch = {Mismatch::About::kSignature,
                        {static_cast<std::int16_t>(job.at.rank), source},
                        {own.signature, header.signature}};
    } else if (header.sized_on_host != own.sized_on_host || header.call != own.call) {
      // The two ends of the transfer had unlike sizes, so this may be what an earlier one left.
      fault.mismatch = {Mismatch::About::kCapture, {static_cast<std::int16_t>(job.at.rank), source}};
    }
    if (job.sized_on_host) job.report->arrived[window] = header;
  }
  for (int remote_host = 0; job.sized_on_host && remote_host < job.staging.remote_hosts; ++remote_host)
    job.report->sent[remote_host] = *job.outgoing(remote_host).header();
  if (fault) give_up(job, fault);
}

// Before the replies leave: marks each as a reply, or as a stop if the relay has given up.
TY_HD void finish_replies(const Job& job) {
  const RelayOp op = check_relay_windows(job) ? RelayOp::kReply : RelayOp::kStop;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    MessageHeader& header = *job.incoming(window).header();
    header.op = op;
    if (op == RelayOp::kReply)
      header.overflow = load_acquire(job.source_endpoint(window).own_box().overflow());
  }
}

// A source has no experts on this host, so in a combine its relay window has nothing to send but its flag.
template <class Threads>
TY_HD void plan_combine(Threads& threads, const Job& job, const Endpoint& at, MessageView message,
                        int planned) {
  const MessageHeader header = *message.header();
  const RouteView route = job.route_in(message);
  for (std::int64_t token = threads.lane(); token < planned; token += threads.size()) {
    route.expected_sums()[token] = plan_token(at.layout, at.rank, [&](int slot) {
      return token < header.tokens ? message.experts(token)[slot] : kUnused;
    });
  }
  const auto slots_of = [&](int token) {
    std::uint64_t slots = 0;
    for (int slot = 0; slot < at.shape().top_k; ++slot)
      slots |= std::uint64_t{message.experts(token)[slot] >= 0} << slot;
    return slots;
  };
  list_relayed_tokens(threads, job, message, header.tokens, slots_of, [](int, const RelayedToken&) {});
  cast_vote(at, kInbox, header.vote, threads.lane(), threads.size());
  announce(at, kInbox, Flag::kSent, threads.lane(), threads.size());
}

// The step open, in a relay window. If the host has allowed for a full message, tokens with no slots make up
// the rest.
template <class Threads>
TY_HD void open_relay_window(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  open_buffer(threads, at, {job.box(), message.header()->signature});
  threads.sync();
  if (at.stopped()) return;
  const std::int64_t tokens = message.header()->tokens;
  const int planned = job.sized_on_host ? message.header()->tokens : at.shape().max_tokens;
  if (job.box() == kInbox) return plan_combine(threads, job, at, message, planned);
  if (job.op != RelayOp::kNewRoute) return;
  const std::int64_t top_k = at.shape().top_k;
  for (std::int64_t slot = threads.lane(); slot < planned * top_k; slot += threads.size())
    message.ids()[slot] = slot < tokens * top_k ? message.experts(0)[slot] : -1;
}

// Calls body(token) for the message's tokens in the job's chunk.
template <class Copier, class Body>
TY_HD void for_each_in_chunk(const Copier& copier, const Job& job, const Endpoint& at, MessageView message,
                             Body body) {
  if (at.stopped()) return;
  const int tokens = message.header()->tokens;
  copier.for_each(job.chunk.begin, tokens < job.chunk.end ? tokens : job.chunk.end, body);
}

template <class Copier>
TY_HD void copy_to_outbox(const Copier& copier, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  for_each_in_chunk(copier, job, at, message,
                    [&](int token) { copier.copy(at.own_box().outbox(token), message.row(token)); });
}

// Copies into a reply all but its sums of rows: the returned values, or with `invariant` each slot's row.
template <class Copier>
TY_HD void gather_slots(const Copier& copier, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  for_each_in_chunk(copier, job, at, message, [&](int token) {
    const RelayedToken relayed = message.relayed_tokens()[token];
    for (int column = 0; job.op == RelayOp::kShares && copier.leads() && column < at.shape().top_k;
         ++column) {
      const std::uint64_t places = job.route_in(message).expected_sums()[token].places;
      message.values(token)[column] = job.returns.add_shares(0, at.own_box(), token, places, column);
    }
    int row = relayed.first_row;
    for_each_slot(relayed.slots, [&](int slot) {
      if (job.op == RelayOp::kReturn && copier.leads())
        message.values(token)[slot] = job.returns.values(at.own_box(), token)[slot];
      if (job.row_per_slot()) copier.copy(message.row(row++), at.own_box().inbox(token, slot));
    });
  });
}

// A combine that is not sized on the host has one chunk, so its relay windows take the step meet here.
template <class Threads>
TY_HD void await_sums(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  if (job.sized_on_host) return await_progress(threads, job, at);
  meet_peers(threads, at, kInbox);
}

template <class Threads>
TY_HD void close_relay_window(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  if (job.box() == kOutbox && threads.lane() == 0) publish_progress(at, kOutbox, Chunk::kEnd);
  if (job.box() == kOutbox || job.sized_on_host) meet_peers(threads, at, job.box());
  if (job.box() == kInbox && threads.lane() == 0) store_unfenced(at.own_box().overflow(), Overflow{});
  threads.sync();
  announce(at, job.box(), Flag::kOffered, threads.lane(), threads.size());
}

}  // namespace tokenyard::internode
