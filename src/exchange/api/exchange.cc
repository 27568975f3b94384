#include "tokenyard/exchange.h"

#include <utility>

#include "core/checks.h"
#include "exchange/api/combine_arguments.h"
#include "exchange/api/exchange_impl.h"
#include "exchange/api/jobs.h"
#include "exchange/api/routes.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

template <class Job>
auto run_unsplit(Sequencer& sequencer, Job job, const Context& context) {
  sequencer.require_free_buffer(Job::kBox);
  job.prepare(sequencer, context);
  if (!job.small() || sequencer.communicator().connection().relay)
    return job.finish(sequencer, sequencer.start(job.call, Job::kBox, context), context);
  sequencer.run_small(job.call, Job::kBox, context);
  return job.result(sequencer);
}

DispatchGradients run_return(Sequencer& sequencer, ReturnCall call, const Route& route,
                             const std::optional<Tensor>& out, const Context& context) {
  call.drop = sequencer.config().on_overflow == OnOverflow::kDrop;
  sequencer.require_free_buffer(kInbox);
  DispatchGradients results = allocate_gradients(call, route, context, out);
  sequencer.finish(call, kInbox, sequencer.start(call, kInbox, context), context, [] {});
  return results;
}

// The results are allocated by `finish` or `reserve`, so that they belong to its stream.
template <class Result, class Job>
Pending<Result> run_first_half(const std::shared_ptr<ExchangeImpl>& exchange, Job job,
                               const Context& context) {
  // The pending call keeps the whole exchange alive through this.
  const std::shared_ptr<Sequencer> sequencer(exchange, &exchange->sequencer);
  sequencer->require_free_buffer(Job::kBox);
  const Tensor state = context.allocate({sizeof(CallState)}, DType::kUInt8, sequencer->config().device);
  job.call.at.state = state.as<CallState>();
  const Started started = sequencer->start(job.call, Job::kBox, context);
  const auto pending = std::make_shared<std::optional<Job>>(std::move(job));
  // It needs the communicator's lock.
  const auto prepare = [sequencer, pending, id = sequencer->id()](const Context& later) -> Job& {
    std::optional<Job>& unfinished = *pending;
    if (!unfinished) throw ValueError("This call has already finished.");
    if (id != sequencer->id())
      throw ValueError("This call was started before exclude(), which made it void. Make it again.");
    unfinished->prepare(*sequencer, later);
    return *unfinished;
  };
  const auto capture = sequencer->communicator().timeline().capture(context);
  const auto finish = [sequencer, pending, prepare, state, started, capture](const Context& later) {
    const auto lock = sequencer->communicator().enter(later);
    if (*pending && sequencer->finishes_in_another_graph(capture, later)) {
      // What the first half allocated is not in this graph's pool, and the caller cannot keep it.
      const auto kept = std::make_shared<std::pair<Tensor, Job>>(state, **pending);
      sequencer->communicator().graphs().give_to_graph(kept, later);
    }
    Job finishing = std::move(prepare(later));
    pending->reset();
    return finishing.finish(*sequencer, started, later);
  };
  return Pending<Result>(finish, [sequencer, prepare](const Context& later) -> Result {
    const auto lock = sequencer->communicator().enter(later);
    return prepare(later).reserved();
  });
}

}  // namespace

std::pair<int, int> default_experts(int num_experts, int rank, int size) {
  require_range("num_experts", num_experts, 1, kMaxExperts);
  require_range("size", size, 1, kMaxRanks);
  require_range("rank", rank, 0, size - 1);
  const ExpertPartition partition(num_experts, size);
  return {partition.first(rank), partition.first(rank + 1)};
}

Exchange::Exchange(const RankGroup& group, ExchangeConfig config)
    : impl_(std::make_shared<ExchangeImpl>(group, std::move(config))) {
  impl_->membership.publish(impl_);
}

Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Values& x, const Routing& routing,
                              const std::optional<Tensor>& topk_weights, const DispatchOptions& options,
                              const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  return run_unsplit(
      impl_->sequencer,
      DispatchJob(impl_->sequencer, impl_->communicator.at(), x, routing, topk_weights, options, context),
      context);
}

Tensor Exchange::combine(const Tensor& y, const Route& route, const CombineOptions& options,
                         const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  return run_unsplit(impl_->sequencer, CombineJob(impl_->sequencer, y, route, options, false, context),
                     context);
}

Pending<Dispatched> Exchange::start_dispatch(const Values& x, const Routing& routing,
                                             const std::optional<Tensor>& topk_weights,
                                             const DispatchOptions& options, const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  return run_first_half<Dispatched>(
      impl_,
      DispatchJob(impl_->sequencer, impl_->communicator.at(), x, routing, topk_weights, options, context),
      context);
}

