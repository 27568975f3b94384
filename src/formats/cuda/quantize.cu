#include "formats/cuda/row_quantizer.cuh"
#include "formats/values.h"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 32;

struct QuantizeArgs {
  QuantizeJob job;
  Tiles128 tiles;
};

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    quantize_matrix(const __grid_constant__ QuantizeArgs args) {
  await_previous_kernel();

  const WarpShare share(warp_index(), kWarps);
  if (args.job.format == Format::kFp8Block) {
    for (std::int64_t index = share.first; index < args.tiles.count(); index += share.stride) {
      const Tiles128::Span span = args.tiles.span(index);
      RowQuantizer(args.job, 0, span.skipped).quantize_tile(span);
    }
  } else {
    RowQuantizer(args.job, 0).quantize_rows(args.tiles.rows, share);
  }
}

const Kernel kQuantize(quantize_matrix);

}  // namespace

void quantize(const QuantizeJob& job, const Tiles128& tiles, Device device, const Context& context) {
  const Queue queue(device, context);
  kQuantize.launch(queue, {queue.sms, kWarps * kWarp}, {job, tiles});
}

}  // namespace tokenyard::gpu
