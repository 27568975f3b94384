// What the host hands to the kernel that runs either of a layer's GEMMs in stream-K order. Nothing is
// dispatched: slot s is row s of the intermediate and of the result.
#pragma once

#include "core/cuda/runtime.h"
#include "core/divisor.h"
#include "core/matrix.h"
#include "gemm/common/stream_k.h"
#include "gemm/common/weights.h"
#include "tokenyard/activation.h"

namespace tokenyard::stream_k {

// One GEMM's weights, cut into tiles and steps.
struct TiledWeights {
  WeightView halves[2];
  int n = 0;
  int tile_columns = 0;  // Of the result.
  Divisor tiles;         // In an expert.
  Divisor steps;         // In a tile.
  int row_bytes = 0;
  int scale_count = 0;  // In a row.
  int block_shift = 0;  // The logarithm of block_width().

  TY_HD bool gated() const { return tile_columns < kTileWeights; }
  TY_HD int first_column(int tile, int half) const {
    return tile * tile_columns + (gated() ? 0 : half * kTileWeights / 2);
  }
};

struct Args {
  Matrix ids;
  int slots = 0;
  Divisor top_k;
  int groups = 0;
  Divisor batch_rows;
  Divisor blocks;
  Divisor warps;  // In a block.
  SharedLayout layout;

  Matrix rows;  // The tokens in the first GEMM, and a row for each slot in the second.
  int k = 0;
  Divisor row_vec8s;                   // With the padding to whole steps.
  Format row_format = Format::kPlain;  // They are rounded to its values.

  TiledWeights weights;
  bool evict_weights_first = false;  // As in TilePlan.
  Matrix bias[2];                    // Of each half.
  Matrix topk_weights;               // Set if the GEMMs apply them, as GemmProblem::large_weights_last says.
  Matrix out;

  bool first = false;  // Of the two GEMMs.
  Activation activation;
};

// The kernel that multiplies in kType, for weights whose elements are those of kFormat. All formats with
// float32 scales share kFp8's, and all INT4 formats kInt4G32's. Each kFormat is compiled in a file of its
// own.
template <Format kFormat>
const gpu::Kernel<Args>& kernel(DType type);

}  // namespace tokenyard::stream_k
