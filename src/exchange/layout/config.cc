#include "exchange/layout/config.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/checks.h"
#include "formats/compression.h"
#include "tokenyard/limits.h"

namespace tokenyard {

Shape checked_shape(const ExchangeConfig& config, int ranks) {
  require_range("num_experts", config.num_experts, 1, kMaxExperts);
  require_range("top_k", config.top_k, 1, kMaxTopK);
  require_range("hidden", config.hidden, 1, kMaxWidth);
  require_range("max_tokens", config.max_tokens, 0, kMaxRows);
  require_range("ranks × max_tokens × top_k, the most rows on one rank,",
                ranks * config.max_tokens * config.top_k, 0, kMaxRows);
  if (!std::isfinite(config.timeout) || config.timeout <= 0) {
    throw ValueError(
        text("timeout is ", config.timeout, ", but must be a positive, finite number of seconds."));
  }
  require_range("in_flight", config.in_flight, 1, kMaxInFlight);
  require_sms(config.sms);
  require_supported(config.device);
  return {ranks,
          static_cast<int>(config.num_experts),
          static_cast<int>(config.top_k),
          static_cast<int>(config.hidden),
          static_cast<int>(config.max_tokens),
          static_cast<int>(config.in_flight),
          config.invariant};
}

GpuLink link_of(const ExchangeConfig& config) {
  // NVSHMEM allocates only with all the ranks that it started with.
  if (!config.excluded.empty()) return GpuLink::kNccl;
  const char* chosen = std::getenv("TOKENYARD_LINK");
  if (config.link || chosen == nullptr) return config.link.value_or(GpuLink::kNccl);
  const std::string_view name = chosen;
  if (name == "nccl" || name == "nvshmem") return name == "nccl" ? GpuLink::kNccl : GpuLink::kNvshmem;
  throw ValueError(text("TOKENYARD_LINK is '", name, "', but must be 'nccl' or 'nvshmem'."));
}

WindowLayout layout_for(const Shape& shape, Device device) {
  // Only in very narrow rows do the scales make another format larger than the widest plain one.
  const DType widest = device.is_cuda() ? DType::kBFloat16 : DType::kFloat32;
  int row_bytes = compressed_bytes(Format::kLogfmt, shape.hidden);
  for (const Format format :
       {Format::kPlain, Format::kFp8, Format::kFp8Row, Format::kMxfp8, Format::kMxfp4, Format::kNvfp4}) {
    row_bytes = std::max(row_bytes, outbox_offset(RowShape(format, widest, shape.hidden), kPlanes));
  }
  return {shape, row_bytes};
}

}  // namespace tokenyard
