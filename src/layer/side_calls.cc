#include "layer/side_calls.h"

#include <utility>

#include "exchange/api/pipelined_round.h"

namespace tokenyard {

SideCalls::SideCalls(Exchange& exchange, const std::optional<BackwardSchedule>& schedule,
                     const Context& context)
    : schedule_(schedule), context_(context), for_gemms_(context) {
  if (!schedule) return;
  streams_ = &PipelinedRound::streams_of(exchange, context);
  side_ = {streams_->side_stream(0, context), schedule->side_sms ? schedule->side_sms : context.sms,
           [this](Tensor& tensor) { allocate(tensor); }};
}

SideCalls::~SideCalls() {
  PipelinedRound::quietly([&] { join(); });
}

const Context& SideCalls::fork() {
  if (!schedule_) return context_;
  streams_->wait(side_.stream, streams_->mark(context_.stream));
  forked_ = true;
  if (schedule_->expert_sms) for_gemms_.sms = schedule_->expert_sms;
  return side_;
}

void SideCalls::join() {
  if (!std::exchange(forked_, false)) return;
  streams_->wait(context_.stream, streams_->mark(side_.stream));
  for_gemms_.sms = context_.sms;
  kept_.clear();
}

// The memory is ready only in the order of the caller's stream.
void SideCalls::allocate(Tensor& tensor) {
  if (context_.allocator) {
    context_.allocator(tensor);
  } else {
    tensor.owner = context_.allocate({tensor.elements()}, tensor.dtype, tensor.device).owner;
    tensor.data = tensor.owner.get();
  }
  kept_.push_back(tensor);
  fork();
}

}  // namespace tokenyard
