// A job is one dispatch or combine on the host, from its arguments to its results. DispatchJob and CombineJob
// have the same members, so that exchange.cc can run either as one call or in two halves:
//
//   constructor   checks the arguments, and makes the `call` that the back ends take
//   prepare       allocates the results, once. If it fails, nothing has been sent or lost
//   reserved      the results before they are filled
//   small         whether to try the fused kernel
//   finish        runs the second half, and returns the `result`
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "exchange/api/combine_arguments.h"
#include "exchange/api/dispatch_arguments.h"
#include "exchange/api/routes.h"
#include "exchange/runtime/sequencer.h"
#include "tokenyard/limits.h"

namespace tokenyard {

// With no capacity given, a worst case below this is allocated rather than waiting for the counts.
inline constexpr std::int64_t kWorstCaseBytes = std::int64_t{256} << 20;

// Whether a call on `route`, with rows of this size, is expected to take no more than tens of microseconds.
inline bool is_small(const Route& route, std::int64_t row_bytes) {
  const std::int64_t rows = route.groups.expected_rows * route.groups.counts.shape[0];
  return route.tokens <= 512 && rows <= 4096 && rows * row_bytes <= std::int64_t{32} << 20;
}

inline void require_own_route(const Sequencer& sequencer, const Route& route) {
  if (route.exchange != sequencer.id())
    throw ValueError(
        "route comes from another Exchange, or from before exclude() or rebalance(), but must be one of this "
        "one's present routes.");
}

inline void count_vote(Vote* vote, const Sequencer& sequencer) {
  if (vote != nullptr) vote->any = vote->own || sequencer.at().report->any_vote;
}

class DispatchJob {
 public:
  static constexpr Box kBox = kOutbox;

  DispatchJob(const Sequencer& sequencer, const Endpoint& at, const Values& x, const Routing& routing,
              const std::optional<Tensor>& weights, const DispatchOptions& options, const Context& context)
      : options_(options), weighted_(weights.has_value()) {
    const Device device = sequencer.config().device;
    if (const auto* earlier = std::get_if<Route>(&routing)) require_own_route(sequencer, *earlier);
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
                           !sequencer.communicator().capturing(context);
      if (call.count_on_host) return;
      set_capacity(route_, options_.capacity.value_or(worst_case), max_tokens * sequencer.config().top_k,
                   sequencer.config().invariant);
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
    count_vote(options_.vote, sequencer);
    return std::move(got_);
  }

  // After `meet`: allocates the results, if `prepare` could not.
  void allocate_counted(const Sequencer& sequencer, const Context& context) {
    if (!call.count_on_host) return;
    sequencer.communicator().drain(context);
    const std::int64_t needed = round_up<std::int64_t>(call.at.report->rows_needed, options_.align);
    set_capacity(route_, needed, needed, sequencer.config().invariant);
    got_ = allocate_rows(call, route_, weighted_, options_, context);
  }

  Dispatched finish(Sequencer& sequencer, Started started, const Context& context) {
    sequencer.finish(call, kBox, started, context, [&] { allocate_counted(sequencer, context); });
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
    require_own_route(sequencer, route);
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
    count_vote(vote_, sequencer);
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

// dispatch_backward in two halves.
class ReturnJob {
 public:
  static constexpr Box kBox = kInbox;

  ReturnJob(const Sequencer& sequencer, Tensor rows, std::optional<Tensor> values, Route route)
      : rows_(std::move(rows)), values_(std::move(values)), route_(std::move(route)) {
    require_own_route(sequencer, route_);
    call = make_return(sequencer.at(), sequencer.config().device, rows_, values_, route_);
    call.drop = sequencer.config().on_overflow == OnOverflow::kDrop;
  }

  void prepare(const Sequencer& /*sequencer*/, const Context& context) {
    if (results_.x.ndim == 0) results_ = allocate_gradients(call, route_, context);
  }

  const DispatchGradients& reserved() const { return results_; }

  DispatchGradients finish(Sequencer& sequencer, Started started, const Context& context) {
    sequencer.finish(call, kBox, started, context, [] {});
    return std::move(results_);
  }

  ReturnCall call;

 private:
  Tensor rows_;
  std::optional<Tensor> values_;
  Route route_;
  DispatchGradients results_;
};

}  // namespace tokenyard
