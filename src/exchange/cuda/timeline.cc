// Events order an exchange's calls. Each eager call waits for the latest and records the exchange's own. A
// graph's launcher waits too, and records the graph's. A graph with no launcher has a node that waits for the
// exchange's own before the graph's first call, and a node that records it after its last.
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
#include "exchange/protocol/backend.h"

namespace tokenyard::gpu {
namespace {

// The latest capture, as far as it has got.
struct Capturing {
  std::optional<std::uint64_t> id;
  void* stream = nullptr;            // Of its latest call.
  cudaGraphNode_t record = nullptr;  // If it has event nodes.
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
  explicit StreamTimeline(Device device) : device_(device), sms_(sm_count(device)), open_(open_on(device)) {
    ++open_;
  }

  ~StreamTimeline() override {
    finish();
    close();
  }

  Report& report() override { return *report_; }
  StopRequest& stop_request() override { return *stop_request_; }

  std::optional<std::uint64_t> capture(const Context& context) override {
    return capture_of(device_, context);
  }

  void give_to_graph(std::shared_ptr<void> object, const Context& context) override {
    const OnDevice on(device_);
    Capture(context.stream).keep(std::move(object));
  }

  void add_event_nodes(const Context& context) override {
    const OnDevice on(device_);
    if (latest() != own_) {
      const RelaxedCaptureMode relaxed;
      const HighPriorityStream stream;
      latest()->block(stream.get());
      record_own(stream.get());
    }
    own_->block(context.stream, cudaEventWaitExternal);
    capturing_.record = Capture(context.stream).add_record(own_->get());
    has_event_nodes_ = true;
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
      // The host does not see an event node run, so the last call may have been on any stream.
      if (has_event_nodes_ || (stream_ && stream_ != context.stream)) latest()->block(context.stream);
      return false;
    }
    if (capturing_.id == id) {
      if (capturing_.stream != context.stream) latest_captured_.block(context.stream);
      return false;
    }
    capturing_ = {id, context.stream};
    return true;
  }

  void mark(const Context& context) override {
    const OnDevice on(device_);
    if (!Capture::id_of(context.stream)) {
      record_own(context.stream);
      stream_ = context.stream;
      return;
    }
    latest_captured_.record(context.stream);
    capturing_.stream = context.stream;
    if (capturing_.record == nullptr) return;
    capturing_.before_record =
        Capture(context.stream).move_to_end(capturing_.record, capturing_.before_record);
  }

  void mark_launch(std::shared_ptr<void>& shared, bool first, const Context& context) override {
    if (first) {
      const OnDevice on(device_);
      if (!shared) shared = std::make_shared<Event>();
      std::static_pointer_cast<Event>(shared)->record(context.stream);
    }
    if (has_event_nodes_) return mark(context);
    set_latest(std::static_pointer_cast<Event>(shared));
    stream_ = context.stream;
  }

  void drain(const Interrupt& interrupt) override {
    const OnDevice on(device_);
    latest()->wait(interrupt);
  }

  // Every kernel's wait has a deadline, so this one has too. Any thread may be the one to end an exchange.
  void finish() override {
    try {
      const OnDevice on(device_);
      const RelaxedCaptureMode relaxed;
      cudaEventSynchronize(latest()->get());
    } catch (const std::runtime_error&) {
      return;  // CUDA has failed or shut down, so nothing runs.
    }
  }

  void set_between_calls(std::uint32_t& on_device, std::uint32_t value) override {
    try {
      const OnDevice on(device_);
      const RelaxedCaptureMode relaxed;
      const HighPriorityStream stream;
      latest()->block(stream.get());
      check(TY_DRIVER(cuMemsetD32Async)(reinterpret_cast<CUdeviceptr>(&on_device), value, 1, stream.get()),
            "cuMemsetD32Async");
      record_own(stream.get());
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
  std::shared_ptr<Event> latest() const {
    const std::scoped_lock lock(latest_mutex_);
    return latest_;
  }

  void set_latest(std::shared_ptr<Event> event) {
    const std::scoped_lock lock(latest_mutex_);
    latest_.swap(event);
  }

  void record_own(void* stream) {
    own_->record(stream);
    set_latest(own_);
  }

  Device device_;
  int sms_;
  std::atomic<int>& open_;
  bool closed_ = false;
  Pinned<Report> report_;
  Pinned<StopRequest> stop_request_;
  std::shared_ptr<Event> own_ = std::make_shared<Event>();
  std::shared_ptr<Event> latest_ = own_;
  mutable std::mutex latest_mutex_;  // A graph that is destroyed waits for the latest from another thread.
  std::optional<void*> stream_;      // Of the latest mark outside a capture.
  Event latest_captured_;            // It orders calls within a capture.
  Capturing capturing_;
  bool has_event_nodes_ = false;
};

}  // namespace

std::optional<std::uint64_t> capture_of(Device device, const Context& context) {
  const OnDevice on(device);
  return Capture::id_of(context.stream);
}

std::unique_ptr<Timeline> make_timeline(Device device) {
  const OnDevice on(device);
  load_kernels(device);
  return std::make_unique<StreamTimeline>(device);
}

}  // namespace tokenyard::gpu
