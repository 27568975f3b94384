// The WaveSteps of the CUDA back end: its small kernels, and its streams.
#include <algorithm>
#include <array>
#include <optional>

#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/row_copier.cuh"
#include "exchange/pipeline/backend.h"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanThreads = 1024;
constexpr int kMostCopyWarps = 24;
constexpr int kStaticSharedBytes = kMaxRanks * sizeof(int) + 1024;

struct GroupsArgs {
  Endpoint at;
  Box box;
  int groups;
};

template <class Copy>
struct CopyArgs {
  Copy box;
  CopyPlan plan;
};

__global__ void __launch_bounds__(kPlanThreads, 1) waves_place(const __grid_constant__ WavePlan plan) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kPlanThreads / kWarp);
  place_tokens(plan, static_cast<int>(share.first) * kWarp + lane_index(), share.stride * kWarp);
}

__global__ void __launch_bounds__(kPlanThreads, 1) waves_list(const __grid_constant__ WavePlan plan) {
  await_previous_kernel();
  BlockThreads<kPlanThreads> threads;
  for (int index = static_cast<int>(blockIdx.x); index < 2 * plan.waves.count;
       index += static_cast<int>(gridDim.x))
    list_wave(threads, plan.call.route, index % 2 == 0 ? plan.pulls : plan.sums, index / 2);
}

__global__ void __launch_bounds__(kWarp) waves_announce(const __grid_constant__ GroupsArgs args) {
  await_previous_kernel();
  announce_groups(args.at, args.box, args.groups, lane_index(), kWarp);
}

__global__ void __launch_bounds__(kWarp) waves_await(const __grid_constant__ GroupsArgs args) {
  await_previous_kernel();
  BlockThreads<kWarp> threads;
  await_outboxes(threads, args.at, args.groups);
}

// Each part has an equal number of blocks, or with fewer blocks than parts they take turns.
__global__ void __launch_bounds__(kPlanThreads, 1)
    waves_copy_slots(const __grid_constant__ SlotsTransfer slots) {
  await_previous_kernel();
  if (slots.at.stopped()) return;
  const int parts = slots.parts(), blocks = static_cast<int>(gridDim.x), each = max(blocks / parts, 1);
  for (int item = static_cast<int>(blockIdx.x); item < parts * each; item += blocks)
    slots.run(item % parts, item / parts * kPlanThreads + static_cast<int>(threadIdx.x), each * kPlanThreads);
}

template <class Takes>
__device__ void copy_rows(const BoxCopy& box, const CopyPlan& plan, Takes takes) {
  fence_before_bulk_loads();
  RowCopier copier(plan, warp_index());
  const WarpShare share(warp_index(), plan.warps);
  // Few rows are taken, so the lanes look at 32 at a time.
  for (std::int64_t first = share.first; first < box.rows; first += std::int64_t{share.stride} * kWarp) {
    const std::int64_t own = first + std::int64_t{share.stride} * lane_index();
    const bool taken = own < box.rows && takes(static_cast<int>(own));
    for_each_row({{taken ? static_cast<int>(own) : -1, -1}}, [&](int row) {
      copier.copy(box.source(row), box.to, box.at.layout.row_bytes,
                  [&] { return LaneRows{{lane_index() == 0 ? row : -1, -1}}; });
    });
  }
  if (lane_index() == 0) await_stores_done();
}

__global__ void __launch_bounds__(kMostCopyWarps* kWarp, 1)
    waves_fill_outbox(const __grid_constant__ CopyArgs<OutboxStage> args) {
  await_previous_kernel();
  // A wait on the side stream may stop the exchange meanwhile, so the lanes must not each look.
  if (__any_sync(kAllLanes, args.box.at.stopped())) return;
  copy_rows(args.box, args.plan, [&](int token) { return args.box.takes(token); });
}

__global__ void __launch_bounds__(kMostCopyWarps* kWarp, 1)
    waves_copy_inbox(const __grid_constant__ CopyArgs<InboxCopy> args) {
  __shared__ int summed[kMaxRanks];
  await_previous_kernel();
  const InboxCopy& inbox = args.box;
  if (inbox.at.stopped()) return;
  for (int peer = static_cast<int>(threadIdx.x); peer < inbox.at.shape().ranks;
       peer += static_cast<int>(blockDim.x))
    summed[peer] = inbox.groups_summed_by(peer);
  __syncthreads();
  copy_rows(inbox, args.plan, [&](int row) { return inbox.takes(row, summed); });
}

const Kernel kPlace(waves_place);
const Kernel kList(waves_list);
const Kernel kAnnounce(waves_announce);
const Kernel kAwait(waves_await);
const Kernel kCopySlots(waves_copy_slots);
const Kernel kFillOutbox(waves_fill_outbox);
const Kernel kCopyInbox(waves_copy_inbox);

class KernelWaveSteps final : public WaveSteps {
 public:
  explicit KernelWaveSteps(Device device) : device_(device) {}

  void plan(const WavePlan& plan, const Context& context) override {
    const Queue queue(device_, context);
    kPlace.launch(queue, {queue.sms, kPlanThreads}, plan);
    kList.launch(queue, {std::min(queue.sms, 2 * plan.waves.count), kPlanThreads}, plan);
  }

  void announce_groups(const Endpoint& at, Box box, int groups, const Context& context) override {
    kAnnounce.launch(Queue(device_, context), {}, {at, box, groups});
  }

  void await_outboxes(const Endpoint& at, int groups, const Context& context) override {
    kAwait.launch(Queue(device_, context), {}, {at, kOutbox, groups});
  }

  void copy(const SlotsTransfer& slots, const Context& context) override {
    const Queue queue(device_, context);
    if (slots.parts() > 0) kCopySlots.launch(queue, {queue.sms, kPlanThreads}, slots);
  }

  void copy(const OutboxStage& stage, const Context& context) override { copy(kFillOutbox, stage, context); }
  void copy(const InboxCopy& inbox, const Context& context) override { copy(kCopyInbox, inbox, context); }

  // A stream that joins a capture stays in it to its end, so eager calls have streams of their own.
  void* side_stream(int index, const Context& context) override {
    const OnDevice on(device_);
    std::optional<HighPriorityStream>& stream = streams_.at(is_capturing(context.stream) ? 1 : 0).at(index);
    const RelaxedCaptureMode relaxed;
    return (stream ? *stream : stream.emplace()).get();
  }

  Mark mark(void* stream) override {
    const OnDevice on(device_);
    const auto event = std::make_shared<Event>();
    event->record(stream);
    return event;
  }

  void wait(void* stream, const Mark& mark) override {
    const OnDevice on(device_);
    std::static_pointer_cast<Event>(mark)->block(stream);
  }

 private:
  template <class Copy>
  void copy(const Kernel<CopyArgs<Copy>>& kernel, const Copy& box, const Context& context) const {
    const Queue queue(device_, context);
    const CopyPlan plan(box.shape, true, queue.hopper, kMostCopyWarps,
                        queue.shared_bytes - kStaticSharedBytes);
    // In pairs, so that the SMs that are left can hold a GEMM's clusters.
    const int cluster = queue.hopper && queue.sms % 2 == 0 ? 2 : 1;
    kernel.launch(queue, {queue.sms, plan.warps * kWarp, plan.shared_bytes(), cluster}, {box, plan});
  }

  Device device_;
  std::array<std::array<std::optional<HighPriorityStream>, 2>, 2> streams_;
};

}  // namespace

std::unique_ptr<WaveSteps> make_wave_steps(Device device) {
  return std::make_unique<KernelWaveSteps>(device);
}

}  // namespace tokenyard::gpu
