// The table that turns an expert's id into a physical expert, which is one copy of an expert on one rank.
// Placement writes the table on the host, and ExpertMap reads it in kernels.
#pragma once

#include <cstdint>

namespace tokenyard {

// In place of a slot's expert.
inline constexpr std::int16_t kUnused = -1;
inline constexpr std::int16_t kBadId = -2;

// The physical experts of one expert. The table has one of these for each expert, and then a list of physical
// experts.
struct alignas(4) Replicas {
  std::int16_t first;  // Their start in the list. With only one, that one itself, and with none kUnused.
  std::int16_t count;
};

}  // namespace tokenyard
