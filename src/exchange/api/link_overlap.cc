// The parts of PipelinedRound that depend on the link: whether a round has waves, and what one without them
// does while it waits.
#include "exchange/api/pipelined_round.h"

namespace tokenyard {
namespace {

Link link_of(const Communicator& communicator) {
  const Windows& windows = communicator.connection().windows;
  // Processes take turns on a GPU, so nothing of theirs overlaps.
  if (!communicator.config().device.is_cuda() || windows.processes_on_device > 1) return Link::kNone;
  if (windows.memory == WindowMemory::kHost) return Link::kHostMemory;
  const Endpoint& at = communicator.at();
  return at.neighbours > 1 || at.shape().ranks == 1 ? Link::kNone : Link::kPeerMemory;
}

}  // namespace

PipelineProblem PipelinedRound::complete(const Exchange& exchange, PipelineProblem problem) {
  Communicator& communicator = exchange.impl_->communicator;
  const auto lock = communicator.lock_open();
  const Endpoint& at = communicator.at();
  problem.shape = at.shape();
  problem.groups = at.groups();
  problem.link = link_of(communicator);
  problem.neighbours = at.neighbours;
  problem.waves = chosen_waves();
  return problem;
}

WaveSteps& PipelinedRound::streams_of(Exchange& exchange, const Context& context) {
  const auto lock = exchange.impl_->communicator.lock_open();
  WaveSteps& waves = wave_steps(*exchange.impl_);
  if (void* side = waves.side_stream(0, context)) exchange.impl_->sequencer.set_side_stream(side);
  return waves;
}

std::shared_ptr<void> PipelinedRound::beside_link(Exchange& exchange, const Context& context,
                                                  const SideWork& work) {
  Communicator& communicator = exchange.impl_->communicator;
  const auto lock = communicator.lock_open();
  if (link_of(communicator) == Link::kNone || !communicator.capturing(context)) return nullptr;
  WaveSteps& waves = wave_steps(*exchange.impl_);
  const Context side{waves.side_stream(0, context), context.sms, {}};
  waves.wait(side.stream, waves.mark(context.stream));
  work(side, communicator.at().neighbours);
  return {nullptr, [&waves, stream = context.stream, done = waves.mark(side.stream)](void* /*null*/) {
            quietly([&] { waves.wait(stream, done); });
          }};
}

}  // namespace tokenyard
