#include "tokenyard/exchange.h"

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "callbacks.h"
#include "tensors.h"
#include "tokenyard/backward.h"
#include "tokenyard/plan_layout.h"

namespace tokenyard::python {
namespace {

void log_warning(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("logging").attr("getLogger")("tokenyard").attr("warning")("%s", message);
}

nb::object convert(const Dispatched& got) {
  return nb::make_tuple(to_python(got.rows), to_python(got.weights), to_python(got.route.plan));
}

nb::object convert(const Tensor& out) { return to_python(out); }

template <class Result>
nb::object convert(Pending<Result> pending) {
  return nb::cast(std::move(pending));
}

template <class Result>
nb::object finish(const Pending<Result>& self, const ContextTuple& where) {
  return convert(without_gil([&] { return self.finish(to_context(where)); }));
}

template <class Result>
nb::object reserve(const Pending<Result>& self, const ContextTuple& where) {
  return convert(without_gil([&] { return self.reserve(to_context(where)); }));
}

Device device_of(std::optional<int> gpu) { return gpu ? Device::cuda(*gpu) : Device::cpu(); }

void construct(Exchange* self, const RankGroup& group, std::int64_t num_experts, std::int64_t top_k,
               std::int64_t hidden, std::int64_t max_tokens, std::optional<int> gpu, double timeout,
               std::optional<int> sms, bool invariant, std::int64_t in_flight, bool drop,
               std::optional<bool> nvshmem, const std::optional<ExpertsByRank>& placement, bool counters,
               bool training, const std::vector<int>& excluded, bool allow_mnnvl) {
  std::optional<GpuLink> link;
  if (nvshmem) link = *nvshmem ? GpuLink::kNvshmem : GpuLink::kNccl;
  new (self) Exchange(group, {num_experts, top_k, hidden, max_tokens, device_of(gpu), timeout, sms, invariant,
                              in_flight, drop ? OnOverflow::kDrop : OnOverflow::kRaise, raise_pending_signals,
                              log_warning, link, placement, counters, training, excluded, allow_mnnvl});
}

std::unique_ptr<AnyExchange> make_local(std::int64_t num_experts, std::int64_t top_k, std::int64_t hidden,
                                        std::int64_t tokens, std::optional<int> gpu) {
  return local_exchange({num_experts, top_k, hidden, tokens, device_of(gpu)});
}

// In the order of DispatchOptions.
using DispatchTuple = std::tuple<std::int64_t, std::optional<std::int64_t>, std::optional<std::int64_t>, int,
                                 bool, bool, std::optional<std::int64_t>>;

// `layout` has the members of DispatchOptions and DispatchOutputs that the operators do not offer, by name.
void set_layout(DispatchOptions& options, const nb::dict& layout) {
  const auto flag = [&](const char* name) { return layout.contains(name) && nb::cast<bool>(layout[name]); };
  const auto tensor = [&](const char* name) {
    return to_tensor(name, layout.contains(name) ? nb::cast<Capsule>(layout[name]) : Capsule());
  };
  options.by_token = flag("by_token");
  options.skip_bad_ids = flag("skip_bad_ids");
  options.outputs = {tensor("counts"),       tensor("totals"),      tensor("ends"),
                     tensor("source_ends"),  tensor("topk_ids"),    tensor("slot_experts"),
                     tensor("slot_weights"), flag("local_weights"), tensor("exponents")};
}

// `kMethod` is the whole call or its first half. `routing` is a RouteTuple or a capsule of ids.
template <class Self, auto kMethod>
nb::object dispatch(Self& self, const ValuesTuple& x, nb::handle routing, const Capsule& weights,
                    const DispatchTuple& given, std::optional<Vote*> vote, const ContextTuple& where,
                    const std::optional<nb::dict>& layout) {
  const Values tokens = to_values("x", x);
  const Routing by = nb::isinstance<nb::tuple>(routing)
                         ? Routing(to_route(self, nb::cast<RouteTuple>(routing)))
                         : Routing(to_tensor("topk_ids", nb::cast<nb::capsule>(routing)));
  const auto topk_weights = to_tensor("topk_weights", weights);
  const auto& [align, max_tokens, capacity, format, round_scale, column_scales, group_stride] = given;
  DispatchOptions options{align,
                          max_tokens,
                          capacity,
                          static_cast<Format>(format),
                          round_scale,
                          column_scales,
                          vote.value_or(nullptr),
                          group_stride};
  if (layout) set_layout(options, *layout);
  return convert(
      without_gil([&] { return (self.*kMethod)(tokens, by, topk_weights, options, to_context(where)); }));
}

std::vector<Tensor> to_biases(const std::vector<nb::capsule>& capsules) {
  std::vector<Tensor> biases(capsules.size());
  std::ranges::transform(capsules, biases.begin(),
                         [](const nb::capsule& bias) { return to_tensor("bias", bias); });
  return biases;
}

// `slots` are the top-k weights and their ids.
template <class Self, auto kMethod>
nb::object combine(Self& self, const nb::capsule& y, const RouteTuple& along, const Capsule& weights,
                   const Capsule& out, int format, const std::vector<nb::capsule>& biases,
                   std::optional<Vote*> vote, const ContextTuple& where,
                   const std::optional<std::pair<nb::capsule, Capsule>>& slots) {
  const Tensor results = to_tensor("y", y);
  const Route route = to_route(self, along);
  CombineOptions options{to_tensor("weights", weights), to_tensor("out", out), static_cast<Format>(format),
                         vote.value_or(nullptr), to_biases(biases)};
  if (slots) {
    options.topk_weights = to_tensor("topk_weights", slots->first);
    options.topk_ids = to_tensor("topk_ids", slots->second);
  }
  return convert(without_gil([&] { return (self.*kMethod)(results, route, options, to_context(where)); }));
}

nb::tuple call_combine_with_values(Exchange& self, const nb::capsule& y, const nb::capsule& values,
                                   const RouteTuple& along, const std::vector<nb::capsule>& biases,
                                   const ContextTuple& where) {
  const Tensor rows = to_tensor("y", y), floats = to_tensor("values", values);
  const Route route = to_route(self, along);
  const CombineOptions options{.bias = to_biases(biases)};
  const Combined found =
      without_gil([&] { return self.combine_with_values(rows, floats, route, options, to_context(where)); });
  return nb::make_tuple(to_python(found.out), to_python(found.values));
}

nb::tuple call_destinations(const nb::capsule& topk_ids, int num_experts, int ranks,
                            const ContextTuple& where) {
  const Tensor ids = to_tensor("topk_ids", topk_ids);
  const Destinations found =
      without_gil([&] { return destinations(ids, num_experts, ranks, to_context(where)); });
  return nb::make_tuple(to_python(found.tokens), to_python(found.slots), to_python(found.wanted));
}

nb::tuple call_dispatch_backward(AnyExchange& self, const nb::capsule& grad_rows, const Capsule& grad_weights,
                                 const RouteTuple& along, const ContextTuple& where) {
  const Tensor rows = to_tensor("grad_rows", grad_rows);
  const auto weights = to_tensor("grad_weights", grad_weights);
  const Route route = to_route(self, along);
  const DispatchGradients found =
      without_gil([&] { return self.dispatch_backward(rows, weights, route, to_context(where)); });
  return nb::make_tuple(to_python(found.x), to_python(found.topk_weights));
}

nb::tuple call_combine_backward(AnyExchange& self, const nb::capsule& grad, const RouteTuple& along,
                                const Capsule& weights, const Capsule& y, const ContextTuple& where) {
  const Tensor gradient = to_tensor("grad", grad);
  const Route route = to_route(self, along);
  const auto row_weights = to_tensor("weights", weights);
  const auto results = to_tensor("y", y);
  const Gradients found = without_gil(
      [&] { return combine_backward(self, gradient, route, row_weights, results, to_context(where)); });
  return nb::make_tuple(to_python(found.rows), to_python(found.weights));
}

nb::tuple call_stats(Exchange& self, bool reset, const ContextTuple& where) {
  const Stats stats = without_gil([&] { return self.stats(reset, to_context(where)); });
  return nb::make_tuple(stats.rows, stats.bytes_read, stats.bytes_written, stats.seconds_waited);
}

void call_rebalance(Exchange& self, const ExpertsByRank& placement, const nb::callable& prepare,
                    const nb::callable& move, const ContextTuple& where) {
  PythonSteps steps;
  const WeightMove weights{.run = [&] { steps.call(move); },
                           .prepare = [&] { return steps.call<std::string>(prepare); },
                           .may_finish_later = true};
  steps.run([&] { self.rebalance(placement, weights, to_context(where)); });
}

nb::object call_send_to_ranks(Exchange& self, const nb::capsule& x, const nb::capsule& ranks,
                              std::int64_t capacity, const ContextTuple& where) {
  const Tensor rows = to_tensor("x", x), to = to_tensor("ranks", ranks);
  return to_python(without_gil([&] { return self.send_to_ranks(rows, to, capacity, to_context(where)); }));
}

void set_status(Exchange& self, const nb::capsule& capsule, nb::object owner) {
  Tensor status = to_tensor("status", capsule);
  set_owner(status, std::move(owner));
  without_gil([&] { self.set_status(status); });
}

}  // namespace

void bind_exchange(nb::module_& module) {
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Vote>(module, "Vote").def(nb::init<bool>()).def_ro("any", &Vote::any);
  nb::class_<Pending<Dispatched>>(module, "PendingDispatch")
      .def("finish", finish<Dispatched>)
      .def("reserve", reserve<Dispatched>);
  nb::class_<Pending<Tensor>>(module, "PendingCombine")
      .def("finish", finish<Tensor>)
      .def("reserve", reserve<Tensor>);

  nb::class_<PlanLayout>(module, "PlanLayout")
      .def(nb::init<int, int, int, int, bool, int>())
      .def_ro("words", &PlanLayout::words)
      .def_ro("rows_needed", &PlanLayout::rows_needed)
      .def_ro("remote_tokens", &PlanLayout::remote_tokens)
      .def_ro("received", &PlanLayout::received)
      .def_ro("groups", &PlanLayout::groups)
      .def_ro("sources", &PlanLayout::sources)
      .def_ro("indices", &PlanLayout::indices)
      .def_ro("stride", &PlanLayout::stride)
      .def_ro("rows", &PlanLayout::rows);

  nb::class_<AnyExchange>(module, "AnyExchange")
      .def("dispatch", dispatch<AnyExchange, &AnyExchange::dispatch>)
      .def("combine", combine<AnyExchange, &AnyExchange::combine>)
      .def("dispatch_backward", call_dispatch_backward)
      .def("combine_backward", call_combine_backward)
      .def_prop_ro("default_sms", &AnyExchange::default_sms, ReleaseGil());
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(prepare_for_exit, ReleaseGil()));
  module.def("local_exchange", make_local);
  module.def("destinations", call_destinations);

