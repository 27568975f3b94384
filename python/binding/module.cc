// tokenyard._C. The package's Python modules are its only callers.
#include <exception>
#include <utility>

#include "explain.h"
#include "tensors.h"
#include "tokenyard/errors.h"
#include "tokenyard/repack.h"

namespace tokenyard::python {
namespace {

nb::tuple call_quantize(const nb::capsule& x, int format, bool round_scale, const Capsule& outer_scale,
                        std::int64_t matrix_rows, bool zero_points, const ContextTuple& where) {
  const Tensor input = to_tensor("x", x);
  const QuantizeOptions options{round_scale, to_tensor("outer_scale", outer_scale), matrix_rows, zero_points};
  const Values values =
      without_gil([&] { return quantize(input, static_cast<Format>(format), options, to_context(where)); });
  return nb::make_tuple(to_python(values), to_python(values.zero_points));
}

// The panels and their layout, or None.
nb::object call_repack(const ValuesTuple& stack, int row_format, const ContextTuple& where) {
  const Values values = to_values("w", stack);
  const auto repacked =
      without_gil([&] { return repack(values, static_cast<Format>(row_format), to_context(where)); });
  if (!repacked) return nb::none();
  return nb::make_tuple(to_python(repacked->panels), repacked->layout);
}

// The data, the scales and the zero points.
nb::tuple call_unpack(const ValuesTuple& repacked, const ContextTuple& where) {
  const Values given = to_values("w", repacked);
  const Values values = without_gil([&] { return unpack(given, to_context(where)); });
  return nb::make_tuple(to_python(values.data), to_python(values.scales), to_python(values.zero_points));
}

// Throws unless `layout` is one whose panels have `bytes`.
void check_layout(const std::string& layout, std::int64_t bytes) {
  values_of({Tensor::dense(nullptr, {0, 1, bytes}, DType::kUInt8), layout, {}});
}

template <class... Args>
void raise(const char* name, const Args&... args) {
  const nb::object type = nb::module_::import_("tokenyard.errors").attr(name);
  PyErr_SetObject(type.ptr(), type(args...).ptr());
}

// ValueError needs no case: nanobind raises it for any std::invalid_argument.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const RoutingError& error) {
    raise("RoutingError", error.what());
  } catch (const CapacityError& error) {
    raise("CapacityError", error.what(), error.rows_needed);
  } catch (const MismatchError& error) {
    raise("MismatchError", error.what());
  } catch (const PeerTimeout& error) {
    raise("PeerTimeout", error.what(), error.ranks);
  }
}

}  // namespace
}  // namespace tokenyard::python

NB_MODULE(_C, module) {
  using namespace tokenyard::python;
  // Daemon threads may still hold an Exchange at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_group(module);
  bind_graph(module);
  bind_exchange(module);
  bind_layer(module);
  bind_layouts(module);
  bind_router(module);
  bind_explain(module);
  module.def("quantize", call_quantize);
  module.def("repack", call_repack);
  module.def("unpack", call_unpack);
  module.def("check_layout", check_layout);
  module.def("describe_kernels", [](std::optional<int> gpu) {
    return tokenyard::describe_kernels(gpu ? tokenyard::Device::cuda(*gpu) : tokenyard::Device::cpu());
  });
  module.def("why_unsupported", [](int gpu) {
    return tokenyard::why_unsupported(tokenyard::Device::cuda(gpu), tokenyard::Work::kProducts);
  });
}
