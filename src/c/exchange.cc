// An exchange's life. Its dispatches and combines are in calls.cc.
#include <exception>
#include <utility>
#include <vector>

#include "c/handles.h"
#include "c/tensors.h"
#include "tokenyard/limits.h"

namespace tokenyard::c {
namespace {

ExpertsByRank to_placement(const ty_exchange_config& config, int ranks) {
  const std::int32_t* next = &required("config->placement", config.placement);
  const std::int32_t* counts = &required("config->placement_counts", config.placement_counts);
  ExpertsByRank placement(ranks);
  for (std::vector<int>& own : placement) {
    const int count = in_range("a count in config->placement_counts", *counts++, 0, kMaxExperts);
    own.assign(next, next + count);
    next += count;
  }
  return placement;
}

ExchangeConfig to_config(const ty_exchange_config& from, int ranks) {
  ExchangeConfig config{.num_experts = from.num_experts,
                        .top_k = from.top_k,
                        .hidden = from.hidden,
                        .max_tokens = from.max_tokens,
                        .device = to_device("config->device", from.device),
                        .timeout = from.timeout,
                        .sms = to_sms("config->sms", from.sms),
                        .invariant = from.invariant != 0,
                        .in_flight = from.in_flight,
                        .on_overflow = to_enum("config->on_overflow", from.on_overflow, OnOverflow::kDrop)};
  if (from.link != TY_AUTO) config.link = to_enum("config->link", from.link, GpuLink::kNvshmem);
  if (from.placement != nullptr || from.placement_counts != nullptr)
    config.placement = to_placement(from, ranks);
  if (from.warn != nullptr)
    config.warn = [from](const std::string& message) { from.warn(from.user, message.c_str()); };
  return config;
}

ty_exchange_attributes attributes_of(const Exchange& exchange) {
  const std::vector<int>& experts = exchange.placement()[exchange.rank()];
  return {.size = sizeof(ty_exchange_attributes),
          .rank = exchange.rank(),
          .num_ranks = exchange.size(),
          .num_local_experts = static_cast<std::int32_t>(experts.size()),
          .num_excluded = static_cast<std::int32_t>(exchange.excluded().size()),
          .local_experts = experts.data(),
          .excluded = exchange.excluded().data(),
          .window_bytes = exchange.window_bytes()};
}

}  // namespace
}  // namespace tokenyard::c

using namespace tokenyard;
using namespace tokenyard::c;

ty_status ty_exchange_create(const ty_rank_group* group, const ty_exchange_config* config,
                             ty_exchange** exchange) {
  clear(exchange);
  return guarded([&] {
    const RankGroup member = group != nullptr ? *group : ty_rank_group{};
    ty_exchange_config given = TY_EXCHANGE_CONFIG_INIT;
    ExchangeConfig checked;
    try {
      given = read("config", &required("config", config), given);
      required("exchange", exchange);
      checked = to_config(given, member.size);
    } catch (const std::invalid_argument&) {
      refuse_set_up(member, given.timeout, std::current_exception());
    }
    *exchange = new ty_exchange(member, std::move(checked));
  });
}

void ty_exchange_destroy(ty_exchange* exchange) {
  // A pending call would otherwise keep it open.
  if (exchange != nullptr) guarded([&] { exchange->close(false); });
  delete exchange;
}

ty_status ty_exchange_get_attributes(const ty_exchange* exchange, ty_exchange_attributes* attributes) {
  return guarded([&] {
    const ty_exchange_attributes known = attributes_of(required("exchange", exchange));
    write_struct("attributes", &required("attributes", attributes), &known, sizeof(known));
  });
}

ty_status ty_exchange_check(ty_exchange* exchange, const ty_context* context) {
  return guarded([&] { required("exchange", exchange).check(to_context(context)); });
}

ty_status ty_exchange_set_status(ty_exchange* exchange, const ty_tensor* status) {
  return guarded([&] { required("exchange", exchange).set_status(to_tensor("status", status)); });
}

ty_status ty_exchange_exclude(ty_exchange* exchange, const int32_t* ranks, int32_t num_ranks,
                              const ty_context* context) {
  return guarded([&] {
    if (in_range("num_ranks", num_ranks, 0, kMaxRanks) > 0) required("ranks", ranks);
    required("exchange", exchange).exclude({ranks, ranks + num_ranks}, to_context(context));
  });
}

ty_status ty_exchange_recover(ty_exchange* exchange, double timeout, const ty_context* context) {
  return guarded([&] {
    required("exchange", exchange)
        .recover(timeout == int{TY_AUTO} ? std::nullopt : std::optional(timeout), to_context(context));
  });
}
