// An inbox in host memory is across the link from its own rank, and a token's last sum comes late. So a
// pipelined layer copies sums to device memory as they arrive, and combine's `receive` reads them there.
//
// After each wave a rank tells its peers how many of its groups it has sent all sums for. A copy reads that
// once, takes what has arrived and leaves the rest. The last one, after `meet`, takes everything.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/pipeline/waves.h"

namespace tokenyard {

struct InboxCopy {
  Endpoint at;
  AwaitedSum* awaited = nullptr;
  int rows = 0;  // Tokens × places.
  RowShape shape;
  std::byte* to = nullptr;  // Laid out like the inbox.
  bool met = false;

  TY_HD int groups_summed_by(int peer) const {
    if (met) return static_cast<int>(kMaxExperts);
    const Signal found = load_acquire(at.own().summed()[peer]);
    return call_in(found) == at.state->call ? static_cast<int>(signature_in(found)) : 0;
  }

  // Whether this copy is the one to take `row`, given groups_summed_by() of each peer.
  TY_HD bool takes(int row, const int* summed) const {
    const AwaitedSum sum = awaited[row];
    if (sum.groups == 0 || sum.groups > summed[sum.rank]) return false;
    awaited[row] = {};
    return true;
  }

  TY_HD Row from(int row) const {
    return {at.own().inbox(0, 0) + row * at.layout.row_bytes, size_of(shape.dtype[kData])};
  }
};

// Tells peers first, first + step, and so on. The sums must have been written.
TY_HD void announce_summed(const Endpoint& at, int groups, int first, int step) {
  if (at.stopped()) return;
  for (int peer = first; peer < at.shape().ranks; peer += step)
    store_release(at.peer(peer).summed()[at.rank], signal_of(at.state->call, static_cast<Signature>(groups)));
}

}  // namespace tokenyard
