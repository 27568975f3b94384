// For work that a layer runs while exchange calls of its own are pending. If that work throws, as when memory
// runs out, the caller has no way to finish those calls, and they would keep their buffers.
#pragma once

#include <exception>

namespace tokenyard {

// Returns work(). If that throws, each `finish` runs once its memory is free, and the first error goes on.
template <class Work, class... Finish>
auto between_halves(Work work, Finish... finish) {
  const auto attempt = [](auto& one) {
    try {
      one();
    } catch (const std::exception&) {
      return;  // The exchange's next call names what is wrong with it.
    }
  };
  try {
    return work();
  } catch (const std::exception&) {
    (attempt(finish), ...);
    throw;
  }
}

}  // namespace tokenyard
