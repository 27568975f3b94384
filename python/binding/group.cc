// Groups of ranks, whose store and link are Python's.
#include <nanobind/ndarray.h>

#include <memory>
#include <utility>

#include "callbacks.h"
#include "tensors.h"
#include "tokenyard/balance.h"

namespace tokenyard::python {
namespace {

// A reference that any thread may drop.
class Held {
 public:
  explicit Held(nb::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  auto attr(const char* name) const { return object_.attr(name); }

 private:
  nb::object object_;
};

// A Python object with Store's methods. Values are bytes. Those that hold the same `group` stand for it.
class ForeignStore final : public Store {
 public:
  explicit ForeignStore(nb::object store)
      : identity_(nb::getattr(store, "group", store).ptr()), store_(std::move(store)) {}

  const void* identity() const override { return identity_; }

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

  void limit_waits(double seconds) override {
    const nb::gil_scoped_acquire gil;
    store_.attr("limit_waits")(seconds);
  }

 private:
  const void* identity_;
  Held store_;
};

// A Python object with HostLink's methods. Messages are arrays of bytes.
class ForeignLink final : public HostLink {
  using Array = nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>, nb::c_contig>;

 public:
  explicit ForeignLink(nb::object link) : link_(std::move(link)) {}

  void open(int channel, double seconds) override {
    const nb::gil_scoped_acquire gil;
    link_.attr("open")(channel, seconds);
  }

  void open_among(int channel, double seconds, const std::vector<int>& present) override {
    const nb::gil_scoped_acquire gil;
    link_.attr("open")(channel, seconds, present);
  }

  void send(int channel, int peer, Message message) override {
    const nb::gil_scoped_acquire gil;
    auto* owned = new Message(std::move(message));
    const nb::capsule owner(owned, [](void* dropped) noexcept { delete static_cast<Message*>(dropped); });
    link_.attr("send")(channel, peer, Array(owned->data(), {owned->size()}, owner));
  }

  std::optional<Message> receive(int channel, int peer, double seconds) override {
    const nb::gil_scoped_acquire gil;
    const nb::object got = link_.attr("receive")(channel, peer, seconds);
    if (got.is_none()) return std::nullopt;
    const auto array = nb::cast<Array>(got);
    const auto* first = reinterpret_cast<const std::byte*>(array.data());
    return without_gil([&] { return Message(first, first + array.size()); });
  }

  void flush(int channel, double seconds) override {
    const nb::gil_scoped_acquire gil;
    link_.attr("flush")(channel, seconds);
  }

 private:
  Held link_;
};

Store& store_of(const RankGroup& group) {
  if (!group.store) throw ValueError("A rank on its own has no store.");
  return *group.store;
}

void store_set(const RankGroup& group, const std::string& key, const nb::bytes& value) {
  const std::string bytes(value.c_str(), value.size());
  without_gil([&] { store_of(group).set(key, bytes); });
}

std::optional<nb::bytes> store_get(const RankGroup& group, const std::string& key) {
  const auto value = without_gil([&] { return store_of(group).get(key); });
  return value ? std::optional(nb::bytes(value->data(), value->size())) : std::nullopt;
}

std::vector<std::string> call_all_gather(const RankGroup& group, double timeout, const nb::callable& step,
                                         const std::vector<int>& excluded) {
  PythonSteps steps;
  return steps.run([&] {
    return all_gather(
        group, timeout, [&] { return steps.call<std::string>(step); }, raise_pending_signals, excluded);
  });
}

// `refuse` raises the reason.
void call_refuse_set_up(const RankGroup& group, double timeout, const nb::callable& refuse) {
  PythonSteps steps;
  steps.run([&] {
    try {
      steps.call(refuse);
    } catch (const std::exception&) {
      refuse_set_up(group, timeout, std::current_exception(), raise_pending_signals);
    }
  });
}

std::uintptr_t identity_of(const RankGroup& group) {
  return reinterpret_cast<std::uintptr_t>(group.store ? group.store->identity() : nullptr);
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<RankGroup>(
      module, "RankGroup",
      "One rank's membership of a group, as `local_group` gives it. `rank` and `size` are integers.")
      .def(nb::init<>())
      .def(
          "__init__",
          [](RankGroup* self, int rank, int size, nb::object store, std::optional<nb::object> link) {
            new (self) RankGroup{rank, size, std::make_shared<ForeignStore>(std::move(store)),
                                 link ? std::make_shared<ForeignLink>(*link) : nullptr};
          },
          nb::arg("rank"), nb::arg("size"), nb::arg("store"), nb::arg("link").none() = nb::none())
      .def_ro("rank", &RankGroup::rank)
      .def_ro("size", &RankGroup::size)
      .def_prop_ro("identity", identity_of)
      .def("store_set", store_set)
      .def("store_get", store_get);
  module.def("all_gather", call_all_gather);
  module.def("refuse_set_up", call_refuse_set_up);
  module.def("local_group", local_group);
  module.def("local_hosts", local_hosts);
  module.def("default_experts", default_experts);
  module.def(
      "balance",
      [](const std::vector<double>& loads, int ranks, std::int64_t spare, const std::vector<int>& hosts) {
        return balance(loads, ranks, {spare, hosts});
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tokenyard::python
