#include "exchange/api/output_arguments.h"

#include "core/checks.h"

namespace tokenyard {
namespace {

constexpr int kValuesPerWord = 4 * block_width(Format::kFp8);

bool has_count_outputs(const DispatchOutputs& to) {
  return to.counts || to.totals || to.ends || to.source_ends;
}

void check_use(const Endpoint& at, bool new_route, const DispatchOptions& options) {
  const DispatchOutputs& to = options.outputs;
  const bool of_new_route =
      has_count_outputs(to) || to.topk_ids || to.slot_experts || to.local_weights || to.exponents;
  if (at.local() && (of_new_route || options.by_token))
    throw ValueError("by_token and outputs need an Exchange, but this is a local_exchange().");
  if (of_new_route && !new_route)
    throw ValueError("Along an earlier route, the only output that a dispatch fills is slot_weights.");
  if ((to.slot_experts || to.slot_weights) && !options.by_token)
    throw ValueError("slot_experts and slot_weights describe a row for each token, so they need by_token.");
  if (options.by_token && at.shape().invariant)
    throw ValueError("by_token is set, but an invariant Exchange needs a row for each slot.");
  if (options.by_token && new_route && !options.capacity)
    throw ValueError("by_token is set, so the dispatch needs a capacity.");
}

}  // namespace

void check_outputs(const Endpoint& at, Device device, Format format, const Routing& routing,
                   const DispatchOptions& options) {
  const Shape& shape = at.shape();
  const DispatchOutputs& to = options.outputs;
  const auto* ids = std::get_if<Tensor>(&routing);
  check_use(at, ids != nullptr, options);
  const auto require = [&](const char* name, const std::optional<Tensor>& tensor,
                           std::initializer_list<Dim> dims, std::initializer_list<DType> dtypes) {
    if (!tensor) return;
    require_tensor(name, *tensor, device, dims);
    require_dtype(name, *tensor, dtypes);
  };
  const Dim groups{"local experts", at.groups()}, top_k{"top_k", shape.top_k};
  const Dim capacity{"capacity", ids != nullptr ? options.capacity : std::get<Route>(routing).capacity};
  require("counts", to.counts, {groups}, {DType::kInt32});
  require("totals", to.totals, {groups}, {DType::kInt32});
  require("ends", to.ends, {groups}, {DType::kInt32});
  require("source_ends", to.source_ends, {{"ranks", shape.ranks}}, {DType::kInt32});
  if (ids != nullptr)
    require("the copy of topk_ids", to.topk_ids, {{"tokens", ids->shape[0]}, top_k}, {ids->dtype});
  require("slot_experts", to.slot_experts, {capacity, top_k}, {DType::kInt32, DType::kInt64});
  require("slot_weights", to.slot_weights, {capacity, top_k}, {DType::kFloat32});
  if (to.exponents &&
      (!options.group_stride || format != Format::kFp8 || shape.hidden % kValuesPerWord != 0)) {
    throw ValueError(
        text("exponents need a group_stride, 'fp8' rows and a hidden size that is a multiple of ",
             kValuesPerWord, "."));
  }
  require("exponents", to.exponents,
          {groups, {"group_stride", options.group_stride}, {"words", shape.hidden / kValuesPerWord}},
          {DType::kInt32});
}

void set_outputs(DispatchCall& call, const DispatchOptions& options) {
  const DispatchOutputs& to = options.outputs;
  const auto entries = [](const std::optional<Tensor>& vector) {
    const Matrix column(vector);
    return Row{column.data, column.row_step};
  };
  Outputs& outputs = call.outputs;
  outputs = {.counts = entries(to.counts),
             .totals = entries(to.totals),
             .ends = entries(to.ends),
             .source_ends = entries(to.source_ends),
             .ids = Matrix(to.topk_ids),
             .slot_experts = Matrix(to.slot_experts),
             .slot_weights = Matrix(to.slot_weights),
             .local_weights = to.local_weights};
  if (const auto& words = to.exponents; words && words->elements() > 0) {
    outputs.exponents = matrix_of(*words, 0);
    outputs.group_gap = (words->strides[0] - words->shape[1] * words->strides[1]) * size_of(words->dtype);
  }
  call.by_token = options.by_token;
  call.has_outputs = has_count_outputs(to) || to.topk_ids || options.by_token;
}

}  // namespace tokenyard
