// Arguments past these limits are refused before anything is allocated.
#pragma once

#include <cstdint>

namespace tokenyard {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxExperts = 16384;
inline constexpr int kMaxTopK = 64;
inline constexpr int kMaxInFlight = 16;
inline constexpr int kMaxWidth = 65536;  // hidden and inner
inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

}  // namespace tokenyard
