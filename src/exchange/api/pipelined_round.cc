#include "exchange/api/pipelined_round.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tokenyard {
namespace {

WaveSteps& wave_steps(ExchangeImpl& exchange) {
  if (exchange.wave_steps) return *exchange.wave_steps;
#ifdef TOKENYARD_CUDA
  if (const Device device = exchange.sequencer.config().device; device.is_cuda())
    return *(exchange.wave_steps = gpu::make_wave_steps(device));
#endif
  return *(exchange.wave_steps = cpu::make_wave_steps());
}

Link link_of(const Communicator& communicator) {
  const Windows& windows = communicator.connection().windows;
  // Processes take turns on a GPU, so nothing of theirs overlaps.
  if (!communicator.config().device.is_cuda() || windows.processes_on_device > 1) return Link::kNone;
  if (windows.memory == WindowMemory::kHost) return Link::kHostMemory;
  return communicator.at().neighbours > 1 ? Link::kNone : Link::kPeerMemory;
}

}  // namespace

std::optional<Schedule> PipelinedRound::schedule(const Exchange& exchange, PipelineProblem problem) {
  Communicator& communicator = exchange.impl_->communicator;
  const auto lock = communicator.lock_open();
  const Endpoint& at = communicator.at();
  problem.shape = at.shape();
  problem.groups = at.groups();
  problem.link = link_of(communicator);
  problem.neighbours = at.neighbours;
  problem.waves = chosen_waves();
  return schedule_pipeline(problem);
}

PipelinedRound::PipelinedRound(Exchange& exchange, const Schedule& schedule, const Tensor& x,
                               const Tensor& topk_ids, const Tensor& topk_weights,
                               const DispatchOptions& options, const Context& context)
    : exchange_(*exchange.impl_),
      lock_(exchange_.communicator.enter(context)),
      schedule_(schedule),
      context_(context),
      waves_(wave_steps(exchange_)),
      dispatch_(exchange_.sequencer, exchange_.communicator.at(), x, topk_ids, topk_weights, options,
                context),
      main_{context.stream, context.sms ? context.sms : exchange_.sequencer.chosen_sms(), {}},
      side_(side_context(0, schedule.side_sms)) {
  Sequencer& sequencer = exchange_.sequencer;
  for (const Box box : {kOutbox, kInbox}) sequencer.require_free_buffer(box);
  dispatch_.prepare(sequencer, context);
  plan_ = {.waves = schedule.waves, .pulls = new_list(), .sums = new_list()};
  if (schedule.copies_inbox) {
    copying_ = side_context(1, schedule.copy_sms);
    plan_.awaited = scratch<AwaitedSum>(x.shape[0] * sequencer.at().shape().places());
  }
  started_ = sequencer.start_forked(dispatch_.call, kOutbox, context,
                                    [&](Steps& steps) { steps.send(dispatch_.call); });
}

PipelinedRound::~PipelinedRound() {
  try {
    join();
  } catch (const std::runtime_error&) {
    return;  // CUDA has failed, so nothing runs.
  }
}

template <class T>
T* PipelinedRound::scratch(std::int64_t count) {
  const std::int64_t bytes = count * std::int64_t{sizeof(T)};
  return kept_.emplace_back(context_.allocate({bytes}, DType::kUInt8, exchange_.sequencer.config().device))
      .template as<T>();
}

WaveList PipelinedRound::new_list() {
  const Shape& shape = exchange_.communicator.at().shape();
  const std::int64_t most = std::int64_t{shape.ranks} * shape.max_tokens;
  return {scratch<std::uint8_t>(most), scratch<RecvToken>(most), scratch<std::int32_t>(kMaxWaves + 1)};
}

Context PipelinedRound::side_context(int index, std::optional<int> sms) {
  return {waves_.side_stream(index, context_), sms ? sms : main_.sms, {}};
}

std::unique_ptr<Steps> PipelinedRound::steps_on(const Context& context) const {
  const ExchangeConfig& config = exchange_.sequencer.config();
  return make_steps(config.device, context, config.interrupt);
}

