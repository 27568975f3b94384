// Both halves of combine. Send sums each visiting token's rows into its source's inbox. Receive sums each of
// this rank's tokens, from its own rows and the inbox.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "exchange/cuda/row_summer.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 24;
constexpr int kSharedBytes = kWarps * sizeof(SummerStorage);
static_assert(kSharedBytes <= kMaxSharedBytes);

struct CombineArgs {
  CombineCall call;
  bool aligned;
};

TY_HD int pieces_per_row(const Shape& shape) { return ceil_div(shape.hidden * 2, kPieceBytes); }

// Shares `count` sums among the warps, and calls body(index, pieces) for this warp's.
template <class Body>
__device__ void for_each_sum(const Shape& shape, int count, Body body) {
  const WarpShare share(warp_index(), kWarps);
  const int pieces = pieces_per_row(shape);
  const int parts = max(1, min(pieces, share.stride / max(count, 1)));
  const int part = static_cast<int>(share.first) % parts;
  const Pieces range{pieces * part / parts, pieces * (part + 1) / parts};
  // With several parts there are warps enough for one round.
  for (std::int64_t index = static_cast<int>(share.first) / parts; index < count; index += share.stride) {
    body(static_cast<int>(index), range);
  }
}

__device__ int row_of_slot(const CombineCall& call, int source, int token, int slot) {
  return slot < call.at.shape().top_k ? call.route.rows(source, token)[slot] : kElsewhere;
}

template <DType kType>
__device__ void add_results(RowSummer<kType>& summer, const CombineCall& call, int source, int token) {
  for (int first = 0; first < call.at.shape().top_k; first += kWarp) {
    summer.add_result(row_of_slot(call, source, token, first + lane_index()));
  }
}

template <DType kType>
__device__ void send_each_slot(RowSummer<kType>& summer, const CombineCall& call, const Visit& visit,
                               Pieces pieces) {
  for (int first = 0; first < call.at.shape().top_k; first += kWarp) {
    const int row = row_of_slot(call, visit.source, visit.token, first + lane_index());
    for (unsigned lanes = __ballot_sync(kAllLanes, row != kElsewhere); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      summer.add_result(lane == lane_index() ? row : kElsewhere);
      summer.store(call.inbox_row(visit.source, visit.token, first + lane), pieces);
    }
  }
}

template <DType kType>
__global__ void __launch_bounds__(kWarps* kWarp, 1) combine_send(const __grid_constant__ CombineArgs args) {
  await_previous_kernel();
  const CombineCall& call = args.call;
  if (call.at.stopped()) return;
  RowSummer<kType> summer(call, args.aligned);
  for_each_sum(call.at.shape(), call.visits_to_send(), [&](int index, Pieces pieces) {
    const Visit visit = call.route.visits()[index];
    if (call.at.shape().invariant) return send_each_slot(summer, call, visit, pieces);
    const Row out = call.inbox_row(visit.source, visit.token, visit.place);
    add_results(summer, call, visit.source, visit.token);
    summer.store(out, pieces);
  });
  announce_when_done(call.at, kInbox, News::kSent);
}

template <DType kType>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    combine_receive(const __grid_constant__ CombineArgs args) {
  await_previous_kernel();
  const CombineCall& call = args.call;
  const Endpoint& at = call.at;
  const bool stopped = at.stopped();
  RowSummer<kType> summer(call, args.aligned);
  for_each_sum(at.shape(), call.tokens, [&](int token, Pieces pieces) {
    const Arrival arrival = stopped ? Arrival{0, false, true} : call.route.arrivals()[token];
    if (arrival.poisoned) summer.poison();
    if (arrival.own) add_results(summer, call, at.rank, token);
    for (int first = 0; first < at.shape().places(); first += kWarp) {
      const int place = first + lane_index();
      summer.add_arrival((arrival.places >> place & 1U) != 0, call.inbox_row(at.rank, token, place));
    }
    summer.store(call.out.row(token), pieces);
  });
  announce_when_done(at, kInbox, News::kReleased);
}

// By DType.
const Kernel<CombineArgs> kSend[] = {Kernel(combine_send<DType::kBFloat16>),
                                     Kernel(combine_send<DType::kFloat16>)};
const Kernel<CombineArgs> kReceive[] = {Kernel(combine_receive<DType::kBFloat16>),
                                        Kernel(combine_receive<DType::kFloat16>)};

void launch(const Kernel<CombineArgs>& kernel, const Queue& queue, const CombineCall& call,
            std::int64_t most_sums, bool aligned) {
  const Shape& shape = call.at.shape();
  const auto blocks = std::clamp<std::int64_t>(most_sums * pieces_per_row(shape), 1, queue.sms);
  kernel.launch(queue, {static_cast<int>(blocks), kWarps * kWarp, kSharedBytes},
                {call, aligned && shape.hidden % 8 == 0});
}

}  // namespace

void send(const Queue& queue, const CombineCall& call) {
  const Shape& shape = call.at.shape();
  launch(kSend[static_cast<int>(call.y.dtype)], queue, call, std::int64_t{shape.ranks} * shape.max_tokens,
         call.y.aligned());
}

void receive(const Queue& queue, const CombineCall& call) {
  launch(kReceive[static_cast<int>(call.y.dtype)], queue, call, call.tokens,
         call.y.aligned() && call.out.aligned());
}

}  // namespace tokenyard::gpu
