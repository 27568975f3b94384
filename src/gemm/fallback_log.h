// On Hopper the portable kernel is much slower than the tuned ones, and nothing else would tell a user that a
// call has fallen back to it. So the first such call is logged, for each reason.
#pragma once

#include <atomic>
#include <cstdint>

#include "gemm/plan.h"
#include "tokenyard/explain.h"

namespace tokenyard {

class FallbackLog {
 public:
  // The one that calls use.
  static FallbackLog& of_process();

  // `weights` are the GEMM's, or the weight gradient's result. Any thread may call it.
  void note(const KernelPlan& plan, const DeviceInfo& device, const Tensor& weights) {
    if (plan.kernel == KernelKind::kPortable && device.is_hopper()) note_fallback(plan, weights);
  }

 private:
  void note_fallback(const KernelPlan& plan, const Tensor& weights);

  std::atomic<std::uint64_t> logged_ = 0;  // A bit for each Reason.
};

}  // namespace tokenyard
