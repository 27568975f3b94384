#include "gemm/describe.h"

#include "core/checks.h"

namespace tokenyard {
namespace {

std::string_view why_supported(KernelKind kernel) {
  switch (kernel) {
    case KernelKind::kHopper4Bit: return "the weights have 4 bits and are aligned for TMA";
    case KernelKind::kHopper8Bit:
      return "the weights are FP8 and aligned for TMA, and the rows are multiplied in 16 bits";
    case KernelKind::kHopperFp8Row: return "both operands are FP8 with a scale for each row";
    case KernelKind::kHopper4BitFp8:
      return "the weights are MXFP4 and the rows are FP8 with a scale for each row";
    case KernelKind::kHopperRepacked: return "the weights are repacked for 16-bit rows";
    case KernelKind::kHopperRepackedFp8: return "the weights are repacked for FP8 rows with one scale each";
    case KernelKind::kHopperRepackedFp8Blocks: return "the weights are repacked for block-scaled FP8 rows";
    case KernelKind::kSplitK:
      return "there are so few rows that only reading their experts' weights takes time";
    case KernelKind::kHopperGathering:
      return "the operands have 16 bits, and each expert has many of this rank's own tokens";
    case KernelKind::kHopperFp8: return "both operands are block-scaled FP8";
    case KernelKind::kFewTokens:
      return "a few tokens on one rank take less time than sorting their rows and summing their slots";
    case KernelKind::kStreamK: return "each expert has so few rows that only reading its weights takes time";
    default: return "the operands have 16 bits and TMA can read them";
  }
}

}  // namespace

std::string_view name_of(KernelKind kernel) {
  switch (kernel) {
    case KernelKind::kCpu: return "cpu";
    case KernelKind::kPortable: return "portable";
    case KernelKind::kHopper16Bit: return "hopper_16bit";
    case KernelKind::kHopperGathering: return "hopper_gathering";
    case KernelKind::kHopper8Bit: return "hopper_8bit";
    case KernelKind::kHopper4Bit: return "hopper_4bit";
    case KernelKind::kHopperFp8: return "hopper_fp8";
    case KernelKind::kHopperFp8Row: return "hopper_fp8_row";
    case KernelKind::kHopper4BitFp8: return "hopper_4bit_fp8";
    case KernelKind::kHopperRepacked: return "hopper_repacked";
    case KernelKind::kHopperRepackedFp8: return "hopper_repacked_fp8";
    case KernelKind::kHopperRepackedFp8Blocks: return "hopper_repacked_fp8_blocks";
    case KernelKind::kSplitK: return "hopper_split_k";
    case KernelKind::kFewTokens: return "few_tokens";
    case KernelKind::kStreamK: return "stream_k";
    case KernelKind::kUnfused: return "unfused";
  }
  return {};
}

std::string_view reason_for(const KernelPlan& plan) {
  switch (plan.reason) {
    case Reason::kSupported: return why_supported(plan.kernel);
    case Reason::kCpuDevice: return "the device is the CPU";
    case Reason::kNotHopper: return "the tuned kernels need Hopper, compute capability 9.0";
    case Reason::kPortableRequested: return "TOKENYARD_PORTABLE is set";

    case Reason::kWeightAlignment:
      return "the weights' rows are not contiguous, or do not start on multiples of 16 bytes. Make k a "
             "multiple "
             "of 8 for 16-bit weights, 16 for FP8 and 32 for 4 bits";
    case Reason::kScaleStrides: return "the weights' scales or zero points are not contiguous along k";
    case Reason::kScaleType:
      return "the INT4 weights' scales do not have the 16-bit type in which the rows are multiplied. Convert "
             "the scales, or the rows";
    case Reason::kRepackedRows:
      return "a panel of the repacked weights has rows of both gate and up. Make inner a multiple of 64";
    case Reason::kGateUpStrides:
      return "gate and up have different strides, or do not start a multiple of 16 bytes apart";
    case Reason::kGatedWidth: return "inner is not a multiple of 8";
    case Reason::kFp8RowFormat: return "Hopper's kernel for 'fp8_block' weights takes only 'fp8' rows";
    case Reason::kFp8RowAlignment:
      return "the FP8 rows are not contiguous, or do not start on multiples of 16 bytes";
    case Reason::kFp8ResultFormat:
      return "Hopper's FP8 kernel stores an activation's result only as FP8, and down does not take it so. "
             "Give "
             "down the format 'fp8_block' too";
    case Reason::kFp8BlockBoundary:
      return "the up rows of the FP8 weights do not line up with their 128 × 128 blocks. Make inner a "
             "multiple "
             "of 8, or pass gate and up as a pair";
    case Reason::kDerivativeOperands:
      return "the fused derivative needs aligned 16-bit operands, and an inner that is a multiple of 8";

    case Reason::kWgradOneRow: return "the weight gradient has room for only one row, or none";
    case Reason::kWgradResultAlignment:
      return "the weight gradient's rows are not contiguous, or do not start on multiples of 16 bytes";
    case Reason::kWgradAccumulates16Bits:
      return "the weight gradient is added to a 16-bit out. Accumulate into float32";

    case Reason::kHasExchange: return "the call has an exchange";
    case Reason::kInvariant: return "the call is invariant";
    case Reason::kSavesForBackward: return "the call saves its route for a backward pass";
    case Reason::kHasCapacity: return "the call has a capacity";
    case Reason::kCustomActivation: return "the activation is a callable";
    case Reason::kLayerFormats: return "it does not take repacked weights, or these formats together";
    case Reason::kSlotCount: return "there are no slots, more than 2048, or more than 4096 experts";
    case Reason::kSlotArguments: return "topk_ids or topk_weights has a wrong type or shape";
    case Reason::kLayerAlignment:
      return "the rows of x, of a weight or of its scales are not contiguous, or are not whole multiples of "
             "16 bytes";
    case Reason::kManyWeights: return "the slots may read more than 512 MiB of weights";
    case Reason::kManyRows: return "the experts have more rows than it holds at once";
    case Reason::kPartOfDevice: return "sms limits the call to a part of the GPU";
  }
  return {};
}

KernelChoice describe(std::string_view gemm, const KernelPlan& plan) {
  const TilePlan& tiles = plan.tiles;
  KernelChoice choice{.gemm = std::string(gemm),
                      .kernel = std::string(name_of(plan.kernel)),
                      .reason = std::string(reason_for(plan)),
                      .tile_m = tiles.m,
                      .tile_n = tiles.n,
                      .tile_k = tiles.k,
                      .stages = tiles.stages,
                      .cluster = plan.kernel == KernelKind::kCpu ? 0 : tiles.cluster,
                      .expected_rows = tiles.expected_rows};
  const std::string type = to_string(plan.scratch_type);
  if (plan.weights_via_scratch) choice.passes.emplace_back("unpack the repacked weights");
  if (plan.kernel == KernelKind::kHopperRepackedFp8Blocks)
    choice.passes.emplace_back("divide each of the rows' scales by the next");
  if (plan.rows_via_scratch) choice.passes.push_back(text("copy the rows to aligned ", type, " rows"));
  if (plan.result_via_scratch)
    choice.passes.push_back(text("convert the result from ", type, " scratch rows"));
  if (plan.round_result) choice.passes.emplace_back("round the result to FP8 and back");
  if (plan.round_operands) choice.passes.emplace_back("round both operands to FP8 and back");
  if (plan.copy_left || plan.copy_right) choice.passes.emplace_back("copy unaligned operands");
  return choice;
}

}  // namespace tokenyard
