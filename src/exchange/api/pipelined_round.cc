#include "exchange/api/pipelined_round.h"

#include <algorithm>
#include <utility>

#include "exchange/protocol/packet_calls.h"

namespace tokenyard {

WaveSteps& PipelinedRound::wave_steps(ExchangeImpl& exchange) {
  if (exchange.wave_steps) return *exchange.wave_steps;
#ifdef TOKENYARD_CUDA
  if (const Device device = exchange.sequencer.config().device; device.is_cuda())
    return *(exchange.wave_steps = gpu::make_wave_steps(device));
#endif
  return *(exchange.wave_steps = cpu::make_wave_steps(exchange.sequencer.config().interrupt));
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
  if (schedule.copies_boxes) {
    copying_ = side_context(1, schedule.copy_sms);
    plan_.awaited = scratch<AwaitedSum>(x.shape[0] * sequencer.at().shape().places());
  }
  started_ = sequencer.start_forked(dispatch_.call, kOutbox, context, [&](Steps& steps) {
    schedule.copies_boxes ? send_in_stages(steps) : steps.send(dispatch_.call);
  });
}

PipelinedRound::~PipelinedRound() {
  quietly([&] { join(); });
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

// On that stream, with all of this rank's SMs but the copying stream's.
Context PipelinedRound::beside_copies(const Context& on) const {
  const std::optional<int> sms = main_.sms ? main_.sms : schedule_.sms;
  return {on.stream, sms ? std::optional(std::max(*sms - schedule_.copy_sms.value_or(0), 1)) : sms, {}};
}

Context PipelinedRound::beside_send() const {
  Context context = context_;
  if (schedule_.sms) context.sms = *schedule_.sms - schedule_.copy_sms.value_or(0);
  return context;
}

void PipelinedRound::fork(const Context& branch, const Context& from) {
  waves_.wait(branch.stream, waves_.mark(from.stream));
  forked_.push_back(branch.stream);
}

void PipelinedRound::join() {
  for (void* stream : std::exchange(forked_, {})) waves_.wait(main_.stream, waves_.mark(stream));
}

// That stage and those before it have all tokens for this many groups.
int PipelinedRound::groups_in_stage(int stage) const {
  return stage == schedule_.outbox_stages - 1 ? kAllGroups : plan_.waves.bounds[stage + 1];
}

void PipelinedRound::send_in_stages(Steps& steps) {
  DispatchCall& call = dispatch_.call;
  const Endpoint& at = call.at;
  plan_.slots = {scratch<std::byte>(at.shape().ranks * SlotCopies::bytes_of_one(at))};
  call.outbox_copy = scratch<std::byte>(call.tokens * at.layout.row_bytes);
  call.met_groups = groups_in_stage(0);
  DispatchCall to_copy = call;
  to_copy.quantize = quantizing_into(call, call.outbox_copy, static_cast<int>(at.layout.row_bytes));
  to_copy.at.layout.outbox = call.outbox_copy - at.window;
  to_copy.at.layout.experts = plan_.slots.of(at, at.rank) - at.window;
  to_copy.at.layout.records += to_copy.at.layout.experts - at.layout.experts;
  to_copy.chunk.last = false;
  steps.send(to_copy);
  waves_.copy(SlotsTransfer{at, plan_.slots, call.tokens, true}, main_);

  const RowShape bytes(Format::kPlain, DType::kUInt8, outbox_offset(call.shape, kPlanes));
  OutboxStage part{{at, call.tokens, bytes, call.outbox_copy, at.own().outbox(0)}, call.ids};
  for (int stage = 0; stage < schedule_.outbox_stages; ++stage) {
    if (stage == 1) fork(copying_, main_);
    const Context& context = stage == 0 ? main_ : copying_;
    part.begin = std::exchange(part.end, groups_in_stage(stage));
    waves_.copy(part, context);
    waves_.announce_groups(at, kOutbox, part.end, context);
    if (stage > 0) filled_.push_back(waves_.mark(context.stream));
  }
}

const Dispatched& PipelinedRound::receive() {
  Sequencer& sequencer = exchange_.sequencer;
  sequencer.finish_forked(dispatch_.call, kOutbox, started_, context_, [&](Steps& /*steps*/) {
    dispatch_.allocate_counted(sequencer, context_);
    pull_waves();
  });
  return got_ = dispatch_.result(sequencer);
}

void PipelinedRound::pull_waves() {
  const Context first = beside_copies(main_);
  plan_.call = dispatch_.call;
  if (schedule_.copies_boxes) waves_.copy(SlotsTransfer{plan_.call.at, plan_.slots}, first);
  waves_.plan(plan_, first);
  // The route and the weights are complete, so these are like dispatches along it.
  DispatchCall call = dispatch_.call;
  call.plan = false;
  call.row_weights = {};
  const int count = plan_.waves.count;
  call.chunk = plan_.pulls.chunk(0, count);
  steps_on(first)->receive(call);
  fork(side_, main_);
  const auto side_steps = steps_on(side_);
  for (int wave = 1; wave < count; ++wave) {
    if (wave < schedule_.outbox_stages) {
      // So that no kernel waits for one of its own rank.
      waves_.wait(side_.stream, filled_.at(wave - 1));
      waves_.await_outboxes(call.at, groups_in_stage(wave), side_);
    }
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
  InboxCopy inbox{{at, job.call.tokens * at.shape().places(),
                   RowShape(Format::kPlain, y.dtype, at.shape().hidden), at.own().inbox(0, 0)},
                  plan_.awaited};
  if (schedule_.copies_boxes) inbox.to = scratch<std::byte>(inbox.rows * at.layout.row_bytes);

  // On the side stream, so that it opens after the last pull: the two calls share their state.
  const Started started = sequencer.start_forked(job.call, kInbox, side_, [&](Steps& side_steps) {
    run_waves(job.call, side_steps, inbox, run_experts);
  });
  sequencer.finish_forked(job.call, kInbox, started, context_, [&](Steps& steps) {
    CombineCall call = job.call;
    if (schedule_.copies_boxes) {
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
  const bool copies = schedule_.copies_boxes;
  Context for_experts = context_;
  for (int wave = 0; wave < waves.count; ++wave) {
    if (wave > 0) waves_.wait(main_.stream, pulled_[wave - 1]);
    if (schedule_.sms) for_experts.sms = schedule_.expert_sms(wave);
    run_experts(waves.bounds[wave], waves.bounds[wave + 1] - waves.bounds[wave], for_experts);
    const WaveSteps::Mark computed = waves_.mark(main_.stream);
    waves_.wait(side_.stream, computed);
    // This wave's traffic runs beside the next wave's experts.
    if (copies && wave + 1 >= std::max(schedule_.first_late_wave, 2)) {
      // The first also follows the side stream's copies, and combine's `open`.
      if (wave + 1 == std::max(schedule_.first_late_wave, 2)) fork(copying_, side_);
      waves_.wait(copying_.stream, computed);
      waves_.copy(inbox, copying_);
    }
    call.chunk = plan_.sums.chunk(wave, waves.count);
    // After the last wave the experts' SMs are free.
    (call.chunk.last ? *steps_on(beside_copies(side_)) : side_steps).send(call);
    if (!copies) continue;
    waves_.announce_groups(call.at, kInbox, call.chunk.last ? kAllGroups : waves.bounds[wave + 1], side_);
    if (wave > 0 && wave + 1 < schedule_.first_late_wave) waves_.copy(inbox, side_);
  }
}

}  // namespace tokenyard
