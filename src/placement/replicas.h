// The table that turns an expert's id into a physical expert, which is one copy of an expert on one rank.
// Placement writes the table on the host, and ExpertMap reads it in kernels.
#pragma once

#include <cstdint>

namespace tokenyard {

// In place of a slot's expert.
inline constexpr std::int16_t kUnused = -1;
inline constexpr std::int16_t kBadId = -2;

// The table has one for each expert, and then a list of seats.
struct alignas(4) Replicas {
  std::int16_t first;  // Their start in the list. If there are fewer than two, the seat itself, or kUnused.
  std::int16_t count;
};

}  // namespace tokenyard
