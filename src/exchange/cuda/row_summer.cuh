// A warp makes one weighted sum of rows, in float32 and in a fixed order.
//
// It takes the rows piece by piece, through a ring of TMA loads or else by plain loads. A piece's sums stay
// in registers until its last term is in. They go to a peer by TMA, through one more stage, and to the result
// straight from the registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/cuda/bulk.cuh"
#include "exchange/protocol/call.h"
#include "formats/cuda/compression.cuh"

namespace tokenyard::gpu {

inline constexpr int kPieceBytes = kPieceValues * 2;
inline constexpr int kRingStages = 4;

struct alignas(128) TermList {
  std::byte* rows[kMaxTopK + kMaxBiases];
  float weights[kMaxTopK + kMaxBiases];
};

struct alignas(128) Ring {
  std::byte stages[kRingStages][kPieceBytes];
  std::uint64_t landed[kRingStages];
};

// Shared memory holds a TermList for each warp and then, with TMA, a Ring for each. With `bulk_stores`, a
// stage for each follows.
struct SumPlan {
  int warps;
  bool aligned;  // Whether y, the biases and the result move 16 bytes at a time.
  L2Policy loads;
  bool bulk_stores = false;  // Whether RowSummer::send stores by TMA.

  static constexpr int bytes_per_warp(bool tma, bool bulk_stores = false) {
    return static_cast<int>(sizeof(TermList) + (tma ? sizeof(Ring) : 0)) + (bulk_stores ? kPieceBytes : 0);
  }
};

// A range of a row's pieces. When there are few sums, several warps share each.
struct Pieces {
  int begin;
  int end;
};

// This rank's own terms come first, and then any biases, in kType. Any that follow have arrived from peers,
// in kFormat.
// Without kExtras it has no code for a call that has_extras().
template <DType kType, Format kFormat, bool kTma, bool kExtras>
class RowSummer {
 public:
  __device__ RowSummer(const CombineCall& call, const SumPlan& plan)
      : call_(call),
        plan_(plan),
        list_(reinterpret_cast<TermList*>(shared_memory())[warp_index()]),
        ring_(reinterpret_cast<Ring*>(shared_memory() + plan.warps * sizeof(TermList)) + warp_index()) {
    if (kTma && lane_index() < kRingStages) init_barrier(&ring_->landed[lane_index()]);
    __syncwarp();
  }

  // Each lane may offer a term, and they are added in lane order.
  __device__ void add_result(int row, int source, int token, int slot) {
    if (__any_sync(kAllLanes, call_.poisons(row))) poison();
    Term term;
    if (row >= 0) term = kExtras ? call_.result_term(row, source, token, slot) : call_.result_term(row);
    append(row >= 0, term);
    plain_ = own_ = terms_;
  }
  __device__ void add_own_sum(Row row) {
    append(lane_index() == 0, {row});
    plain_ = own_ = terms_;
  }
  __device__ void add_biases(int token) {
    if (!kExtras || call_.biases == 0) return;
    append(lane_index() < call_.biases, {call_.bias[lane_index() % kMaxBiases].row(token)});
    plain_ = terms_;
  }
  __device__ void add_received(bool present, Row row) { append(present, {row}); }
  __device__ void poison() { poisoned_ = true; }
  __device__ bool poisoned() const { return poisoned_; }

  // `store` to an inbox. The warp calls await_stores() before a flag vouches for it.
  __device__ void send(Row out, bool compress, Pieces pieces, std::int64_t own_step) {
    store(out, compress, pieces, own_step, kTma && plan_.bulk_stores);
  }
  __device__ void await_stores() const {
    if (kTma && plan_.bulk_stores && lane_index() == 0) await_stores_done();
  }

