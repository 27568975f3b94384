// What the host hands to Hopper's kernel for a few rows.
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "gemm/sm90/args.h"
#include "gemm/sm90/split_k/sizes.h"

namespace tokenyard::sm90::split_k {

inline constexpr int kSpanWidth = 8 * gpu::kWarp;

struct Args {
  // Which expert each row of the result has: from these three if there are ids, and otherwise from `list`.
  Matrix ids;
  int slots;
  Divisor top_k;
  SpanList list;

  Divisor batch_rows;
  std::uint64_t descriptor_step;  // From one wgmma's rows to the next's, in a narrow kernel.
  Divisor blocks;
  SharedLayout layout;
  bool secondary;
  int lead;  // The next kernel may start once a block has this many stages left to load. Never, if it is
             // negative.

  Matrix rows;
  Matrix row_scales;  // If they are quantised already.
  Divisor slots_a_row;
  int k;
  Divisor spans;      // In a row. A warp loads one at a time.
  Format row_format;  // That they have, or are rounded to.

  // A tile is 64 weight rows of one expert. If gate and up lie apart, it has that many of each: two halves.
  Divisor tiles;  // In an expert.
  int halves;
  int steps;  // In a half.
  bool evict_weights_first;
  PanelArgs panels;
  WeightView views[2];

  gpu::EpilogueArgs epilogue;  // With ids, its row weights are [tokens, top_k].

  CUtensorMap maps[2];  // For weights that are not repacked.
};

// A wide kernel knows it when it is compiled.
template <int kRows>
TY_HD int batch_rows(const Args& args) {
  return is_wide(kRows) ? kRows : int{args.batch_rows};
}

// The kernels for these weights. `type` is that of 16-bit rows. Only a narrow one takes repacked weights, and
// only a wide one 16-bit weights.
const gpu::Kernel<Args>& narrow_kernel_for(const Values& w, DType type);
const gpu::Kernel<Args>& wide_kernel_for(const Values& w, DType type);

}  // namespace tokenyard::sm90::split_k
