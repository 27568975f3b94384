// One event orders an exchange's calls. Each eager call waits for it and records it. A graph has a node that
// waits for it before the graph's first call, and a node that records it after its last.
#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "core/cuda/pinned.h"
#include "exchange/backend.h"
#include "exchange/cuda/joint_graphs.h"

namespace tokenyard::gpu {
namespace {

// The latest capture, as far as it has got.
struct Capturing {
  std::uint64_t id;
  void* stream;  // Of its latest call.
  cudaGraphNode_t record;
  std::vector<cudaGraphNode_t> before_record;
};

// How many ends of exchanges this process has open on a device. It is never destroyed.
std::atomic<int>& open_on(Device device) {
  static std::mutex mutex;
  static auto* const counts = new std::map<int, std::atomic<int>>();
  const std::scoped_lock lock(mutex);
  return (*counts)[device.index];
}

class StreamTimeline final : public Timeline {
 public:
  StreamTimeline(Device device, const Windows& windows)
      : device_(device), sms_(sm_count(device)), open_(open_on(device)), joint_(JointGraphs::of(windows)) {
    ++open_;
  }

  ~StreamTimeline() override {
    finish();
    close();
  }

  Report& report() override { return *report_; }
  StopRequest& stop_request() override { return *stop_request_; }

  std::optional<std::uint64_t> capture(const Context& context) override {
    const OnDevice on(device_);
    return Capture::id_of(context.stream);
  }

  void give_to_graph(std::shared_ptr<void> object, const Context& context) override {
    const OnDevice on(device_);
    Capture(context.stream).keep(std::move(object));
  }

  std::optional<int> share_of_sms(int ranks) override { return std::max(sms_ / ranks, 1); }
  bool launches_early() override { return Queue(device_, {}).hopper; }
  // While all the others wait, one rank's kernels must find two free SMs in one of the GPU's clusters.
  int waiting_sms() override {
    constexpr int kSpare = 10;
    const int open = open_;
    return std::min(sms_ / open, (sms_ - kSpare) / std::max(open - 1, 1));
  }

  bool follow(const Context& context) override {
    const OnDevice on(device_);
    const auto id = Capture::id_of(context.stream);
    if (!id) {
      // The host does not see replays, so once there are graphs the last call may have been on any stream.
      if (capturing_ || (stream_ && stream_ != context.stream)) hold(context.stream);
      return false;
    }
    if (capturing_ && capturing_->id == id) {
      if (capturing_->stream != context.stream) latest_captured_.hold(context.stream);
      return false;
    }
    latest_.hold(context.stream, cudaEventWaitExternal);
    const Capture capture(context.stream);
    capturing_ = {*id, context.stream, capture.add_record(latest_.get())};
    if (joint_) joint_->join(capture, *id, capturing_->record);
    return true;
  }

  void mark(const Context& context) override {
    const OnDevice on(device_);
    if (!Capture::id_of(context.stream)) {
      latest_.record(context.stream);
      stream_ = context.stream;
    } else if (capturing_) {
      latest_captured_.record(context.stream);
      capturing_->stream = context.stream;
      capturing_->before_record =
          Capture(context.stream).move_to_end(capturing_->record, capturing_->before_record);
    }
  }

  void drain(const Interrupt& interrupt) override { latest_.wait(interrupt); }

  // Every kernel's wait has a deadline, so this one has too.
  void finish() override {
    const BesideCaptures beside;
    cudaEventSynchronize(latest_.get());
    if (joint_) cudaEventSynchronize(joint_->latest().get());
  }

  void set_between_calls(std::uint32_t& on_device, std::uint32_t value) override {
    try {
      const OnDevice on(device_);
      const BesideCaptures beside;
      const UrgentStream stream;
      hold(stream.get());
      check(TY_DRIVER(cuMemsetD32Async)(reinterpret_cast<CUdeviceptr>(&on_device), value, 1, stream.get()),
            "cuMemsetD32Async");
      latest_.record(stream.get());
      finish();
    } catch (const std::runtime_error&) {
      return;  // CUDA has failed or shut down, so nothing runs.
    }
  }

  void close() override {
    if (!std::exchange(closed_, true)) --open_;
  }

  void copy(void* to, const void* from, std::size_t bytes, const Context& context) override {
    const OnDevice on(device_);
    auto* stream = static_cast<cudaStream_t>(context.stream);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  }

 private:
  void hold(void* stream) const {
    latest_.hold(stream);
    if (joint_ && capturing_) joint_->latest().hold(stream);
  }

  Device device_;
  int sms_;
  std::atomic<int>& open_;
  std::shared_ptr<JointGraphs> joint_;
  bool closed_ = false;
  Pinned<Report> report_;
  Pinned<StopRequest> stop_request_;
  Event latest_;
  std::optional<void*> stream_;  // Of the latest eager call.
  Event latest_captured_;        // It orders calls within a capture.
  std::optional<Capturing> capturing_;
};

}  // namespace

std::unique_ptr<Timeline> make_timeline(Device device, const Windows& windows) {
  const OnDevice on(device);
  load_kernels(device);
  return std::make_unique<StreamTimeline>(device, windows);
}

}  // namespace tokenyard::gpu
