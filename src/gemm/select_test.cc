#include "gemm/select.h"

#include <gtest/gtest.h>

#include <utility>

#include "gemm/testing.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

using namespace fakes;
using Choice = std::pair<KernelKind, Reason>;

template <class Problem>
Choice choice(const Problem& problem, const DeviceInfo& device = kH100) {
  const KernelPlan plan = select_kernel(problem, device);
  return {plan.kernel, plan.reason};
}

Choice tuned(KernelKind kernel) { return {kernel, Reason::kSupported}; }
Choice portable(Reason reason) { return {KernelKind::kPortable, reason}; }
Choice unfused(Reason reason) { return {KernelKind::kUnfused, reason}; }

TEST(SelectKernel, GivesEachFormatItsHopperKernelWhateverTheRows) {
  for (const auto& [format, kernel] :
       {std::pair(Format::kPlain, KernelKind::kHopper16Bit),
        std::pair(Format::kMxfp4, KernelKind::kHopper4Bit),
        std::pair(Format::kNvfp4, KernelKind::kHopper4Bit),
        std::pair(Format::kInt4G32, KernelKind::kHopper4Bit),
        std::pair(Format::kInt4G128, KernelKind::kHopper4Bit),
        std::pair(Format::kMxfp8, KernelKind::kHopper8Bit), std::pair(Format::kFp8, KernelKind::kHopper8Bit),
        std::pair(Format::kFp8Block, KernelKind::kHopperFp8)}) {
    for (const int rows : {1, 50, 5000}) EXPECT_EQ(choice(fake_gemm(format, 512, 1024, rows)), tuned(kernel));
    EXPECT_EQ(choice(fake_gated_gemm(format)), tuned(kernel));
  }
}

TEST(SelectKernel, BlamesTheDeviceWhereThatRulesOutHopperKernels) {
  const GemmProblem problem = fake_gemm(Format::kPlain);
  EXPECT_EQ(choice(problem, {}), Choice(KernelKind::kCpu, Reason::kCpuDevice));
  EXPECT_EQ(choice(problem, kA100), portable(Reason::kNotHopper));
  DeviceInfo device = kH100;
  device.portable = true;
  EXPECT_EQ(choice(problem, device), portable(Reason::kPortableRequested));
  device = kH100;
  device.capability = 100;
  EXPECT_EQ(choice(problem, device), portable(Reason::kNotHopper));
}

TEST(SelectKernel, NamesWhatInTheWeightsRulesOutHopperKernels) {
  EXPECT_EQ(choice(fake_gemm(Format::kPlain, 512, 1020)), portable(Reason::kWeightAlignment));
  EXPECT_EQ(choice(fake_gemm(Format::kFp8Block, 512, 1032)), portable(Reason::kWeightAlignment));
  EXPECT_EQ(choice(fake_gemm(Format::kNvfp4, 512, 1040)), portable(Reason::kWeightAlignment));
  EXPECT_EQ(choice(fake_gated_gemm(Format::kMxfp4, 260)), portable(Reason::kGatedWidth));
  EXPECT_EQ(choice(fake_gated_gemm(Format::kFp8Block, 260)), portable(Reason::kFp8BlockBoundary));

  GemmProblem problem = fake_gemm(Format::kMxfp4);
  problem.w.scales = transposed(fake({kGroups, 32, 512}, DType::kUInt8));
  EXPECT_EQ(choice(problem), portable(Reason::kScaleStrides));

  problem = fake_gemm(Format::kInt4G32);
  problem.w.zero_points = transposed(fake({kGroups, 32, 512}, DType::kUInt8));
  EXPECT_EQ(choice(problem), portable(Reason::kScaleStrides));

  problem = fake_gemm(Format::kInt4G32);
  problem.w.scales.dtype = DType::kFloat16;
  EXPECT_EQ(choice(problem), portable(Reason::kScaleType));
}

