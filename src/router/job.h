// A call of the router, after its arguments have been checked.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "tokenyard/router.h"

namespace tokenyard {

struct RouterJob {
  Matrix logits;
  Matrix bias;  // As one row, if there is one.
  int* ids;
  float* weights;
  std::int64_t tokens;
  int experts;
  int top_k;
  int groups;  // 0 if a token may choose any expert.
  int group_size;
  int top_groups;
  int group_top;
  Scoring scoring;
  bool renormalize;
  float scale;

  // The words of memory in which one token is worked out.
  static constexpr int kExpertUnit = 256;
  TY_HD int expert_words() const { return round_up(experts, kExpertUnit); }
  TY_HD int scratch_words() const { return expert_words() + groups + top_k; }
};

namespace gpu {
void route(const RouterJob& job, Device device, const Context& context);
}

}  // namespace tokenyard
