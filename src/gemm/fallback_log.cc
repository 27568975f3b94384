#include "gemm/fallback_log.h"

#include <iostream>
#include <string>

#include "core/checks.h"
#include "gemm/describe.h"

namespace tokenyard {
namespace {

void log_to_stderr(const std::string& message) { std::cerr << "tokenyard: " << message << '\n'; }

// No lock guards it. Python's function waits for the GIL, whose holder could be waiting for such a lock.
std::atomic<void (*)(const std::string&)> log_function = log_to_stderr;

}  // namespace

void set_kernel_log(void (*log)(const std::string& message)) {
  log_function = log != nullptr ? log : log_to_stderr;
}

FallbackLog& FallbackLog::of_process() {
  static FallbackLog log;
  return log;
}

void FallbackLog::note_fallback(const KernelPlan& plan, const Tensor& weights) {
  const std::uint64_t bit = std::uint64_t{1} << static_cast<int>(plan.reason);
  // The load spares every later call a write to memory that all threads share.
  if ((logged_.load(std::memory_order_relaxed) & bit) != 0 || (logged_.fetch_or(bit) & bit) != 0) return;
  log_function.load()(text("A GEMM with weights stored as [", weights.shape[0], ", ", weights.shape[1], ", ",
                           weights.shape[2], "] runs on the slower portable kernel, because ",
                           reason_for(plan),
                           ". This is logged once. tokenyard.explain shows the kernels of any call."));
}

}  // namespace tokenyard