TEST(SelectKernel, MultipliesInFp8OnlyIfTheRowsHaveOneScaleEachAndTheWeightsStayExact) {
  const auto with_rows = [](Format weights, std::int64_t pitch = 1024) {
    GemmProblem problem = fake_gemm(weights);
    problem.rows = {Format::kFp8Row, fake({512, pitch}, DType::kUInt8).slice(1, 0, 1024),
                    fake({512, 1}, DType::kFloat32)};
    const KernelPlan plan = select_kernel(problem, kH100);
    return std::pair(plan.kernel, plan.rows_via_scratch);
  };
  EXPECT_EQ(with_rows(Format::kFp8Row), std::pair(KernelKind::kHopperFp8Row, false));
  EXPECT_EQ(with_rows(Format::kMxfp4), std::pair(KernelKind::kHopper4BitFp8, false));
  EXPECT_EQ(with_rows(Format::kFp8Row, 1025), std::pair(KernelKind::kHopper8Bit, true));
  EXPECT_EQ(with_rows(Format::kNvfp4), std::pair(KernelKind::kHopper4Bit, true));
  EXPECT_EQ(with_rows(Format::kMxfp8), std::pair(KernelKind::kHopper8Bit, true));
}

TEST(SelectKernel, NamesWhatInTheRowsRulesOutTheFp8Kernel) {
  GemmProblem problem = fake_gemm(Format::kFp8Block);
  problem.rows.data = fake({512, 1025}, DType::kUInt8).slice(1, 0, 1024);
  EXPECT_EQ(choice(problem), portable(Reason::kFp8RowAlignment));
  problem.rows.format = Format::kMxfp8;
  EXPECT_EQ(choice(problem), portable(Reason::kFp8RowFormat));
  problem = fake_gated_gemm(Format::kFp8Block);
  problem.out = fake({512, 256});
  EXPECT_EQ(choice(problem), portable(Reason::kFp8ResultFormat));
}

TEST(SelectKernel, CopiesUnalignedRowsAndResultsAndKeepsTheKernel) {
  GemmProblem problem = fake_gemm(Format::kPlain);
  KernelPlan plan = select_kernel(problem, kH100);
  EXPECT_FALSE(plan.rows_via_scratch || plan.result_via_scratch);
  problem.rows = fake({512, 1025}).slice(1, 1, 1024);
  problem.out = fake({512, 513}).slice(1, 1, 512);
  plan = select_kernel(problem, kH100);
  EXPECT_EQ(plan.kernel, KernelKind::kHopper16Bit);
  EXPECT_TRUE(plan.rows_via_scratch && plan.result_via_scratch);
}

TEST(SelectKernel, UnfusesAGateThatOneTensorMapCannotCover) {
  GemmProblem problem = fake_gated_gemm(Format::kPlain);
  problem.up = fake_weights(Format::kPlain, 256, 1024);
  EXPECT_EQ(choice(problem), unfused(Reason::kGateUpStrides));
  EXPECT_EQ(choice(problem, kA100), portable(Reason::kNotHopper));
}

TEST(SelectKernel, SavesThePreactivationOnlyInAKernelThatCan) {
  const auto can_save = [](GemmProblem problem, const DeviceInfo& device) {
    problem.saved_gate = problem.saved_up = fake({512, 256});
    return select_kernel(problem, device).can_save_preactivation;
  };
  EXPECT_TRUE(can_save(fake_gated_gemm(Format::kPlain), kH100));
  EXPECT_TRUE(can_save(fake_gated_gemm(Format::kPlain), {}));
  EXPECT_FALSE(can_save(fake_gated_gemm(Format::kPlain), kA100));
  EXPECT_FALSE(can_save(fake_gated_gemm(Format::kMxfp4), kH100));
  EXPECT_FALSE(can_save(fake_gemm(Format::kPlain), kH100));
}

TEST(SelectKernel, FusesADerivativeOnlyForTransposedWeightsOnHopper) {
  GemmProblem problem = fake_gemm(Format::kPlain);
  const Derivative derivative{.width = 512, .gate = Matrix(fake({512, 512}))};
  EXPECT_EQ(select_kernel(problem, derivative, kH100).reason, Reason::kDerivativeOperands);
  problem.w = Weights(transposed(fake({kGroups, 1024, 512})));
  EXPECT_EQ(select_kernel(problem, derivative, kH100).kernel, KernelKind::kHopper16Bit);
  EXPECT_EQ(select_kernel(problem, derivative, kA100).kernel, KernelKind::kUnfused);
}

