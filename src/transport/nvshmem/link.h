// The host's side of one rank's link over NVSHMEM. plugin.h has the protocol. Kernels send and receive, and
// between the two a stream waits for the flags, so no SM is held while data is in flight.
#pragma once

#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "transport/cuda/control_stream.h"
#include "transport/nvshmem/plugin.h"

namespace tokenyard::nvshmem {

// The most blocks of a kernel that uses the link. They wait together, so they leave room for other
// exchanges'.
inline constexpr int kMostBlocks = 32;

class Link {
 public:
  // Collective, with `device` current. `state` and `peers` are as for a Transport. A message's parts come to
  // at most `most_bytes`.
  Link(Bootstrap& bootstrap, LinkState& state, Device device, const std::vector<int>& peers,
       std::int64_t most_bytes);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  const Channels& channels() const { return channels_; }

  // What `stream` queues next follows the arrival of a message from each peer of these transfers.
  void await_messages(const Transfers& in, cudaStream_t stream) const;

 private:
  std::byte* block_ = nullptr;
  Channels channels_{};
  std::shared_ptr<gpu::ControlStream> control_stream_;
  std::jthread watchdog_;
};

}  // namespace tokenyard::nvshmem
