#include "tokenyard/exchange.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/checks.h"
#include "exchange/arguments.h"
#include "exchange/findings.h"
#include "exchange/lockstep.h"
#include "exchange/setup.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// With no capacity given, a worst case below this is allocated rather than waiting for the counts.
constexpr std::int64_t kWorstCaseBytes = std::int64_t{256} << 20;

std::uint64_t next_exchange_id() {
  static std::atomic<std::uint64_t> made{0};
  return ++made;
}

}  // namespace

std::pair<int, int> default_experts(int num_experts, int rank, int size) {
  require_range("num_experts", num_experts, 1, kMaxExperts);
  require_range("size", size, 1, kMaxRanks);
  require_range("rank", rank, 0, size - 1);
  const Placement placement(num_experts, size);
  return {placement.first(rank), placement.first(rank + 1)};
}

class Exchange::Impl {
 public:
  Impl(const RankGroup& group, ExchangeConfig given)
      : config(std::move(given)), connection(set_up(group, config)), findings(connection.at, config) {
    const int neighbours = static_cast<int>(connection.windows.neighbours.size());
    if (neighbours > 1) fair_share = connection.timeline->share_of_sms(neighbours);
  }

  const Endpoint& at() const { return connection.at; }
  std::optional<int> default_sms() const { return config.sms ? config.sms : fair_share; }

  // Serialises calls, and refuses them once the exchange has closed or stopped.
  std::unique_lock<std::mutex> enter(const Context& context) {
    std::unique_lock lock(mutex);
    if (!connection.timeline) throw ValueError("This Exchange is closed.");
    findings.throw_if_stopped();
    require_sms(context.sms);
    return lock;
  }

  void require_own(const Route& route) const {
    if (route.exchange != id)
      throw ValueError("route comes from another Exchange, but must come from this one.");
  }

  // Runs the four steps. `before_receive` may wait for what meet found, and complete `call`.
  template <class Call, class BeforeReceive>
  void run(Call& call, Buffer buffer, const Context& given, BeforeReceive before_receive) {
    findings.warn_of_mistakes();
    const Context context{given.stream, given.sms ? given.sms : default_sms(), {}};
    const auto steps = make_steps(config.device, context, config.interrupt);
    const Lockstep lockstep(connection, config, context);
    connection.timeline->follow(context);
    try {
      lockstep.begin_half();
      if (!at().alone()) steps->open(at(), buffer);
      steps->send(call);
      lockstep.end_half();
      lockstep.begin_half();
      steps->meet(call);
      before_receive();
      steps->receive(call);
      lockstep.end_half();
      connection.timeline->mark(context);
    } catch (...) {
      findings.abandon(std::current_exception());
      connection.timeline->mark(context);
      throw;
    }
    if (!config.device.is_cuda()) findings.throw_if_stopped();
  }

  // Waits on the host for the rows that the running dispatch needs.
  std::int64_t await_count(const Context& context) {
    connection.timeline->mark(context);
    connection.timeline->drain(config.interrupt);
    findings.throw_if_stopped();
    return at().report->rows_needed;
  }

  const std::uint64_t id = next_exchange_id();
  ExchangeConfig config;
  Connection connection;
  Findings findings;
  std::optional<int> fair_share;
  std::mutex mutex;
};

Exchange::Exchange(const RankGroup& group, ExchangeConfig config)
    : impl_(std::make_unique<Impl>(group, std::move(config))) {}

Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Tensor& x, const Tensor& topk_ids,
                              const std::optional<Tensor>& topk_weights, const DispatchOptions& options,
                              const Context& context) {
  const auto lock = impl_->enter(context);
  const Endpoint& at = impl_->at();
  check_tokens(at.shape(), config().device, x, &topk_ids, topk_weights);
  check_options(at, x.shape[0], options);

  const std::int64_t max_tokens = options.max_tokens.value_or(config().max_tokens);
  const std::int64_t worst_case = worst_case_rows(at, max_tokens, options.align);
  Route route = allocate_route(at, x.shape[0], x.device, context);
  route.exchange = impl_->id;
  DispatchCall call = make_dispatch(at, x, &topk_ids, topk_weights, route);
  call.align = static_cast<int>(options.align);
  call.capacity = kMaxRows;
  call.count_on_host = !options.capacity &&
                       worst_case * config().hidden * size_of(x.dtype) >= kWorstCaseBytes &&
                       !impl_->connection.timeline->capturing(context);

  Dispatched got;
  const auto allocate = [&](std::int64_t capacity, std::int64_t expected_total) {
    set_capacity(route, capacity, expected_total);
    got = allocate_rows(call, route, topk_weights.has_value(), context);
  };
  if (!call.count_on_host) allocate(options.capacity.value_or(worst_case), max_tokens * config().top_k);
  impl_->run(call, kOutbox, context, [&] {
    if (!call.count_on_host) return;
    const std::int64_t needed = round_up(impl_->await_count(context), options.align);
    allocate(needed, needed);
  });
  return got;
}

Dispatched Exchange::dispatch(const Tensor& x, const Route& route, const std::optional<Tensor>& topk_weights,
                              const Context& context) {
  const auto lock = impl_->enter(context);
  impl_->require_own(route);
  require_tensor("x", x, config().device,
                 {{"the route's tokens", route.tokens}, {"hidden", config().hidden}});
  check_tokens(impl_->at().shape(), config().device, x, nullptr, topk_weights);
  DispatchCall call = make_dispatch(impl_->at(), x, nullptr, topk_weights, route);
  Dispatched got = allocate_rows(call, route, topk_weights.has_value(), context);
  impl_->run(call, kOutbox, context, [] {});
  return got;
}

Tensor Exchange::combine(const Tensor& y, const Route& route, const CombineOptions& options,
                         const Context& context) {
  const auto lock = impl_->enter(context);
  impl_->require_own(route);
  const Endpoint& at = impl_->at();
  check_results(at.shape(), config().device, y, route, options.weights);
  Tensor out = combine_output(at.shape(), y, route.tokens, options.out, context);
  CombineCall call = make_combine(at, y, route, options.weights, out);
  impl_->run(call, kInbox, context, [] {});
  return out;
}

void Exchange::check(const Context& context) {
  const auto lock = impl_->enter(context);
  Timeline& timeline = *impl_->connection.timeline;
  if (timeline.capturing(context))
    throw ValueError("check() waits for the GPU, so a graph cannot capture it.");
  timeline.follow(context);
  timeline.mark(context);
  timeline.drain(config().interrupt);
  impl_->findings.throw_if_stopped();
  impl_->findings.throw_mistakes();
}

void Exchange::close() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->connection.timeline.reset();
  impl_->connection.windows = {};
}

int Exchange::rank() const { return impl_->at().rank; }
int Exchange::size() const { return impl_->at().shape().ranks; }
const ExchangeConfig& Exchange::config() const { return impl_->config; }
std::int64_t Exchange::window_bytes() const { return impl_->at().layout.bytes; }

std::vector<int> Exchange::local_experts() const {
  std::vector<int> experts(impl_->at().groups());
  std::iota(experts.begin(), experts.end(), impl_->at().layout.placement.first(rank()));
  return experts;
}

void Exchange::set_sms(std::optional<int> sms) {
  require_sms(sms);
  const std::scoped_lock lock(impl_->mutex);
  impl_->config.sms = sms;
}

std::optional<int> Exchange::default_sms() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->default_sms();
}

}  // namespace tokenyard
