// Python code that the native library calls while it has let go of the GIL.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "tensors.h"
#include "tokenyard/errors.h"

namespace tokenyard::python {

inline void raise_pending_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Runs Python steps of a collective operation. Peers hear of an exception as its native counterpart, and
// this rank's caller gets the exception itself.
class PythonSteps {
 public:
  template <class Result = void>
  Result call(const nb::callable& step) {
    const nb::gil_scoped_acquire gil;
    try {
      [[maybe_unused]] const nb::object result = step();
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    } catch (const nb::python_error& error) {
      const std::string message = nb::str(error.value()).c_str();
      const nb::module_ errors = nb::module_::import_("tokenyard.errors");
      // A peer may know the cause of this one.
      if (error.matches(errors.attr("MismatchError"))) throw MismatchError(message);
      raised_ = std::current_exception();
      if (error.matches(PyExc_TypeError)) throw TypeError(message);
      if (error.matches(PyExc_ValueError)) throw ValueError(message);
      if (error.matches(errors.attr("PeerTimeout")))
        throw PeerTimeout(message, nb::cast<std::vector<int>>(error.value().attr("ranks")));
      throw std::runtime_error(nb::str(error.type().attr("__name__")).c_str() + (": " + message));
    }
  }

  template <class Operation>
  auto run(Operation operation) {
    try {
      return without_gil(operation);
    } catch (...) {
      if (raised_) std::rethrow_exception(raised_);
      throw;
    }
  }

 private:
  std::exception_ptr raised_;
};

}  // namespace tokenyard::python
