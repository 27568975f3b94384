// Counts where a rank's tokens would go. Both back ends run this code, for one destination at a time.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "placement/partition.h"
#include "tokenyard/context.h"

namespace tokenyard {

struct DestinationsJob {
  Matrix ids;
  int tokens, top_k, ranks;
  ExpertPartition partition;
  std::int32_t* tokens_per_rank;
  std::int32_t* slots_per_expert;
  std::uint8_t* wanted;

  // Calls count(group) for each of the token's slots on `rank`. Records and returns whether there is any.
  template <class Count>
  TY_HD bool count_token(std::int64_t token, int rank, Count count) const {
    const int first = partition.first(rank), end = first + partition.count(rank);
    bool any = false;
    for (int slot = 0; slot < top_k; ++slot) {
      const std::int64_t id = ids.integer(token, slot);
      if (id < first || id >= end) continue;
      count(static_cast<int>(id) - first);
      any = true;
    }
    wanted[token * ranks + rank] = any ? 1 : 0;
    return any;
  }
};

namespace gpu {
void count_destinations(const DestinationsJob& job, Device device, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
