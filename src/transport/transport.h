// A Transport moves bytes between ranks that share no memory: over NCCL on GPUs, and over the group's
// HostLink on the CPU. Its one operation is a group of sends and receives, as between ncclGroupStart and
// ncclGroupEnd. Over NVSHMEM, kernels make the same transfers themselves: see nvshmem/link.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/rank_set.h"
#include "tokenyard/tensor.h"
#include "transport/bootstrap.h"

namespace tokenyard {

// The health of a rank's link to the other hosts. It lives in host memory, where kernels can reach it too.
struct LinkState {
  std::uint32_t broken = 0;  // Set by the transport: a transfer missed its deadline, and no later one moves.
  RankSet silent;            // Whom that transfer may have been waiting for.
  std::uint32_t given_up = 0;        // Set by the relay: nothing that arrives is wanted any more.
  std::uint32_t cancelled = 0;       // Set by the host: no transfer is worth waiting for.
  std::uint32_t transfer_marks = 0;  // Odd while a stream is in a send_recv. See cuda/watchdog.h.
  std::int64_t bytes_sent = 0;
};

// One send or one receive. Both ends list the same sizes, in the same order.
struct Transfer {
  int peer = 0;
  std::byte* data = nullptr;
  std::int64_t bytes = 0;  // A multiple of 16.

  // If set, it points to a count on the sender's device, and only `*count` × `unit` bytes travel. NCCL
  // cannot do that.
  const std::int32_t* count = nullptr;
  int unit = 0;

  TY_HD std::int64_t bytes_to_send() const {
    const std::int64_t counted =
        count != nullptr ? round_up<std::int64_t>(std::int64_t{*count} * unit, 16) : bytes;
    return counted < bytes ? counted : bytes;
  }
};
using Transfers = std::vector<Transfer>;

inline constexpr int kMostTransfers = 4;  // For one peer, each way, in one send_recv.

class Transport {
 public:
  virtual ~Transport() = default;

  // On a GPU it is queued on `stream`.
  virtual void send_recv(const Transfers& out, const Transfers& in, void* stream) = 0;
};

// Collective. `state` outlives the transport. `peers` are all the ranks that this one will send to or receive
// from, in rising order. A peer's transfers are adjacent in the lists of a send_recv.
std::unique_ptr<Transport> make_host_link_transport(Bootstrap& bootstrap, LinkState& state);
std::unique_ptr<Transport> make_nccl_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                               const std::vector<int>& peers);

}  // namespace tokenyard
