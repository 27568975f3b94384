// Dispatch and combine, as one call or in two halves.
#include <memory>
#include <variant>

#include "c/handles.h"
#include "c/tensors.h"

using namespace tokenyard;
using namespace tokenyard::c;

struct ty_route {
  explicit ty_route(const Route& made)
      : route(made),
        starts(made.groups.starts),
        counts(made.groups.counts),
        rows_needed(made.rows_needed),
        groups{sizeof(ty_groups), starts.view(), counts.view(), made.groups.expected_rows} {}

  Route route;
  HeldValues starts, counts, rows_needed;
  ty_groups groups;
};

struct ty_pending {
  std::variant<Pending<Dispatched>, Pending<Tensor>> call;
};

namespace {

// `call` is Exchange::dispatch or its first half.
template <class Call>
auto dispatch_with(Call call, ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                   const ty_tensor* topk_weights, const ty_dispatch_options* given,
                   const ty_context* context) {
  const ty_dispatch_options from = read("options", given, TY_DISPATCH_OPTIONS_INIT);
  if (from.route != nullptr && topk_ids != nullptr)
    throw ValueError("options->route is set, so topk_ids must be null.");
  const Routing routing =
      from.route != nullptr ? Routing(from.route->route) : to_tensor("topk_ids", topk_ids);
  const DispatchOptions options{.align = from.align,
                                .max_tokens = unless_auto(from.max_tokens),
                                .capacity = unless_auto(from.capacity),
                                .format = to_format("options->format", from.format),
                                .round_scale = from.round_scale != 0,
                                .column_scales = from.column_scales != 0,
                                .group_stride = unless_auto(from.group_stride)};
  return (required("exchange", exchange).*call)(
      to_values("x", x), routing, to_optional("topk_weights", topk_weights), options, to_context(context));
}

template <class Call>
auto combine_with(Call call, ty_exchange* exchange, const ty_tensor* y, const ty_route* route,
                  const ty_combine_options* given, const ty_context* context, const ty_tensor* out) {
  const ty_combine_options from = read("options", given, TY_COMBINE_OPTIONS_INIT);
  CombineOptions options{.weights = to_optional("options->weights", from.weights),
                         .out = to_tensor("out", out),
                         .format = to_format("options->format", from.format)};
  for (const ty_tensor* bias : {from.bias, from.second_bias}) {
    if (bias != nullptr) options.bias.push_back(to_tensor("options->bias", bias));
  }
  return (required("exchange", exchange).*call)(to_tensor("y", y), required("route", route).route, options,
                                                to_context(context));
}

template <class Dispatch>
ty_status hand_over(ty_rows** rows, ty_route** route, Dispatch dispatch) {
  clear(rows, route);
  return guarded([&] {
    required("rows", rows);
    required("route", route);
    const Dispatched got = dispatch();
    auto held = std::make_unique<ty_rows>(got.rows, got.weights.value_or(Tensor{}));
    *route = new ty_route(got.route);
    *rows = held.release();
  });
}

template <class Start>
ty_status hand_over(ty_pending** pending, Start start) {
  clear(pending);
  return guarded([&] {
    required("pending", pending);
    *pending = new ty_pending{start()};
  });
}

template <class Result>
Result finish(const ty_pending* pending, const ty_context* context, const std::string& start) {
  const auto* call = std::get_if<Pending<Result>>(&required("pending", pending).call);
  if (call == nullptr) throw ValueError("pending is of the other kind, but must come from " + start + ".");
  return call->finish(to_context(context));
}

}  // namespace

const ty_groups* ty_route_groups(const ty_route* route) {
  return route != nullptr ? &route->groups : nullptr;
}

const ty_tensor* ty_route_rows_needed(const ty_route* route) {
  return route != nullptr ? route->rows_needed.view() : nullptr;
}

void ty_route_destroy(ty_route* route) { delete route; }

void ty_pending_destroy(ty_pending* pending) { delete pending; }

ty_status ty_dispatch(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                      const ty_tensor* topk_weights, const ty_dispatch_options* options,
                      const ty_context* context, ty_rows** rows, ty_route** route) {
  return hand_over(rows, route, [&] {
    return dispatch_with(&Exchange::dispatch, exchange, x, topk_ids, topk_weights, options, context);
  });
}

ty_status ty_start_dispatch(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                            const ty_tensor* topk_weights, const ty_dispatch_options* options,
                            const ty_context* context, ty_pending** pending) {
  return hand_over(pending, [&] {
    return dispatch_with(&Exchange::start_dispatch, exchange, x, topk_ids, topk_weights, options, context);
  });
}

ty_status ty_finish_dispatch(ty_pending* pending, const ty_context* context, ty_rows** rows,
                             ty_route** route) {
  return hand_over(rows, route, [&] { return finish<Dispatched>(pending, context, "ty_start_dispatch"); });
}

ty_status ty_combine(ty_exchange* exchange, const ty_tensor* y, const ty_route* route,
                     const ty_combine_options* options, const ty_context* context, const ty_tensor* out) {
  return guarded([&] { combine_with(&Exchange::combine, exchange, y, route, options, context, out); });
}

ty_status ty_start_combine(ty_exchange* exchange, const ty_tensor* y, const ty_route* route,
                           const ty_combine_options* options, const ty_context* context, const ty_tensor* out,
                           ty_pending** pending) {
  return hand_over(pending, [&] {
    return combine_with(&Exchange::start_combine, exchange, y, route, options, context, out);
  });
}

ty_status ty_finish_combine(ty_pending* pending, const ty_context* context) {
  return guarded([&] { finish<Tensor>(pending, context, "ty_start_combine"); });
}
