// Tensors cross as DLPack capsules, and results come from a Python allocator, so no framework is linked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "tokenyard/context.h"
#include "tokenyard/exchange.h"
#include "tokenyard/quantize.h"
#include "tokenyard/tensor.h"

namespace tokenyard::python {

namespace nb = nanobind;

using Capsule = std::optional<nb::capsule>;

// The stream, `sms`, and allocate(shape, dtype), which returns a tensor and its address.
using ContextTuple = std::tuple<std::uintptr_t, std::optional<int>, nb::callable>;

// The format, the data, and the scales, outer scale and zero points if there are any. Last is the layout of
// repacked weights.
using ValuesTuple = std::tuple<int, nb::capsule, Capsule, Capsule, Capsule, std::optional<std::string>>;

// The plan, the tokens, the capacity and the expected rows.
using RouteTuple =
    std::tuple<nb::capsule, std::int64_t, std::int64_t, std::int64_t, std::optional<std::int64_t>>;

// The caller keeps the capsule's tensor alive.
Tensor to_tensor(const char* name, const nb::capsule& capsule);
std::optional<Tensor> to_tensor(const char* name, const Capsule& capsule);

Values to_values(const std::string& name, const ValuesTuple& tuple);

Route to_route(const AnyExchange& exchange, const RouteTuple& tuple);

// Makes `tensor` own `object`. It may be dropped without the GIL.
void set_owner(Tensor& tensor, nb::object object);

// The Python tensor that was allocated for a result, or the part of it that the result views. None for a view
// of the caller's memory.
nb::object to_python(const Tensor& tensor);
nb::object to_python(const std::optional<Tensor>& tensor);

// The data, the scales and the outer scale.
nb::tuple to_python(const Values& values);

// `tuple` must outlive the context.
Context to_context(const ContextTuple& tuple);

// No call holds the GIL while it computes or waits.
template <class Body>
auto without_gil(Body body) {
  const nb::gil_scoped_release release;
  return body();
}

void bind_group(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_router(nb::module_& module);

}  // namespace tokenyard::python
