// A window in host memory is across the link from its own rank. So a pipelined layer keeps a copy of each box
// in device memory, and moves its rows across while the experts run.
//
// `send` fills the outbox's copy. Its tokens then cross in stages, those that peers need first going first,
// and a peer pulls a wave's tokens once `groups_sent` covers that wave. The slots cross whole, both ways,
// since the link takes nearly as long over a few bytes as over a full line.
//
// A token's last sum comes late. So the inbox's sums are copied as they arrive, and combine's `receive` reads
// the copy. Each copying step reads `groups_sent` once, takes what has arrived and leaves the rest. The last
// one, after `meet`, takes everything.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/pipeline/waves.h"

namespace tokenyard {

// Some rows of a box, from its window to its copy or back. Both have the same layout.
struct BoxCopy {
  Endpoint at;
  int rows = 0;
  RowShape shape;
  std::byte* from = nullptr;
  std::byte* to = nullptr;

  TY_HD std::int64_t offset(int row) const { return row * at.layout.row_bytes; }
  TY_HD Row source(int row) const { return {from + offset(row), size_of(shape.dtype[kData])}; }
};

// A row for each token.
struct OutboxStage : BoxCopy {
  Matrix ids;
  int begin = 0, end = 0;  // It takes the tokens whose first group on any other rank is in this range.

  TY_HD bool takes(int token) const {
    const ExpertPartition& partition = at.layout.partition;
    const ExpertMap expert_map = at.expert_map();
    const int top_k = at.shape().top_k;
    int first = end;
    for (int slot = 0; slot < top_k; ++slot) {
      const int expert = expert_map.physical(ids.integer(token, slot), token * top_k + slot);
      if (expert < 0 || partition.owner(expert) == at.rank) continue;
      const int group = partition.group(expert, partition.owner(expert));
      first = group < first ? group : first;
    }
    return first >= begin && first < end;
  }
};

// Sends this rank's slots to its window, or fetches each peer's from theirs.
struct SlotsTransfer {
  Endpoint at;
  SlotCopies copies;
  int tokens = 0;  // This rank's.
  bool outgoing = false;

  TY_HD int parts() const { return outgoing ? 1 : at.shape().ranks - 1; }

  TY_HD void run(int part, int lane, int lanes) const {
    const int rank = outgoing ? at.rank : (at.rank + 1 + part) % at.shape().ranks;
    const int slots = (outgoing ? tokens : at.own().tokens()[rank]) * at.shape().top_k;
    const WindowView window = at.peer(rank), copy = copies.view(at, rank);
    const WindowView &from = outgoing ? copy : window, &to = outgoing ? window : copy;
    move(from.experts(0), to.experts(0), slots, lane, lanes);
    move(from.records(0), to.records(0), slots, lane, lanes);
  }

 private:
  struct alignas(16) Vector {
    std::byte bytes[16];
  };

  // A section is padded to whole vectors.
  template <class T>
  TY_HD static void move(const T* from, T* to, int count, int lane, int lanes) {
    const int vectors = ceil_div(count, static_cast<int>(sizeof(Vector) / sizeof(T)));
    for (int index = lane; index < vectors; index += lanes)
      reinterpret_cast<Vector*>(to)[index] = reinterpret_cast<const Vector*>(from)[index];
  }
};

// A row for each place of each token.
struct InboxCopy : BoxCopy {
  AwaitedSum* awaited = nullptr;
  bool met = false;

  TY_HD int groups_summed_by(int peer) const {
    return met ? static_cast<int>(kMaxExperts) : groups_sent_by(at, kInbox, peer);
  }

  // Whether this copy is the one to take `row`, given groups_summed_by() of each peer.
  TY_HD bool takes(int row, const int* summed) const {
    const AwaitedSum sum = awaited[row];
    if (sum.groups == 0 || sum.groups > summed[sum.rank]) return false;
    awaited[row] = {};
    return true;
  }
};

// Tells peers first, first + step, and so on, that the rows for the first `groups` groups are in the box.
// kAllGroups takes that back, so that the flag means nothing when its call's number comes round again. For
// the outbox it also says "sent", as combine's `send` does for the inbox.
TY_HD void announce_groups(const Endpoint& at, Box box, int groups, int first, int step) {
  if (at.stopped()) return;
  const Signal signal = signal_of(at.state->call, groups == kAllGroups ? 0 : static_cast<Signature>(groups));
  for (int peer = first; peer < at.shape().ranks; peer += step)
    store_release(at.peer(peer).groups_sent(box)[at.rank], signal);
  if (groups == kAllGroups && box == kOutbox) announce(at, box, Flag::kSent, first, step);
}

template <class Threads>
TY_HD void await_outboxes(Threads& threads, const Endpoint& at, int groups) {
  if (!at.stopped()) await_peers(threads, at, kOutbox, own_signal(at), AllSent{at, kOutbox, groups});
}

}  // namespace tokenyard