  nb::class_<Exchange, AnyExchange>(module, "Exchange")
      .def("__init__", construct, ReleaseGil())
      .def("start_dispatch", dispatch<Exchange, &Exchange::start_dispatch>)
      .def("start_combine", combine<Exchange, &Exchange::start_combine>)
      .def("combine_with_values", call_combine_with_values)
      .def(
          "check", [](Exchange& self, const ContextTuple& where) { self.check(to_context(where)); },
          ReleaseGil())
      .def(
          "exclude",
          [](Exchange& self, const std::vector<int>& ranks, const ContextTuple& where) {
            self.exclude(ranks, to_context(where));
          },
          ReleaseGil())
      .def(
          "recover",
          [](Exchange& self, std::optional<double> timeout, const ContextTuple& where) {
            return self.recover(timeout, to_context(where));
          },
          ReleaseGil())
      .def("rebalance", call_rebalance)
      .def("send_to_ranks", call_send_to_ranks)
      .def("stats", call_stats)
      .def("set_status", set_status)
      .def_prop_ro("placement", &Exchange::placement)
      .def_prop_ro("excluded", &Exchange::excluded)
      .def("close", &Exchange::close, ReleaseGil())
      .def("release", &Exchange::release, ReleaseGil())
      .def("set_sms", &Exchange::set_sms, ReleaseGil())
      .def_prop_ro("local_experts", &Exchange::local_experts)
      .def("describe_links", &Exchange::describe_links)
      .def_prop_ro("setup", &Exchange::setup)
      .def_prop_ro("epoch", &Exchange::epoch)
      .def_prop_ro("neighbours", &Exchange::neighbours)
      .def_prop_ro("hosts", &Exchange::hosts)
      .def_prop_ro("network_bytes", &Exchange::network_bytes, ReleaseGil())
      .def_prop_ro("window_bytes", &Exchange::window_bytes);
}

}  // namespace tokenyard::python
