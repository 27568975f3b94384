// A warp makes one weighted sum of rows, in float32 and in a fixed order.
//
// It takes the rows piece by piece through a ring of TMA loads. A piece's sums stay in registers until its
// last term is in, and go straight from there to global memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/call.h"
#include "exchange/cuda/bulk.cuh"

namespace tokenyard::gpu {

inline constexpr int kPieceBytes = 2048;
inline constexpr int kRingStages = 4;

struct alignas(128) SummerStorage {
  std::byte ring[kRingStages][kPieceBytes];
  std::uint64_t landed[kRingStages];
  std::byte* rows[kMaxTopK];
  float weights[kMaxTopK];
};

// A range of a row's pieces. When there are few sums, several warps share each.
struct Pieces {
  int begin;
  int end;
};

template <DType kType>
class RowSummer {
 public:
  // Unless all rows are `aligned` for TMA, they go element by element.
  __device__ RowSummer(const CombineCall& call, bool aligned)
      : call_(call),
        storage_(reinterpret_cast<SummerStorage*>(shared_memory())[warp_index()]),
        row_bytes_(call.at.shape().hidden * 2),
        aligned_(aligned) {
    if (lane_index() < kRingStages) init_barrier(&storage_.landed[lane_index()]);
    __syncwarp();
  }

  // Each lane may offer a term, and they are added in lane order. Rows of y come before any others.
  __device__ void add_result(int row) {
    if (__any_sync(kAllLanes, row == kDropped)) poison();
    append(row >= 0, row >= 0 ? call_.result_term(row) : Term{});
    results_ = terms_;
  }
  __device__ void add_arrival(bool present, Row row) { append(present, {row}); }
  __device__ void poison() { poisoned_ = true; }

  // Writes the sum and starts a new one. The rows of y are rounded together first, as if they had travelled.
  __device__ void store(Row out, Pieces pieces) {
    __syncwarp();
    const int first_column = pieces.begin * kPieceBytes / 2;
    const int columns = min(pieces.end * kPieceBytes, row_bytes_) / 2 - first_column;
    if (poisoned_) {
      fill_row(out.from(first_column), columns, kNanBits);
    } else if (aligned_) {
      sum_pieces(out.data, pieces);
    } else {
      for (int i = lane_index(); i < columns; i += kWarp) sum_column(out, first_column + i);
    }
    terms_ = results_ = 0;
    poisoned_ = false;
    __syncwarp();
  }

 private:
  static constexpr int kVectors = kPieceBytes / (kWarp * 16);  // Of 16 bytes, that a lane takes from a piece.
  using Sums = float2[kVectors][4];

  __device__ void append(bool present, const Term& term) {
    const unsigned lanes = __ballot_sync(kAllLanes, present);
    if (present) {
      const int index = terms_ + count_bits(lanes & ((1U << lane_index()) - 1));
      storage_.rows[index] = term.row.data;
      storage_.weights[index] = term.weight;
    }
    terms_ += count_bits(lanes);
  }

  __device__ int bytes_of(int piece) const { return min(kPieceBytes, row_bytes_ - piece * kPieceBytes); }

  __device__ void sum_pieces(std::byte* out, Pieces pieces) {
    int load_piece = terms_ > 0 ? pieces.begin : pieces.end;
    int load_term = 0;
    const auto load_next = [&](unsigned stage) {
      if (load_piece == pieces.end) return;
      if (lane_index() == 0) {
        bulk_load(storage_.ring[stage], storage_.rows[load_term] + load_piece * kPieceBytes,
                  bytes_of(load_piece), &storage_.landed[stage]);
      }
      if (++load_term == terms_) {
        load_term = 0;
        ++load_piece;
      }
    };
    for (int ahead = 0; ahead < kRingStages; ++ahead) load_next((taken_ + ahead) % kRingStages);

    for (int piece = pieces.begin; piece < pieces.end; ++piece) {
      Sums sums = {};
      for (int term = 0; term < terms_; ++term, ++taken_) {
        const unsigned stage = taken_ % kRingStages;
        if (term == results_ && term > 0) round(sums);
        await_load(&storage_.landed[stage], taken_ / kRingStages % 2);
        accumulate(sums, reinterpret_cast<const uint4*>(storage_.ring[stage]), storage_.weights[term]);
        __syncwarp();
        load_next(stage);
      }
      write(sums, reinterpret_cast<uint4*>(out + piece * kPieceBytes), bytes_of(piece) / 16);
    }
  }

  // Past the end of a short piece this sums stale bytes, which `write` leaves out.
  __device__ static void accumulate(Sums& sums, const uint4* piece, float weight) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 vector = piece[v * kWarp + lane_index()];
      const std::uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = unpack<kType>(pairs[i]);
        sums[v][i] = {fmaf(weight, values.x, sums[v][i].x), fmaf(weight, values.y, sums[v][i].y)};
      }
    }
  }

  __device__ static std::uint32_t narrow(float2 pair) { return pack<kType>(pair.x, pair.y); }

  __device__ static void round(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kVectors * 4; ++i) sums[i / 4][i % 4] = unpack<kType>(narrow(sums[i / 4][i % 4]));
  }

  __device__ static void write(const Sums& sums, uint4* piece, int vectors) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int index = v * kWarp + lane_index();
      if (index < vectors)
        piece[index] = {narrow(sums[v][0]), narrow(sums[v][1]), narrow(sums[v][2]), narrow(sums[v][3])};
    }
  }

  __device__ void sum_column(Row out, int column) const {
    float sum = 0;
    for (int term = 0; term < terms_; ++term) {
      if (term == results_) sum = unpack<kType>(pack<kType>(sum, 0)).x;
      const Row row{storage_.rows[term], term < results_ ? call_.y.column_step : 2};
      sum = fmaf(storage_.weights[term], unpack<kType>(row.at<std::uint16_t>(column)).x, sum);
    }
    out.at<std::uint16_t>(column) = static_cast<std::uint16_t>(pack<kType>(sum, 0));
  }

  const CombineCall& call_;
  SummerStorage& storage_;
  int row_bytes_;
  bool aligned_;
  unsigned taken_ = 0;  // Loads taken from the ring so far.
  int terms_ = 0;
  int results_ = 0;  // The leading terms that are rows of y.
  bool poisoned_ = false;
};

}  // namespace tokenyard::gpu
