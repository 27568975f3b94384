#include "exchange/cuda/relay_executor.h"

#include <stdexcept>

#include "core/cuda/capture.h"
#include "exchange/cuda/relay.h"
#include "exchange/layout/config.h"

namespace tokenyard::gpu {
namespace {

using internode::Job;
using internode::Sizing;

// Each task is a kernel, and NCCL's own lie between them.
class NcclExecutor final : public StreamExecutor {
 public:
  NcclExecutor(Bootstrap& bootstrap, const ExchangeConfig& config, const std::vector<int>& peers)
      : StreamExecutor(config), transport_(make_nccl_transport(bootstrap, report().link, device(), peers)) {}

  Sizing sizing(bool capturing) override { return capturing ? Sizing::kFull : Sizing::kOnHost; }

  void run(internode::Task task, const Job& job, const Context& context,
           const Interrupt& /*interrupt*/) override {
    launch(Queue(device(), context), task, job);
  }
  void run(internode::RowTask task, const Job& job, const Context& context) override {
    launch(Queue(device(), context), task, job);
  }

  void send_recv(const Job& /*job*/, const Transfers& out, const Transfers& in, const Context& own) override {
    transport_->send_recv(out, in, own.stream);
  }

 private:
  std::unique_ptr<Transport> transport_;
};

}  // namespace

void StreamExecutor::order(void* earlier, void* later) const {
  ordering_.record(earlier);
  ordering_.block(later);
}

Context StreamExecutor::fork(const Context& caller, bool capturing) {
  const OnDevice on(device_);
  cudaStream_t stream = (capturing ? captured_ : eager_).get();
  const bool joins_graph = capturing && !is_capturing(stream);
  order(caller.stream, stream);
  // Each replay follows the relay calls of eager calls that are pending then.
  if (joins_graph) latest_eager_.block(stream, cudaEventWaitExternal);
  return {.stream = stream, .sms = caller.sms};
}

void StreamExecutor::post(const Job& job, const Context& own, std::function<void()> relay_call) {
  const OnDevice on(device_);
  relay_call();
  flush(job, own);
  relay_calls_[job.box()][job.staging_slot].record(own.stream);
  if (own.stream == eager_.get()) latest_eager_.record(own.stream);
}

void StreamExecutor::join(const Job& job, const Context& caller) {
  const OnDevice on(device_);
  relay_calls_[job.box()][job.staging_slot].block(caller.stream);
}

void StreamExecutor::synchronize(const Context& own) {
  latest_eager_.record(own.stream);
  latest_eager_.wait(interrupt_);
}

void StreamExecutor::finish() {
  try {
    const OnDevice on(device_);
    const RelaxedCaptureMode relaxed;
    cudaStreamSynchronize(eager_.get());
  } catch (const std::runtime_error&) {
    return;  // CUDA has failed or shut down, so nothing runs.
  }
}

std::unique_ptr<internode::RelayExecutor> make_relay_executor(Bootstrap& bootstrap,
                                                              const ExchangeConfig& config,
                                                              const std::vector<int>& peers,
                                                              std::int64_t most_bytes) {
  const OnDevice on(config.device);
  if (link_of(config) == GpuLink::kNccl) return std::make_unique<NcclExecutor>(bootstrap, config, peers);
  return make_nvshmem_executor(bootstrap, config, peers, most_bytes);
}

}  // namespace tokenyard::gpu
