// The RelayExecutor of the CUDA back end: a high-priority stream for eager calls, and another for captured
// ones.
#include <array>

#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "core/cuda/pinned.h"
#include "exchange/cuda/relay.h"
#include "exchange/internode/executor.h"
#include "exchange/layout/config.h"

namespace tokenyard::gpu {
namespace {

using internode::Job;

// A relay call is queued at once, by the thread that posts it.
class StreamExecutor final : public internode::RelayExecutor {
 public:
  StreamExecutor(Bootstrap& bootstrap, const ExchangeConfig& config, const std::vector<int>& peers,
                 std::int64_t most_bytes)
      : device_(config.device),
        interrupt_(config.interrupt),
        over_nccl_(link_of(config) == GpuLink::kNccl),
        transport_(over_nccl_
                       ? make_nccl_transport(bootstrap, report_->link, device_, peers)
                       : make_nvshmem_transport(bootstrap, report_->link, device_, peers, most_bytes)) {}

  internode::RelayReport& report() override { return *report_; }
  bool sizes_on_host(bool capturing) override { return over_nccl_ && !capturing; }

  void run(internode::Task task, const Job& job, const Context& context,
           const Interrupt& /*interrupt*/) override {
    launch(Queue(device_, context), task, job);
  }
  void run(internode::CopyTask task, const Job& job, const Context& context) override {
    launch(Queue(device_, context), task, job);
  }

  Context fork(const Context& caller, bool capturing) override {
    const OnDevice on(device_);
    cudaStream_t stream = (capturing ? captured_ : eager_).get();
    const bool joins_graph = capturing && !is_capturing(stream);
    forked_.record(caller.stream);
    forked_.block(stream);
    // Each replay follows the relay calls of eager calls that are pending then.
    if (joins_graph) latest_eager_.block(stream, cudaEventWaitExternal);
    return {.stream = stream, .sms = caller.sms};
  }

  void post(const Job& job, const Context& own, std::function<void()> relay_call) override {
    const OnDevice on(device_);
    relay_call();
    relay_calls_[job.box()][job.staging_slot].record(own.stream);
    if (own.stream == eager_.get()) latest_eager_.record(own.stream);
  }

  void join(const Job& job, const Context& caller) override {
    const OnDevice on(device_);
    relay_calls_[job.box()][job.staging_slot].block(caller.stream);
  }

  void send_recv(const Transfers& out, const Transfers& in, const Context& own) override {
    transport_->send_recv(out, in, own.stream);
  }

  void synchronize(const Context& own) override {
    latest_eager_.record(own.stream);
    latest_eager_.wait(interrupt_);
  }

  void finish() override {
    const RelaxedCaptureMode relaxed;
    cudaStreamSynchronize(eager_.get());
  }

 private:
  Device device_;
  const Interrupt& interrupt_;
  Pinned<internode::RelayReport> report_;
  HighPriorityStream eager_, captured_;
  Event forked_, latest_eager_;
  std::array<std::array<Event, 2UL * kMaxInFlight>, kBoxes> relay_calls_;
  bool over_nccl_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace

std::unique_ptr<internode::RelayExecutor> make_relay_executor(Bootstrap& bootstrap,
                                                              const ExchangeConfig& config,
                                                              const std::vector<int>& peers,
                                                              std::int64_t most_bytes) {
  const OnDevice on(config.device);
  return std::make_unique<StreamExecutor>(bootstrap, config, peers, most_bytes);
}

}  // namespace tokenyard::gpu
