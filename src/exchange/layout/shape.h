// The sizes that all ranks of an exchange agree on.
#pragma once

#include "core/portable.h"
#include "placement/partition.h"

namespace tokenyard {

struct Shape {
  int ranks = 1;
  int experts = 0;
  int top_k = 0;
  int hidden = 0;
  int max_tokens = 0;
  int in_flight = 1;
  bool invariant = false;
  bool relayed = false;            // Whether some ranks share no memory.
  int physical_experts = experts;  // What the kernels know as experts: see expert_map.h.

  // How many rows a token has in the inbox. Each is called a place.
  TY_HD int places() const {
    if (invariant) return top_k;

    return ranks < top_k ? ranks : top_k;
  }

  // Where `rank` puts its sum for a token, given the first of the token's slots that it owns. Both sides can
  // work this out, and no two ranks get the same place.
  TY_HD int place(int rank, int first_slot) const { return places_by_slot() ? first_slot : rank; }
  TY_HD bool places_by_slot() const { return ranks > top_k; }
};

}  // namespace tokenyard
