// How a kernel's blocks share the tasks of internode/tasks.h. A block takes one part of a Task. In a RowTask
// a warp takes a row, or a slice of one if there are more warps than rows.
#pragma once

#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/row_copier.cuh"
#include "exchange/internode/tasks.h"
#include "formats/cuda/compression.cuh"

namespace tokenyard::gpu {

// One piece of a Sum, which a warp keeps in registers.
class PieceSum {
 public:
  __device__ PieceSum(const CombineCall& call, int piece)
      : call_(call),
        piece_(piece),
        count_(min(kPieceValues, call.at.shape().hidden - piece * kPieceValues)) {}

  __device__ void add(const Term& term, Format format) {
    const std::byte* from = term.row.data + offset(format);
    if (format == Format::kFp8) {
      for_each_vec8(
          [&](Vec8& sums, int column) { add_compressed_vec8<Format::kFp8>(sums, from, column, count_); });
    } else if (format == Format::kLogfmt) {
      for_each_vec8(
          [&](Vec8& sums, int column) { add_compressed_vec8<Format::kLogfmt>(sums, from, column, count_); });
    } else {
      add_plain(from, term.weight);
    }
  }

  // `row` may be one of the terms.
  __device__ void store(std::byte* row, Format format, float scale) {
    __syncwarp();
    std::byte* to = row + offset(format);
    for_each_vec8([&](Vec8& sums, int column) {
#pragma unroll
      for (float& sum : sums) sum *= scale;
      if (format == Format::kFp8) return compress_vec8<Format::kFp8>(sums, to, column, count_);
      if (format == Format::kLogfmt) return compress_vec8<Format::kLogfmt>(sums, to, column, count_);
      if (column >= count_) return;
      *reinterpret_cast<uint4*>(to + column * 2) =
          is_bfloat16() ? pack_vec8<DType::kBFloat16>(sums) : pack_vec8<DType::kFloat16>(sums);
    });
  }

 private:
  static constexpr int kVectors = kPieceValues / (kWarp * 8);

  __device__ static int column_of(int vector) { return (vector * kWarp + lane_index()) * 8; }
  __device__ bool is_bfloat16() const { return call_.y.dtype == DType::kBFloat16; }
  __device__ int offset(Format format) const {
    return piece_ * (format == Format::kPlain ? 2 * kPieceValues : PieceLayout(format, kPieceValues).size);
  }

  template <class Body>
  __device__ void for_each_vec8(Body body) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) body(sums_[i], column_of(i));
  }

  __device__ void add_plain(const std::byte* from, float weight) {
    uint4 loaded[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column_of(i) < count_) loaded[i] = *reinterpret_cast<const uint4*>(from + column_of(i) * 2);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Vec8 values;
      is_bfloat16() ? unpack_vec8<DType::kBFloat16>(loaded[i], values)
                    : unpack_vec8<DType::kFloat16>(loaded[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums_[i][j] = fmaf(weight, values[j], sums_[i][j]);
    }
  }

  const CombineCall& call_;
  int piece_, count_;
  Vec8 sums_[kVectors] = {};
};

// Out of line, since several tasks have it.
static __device__ __noinline__ void sum_pieces(const CombineCall& call, const internode::Sum sum, int begin,
                                               int end) {
  for (int piece = begin; piece < end; ++piece) {
    PieceSum sums(call, piece);
    internode::for_each_slot(sum.terms, [&](int bit) {
      sums.add(sum.term(call, bit), sum.rows != nullptr ? Format::kPlain : call.format);
    });
    sums.store(sum.to, sum.to_travels ? call.format : Format::kPlain, sum.scale);
  }
}

// The `Rows` of internode/tasks.h, as one of `warps` warps.
class WarpRows {
 public:
  __device__ WarpRows(const internode::Job& job, int warp, int warps)
      : job_(job), warp_(warp), warps_(warps) {}

  template <class Body>
  __device__ void for_each(int begin, int end, Body body) {
    const int count = max(end - begin, 0);
    slices_ = max(1, min(pieces(), warps_ / max(count, 1)));
    for (std::int64_t item = warp_; item < std::int64_t{count} * slices_; item += warps_) {
      slice_ = static_cast<int>(item) % slices_;
      body(begin + static_cast<int>(item) / slices_);
      __syncwarp();
    }
  }

  template <class Body>
  __device__ void for_each_entry(int count, Body body) const {
    for (int entry = lane_index(); slice_ == 0 && entry < count; entry += kWarp) body(entry);
  }

  __device__ bool leads() const { return lane_index() == 0 && slice_ == 0; }

  __device__ void copy(std::byte* to, const std::byte* from) const {
    const int vectors = job_.row_bytes / 16, first = start_of(vectors, slice_);
    copy_batches<8>(
        start_of(vectors, slice_ + 1) - first,
        [&](int i) { return reinterpret_cast<const uint4*>(from)[first + i]; },
        [&](Row row, int i, uint4 bits) { reinterpret_cast<uint4*>(row.data)[first + i] = bits; },
        [&](auto store) { store(Row{to, 16}); });
  }

  __device__ void sum(const internode::Sum& sum) const {
    sum_pieces(job_.combine, sum, start_of(pieces(), slice_), start_of(pieces(), slice_ + 1));
  }

 private:
  __device__ int pieces() const { return ceil_div(job_.at.shape().hidden, kPieceValues); }
  __device__ int start_of(int all, int slice) const {
    return static_cast<int>(std::int64_t{all} * slice / slices_);
  }

  const internode::Job& job_;
  int warp_, warps_;
  int slice_ = 0, slices_ = 1;
};

// Every thread of a kernel with blocks of kThreads calls one of these.
template <int kThreads>
__device__ void run_task(internode::Task task, const internode::Job& job) {
  const int parts = parts_of(task, job.staging);
  for (int part = static_cast<int>(blockIdx.x); part < parts; part += static_cast<int>(gridDim.x)) {
    BlockThreads<kThreads> threads;
    run_part(task, threads, job, part);
    __syncwarp();
  }
}

template <int kThreads>
__device__ void run_task(internode::RowTask task, const internode::Job& job) {
  const WarpShare share(warp_index(), kThreads / kWarp);
  const int parts = parts_of(task, job.staging);
  const int warps_each = max(share.stride / max(parts, 1), 1);
  for (auto item = static_cast<int>(share.first); item < parts * warps_each; item += share.stride) {
    WarpRows rows(job, item / parts, warps_each);
    run_part(task, rows, job, item % parts);
  }
}

}  // namespace tokenyard::gpu
