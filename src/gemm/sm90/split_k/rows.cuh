// The row source: the consumers gather a batch's rows into shared memory, whole, and quantise any that are
// not yet.
//
// wgmma reads B in core matrices of 8 rows by 16 bytes. Here those overlap, so that only a batch's own rows
// take room. The columns of the result past those are of whatever follows, and nothing stores them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/cuda/vec8.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/split_k/batches.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace tokenyard::sm90::split_k {

inline constexpr int kConsumerThreads = kConsumers * kWarpgroup;

__device__ inline void sync_consumers() { gpu::sync_threads(1, kConsumerThreads); }

// kIn is the type in which the rows are multiplied.
template <int kRows, DType kIn>
class BatchRows {
 public:
  // All the consumers call it.
  __device__ static void load(const Args& args, const Batch& batch) {
    __shared__ std::uint32_t row_amax[kRows];
    const bool by_row = args.row_format == Format::kFp8Row;
    if (threadIdx.x < kRows) row_amax[threadIdx.x] = 0;
    // Nothing then reads the rows before.
    sync_consumers();
    // Only a secondary's rows come from its primary.
    gpu::await_previous_kernel();
    if constexpr (kIn == DType::kUInt8) {
      if (args.row_scales) return copy_quantized(args, batch);
    }
    // A scale for a whole row takes a pass of its own. The second then finds the row in L1.
#pragma unroll 1
    for (int pass = by_row ? 0 : 1; pass < 2; ++pass) {
      for_each_vec8(args, batch, [&](int row, int column, uint4 packed) {
        if (args.row_format == Format::kPlain) return store<uint4>(args, row, column, packed);
        gpu::Vec8 values;
        if (args.rows.dtype == DType::kFloat16) {
          gpu::unpack_vec8<DType::kFloat16>(packed, values);
        } else {
          gpu::unpack_vec8<DType::kBFloat16>(packed, values);
        }
        const std::uint32_t amax = gpu::max_across(gpu::amax_of(values), kBlock / 8);
        if (pass == 1) return store_rounded(args, row, column, values, by_row ? row_amax[row] : amax);
        if (column % kBlock == 0) atomicMax(&row_amax[row], amax);
      });
      cute::tma_store_fence();
      sync_consumers();
    }
  }

  // From one wgmma's descriptor to the next.
  __device__ static std::uint64_t descriptor_step(const Args& args) {
    return is_wide(kRows) ? 2 * row_pitch(kRows) : args.descriptor_step;
  }

  // Of the first 32 bytes of that line of the rows.
  __device__ static std::uint64_t descriptor(const Args& args, unsigned line) {
    cute::GmmaDescriptor result;
    result.bitfield.leading_byte_offset_ = row_pitch(batch_rows<kRows>(args));
    result.bitfield.stride_byte_offset_ = 8;  // To the next 8 rows.
    return (result.desc_ | in_block(args.layout.rows) % (1U << 18) / 16) +
           4 * line * static_cast<unsigned>(descriptor_step(args));
  }

  __device__ static float& scale(const Args& args, int row, int block) {
    return gpu::in_shared<float>(in_block(args.layout.row_scales) +
                                 (block * batch_rows<kRows>(args) + row) * 4);
  }

 private:
  static constexpr int kBlock = block_width(Format::kFp8);
  static constexpr int kAhead = 3;  // Loads that a thread has in flight.
  static constexpr int kWarps = kConsumerThreads / gpu::kWarp;

  __device__ static void copy_quantized(const Args& args, const Batch& batch) {
#pragma unroll 1
    for (int row = 0; row < batch.size; ++row) {
      const std::byte* from = args.rows.row(batch.row(row)).data;
      const Row scales = args.row_scales.row(batch.row(row));
      const int last = args.row_format == Format::kFp8Row ? 0 : (args.k - 1) / kBlock;
#pragma unroll 1
      for (int column = static_cast<int>(threadIdx.x) * 16; column < args.layout.padded_k;
           column += kConsumerThreads * 16) {
        const int valid = min(max(args.k - column, 0), 16);
        gpu::copy_async<16>(address(args, row, column), from + (valid > 0 ? column : 0), valid);
        if (column % kBlock != 0) continue;
        gpu::copy_async<4>(
            gpu::shared_address(&scale(args, row, column / kBlock)),
            scales.from(min(column / kBlock, last)).data + batch.expert * args.list.scale_skip);
      }
    }
    gpu::commit_copies();
    gpu::await_copies<0>();
    cute::tma_store_fence();
    sync_consumers();
  }

  __device__ static std::uint32_t address(const Args& args, int row, int byte) {
    return in_block(args.layout.rows) + (byte / 16 * row_pitch(batch_rows<kRows>(args)) + row) * 16 +
           byte % 16;
  }

  // Whole warps call body(row, column, vec8). Past the row's end it gets zeros.
  template <class Body>
  __device__ __forceinline__ static void for_each_vec8(const Args& args, const Batch& batch, Body body) {
    const int own_source = batch.own_row / args.slots_a_row;
    const int spans = batch.size * args.spans;
    const auto column_of = [&](int span) { return span % args.spans * kSpanWidth + gpu::lane_index() * 8; };
    const auto fetch = [&](int span) {
      const std::byte* from = args.rows.row(__shfl_sync(kAllLanes, own_source, span / args.spans)).data;
      const int column = column_of(span);
      return span < spans && column < args.k ? *reinterpret_cast<const uint4*>(from + 2 * column) : uint4{};
    };
    int span = gpu::warp_index();
    uint4 ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = fetch(span + i * kWarps);
#pragma unroll 1
    for (; span < spans; span += kWarps) {
      body(span / args.spans, column_of(span), ahead[0]);
#pragma unroll
      for (int i = 1; i < kAhead; ++i) ahead[i - 1] = ahead[i];
      ahead[kAhead - 1] = fetch(span + kAhead * kWarps);
    }
  }

  template <class Packed>
  __device__ static void store(const Args& args, int row, int column, Packed packed) {
    const int byte = column * static_cast<int>(sizeof(Packed) / 8);
    if (column < args.layout.padded_k) gpu::in_shared<Packed>(address(args, row, byte)) = packed;
  }

  __device__ static void store_rounded(const Args& args, int row, int column, gpu::Vec8& values,
                                       std::uint32_t amax) {
    const float divisor = block_scale(Format::kFp8, amax, false, 1.0F).divisor;
    if constexpr (kIn == DType::kUInt8) {
      gpu::divide(values, divisor);
      store(args, row, column, gpu::encode_e4m3(values));
      if (column % kBlock == 0 && column < args.layout.padded_k) scale(args, row, column / kBlock) = divisor;
    } else {
      gpu::round_to_e4m3(values, divisor);
      store(args, row, column, gpu::pack_vec8<kIn>(values));
    }
  }
};

}  // namespace tokenyard::sm90::split_k
