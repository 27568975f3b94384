#include "transport/nvshmem/link.h"

#include <algorithm>
#include <span>
#include <utility>

#include "transport/cuda/watchdog.h"
#include "transport/nvshmem/world.h"

namespace tokenyard::nvshmem {
namespace {

// Below this, another channel costs more than it brings.
constexpr std::int64_t kChannelBytes = 64 << 10;

// Of a block of symmetric memory, which starts with the flags. It is the same on every rank.
struct BlockLayout {
  int channels;
  std::int64_t channel_bytes, bytes_sent, pairs, buffers, bytes;

  BlockLayout(int ranks, int most_peers, std::int64_t most_bytes)
      : channels(static_cast<int>(std::min<std::int64_t>(
            {ceil_div(most_bytes, kChannelBytes), std::max(kMostBlocks / most_peers, 1), kMostChannels}))),
        channel_bytes(round_up<std::int64_t>(most_bytes / channels + kChannelSlack, 128)),
        bytes_sent(ranks * std::int64_t{sizeof(Flags)}),
        pairs(bytes_sent + 8),
        buffers(round_up<std::int64_t>(pairs + ranks * std::int64_t{sizeof(BufferPair)}, 128)),
        bytes(buffers + channel_bytes * channels * 2 * most_peers) {}
};

int index_in(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

}  // namespace

Link::Link(Bootstrap& bootstrap, LinkState& state, Device device, const std::vector<int>& peers,
           std::int64_t most_bytes)
    : control_stream_(gpu::ControlStream::of(device)) {
  std::vector<BufferPair> pairs;
  int most_peers = 0;
  for (const std::string& posted : bootstrap.all_gather([&] { return write_ranks(peers); })) {
    const std::vector<int> theirs = read_ranks(posted);
    most_peers = std::max(most_peers, static_cast<int>(theirs.size()));
    pairs.push_back({index_in(peers, static_cast<int>(pairs.size())), index_in(theirs, bootstrap.rank())});
  }
  const BlockLayout layout(bootstrap.size(), most_peers, most_bytes);
  block_ = take_block(bootstrap, device, layout.bytes);
  channels_ = {.rank = bootstrap.rank(),
               .count = layout.channels,
               .channel_bytes = layout.channel_bytes,
               .flags = reinterpret_cast<Flags*>(block_),
               .pairs = reinterpret_cast<BufferPair*>(block_ + layout.pairs),
               .buffers = block_ + layout.buffers,
               .bytes_sent = reinterpret_cast<std::uint64_t*>(block_ + layout.bytes_sent),
               .state = &state};
  bootstrap.all_gather([&] {
    gpu::check(cudaMemset(block_, 0, layout.pairs), "cudaMemset");
    gpu::check(cudaMemcpy(block_ + layout.pairs, pairs.data(), std::span(pairs).size_bytes(),
                          cudaMemcpyHostToDevice),
               "cudaMemcpy");
    gpu::check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
    return std::string();
  });
  watchdog_ = gpu::start_watchdog(state, bootstrap.timeout(), [this, peers, ranks = pairs.size()] {
    gpu::mark_broken(*channels_.state, peers);
    const std::vector<Flags> raised(ranks, {.arrived = kMostChannels});
    control_stream_->write(channels_.flags, std::as_bytes(std::span(raised)));
  });
}

// After a failure, a peer may yet write to the block.
Link::~Link() {
  watchdog_ = {};
  if (channels_.state->broken == 0 && channels_.state->given_up == 0) give_back(block_);
}

void Link::await_messages(const Transfers& in, cudaStream_t stream) const {
  constexpr std::size_t kMostWaits = 255;  // In one batch.
  std::vector<CUstreamBatchMemOpParams> waits;
  for (int last = -1; const Transfer& part : in) {
    if (std::exchange(last, part.peer) == part.peer) continue;
    auto& wait = waits.emplace_back().waitValue;
    wait.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.address = reinterpret_cast<CUdeviceptr>(&channels_.flags[part.peer].arrived);
    wait.value = channels_.count;
    wait.flags = CU_STREAM_WAIT_VALUE_GEQ;
  }
  for (std::size_t first = 0; first < waits.size(); first += kMostWaits) {
    const auto count = static_cast<unsigned>(std::min(kMostWaits, waits.size() - first));
    gpu::check(TY_DRIVER(cuStreamBatchMemOp)(stream, count, &waits[first], 0), "cuStreamBatchMemOp");
  }
}

}  // namespace tokenyard::nvshmem
