#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "core/cuda/handles.h"
#include "exchange/backend.h"

namespace tokenyard::gpu {
namespace {

// The id of the capture that a stream is part of, if any.
using Capture = std::optional<unsigned long long>;

// The end of the latest call, either outside a graph or inside one.
struct Mark {
  Event event;
  std::optional<void*> stream;
  Capture capture;
};

// Reports are reused and never freed. Freeing pinned memory waits for the whole device, where a thread's
// kernel may be waiting for this thread on another exchange.
class ReportPool {
 public:
  static Report* take() {
    ReportPool& pool = get();
    const std::scoped_lock lock(pool.mutex_);
    void* memory = nullptr;
    if (pool.free_.empty()) {
      check(cudaHostAlloc(&memory, sizeof(Report), cudaHostAllocMapped | cudaHostAllocPortable),
            "cudaHostAlloc");
    } else {
      memory = pool.free_.back();
      pool.free_.pop_back();
    }
    return new (memory) Report();
  }

  static void give_back(Report* report) {
    const std::scoped_lock lock(get().mutex_);
    get().free_.push_back(report);
  }

 private:
  // Never destroyed, since an Exchange may outlive any static.
  static ReportPool& get() {
    static auto* const pool = new ReportPool();
    return *pool;
  }

  std::mutex mutex_;
  std::vector<Report*> free_;
};

// How many ends of exchanges this process has open on a device. Like the pool, it is never destroyed.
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

  // Every kernel's wait has a deadline, so this one has too.
  ~StreamTimeline() override {
    cudaEventSynchronize(eager_.event.get());
    --open_;
    try {
      drain_graphs();
    } catch (const std::runtime_error&) {
      return;  // CUDA has shut down, so nothing runs.
    }
  }

  Report& report() override { return *report_; }
  bool capturing(const Context& context) override { return capture_of(context).has_value(); }
  std::optional<int> share_of_sms(int ranks) override { return std::max(sms_ / ranks, 1); }
  bool launches_early() override { return Queue(device_, {}).hopper; }
  // While all the others wait, one rank's kernels must find two free SMs in one of the GPU's clusters.
  int waiting_sms() override {
    constexpr int kSpare = 10;
    const int open = open_;
    return std::min(sms_ / open, (sms_ - kSpare) / std::max(open - 1, 1));
  }

  void follow(const Context& context) override {
    const OnDevice on(device_);
    const Capture capture = capture_of(context);
    const Mark& last = capture ? captured_ : eager_;
    if (!last.stream || last.stream == context.stream || last.capture != capture) return;
    last.event.hold(context.stream);
  }

  void mark(const Context& context) override {
    const OnDevice on(device_);
    const Capture capture = capture_of(context);
    Mark& last = capture ? captured_ : eager_;
    last.event.record(context.stream);
    last.stream = context.stream;
    last.capture = capture;
  }

  void drain(const Interrupt& interrupt) override { eager_.event.wait(interrupt); }

  void drain_graphs() override {
    if (!captured_.stream) return;
    const OnDevice on(device_);
    check(cudaDeviceSynchronize(), "Waiting for the exchange's graphs");
  }

  void copy(void* to, const void* from, std::size_t bytes, const Context& context) override {
    const OnDevice on(device_);
    auto* stream = static_cast<cudaStream_t>(context.stream);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  }

 private:
  Capture capture_of(const Context& context) const {
    const OnDevice on(device_);
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(context.stream), &status, &id),
          "cudaStreamGetCaptureInfo");
    return status == cudaStreamCaptureStatusNone ? std::nullopt : Capture(id);
  }

  Device device_;
  int sms_;
  std::atomic<int>& open_;
  std::unique_ptr<Report, decltype(&ReportPool::give_back)> report_{ReportPool::take(),
                                                                    ReportPool::give_back};
  Mark eager_;
  Mark captured_;
};

}  // namespace

std::unique_ptr<Timeline> make_timeline(Device device) {
  const OnDevice on(device);
  load_kernels(device);
  return std::make_unique<StreamTimeline>(device);
}

}  // namespace tokenyard::gpu
