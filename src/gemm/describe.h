// A KernelPlan in words, for ty.explain and the log. Nothing here runs on a call that has nothing to log.
#pragma once

#include <string_view>

#include "gemm/plan.h"
#include "tokenyard/explain.h"

namespace tokenyard {

std::string_view name_of(KernelKind kernel);

// A clause that can follow "because".
std::string_view reason_for(const KernelPlan& plan);

// `gemm` is as in KernelChoice.
KernelChoice describe(std::string_view gemm, const KernelPlan& plan);

}  // namespace tokenyard
