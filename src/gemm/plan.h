// What select_kernel() answers: a kernel, its tiles, the passes that it needs around it, and why.
//
// A plan is plain data. The launch code carries it out and decides nothing, and describe.h puts it in words.
#pragma once

#include <cstdint>

#include "gemm/common/problem.h"

namespace tokenyard {

enum class KernelKind : std::uint8_t {
  kCpu,
  kPortable,     // mma.sync, in sm80/. It takes every format and layout.
  kHopper16Bit,  // Hopper's are in sm90/. These three take 16-bit rows, and are named for their weights.
  kHopper8Bit,
  kHopper4Bit,
  kHopperFp8,                // Both operands are FP8 in blocks of 128.
  kHopperFp8Row,             // Both are FP8 with a scale for each row.
  kHopper4BitFp8,            // MXFP4 weights, and such rows.
  kHopperRepacked,           // Repacked 4-bit weights, with 16-bit rows,
  kHopperRepackedFp8,        // or with FP8 rows that have one scale each,
  kHopperRepackedFp8Blocks,  // or one for each 128.
  kHopperGathering,          // kHopper16Bit's two for training, on many gathered rows.
  kSplitK,                   // A GEMM of a few rows, or both of a layer's, in gemm/sm90/split_k/.
  kFewTokens,                // The whole layer in two kernels, in layer/cuda/.
  kStreamK,                  // Both of a layer's GEMMs, in layer/cuda/stream_k/.
  kUnfused,  // No one kernel takes the problem. It runs in parts, and each gets a plan of its own.
};

// Why a plan has its kernel. For all but kSupported, that is why it has no faster one.
enum class Reason : std::uint8_t {
  kSupported,

  // The device.
  kCpuDevice,
  kNotHopper,
  kPortableRequested,

  // A GEMM's operands.
  kWeightAlignment,
  kScaleStrides,
  kScaleType,
  kRepackedRows,
  kGateUpStrides,
  kGatedWidth,
  kFp8RowFormat,
  kFp8RowAlignment,
  kFp8ResultFormat,
  kFp8BlockBoundary,
  kDerivativeOperands,

  // A weight gradient's.
  kWgradOneRow,
  kWgradResultAlignment,
  kWgradAccumulates16Bits,

  // A layer's.
  kHasExchange,
  kInvariant,
  kSavesForBackward,
  kHasCapacity,
  kCustomActivation,
  kLayerFormats,
  kSlotCount,
  kSlotArguments,
  kLayerAlignment,
  kManyWeights,
  kManyRows,
  kPartOfDevice,
};

// How weights lie in memory, for Hopper's swap_ab kernels.
enum class WeightLayout : std::uint8_t {
  kPlain,            // Contiguous along k.
  kTransposed,       // Contiguous along n.
  kGated,            // Two plain ones. A tile alternates 8 rows of each, so one thread holds gate and up.
  kTransposedGated,  // Two transposed ones. A tile has 64 rows of each, or 128 that alternate in memory.
};

// How the portable kernel brings weights to shared memory.
enum class WeightLoad : std::uint8_t {
  kAlongK,     // cp.async, of 16-bit weights that are contiguous along k.
  kAlongN,     // Likewise along n.
  kRegisters,  // Widened on the way, from any format and layout.
};

// How many bytes L2 fetches at a time for TMA. 256 suits memory better, but the first stage arrives later.
enum class L2Promotion : std::uint8_t { k128Bytes, k256Bytes };

// None of these changes the order of a sum, so none changes the bits.
struct TilePlan {
  std::int64_t expected_rows = 0;  // In a group. The rest follows from it.

  int m = 0;  // The most rows in a tile. In a weight gradient, those of the result.
  int n = 0;  // Its weight rows, of gate and up together. In a weight gradient, its columns.
  int k = 0;  // Of one stage.

  int cluster = 1;          // Blocks that share their loads.
  int column_clusters = 0;  // Across the result.
  int stages = 0;

  // The rest is for kernels that load by TMA.
  int stage_bytes = 0;
  int scale_slots = 0;  // Scales have a ring of their own.
  int scale_slot_bytes = 0;
  L2Promotion promotion = L2Promotion::k256Bytes;
  bool evict_weights_first = false;  // From L2, where only one tile reads them.
  bool dynamic_scheduling = false;   // Clusters take their tiles from a counter, and not round-robin.
  PdlRole pdl_role = PdlRole::kNone;
  int reported_rows = 0;  // A primary reports its progress on this many.
};

struct KernelPlan {
  KernelKind kernel = KernelKind::kCpu;
  Reason reason = Reason::kSupported;
  TilePlan tiles;

  // Which of the kernel's variants.
  WeightLayout layout = WeightLayout::kPlain;
  WeightLoad load = WeightLoad::kRegisters;
  bool loads_vec8 = false;  // For kRegisters: whether quantised weights can be read 8 at a time.

  // What the kernel's epilogue can do, as a rule at no cost. The caller then sets that field of the
  // GemmProblem.
  bool can_save_preactivation = false;  // Into the saved_gate and saved_up that the problem has.
  bool can_round_to_fp8 = false;
  bool gathers_well = false;  // Its producer gathers rows in less time than a pass would take to copy them.
  bool reports_progress = false;  // For GemmChain::overlaps.

  // Passes around a GEMM.
  bool weights_via_scratch = false;      // Repacked weights are first unpacked.
  DType scratch_type = DType::kFloat32;  // Of the plain rows in these two.
  bool rows_via_scratch = false;         // The rows are first copied, or widened.
  bool result_via_scratch = false;       // The kernel writes scratch rows, which a pass converts into `out`.
  bool round_result = false;             // Passes round `out` to FP8, since a tile has only part of a block.

  // For a layer: whether it runs local_moe(), and not dispatch and combine.
  bool without_exchange = false;

  // Passes before a weight gradient.
  bool round_operands = false;  // To FP8 and back, for a kernel that multiplies in 16 bits.
  bool copy_left = false;
  bool copy_right = false;
};

}  // namespace tokenyard
