// The transport of GPU ranks over NVSHMEM: puts from kernels. plugin.h has the protocol. The stream itself
// waits for the flags, so no SM is held while data is in flight.
#include <algorithm>
#include <utility>

#include "transport/cuda/control_stream.h"
#include "transport/cuda/watchdog.h"
#include "transport/nvshmem/world.h"

namespace tokenyard {
namespace {

using nvshmem::Flags;
using nvshmem::Message;

// Below this, another channel costs more than it brings.
constexpr std::int64_t kChannelBytes = 64 << 10;

// The same on every rank.
struct BlockLayout {
  std::int64_t bytes_sent, buffers, buffer_bytes, bytes;

  BlockLayout(int ranks, int most_peers, std::int64_t most_bytes)
      : bytes_sent(ranks * std::int64_t{sizeof(Flags)}),
        buffers(round_up<std::int64_t>(bytes_sent + 8, 128)),
        buffer_bytes(round_up<std::int64_t>(
            most_bytes + std::int64_t{nvshmem::kMostChannels} * nvshmem::kChannelSlack, 128)),
        bytes(buffer(most_peers, false)) {}

  std::int64_t buffer(int peer_index, bool receiving) const {
    return buffers + (2 * peer_index + (receiving ? 1 : 0)) * buffer_bytes;
  }
};

class NvshmemTransport final : public Transport {
 public:
  // `peers_of` has each rank's.
  NvshmemTransport(Bootstrap& bootstrap, LinkState& state, Device device,
                   std::vector<std::vector<int>> peers_of, const BlockLayout& layout)
      : state_(state),
        device_(device),
        rank_(bootstrap.rank()),
        peers_of_(std::move(peers_of)),
        layout_(layout),
        block_(nvshmem::take_block(bootstrap, device, layout.bytes)),
        control_stream_(gpu::ControlStream::of(device)) {
    bootstrap.all_gather([&] {
      const std::vector<Flags> initial(peers_of_.size());
      gpu::check(cudaMemset(block_, 0, layout_.buffers), "cudaMemset");
      gpu::check(cudaMemcpy(flags(), initial.data(), layout_.bytes_sent, cudaMemcpyHostToDevice),
                 "cudaMemcpy");
      gpu::check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
      return std::string();
    });
    watchdog_ = gpu::start_watchdog(state, bootstrap.timeout(), [this] {
      gpu::mark_broken(state_, peers_of_[rank_]);
      const std::vector<Flags> raised(peers_of_.size(), {.arrived = nvshmem::kMostChannels});
      control_stream_->write(flags(), std::as_bytes(std::span(raised)));
    });
  }

  // After a failure, a peer may yet write to the block.
  ~NvshmemTransport() override {
    watchdog_ = {};
    if (state_.broken == 0 && state_.given_up == 0) nvshmem::give_back(block_);
  }

  void send_recv(const Transfers& out, const Transfers& in, void* stream) override {
    const gpu::Queue queue(device_, {.stream = stream});
    gpu::mark_transfer(queue, state_);
    run(messages(out, false), false, queue.stream);
    run(messages(in, true), true, queue.stream);
    gpu::mark_transfer(queue, state_, 0, bytes_sent());
  }

 private:
  Flags* flags() const { return reinterpret_cast<Flags*>(block_); }
  std::uint64_t* bytes_sent() const { return reinterpret_cast<std::uint64_t*>(block_ + layout_.bytes_sent); }

  std::byte* buffer(int owner, int peer, bool receiving) const {
    const std::vector<int>& peers = peers_of_[owner];
    return block_ +
           layout_.buffer(static_cast<int>(std::ranges::lower_bound(peers, peer) - peers.begin()), receiving);
  }

  std::vector<Message> messages(const Transfers& transfers, bool receiving) const {
    std::vector<Message> list;
    int parts = 0;
    std::int64_t bytes = 0;
    for (const Transfer& next : transfers) {
      if (list.empty() || list.back().peer != next.peer) {
        list.push_back({.peer = next.peer,
                        .buffer = buffer(rank_, next.peer, receiving),
                        .their_buffer = buffer(next.peer, rank_, true)});
        bytes = parts = 0;
      }
      Message& message = list.back();
      message.parts[parts++] = {next.data, next.bytes, next.count, next.unit};
      bytes += next.bytes;
      message.channels =
          static_cast<int>(std::min<std::int64_t>(ceil_div(bytes, kChannelBytes), nvshmem::kMostChannels));
      message.channel_bytes = bytes / message.channels / 16 * 16 + nvshmem::kChannelSlack;
    }
    return list;
  }

  void run(const std::vector<Message>& list, bool receiving, cudaStream_t stream) const {
    for (std::size_t first = 0; first < list.size(); first += nvshmem::Batch::kMostMessages) {
      nvshmem::Batch batch{rank_, 0, flags(), &state_.broken, bytes_sent()};
      std::vector<CUstreamBatchMemOpParams> waits;
      for (; batch.count < nvshmem::Batch::kMostMessages && first + batch.count < list.size();
           ++batch.count) {
        const Message& message = batch.messages[batch.count] = list[first + batch.count];
        Flags& flag = flags()[message.peer];
        auto& wait = waits.emplace_back().waitValue;
        wait.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
        wait.address = reinterpret_cast<CUdeviceptr>(receiving ? &flag.arrived : &flag.vacant);
        wait.value = receiving ? message.channels : 1;
        wait.flags = CU_STREAM_WAIT_VALUE_GEQ;
      }
      gpu::check(TY_DRIVER(cuStreamBatchMemOp)(stream, batch.count, waits.data(), 0), "cuStreamBatchMemOp");
      gpu::check((receiving ? nvshmem::plugin().receive : nvshmem::plugin().send)(batch, stream),
                 "A transfer over NVSHMEM");
    }
  }

  LinkState& state_;
  Device device_;
  int rank_;
  std::vector<std::vector<int>> peers_of_;
  BlockLayout layout_;
  std::byte* block_;
  std::shared_ptr<gpu::ControlStream> control_stream_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Transport> make_nvshmem_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                                  const std::vector<int>& peers, std::int64_t most_bytes) {
  std::vector<std::vector<int>> peers_of;
  int most_peers = 0;
  for (const std::string& posted : bootstrap.all_gather([&] { return write_ranks(peers); }))
    most_peers = std::max(most_peers, static_cast<int>(peers_of.emplace_back(read_ranks(posted)).size()));
  return std::make_unique<NvshmemTransport>(bootstrap, state, device, std::move(peers_of),
                                            BlockLayout(bootstrap.size(), most_peers, most_bytes));
}

}  // namespace tokenyard
