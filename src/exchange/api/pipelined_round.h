// A dispatch and its combine with the experts between them, wave by wave: see pipeline/waves.h. It holds the
// exchange's lock, and its three steps are its constructor, `receive` and `combine`.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "exchange/api/exchange_impl.h"
#include "exchange/api/jobs.h"
#include "exchange/pipeline/schedule.h"

namespace tokenyard {

class PipelinedRound {
 public:
  // Queues the experts of `count` groups from `first`.
  using RunExperts = std::function<void(int first, int count, const Context& context)>;

  // `problem`, with what the exchange knows of it.
  static PipelineProblem complete(const Exchange& exchange, PipelineProblem problem);

  // For a caller that makes ordinary calls on side stream 0 of this context.
  static WaveSteps& streams_of(Exchange& exchange, const Context& context);

  // For destructors.
  template <class Join>
  static void quietly(Join join) {
    try {
      join();
    } catch (const std::runtime_error&) {
      return;  // CUDA has failed, so nothing runs.
    }
  }

  // For a round with no waves. If it is being captured and would wait for a link, `work` goes on the side
  // stream, which the context's joins when the result is destroyed. In an eager call the host's time counts.
  using SideWork = std::function<void(const Context& side, int neighbours)>;
  static std::shared_ptr<void> beside_link(Exchange& exchange, const Context& context, const SideWork& work);

  // Sends the tokens.
  PipelinedRound(Exchange& exchange, const Schedule& schedule, const Tensor& x, const Tensor& topk_ids,
                 const Tensor& topk_weights, const DispatchOptions& options, const Context& context);
  PipelinedRound(const PipelinedRound&) = delete;
  PipelinedRound& operator=(const PipelinedRound&) = delete;
  ~PipelinedRound();

  // For what the caller queues before `receive`. It leaves out the SMs that are still sending.
  Context beside_send() const;

  // The route and the weights are ready in stream order. A wave's rows are ready only for its experts.
  const Dispatched& receive();

  // `run_experts` fills `y`.
  Tensor combine(const Tensor& y, const CombineOptions& options, const RunExperts& run_experts);

 private:
  static WaveSteps& wave_steps(ExchangeImpl& exchange);

  template <class T>
  T* scratch(std::int64_t count);
  WaveList new_list();
  Context side_context(int index, std::optional<int> sms);
  Context beside_copies(const Context& on) const;
  std::unique_ptr<Steps> steps_on(const Context& context) const;
  void fork(const Context& branch, const Context& from);
  void join();
  int groups_in_stage(int stage) const;

  void send_in_stages(Steps& steps);
  void pull_waves();
  void run_waves(CombineCall call, Steps& side_steps, const InboxCopy& inbox, const RunExperts& run_experts);

  ExchangeImpl& exchange_;
  Communicator::Lock lock_;
  const Schedule& schedule_;
  const Context& context_;
  WaveSteps& waves_;
  DispatchJob dispatch_;
  WavePlan plan_;
  Context main_, side_, copying_;
  Started started_;
  Dispatched got_;
  std::vector<WaveSteps::Mark> filled_;  // For each stage of the outbox after the first.
  std::vector<WaveSteps::Mark> pulled_;  // For each wave after the first.

  // The allocator knows only the main stream, so all that the others use lives until they have joined it.
  std::vector<void*> forked_;
  std::vector<Tensor> kept_;
};

}  // namespace tokenyard
