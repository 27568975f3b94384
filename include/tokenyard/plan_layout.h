// A route's plan is one int32 tensor. A framework that keeps only that tensor, or that has to know its size
// before any dispatch has run, asks here where its parts lie. Offsets and sizes are in int32 words.
#pragma once

#include <cstdint>

namespace tokenyard {

struct PlanLayout {
  // `tokens` are this rank's own. `relayed` means that there are several hosts.
  PlanLayout(int ranks, int local_experts, int top_k, int max_tokens, bool relayed, int tokens);

  std::int64_t words;  // Of the whole plan. It is linear in `tokens` and in `ranks` × `max_tokens`.

  // These do not depend on the arguments.
  std::int64_t rows_needed;    // As in Route.
  std::int64_t remote_tokens;  // As in Route.
  std::int64_t received;       // The number of tokens that have a slot on this rank, its own included.
  std::int64_t groups;         // [2, local experts]: the starts, and the counts.

  // Each received token's source rank, and its index there, in no set order. Entries are `stride` apart.
  std::int64_t sources, indices, stride;

  std::int64_t rows;  // [ranks, max_tokens, top_k]: the row of each slot of a received token, or negative.
};

}  // namespace tokenyard