TEST(SelectKernel, ChoosesAWeightGradientsKernel) {
  WgradProblem problem{fake({512, 256}), fake({512, 128}), fake_groups(), fake({kGroups, 256, 128})};
  EXPECT_EQ(choice(problem), tuned(KernelKind::kHopper16Bit));
  problem.format = Format::kFp8;
  EXPECT_EQ(choice(problem), tuned(KernelKind::kHopperFp8));
  problem.accumulate = true;
  EXPECT_EQ(choice(problem), portable(Reason::kWgradAccumulates16Bits));
  EXPECT_TRUE(select_kernel(problem, kH100).round_operands);
  problem.out = fake({kGroups, 256, 129}, DType::kFloat32).slice(2, 0, 128);
  EXPECT_EQ(choice(problem), portable(Reason::kWgradResultAlignment));
}

TEST(SelectKernel, GathersOnlyManyAlignedRowsInABackwardPass) {
  const auto gathers = [](std::int64_t rows, const Tensor& tokens, const DeviceInfo& device = kH100) {
    const GatheredRows gathered{tokens, fake({kGroups * rows}, DType::kInt32)};
    GemmProblem problem = fake_gemm(Format::kPlain, 512, 1024, rows);
    problem.w = Weights(transposed(fake({kGroups, 1024, 512})));
    problem.gathered = gathered;
    WgradProblem wgrad{fake({kGroups * rows, 256}), gathered.shape(), fake_groups(),
                       fake({kGroups, 256, 1024})};
    wgrad.right.gathered = gathered;
    const Derivative derivative{.width = 512, .gate = Matrix(fake({kGroups * rows, 512}))};
    return std::pair(select_kernel(problem, derivative, device).gathers_well,
                     select_kernel(wgrad, device).gathers_well);
  };
  EXPECT_EQ(gathers(500, fake({300, 1024})), std::pair(true, true));
  EXPECT_EQ(gathers(20, fake({300, 1024})), std::pair(false, false));
  EXPECT_EQ(gathers(500, fake({300, 1025}).slice(1, 0, 1024)), std::pair(false, false));
  EXPECT_EQ(gathers(500, fake({300, 1024}), kA100), std::pair(false, false));
}

TEST(SelectKernel, RunsALayerOnKernelsOfItsOwnOnlyWithFewRowsAnExpertOnAWholeGpu) {
  const auto layer = [](std::int64_t tokens, std::int64_t inner, const DeviceInfo& device,
                        bool exchange = false) {
    const Experts experts{.gate_up = fake({64, 2 * inner, 4096}), .down = fake({64, 4096, inner})};
    return choice(LayerProblem{.x = fake({tokens, 4096}),
                               .topk_ids = fake({tokens, 2}, DType::kInt64),
                               .topk_weights = fake({tokens, 2}, DType::kFloat32),
                               .experts = experts,
                               .has_exchange = exchange},
                  device);
  };
  DeviceInfo part = kH100;
  part.whole_device = false;
  EXPECT_EQ(layer(8, 1024, kH100), tuned(KernelKind::kFewTokens));
  EXPECT_EQ(layer(8, 1024, kA100), tuned(KernelKind::kFewTokens));
  EXPECT_EQ(layer(9, 1024, kH100), tuned(KernelKind::kStreamK));
  EXPECT_EQ(layer(64, 1024, kA100), tuned(KernelKind::kStreamK));
  EXPECT_EQ(layer(257, 64, kH100), unfused(Reason::kManyRows));
  EXPECT_EQ(layer(1025, 64, kH100), unfused(Reason::kSlotCount));
  EXPECT_EQ(layer(8, 2048, kH100), unfused(Reason::kManyWeights));
  EXPECT_EQ(layer(8, 1020, kH100), unfused(Reason::kLayerAlignment));
  EXPECT_EQ(layer(8, 1024, part), unfused(Reason::kPartOfDevice));
  EXPECT_EQ(layer(8, 1024, kH100, true), unfused(Reason::kHasExchange));
}

