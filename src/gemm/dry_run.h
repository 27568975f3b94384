// A Launcher that runs nothing, and lists what it is asked to. Its context hands out addresses that have no
// memory behind them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gemm/common/launcher.h"
#include "gemm/plan.h"
#include "tokenyard/explain.h"

namespace tokenyard {

class DryRun final : public Launcher {
 public:
  explicit DryRun(const ExplainOptions& on);
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  KernelPlan plan(const GemmProblem& problem) const override;
  void gemm(std::string_view name, const GemmProblem& problem) const override;
  void convert_rows(const Values& from, const Values& to, const Spans& groups) const override;
  void quantize_weights(const QuantizeJob& job, const Tiles128& tiles, Device device) const override;

  // Lists a kernel, with the passes since the one before. `weights` is as in FallbackLog::note.
  void add(std::string_view name, const KernelPlan& plan, const Tensor& weights) const;

  std::vector<KernelChoice>& choices() const { return choices_; }

 private:
  void add_unfused(std::string_view name, const GemmProblem& problem, const KernelPlan& plan) const;

  ExplainOptions on_;
  Context addresses_;

  // Callers hold a Launcher as const, since the real one has no state.
  mutable std::uintptr_t next_address_ = std::uintptr_t{1} << 60;
  mutable std::vector<std::string> passes_;
  mutable std::vector<KernelChoice> choices_;
};

// That the tensors of a call are on a device of the kind that it is explained for.
void require_same_kind(Device of_tensors, const DeviceInfo& device);

}  // namespace tokenyard
