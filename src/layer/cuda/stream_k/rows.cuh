// The row source: it gathers a batch's rows into shared memory, whole, and there rounds them to their format.
//
// A lane multiplies 16 neighbouring bytes of a weight row, whatever k mma.sync would give it. A sum does not
// care about the order of k, so the rows are stored in the order in which the lanes hold the weights.
#pragma once

#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "layer/cuda/stream_k/batches.cuh"

namespace tokenyard::stream_k {

template <DType kType, Format kFormat>
class GatheredRows {
 public:
  // The vec8s in a lane's 16 bytes of weights.
  static constexpr int kVectors = step_width(kFormat) / (kLineBytes / 16) / 8;

  // The whole block calls it, once nothing reads the rows before. It also waits for the thread's other
  // copies.
  __device__ static void load(const Args& args, const Batch& batch) {
    for_each_vec8(args, batch, [&](int row, int column, std::uint32_t address, bool exists) {
      const int slot = slot_of(args, batch, row);
      const std::byte* from = args.rows.row(args.first ? slot / args.top_k : slot).data;
      const bool inside = column < args.k;
      if (exists) gpu::copy_async<16>(address, from + (inside ? 2 * column : 0), inside ? 16 : 0);
    });
    gpu::commit_copies();
    gpu::await_copies<0>();
    if constexpr (kFormat != Format::kPlain) {
      if (has_4_bits(kFormat) || args.row_format != Format::kPlain) convert(args, batch);
    }
    __syncthreads();
  }

  // Where this lane's B operands start, for `row` of the batch.
  __device__ static std::uint32_t lane_address(const Args& args, int row) {
    return line(args, row) + gpu::lane_index() % 4 * 16;
  }

 private:
  __device__ static std::uint32_t line(const Args& args, int row) {
    return gpu::shared_address(gpu::shared_memory()) + args.layout.rows + row * args.layout.row_pitch;
  }

  // Whole warps call body(row, column, address, exists). A thread has the same vec8s every time.
  template <class Body>
  __device__ __forceinline__ static void for_each_vec8(const Args& args, const Batch& batch, Body body) {
    const int count = batch.size * args.row_vec8s;
#pragma unroll 1
    for (int first = gpu::warp_index() * kWarp; first < count; first += args.warps * kWarp) {
      const int index = min(first + gpu::lane_index(), count - 1);
      const int row = index / args.row_vec8s;
      const unsigned vec8 = index % args.row_vec8s;
      const unsigned place = vec8 / (4 * kVectors) * 4 * kVectors + vec8 % kVectors * 4 + vec8 / kVectors % 4;
      body(row, static_cast<int>(vec8 * 8), line(args, row) + place * 16, first + gpu::lane_index() < count);
    }
  }

  // Rows that are rounded may come in either type.
  __device__ static std::uint32_t widen(const Args& args, uint4 packed, gpu::Vec8& values) {
    if (args.rows.dtype == DType::kFloat16) {
      gpu::unpack_vec8<DType::kFloat16>(packed, values);
    } else {
      gpu::unpack_vec8<DType::kBFloat16>(packed, values);
    }
    return gpu::max_across(gpu::amax_of(values), block_width(Format::kFp8) / 8);
  }

  __device__ static void convert(const Args& args, const Batch& batch) {
    __shared__ std::uint32_t row_amax[kMaxBatch];
    const bool by_row = args.row_format == Format::kFp8Row;
    const auto read = [](std::uint32_t address, bool exists) {
      return exists ? gpu::in_shared<uint4>(address) : uint4{};
    };
    gpu::Vec8 values;
    if (by_row) {
      if (threadIdx.x < kMaxBatch) row_amax[threadIdx.x] = 0;
      __syncthreads();
      for_each_vec8(args, batch, [&](int row, int /*column*/, std::uint32_t address, bool exists) {
        const std::uint32_t amax = widen(args, read(address, exists), values);
        if (gpu::lane_index() % 16 == 0) atomicMax(&row_amax[row], amax);
      });
      __syncthreads();
    }
    for_each_vec8(args, batch, [&](int row, int /*column*/, std::uint32_t address, bool exists) {
      uint4 packed = read(address, exists);
      if (args.row_format != Format::kPlain) {
        const std::uint32_t block_amax = widen(args, packed, values);
        const std::uint32_t amax = by_row ? row_amax[row] : block_amax;
        gpu::round_to_e4m3(values, block_scale(Format::kFp8, amax, false, 1.0F).divisor);
        packed = gpu::pack_vec8<kType>(values);
      }
      // 4-bit weights are unpacked in pairs of values j and j + 4.
      if constexpr (has_4_bits(kFormat)) {
        packed = {__byte_perm(packed.x, packed.z, 0x5410), __byte_perm(packed.x, packed.z, 0x7632),
                  __byte_perm(packed.y, packed.w, 0x5410), __byte_perm(packed.y, packed.w, 0x7632)};
      }
      if (exists) gpu::in_shared<uint4>(address) = packed;
    });
  }
};

}  // namespace tokenyard::stream_k
