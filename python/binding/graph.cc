#include <cstdint>

#include "tensors.h"
#include "tokenyard/graph_launcher.h"

namespace tokenyard::python {
namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python has addresses as integers.
Context on_stream(std::uintptr_t stream) { return {.stream = reinterpret_cast<void*>(stream)}; }

nb::object run_launch(const GraphLauncher& self, const nb::callable& launch, std::uintptr_t stream) {
  nb::object result;
  const auto with_gil = [&] {
    const nb::gil_scoped_acquire gil;
    result = launch();
  };
  without_gil([&] { self.run(with_gil, on_stream(stream)); });
  return result;
}

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<GraphLauncher>(module, "GraphLauncher")
      .def("__init__",
           [](GraphLauncher* self, int gpu, std::uintptr_t stream) {
             new (self) GraphLauncher(Device::cuda(gpu), on_stream(stream));
           })
      .def_prop_ro("empty", &GraphLauncher::empty)
      .def("run", run_launch);
}

}  // namespace tokenyard::python
