// The errors, named as in Python. Failures of CUDA or of the system are std::runtime_error.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tokenyard {

// An argument has a bad value or shape. Nothing was sent.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An argument has a bad type. Nothing was sent.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An id was num_experts or more. Its token came back as NaN, and the exchange still works.
struct RoutingError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// More rows arrived than the capacity. Their tokens came back as NaN, and the exchange still works.
struct CapacityError : std::runtime_error {
  CapacityError(const std::string& message, std::int64_t needed)
      : std::runtime_error(message), rows_needed(needed) {}
  std::int64_t rows_needed;
};

// Ranks made different calls, and the exchange has stopped.
struct MismatchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Peers missed the deadline, and the exchange has stopped.
struct PeerTimeout : std::runtime_error {
  PeerTimeout(const std::string& message, std::vector<int> at_fault)
      : std::runtime_error(message), ranks(std::move(at_fault)) {}
  std::vector<int> ranks;
};

}  // namespace tokenyard
