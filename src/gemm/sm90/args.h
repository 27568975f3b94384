// What the host hands to Hopper's GEMM kernels, and where it finds them.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "gemm/common/cuda/args.h"
#include "gemm/common/panels.h"
#include "gemm/sm90/scale_chunks.h"
#include "gemm/sm90/tile_configs.h"

namespace tokenyard::sm90 {

// For tma/gather.cuh.
struct GatherArgs {
  const int* indices;  // Null if the rows are not gathered.
  const std::byte* first;
  unsigned row_step;  // In 16 bytes.
  int row_bytes;
};

inline GatherArgs gather_args(const GatheredRows& rows) {
  const Matrix source(rows.source);
  return {rows.indices.as<int>(), source.data, static_cast<unsigned>(source.row_step / 16),
          static_cast<int>(rows.source.shape[1]) * size_of(source.dtype)};
}

// For tma/progress.cuh. Each of the two GEMMs has only its own number.
struct ProgressArgs {
  unsigned* counts;   // For each group.
  int reported_rows;  // A primary counts its tiles that start before this row.
  unsigned a_row;     // A secondary's group is complete at this much for each of its rows.
};

// For repacked weights.
struct PanelArgs {
  Panels halves[2];
  UnitLayout layout;
  int count;           // Of each half. With `interleaved`, both are the same.
  int units;           // In a panel.
  int unit_starts[4];  // Of the first few.
  DType scale_type;
  bool interleaved;  // Gate and up alternate in a panel.

  PanelArgs() = default;
  explicit PanelArgs(const GemmProblem& problem)
      : halves{Panels(problem.w), Panels(problem.up_or_w())},
        layout(unit_layout(problem.w)),
        count(problem.w.n() * problem.w.row_step / kPanelRows),
        units(problem.w.k() / kUnitWidth),
        unit_starts{0, layout.start(1), layout.start(2), layout.start(3)},
        scale_type(problem.w.scales.dtype),
        interleaved(problem.w.row_step == 2) {}
};

struct GemmArgs {
  // For the pipeline and the scheduler.
  static constexpr int kSharedBytes = sm90::kSharedBytes;
  SpanList list;
  Tiling tiling;
  int k_steps;
  int stages;
  int stage_bytes;
  int first_stage;  // This and the next are offsets in shared memory.
  int first_scales;
  int scale_slots;
  int scale_bytes;  // In a slot.
  ScaleChunks chunks;
  int* counter;  // Starts at zero. If there is one, clusters take their tiles from it as they come free.
  PdlRole pdl_role;
  bool starts_next_kernel;
  ProgressArgs progress;
  GatherArgs gather;

  // For main loops and epilogues.
  bool up_first;  // A tensor map's strides are positive, so the weight at the lower address is first.
  bool interleaved_columns;  // For kTransposedGated: whether gate and up alternate in memory.
  bool round_to_fp8;         // As in GemmProblem.
  bool evict_weights_first;  // As in TilePlan.
  bool split;                // FP8: whether either half of a tile spans two blocks of scales, and
  int splits[2];             // how many of a half's weight rows lie in its first block.
  gpu::EpilogueArgs epilogue;
  WeightView views[2];
  Matrix row_scales;
  PanelArgs panels;

  CUtensorMap weights[2];  // Some tiles have a second half.
  CUtensorMap rows[tma::kRowBoxes];
  CUtensorMap out[2];  // For 16 rows, and for a whole subtile.
};

// For the two epilogues that only training has. Each uses its own part.
struct TrainingArgs : GemmArgs {
  Derivative derivative;
  Matrix saved[2];  // The two halves of the preactivation, in the order of `views`.
  CUtensorMap saved_maps[2][2];
};

// For 16-bit weights.
template <DType kType>
const gpu::Kernel<GemmArgs>& swap_ab_kernel(WeightLayout layout);

// The swap_ab main loops for quantised weights. Each is compiled in a file of its own, for each type of
// result.
enum class QuantizedLoop : std::uint8_t {
  kMxfp4,
  kNvfp4,
  kInt4,
  kE4m3,
  kMxfp4Fp8,
  kFp8Row,
  kRepackedMxfp4,
  kRepackedNvfp4,
  kRepackedInt4,
  kRepackedMxfp4Fp8,
  kRepackedInt4Fp8,
  kRepackedMxfp4Fp8Blocks
};

template <DType kType, QuantizedLoop kLoop>
const gpu::Kernel<GemmArgs>& quantized_kernel(bool tall, bool gated);

// That for gated weights saves the preactivation, and that for transposed ones applies a derivative.
template <DType kType>
const gpu::Kernel<TrainingArgs>& training_kernel(WeightLayout layout);

// The same two, for many gathered rows.
template <DType kType>
const gpu::Kernel<TrainingArgs>& gathering_kernel(WeightLayout layout);

const gpu::Kernel<GemmArgs>& fp8_kernel(bool activated, bool gated);
const gpu::Kernel<TrainingArgs>& saving_fp8_kernel();

}  // namespace tokenyard::sm90
