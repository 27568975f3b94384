// Turns a problem and its KernelPlan into the argument of one of Hopper's GEMM kernels, and launches that.
#include <cstddef>
#include <cstdlib>
#include <utility>

#include "gemm/common/alignment.h"
#include "gemm/sm90/args.h"
#include "gemm/sm90/fp8_derivative.h"
#include "gemm/sm90/scale_ratios.h"
#include "gemm/tma/tensor_map.h"

namespace tokenyard::sm90 {
namespace {

using tma::Axis;
using tma::matrix_map;
using tma::stack_map;
using tma::tensor_map;

// All but the weights' maps and the result's.
GemmArgs common_args(const GemmProblem& problem, const KernelPlan& plan) {
  const Tensor& rows = problem.rows.data;
  const TilePlan& tiles = plan.tiles;
  const int first_stage = config_of(plan).staging_bytes;
  const int cluster_rows = config_of(plan).gathers ? tiles.cluster * tiles.m : tiles.m;
  GemmArgs args{.list = {problem.groups, rows.shape[0]},
                .tiling = {cluster_rows, tiles.column_clusters, tiles.cluster},
                .k_steps = ceil_div(problem.w.k(), tiles.k),
                .stages = tiles.stages,
                .stage_bytes = tiles.stage_bytes,
                .first_stage = first_stage,
                .first_scales = first_stage + tiles.stages * tiles.stage_bytes,
                .scale_slots = tiles.scale_slots,
                .scale_bytes = tiles.scale_slot_bytes,
                .pdl_role = tiles.pdl_role,
                .evict_weights_first = tiles.evict_weights_first,
                .epilogue = gpu::EpilogueArgs(problem),
                .views = {WeightView(problem.w), WeightView(problem.up_or_w())},
                .row_scales = Matrix(problem.rows.scales)};
  for (int box = 0; 8 << box <= tiles.m; ++box)
    args.rows[box] = matrix_map(rows, tiles.promotion, 8 << box, kLineBytes);
  if (problem.gathered) args.gather = gather_args(*problem.gathered);
  return args;
}

// A zeroed counter, or nothing. A primary GEMM clears its secondary's too, so that nothing runs between them.
// So a secondary has a counter if its primary had one, whatever its own plan says.
Tensor tile_counter(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                    const Context& context) {
  const bool secondary = problem.pdl_role == PdlRole::kSecondary;
  if (problem.chain != nullptr && problem.chain->counters.data != nullptr)
    return problem.chain->counters.slice(0, secondary ? 1 : 0, 1);
  if (secondary) return {};
  if (!plan.tiles.dynamic_scheduling) return {};
  if (const Tensor& table = problem.groups.table; table.data != nullptr)
    return table.slice(1, offsetof(RunTable, tile_counter) / sizeof(int), 1);
  Tensor counters =
      context.allocate({GemmChain::kTileCounters + problem.w.groups()}, DType::kInt32, queue.device);
  gpu::check(cudaMemsetAsync(counters.data, 0, counters.elements() * sizeof(int), queue.stream),
             "cudaMemsetAsync");
  if (problem.pdl_role == PdlRole::kPrimary) problem.chain->counters = counters;
  return counters;
}

void link_chain(GemmArgs& args, const GemmProblem& problem, const KernelPlan& plan) {
  const TilePlan& tiles = plan.tiles;
  if (tiles.pdl_role == PdlRole::kNone) return;
  GemmChain& chain = *problem.chain;
  args.starts_next_kernel = tiles.pdl_role == PdlRole::kPrimary || chain.starts_next_kernel;
  if (!chain.overlaps || chain.counters.data == nullptr) return;
  args.progress.counts = chain.counters.as<unsigned>() + GemmChain::kTileCounters;
  if (tiles.pdl_role == PdlRole::kSecondary) {
    args.progress.a_row = chain.progress_a_row;
    return;
  }
  args.progress.reported_rows = tiles.reported_rows;
  chain.progress_a_row =
      tiles.column_clusters * tiles.cluster * config_of(plan).consumers * kWarpgroup / gpu::kWarp;
}

template <class Args>
void launch_persistent(const gpu::Kernel<Args>& kernel, Args& args, const GemmProblem& problem,
                       const KernelPlan& plan, const gpu::Queue& queue, const Context& context) {
  const Tensor counter = tile_counter(problem, plan, queue, context);
  args.counter = counter.as<int>();
  link_chain(args, problem, plan);
  const int cluster = plan.tiles.cluster;
  kernel.launch(queue, {queue.sms / cluster * cluster, threads_of(plan), kSharedBytes, cluster}, args);
}

CUtensorMap transposed_map(const Tensor& w, L2Promotion promotion) {
  return tensor_map(
      w, promotion,
      {{w.shape[1], 1, kWgmmaM}, {w.shape[2], w.strides[2], k16Bit.k}, {w.shape[0], w.strides[0], 1}});
}

// One map for both, whose boxes alternate 8 rows of each.
CUtensorMap gated_map(const Tensor& gate, const Tensor& up, L2Promotion promotion, int rows, int box_k) {
  const std::int64_t gap = bytes_between(gate, up) / size_of(gate.dtype);
  const Axis k{gate.shape[2], gate.strides[2], box_k};
  const Axis eight_rows{8, gate.strides[1], 8};
  const Axis gate_or_up{2, std::abs(gap), 2};
  const Axis eights{gate.shape[1] / 8, 8 * gate.strides[1], rows / 16};
  const Axis groups{gate.shape[0], gate.strides[0], 1};
  return tensor_map(gap > 0 ? gate : up, promotion, {k, eight_rows, gate_or_up, eights, groups});
}

// For 16 rows, and for a whole subtile.
void set_store_maps(CUtensorMap (&maps)[2], const Tensor& to, const TileConfig& config, bool gated) {
  const int bytes = config.columns(gated) / config.consumers * 2;
  maps[0] = matrix_map(to, L2Promotion::k256Bytes, kRowUnit, bytes);
  maps[1] = matrix_map(to, L2Promotion::k256Bytes, config.subtile_rows(), bytes);
}

// All but the result's maps.
GemmArgs swap_ab_args(const GemmProblem& problem, const KernelPlan& plan) {
  GemmArgs args = common_args(problem, plan);
  args.round_to_fp8 = problem.round_to_fp8;
  const Tensor& w = problem.w.data;
  const Tensor& up = problem.up_or_w().data;
  const L2Promotion promotion = plan.tiles.promotion;
  const TileConfig& config = config_of(plan);
  if (config.repacked) {
    args.panels = PanelArgs(problem);
    return args;
  }
  const int box_k = config.weight_line_bytes / size_of(w.dtype);
  if (config.scaled) args.chunks = ScaleChunks(problem, config);
  if (problem.w.format == Format::kFp8Row) {
    // To a kernel, a scale for a whole weight row is an outer scale.
    for (WeightView& view : args.views) {
      view.planes.of[kOuter] = std::exchange(view.planes.of[kScales], {});
      view.group_steps[kOuter] = std::exchange(view.group_steps[kScales], 0);
    }
  }
  switch (plan.layout) {
    case WeightLayout::kPlain: args.weights[0] = stack_map(w, promotion, plan.tiles.n, box_k); break;
    case WeightLayout::kTransposed: args.weights[0] = transposed_map(w, promotion); break;
    case WeightLayout::kGated:
      // The blocks of a cluster that gathers load half of the weights each.
      args.weights[0] = gated_map(w, up, promotion, plan.tiles.n / (config.gathers ? 2 : 1), box_k);
      args.up_first = bytes_between(w, up) < 0;
      if (args.up_first) {
        std::swap(args.epilogue.bias[0], args.epilogue.bias[1]);
        std::swap(args.views[0], args.views[1]);
      }
      break;
    case WeightLayout::kTransposedGated: {
      const auto whole = interleaved_columns(problem.w, problem.up_or_w());
      args.interleaved_columns = whole.has_value();
      args.weights[0] = transposed_map(whole ? whole->data : w, promotion);
      args.weights[1] = transposed_map(whole ? whole->data : up, promotion);
    }
  }
  return args;
}

template <DType kType>
const gpu::Kernel<GemmArgs>& swap_ab_kernel_for(Format format, const KernelPlan& plan) {
  if (plan.kernel == KernelKind::kHopper16Bit) return swap_ab_kernel<kType>(plan.layout);
  const bool tall = plan.tiles.m > kShortRows;
  const bool gated = plan.layout == WeightLayout::kGated;
  if (plan.kernel == KernelKind::kHopperRepackedFp8) {
    return is_int4(format) ? quantized_kernel<kType, QuantizedLoop::kRepackedInt4Fp8>(tall, gated)
                           : quantized_kernel<kType, QuantizedLoop::kRepackedMxfp4Fp8>(tall, gated);
  }
  if (plan.kernel == KernelKind::kHopperRepackedFp8Blocks)
    return quantized_kernel<kType, QuantizedLoop::kRepackedMxfp4Fp8Blocks>(tall, gated);
  if (plan.kernel == KernelKind::kHopperRepacked) {
    if (is_int4(format)) return quantized_kernel<kType, QuantizedLoop::kRepackedInt4>(tall, gated);
    return format == Format::kMxfp4 ? quantized_kernel<kType, QuantizedLoop::kRepackedMxfp4>(tall, gated)
                                    : quantized_kernel<kType, QuantizedLoop::kRepackedNvfp4>(tall, gated);
  }
  if (plan.kernel == KernelKind::kHopperFp8Row)
    return quantized_kernel<kType, QuantizedLoop::kFp8Row>(tall, gated);
  if (plan.kernel == KernelKind::kHopper4BitFp8)
    return quantized_kernel<kType, QuantizedLoop::kMxfp4Fp8>(tall, gated);
  if (format == Format::kMxfp4) return quantized_kernel<kType, QuantizedLoop::kMxfp4>(tall, gated);
  if (format == Format::kNvfp4) return quantized_kernel<kType, QuantizedLoop::kNvfp4>(tall, gated);
  if (is_int4(format)) return quantized_kernel<kType, QuantizedLoop::kInt4>(tall, gated);
  return quantized_kernel<kType, QuantizedLoop::kE4m3>(tall, gated);
}

template <DType kType>
const gpu::Kernel<TrainingArgs>& training_kernel_for(const KernelPlan& plan) {
  return plan.kernel == KernelKind::kHopperGathering ? gathering_kernel<kType>(plan.layout)
                                                     : training_kernel<kType>(plan.layout);
}

void launch_training(TrainingArgs& args, const GemmProblem& problem, const KernelPlan& plan,
                     const gpu::Queue& queue, const Context& context) {
  const auto& kernel = problem.rows.data.dtype == DType::kBFloat16
                           ? training_kernel_for<DType::kBFloat16>(plan)
                           : training_kernel_for<DType::kFloat16>(plan);
  launch_persistent(kernel, args, problem, plan, queue, context);
}

void launch_swap_ab(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                    const Context& context) {
  const TileConfig& config = config_of(plan);
  GemmArgs args = swap_ab_args(problem, plan);
  set_store_maps(args.out, problem.out.data, config, problem.up.has_value());
  if (problem.saved_gate && problem.saved_up) {
    TrainingArgs saving{args};
    for (int part = 0; part < 2; ++part) {
      const Tensor& to = args.up_first == (part == 0) ? *problem.saved_up : *problem.saved_gate;
      saving.saved[part] = Matrix(to);
      set_store_maps(saving.saved_maps[part], to, config, true);
    }
    return launch_training(saving, problem, plan, queue, context);
  }
  Tensor ratios;
  if (config.rescales_rows) {
    ratios = scale_ratios(problem, plan, queue, context);
    args.row_scales = Matrix(ratios);
    args.list.scale_skip = 0;
  }
  const auto& kernel = problem.out.data.dtype == DType::kBFloat16
                           ? swap_ab_kernel_for<DType::kBFloat16>(problem.w.format, plan)
                           : swap_ab_kernel_for<DType::kFloat16>(problem.w.format, plan);
  launch_persistent(kernel, args, problem, plan, queue, context);
}

// All but the result's maps.
GemmArgs fp8_args(const GemmProblem& problem, const KernelPlan& plan) {
  GemmArgs args = common_args(problem, plan);
  for (int half = 0; half < 2; ++half) {
    const Weights& w = half == 0 ? problem.w : problem.up_or_w();
    args.weights[half] = stack_map(w.data, plan.tiles.promotion, kHalfWeights, kLineBytes);
    args.splits[half] = w.rows_in_first_block();
    args.split = args.split || args.splits[half] != kHalfWeights;
  }
  return args;
}

void launch_fp8(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                const Context& context) {
  GemmArgs args = fp8_args(problem, plan);
  args.out[0] = args.out[1] = matrix_map(problem.out.data, L2Promotion::k256Bytes, kRowUnit, kLineBytes);
  if (problem.saved_gate && problem.saved_up) {
    TrainingArgs saving{args};
    for (int part = 0; part < 2; ++part) {
      const Tensor& to = part == 0 ? *problem.saved_gate : *problem.saved_up;
      saving.saved[part] = Matrix(to);
      saving.saved_maps[part][0] = matrix_map(to, L2Promotion::k256Bytes, kRowUnit, kLineBytes);
    }
    return launch_persistent(saving_fp8_kernel(), saving, problem, plan, queue, context);
  }
  launch_persistent(fp8_kernel(problem.activation.has_value(), problem.up.has_value()), args, problem, plan,
                    queue, context);
}

}  // namespace

void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
            const Context& context) {
  if (plan.kernel == KernelKind::kHopperFp8) return launch_fp8(problem, plan, queue, context);
  launch_swap_ab(problem, plan, queue, context);
}

