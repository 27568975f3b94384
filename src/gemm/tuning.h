// The second half of select_kernel(), and called only by it: the tiles for a kernel that has been chosen.
// The rules were measured on an H100. None of them changes the bits.
#pragma once

#include "gemm/select.h"

namespace tokenyard {

// Evicting weights first spares what else is in L2, but costs a few percent of memory's speed. That pays
// while the weights are not much larger than L2.
inline constexpr std::int64_t kFewWeightBytes = std::int64_t{128} << 20;

// With more than this, the grouped GEMMs' higher speed makes up for sorting the rows. Measured on an H100.
inline constexpr std::int64_t kManyWeightBytes = std::int64_t{512} << 20;

// The most that a call can read, less the scales.
std::int64_t weight_bytes_in_use(const GemmProblem& problem);
std::int64_t weight_bytes_in_use(const LayerProblem& layer);

TilePlan hopper_tiles(KernelKind kernel, const GemmProblem& problem, const DeviceInfo& device);
// For a kernel that can gather its rows.
bool gathering_pays(KernelKind kernel, const TilePlan& tiles);
// For training's kernels, which gather only many rows.
bool has_many_rows(const TilePlan& tiles);
TilePlan gathering_tiles(TilePlan tiles, const GemmProblem& problem);

TilePlan portable_tiles(const GemmProblem& problem, const DeviceInfo& device);
TilePlan wgrad_tiles(KernelKind kernel, const WgradProblem& problem, const DeviceInfo& device);

}  // namespace tokenyard