  // Writes the sum and starts a new one. The own terms are `own_step` bytes from one element to the next.
  __device__ void store(Row out, bool compress, Pieces pieces, std::int64_t own_step, bool bulk = false) {
    __syncwarp();
    int load_piece = kTma && terms_ > 0 ? pieces.begin : pieces.end;
    int load_term = 0;
    const auto load_next = [&](unsigned stage) {
      if (load_piece == pieces.end) return;
      const bool compressed = is_compressed(load_term);
      if (lane_index() == 0) {
        bulk_load(ring_->stages[stage], list_.rows[load_term] + offset_of(load_piece, compressed),
                  bytes_in(load_piece, compressed), &ring_->landed[stage], plan_.loads);
      }
      if (++load_term < terms_) return;
      load_term = 0;
      ++load_piece;
    };
    for (int ahead = 0; ahead < kRingStages; ++ahead) load_next((taken_ + ahead) % kRingStages);

    for (int piece = pieces.begin; piece < pieces.end; ++piece) {
      Sums sums;
      for_each_vec8(sums, [&](Vec8& vec8, int /*column*/) { fill(vec8, poisoned_ ? quiet_nan() : 0.0F); });
      for (int term = 0; term < terms_; ++term) {
        if (term == own_ && term > 0) {
          // The own terms are rounded together, as if they had travelled.
          for_each_vec8(sums,
                        [](Vec8& vec8, int /*column*/) { unpack_vec8<kType>(pack_vec8<kType>(vec8), vec8); });
          if (kExtras && plain_ - own_ == 2) {
            add_both_biases(sums, piece, load_next);
            ++term;
            continue;
          }
        }
        if constexpr (kTma) {
          const unsigned stage = take_stage();
          add_piece(sums, ring_->stages[stage], term, values_in(piece));
          __syncwarp();
          load_next(stage);
        } else if (plan_.aligned || term >= plain_) {
          add_piece(sums, list_.rows[term] + offset_of(piece, is_compressed(term)), term, values_in(piece));
        } else {
          const std::int64_t step = term < own_ ? own_step : call_.bias[term - own_].column_step;
          const Row row = Row{list_.rows[term], step}.from(piece * kPieceValues);
          add_plain(sums, term,
                    [&](int column) { return gather_vec8(row.from(column), values_in(piece) - column); });
        }
      }
      write(sums, out, kFormat != Format::kPlain && compress, piece, bulk);
    }
    terms_ = plain_ = own_ = 0;
    poisoned_ = false;
    __syncwarp();
  }

 private:
  using Sums = Vec8[kPieceValues / (kWarp * 8)];

  // Calls body(vec8, its column in the piece).
  template <class Body>
  __device__ static void for_each_vec8(Sums& sums, Body body) {
#pragma unroll
    for (int i = 0; i < kPieceValues / (kWarp * 8); ++i) body(sums[i], (i * kWarp + lane_index()) * 8);
  }

  __device__ static void fill(Vec8& vec8, float value) {
#pragma unroll
    for (float& sum : vec8) sum = value;
  }

  __device__ bool is_compressed(int term) const { return kFormat != Format::kPlain && term >= plain_; }
  __device__ int values_in(int piece) const {
    return min(kPieceValues, call_.at.shape().hidden - piece * kPieceValues);
  }
  __device__ int bytes_in(int piece, bool compressed) const {
    return compressed ? PieceLayout(kFormat, values_in(piece)).size : values_in(piece) * 2;
  }
  __device__ static int offset_of(int piece, bool compressed) {
    return piece * (compressed ? PieceLayout(kFormat, kPieceValues).size : kPieceBytes);
  }

  __device__ void append(bool present, const Term& term) {
    const unsigned lanes = __ballot_sync(kAllLanes, present);
    if (present) {
      const int index = terms_ + count_bits(lanes & ((1U << lane_index()) - 1));
      list_.rows[index] = term.row.data;
      list_.weights[index] = term.weight;
    }
    terms_ += count_bits(lanes);
  }

  __device__ unsigned take_stage() {
    const unsigned stage = taken_ % kRingStages;
    await_load(&ring_->landed[stage], taken_++ / kRingStages % 2);
    return stage;
  }

