#include "gemm/common/launcher.h"

#include "formats/values.h"
#include "gemm/common/device_info.h"
#include "gemm/select.h"

namespace tokenyard {

KernelPlan Launcher::plan(const GemmProblem& problem) const {
  return select_kernel(problem, supported_device_info(problem.rows.data.device, context_.sms));
}

void Launcher::gemm(std::string_view /*name*/, const GemmProblem& problem) const { run(problem, context_); }

void Launcher::convert_rows(const Values& from, const Values& to, const Spans& groups) const {
  tokenyard::convert_rows(from, to, groups, context_);
}

void Launcher::quantize_weights(const QuantizeJob& job, const Tiles128& tiles, Device device) const {
  run_quantize(job, tiles, device, context_);
}

}  // namespace tokenyard