void launch(const GemmProblem& problem, const Derivative& derivative, const KernelPlan& plan,
            const gpu::Queue& queue, const Context& context) {
  TrainingArgs args{swap_ab_args(problem, plan), derivative};
  args.out[0] = args.out[1] = args.rows[0];  // Unused, but the kernel prefetches them.
  launch_training(args, problem, plan, queue, context);
}

Derived differentiate_to_fp8(const GemmProblem& problem, const Derivative& derivative, bool apart,
                             const KernelPlan& plan, const Context& context) {
  const Device device = problem.rows.data.device;
  const gpu::OnDevice on(device);
  const DType dtype = derivative.gate.dtype;
  const int width = derivative.width;
  const auto allocate = [&](int columns, bool with_rows) {
    return wgrad::allocate_operand(problem.rows.data.shape[0], problem.w.groups(), columns, dtype, with_rows,
                                   device, context);
  };
  const Operand first = allocate(apart ? width : 2 * width, true);
  const Operand second = apart ? allocate(width, true) : first;
  const Operand intermediate = allocate(width, false);
  Fp8DerivativeArgs args{fp8_args(problem, plan), derivative, wgrad::Destination(first),
                         wgrad::Destination(second, apart ? 0 : width / wgrad::kPanelColumns),
                         wgrad::Destination(intermediate)};
  args.out[0] = args.out[1] = args.rows[0];  // Unused, but the kernel prefetches them.
  launch_persistent(fp8_derivative_kernel(dtype), args, problem, plan, gpu::Queue(device, context), context);
  return {{first, second}, intermediate.columns};
}

}  // namespace tokenyard::sm90
