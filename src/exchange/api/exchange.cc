#include "tokenyard/exchange.h"

#include <utility>

#include "core/checks.h"
#include "exchange/api/combine_arguments.h"
#include "exchange/api/dispatch_arguments.h"
#include "exchange/api/routes.h"
#include "exchange/runtime/sequencer.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// With no capacity given, a worst case below this is allocated rather than waiting for the counts.
constexpr std::int64_t kWorstCaseBytes = std::int64_t{256} << 20;

// Whether a call on `route`, with rows of this size, is expected to take no more than tens of microseconds.
bool is_small(const Route& route, std::int64_t row_bytes) {
  const std::int64_t rows = route.groups.expected_rows * route.groups.counts.shape[0];
  return route.tokens <= 512 && rows <= 4096 && rows * row_bytes <= std::int64_t{32} << 20;
}

void require_own(const Sequencer& sequencer, const Route& route) {
  if (route.exchange != sequencer.id())
    throw ValueError(
        "route comes from another Exchange, or from before exclude() or rebalance(), but must be one of this "
        "one's present routes.");
}

void count(Vote* vote, const Sequencer& sequencer) {
  if (vote != nullptr) vote->any = vote->own || sequencer.at().report->any_vote;
}

// A job's constructor checks its arguments. `prepare` allocates once, and may fail with no harm done.
class DispatchJob {
 public:
  static constexpr Box kBox = kOutbox;

  DispatchJob(const Sequencer& sequencer, const Endpoint& at, const Values& x, const Routing& routing,
              const std::optional<Tensor>& weights, const DispatchOptions& options, const Context& context)
      : options_(options), weighted_(weights.has_value()) {
    const Device device = sequencer.config().device;
    if (const auto* earlier = std::get_if<Route>(&routing)) require_own(sequencer, *earlier);
    check_dispatch(at, device, x, routing, weights, options);
    const auto* ids = std::get_if<Tensor>(&routing);
    route_ = ids != nullptr ? allocate_route(at, x.data.shape[0], device, context) : std::get<Route>(routing);
    route_.exchange = sequencer.id();
    call = make_dispatch(at, x, ids, weights, options, route_);
    call.drop = sequencer.config().on_overflow == OnOverflow::kDrop;
    if (x.format != Format::kPlain) options_.format = x.format;
    if (options.group_stride) options_.capacity = *options.group_stride * at.groups();
  }

  void prepare(const Sequencer& sequencer, const Context& context) {
    if (got_.rows.data.ndim != 0) return;
    if (call.plan) {
      const std::int64_t max_tokens = options_.max_tokens.value_or(sequencer.config().max_tokens);
      const std::int64_t worst_case = worst_case_rows(call.at, max_tokens, options_.align);
      call.capacity = kMaxRows;
      call.count_on_host = !options_.capacity && worst_case * call.shape.bytes(kData) >= kWorstCaseBytes &&
                           !sequencer.capturing(context);
      if (call.count_on_host) return;
      set_capacity(route_, options_.capacity.value_or(worst_case), max_tokens * sequencer.config().top_k);
    }
    got_ = allocate_rows(call, route_, weighted_, options_, context);
  }

  const Dispatched& reserved() const {
    if (call.count_on_host)
      throw ValueError("reserve() needs to know the number of rows. Give this dispatch a capacity.");
    return got_;
  }

  bool small() const { return !call.count_on_host && is_small(route_, call.shape.bytes(kData)); }
  Dispatched result(const Sequencer& sequencer) {
    count(options_.vote, sequencer);
    return std::move(got_);
  }

  Dispatched finish(Sequencer& sequencer, Started started, const Context& context) {
    sequencer.finish(call, kBox, started, context, [&] {
      if (!call.count_on_host) return;
      sequencer.drain(context);
      const std::int64_t needed = round_up<std::int64_t>(call.at.report->rows_needed, options_.align);
      set_capacity(route_, needed, needed);
      got_ = allocate_rows(call, route_, weighted_, options_, context);
    });
    return result(sequencer);
  }

  DispatchCall call;

 private:
  DispatchOptions options_;
  bool weighted_;
  Route route_;
  Dispatched got_;
};

class CombineJob {
 public:
  static constexpr Box kBox = kInbox;

