// Turns a problem and its KernelPlan into the argument of Hopper's kernel for a few rows, and launches that.
#include "gemm/sm90/split_k/args.h"
#include "gemm/tma/tensor_map.h"

namespace tokenyard::sm90::split_k {
namespace {

// What an SM reads in the time that the next kernel takes to start on its own weights.
constexpr int kLeadBytes = 96 * 1024;

Args args_of(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue) {
  const Weights& w = problem.w;
  const PdlRole role = plan.tiles.pdl_role;
  const SharedLayout layout(w, plan.tiles.m, role == PdlRole::kPrimary);
  Args args{.batch_rows = plan.tiles.m,
            .descriptor_step = 2 * static_cast<std::uint64_t>(plan.tiles.m),
            .blocks = queue.sms,
            .layout = layout,
            .secondary = role == PdlRole::kSecondary,
            .rows = Matrix(problem.rows.data),
            .row_scales = Matrix(problem.rows.scales),
            .k = w.k(),
            .spans = ceil_div(layout.padded_k, kSpanWidth),
            .row_format = problem.rows.format == Format::kPlain ? problem.round_rows_to : problem.rows.format,
            .steps = ceil_div(w.k(), stage_width(w)),
            .evict_weights_first = plan.tiles.evict_weights_first,
            .epilogue = gpu::EpilogueArgs(problem)};
  const bool starts_next = role == PdlRole::kPrimary || (args.secondary && problem.chain->starts_next_kernel);
  args.lead = starts_next ? kLeadBytes / args.layout.stage_bytes : -1;
  if (is_repacked(w)) args.panels = PanelArgs(problem);
  args.tiles = is_repacked(w) ? args.panels.count : ceil_div(w.n(), kPanelRows);
  args.halves = problem.up && !args.panels.interleaved ? 2 : 1;
  for (int half = 0; half < 2; ++half) {
    const Weights& own = half == 0 ? w : problem.up_or_w();
    args.views[half] = WeightView(own);
    if (!is_repacked(w) && half < args.halves)
      args.maps[half] =
          tma::stack_map(own.data, L2Promotion::k256Bytes, kPanelRows, stage_width(w) / kStageLines);
  }
  return args;
}

void launch(const Args& args, const GemmProblem& problem, const gpu::Queue& queue) {
  const auto kernel_for = is_wide(args.batch_rows) ? wide_kernel_for : narrow_kernel_for;
  kernel_for(problem.w, problem.rows.data.dtype)
      .launch(queue, {queue.sms, block_threads(args.batch_rows), args.layout.bytes}, args);
}

}  // namespace

void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue) {
  Args args = args_of(problem, plan, queue);
  args.list = {problem.groups, problem.rows.data.shape[0]};
  launch(args, problem, queue);
}

void launch(const GemmProblem& problem, const Slots& slots, const KernelPlan& plan, const gpu::Queue& queue) {
  Args args = args_of(problem, plan, queue);
  args.ids = Matrix(slots.ids);
  args.slots = static_cast<int>(slots.ids.elements());
  args.top_k = static_cast<int>(slots.ids.shape[1]);
  args.list.groups = problem.w.groups();
  args.epilogue.row_weights = slots.weights;
  if (!args.secondary) args.slots_a_row = args.top_k;
  launch(args, problem, queue);
}

}  // namespace tokenyard::sm90::split_k