void PipelinedRound::join() {
  for (void* stream : std::exchange(forked_, {})) waves_.wait(main_.stream, waves_.mark(stream));
}

const Dispatched& PipelinedRound::receive() {
  Sequencer& sequencer = exchange_.sequencer;
  sequencer.finish_forked(dispatch_.call, kOutbox, started_, context_, [&](Steps& steps) {
    dispatch_.allocate_counted(sequencer, context_);
    pull_waves(steps);
  });
  return got_ = dispatch_.result(sequencer);
}

void PipelinedRound::pull_waves(Steps& steps) {
  plan_.call = dispatch_.call;
  waves_.plan(plan_, main_);
  // The route and the weights are complete, so these are like dispatches along it.
  DispatchCall call = dispatch_.call;
  call.plan = false;
  call.row_weights = {};
  const int count = plan_.waves.count;
  call.chunk = plan_.pulls.chunk(0, count);
  steps.receive(call);
  waves_.wait(side_.stream, waves_.mark(main_.stream));
  forked_.push_back(side_.stream);
  const auto side_steps = steps_on(side_);
  for (int wave = 1; wave < count; ++wave) {
    call.chunk = plan_.pulls.chunk(wave, count);
    side_steps->receive(call);
    pulled_.push_back(waves_.mark(side_.stream));
  }
}

Tensor PipelinedRound::combine(const Tensor& y, const CombineOptions& options,
                               const RunExperts& run_experts) {
  Sequencer& sequencer = exchange_.sequencer;
  kept_.push_back(y);
  CombineJob job(sequencer, y, got_.route, options, false, context_);
  job.prepare(sequencer, context_);
  const Endpoint& at = job.call.at;
  InboxCopy inbox{.at = at,
                  .awaited = plan_.awaited,
                  .rows = job.call.tokens * at.shape().places(),
                  .shape = RowShape(Format::kPlain, y.dtype, at.shape().hidden)};
  if (inbox.awaited != nullptr) inbox.to = scratch<std::byte>(inbox.rows * at.layout.row_bytes);

  // On the side stream, so that it opens after the last pull: the two calls share their state.
  const Started started = sequencer.start_forked(job.call, kInbox, side_, [&](Steps& side_steps) {
    run_waves(job.call, side_steps, inbox, run_experts);
  });
  sequencer.finish_forked(job.call, kInbox, started, context_, [&](Steps& steps) {
    CombineCall call = job.call;
    if (inbox.awaited != nullptr) {
      join();
      inbox.met = true;
      waves_.copy(inbox, main_);
      call.at.layout.inbox = inbox.to - at.window;
    }
    steps.receive(call);
  });
  return job.result(sequencer);
}

void PipelinedRound::run_waves(CombineCall call, Steps& side_steps, const InboxCopy& inbox,
                               const RunExperts& run_experts) {
  const Waves& waves = plan_.waves;
  const bool copies = inbox.awaited != nullptr;
  if (copies) {
    waves_.wait(copying_.stream, waves_.mark(side_.stream));
    forked_.push_back(copying_.stream);
  }
  for (int wave = 0; wave < waves.count; ++wave) {
    if (wave > 0) waves_.wait(main_.stream, pulled_[wave - 1]);
    run_experts(waves.bounds[wave], waves.bounds[wave + 1] - waves.bounds[wave]);
    const WaveSteps::Mark computed = waves_.mark(main_.stream);
    waves_.wait(side_.stream, computed);
    call.chunk = plan_.sums.chunk(wave, waves.count);
    if (call.chunk.last) {
      // The experts' SMs are free by now.
      const auto last_sms = main_.sms
                                ? std::optional(std::max(*main_.sms - schedule_.copy_sms.value_or(0), 1))
                                : schedule_.expert_sms;
      steps_on({side_.stream, last_sms, {}})->send(call);
    } else {
      side_steps.send(call);
      if (copies) waves_.announce_summed(call.at, waves.bounds[wave + 1], side_);
    }
    if (!copies || wave == 0) continue;
    waves_.wait(copying_.stream, computed);
    waves_.copy(inbox, copying_);
  }
}

}  // namespace tokenyard
