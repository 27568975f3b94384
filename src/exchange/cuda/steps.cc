// The Steps of the CUDA back end. Each queues its kernels, and returns.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "exchange/protocol/backend.h"

namespace tokenyard::gpu {
namespace {

class KernelSteps final : public Steps {
 public:
  KernelSteps(Device device, const Context& context) : queue_(device, context) {}

  void open(const Endpoint& at, const CallInfo& info) override { gpu::open(queue_, at, info); }
  void stop(const Endpoint& at, const Fault& fault) override { gpu::stop(queue_, at, fault); }
  void send(const DispatchCall& call) override { gpu::send(queue_, call); }
  void meet(const DispatchCall& call) override { gpu::meet(queue_, call); }
  void receive(const DispatchCall& call) override { gpu::receive(queue_, call); }

  void share_weights(const CombineCall& call, WeightPhase part) override {
    gpu::share_weights(queue_, call, part);
  }
  void send(const CombineCall& call) override {
    combine(call, true);
    if (call.chunk.last) copy_biases(queue_, call);
  }
  void meet(const CombineCall& call) override { gpu::meet(queue_, call); }
  void receive(const CombineCall& call) override { combine(call, false); }

  void send(const ReturnCall& call) override { return_and_combine(call, true); }
  void receive(const ReturnCall& call) override { return_and_combine(call, false); }

  bool fused(const DispatchCall& call, int waiting_sms) override { return run_fused(call, waiting_sms); }
  bool fused(const CombineCall& call, int waiting_sms) override { return run_fused(call, waiting_sms); }

 private:
  // Few enough that several exchanges, and another library's collective, can all wait on one GPU at once.
  static constexpr int kMostWaitingBlocks = 32;

  template <class Call>
  bool run_fused(const Call& call, int waiting_sms) const {
    const int blocks = std::min({queue_.sms, waiting_sms, kMostWaitingBlocks});
    const bool enough = blocks >= std::min(queue_.sms, kMostWaitingBlocks / 2);
    return enough && queue_.hopper && gpu::fused(queue_, call, blocks);
  }
  void combine(const CombineCall& call, bool sending) const {
    if (call.format == Format::kFp8) return launch_combine<Format::kFp8>(queue_, call, sending);
    if (call.format == Format::kLogfmt) return launch_combine<Format::kLogfmt>(queue_, call, sending);
    launch_combine<Format::kPlain>(queue_, call, sending);
  }

  void return_and_combine(const ReturnCall& call, bool sending) const {
    launch_returns(queue_, call, sending);
    combine(call, sending);
  }

  Queue queue_;
};

}  // namespace

std::unique_ptr<Steps> make_steps(Device device, const Context& context) {
  return std::make_unique<KernelSteps>(device, context);
}

}  // namespace tokenyard::gpu
