// Each fast kernel has a check, which gives kSupported or the first thing that rules the kernel out.
// tuning.cc then sizes the tiles of the kernel that was chosen.
#include "gemm/select.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "gemm/common/alignment.h"
#include "gemm/common/panels.h"
#include "gemm/select_split_k.h"
#include "gemm/sm90/tile_configs.h"
#include "gemm/tuning.h"

namespace tokenyard {
namespace {

// The dimensions of a stack of weights, and the second of a matrix.
constexpr int kN = 1;
constexpr int kK = 2;
constexpr int kWidth = 1;

Reason check_hopper(const DeviceInfo& device) {
  if (!device.is_gpu()) return Reason::kCpuDevice;
  if (!device.is_hopper()) return Reason::kNotHopper;
  return device.portable ? Reason::kPortableRequested : Reason::kSupported;
}

// ---- The grouped GEMM

Reason check_fp8_weights(const Weights& w) {
  if (!is_aligned_along(w.data, kK)) return Reason::kWeightAlignment;
  // 128 neighbouring rows must meet at most two blocks of scales, and change block at a multiple of 8.
  const bool fits = w.rows_in_first_block() % 8 == 0 && w.first_row % 128 + 127 * w.row_step < 256;
  return fits ? Reason::kSupported : Reason::kFp8BlockBoundary;
}

// For kFp8Block weights, and a kernel that stores in format `out`.
Reason check_fp8(const GemmProblem& problem, Format out) {
  if (problem.rows.format != Format::kFp8) return Reason::kFp8RowFormat;
  for (const Weights* w : {&problem.w, &problem.up_or_w()}) {
    if (const Reason reason = check_fp8_weights(*w); reason != Reason::kSupported) return reason;
  }
  if (!is_aligned_along(problem.rows.data, kWidth)) return Reason::kFp8RowAlignment;
  const Format stored = problem.activation ? Format::kFp8 : Format::kPlain;
  return out == stored ? Reason::kSupported : Reason::kFp8ResultFormat;
}

// The 16-bit type in which a GPU kernel stores, and multiplies unless it does so in FP8.
DType working_type(const GemmProblem& problem) {
  if (problem.w.format == Format::kPlain) return problem.w.data.dtype;
  if (problem.rows.format == Format::kPlain) return problem.rows.data.dtype;
  return problem.out.format == Format::kPlain ? problem.out.data.dtype : DType::kBFloat16;
}

Reason check_scale_type(const GemmProblem& problem) {
  const bool multiplies = !is_int4(problem.w.format) || problem.w.scales.dtype == working_type(problem);
  return multiplies ? Reason::kSupported : Reason::kScaleType;
}

Reason check_scales(const GemmProblem& problem) {
  for (const Weights* w : {&problem.w, &problem.up_or_w()}) {
    if (!is_contiguous_along_k(w->scales) || !is_contiguous_along_k(w->zero_points))
      return Reason::kScaleStrides;
  }
  return check_scale_type(problem);
}

Reason check_repacked(const GemmProblem& problem) {
  if (!fills_panels(problem)) return Reason::kRepackedRows;
  if (problem.w.repacking == Repacking::kFor16BitRows) return check_scale_type(problem);
  return is_aligned_along(problem.rows.data, kWidth) ? Reason::kSupported : Reason::kFp8RowAlignment;
}

// The swap_ab kernels take any rows, since those can be copied.
Reason check_swap_ab(const GemmProblem& problem) {
  if (is_repacked(problem.w)) return check_repacked(problem);
  const Tensor& w = problem.w.data;
  const Weights& up = problem.up_or_w();
  const auto require_aligned = [](bool aligned) {
    return aligned ? Reason::kSupported : Reason::kWeightAlignment;
  };
  const bool along_k = is_aligned_along(w, kK);
  if (problem.w.format != Format::kPlain) {
    if (!along_k) return Reason::kWeightAlignment;
    if (const Reason reason = check_scales(problem); reason != Reason::kSupported) return reason;
  }
  if (!problem.up) return require_aligned(along_k || is_aligned_along(w, kN));
  if (!along_k) {
    const auto whole = interleaved_columns(problem.w, up);
    return require_aligned(whole ? is_aligned_along(whole->data, kN)
                                 : is_aligned_along(w, kN) && is_aligned_along(up.data, kN));
  }
  // One tensor map must cover both gate and up.
  if (w.strides != up.data.strides) return Reason::kGateUpStrides;
  if (w.shape[kN] % 8 != 0) return Reason::kGatedWidth;
  return is_tma_stride(std::abs(bytes_between(w, up.data))) ? Reason::kSupported : Reason::kGateUpStrides;
}

// Rows with one scale each stay FP8 if TMA can read them, and the weights can be FP8 too. Others are widened.
KernelKind swap_ab_kernel(const GemmProblem& problem) {
  if (problem.w.repacking == Repacking::kFor16BitRows) return KernelKind::kHopperRepacked;
  if (problem.w.repacking == Repacking::kForFp8Rows) return KernelKind::kHopperRepackedFp8;
  if (problem.w.repacking == Repacking::kForFp8Blocks) return KernelKind::kHopperRepackedFp8Blocks;
  const Format format = problem.w.format;
  if (problem.rows.format == Format::kFp8Row && is_aligned_along(problem.rows.data, kWidth)) {
    if (format == Format::kFp8Row) return KernelKind::kHopperFp8Row;
    if (format == Format::kMxfp4) return KernelKind::kHopper4BitFp8;
  }
  if (format == Format::kPlain) return KernelKind::kHopper16Bit;
  return has_4_bits(format) ? KernelKind::kHopper4Bit : KernelKind::kHopper8Bit;
}

bool multiplies_fp8_rows(KernelKind kernel) {
  return kernel == KernelKind::kHopperFp8Row || kernel == KernelKind::kHopper4BitFp8 ||
         kernel == KernelKind::kHopperRepackedFp8 || kernel == KernelKind::kHopperRepackedFp8Blocks;
}

// Only Hopper's kernels for gated weights that are contiguous along k have the code.
void offer_chaining(KernelPlan& plan, const GemmProblem& problem) {
  const bool gated =
      plan.kernel == KernelKind::kHopperFp8 ? problem.up.has_value() : plan.layout == WeightLayout::kGated;
  plan.gathers_well = gated && !plan.rows_via_scratch && gathering_pays(plan.kernel, plan.tiles);
  plan.reports_progress =
      gated && plan.tiles.pdl_role == PdlRole::kPrimary && !plan.result_via_scratch && !plan.round_result;
}

WeightLayout layout_of(const GemmProblem& problem) {
  if (is_repacked(problem.w) || is_aligned_along(problem.w.data, kK))
    return problem.up ? WeightLayout::kGated : WeightLayout::kPlain;
  return problem.up ? WeightLayout::kTransposedGated : WeightLayout::kTransposed;
}

bool can_save_preactivation(const GemmProblem& problem, const KernelPlan& plan) {
  const bool fp8 = plan.kernel == KernelKind::kHopperFp8;
  const auto writable = [&](const std::optional<Tensor>& to) {
    return to && (fp8 || to->dtype == problem.w.data.dtype) && is_aligned_along(*to, kWidth);
  };
  return (fp8 || (plan.kernel == KernelKind::kHopper16Bit && plan.layout == WeightLayout::kGated)) &&
         !plan.result_via_scratch && writable(problem.saved_gate) && writable(problem.saved_up);
}

bool can_gather(const std::optional<GatheredRows>& rows, const TilePlan& tiles) {
  return rows && has_many_rows(tiles) && is_aligned_along(rows->source, kWidth) &&
         rows->source.shape[kWidth] % 8 == 0 &&
         rows->source.shape[0] * Matrix(rows->source).row_step <= GatheredRows::kMaxBytes;
}

// For a plan that has one of kHopper16Bit's two kernels for training.
void offer_gathering(KernelPlan& plan, const GemmProblem& problem, const DeviceInfo& device) {
  if (!problem.gathered) return;
  plan.gathers_well = device.sms > 1 && can_gather(problem.gathered, plan.tiles);
  if (!plan.gathers_well) return;
  plan.kernel = KernelKind::kHopperGathering;
  plan.tiles = gathering_tiles(plan.tiles, problem);
  plan.reports_progress = false;
}

// Whether 16-bit gate and up weights can be read fast only apart from each other, or only as one matrix.
bool is_faster_unfused(const GemmProblem& problem, bool has_hopper_kernels) {
  if (!problem.up || problem.w.format != Format::kPlain) return false;
  const auto aligned = [](const Weights& w) {
    return is_aligned_along(w.data, kK) || is_aligned_along(w.data, kN);
  };
  if (const auto whole = interleaved_columns(problem.w, *problem.up)) return aligned(*whole);
  return has_hopper_kernels && aligned(problem.w) && aligned(*problem.up);
}

WeightLoad portable_load(const GemmProblem& problem) {
  const auto both_along = [&](int dim) {
    return is_aligned_along(problem.w.data, dim) && is_aligned_along(problem.up_or_w().data, dim);
  };
  if (problem.w.format != Format::kPlain) return WeightLoad::kRegisters;
  if (both_along(kK)) return WeightLoad::kAlongK;
  return both_along(kN) ? WeightLoad::kAlongN : WeightLoad::kRegisters;
}

// ---- The weight gradient

Reason check_wgrad(const WgradProblem& problem) {
  // The stride of a single row may be anything.
  if (problem.left.shape[0] <= 1) return Reason::kWgradOneRow;
  if (!is_aligned_along(problem.out, kK)) return Reason::kWgradResultAlignment;
  // TMA would add in 16 bits, and so round twice.
  if (problem.accumulate && problem.out.dtype != DType::kFloat32) return Reason::kWgradAccumulates16Bits;
  return Reason::kSupported;
}

}  // namespace

KernelPlan select_kernel(const GemmProblem& problem, const DeviceInfo& device) {
  KernelPlan plan{.reason = check_hopper(device)};
  if (!device.is_gpu()) {
    plan.can_save_preactivation = true;
    plan.weights_via_scratch = is_repacked(problem.w);
    plan.result_via_scratch = problem.out.format != Format::kPlain;
    return plan;
  }

  if (const auto split_k = plan_split_k(problem, device)) return *split_k;

  // Every other kernel stores 16 bytes at a time.
  const Values& out = problem.out;
  const bool writable = problem.padded_out || (is_aligned_along(out.data, kWidth) && problem.w.n() % 8 == 0);
  plan.scratch_type = working_type(problem);
  plan.result_via_scratch = !writable || out.format != Format::kPlain || out.data.dtype != plan.scratch_type;

  const bool has_hopper_kernels = plan.reason == Reason::kSupported;
  if (has_hopper_kernels && problem.w.format == Format::kFp8Block) {
    // The FP8 kernel can store either 16-bit type, or FP8.
    const bool direct = writable && check_fp8(problem, out.format) == Reason::kSupported;
    if (direct) plan.result_via_scratch = false;
    plan.reason = direct ? Reason::kSupported : check_fp8(problem, Format::kPlain);
    if (plan.reason == Reason::kSupported) {
      plan.kernel = KernelKind::kHopperFp8;
      plan.tiles = hopper_tiles(plan.kernel, problem, device);
      plan.can_save_preactivation = can_save_preactivation(problem, plan);
      offer_chaining(plan, problem);
      return plan;
    }
  } else if (has_hopper_kernels) {
    plan.reason = check_swap_ab(problem);
  }

  plan.rows_via_scratch =
      problem.rows.format != Format::kPlain || !is_aligned_along(problem.rows.data, kWidth);
  if (plan.reason == Reason::kSupported) {
    plan.kernel = swap_ab_kernel(problem);
    if (multiplies_fp8_rows(plan.kernel)) plan.rows_via_scratch = false;
    plan.layout = layout_of(problem);
    plan.tiles = hopper_tiles(plan.kernel, problem, device);
    plan.can_save_preactivation = can_save_preactivation(problem, plan);
    // Whatever the tile, since the answer decides the types, and so the bits.
    plan.can_round_to_fp8 = sm90::config_of(plan.kernel, sm90::kShortRows).rounds_to_fp8;
    plan.round_result = problem.round_to_fp8 && !sm90::config_of(plan).rounds_to_fp8;
    offer_chaining(plan, problem);
    if (plan.can_save_preactivation) offer_gathering(plan, problem, device);
  } else if (is_faster_unfused(problem, has_hopper_kernels)) {
    plan.kernel = KernelKind::kUnfused;
  } else {
    plan.kernel = KernelKind::kPortable;
    plan.load = portable_load(problem);
    plan.weights_via_scratch = is_repacked(problem.w);
    plan.loads_vec8 =
        plan.weights_via_scratch || (has_vec8_rows(problem.w) && has_vec8_rows(problem.up_or_w()));
    plan.tiles = portable_tiles(problem, device);
  }
  return plan;
}

KernelPlan select_kernel(const GemmProblem& problem, const Derivative& derivative, const DeviceInfo& device) {
  if (const Reason reason = check_hopper(device); reason != Reason::kSupported)
    return {.kernel = KernelKind::kUnfused, .reason = reason};
  const auto absent_or_aligned = [](const Matrix& matrix) { return !matrix || matrix.aligned(); };
  const std::array matrices{derivative.gate, derivative.up, derivative.d_gate, derivative.d_up,
                            derivative.intermediate};
  const bool fits = problem.rows.format == Format::kPlain && is_aligned_along(problem.rows.data, kWidth) &&
                    problem.w.format == Format::kPlain && is_aligned_along(problem.w.data, kN) &&
                    derivative.width % 8 == 0 && std::ranges::all_of(matrices, absent_or_aligned);
  if (!fits) return {.kernel = KernelKind::kUnfused, .reason = Reason::kDerivativeOperands};
  KernelPlan plan{.kernel = KernelKind::kHopper16Bit,
                  .tiles = hopper_tiles(KernelKind::kHopper16Bit, problem, device),
                  .layout = WeightLayout::kTransposed};
  offer_gathering(plan, problem, device);
  return plan;
}

KernelPlan select_kernel(const WgradProblem& problem, const DeviceInfo& device) {
  KernelPlan plan{.reason = check_hopper(device)};
  if (plan.reason == Reason::kSupported) plan.reason = check_wgrad(problem);
  const bool fp8 = problem.format == Format::kFp8;
  if (plan.reason == Reason::kSupported) {
    plan.kernel = fp8 ? KernelKind::kHopperFp8 : KernelKind::kHopper16Bit;
  } else {
    plan.kernel = device.is_gpu() ? KernelKind::kPortable : KernelKind::kCpu;
    plan.round_operands = fp8;
  }
  if (!device.is_gpu()) return plan;
  // With FP8, a pass reads the operands however they lie.
  const auto needs_copy = [&](const Tensor& rows) {
    return !fp8 && rows.shape[0] > 0 && !is_aligned_along(rows, kWidth);
  };
  plan.copy_left = needs_copy(problem.left);
  plan.copy_right = needs_copy(problem.right);
  plan.tiles = wgrad_tiles(plan.kernel, problem, device);
  plan.gathers_well =
      plan.kernel == KernelKind::kHopper16Bit &&
      can_gather(problem.left.gathered ? problem.left.gathered : problem.right.gathered, plan.tiles);
  return plan;
}

}  // namespace tokenyard
