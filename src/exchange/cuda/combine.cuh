// Both halves of combine. Send sums each received token's rows into its source's inbox. Receive sums each of
// this rank's tokens, from its own share and the inbox.
#pragma once

#include <algorithm>
#include <functional>

#include "exchange/cuda/kernels.h"
#include "exchange/cuda/row_summer.cuh"
#include "exchange/cuda/signals.cuh"

namespace tokenyard::gpu {

// Compression and plain loads need more registers, and so fewer warps. So does a sender's extra stage.
constexpr int sum_warps(Format format, bool tma, bool sending) {
  if (format != Format::kPlain || !tma) return 16;
  return sending ? 20 : 24;
}

// The inbox of this many tokens can stay in L2 from send to receive, if the rows that are read make way for
// it.
inline constexpr int kCachedTokens = 256;

struct CombineArgs {
  SumPlan plan;
  int rounds = 1;    // Sums are cut into parts until each warp has this many, so that all finish together.
  CombineCall call;  // Last, because most calls never read its end.
};

TY_HD int pieces_per_row(const Shape& shape) { return ceil_div(shape.hidden, kPieceValues); }

// Shares `count` sums among the warps, and calls body(index, pieces) for this warp's.
template <class Body>
__device__ void for_each_sum(const CombineArgs& args, int count, Body body) {
  const WarpShare share(warp_index(), args.plan.warps);
  const int pieces = pieces_per_row(args.call.at.shape());
  const int parts = max(1, min(pieces, args.rounds * share.stride / max(count, 1)));
  for (std::int64_t item = share.first; item < std::int64_t{count} * parts; item += share.stride) {
    const int part = static_cast<int>(item) % parts;
    body(static_cast<int>(item) / parts, Pieces{pieces * part / parts, pieces * (part + 1) / parts});
  }
}

// This lane's rows among a token's slots.
__device__ inline int row_of_slot(const CombineCall& call, int source, int token, int slot) {
  return slot < call.at.shape().top_k ? call.route.rows(source, token)[slot] : kElsewhere;
}

template <class Summer>
__device__ void send_token_sums(Summer& summer, const CombineCall& call, const RecvToken& recv,
                                Pieces pieces) {
  const int rows[kSlotsPerLane] = {row_of_slot(call, recv.source, recv.token, lane_index()),
                                   row_of_slot(call, recv.source, recv.token, kWarp + lane_index())};
  const bool each_slot = call.at.shape().invariant;
  std::uint64_t left = std::uint64_t{__ballot_sync(kAllLanes, rows[1] != kElsewhere)} << kWarp |
                       __ballot_sync(kAllLanes, rows[0] != kElsewhere);
  while (left != 0) {
    const int first = __ffsll(static_cast<long long>(left)) - 1;
    const std::uint64_t taken = each_slot ? std::uint64_t{1} << first : left;
    left &= ~taken;
    if (pieces.begin == 0 && lane_index() == 0) call.at.count(kBytesWritten, recv.source, call.wire_bytes);
    const Row out = call.inbox_row(recv.source, recv.token, each_slot ? first : recv.place);
    summer.add_result((taken >> lane_index() & 1U) != 0 ? rows[0] : kElsewhere, recv.source, recv.token,
                      lane_index());
    if (taken >> kWarp != 0) {
      summer.add_result((taken >> kWarp >> lane_index() & 1U) != 0 ? rows[1] : kElsewhere, recv.source,
                        recv.token, kWarp + lane_index());
    }
    if (summer.poisoned()) call.send_overflow(recv.source);
    summer.send(out, !call.own_share(recv.source), pieces, call.y.column_step);
  }
}

template <class Summer>
__device__ void send_sums(const CombineArgs& args, Summer& summer) {
  const CombineCall& call = args.call;
  const RecvList list = call.chunk.list(call.route);
  for_each_sum(args, list.count, [&](int index, Pieces pieces) {
    const RecvToken recv = list.tokens[index];
    if (call.sends_to(recv.source) && call.chunk.takes(recv)) send_token_sums(summer, call, recv, pieces);
  });
  summer.await_stores();
}

template <class Summer>
__device__ void receive_sums(const CombineArgs& args, Summer& summer, bool stopped) {
  const CombineCall& call = args.call;
  const Endpoint& at = call.at;
  // One thread reads it now and looks at it last, so that nothing waits for the read.
  const bool listens = !stopped && blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1;
  const Overflow overflow = listens ? call.peer_overflow() : Overflow{};
  for_each_sum(args, call.tokens - call.chunk.begin, [&](int index, Pieces pieces) {
    const int token = call.chunk.begin + index;
    const ExpectedSums expected = stopped ? ExpectedSums{0, -1, true} : call.route.expected_sums()[token];
    if (expected.poisoned) summer.poison();
    if (expected.own_place >= 0 && call.split) {
      summer.add_own_sum(call.inbox_row(at.rank, token, expected.own_place));
    } else if (expected.own_place >= 0) {
      for (int first = 0; first < at.shape().top_k; first += kWarp) {
        const int slot = first + lane_index();
        summer.add_result(row_of_slot(call, at.rank, token, slot), at.rank, token, slot);
      }
    }
    summer.add_biases(token);
    for (int first = 0; first < kMaxTopK && expected.places >> first != 0; first += kWarp) {
      const int place = first + lane_index();
      summer.add_received((expected.places >> place & 1U) != 0, call.inbox_row(at.rank, token, place));
    }
    summer.store(call.out.row(token), false, pieces, call.split ? 2 : call.y.column_step);
  });
  call.report_peer_overflow(overflow);
}

template <DType kType, Format kFormat, bool kTma, bool kExtras>
__global__ void __launch_bounds__(sum_warps(kFormat, kTma, true) * kWarp, 1)
    combine_send(const __grid_constant__ CombineArgs args) {
  await_previous_kernel();
  if (args.call.at.stopped()) return;
  RowSummer<kType, kFormat, kTma, kExtras> summer(args.call, args.plan);
  send_sums(args, summer);
  if (args.call.chunk.last) announce_when_done(args.call.at, kInbox, Flag::kSent);
}

template <DType kType, Format kFormat, bool kTma, bool kExtras>
__global__ void __launch_bounds__(sum_warps(kFormat, kTma, false) * kWarp, 1)
    combine_receive(const __grid_constant__ CombineArgs args) {
  await_previous_kernel();
  RowSummer<kType, kFormat, kTma, kExtras> summer(args.call, args.plan);
  receive_sums(args, summer, args.call.at.stopped());
  if (args.call.chunk.last) announce_when_done(args.call.at, kInbox, Flag::kOffered);
}

inline bool moves_vectors(const CombineCall& call, bool sending) {
  const bool receives_vectors =
      call.out.aligned() && std::all_of(call.bias, call.bias + call.biases, std::mem_fn(&Matrix::aligned));
  return call.at.shape().hidden % 8 == 0 && call.y.aligned() && (sending || receives_vectors);
}

// One type and format. A file that defines one of these compiles its kernels.
template <DType kType, Format kFormat>
class CombineKernels {
 public:
  void launch(const Queue& queue, const CombineCall& call, bool sending) const {
    const Shape& shape = call.at.shape();
    const bool aligned = moves_vectors(call, sending);
    const bool tma = aligned && queue.hopper;
    const bool bulk_stores = tma && sending;
    const int warp_bytes = SumPlan::bytes_per_warp(tma, bulk_stores);
    const int warps = std::min(sum_warps(kFormat, tma, sending), queue.shared_bytes / warp_bytes);
    const std::int64_t most_sums = sending ? std::int64_t{shape.ranks} * shape.max_tokens : call.tokens;
    const auto blocks =
        static_cast<int>(std::clamp<std::int64_t>(most_sums * pieces_per_row(shape), 1, queue.sms));
    const bool extras = sending ? call.source_weights : call.has_extras();
    const int with_tma = extras ? 1 : 2;
    (sending ? send_ : receive_)[tma ? with_tma : 0].launch(
        queue,
        {blocks, warps * kWarp, warps * warp_bytes, sending ? cluster_for(call.chunk, queue, blocks) : 1},
        {.plan = {warps, aligned,
                  call.tokens <= kCachedTokens ? L2Policy::kEvictFirst : L2Policy::kEvictNormal, bulk_stores},
         .call = call});
  }

 private:
  // Only the commonest call, whose time counts most, has kernels of its own without the extras.
  static constexpr bool kAlways = kFormat != Format::kPlain;

  // Without TMA, with it, and with it for a call that has no extras.
  Kernel<CombineArgs> send_[3]{Kernel(combine_send<kType, kFormat, false, true>),
                               Kernel(combine_send<kType, kFormat, true, true>),
                               Kernel(combine_send<kType, kFormat, true, kAlways>)};
  Kernel<CombineArgs> receive_[3]{Kernel(combine_receive<kType, kFormat, false, true>),
                                  Kernel(combine_receive<kType, kFormat, true, true>),
                                  Kernel(combine_receive<kType, kFormat, true, kAlways>)};
};

}  // namespace tokenyard::gpu
