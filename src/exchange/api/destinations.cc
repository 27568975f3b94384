// The public destinations(), which needs no exchange.
#include "exchange/layout/destinations.h"

#include <algorithm>

#include "core/checks.h"
#include "tokenyard/exchange.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

void count_destinations(const DestinationsJob& job, [[maybe_unused]] Device device,
                        [[maybe_unused]] const Context& context) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::count_destinations(job, device, context);
#endif
  for (int rank = 0; rank < job.ranks; ++rank) {
    std::int32_t* slots = job.slots_per_expert + job.partition.first(rank);
    std::fill_n(slots, job.partition.count(rank), 0);
    job.tokens_per_rank[rank] = 0;
    for (int token = 0; token < job.tokens; ++token)
      job.tokens_per_rank[rank] += job.count_token(token, rank, [&](int group) { ++slots[group]; }) ? 1 : 0;
  }
}

}  // namespace

Destinations destinations(const Tensor& topk_ids, int num_experts, int ranks, const Context& context) {
  const Device device = topk_ids.device;
  require_sms(context.sms);
  require_supported(device);
  require_range("num_experts", num_experts, 1, kMaxExperts);
  require_range("ranks", ranks, 1, kMaxRanks);
  require_tensor("topk_ids", topk_ids, device, {{"tokens"}, {"top_k"}});
  require_dtype("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
  require_range("tokens", topk_ids.shape[0], 0, kMaxRows);
  require_range("top_k", topk_ids.shape[1], 0, kMaxRows / std::max<std::int64_t>(topk_ids.shape[0], 1));
  Destinations found{context.allocate({ranks}, DType::kInt32, device),
                     context.allocate({num_experts}, DType::kInt32, device),
                     context.allocate({topk_ids.shape[0], ranks}, DType::kUInt8, device)};
  count_destinations(
      {Matrix(topk_ids), static_cast<int>(topk_ids.shape[0]), static_cast<int>(topk_ids.shape[1]), ranks,
       ExpertPartition(num_experts, ranks), found.tokens.as<std::int32_t>(), found.slots.as<std::int32_t>(),
       found.wanted.as<std::uint8_t>()},
      device, context);
  return found;
}

}  // namespace tokenyard
