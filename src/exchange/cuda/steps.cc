#include "exchange/backend.h"
#include "exchange/cuda/kernels.h"

namespace tokenyard::gpu {
namespace {

class KernelSteps final : public Steps {
 public:
  KernelSteps(Device device, const Context& context) : queue_(device, context) {}

  void open(const Endpoint& at, Buffer buffer) override { gpu::open(queue_, at, buffer); }
  void send(const DispatchCall& call) override { gpu::send(queue_, call); }
  void meet(const DispatchCall& call) override { gpu::meet(queue_, call); }
  void receive(const DispatchCall& call) override { gpu::receive(queue_, call); }

  void send(const CombineCall& call) override {
    if (call.at.shape().places() > 0) gpu::send(queue_, call);
  }
  void meet(const CombineCall& call) override {
    if (!call.at.alone()) gpu::meet(queue_, call);
  }
  void receive(const CombineCall& call) override { gpu::receive(queue_, call); }

 private:
  Queue queue_;
};

}  // namespace

std::unique_ptr<Steps> make_steps(Device device, const Context& context) {
  return std::make_unique<KernelSteps>(device, context);
}

}  // namespace tokenyard::gpu