Pending<Tensor> Exchange::start_combine(const Tensor& y, const Route& route, const CombineOptions& options,
                                        const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  return run_first_half<Tensor>(impl_, CombineJob(impl_->sequencer, y, route, options, true, context),
                                context);
}

DispatchGradients Exchange::dispatch_backward(const Tensor& grad_rows,
                                              const std::optional<Tensor>& grad_weights, const Route& route,
                                              const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  require_own_route(impl_->sequencer, route);
  const ReturnCall call =
      make_return(impl_->communicator.at(), config().device, grad_rows, grad_weights, route);
  return run_return(impl_->sequencer, call, route, std::nullopt, context);
}

Pending<DispatchGradients> Exchange::start_dispatch_backward(const Tensor& grad_rows,
                                                             const std::optional<Tensor>& grad_weights,
                                                             const Route& route, const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  ReturnJob job(impl_->sequencer, grad_rows, grad_weights, route);
  job.prepare(impl_->sequencer, context);
  return run_first_half<DispatchGradients>(impl_, std::move(job), context);
}

Combined Exchange::combine_with_values(const Tensor& y, const Tensor& values, const Route& route,
                                       const CombineOptions& options, const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  require_own_route(impl_->sequencer, route);
  const ReturnCall call = make_return(impl_->communicator.at(), config().device, y, values, route, options);
  auto [out, slots] = run_return(impl_->sequencer, call, route, options.out, context);
  count_vote(options.vote, impl_->sequencer);
  return {std::move(out), std::move(slots)};
}

Tensor Exchange::send_to_ranks(const Tensor& x, const Tensor& ranks, std::int64_t capacity,
                               const Context& context) {
  const auto lock = impl_->communicator.enter(context);
  // For this call each rank has one physical expert.
  Endpoint at = impl_->communicator.at();
  at.layout.shape.physical_experts = size();
  at.layout.partition = ExpertPartition(size(), size());
  at.local_experts = 1;
  at.by_id = at.counted = false;
  const DispatchJob job(impl_->sequencer, at, x, ranks, std::nullopt, {.capacity = capacity}, context);
  return run_unsplit(impl_->sequencer, job, context).rows.data;
}

Route Exchange::restore_route(const Tensor& plan, std::int64_t tokens, std::int64_t capacity) const {
  Route route = route_over(impl_->communicator.at(), config().device, plan, tokens, capacity);
  route.exchange = impl_->sequencer.id();
  return route;
}

void Exchange::check(const Context& context) { impl_->communicator.check(context); }
void Exchange::set_status(const Tensor& status) { impl_->communicator.set_status(status); }
Stats Exchange::stats(bool reset, const Context& context) {
  return impl_->communicator.stats(reset, context);
}
void Exchange::exclude(const std::vector<int>& ranks, const Context& context) {
  impl_->membership.exclude(ranks, context);
}
std::vector<int> Exchange::recover(std::optional<double> timeout, const Context& context) {
  return impl_->membership.recover(timeout, context);
}
void Exchange::rebalance(const ExpertsByRank& placement, const WeightMove& move, const Context& context) {
  impl_->membership.rebalance(placement, move, context);
}
void Exchange::close(bool throws) { impl_->close(throws); }
void Exchange::release() { impl_->release(); }
void Exchange::set_sms(std::optional<int> sms) { impl_->communicator.set_sms(sms); }
std::optional<int> Exchange::default_sms() const { return impl_->sequencer.default_sms(); }

int Exchange::rank() const { return impl_->communicator.at().rank; }
int Exchange::setup() const { return impl_->membership.members().setup; }
std::uint64_t Exchange::epoch() const { return impl_->sequencer.id(); }
int Exchange::neighbours() const { return impl_->communicator.at().neighbours; }
int Exchange::size() const { return impl_->communicator.at().shape().ranks; }
const ExchangeConfig& Exchange::config() const { return impl_->communicator.config(); }
std::int64_t Exchange::window_bytes() const { return impl_->communicator.connection().bytes; }
const std::vector<int>& Exchange::hosts() const { return impl_->membership.members().hosts; }
const std::string& Exchange::describe_links() const { return impl_->membership.members().links; }
std::int64_t Exchange::network_bytes() const { return impl_->communicator.network_bytes(); }
const ExpertsByRank& Exchange::placement() const { return impl_->membership.members().placement.by_rank(); }
const std::vector<int>& Exchange::excluded() const {
  return impl_->membership.members().placement.excluded();
}
std::vector<int> Exchange::local_experts() const { return placement()[rank()]; }

}  // namespace tokenyard
