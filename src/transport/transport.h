// A Transport moves bytes between ranks that share no memory: over NCCL or NVSHMEM on GPUs, and over the
// group's HostLink on the CPU. Its one operation is a group of sends and receives, as between ncclGroupStart
// and ncclGroupEnd.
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
  int peer;
  std::byte* data;
  std::int64_t bytes;  // A multiple of 16.

  // If set, it points to a count on the sender's device, and only `*count` × `unit` bytes have to travel.
  const std::int32_t* count = nullptr;
  int unit = 0;
};
using Transfers = std::vector<Transfer>;

class Transport {
 public:
  virtual ~Transport() = default;

  // On a GPU it is queued on `stream`.
  virtual void send_recv(const Transfers& out, const Transfers& in, void* stream) = 0;
};

// Collective. `state` outlives the transport. `peers` are all the ranks that this one will send to or receive
// from, in rising order. One send_recv has at most four transfers each way for a peer, which are adjacent in
// its lists and come to at most `most_bytes`.
std::unique_ptr<Transport> make_host_link_transport(Bootstrap& bootstrap, LinkState& state);
std::unique_ptr<Transport> make_nccl_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                               const std::vector<int>& peers);
std::unique_ptr<Transport> make_nvshmem_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                                  const std::vector<int>& peers, std::int64_t most_bytes);

}  // namespace tokenyard
