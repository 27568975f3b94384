// The binding of tokenyard/explain.h.
#pragma once

#include <nanobind/nanobind.h>

namespace tokenyard::python {

// It also sends the library's log of kernels to the logger "tokenyard".
void bind_explain(nanobind::module_& module);

}  // namespace tokenyard::python
