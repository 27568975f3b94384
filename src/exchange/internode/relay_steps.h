// A relay's steps for the sources of other hosts, which it takes in their relay windows. Nothing is kept
// between calls. A dispatch's message has all that the call needs, and in a combine the host's ranks say what
// their sums are for.
#pragma once

#include <cstdint>

#include "exchange/internode/progress.h"
#include "exchange/internode/sums.h"

namespace tokenyard::internode {

// Among the threads of one part of a task.
TY_HD void add_within_part(std::uint32_t& word, std::uint32_t amount) {
#ifdef __CUDA_ARCH__
  atomicAdd(&word, amount);
#else
  word += amount;
#endif
}

// Tells this host's ranks how many rows each of their experts gets, and which of the message's tokens to
// read.
template <class Threads>
TY_HD void publish_metadata(Threads& threads, const Job& job, const Endpoint& at, MessageView message) {
  const ExpertPartition& partition = at.layout.partition;
  const int tokens = message.header()->tokens, top_k = at.shape().top_k;
  // A line for each rank: its counts, then its bitmap.
  const int groups = at.layout.most_groups, line = groups + ceil_div(tokens, 32);
  const std::int64_t entries = std::int64_t{at.shape().ranks} * line;
  std::uint32_t* metadata = message.metadata();
  for (std::int64_t entry = threads.lane(); entry < entries; entry += threads.size()) metadata[entry] = 0;
  threads.sync();
  for (std::int64_t token = threads.lane(); token < tokens; token += threads.size()) {
    const std::int16_t* experts = message.experts(token);
    for (int slot = 0; slot < top_k; ++slot) {
      if (experts[slot] < 0) continue;
      const int owner = partition.owner(experts[slot]);
      std::uint32_t* of_owner = metadata + std::int64_t{owner} * line;
      add_within_part(of_owner[partition.group(experts[slot], owner)], 1);
      int first = 0;
      while (partition.group(experts[first], owner) < 0) ++first;
      if (first == slot) add_within_part(of_owner[groups + token / 32], 1U << (token % 32));
    }
  }
  threads.sync();
  for (std::int64_t entry = threads.lane(); entry < entries; entry += threads.size()) {
    const auto peer = static_cast<int>(entry / line), column = static_cast<int>(entry % line);
    if (job.is_remote(peer)) continue;
    const WindowView theirs = at.metadata_for(peer);
    if (column == 0) theirs.tokens()[at.rank] = tokens;
    if (column < groups) {
      theirs.counts(at.rank)[column] = static_cast<std::int32_t>(load_unfenced(metadata[entry]));
    } else {
      theirs.wanted(at.rank)[column - groups] = load_unfenced(metadata[entry]);
    }
  }
}

// The step open in a relay window, and what send tells the peers. A source has no experts on this host, so in
// a combine it has nothing to send but its flag.
template <class Threads>
TY_HD void open_relay_window(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  open_buffer(threads, at, {job.box(), job.own_header().signature});
  threads.sync();
  if (job.box() == kInbox) return announce(at, kInbox, Flag::kSent, threads.lane(), threads.size());
  if (at.stopped()) return;
  cast_vote(at, kOutbox, message.header()->vote, threads.lane(), threads.size());
  if (job.op == RelayOp::kNewRoute) publish_metadata(threads, job, at, message);
}

// Calls body(token) for those of `tokens` that are in the job's chunk.
template <class Rows, class Body>
TY_HD void for_each_in_chunk(Rows& rows, const Job& job, int tokens, Body body) {
  rows.for_each(job.chunk.begin, tokens < job.chunk.end ? tokens : job.chunk.end, body);
}

// Slots keep the indices that the source gave them, since a message has all of its slots for this host, in
// order.
template <class Rows>
TY_HD void copy_to_outbox(Rows& rows, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  if (at.stopped()) return;
  const WindowView box = at.own_box();
  for_each_in_chunk(rows, job, message.header()->tokens, [&](int token) {
    rows.for_each_entry(at.shape().top_k, [&](int slot) {
      box.records(token)[slot] = message.records(token)[slot];
      if (job.op == RelayOp::kNewRoute) box.experts(token)[slot] = message.experts(token)[slot];
    });
    rows.copy(box.outbox(token), message.row(token));
  });
}

template <class Threads>
TY_HD void publish_rows(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  if (job.chunk.begin == 0) announce(at, kOutbox, Flag::kSent, threads.lane(), threads.size());
  if (job.sized_on_host() && threads.lane() == 0) publish_progress(at, kOutbox, job.chunk.end);
}

// Lists the tokens that the host's ranks have marked, and writes the reply's header.
template <class Threads>
TY_HD void plan_reply(Threads& threads, const Job& job, const Endpoint& at, MessageView message) {
  const WindowView box = at.own_box();
  const auto take_marks = [&](int token) {
    std::uint64_t* marks = job.returns.masks(box, token);
    std::uint64_t slots = 0, places = 0;
    for (int place = 0; place < at.shape().places(); ++place) {
      slots |= marks[place];
      places |= std::uint64_t{marks[place] != 0} << place;
    }
    for_each_slot(places, [&](int place) { marks[place] = 0; });
    message.places()[token] = places;
    return slots;
  };
  const MessageHeader listed = list_relayed_tokens(threads, job, message, job.max_tokens, true, take_marks,
                                                   [](int, const RelayedToken&) {});
  MessageHeader reply = job.own_header();
  reply.tokens = listed.tokens;
  reply.rows = listed.rows;
  reply.vote = any_peer(threads, at, [&](int peer) { return box.votes(kInbox)[peer]; });
  if (threads.lane() == 0) *message.reply() = reply;
}

// A combine that is not sized on the host has one chunk, so its relay windows take the step meet here.
template <class Threads>
TY_HD void await_sums(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  if (job.sized_on_host()) {
    await_progress(threads, job, at);
  } else {
    meet_peers(threads, at, kInbox);
  }
  threads.sync();
  if (job.chunk.begin == 0 && !at.stopped()) plan_reply(threads, job, at, job.incoming(window));
}

// What a combine returns for one slot.
TY_HD float returned_value(const Job& job, WindowView box, MessageView message, int token, int slot) {
  if (job.op == RelayOp::kShares) return job.returns.add_shares(0, box, token, message.places()[token], slot);
  return (message.relayed_tokens()[token].slots >> slot & 1U) != 0 ? job.returns.values(box, token)[slot] : 0;
}

template <class Rows>
TY_HD void fill_reply(Rows& rows, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  const MessageView message = job.incoming(window);
  if (at.stopped()) return;
  const WindowView box = at.own_box();
  for_each_in_chunk(rows, job, message.reply()->tokens, [&](int token) {
    rows.for_each_entry(job.op != RelayOp::kCombine ? at.shape().top_k : 0, [&](int slot) {
      message.values(token)[slot] = returned_value(job, box, message, token, slot);
    });
    if (!job.row_per_slot()) {
      return rows.sum({.to = message.row(token),
                       .terms = message.places()[token],
                       .from = box.inbox(token, 0),
                       .step = at.layout.row_bytes});
    }
    const RelayedToken relayed = message.relayed_tokens()[token];
    int row = relayed.first_row;
    for_each_slot(relayed.slots, [&](int slot) { rows.copy(message.row(row++), box.inbox(token, slot)); });
  });
}

template <class Threads>
TY_HD void close_relay_window(Threads& threads, const Job& job, int window) {
  const Endpoint at = job.source_endpoint(window);
  if (job.box() == kOutbox || job.sized_on_host()) meet_peers(threads, at, job.box());
  if (job.box() == kInbox && threads.lane() == 0) store_unfenced(at.own_box().overflow(), Overflow{});
  threads.sync();
  announce(at, job.box(), Flag::kOffered, threads.lane(), threads.size());
}

}  // namespace tokenyard::internode
