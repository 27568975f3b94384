#include "tokenyard/router.h"

#include "tensors.h"

namespace tokenyard::python {
namespace {

using Count = std::optional<std::int64_t>;

// In the order of RouterOptions.
using RouterTuple = std::tuple<int, Capsule, Count, Count, std::int64_t, bool, float>;

nb::tuple call_route(const nb::capsule& logits, std::int64_t top_k, const RouterTuple& given,
                     const ContextTuple& where) {
  const auto& [scoring, bias, groups, top_groups, group_top, renormalize, scale] = given;
  const Tensor input = to_tensor("logits", logits);
  const RouterOptions options{static_cast<Scoring>(scoring),
                              to_tensor("bias", bias),
                              groups,
                              top_groups,
                              group_top,
                              renormalize,
                              scale};
  const Choices choices = without_gil([&] { return route(input, top_k, options, to_context(where)); });
  return nb::make_tuple(to_python(choices.ids), to_python(choices.weights));
}

}  // namespace

void bind_router(nb::module_& module) { module.def("route", call_route); }

}  // namespace tokenyard::python
