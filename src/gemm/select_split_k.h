// The part of select_kernel() that tries Hopper's kernel for a few rows, for one GEMM or for a layer's two.
#pragma once

#include <optional>

#include "gemm/select.h"

namespace tokenyard {

// Each gives nothing if another kernel should run.
std::optional<KernelPlan> plan_split_k(const GemmProblem& problem, const DeviceInfo& device);
std::optional<KernelPlan> plan_split_k(const LayerProblem& layer, const DeviceInfo& device);

}  // namespace tokenyard
