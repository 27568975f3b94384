// Everything that a forward call launches goes through a Launcher.
//
// This one runs it. DryRun only writes it down, so ty.explain follows the very code that a call does.
#pragma once

#include <string_view>

#include "formats/scaling.h"
#include "gemm/common/spans.h"
#include "tokenyard/context.h"

namespace tokenyard {

struct GemmProblem;
struct KernelPlan;

class Launcher {
 public:
  // A context converts to the launcher that runs on it.
  Launcher(const Context& context) : context_(context) {}
  virtual ~Launcher() = default;

  const Context& context() const { return context_; }

  // What select_kernel() says of `problem`.
  virtual KernelPlan plan(const GemmProblem& problem) const;

  // `name` says which of the call's GEMMs it is.
  virtual void gemm(std::string_view name, const GemmProblem& problem) const;

  virtual void convert_rows(const Values& from, const Values& to, const Spans& groups) const;
  virtual void quantize_weights(const QuantizeJob& job, const Tiles128& tiles, Device device) const;

 private:
  const Context& context_;
};

}  // namespace tokenyard
