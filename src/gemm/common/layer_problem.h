// A whole layer, as select_kernel() sees it.
#pragma once

#include "tokenyard/layer.h"

namespace tokenyard {

// A call of moe that has passed check_moe.
struct LayerProblem {
  const Tensor& x;
  const Tensor& topk_ids;
  const Tensor& topk_weights;
  const Experts& experts;
  Format format = Format::kPlain;
  bool has_exchange = false;
  bool has_capacity = false;
  bool saves_for_backward = false;
  bool invariant = false;
};

}  // namespace tokenyard
