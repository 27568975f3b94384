// The sending half of dispatch. In each block, some warps plan while the others fill the outbox.
//
// A slot's index is the number of earlier slots with its expert. Each block takes a run of tokens, counts all
// slots before that run for itself, and then ranks its own in order. So no block waits for another.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "exchange/cuda/row_copier.cuh"
#include "exchange/dispatch_plan.h"
#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanWarps = 16;
constexpr int kPlanThreads = kPlanWarps * kWarp;
constexpr int kWarps = 32;
constexpr int kBatchTokens = 256;  // Planned together, one thread each.
constexpr int kBatchWords = kBatchTokens / 32;

struct SendArgs {
  DispatchCall call;
  CopyPlan copy;
  int run_tokens;  // A multiple of 32, so that no two blocks share a word of a bitmap.
};

int planner_bytes(const Shape& shape) {
  return shape.experts * 4 + shape.ranks * kBatchWords * 4 + kBatchTokens * shape.top_k * 2;
}

class Planner {
 public:
  __device__ Planner(const DispatchCall& call, std::byte* shared)
      : call_(call),
        shape_(call.at.shape()),
        counts_(reinterpret_cast<int*>(shared)),
        wanted_(reinterpret_cast<std::uint32_t*>(counts_ + shape_.experts)),
        experts_(reinterpret_cast<std::int16_t*>(wanted_ + shape_.ranks * kBatchWords)) {}

  __device__ void plan_run(int begin, int end) {
    for (int expert = thread_; expert < shape_.experts; expert += kPlanThreads) counts_[expert] = 0;
    sync();
    count_slots(begin * shape_.top_k);
    for (int first = begin; first < end; first += min(kBatchTokens, end - first)) {
      plan_batch(first, min(kBatchTokens, end - first));
    }
    sync();
    if (end == call_.tokens) publish_counts(call_, counts_, thread_, kPlanThreads);
  }

 private:
  __device__ static void sync() { sync_threads(1, kPlanThreads); }

  __device__ void count_slots(int slots) {
    const Matrix& ids = call_.ids;
    if (ids.row_step != ids.column_step * shape_.top_k) {
      count_ids(slots, [&](int slot) { return ids.integer(slot / shape_.top_k, slot % shape_.top_k); });
    } else if (ids.dtype == DType::kInt64) {
      count_ids(slots, [&](int slot) { return ids.row(0).at<std::int64_t>(slot); });
    } else {
      count_ids(slots, [&](int slot) { return ids.row(0).at<std::int32_t>(slot); });
    }
  }

  template <class Load>
  __device__ void count_ids(int slots, Load load) {
    constexpr int kInFlight = 8;
    for (std::int64_t first = thread_; first < slots; first += kInFlight * kPlanThreads) {
      std::int64_t ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const std::int64_t slot = first + i * kPlanThreads;
        ids[i] = slot < slots ? load(static_cast<int>(slot)) : -1;
      }
#pragma unroll
      for (const std::int64_t id : ids) {
        if (const int expert = expert_of(id, shape_); expert >= 0) atomicAdd(&counts_[expert], 1);
      }
    }
  }

  __device__ void plan_batch(int first, int tokens) {
    const Endpoint& at = call_.at;
    const int top_k = shape_.top_k;
    for (int slot = thread_; slot < tokens * top_k; slot += kPlanThreads) {
      experts_[slot] = publish_expert(call_, first + slot / top_k, slot % top_k);
    }
    for (int word = thread_; word < shape_.ranks * kBatchWords; word += kPlanThreads) wanted_[word] = 0;
    sync();
    if (warp_index() == kPlanWarps - 1) {
      rank_slots(at.own_box().records(first), tokens * top_k);
    } else if (thread_ < tokens) {
      const std::uint32_t bit = 1U << lane_index();
      call_.route.arrivals()[first + thread_] =
          plan_token(at.layout, at.rank, experts_ + thread_ * top_k, [&](int owner) {
            return (atomicOr(&wanted_[owner * kBatchWords + thread_ / 32], bit) & bit) == 0;
          });
    }
    sync();
    for (int index = thread_; index < shape_.ranks * kBatchWords; index += kPlanThreads) {
      const int word = index % kBatchWords;
      if (word * 32 < tokens)
        at.notices_for(index / kBatchWords).wanted(at.rank)[first / 32 + word] = wanted_[index];
    }
  }

  // One warp walks the slots in order, so that no atomic decides an index.
  __device__ void rank_slots(SlotRecord* records, int slots) {
    const int lane = lane_index();
    for (int first = 0; first < slots; first += kWarp) {
      const int expert = first + lane < slots ? experts_[first + lane] : kUnused;
      const unsigned same = __match_any_sync(kAllLanes, expert);
      const int index = expert >= 0 ? counts_[expert] + count_bits(same & ((1U << lane) - 1)) : 0;
      __syncwarp();
      if (expert >= 0) {
        records[first + lane].index = index;
        if (same >> lane == 1) counts_[expert] = index + 1;
      }
      __syncwarp();
    }
  }

  const DispatchCall& call_;
  const Shape& shape_;
  int* counts_;
  std::uint32_t* wanted_;
  std::int16_t* experts_;
  int thread_ = static_cast<int>(threadIdx.x);
};