  CombineJob(const Sequencer& sequencer, const Tensor& y, const Route& route, const CombineOptions& options,
             bool split, const Context& context)
      : route_(route), out_(options.out), vote_(options.vote) {
    require_own(sequencer, route);
    check_combine(sequencer.at(), sequencer.config().device, y, route, options);
    call = make_combine(sequencer.at(), y, route, options);
    call.drop = sequencer.config().on_overflow == OnOverflow::kDrop;
    call.split = split;
    if (split) biases_ = allocate_biases(call, options, context);
  }

  void prepare(const Sequencer& /*sequencer*/, const Context& context) {
    if (result_.ndim == 0) result_ = allocate_out(call, out_, route_, context);
  }

  const Tensor& reserved() const { return result_; }

  bool small() const {
    return is_small(route_, std::int64_t{call.at.shape().hidden} * size_of(call.y.dtype));
  }
  Tensor result(const Sequencer& sequencer) {
    count(vote_, sequencer);
    return std::move(result_);
  }

  Tensor finish(Sequencer& sequencer, Started started, const Context& context) {
    sequencer.finish(call, kBox, started, context, [] {});
    return result(sequencer);
  }

  CombineCall call;

 private:
  Route route_;
  std::optional<Tensor> out_;
  Vote* vote_;
  std::vector<Tensor> biases_;
  Tensor result_;
};

