// Fits a problem to a Hopper kernel: its weight layout, its tiles and its tensor maps.
#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "gemm/sm90/args.h"
#include "gemm/sm90/tuning.h"
#include "gemm/tma/tensor_map.h"

namespace tokenyard::sm90 {
namespace {

using gpu::is_aligned_along;

const Weights& second_of(const GemmProblem& problem) { return problem.up ? *problem.up : problem.w; }

std::int64_t bytes_between(const Tensor& from, const Tensor& to) {
  return reinterpret_cast<std::intptr_t>(to.data) - reinterpret_cast<std::intptr_t>(from.data);
}

int scale_slot_bytes(const GemmProblem& problem) {
  if (problem.w.format == Format::kFp8Block) return kFp8ScaleBytes;
  const bool aligned =
      is_aligned_along(problem.w.scales, 2) && is_aligned_along(second_of(problem).scales, 2);
  return k4Bit.weights * (kScaleChunkBytes + (aligned ? 0 : 4));
}

// The most loads of scales that so many neighbouring stages can be using. Each tile starts a load afresh.
int scale_slots(Format format, int stages, int k_steps) {
  if (!has_4_bits(format)) return stages;
  const int stages_a_load = kScaleChunkBytes * block_width(format) / k4Bit.depth;
  const int cut_short = k_steps % stages_a_load == 0 ? 0 : ceil_div(stages - 1, k_steps);
  return std::min(stages, 1 + ceil_div(stages - 1, stages_a_load) + cut_short);
}

// All but the weights' maps and the result's.
GemmArgs common_args(const GemmProblem& problem, const gpu::Queue& queue, const TileConfig& shape,
                     int tile_rows) {
  const Tensor& rows = problem.rows.data;
  const int columns = ceil_div(problem.w.n(), shape.columns(problem.up.has_value()));
  // Rows that outweigh their weights would ask more of L2 than it gives, so two blocks share their loads.
  const bool paired = has_many_rows(problem) || has_4_bits(problem.w.format);
  const int cluster = paired && columns > 1 && queue.sms > 1 ? 2 : 1;
  GemmArgs args{
      .list = {problem.groups, rows.shape[0]},
      .tiling = {tile_rows, ceil_div(columns, cluster), cluster},
      .k_steps = ceil_div(problem.w.k(), shape.depth),
      .stage_bytes = shape.weight_bytes() + tile_rows * shape.row_lines * kLineBytes,
      .scale_count = static_cast<int>(problem.w.scales.shape[2]),
      // A kernel that starts early holds its SMs early, which a share of the device has no room for.
      .pdl_role = queue.whole_device ? problem.pdl_role : PdlRole::kNone,
      .evict_weights_first = has_few_weights(problem),
      .epilogue = gpu::EpilogueArgs(problem),
      .views = {WeightView(problem.w), WeightView(second_of(problem))},
      .row_scales = Matrix(problem.rows.scales)};
  if (shape.scaled) args.scale_bytes = scale_slot_bytes(problem);
  for (args.stages = kMaxStages;; --args.stages) {
    args.scale_slots = scale_slots(problem.w.format, args.stages, args.k_steps);
    if (args.stages * args.stage_bytes + args.scale_slots * args.scale_bytes <= shape.pipeline_bytes()) break;
  }
  args.first_stage = shape.staging_bytes;
  args.first_scales = args.first_stage + args.stages * args.stage_bytes;
  for (int box = 0; 8 << box <= tile_rows; ++box)
    args.rows[box] = matrix_map(rows, promotion_for(problem), 8 << box, kLineBytes);
  return args;
}

// A counter for each of two linked products, so that nothing need run between them.
Tensor tile_counters(const GemmProblem& problem, const gpu::Queue& queue, const Context& context) {
  if (problem.pdl_role == PdlRole::kSecondary && problem.shared_counters->data != nullptr)
    return problem.shared_counters->slice(0, 1, 1);
  if (problem.pdl_role == PdlRole::kSecondary || !worth_claiming(problem)) return {};
  if (const Tensor& table = problem.groups.table; table.data != nullptr)
    return table.slice(1, offsetof(RunTable, tile_counter) / sizeof(int), 1);
  Tensor counters = context.allocate({2}, DType::kInt32, queue.device);
  gpu::check(cudaMemsetAsync(counters.data, 0, 2 * sizeof(int), queue.stream), "cudaMemsetAsync");
  if (problem.pdl_role == PdlRole::kPrimary) *problem.shared_counters = counters;
  return counters;
}

template <class Args>
void launch(const gpu::Kernel<Args>& kernel, const TileConfig& shape, const GemmProblem& problem, Args& args,
            const gpu::Queue& queue, const Context& context) {
  const Tensor counter = tile_counters(problem, queue, context);
  args.counter = counter.as<int>();
  const int cluster = args.tiling.cluster;
  kernel.launch(queue, {queue.sms / cluster * cluster, shape.threads(), kSharedBytes, cluster}, args);
}

// `rows` weight rows by `depth` elements at a time.
CUtensorMap line_map(const Tensor& w, L2Promotion promotion, int rows, int depth) {
  return tensor_map(
      w, promotion,
      {{w.shape[2], 1, depth}, {w.shape[1], w.strides[1], rows}, {w.shape[0], w.strides[0], 1}});
}

constexpr int kTileK = 64;  // Of a swap_ab tile's stage, in elements of 16 bits or of two 4-bit values.

CUtensorMap transposed_map(const Tensor& w, L2Promotion promotion) {
  return tensor_map(
      w, promotion,
      {{w.shape[1], 1, kWgmmaM}, {w.shape[2], w.strides[2], kTileK}, {w.shape[0], w.strides[0], 1}});
}

CUtensorMap swap_ab_map(const GemmProblem& problem, const TileConfig& shape, WeightLayout layout) {
  const Tensor& w = problem.w.data;
  const L2Promotion promotion = promotion_for(problem);
  if (layout == WeightLayout::kPlain) return line_map(w, promotion, shape.weights, kTileK);
  if (layout == WeightLayout::kTransposed) return transposed_map(w, promotion);
  const Axis groups{w.shape[0], w.strides[0], 1};
  const Axis k{w.shape[2], w.strides[2], kTileK};
  const Tensor& up = second_of(problem).data;
  const std::int64_t gap = bytes_between(w, up) / size_of(w.dtype);
  return tensor_map(gap > 0 ? w : up, promotion,
                    {k,
                     {8, w.strides[1], 8},
                     {2, std::abs(gap), 2},
                     {w.shape[1] / 8, 8 * w.strides[1], shape.weights / 16},
                     groups});
}

template <DType kType>
const gpu::Kernel<GemmArgs>& kernel_for(Format format, WeightLayout layout) {
  if (format == Format::kMxfp4) return swap_ab_kernel<kType, Format::kMxfp4>(layout);
  if (format == Format::kNvfp4) return swap_ab_kernel<kType, Format::kNvfp4>(layout);
  return swap_ab_kernel<kType, Format::kPlain>(layout);
}

void launch_training(WeightLayout layout, const GemmProblem& problem, TrainingArgs& args,
                     const gpu::Queue& queue, const Context& context) {
  launch(problem.rows.data.dtype == DType::kBFloat16 ? training_kernel<DType::kBFloat16>(layout)
                                                     : training_kernel<DType::kFloat16>(layout),
         k16Bit, problem, args, queue, context);
}

// For 16 rows, and for a batch of them.
void set_store_maps(CUtensorMap (&maps)[2], const Tensor& to, const TileConfig& shape, bool gated) {
  const int bytes = shape.columns(gated) / shape.consumers * 2;
  maps[0] = matrix_map(to, L2Promotion::k256Bytes, kRowUnit, bytes);
  maps[1] = matrix_map(to, L2Promotion::k256Bytes, shape.subtile_rows(), bytes);
}

// All but the result's maps.
GemmArgs swap_ab_args(const GemmProblem& problem, const gpu::Queue& queue, const TileConfig& shape,
                      WeightLayout layout) {
  const int tile_rows = std::min(choose_tile_rows(expected_rows(problem)), shape.max_rows);
  GemmArgs args = common_args(problem, queue, shape, tile_rows);
  args.round_to_fp8 = problem.round_to_fp8;
  if (layout == WeightLayout::kTransposedGated) {
    const auto whole = gpu::interleaved_columns(problem.w, second_of(problem));
    args.interleaved_columns = whole.has_value();
    args.weights[0] = transposed_map(whole.value_or(problem.w).data, promotion_for(problem));
    args.weights[1] = transposed_map(whole.value_or(second_of(problem)).data, promotion_for(problem));
    return args;
  }
  if (bytes_between(problem.w.data, second_of(problem).data) < 0) {
    args.up_first = true;
    std::swap(args.epilogue.bias[0], args.epilogue.bias[1]);
    std::swap(args.views[0], args.views[1]);
  }
  args.weights[0] = swap_ab_map(problem, shape, layout);
  return args;
}

int split_of(const Weights& w) { return ceil_div(128 - w.first_row % 128, w.row_step); }

// 128 neighbouring rows must meet at most two blocks of scales, and pass from one to the other at a multiple
// of 8.
bool suits_fp8(const Weights& w) {
  return is_aligned_along(w.data, 2) && split_of(w) % 8 == 0 && w.first_row % 128 + 127 * w.row_step < 256;
}

}  // namespace

bool takes(const GemmProblem& problem) {
  const Tensor& w = problem.w.data;
  const Weights& second = second_of(problem);
  if (has_4_bits(problem.w.format)) {
    if (!is_aligned_along(w, 2) || problem.w.scales.strides[2] != 1 || second.scales.strides[2] != 1)
      return false;
  } else if (problem.w.format != Format::kPlain) {
    return false;
  }
  if (!problem.up) return is_aligned_along(w, 2) || is_aligned_along(w, 1);
  if (problem.w.format == Format::kPlain && !is_aligned_along(w, 2)) {
    const auto whole = gpu::interleaved_columns(problem.w, second);
    return whole ? is_aligned_along(whole->data, 1)
                 : is_aligned_along(w, 1) && is_aligned_along(second.data, 1);
  }
  // One tensor map must cover both gate and up.
  return is_aligned_along(w, 2) && w.strides == second.data.strides && w.shape[1] % 8 == 0 &&
         gpu::is_tma_stride(std::abs(bytes_between(w, second.data)));
}

void run(const GemmProblem& problem, const gpu::Queue& queue, const Context& context) {
  const Format format = problem.w.format;
  const TileConfig& shape = format == Format::kPlain ? k16Bit : k4Bit;
  WeightLayout layout =
      is_aligned_along(problem.w.data, 2) ? WeightLayout::kPlain : WeightLayout::kTransposed;
  if (problem.up)
    layout = layout == WeightLayout::kPlain ? WeightLayout::kGated : WeightLayout::kTransposedGated;
  GemmArgs args = swap_ab_args(problem, queue, shape, layout);
  set_store_maps(args.out, problem.out.data, shape, problem.up.has_value());
  if (problem.saved_gate && problem.saved_up) {
    TrainingArgs keeping{args};
    for (int part = 0; part < 2; ++part) {
      const Tensor& to = args.up_first == (part == 0) ? *problem.saved_up : *problem.saved_gate;
      keeping.saved_gate[part] = Matrix(to);
      set_store_maps(keeping.saved_maps[part], to, shape, true);
    }
    return launch_training(layout, problem, keeping, queue, context);
  }
  launch(problem.rows.data.dtype == DType::kBFloat16 ? kernel_for<DType::kBFloat16>(format, layout)
                                                     : kernel_for<DType::kFloat16>(format, layout),
         shape, problem, args, queue, context);
}

bool saves_preactivation(const GemmProblem& problem) {
  const auto writable = [&](const std::optional<Tensor>& to) {
    return to && to->dtype == problem.w.data.dtype && is_aligned_along(*to, 1);
  };
  return problem.w.format == Format::kPlain && is_aligned_along(problem.w.data, 2) &&
         writable(problem.saved_gate) && writable(problem.saved_up);
}

bool takes(const GemmProblem& problem, const Derivative& derivative) {
  const auto in_vec8s = [](const Matrix& matrix) { return !matrix || matrix.aligned(); };
  return problem.rows.format == Format::kPlain && is_aligned_along(problem.rows.data, 1) &&
         problem.w.format == Format::kPlain && is_aligned_along(problem.w.data, 1) &&
         derivative.width % 8 == 0 &&
         std::ranges::all_of(std::array{derivative.gate, derivative.up, derivative.d_gate, derivative.d_up,
                                        derivative.intermediate},
                             in_vec8s);
}

void run(const GemmProblem& problem, const Derivative& derivative, const gpu::Queue& queue,
         const Context& context) {
  TrainingArgs args{swap_ab_args(problem, queue, k16Bit, WeightLayout::kTransposed), derivative};
  args.out[0] = args.out[1] = args.rows[0];  // Unused, but the kernel fetches them.
  launch_training(WeightLayout::kTransposed, problem, args, queue, context);
}

bool takes_fp8(const GemmProblem& problem) {
  return problem.rows.format == Format::kFp8 && problem.w.format == Format::kFp8Block &&
         problem.out.format == (problem.activation ? Format::kFp8 : Format::kPlain) && suits_fp8(problem.w) &&
         suits_fp8(second_of(problem));
}

void run_fp8(const GemmProblem& problem, const gpu::Queue& queue, const Context& context) {
  GemmArgs args = common_args(problem, queue, kFp8, kFp8.max_rows);
  for (int half = 0; half < 2; ++half) {
    const Weights& w = half == 0 ? problem.w : second_of(problem);
    args.weights[half] = line_map(w.data, promotion_for(problem), kHalfWeights, kLineBytes);
    args.splits[half] = split_of(w);
    args.split = args.split || args.splits[half] != kHalfWeights;
  }
  args.out[0] = args.out[1] = matrix_map(problem.out.data, L2Promotion::k256Bytes, kRowUnit, kLineBytes);
  launch(fp8_kernel(problem.activation.has_value(), problem.up.has_value()), kFp8, problem, args, queue,
         context);
}

}  // namespace tokenyard::sm90
