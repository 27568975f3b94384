#include <nvshmem.h>
#include <nvshmemx.h>

#include <cstring>

#include "core/portable.h"
#include "transport/nvshmem/plugin.h"

namespace tokenyard::nvshmem {
namespace {

constexpr int kThreads = 512;

// In vectors of 16 bytes.
struct Sizes {
  std::int64_t of[kMostParts];
};
constexpr int kSizesVectors = sizeof(Sizes) / 16;

__device__ bool has_work(const Batch& batch, const Message& message) {
  if (static_cast<int>(blockIdx.x) >= message.channels) return false;
  return __syncthreads_and(threadIdx.x != 0 || load_acquire(*batch.broken) == 0) != 0;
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

// Copies this channel's share of each part into the channel, or out of it. Returns the channel's length in
// bytes.
__device__ std::int64_t move_shares(const Message& message, const Sizes& sizes, std::byte* channel,
                                    bool packing) {
  uint4* next = reinterpret_cast<uint4*>(channel) + kSizesVectors;
#pragma unroll
  for (int part = 0; part < kMostParts; ++part) {
    // A peer that makes another call may send more than this rank has room for.
    const std::int64_t size = min(max(sizes.of[part], std::int64_t{0}), message.parts[part].bytes / 16);
    const std::int64_t begin = size * blockIdx.x / message.channels;
    const std::int64_t vectors = size * (blockIdx.x + 1) / message.channels - begin;
    uint4* share = reinterpret_cast<uint4*>(message.parts[part].data) + begin;
    copy(packing ? next : share, packing ? share : next, vectors);
    next += vectors;
  }
  return reinterpret_cast<std::byte*>(next) - channel;
}

__global__ void __launch_bounds__(kThreads, 1) link_send(const __grid_constant__ Batch batch) {
  const Message& message = batch.messages[blockIdx.y];
  if (!has_work(batch, message)) return;
  Sizes sizes;
#pragma unroll
  for (int index = 0; index < kMostParts; ++index) {
    const Part& part = message.parts[index];
    const std::int64_t real = part.count != nullptr ? std::int64_t{*part.count} * part.unit : part.bytes;
    sizes.of[index] = ceil_div<std::int64_t>(min(real, part.bytes), 16);
  }
  const std::int64_t offset = blockIdx.x * message.channel_bytes;
  const std::int64_t bytes = move_shares(message, sizes, message.buffer + offset, true);
  if (threadIdx.x == 0) {
    *reinterpret_cast<Sizes*>(message.buffer + offset) = sizes;
    // The peer sets it again only after this channel's signal.
    if (blockIdx.x == 0) batch.flags[message.peer].vacant = 0;
    cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>(*batch.bytes_sent)
        .fetch_add(bytes, cuda::memory_order_relaxed);
  }
  // A network card reads the channel.
  __threadfence_system();
  __syncthreads();
  nvshmemx_putmem_signal_nbi_block(message.their_buffer + offset, message.buffer + offset, bytes,
                                   &batch.flags[batch.rank].arrived, 1, NVSHMEM_SIGNAL_ADD, message.peer);
}

__global__ void __launch_bounds__(kThreads, 1) link_receive(const __grid_constant__ Batch batch) {
  const Message& message = batch.messages[blockIdx.y];
  if (!has_work(batch, message)) return;
  Flags& flags = batch.flags[message.peer];
  // A test that succeeds makes what a network card wrote visible. nvshmem_signal_wait_until does not.
  if (threadIdx.x == 0) nvshmem_uint64_test(&flags.arrived, NVSHMEM_CMP_GE, message.channels);
  __syncthreads();
  std::byte* channel = message.buffer + blockIdx.x * message.channel_bytes;
  move_shares(message, Sizes(*reinterpret_cast<const Sizes*>(channel)), channel, false);
  __syncthreads();
  if (threadIdx.x != 0) return;
  const cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device> channels_read(flags.channels_read);
  if (static_cast<int>(channels_read.fetch_add(1, cuda::memory_order_acq_rel)) + 1 < message.channels) return;
  flags.channels_read = flags.arrived = 0;
  __threadfence_system();
#ifdef __CUDA_ARCH__  // The host's pass sees it declared for the host alone.
  nvshmemx_signal_op(&batch.flags[batch.rank].vacant, 1, NVSHMEM_SIGNAL_SET, message.peer);
#endif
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
  // Loading a kernel later could wait for one that is waiting for it.
  cudaFuncAttributes loaded{};
  return cudaFuncGetAttributes(&loaded, link_send) | cudaFuncGetAttributes(&loaded, link_receive);
}

template <void (*kKernel)(Batch)>
cudaError_t launch(const Batch& batch, cudaStream_t stream) {
  void* argument = const_cast<Batch*>(&batch);
  return cudaLaunchKernel(kKernel, dim3(kMostChannels, batch.count), kThreads, &argument, 0, stream);
}

constexpr Plugin kPlugin{versions,          uses_ibgda,          make_id, start, nvshmem_malloc,
                         launch<link_send>, launch<link_receive>};

}  // namespace
}  // namespace tokenyard::nvshmem

const tokenyard::nvshmem::Plugin* tokenyard_nvshmem_plugin() { return &tokenyard::nvshmem::kPlugin; }
