// What tokenyard calls in its NVSHMEM plug-in. NVSHMEM's device code must be linked with the kernels that use
// it, so those are a library of their own, which is loaded only if it is chosen.
//
// A rank has two buffers of symmetric memory for each peer: one that it puts from, and one that the peer puts
// to. A message is divided among channels, as in NCCL. One block packs each channel, and puts it with a
// signal:
//
//   channel   the real size of each part, then the channel's share of each part
//
// `arrived` counts the channels that have come from a peer. Once they are unpacked, it is cleared and the
// peer's `vacant` is set. Flags that return to the same values let a graph's replays wait for constants.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace tokenyard::nvshmem {

inline constexpr int kIdBytes = 128;
inline constexpr int kMostParts = 4;
inline constexpr int kMostChannels = 8;
inline constexpr int kChannelSlack = 32 + 16 * (kMostParts + 1);  // Its sizes, and what rounding adds.

// One for each rank, in symmetric memory.
struct Flags {
  std::uint64_t arrived = 0;
  std::uint64_t vacant = 1;
  std::uint64_t channels_read = 0;
};

// As a Transfer.
struct Part {
  std::byte* data;
  std::int64_t bytes;
  const std::int32_t* count;
  int unit;
};

struct Message {
  int peer;
  int channels;
  std::int64_t channel_bytes;
  std::byte* buffer;        // This rank's, for that peer and direction.
  std::byte* their_buffer;  // If it is sent.
  Part parts[kMostParts];
};

// It fits in a kernel's 4 KB of arguments.
struct Batch {
  static constexpr int kMostMessages = 24;

  int rank;
  int count;
  Flags* flags;
  std::uint32_t* broken;
  std::uint64_t* bytes_sent;
  Message messages[kMostMessages];
};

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

  // The stream has waited for the messages' flags.
  cudaError_t (*send)(const Batch& batch, cudaStream_t stream);
  cudaError_t (*receive)(const Batch& batch, cudaStream_t stream);
};

}  // namespace tokenyard::nvshmem

extern "C" __attribute__((visibility("default"))) const tokenyard::nvshmem::Plugin*
tokenyard_nvshmem_plugin();
