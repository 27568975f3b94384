// Nothing that has crossed the network is trusted until its header has been compared with this rank's own. If
// they differ, or the link has broken, or a relay window has stopped, the relay gives up.
#pragma once

#include <cstdint>

#include "exchange/internode/job.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard::internode {

// Two ranks that made the same call, but sized its transfers for unlike numbers of tokens. That may have
// broken the link, after the header had come.
TY_HD Mismatch unlike_bounds(const Job& job, const MessageHeader& theirs, int peer) {
  const MessageHeader& own = job.own_header();
  const bool same_call = own.op != RelayOp::kStop && theirs.op == own.op && theirs.call == own.call &&
                         theirs.signature == own.signature && theirs.sized_on_host == own.sized_on_host;
  if (!same_call || theirs.max_tokens == own.max_tokens) return {};
  return {Mismatch::About::kMaxTokens,
          {static_cast<std::int16_t>(job.at.rank), static_cast<std::int16_t>(peer)},
          {static_cast<Signature>(own.max_tokens), static_cast<Signature>(theirs.max_tokens)}};
}

// Adds to `fault` what is wrong with a header from `peer`.
TY_HD void compare_headers(const Job& job, const MessageHeader& theirs, int peer, bool broken, Fault& fault) {
  const MessageHeader& own = job.own_header();
  const auto one = static_cast<std::int16_t>(job.at.rank), other = static_cast<std::int16_t>(peer);
  if (const Mismatch bounds = unlike_bounds(job, theirs, peer)) {
    fault.mismatch = bounds;
  } else if (broken) {
    fault.blamed = job.report->link.silent;
  } else if (theirs.op == RelayOp::kStop) {
    fault.blamed.add(peer);
  } else if (theirs.signature != own.signature) {
    fault.mismatch = {Mismatch::About::kSignature, {one, other}, {own.signature, theirs.signature}};
  } else if (theirs.sized_on_host != own.sized_on_host || theirs.call != own.call) {
    // The two ends of the transfer had unlike sizes, so this may be what an earlier one left.
    fault.mismatch = {Mismatch::About::kCapture, {one, other}};
  }
}

TY_HD Control& control_of(const Job& job, int window) {
  return *job.at.own().section<Control>(job.staging.relay_window(window));
}

// The relay gives up. Ranks that wait for its relay windows then stop at once, for the same reason.
TY_HD void give_up(const Job& job, const Fault& fault) {
  job.report->fault = fault;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    Control& control = control_of(job, window);
    if (control.stopped != 0) continue;
    control.fault = fault;
    store_release(control.stopped, 1U);
  }
  store_release(job.report->link.given_up, 1U);
}

// Gives up if there is a `fault`, or a relay window has stopped. Returns whether the relay goes on.
TY_HD bool check_relay_windows(const Job& job, Fault fault = {}) {
  if (job.given_up()) return false;
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    if (control_of(job, window).stopped != 0) fault.add(control_of(job, window).fault);
  }
  if (fault) give_up(job, fault);
  return !fault;
}

// Before the relay windows take part in a call. Only a combine that is sized on the host has the sources'
// headers. In any other, each source checks the header of its reply.
TY_HD void validate_messages(const Job& job) {
  if (!check_relay_windows(job)) return;
  if (job.own_header().op == RelayOp::kStop) return give_up(job, job.at.own().control().fault);
  Fault fault;
  const bool broken = load_acquire(job.report->link.broken) != 0;
  if (broken) fault.blamed = job.report->link.silent;
  const bool has_headers = job.box() == kOutbox || job.sized_on_host();
  for (int window = 0; has_headers && window < job.staging.relay_windows; ++window) {
    const MessageHeader header = *job.incoming(window).header();
    compare_headers(job, header, job.partner(false, window), broken, fault);
    if (job.sized_on_host()) job.report->arrived[window] = header;
  }
  for (int remote_host = 0; job.sized_on_host() && remote_host < job.staging.remote_hosts; ++remote_host)
    job.report->sent[remote_host] = *job.outgoing(remote_host).header();
  if (fault) give_up(job, fault);
}

// Before the replies leave: adds any overflow to each, or makes it a stop if the relay has given up.
TY_HD void finish_replies(const Job& job) {
  Fault fault;
  if (load_acquire(job.report->link.broken) != 0) fault.blamed = job.report->link.silent;
  const bool goes_on = check_relay_windows(job, fault);
  for (int window = 0; window < job.staging.relay_windows; ++window) {
    MessageHeader& reply = *job.incoming(window).reply();
    if (goes_on) {
      reply.overflow = load_unfenced(job.source_endpoint(window).own_box().overflow());
    } else {
      reply = {};
    }
  }
}

// At the source: stops this rank unless every reply has come, and is for this call.
TY_HD void check_replies(const Job& job) {
  if (job.at.stopped()) return;
  Fault fault;
  const bool given_up = job.given_up(), broken = load_acquire(job.report->link.broken) != 0;
  if (given_up) fault = job.report->fault;
  for (int remote_host = 0; !given_up && remote_host < job.staging.remote_hosts; ++remote_host) {
    const MessageHeader reply = *job.outgoing(remote_host).reply();
    const int relay = job.partner(true, remote_host);
    compare_headers(job, reply, relay, broken, fault);
    if (fault) continue;
    if (reply.overflow) job.at.report_overflow(reply.overflow);
    job.at.own_box().votes(kInbox)[relay] = reply.vote;
  }
  if (!given_up && !fault) return;
  job.at.own().control().fault = fault;
  record_stop(job.at, kInbox, job.at.state->call);
}

}  // namespace tokenyard::internode
