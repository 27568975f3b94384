#include <algorithm>
#include <memory>
#include <new>

#include "core/cuda/runtime.h"
#include "exchange/backend.h"

namespace tokenyard::gpu {
namespace {

// The id of the capture that a stream is part of, if any.
using Capture = std::optional<unsigned long long>;

// The end of the latest call, either outside a graph or inside one.
struct Mark {
  Mark() {
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "cudaEventCreate");
    event.reset(made);
  }

  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event{nullptr, cudaEventDestroy};
  std::optional<void*> stream;
  Capture capture;
};

class StreamTimeline final : public Timeline {
 public:
  explicit StreamTimeline(Device device) : device_(device) {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(Report), cudaHostAllocMapped | cudaHostAllocPortable),
          "cudaHostAlloc");
    report_.reset(new (memory) Report());
  }

  // Every kernel's wait has a deadline, so this one has too.
  ~StreamTimeline() override {
    cudaEventSynchronize(eager_.event.get());
    if (!captured_.stream) return;
    // A replay may be running on any stream.
    try {
      const OnDevice on(device_);
      cudaDeviceSynchronize();
    } catch (
        const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, so nothing runs.
    }
  }

  Report& report() override { return *report_; }
  bool capturing(const Context& context) override { return capture_of(context).has_value(); }
  std::optional<int> share_of_sms(int ranks) override { return std::max(sm_count(device_) / ranks, 1); }

  void follow(const Context& context) override {
    const OnDevice on(device_);
    const Capture capture = capture_of(context);
    const Mark& last = capture ? captured_ : eager_;
    if (!last.stream || last.stream == context.stream || last.capture != capture) return;
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(context.stream), last.event.get()),
          "cudaStreamWaitEvent");
  }

  void mark(const Context& context) override {
    const OnDevice on(device_);
    const Capture capture = capture_of(context);
    Mark& last = capture ? captured_ : eager_;
    check(cudaEventRecord(last.event.get(), static_cast<cudaStream_t>(context.stream)), "cudaEventRecord");
    last.stream = context.stream;
    last.capture = capture;
  }

  void drain(const Interrupt& interrupt) override {
    for (Waiter waiter(interrupt);; waiter.pause()) {
      const cudaError_t status = cudaEventQuery(eager_.event.get());
      if (status != cudaErrorNotReady) return check(status, "Waiting for the exchange's kernels");
    }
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
  std::unique_ptr<Report, decltype(&cudaFreeHost)> report_{nullptr, cudaFreeHost};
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
