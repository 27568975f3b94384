// Brings repacked weights into a stage, which has a slot for each of its tile's panels. One bulk copy fills a
// slot with weights and scales alike.
//
// The warp shares its scheduler with consumers that need every cycle, so a step only adds to addresses.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "gemm/tma/bulk_copy.cuh"
#include "gemm/tma/cache_hints.cuh"

namespace tokenyard::sm90 {

template <const TileConfig& kConfig, WeightLayout kLayout>
class PanelLoader {
  static constexpr TileConfig kTile = kConfig;

 public:
  static constexpr int kSlotBytes = kPanelRows * kTile.weight_line_bytes;

  // Gate and up that lie apart take turns in the slots.
  __device__ static bool lie_apart(const GemmArgs& args) {
    return kLayout == WeightLayout::kGated && !args.panels.interleaved;
  }

  __device__ void begin(const GemmArgs& args, const Tile& tile) {
    const PanelArgs& all = args.panels;
    const bool apart = lie_apart(args);
    const int first = tile.column * (apart ? kSlots / 2 : kSlots);
    from_[0] = all.halves[0].at(tile.group, first);
    from_[1] = all.halves[1].at(tile.group, apart ? first : first + 1);
    pair_step_ = all.halves[0].panel_bytes * (apart ? 1 : 2);
    slots_ = min(max(all.count - first, 0) * (apart ? 2 : 1), kSlots);
    left_ = all.halves[0].panel_bytes;
    policy_ = tma::weight_policy(args, tile);
  }

  // Panels past the last are not loaded.
  __device__ bool load(const GemmArgs& args, const Pipeline& pipeline, int step) {
    const int* starts = args.panels.unit_starts;
    const int whole = kTile.k > kUnitWidth ? starts[2] : step % 2 == 0 ? starts[1] : starts[2] - starts[1];
    const int bytes = min(whole, left_);
    if (cute::elect_one_sync()) {
      pipeline.full().expect_transaction(slots_ * bytes);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot >= slots_) break;
        tma::load_bulk(pipeline.operands() + slot * kSlotBytes, from_[slot % 2] + slot / 2 * pair_step_,
                       bytes, gpu::shared_address(pipeline.barrier()), policy_);
      }
    }
    left_ -= bytes;
    for (const std::byte*& from : from_) from += static_cast<unsigned>(bytes);
    return false;
  }

 private:
  static constexpr int kSlots = kTile.weights / kPanelRows;

  const std::byte* from_[2] = {};  // For the first two slots.
  unsigned pair_step_ = 0;         // From those to the next two.
  int slots_ = 0;
  int left_ = 0;
  std::uint64_t policy_ = 0;
};

}  // namespace tokenyard::sm90
