// What becomes of a tile's sums. Each consumer leaves its own in shared memory, and goes on. Two more warps
// add them in order, a thread for each column, apply the bias and the activation, and store each row in its
// place.
#pragma once

#include "gemm/common/activate.h"
#include "gemm/sm90/split_k/mainloop.cuh"

namespace tokenyard::sm90::split_k {

// Tiles take turns in two buffers. Each has a barrier that says that it is full, and one that it has been
// read.
class TileSums {
 public:
  __device__ explicit TileSums(const Args& args) : args_(args) {}

  // For the consumers.
  __device__ __forceinline__ void store(int consumer, int half, const Acc& sums) {
    if (half == 0 && tiles_ >= 2) gpu::sync_threads(kFirstRead + buffer_of(tiles_), kBoth);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int row = gpu::lane_index() % 4 * 2 + i % 2; row < args_.batch_rows)
        at(consumer, row, half * kPanelRows + own_row() + i / 2 * 8) = sums[i];
    }
    __syncwarp();
    if (half + 1 == args_.halves) gpu::arrive_threads(kFirstFull + buffer_of(tiles_++), kBoth);
  }

  // These three are for the epilogue.
  __device__ void await() const { gpu::sync_threads(kFirstFull + buffer_of(tiles_), kBoth); }
  __device__ void release() { gpu::arrive_threads(kFirstRead + buffer_of(tiles_++), kBoth); }
  __device__ float total(int row, int weight_row) const {
    float sum = 0.0F;
    for (int consumer = 0; consumer < kConsumers; ++consumer) sum += at(consumer, row, weight_row);
    return sum;
  }

 private:
  static constexpr int kFirstFull = 2;
  static constexpr int kFirstRead = 4;
  static constexpr int kBoth = kConsumerThreads + kPanelRows;

  __device__ static int buffer_of(unsigned tile) { return static_cast<int>(tile % 2); }

  __device__ float& at(int consumer, int row, int weight_row) const {
    const int line = (buffer_of(tiles_) * kConsumers + consumer) * args_.batch_rows + row;
    return gpu::in_shared<float>(in_block(args_.layout.sums) + (line * 2 * kPanelRows + weight_row) * 4);
  }

  const Args& args_;
  unsigned tiles_ = 0;
};

__device__ __forceinline__ void finish_tile(const Args& args, const Batch& batch, int tile,
                                            float result_scale, TileSums& sums) {
  const gpu::EpilogueArgs& epilogue = args.epilogue;
  const bool interleaved = args.panels.interleaved;
  const int columns = interleaved ? kPanelRows / 2 : kPanelRows;
  const int own = static_cast<int>(threadIdx.x) % kPanelRows;
  const int column = min(tile * columns + own, epilogue.n - 1);
  const bool stores = own < columns && tile * columns + own < epilogue.n;
  float scales[2];  // These are of the gate and of up.
  float biases[2];
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    scales[part] = args.views[part].outer(batch.expert, column) * result_scale;
    biases[part] = epilogue.bias[part] ? epilogue.bias[part].real(batch.expert, column) : 0.0F;
  }
  // Row -1 runs while the sums are on their way, and stores nothing. It brings this code into the cache.
#pragma unroll 1
  for (int row = -1; row < batch.size; ++row) {
    if (row == 0) sums.await();
    const int slot = batch.row(row);
    const float weight =
        epilogue.row_weights ? epilogue.row_weights.real(slot / args.top_k, slot % args.top_k) : 1.0F;
    const float early = epilogue.early_part<DType::kFloat16>(weight);
    const float late = epilogue.weighs_late<DType::kFloat16>() ? gpu::late_factor(weight) : 1.0F;
    float values[2] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (row >= 0 && (part == 0 || epilogue.gated))
        values[part] = sums.total(row, interleaved ? 2 * own + part : part * kPanelRows + own);
      values[part] =
          fmaf(values[part], scales[part], (epilogue.weigh_bias_only ? early : 1.0F) * biases[part]);
    }
    const auto apply = [&](auto activate) { values[0] = activate(values[0], values[1]); };
    if (epilogue.gated) {
      with_activation<true>(epilogue.activation, apply);
    } else if (epilogue.activated) {
      with_activation<false>(epilogue.activation, apply);
    }
    const float value = values[0] * (epilogue.weigh_bias_only ? late : early);
    const std::uint32_t bits = epilogue.out.dtype == DType::kFloat16
                                   ? gpu::pack<DType::kFloat16>(value, 0.0F)
                                   : gpu::pack<DType::kBFloat16>(value, 0.0F);
    if (row >= 0 && stores)
      epilogue.out.row(slot).at<std::uint16_t>(column) = static_cast<std::uint16_t>(bits);
    __syncwarp();
  }
  sums.release();
}

}  // namespace tokenyard::sm90::split_k
