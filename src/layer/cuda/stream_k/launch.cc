// Launches a layer's two GEMMs for a few rows an expert.
#include "layer/cuda/stream_k/args.h"
#include "layer/local_moe.h"

namespace tokenyard::stream_k {
namespace {

const gpu::Kernel<Args>& kernel_for(Format format, DType type) {
  if (format == Format::kPlain) return kernel<Format::kPlain>(type);
  if (format == Format::kMxfp8) return kernel<Format::kMxfp8>(type);
  if (format == Format::kMxfp4) return kernel<Format::kMxfp4>(type);
  if (format == Format::kNvfp4) return kernel<Format::kNvfp4>(type);
  return is_int4(format) ? kernel<Format::kInt4G32>(type) : kernel<Format::kFp8>(type);
}

TiledWeights tiled(const GemmProblem& problem) {
  const Weights& w = problem.w;
  const int tile_columns = problem.up ? kTileWeights / 2 : kTileWeights;
  return {.halves = {WeightView(w), WeightView(problem.up_or_w())},
          .n = w.n(),
          .tile_columns = tile_columns,
          .tiles = ceil_div(w.n(), tile_columns),
          .steps = ceil_div(w.k(), step_width(w.format)),
          .row_bytes = static_cast<int>(w.data.shape[2]) * size_of(w.data.dtype),
          .scale_count = ceil_div(w.k(), block_width(w.format)),
          .block_shift = lowest_bit(block_width(w.format))};
}

// `args` has what both GEMMs share.
void launch_gemm(const gpu::Queue& queue, Args args, const GemmProblem& problem, DType type) {
  const int warps = warps_for(queue.shared_bytes);
  args.rows = Matrix(problem.rows.data);
  args.k = problem.w.k();
  args.layout = {problem.w.format, args.k, warps, args.batch_rows, args.slots, args.groups};
  args.weights = tiled(problem);
  args.row_vec8s = args.weights.steps * step_width(problem.w.format) / 8;
  args.blocks = queue.sms;
  args.warps = warps;
  args.bias[0] = Matrix(problem.bias);
  args.bias[1] = Matrix(problem.up ? problem.up_bias : problem.bias);
  args.out = Matrix(problem.out.data);
  args.first = problem.activation.has_value();
  kernel_for(problem.w.format, type).launch(queue, {queue.sms, warps * gpu::kWarp, args.layout.bytes}, args);
}

}  // namespace

void run_experts(const LayerProblem& layer, const KernelPlan& plan, const Tensor& results,
                 const Context& context) {
  const SlotGemms gemms(layer, results, context);
  const Args shared{.ids = Matrix(layer.topk_ids),
                    .slots = static_cast<int>(layer.topk_ids.elements()),
                    .top_k = static_cast<int>(layer.topk_ids.shape[1]),
                    .groups = gemms.first.w.groups(),
                    .batch_rows = plan.tiles.m,
                    .row_format = gemms.row_format,
                    .evict_weights_first = plan.tiles.evict_weights_first,
                    .topk_weights = gemms.topk_weights,
                    .activation = layer.experts.activation};
  const gpu::Queue queue(layer.x.device, context);
  launch_gemm(queue, shared, gemms.first, gemms.type);
  launch_gemm(queue, shared, gemms.second, gemms.type);
}

}  // namespace tokenyard::stream_k
