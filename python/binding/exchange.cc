#include "tokenyard/exchange.h"

#include <memory>
#include <utility>

#include "tensors.h"

namespace tokenyard::python {
namespace {

// A Python object with set(key, bytes) and get(key).
class ForeignStore final : public Store {
 public:
  explicit ForeignStore(nb::handle store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire gil;
    store_.attr("set")(key, nb::bytes(value.data(), value.size()));
  }

  std::optional<std::string> get(const std::string& key) override {
    const nb::gil_scoped_acquire gil;
    const nb::object value = store_.attr("get")(key);
    if (value.is_none()) return std::nullopt;
    const auto bytes = nb::cast<nb::bytes>(value);
    return std::string(bytes.c_str(), bytes.size());
  }

 private:
  nb::handle store_;  // The RankGroup's Python object keeps it alive.
};

void raise_pending_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void log_warning(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("logging").attr("getLogger")("tokenyard").attr("warning")("%s", message);
}

nb::object convert(Dispatched got) {
  return nb::make_tuple(to_python(got.rows), got.weights ? to_python(*got.weights) : nb::none(),
                        std::move(got.route));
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

void construct(Exchange* self, const RankGroup& group, std::int64_t num_experts, std::int64_t top_k,
               std::int64_t hidden, std::int64_t max_tokens, std::optional<int> gpu, double timeout,
               std::optional<int> sms, bool invariant, std::int64_t in_flight, bool drop) {
  new (self)
      Exchange(group, {num_experts, top_k, hidden, max_tokens, gpu ? Device::cuda(*gpu) : Device::cpu(),
                       timeout, sms, invariant, in_flight, drop ? OnOverflow::kDrop : OnOverflow::kRaise,
                       raise_pending_signals, log_warning});
}

// In the order of DispatchOptions.
using DispatchTuple =
    std::tuple<std::int64_t, std::optional<std::int64_t>, std::optional<std::int64_t>, int, bool, bool>;

// `kMethod` is the whole call or its first half. `routing` is a Route or a capsule of ids.
template <auto kMethod>
nb::object dispatch(Exchange& self, const ValuesTuple& x, nb::handle routing, const Capsule& weights,
                    const DispatchTuple& given, const ContextTuple& where) {
  const Values tokens = to_values("x", x);
  const Routing by = nb::isinstance<Route>(routing)
                         ? Routing(nb::cast<const Route&>(routing))
                         : Routing(to_tensor("topk_ids", nb::cast<nb::capsule>(routing)));
  const auto topk_weights = to_tensor("topk_weights", weights);
  const auto& [align, max_tokens, capacity, format, round_scale, column_scales] = given;
  const DispatchOptions options{align,       max_tokens,   capacity, static_cast<Format>(format),
                                round_scale, column_scales};
  return convert(
      without_gil([&] { return (self.*kMethod)(tokens, by, topk_weights, options, to_context(where)); }));
}

template <auto kMethod>
nb::object combine(Exchange& self, const nb::capsule& y, const Route& route, const Capsule& weights,
                   const Capsule& out, int format, const ContextTuple& where) {
  const Tensor results = to_tensor("y", y);
  const CombineOptions options{to_tensor("weights", weights), to_tensor("out", out),
                               static_cast<Format>(format)};
  return convert(without_gil([&] { return (self.*kMethod)(results, route, options, to_context(where)); }));
}

}  // namespace

void bind_exchange(nb::module_& module) {
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<RankGroup>(module, "RankGroup")
      .def(nb::init<>())
      .def(
          "__init__",
          [](RankGroup* self, int rank, int size, nb::handle store) {
            new (self) RankGroup{rank, size, std::make_shared<ForeignStore>(store)};
          },
          nb::keep_alive<1, 4>())
      .def_ro("rank", &RankGroup::rank)
      .def_ro("size", &RankGroup::size);
  module.def("local_group", local_group);
  module.def("default_experts", default_experts);

  nb::class_<Route>(module, "Route")
      .def_prop_ro("plan", [](const Route& self) { return to_python(self.plan); })
      .def_prop_ro("starts", [](const Route& self) { return to_python(self.groups.starts); })
      .def_prop_ro("counts", [](const Route& self) { return to_python(self.groups.counts); })
      .def_prop_ro("expected_rows", [](const Route& self) { return self.groups.expected_rows; })
      .def_prop_ro("rows_needed", [](const Route& self) { return to_python(self.rows_needed); })
      .def_prop_ro("remote_tokens", [](const Route& self) { return to_python(self.remote_tokens); });

  nb::class_<Pending<Dispatched>>(module, "PendingDispatch").def("finish", finish<Dispatched>);
  nb::class_<Pending<Tensor>>(module, "PendingCombine").def("finish", finish<Tensor>);

  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", construct, ReleaseGil())
      .def("dispatch", dispatch<&Exchange::dispatch>)
      .def("start_dispatch", dispatch<&Exchange::start_dispatch>)
      .def("combine", combine<&Exchange::combine>)
      .def("start_combine", combine<&Exchange::start_combine>)
      .def(
          "check", [](Exchange& self, const ContextTuple& where) { self.check(to_context(where)); },
          ReleaseGil())
      .def("close", &Exchange::close, ReleaseGil())
      .def("set_sms", &Exchange::set_sms, ReleaseGil())
      .def_prop_ro("local_experts", &Exchange::local_experts)
      .def_prop_ro("window_bytes", &Exchange::window_bytes);
}

}  // namespace tokenyard::python
