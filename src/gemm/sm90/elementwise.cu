// The two passes that unusual layouts need around the GEMM.
#include <algorithm>

#include "gemm/activate.h"
#include "gemm/sm90/tile_queue.cuh"

namespace tokenyard::sm90 {
namespace {

constexpr int kWarps = 32;
constexpr int kGateColumns = 128;

__global__ void __launch_bounds__(kWarps* gpu::kWarp) apply_gate(const __grid_constant__ GateArgs args) {
  gpu::await_previous_kernel();
  const EpilogueArgs& epilogue = args.epilogue;
  TileQueue queue(args.list, {kRowUnit, ceil_div(epilogue.n, kGateColumns)});
  Tile tile{};
  const gpu::WarpShare share(gpu::warp_index(), kWarps);
  for (std::int64_t number = share.first; queue.find(number, tile); number += share.stride) {
    const int end = min((tile.column + 1) * kGateColumns, epilogue.n);
    for (int column = tile.column * kGateColumns + gpu::lane_index(); column < end; column += gpu::kWarp) {
      const float gate_bias = epilogue.bias[0] ? epilogue.bias[0].real(tile.group, column) : 0.0F;
      const float up_bias = epilogue.bias[1] ? epilogue.bias[1].real(tile.group, column) : 0.0F;
      with_kind<true>(epilogue.activation.kind, [&](auto kind) {
        for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
          const float value =
              activate<decltype(kind)::value>(epilogue.activation, args.gate.real(row, column) + gate_bias,
                                              args.up.real(row, column) + up_bias);
          epilogue.out.row(row).at<std::uint16_t>(column) =
              epilogue.out.dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
        }
      });
    }
  }
}

struct CopyArgs {
  const std::uint16_t* from;
  std::uint16_t* to;
  std::int64_t shape[3];
  std::int64_t strides[3];
  std::int64_t line;  // The copy's stride.
};

__global__ void __launch_bounds__(kWarps* gpu::kWarp) copy_lines(const __grid_constant__ CopyArgs args) {
  gpu::await_previous_kernel();
  const gpu::WarpShare share(gpu::warp_index(), kWarps);
  for (std::int64_t line = share.first; line < args.shape[0] * args.shape[1]; line += share.stride) {
    const std::uint16_t* from =
        args.from + line / args.shape[1] * args.strides[0] + line % args.shape[1] * args.strides[1];
    for (int i = gpu::lane_index(); i < args.shape[2]; i += gpu::kWarp)
      args.to[line * args.line + i] = from[i * args.strides[2]];
  }
}

const gpu::Kernel kApplyGate(apply_gate);
const gpu::Kernel kCopyLines(copy_lines);

}  // namespace

void launch_gate(const gpu::Queue& queue, const GateArgs& args) {
  kApplyGate.launch(queue, {queue.sms, kWarps * gpu::kWarp}, args);
}

Tensor aligned_copy(const Tensor& tensor, const gpu::Queue& queue, const Context& context) {
  const int last = tensor.ndim - 1;
  const std::int64_t line = round_up<std::int64_t>(tensor.shape[last], 8);
  const Tensor copy =
      last == 1 ? context.allocate({tensor.shape[0], line}, tensor.dtype, tensor.device)
                : context.allocate({tensor.shape[0], tensor.shape[1], line}, tensor.dtype, tensor.device);
  CopyArgs args{tensor.as<std::uint16_t>(), copy.as<std::uint16_t>(), {1, 1, 1}, {}, line};
  std::copy_n(tensor.shape.begin(), tensor.ndim, args.shape + 2 - last);
  std::copy_n(tensor.strides.begin(), tensor.ndim, args.strides + 2 - last);
  kCopyLines.launch(queue, {queue.sms, kWarps * gpu::kWarp}, args);
  return copy.slice(last, 0, tensor.shape[last]);
}

}  // namespace tokenyard::sm90
