// Training on one rank, where the GEMMs can gather their rows from the tokens.
#pragma once

#include <optional>
#include <vector>

#include "tokenyard/layer.h"

namespace tokenyard {

// A local route, as kernels follow it in either direction. Both are int32.
struct RowIndices {
  Tensor row_tokens;  // [capacity]. Rows in no group have anything.
  Tensor slot_rows;   // As in SlotSums.
};

// Nothing, if no kernel of that device gathers. It checks that `route` could be from a `local` exchange for
// the tokens `x`.
std::optional<RowIndices> index_rows(const AnyExchange& local, const Tensor& x, const Route& route,
                                     const Context& context);

// A checked call of moe that has no exchange, and saves. `bias` is as in combine.
Tensor gathering_moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                     const Experts& weights, const MoeOptions& options, const std::vector<Tensor>& bias,
                     const Context& context);

}  // namespace tokenyard
