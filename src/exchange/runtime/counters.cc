#include "exchange/runtime/counters.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tokenyard {

void Counters::reset(const Shape& shape) {
  totals_ = {std::vector<std::int64_t>(shape.experts), std::vector<std::int64_t>(shape.ranks),
             std::vector<std::int64_t>(shape.ranks), std::vector<double>(shape.ranks)};
}

void Counters::collect(const Connection& connection, const Context& context) {
  const Endpoint& at = connection.at;
  const std::size_t ranks = at.shape().ranks;
  std::uint64_t* on_device = at.own().counters(kBytesRead);
  std::vector<std::int64_t> counts(kPeerCounters * ranks + at.groups());
  const std::size_t bytes = counts.size() * sizeof(counts[0]);
  connection.timeline->copy(counts.data(), on_device, bytes, context);
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    totals_.bytes_read[peer] += counts[kBytesRead * ranks + peer];
    totals_.bytes_written[peer] += counts[kBytesWritten * ranks + peer];
    totals_.seconds_waited[peer] += 1e-9 * static_cast<double>(counts[kNanosecondsWaited * ranks + peer]);
  }
  for (std::size_t next = kPeerCounters * ranks; const int expert : local_experts_)
    totals_.rows[expert] += counts[next++];
  std::ranges::fill(counts, 0);
  connection.timeline->copy(on_device, counts.data(), bytes, context);
}

}  // namespace tokenyard
