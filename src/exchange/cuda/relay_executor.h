// What the CUDA back end's RelayExecutors share: a high-priority stream for eager calls, and another for
// captured ones. A relay call is queued at once, by the thread that posts it.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "core/cuda/handles.h"
#include "core/cuda/pinned.h"
#include "exchange/internode/executor.h"

namespace tokenyard::gpu {

class StreamExecutor : public internode::RelayExecutor {
 public:
  explicit StreamExecutor(const ExchangeConfig& config)
      : device_(config.device), interrupt_(config.interrupt) {}

  internode::RelayReport& report() final { return *report_; }
  Context fork(const Context& caller, bool capturing) override;
  void post(const internode::Job& job, const Context& own, std::function<void()> relay_call) final;
  void join(const internode::Job& job, const Context& caller) final;
  void synchronize(const Context& own) final;
  void finish() final;

 protected:
  Device device() const { return device_; }

  // What `later` queues next follows what `earlier` has queued so far.
  void order(void* earlier, void* later) const;

 private:
  Device device_;
  const Interrupt& interrupt_;
  Pinned<internode::RelayReport> report_;
  HighPriorityStream eager_, captured_;
  Event ordering_, latest_eager_;
  std::array<std::array<Event, 2UL * kMaxInFlight>, kBoxes> relay_calls_;
};

// As make_relay_executor.
std::unique_ptr<internode::RelayExecutor> make_nvshmem_executor(Bootstrap& bootstrap,
                                                                const ExchangeConfig& config,
                                                                const std::vector<int>& peers,
                                                                std::int64_t most_bytes);

}  // namespace tokenyard::gpu
