// Fits a problem to the Hopper kernel: its weight layout, its tiles and its tensor maps.
#include <algorithm>
#include <utility>

#include "gemm/problem.h"
#include "gemm/sm90/args.h"
#include "gemm/sm90/tensor_map.h"

namespace tokenyard::sm90 {
namespace {

// In elements.
std::int64_t distance(const Tensor& from, const Tensor& to) {
  return (reinterpret_cast<std::intptr_t>(to.data) - reinterpret_cast<std::intptr_t>(from.data)) / 2;
}

// One tensor map must cover both gate and up.
bool can_fuse_gate(const Tensor& gate, const Tensor& up) {
  return has_lines(gate, 2) && gate.strides == up.strides && gate.shape[1] % 8 == 0 &&
         valid_stride(std::abs(distance(gate, up)));
}

GroupList group_list(const GemmProblem& problem) {
  return {Matrix(problem.groups.starts), Matrix(problem.groups.counts), static_cast<int>(problem.w.shape[0]),
          static_cast<int>(problem.rows.shape[0])};
}

EpilogueArgs epilogue_args(const GemmProblem& problem) {
  return {.out = Matrix(problem.out),
          .n = static_cast<int>(problem.out.shape[1]),
          .out_by_tma = has_lines(problem.out, 1) && problem.out.shape[1] % 8 == 0,
          .bias = {Matrix(problem.bias), Matrix(problem.up_bias)},
          .row_weights = Matrix(problem.row_weights),
          .activated = problem.activation.has_value(),
          .activation = problem.activation.value_or(Activation{})};
}

CUtensorMap weight_map(const GemmProblem& problem, WeightLayout layout) {
  const Tensor& w = problem.w;
  const Axis groups{w.shape[0], w.strides[0], 1};
  const Axis k{w.shape[2], w.strides[2], kTileDepth};
  if (problem.up) {
    const std::int64_t gap = distance(w, *problem.up);
    return tensor_map(gap > 0 ? w.data : problem.up->data,
                      {k,
                       {8, w.strides[1], 8},
                       {2, std::abs(gap), 2},
                       {w.shape[1] / 8, 8 * w.strides[1], kTileWeights / 16},
                       groups});
  }
  if (layout == WeightLayout::kPlain)
    return tensor_map(w.data, {k, {w.shape[1], w.strides[1], kTileWeights}, groups});
  return tensor_map(w.data, {{w.shape[1], 1, kTileWeights / kConsumers}, k, groups});
}

CUtensorMap matrix_map(const Tensor& matrix, int box_rows, int box_columns) {
  return tensor_map(matrix.data,
                    {{matrix.shape[1], 1, box_columns}, {matrix.shape[0], matrix.strides[0], box_rows}});
}

template <DType kType>
void launch_layout(WeightLayout layout, const gpu::Queue& queue, const gpu::Grid& grid,
                   const GemmArgs& args) {
  switch (layout) {
    case WeightLayout::kPlain: return launch<kType, WeightLayout::kPlain>(queue, grid, args);
    case WeightLayout::kTransposed: return launch<kType, WeightLayout::kTransposed>(queue, grid, args);
    case WeightLayout::kGated: return launch<kType, WeightLayout::kGated>(queue, grid, args);
  }
}

void run_kernel(const GemmProblem& problem, WeightLayout layout, const gpu::Queue& queue) {
  GemmArgs args{};
  args.list = group_list(problem);
  args.epilogue = epilogue_args(problem);
  if (problem.up && distance(problem.w, *problem.up) < 0) {
    args.epilogue.up_first = true;
    std::swap(args.epilogue.bias[0], args.epilogue.bias[1]);
  }

  const std::int64_t hint = problem.groups.expected_rows;
  const int tile_rows = choose_tile_rows(hint > 0 ? hint : args.list.capacity / args.list.groups);
  const int columns = ceil_div(args.epilogue.n, tile_columns(layout));
  // Large tiles would ask more of L2 than it gives, so two blocks share each load of the rows.
  args.cluster = tile_rows > 64 && columns > 1 && queue.sms > 1 ? 2 : 1;
  args.tiling = {tile_rows, ceil_div(columns, args.cluster)};
  args.depth_steps = ceil_div(static_cast<int>(problem.rows.shape[1]), kTileDepth);
  args.stage_bytes = kWeightBytes + tile_rows * kLineBytes;
  args.stages = std::min(kPipelineBytes / args.stage_bytes, kMostStages);

  args.weights = weight_map(problem, layout);
  for (int box = 0; 8 << box <= tile_rows / args.cluster; ++box)
    args.rows[box] = matrix_map(problem.rows, 8 << box, kTileDepth);
  if (args.epilogue.out_by_tma)
    args.out = matrix_map(problem.out, kRowUnit, tile_columns(layout) / kConsumers);

  const gpu::Grid grid{queue.sms / args.cluster * args.cluster, kThreads, kSharedBytes, args.cluster};
  if (problem.rows.dtype == DType::kBFloat16) {
    launch_layout<DType::kBFloat16>(layout, queue, grid, args);
  } else {
    launch_layout<DType::kFloat16>(layout, queue, grid, args);
  }
}

void run_ungated(GemmProblem problem, const gpu::Queue& queue, const Context& context) {
  if (!has_lines(problem.w, 2) && has_lines(problem.w, 1))
    return run_kernel(problem, WeightLayout::kTransposed, queue);
  if (!has_lines(problem.w, 2)) problem.w = aligned_copy(problem.w, queue, context);
  run_kernel(problem, WeightLayout::kPlain, queue);
}

// Gate and up go through memory, and a pass of its own applies the activation.
void run_unfused(const GemmProblem& problem, const Tensor& up_weights, const gpu::Queue& queue,
                 const Context& context) {
  const std::int64_t n = problem.w.shape[1];
  const std::int64_t half = round_up<std::int64_t>(n, 8);
  const Tensor both =
      context.allocate({problem.rows.shape[0], 2 * half}, problem.rows.dtype, problem.rows.device);
  const auto multiply = [&](const Tensor& w, const Tensor& out) {
    run_ungated({.rows = problem.rows, .w = w, .groups = problem.groups, .out = out}, queue, context);
  };
  Tensor gate = both.slice(1, 0, n);
  Tensor up = both.slice(1, half, n);
  if (problem.w.strides == up_weights.strides && problem.w.strides[1] == 2 &&
      distance(problem.w, up_weights) == 1) {
    // Interleaved and transposed: TMA can read the two only together.
    Tensor whole = problem.w;
    whole.shape[1] = 2 * n;
    whole.strides[1] = 1;
    multiply(whole, both.slice(1, 0, 2 * n));
    gate = both.slice(1, 0, n, 2);
    up = both.slice(1, 1, n, 2);
  } else {
    multiply(problem.w, gate);
    multiply(up_weights, up);
  }
  launch_gate(queue, {group_list(problem), Matrix(gate), Matrix(up), epilogue_args(problem)});
}

}  // namespace

void run(const GemmProblem& given, const Context& context) {
  const gpu::OnDevice on(given.rows.device);
  const gpu::Queue queue(given.rows.device, context);
  GemmProblem problem = given;
  if (!has_lines(problem.rows, 1)) problem.rows = aligned_copy(problem.rows, queue, context);
  if (!problem.up) return run_ungated(problem, queue, context);
  if (can_fuse_gate(problem.w, *problem.up)) return run_kernel(problem, WeightLayout::kGated, queue);
  run_unfused(problem, *problem.up, queue, context);
}

}  // namespace tokenyard::sm90
