#include <array>

#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "core/cuda/pinned.h"
#include "exchange/cuda/relay.h"
#include "exchange/internode/executor.h"
#include "exchange/layout/config.h"

namespace tokenyard::gpu {
namespace {

using relay::Job;

// A trip is queued at once, by the thread that posts it.
class StreamCourier final : public relay::Courier {
 public:
  StreamCourier(Bootstrap& bootstrap, const ExchangeConfig& config, const std::vector<int>& peers,
                std::int64_t most_bytes)
      : device_(config.device),
        interrupt_(config.interrupt),
        over_nccl_(link_of(config) == GpuLink::kNccl),
        carrier_(over_nccl_ ? make_nccl_carrier(bootstrap, ledger_->link, device_, peers)
                            : make_nvshmem_carrier(bootstrap, ledger_->link, device_, peers, most_bytes)) {}

  relay::Ledger& ledger() override { return *ledger_; }
  bool sizes_on_host(bool capturing) override { return over_nccl_ && !capturing; }

  void run(relay::Chore chore, const Job& job, const Context& context,
           const Interrupt& /*interrupt*/) override {
    launch(Queue(device_, context), chore, job);
  }
  void run(relay::Move move, const Job& job, const Context& context) override {
    launch(Queue(device_, context), move, job);
  }

  Context fork(const Context& caller, bool capturing) override {
    const OnDevice on(device_);
    cudaStream_t stream = (capturing ? captured_ : eager_).get();
    const bool joins_graph = capturing && !is_capturing(stream);
    forked_.record(caller.stream);
    forked_.hold(stream);
    // Each replay follows the trips of eager calls that are pending then.
    if (joins_graph) latest_eager_.hold(stream, cudaEventWaitExternal);
    return {.stream = stream, .sms = caller.sms};
  }

  void post(const Job& job, const Context& own, std::function<void()> trip) override {
    const OnDevice on(device_);
    trip();
    trips_[job.box()][job.berth].record(own.stream);
    if (own.stream == eager_.get()) latest_eager_.record(own.stream);
  }

  void join(const Job& job, const Context& caller) override {
    const OnDevice on(device_);
    trips_[job.box()][job.berth].hold(caller.stream);
  }

  void transfer(const Shipments& out, const Shipments& in, const Context& own) override {
    carrier_->transfer(out, in, own.stream);
  }

  void settle(const Context& own) override {
    latest_eager_.record(own.stream);
    latest_eager_.wait(interrupt_);
  }

  void finish() override {
    const BesideCaptures beside;
    cudaStreamSynchronize(eager_.get());
  }

 private:
  Device device_;
  const Interrupt& interrupt_;
  Pinned<relay::Ledger> ledger_;
  UrgentStream eager_, captured_;
  Event forked_, latest_eager_;
  std::array<std::array<Event, 2UL * kMaxInFlight>, kBoxes> trips_;
  bool over_nccl_;
  std::unique_ptr<Carrier> carrier_;
};

}  // namespace

std::unique_ptr<relay::Courier> make_courier(Bootstrap& bootstrap, const ExchangeConfig& config,
                                             const std::vector<int>& peers, std::int64_t most_bytes) {
  const OnDevice on(config.device);
  return std::make_unique<StreamCourier>(bootstrap, config, peers, most_bytes);
}

}  // namespace tokenyard::gpu