template <class Job>
auto run_unsplit(Sequencer& sequencer, Job job, const Context& context) {
  sequencer.require_free_buffer(Job::kBox);
  job.prepare(sequencer, context);
  if (!job.small() || sequencer.connection().relay)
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
Pending<Result> run_first_half(const std::shared_ptr<Sequencer>& sequencer, Job job, const Context& context) {
  sequencer->require_free_buffer(Job::kBox);
  const Tensor state = context.allocate({sizeof(CallState)}, DType::kUInt8, sequencer->config().device);
  job.call.at.state = state.as<CallState>();
  const Started started = sequencer->start(job.call, Job::kBox, context);
  const auto pending = std::make_shared<std::optional<Job>>(std::move(job));
  // It needs the sequencer's lock.
  const auto prepare = [sequencer, pending, id = sequencer->id()](const Context& later) -> Job& {
    std::optional<Job>& unfinished = *pending;
    if (!unfinished) throw ValueError("This call has already finished.");
    if (id != sequencer->id())
      throw ValueError("This call was started before exclude(), which made it void. Make it again.");
    unfinished->prepare(*sequencer, later);
    return *unfinished;
  };
  const auto capture = sequencer->connection().timeline->capture(context);
  const auto finish = [sequencer, pending, prepare, state, started, capture](const Context& later) {
    const auto lock = sequencer->enter(later);
    if (*pending && sequencer->finishes_in_another_graph(capture, later)) {
      // What the first half allocated is not in this graph's pool, and the caller cannot keep it.
      const auto kept = std::make_shared<std::pair<Tensor, Job>>(state, **pending);
      sequencer->give_to_graph(kept, later);
    }
    Job finishing = std::move(prepare(later));
    pending->reset();
    return finishing.finish(*sequencer, started, later);
  };
  return Pending<Result>(finish, [sequencer, prepare](const Context& later) -> Result {
    const auto lock = sequencer->enter(later);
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
    : sequencer_(std::make_shared<Sequencer>(group, std::move(config))) {}

Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Values& x, const Routing& routing,
                              const std::optional<Tensor>& topk_weights, const DispatchOptions& options,
                              const Context& context) {
  const auto lock = sequencer_->enter(context);
  return run_unsplit(*sequencer_,
                     DispatchJob(*sequencer_, sequencer_->at(), x, routing, topk_weights, options, context),
                     context);
}

Tensor Exchange::combine(const Tensor& y, const Route& route, const CombineOptions& options,
                         const Context& context) {
  const auto lock = sequencer_->enter(context);
  return run_unsplit(*sequencer_, CombineJob(*sequencer_, y, route, options, false, context), context);
}

Pending<Dispatched> Exchange::start_dispatch(const Values& x, const Routing& routing,
                                             const std::optional<Tensor>& topk_weights,
                                             const DispatchOptions& options, const Context& context) {
  const auto lock = sequencer_->enter(context);
  return run_first_half<Dispatched>(
      sequencer_, DispatchJob(*sequencer_, sequencer_->at(), x, routing, topk_weights, options, context),
      context);
}

Pending<Tensor> Exchange::start_combine(const Tensor& y, const Route& route, const CombineOptions& options,
                                        const Context& context) {
  const auto lock = sequencer_->enter(context);
  return run_first_half<Tensor>(sequencer_, CombineJob(*sequencer_, y, route, options, true, context),
                                context);
}

DispatchGradients Exchange::dispatch_backward(const Tensor& grad_rows,
                                              const std::optional<Tensor>& grad_weights, const Route& route,
                                              const Context& context) {
  const auto lock = sequencer_->enter(context);
  require_own(*sequencer_, route);
  const ReturnCall call = make_return(sequencer_->at(), config().device, grad_rows, grad_weights, route);
  return run_return(*sequencer_, call, route, std::nullopt, context);
}

Combined Exchange::combine_with_values(const Tensor& y, const Tensor& values, const Route& route,
                                       const CombineOptions& options, const Context& context) {
  const auto lock = sequencer_->enter(context);
  require_own(*sequencer_, route);
  const ReturnCall call = make_return(sequencer_->at(), config().device, y, values, route, options);
  auto [out, slots] = run_return(*sequencer_, call, route, options.out, context);
  count(options.vote, *sequencer_);
  return {std::move(out), std::move(slots)};
}

Tensor Exchange::send_to_ranks(const Tensor& x, const Tensor& ranks, std::int64_t capacity,
                               const Context& context) {
  const auto lock = sequencer_->enter(context);
  // For this call each rank has one physical expert.
  Endpoint at = sequencer_->at();
  at.layout.shape.physical_experts = size();
  at.layout.partition = ExpertPartition(size(), size());
  at.local_experts = 1;
  at.by_id = at.counted = false;
  const DispatchJob job(*sequencer_, at, x, ranks, std::nullopt, {.capacity = capacity}, context);
  return run_unsplit(*sequencer_, job, context).rows.data;
}

Route Exchange::restore_route(const Tensor& plan, std::int64_t tokens, std::int64_t capacity) const {
  Route route = route_over(sequencer_->at(), config().device, plan, tokens, capacity);
  route.exchange = sequencer_->id();
  return route;
}

void Exchange::check(const Context& context) { sequencer_->check(context); }
void Exchange::set_status(const Tensor& status) { sequencer_->set_status(status); }
Stats Exchange::stats(bool reset, const Context& context) { return sequencer_->stats(reset, context); }
void Exchange::exclude(const std::vector<int>& ranks, const Context& context) {
  sequencer_->exclude(ranks, context);
}
std::vector<int> Exchange::recover(std::optional<double> timeout, const Context& context) {
  return sequencer_->recover(timeout, context);
}
void Exchange::rebalance(const ExpertsByRank& placement, const WeightMove& move, const Context& context) {
  sequencer_->rebalance(placement, move, context);
}
void Exchange::close(bool throws) { sequencer_->close(throws); }
void Exchange::release() { sequencer_->release(); }
void Exchange::set_sms(std::optional<int> sms) { sequencer_->set_sms(sms); }
std::optional<int> Exchange::default_sms() const { return sequencer_->default_sms(); }

int Exchange::rank() const { return sequencer_->at().rank; }
int Exchange::setup() const { return sequencer_->connection().setup; }
std::uint64_t Exchange::epoch() const { return sequencer_->id(); }
int Exchange::neighbours() const { return sequencer_->at().neighbours; }
int Exchange::size() const { return sequencer_->at().shape().ranks; }
const ExchangeConfig& Exchange::config() const { return sequencer_->config(); }
std::int64_t Exchange::window_bytes() const { return sequencer_->connection().bytes; }
const std::vector<int>& Exchange::hosts() const { return sequencer_->connection().hosts; }
const std::string& Exchange::describe_links() const { return sequencer_->connection().links; }
std::int64_t Exchange::network_bytes() const { return sequencer_->network_bytes(); }
const ExpertsByRank& Exchange::placement() const { return sequencer_->connection().placement.by_rank(); }
const std::vector<int>& Exchange::excluded() const { return sequencer_->connection().placement.excluded(); }
std::vector<int> Exchange::local_experts() const { return placement()[rank()]; }

}  // namespace tokenyard
