// Moves bytes between ranks that share no memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/rank_set.h"
#include "tokenyard/tensor.h"
#include "transport/bootstrap.h"

namespace tokenyard {

// It lives in host memory, where kernels can reach it.
struct LinkState {
  std::uint32_t broken =
      0;           // By the carrier: a transfer has missed its deadline, and no later one moves anything.
  RankSet silent;  // Whom that transfer may have been waiting for.
  std::uint32_t given_up = 0;        // By its user: nothing that arrives is wanted any more.
  std::uint32_t cancelled = 0;       // By the host: no transfer is worth waiting for.
  std::uint32_t transfer_marks = 0;  // Odd during a transfer on a stream.
  std::int64_t bytes_sent = 0;
};

// Both ends list the same sizes, in the same order.
struct Transfer {
  int peer;
  std::byte* data;
  std::int64_t bytes;  // A multiple of 16.

  // If there is a count, on the sender's device, no more than that many units are needed.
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

// Collective. `state` outlives the carrier, and `peers` are all that this rank will ship to or from, in
// order. One transfer has at most four shipments for a peer, which follow each other and come to at most
// `most_bytes`.
std::unique_ptr<Transport> make_host_link_transport(Bootstrap& bootstrap, LinkState& state);
std::unique_ptr<Transport> make_nccl_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                               const std::vector<int>& peers);
std::unique_ptr<Transport> make_nvshmem_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                                  const std::vector<int>& peers, std::int64_t most_bytes);

}  // namespace tokenyard
