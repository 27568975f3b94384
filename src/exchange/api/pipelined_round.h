// A dispatch and its combine with the experts between them, wave by wave: see pipeline/waves.h. It holds the
// exchange's lock, and its three steps are its constructor, `receive` and `combine`.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "exchange/api/exchange_impl.h"
#include "exchange/api/jobs.h"
#include "exchange/pipeline/schedule.h"

namespace tokenyard {

class PipelinedRound {
 public:
  // Queues the experts of `count` groups from `first`.
  using RunExperts = std::function<void(int first, int count)>;

  // Fills in what the exchange knows of `problem`, and schedules it.
  static std::optional<Schedule> schedule(const Exchange& exchange, PipelineProblem problem);

  // Sends the tokens.
  PipelinedRound(Exchange& exchange, const Schedule& schedule, const Tensor& x, const Tensor& topk_ids,
                 const Tensor& topk_weights, const DispatchOptions& options, const Context& context);
  PipelinedRound(const PipelinedRound&) = delete;
  PipelinedRound& operator=(const PipelinedRound&) = delete;
  ~PipelinedRound();

  // The route and the weights are ready in stream order. A wave's rows are ready only for its experts.
  const Dispatched& receive();

  // `run_experts` fills `y`.
  Tensor combine(const Tensor& y, const CombineOptions& options, const RunExperts& run_experts);

 private:
  template <class T>
  T* scratch(std::int64_t count);
  WaveList new_list();
  Context side_context(int index, std::optional<int> sms);
  std::unique_ptr<Steps> steps_on(const Context& context) const;
  void join();

  void pull_waves(Steps& steps);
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
  std::vector<WaveSteps::Mark> pulled_;  // For each wave after the first.

  // The allocator knows only the main stream, so all that the others use lives until they have joined it.
  std::vector<void*> forked_;
  std::vector<Tensor> kept_;
};

}  // namespace tokenyard