  // They are added to each other first, so it is as if the sum had started from them.
  template <class LoadNext>
  __device__ void add_both_biases(Sums& sums, int piece, const LoadNext& load_next) {
    const unsigned first = kTma ? take_stage() : 0, second = kTma ? take_stage() : 0;
    const auto load = [&](int bias, unsigned stage, int column) {
      if constexpr (kTma) return *reinterpret_cast<const uint4*>(ring_->stages[stage] + column * 2);
      const Row row{list_.rows[own_ + bias], call_.bias[bias].column_step};
      return gather_vec8(row.from(piece * kPieceValues + column), values_in(piece) - column);
    };
    for_each_vec8(sums, [&](Vec8& vec8, int column) {
      if (column >= values_in(piece)) return;
      Vec8 one, other;
      unpack_vec8<kType>(load(0, first, column), one);
      unpack_vec8<kType>(load(1, second, column), other);
#pragma unroll
      for (int i = 0; i < 8; ++i) vec8[i] += one[i] + other[i];
    });
    if constexpr (kTma) {
      __syncwarp();
      load_next(first);
      load_next(second);
    }
  }

  __device__ void add_piece(Sums& sums, const std::byte* piece, int term, int count) const {
    if constexpr (kFormat != Format::kPlain) {
      if (is_compressed(term))
        return for_each_vec8(
            sums, [&](Vec8& vec8, int column) { add_compressed_vec8<kFormat>(vec8, piece, column, count); });
    }
    add_plain(sums, term, [&](int column) {
      return column < count ? *reinterpret_cast<const uint4*>(piece + column * 2) : uint4{};
    });
  }

  template <class Load>
  __device__ void add_plain(Sums& sums, int term, Load load) const {
    const float weight = list_.weights[term];
    for_each_vec8(sums, [&](Vec8& vec8, int column) {
      Vec8 values;
      unpack_vec8<kType>(load(column), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) vec8[i] = fmaf(weight, values[i], vec8[i]);
    });
  }

  __device__ void write(Sums& sums, Row out, bool compress, int piece, bool bulk) const {
    std::byte* to = out.data + offset_of(piece, compress);
    if (!bulk) return encode(sums, to, out, compress, piece);
    std::byte* stage =
        shared_memory() + plan_.warps * (sizeof(TermList) + sizeof(Ring)) + warp_index() * kPieceBytes;
    if (lane_index() == 0) await_stores_read();
    __syncwarp();
    encode(sums, stage, out, compress, piece);
    fence_before_bulk_store();
    __syncwarp();
    if (lane_index() == 0) bulk_store(to, stage, bytes_in(piece, compress), L2Policy::kEvictNormal);
  }

  // To `to`, or if the row is not aligned to its place in `out`.
  __device__ void encode(Sums& sums, std::byte* to, Row out, bool compress, int piece) const {
    const int count = values_in(piece);
    if constexpr (kFormat != Format::kPlain) {
      if (compress)
        return for_each_vec8(
            sums, [&](Vec8& vec8, int column) { compress_vec8<kFormat>(vec8, to, column, count); });
    }
    for_each_vec8(sums, [&](const Vec8& vec8, int column) {
      if (!kTma && !plan_.aligned) {
        scatter_vec8(pack_vec8<kType>(vec8), out.from(piece * kPieceValues + column), count - column);
      } else if (column < count) {
        *reinterpret_cast<uint4*>(to + column * 2) = pack_vec8<kType>(vec8);
      }
    });
  }

  const CombineCall& call_;
  const SumPlan& plan_;
  TermList& list_;
  Ring* ring_;
  unsigned taken_ = 0;  // Loads taken from the ring so far.
  int terms_ = 0;
  int own_ = 0;
  int plain_ = 0;  // The own terms and the biases.
  bool poisoned_ = false;
};

}  // namespace tokenyard::gpu
