#include "gemm/dry_run.h"

#include <utility>

#include "gemm/describe.h"
#include "gemm/fallback_log.h"
#include "gemm/select.h"

namespace tokenyard {

DryRun::DryRun(const ExplainOptions& on) : Launcher(addresses_), on_(on) {
  addresses_.allocator = [this](Tensor& tensor) {
    tensor.data = same_bits<void*>(next_address_);
    next_address_ += round_up<std::uintptr_t>(tensor.elements() * size_of(tensor.dtype), 256);
  };
}

KernelPlan DryRun::plan(const GemmProblem& problem) const { return select_kernel(problem, on_.device); }

void DryRun::gemm(std::string_view name, const GemmProblem& problem) const {
  if (is_empty(problem)) return;
  const KernelPlan chosen = plan(problem);
  if (chosen.kernel == KernelKind::kUnfused) return add_unfused(name, problem, chosen);
  add(name, chosen, problem.w.data);
}

void DryRun::convert_rows(const Values& /*from*/, const Values& to, const Spans& /*groups*/) const {
  passes_.push_back(to.format == Format::kPlain ? text("widen the rows to ", to_string(to.data.dtype))
                                                : text("quantise the rows to ", to_string(to.format)));
}

void DryRun::quantize_weights(const QuantizeJob& job, const Tiles128& tiles, Device /*device*/) const {
  passes_.push_back(
      text("quantise weights of [", tiles.matrix_rows, ", ", tiles.width, "] to ", to_string(job.format)));
}

void DryRun::add(std::string_view name, const KernelPlan& plan, const Tensor& weights) const {
  if (on_.log) FallbackLog::of_process().note(plan, on_.device, weights);
  KernelChoice choice = describe(name, plan);
  choice.passes.insert(choice.passes.begin(), passes_.begin(), passes_.end());
  passes_.clear();
  choices_.push_back(std::move(choice));
}

void DryRun::add_unfused(std::string_view name, const GemmProblem& problem, const KernelPlan& plan) const {
  GemmProblem aligned = problem;
  const Tensor& rows = problem.rows.data;
  aligned.rows =
      scratch_rows(Format::kPlain, plan.scratch_type, rows.shape[0], problem.w.k(), rows.device, context());
  const UnfusedGate parts = unfuse_gate(aligned, context());
  gemm(parts.second ? text(name, " (gate)") : text(name), parts.first);
  if (parts.second) gemm(text(name, " (up)"), *parts.second);
  std::vector<std::string>& passes = choices_.back().passes;
  passes.push_back(text("apply the activation, unfused because ", reason_for(plan)));
  for (std::string& pass : describe(name, plan).passes) passes.push_back(std::move(pass));
}

void require_same_kind(Device of_tensors, const DeviceInfo& device) {
  if (of_tensors.is_cuda() == device.is_gpu()) return;
  throw ValueError(text("The tensors are on ", to_string(of_tensors), ", but the device to explain is ",
                        device.is_gpu() ? "a GPU." : "the CPU."));
}

}  // namespace tokenyard