TEST(SelectKernel, SplitsALayersKWhileOneBatchHoldsItsTokensAndLeavesRoomForWeights) {
  const auto kernel = [](std::int64_t tokens, std::int64_t hidden, std::int64_t inner, std::int64_t groups,
                         const DeviceInfo& device = kH100) {
    const Experts experts{.gate_up = fake({groups, 2 * inner, hidden}),
                          .down = fake({groups, hidden, inner})};
    return select_kernel(LayerProblem{.x = fake({tokens, hidden}),
                                      .topk_ids = fake({tokens, 8}, DType::kInt64),
                                      .topk_weights = fake({tokens, 8}, DType::kFloat32),
                                      .experts = experts},
                         device)
        .kernel;
  };
  EXPECT_EQ(kernel(16, 2048, 512, 128), KernelKind::kSplitK);
  EXPECT_EQ(kernel(4, 2048, 768, 128), KernelKind::kFewTokens);
  EXPECT_EQ(kernel(17, 2048, 512, 128), KernelKind::kUnfused);
  EXPECT_EQ(kernel(16, 2048, 768, 128), KernelKind::kUnfused);
  EXPECT_EQ(kernel(16, 4096, 128, 128), KernelKind::kStreamK);
  EXPECT_EQ(kernel(16, 128, 4096, 128), KernelKind::kStreamK);
  EXPECT_EQ(kernel(16, 2048, 128, 513), KernelKind::kStreamK);
  EXPECT_EQ(kernel(16, 2048, 768, 128, kA100), KernelKind::kStreamK);
}

TEST(SelectKernel, SplitsKOnlyForAHintOfOneRowOnAWholeHopper) {
  GemmProblem problem = fake_gemm(Format::kFp8Block, 512, 1024, 1);
  EXPECT_EQ(choice(problem), tuned(KernelKind::kHopperFp8));
  problem.groups.expected_rows = kLeastInvariantRows;
  EXPECT_EQ(choice(problem), tuned(KernelKind::kHopperFp8));
  problem.groups.expected_rows = 1;
  EXPECT_EQ(choice(problem), tuned(KernelKind::kSplitK));
  EXPECT_EQ(choice(problem, kA100), portable(Reason::kNotHopper));
  DeviceInfo part = kH100;
  part.whole_device = false;
  EXPECT_EQ(choice(problem, part), tuned(KernelKind::kHopperFp8));

  // Its rows would not fit in shared memory.
  problem = fake_gemm(Format::kFp8Block, 512, kMaxWidth, 1);
  problem.groups.expected_rows = 1;
  EXPECT_EQ(choice(problem), tuned(KernelKind::kHopperFp8));
}

TEST(Tiles, GrowWithTheExpectedRowsAndFitInSharedMemory) {
  for (const Format format : {Format::kPlain, Format::kMxfp4, Format::kNvfp4, Format::kInt4G128,
                              Format::kMxfp8, Format::kFp8Block}) {
    int before = 0;
    for (int rows = 1; rows < 400; ++rows) {
      const TilePlan tiles = select_kernel(fake_gemm(format, 512, 1056, rows), kH100).tiles;
      ASSERT_GE(tiles.m, before);
      ASSERT_GE(tiles.m, std::min(rows, 80));
      ASSERT_GE(tiles.stages, 3);
      ASSERT_LT(tiles.stages * tiles.stage_bytes + tiles.scale_slots * tiles.scale_slot_bytes,
                kH100.shared_bytes - 24 * 1024);
      ASSERT_GE(tiles.column_clusters * tiles.cluster * tiles.n, 512);
      before = tiles.m;
    }
  }
}

TEST(Tiles, AreShortForFewRowsOf4BitWeightsAndOnlyThenRoundToFp8Themselves) {
  const auto plan_for = [](std::int64_t rows) {
    GemmProblem problem = fake_gemm(Format::kMxfp4, 512, 1024, rows);
    problem.round_to_fp8 = true;
    const KernelPlan plan = select_kernel(problem, kH100);
    EXPECT_TRUE(plan.can_round_to_fp8);
    return std::pair(plan.tiles.n, plan.round_result);
  };
  EXPECT_EQ(plan_for(64), std::pair(256, false));
  EXPECT_EQ(plan_for(96), std::pair(128, true));
}

TEST(Tiles, UseNoClusterOnOneSmAndNoEarlyLaunchOnPartOfAGpu) {
  GemmProblem problem = fake_gemm(Format::kPlain, 512, 1024, 500);
  problem.pdl_role = PdlRole::kSecondary;
  TilePlan tiles = select_kernel(problem, kH100).tiles;
  EXPECT_EQ(std::pair(tiles.cluster, tiles.pdl_role), std::pair(2, PdlRole::kSecondary));
  tiles = select_kernel(problem, {.capability = 90, .sms = 1, .whole_device = false}).tiles;
  EXPECT_EQ(std::pair(tiles.cluster, tiles.pdl_role), std::pair(1, PdlRole::kNone));
}

}  // namespace
}  // namespace tokenyard
