// What tokenyard calls in its NVSHMEM plug-in. NVSHMEM's device code must be linked with the kernels that use
// it, so those are a library of their own, which is loaded only if it is chosen.
//
// A rank has two buffers of symmetric memory for each peer: one that it puts from, and one that the peer puts
// to. A message is divided among channels, as in NCCL. One block packs each channel, and puts it with a
// signal:
//
//   channel   the real size of each part, then the channel's share of each part
//
// `arrived` counts the channels that have come from a peer. Once they are unpacked it is cleared, so that a
// graph's replays wait for a constant, and the peer's `read` goes up. Only its next message waits for that.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "transport/transport.h"

namespace tokenyard::nvshmem {

inline constexpr int kIdBytes = 128;
inline constexpr int kThreads = 512;  // In a block.
inline constexpr int kMostChannels = 8;
inline constexpr int kChannelSlack = 32 + 16 * (kMostTransfers + 1);  // Its sizes, and what rounding adds.

// One for each rank, in symmetric memory.
struct Flags {
  std::uint64_t arrived = 0;
  std::uint64_t read = 0;  // How many of this rank's messages the peer has read.
  std::uint64_t channels_read = 0;
  std::uint64_t sent[kMostChannels] = {};
};

// The indices of two ranks' buffers for each other.
struct BufferPair {
  std::int32_t own, theirs;
};

// A rank's end of the link, as kernels see it.
struct Channels {
  int rank;
  int count;  // In every message.
  std::int64_t channel_bytes;
  Flags* flags;
  const BufferPair* pairs;  // One for each rank.
  std::byte* buffers;
  std::uint64_t* bytes_sent;
  LinkState* state;
};

using Parts = std::array<Transfer, kMostTransfers>;

#ifdef __CUDACC__
// A whole block calls one of these for each channel of a message. `send` waits until the peer has read the
// last message, or the link has broken. `receive` follows the stream's wait for the message.
__device__ void send(const Channels& link, int peer, const Parts& parts, int channel);
__device__ void receive(const Channels& link, int peer, const Parts& parts, int channel);

// One thread calls this as a rank's sends begin, and again once its receives do. See cuda/watchdog.h.
__device__ void mark_transfer(const Channels& link);

// The one kernel that calls them, and Plugin::launch. exchange/nvshmem has both.
const void* kernel();
cudaError_t launch(const void* argument, int blocks, cudaStream_t stream);
#endif

// Of the device code that the plug-in was built with, and of the host library that the process has loaded.
struct Versions {
  std::array<int, 3> built, loaded;
};

// Functions that return an int return 0 if they succeed.
struct Plugin {
  Versions (*versions)();
  cudaError_t (*uses_ibgda)(bool& uses);  // Once it has started.
  int (*make_id)(char* id);
  int (*start)(const char* id, int rank, int size);
  void* (*allocate)(std::size_t bytes);  // Collective.

  // Launches the kernel, with all its blocks resident together.
  cudaError_t (*launch)(const void* argument, int blocks, cudaStream_t stream);
};

}  // namespace tokenyard::nvshmem

extern "C" __attribute__((visibility("default"))) const tokenyard::nvshmem::Plugin*
tokenyard_nvshmem_plugin();