__device__ void plan(const SendArgs& args) {
  const DispatchCall& call = args.call;
  const int block = static_cast<int>(blockIdx.x);
  const std::int64_t begin = std::int64_t{block} * args.run_tokens;
  if (call.plan && (begin < call.tokens || block == 0)) {
    const int tokens = min(args.run_tokens, call.tokens - static_cast<int>(begin));
    Planner(call, shared_memory() + args.copy.shared_bytes())
        .plan_run(static_cast<int>(begin), static_cast<int>(begin) + tokens);
  }
  // From the last block backwards, since with few tokens those have no run.
  const int blocks = static_cast<int>(gridDim.x);
  publish_weights(call, (blocks - 1 - block) * kPlanThreads + static_cast<int>(threadIdx.x),
                  blocks * kPlanThreads);
}

__device__ void fill_outbox(const SendArgs& args, int warp) {
  const DispatchCall& call = args.call;
  const WindowView box = call.at.own_box();
  const WarpShare share(warp, args.copy.warps);
  if (call.quantize.format != Format::kPlain)
    return RowQuantizer(call.quantize, box.row(0)).quantize_rows(call.tokens, share);

  RowCopier copier(args.copy, warp);
  for (std::int64_t index = share.first; index < call.tokens; index += share.stride) {
    const int token = static_cast<int>(index);
    copier.copy(call.x.of[kData].row(token), box.outbox(0), call.at.layout.row_bytes, [&] {
      for (int plane = kScales; plane < kPlanes; ++plane) {
        const Row to = call.outbox_row(box, token, plane);
        copy_entries(call.x.of[plane].row(token), call.shape.count[plane], static_cast<int>(to.step),
                     [&](auto store) { store(to); });
      }
      return LaneRows{{lane_index() == 0 ? token : -1, -1}};
    });
  }
  if (lane_index() == 0) await_stores_done();
}

__global__ void __launch_bounds__(kWarps* kWarp, 1) dispatch_send(const __grid_constant__ SendArgs args) {
  await_previous_kernel();
  if (args.call.at.stopped()) return;
  if (const int warp = warp_index(); warp < kPlanWarps) {
    plan(args);
  } else {
    fill_outbox(args, warp - kPlanWarps);
  }
  announce_when_done(args.call.at, kOutbox, Flag::kSent);
}

const Kernel kSend(dispatch_send);

}  // namespace

void send(const Queue& queue, const DispatchCall& call) {
  const Shape& shape = call.at.shape();
  const int plan_bytes = planner_bytes(shape);
  CopyPlan copy(call.shape, call.x.of[kData].aligned(),
                queue.hopper && call.quantize.format == Format::kPlain,
                call.at.local() ? 0 : kWarps - kPlanWarps, queue.shared_bytes - plan_bytes);
  copy.loads = Keep::kBriefly;
  const int blocks = std::clamp(call.at.local() ? ceil_div(call.tokens, 32) : call.tokens, 1, queue.sms);
  const Grid grid{blocks, kPlanThreads + copy.warps * kWarp, copy.shared_bytes() + plan_bytes};
  kSend.launch(queue, grid, {call, copy, round_up(ceil_div(call.tokens, blocks), 32)});
}

}  // namespace tokenyard::gpu
