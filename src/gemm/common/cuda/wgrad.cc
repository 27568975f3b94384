// Chooses a weight gradient's kernel, and copies operands that do not lie as both kernels need.
#include "gemm/common/cuda/args.h"

namespace tokenyard::gpu {

void run(const WgradProblem& given, const Context& context) {
  const OnDevice on(given.out.device);
  const Queue queue(given.out.device, context);
  WgradProblem problem = given;
  for (Tensor* rows : {&problem.left, &problem.right}) {
    if (rows->shape[0] == 0 || is_aligned_along(*rows, 1)) continue;
    const Values copy =
        scratch_rows(Format::kPlain, rows->dtype, rows->shape[0], rows->shape[1], rows->device, context);
    gpu::convert_rows(*rows, copy, problem.groups, context);
    *rows = copy.data;
  }
  if (queue.wgmma && sm90::takes(problem)) return sm90::run(problem, queue);
  sm80::run(problem, queue);
}

bool run_fp8(const WgradProblem& problem, const Context& context) {
  const OnDevice on(problem.out.device);
  const Queue queue(problem.out.device, context);
  if (!queue.wgmma || !sm90::takes(problem)) return false;
  sm90::run_fp8(problem, queue, context);
  return true;
}

}  // namespace tokenyard::gpu
