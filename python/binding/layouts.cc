// The grouped GEMM on other libraries' layouts.
#include "tensors.h"
#include "tokenyard/gemm.h"

namespace tokenyard::python {
namespace {

// In the order of RowLayout.
using LayoutTuple = std::tuple<int, Capsule, std::int64_t, bool, std::int64_t>;

void call_gemm(const ValuesTuple& rows, const ValuesTuple& w, const LayoutTuple& given,
               const nb::capsule& out, const ContextTuple& where) {
  const auto& [kind, values, block, zero_padding, expected_rows] = given;
  const RowLayout layout{static_cast<RowLayout::Kind>(kind),
                         to_tensor("layout.values", values).value_or(Tensor{}), block, zero_padding,
                         expected_rows};
  const Values input = to_values("rows", rows);
  const Values weights = to_values("w", w);
  const GemmOptions options{.out = to_tensor("out", out)};
  without_gil([&] { grouped_gemm_by_layout(input, weights, layout, options, to_context(where)); });
}

// With no `block`, `values` are counts.
nb::tuple call_list(const nb::capsule& values, std::optional<std::int64_t> block, std::int64_t capacity,
                    const ContextTuple& where) {
  const Tensor given = to_tensor("layout.values", values);
  const Groups groups = without_gil([&] {
    return block ? groups_from_ends(given, *block, capacity, to_context(where))
                 : groups_from_counts(given, to_context(where));
  });
  return nb::make_tuple(to_python(groups.starts), to_python(groups.counts));
}

}  // namespace

void bind_layouts(nb::module_& module) {
  module.def("grouped_gemm_by_layout", call_gemm);
  module.def("list_groups", call_list);
}

}  // namespace tokenyard::python
