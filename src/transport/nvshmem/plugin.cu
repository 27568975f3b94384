#include <nvshmem.h>
#include <nvshmemx.h>

#include <cstring>

#include "core/portable.h"
#include "transport/nvshmem/plugin.h"

namespace tokenyard::nvshmem {
namespace {

// In vectors of 16 bytes.
struct Sizes {
  std::int64_t of[kMostTransfers];
};
constexpr int kSizesVectors = sizeof(Sizes) / 16;

__device__ std::byte* channel_in(const Channels& link, int buffer, bool receiving, int channel) {
  return link.buffers + ((2 * buffer + (receiving ? 1 : 0)) * link.count + channel) * link.channel_bytes;
}

// Whether the link still works, once the peer has read this many messages. The watchdog keeps the deadline.
__device__ bool await_read(const Channels& link, Flags& flags, std::uint64_t messages) {
  bool works = true;
  for (bool read = threadIdx.x != 0; !read && works;) {
    read = load_acquire(flags.read) >= messages;
    works = load_acquire(link.state->broken) == 0;
  }
  return __syncthreads_and(works) != 0;
}

__device__ void copy(uint4* to, const uint4* from, std::int64_t vectors) {
  constexpr int kInFlight = 8;
  for (std::int64_t first = threadIdx.x; first < vectors; first += kInFlight * kThreads) {
    uint4 held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < vectors) held[i] = from[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < vectors) to[first + i * kThreads] = held[i];
    }
  }
}

// Copies a channel's share of each part into the `buffer`, or out of it. Returns its length in bytes.
__device__ std::int64_t move_shares(const Parts& parts, const Sizes& sizes, int channel, int channels,
                                    std::byte* buffer, bool packing) {
  uint4* next = reinterpret_cast<uint4*>(buffer) + kSizesVectors;
#pragma unroll
  for (int part = 0; part < kMostTransfers; ++part) {
    // A peer that makes another call may send more than this rank has room for.
    const std::int64_t size = min(max(sizes.of[part], std::int64_t{0}), parts[part].bytes / 16);
    const std::int64_t begin = size * channel / channels;
    const std::int64_t vectors = size * (channel + 1) / channels - begin;
    uint4* share = reinterpret_cast<uint4*>(parts[part].data) + begin;
    copy(packing ? next : share, packing ? share : next, vectors);
    next += vectors;
  }
  return reinterpret_cast<std::byte*>(next) - buffer;
}

int make_id(char* id) {
  nvshmemx_uniqueid_t made = NVSHMEMX_UNIQUEID_INITIALIZER;
  static_assert(sizeof(made) == kIdBytes);
  const int status = nvshmemx_get_uniqueid(&made);
  std::memcpy(id, &made, kIdBytes);
  return status;
}

Versions versions() {
  Versions found{{NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION}};
  nvshmemx_vendor_get_version_info(&found.loaded[0], &found.loaded[1], &found.loaded[2]);
  return found;
}

cudaError_t uses_ibgda(bool& uses) {
  nvshmemi_device_host_state_t state{};
  const cudaError_t status = cudaMemcpyFromSymbol(&state, nvshmemi_device_state_d, sizeof(state));
  uses = state.ibgda_is_initialized;
  return status;
}

int start(const char* id, int rank, int size) {
  static nvshmemx_uniqueid_t kept;  // NVSHMEM keeps its address.
  std::memcpy(&kept, id, kIdBytes);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_set_attr_uniqueid_args(rank, size, &kept, &attributes);
  // This is nvshmemx_init_attr, but for ending the process if it fails.
  int provided = 0;
  const int status = nvshmemi_init_thread(
      NVSHMEM_THREAD_SERIALIZED, &provided, NVSHMEMX_INIT_WITH_UNIQUEID, &attributes,
      {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION});
  if (status != 0) return status;
  // Another library may have started it for other ranks.
  if (nvshmem_my_pe() != rank || nvshmem_n_pes() != size) return -1;
  // This loads the kernel too. Loading it later could wait for one that is waiting for it.
  cudaFuncAttributes attributes_of_kernel{};
  int device = 0, most_shared = 0;
  return cudaFuncGetAttributes(&attributes_of_kernel, kernel()) | cudaGetDevice(&device) |
         cudaDeviceGetAttribute(&most_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) |
         cudaFuncSetAttribute(kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                              most_shared - static_cast<int>(attributes_of_kernel.sharedSizeBytes));
}

constexpr Plugin kPlugin{versions, uses_ibgda, make_id, start, nvshmem_malloc, launch};

}  // namespace

__device__ void send(const Channels& link, int peer, const Parts& parts, int channel) {
  Flags& flags = link.flags[peer];
  const std::uint64_t sent = flags.sent[channel];
  if (!await_read(link, flags, sent)) return;
  Sizes sizes;
#pragma unroll
  for (int part = 0; part < kMostTransfers; ++part) sizes.of[part] = parts[part].bytes_to_send() / 16;
  std::byte* buffer = channel_in(link, link.pairs[peer].own, false, channel);
  const std::int64_t bytes = move_shares(parts, sizes, channel, link.count, buffer, true);
  if (threadIdx.x == 0) {
    *reinterpret_cast<Sizes*>(buffer) = sizes;
    flags.sent[channel] = sent + 1;
    add_to(*link.bytes_sent, bytes);
  }
  // A network card reads the channel.
  __threadfence_system();
  __syncthreads();
  nvshmemx_putmem_signal_nbi_block(channel_in(link, link.pairs[peer].theirs, true, channel), buffer, bytes,
                                   &link.flags[link.rank].arrived, 1, NVSHMEM_SIGNAL_ADD, peer);
}

__device__ void receive(const Channels& link, int peer, const Parts& parts, int channel) {
  Flags& flags = link.flags[peer];
  // A test that succeeds makes what a network card wrote visible. nvshmem_signal_wait_until does not.
  const bool skips =
      threadIdx.x == 0 && (load_acquire(link.state->broken) != 0 ||
                           nvshmem_uint64_test(&flags.arrived, NVSHMEM_CMP_GE, link.count) == 0);
  if (__syncthreads_or(skips) != 0) return;
  std::byte* buffer = channel_in(link, link.pairs[peer].own, true, channel);
  move_shares(parts, Sizes(*reinterpret_cast<const Sizes*>(buffer)), channel, link.count, buffer, false);
  __syncthreads();
  const cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device> channels_read(flags.channels_read);
  if (threadIdx.x != 0 ||
      static_cast<int>(channels_read.fetch_add(1, cuda::memory_order_acq_rel)) + 1 < link.count)
    return;
  flags.channels_read = flags.arrived = 0;
  __threadfence_system();
#ifdef __CUDA_ARCH__  // The host's pass sees it declared for the host alone.
  nvshmemx_signal_op(&link.flags[link.rank].read, 1, NVSHMEM_SIGNAL_ADD, peer);
#endif
}

__device__ void mark_transfer(const Channels& link) {
  LinkState& state = *link.state;
  state.bytes_sent = static_cast<std::int64_t>(load_unfenced(*link.bytes_sent));
  store_release(state.transfer_marks, state.transfer_marks + 1);
}

}  // namespace tokenyard::nvshmem

const tokenyard::nvshmem::Plugin* tokenyard_nvshmem_plugin() { return &tokenyard::nvshmem::kPlugin; }
