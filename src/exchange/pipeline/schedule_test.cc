#include "exchange/pipeline/schedule.h"

#include <gtest/gtest.h>

namespace tokenyard {
namespace {

// DeepSeek-V3 in FP8, on 8 H100s.
PipelineProblem layer_of(std::int64_t tokens, double expert_seconds, Link link) {
  return {.shape = {.ranks = 8, .experts = 256, .top_k = 8, .hidden = 7168},
          .groups = 32,
          .tokens = tokens,
          .token_bytes = 7392,
          .sum_bytes = 14336,
          .expert_seconds = expert_seconds,
          .link = link,
          .sms = 132};
}

TEST(Schedule, PipelinesOnlyWhereTheLinkTakesLong) {
  EXPECT_TRUE(schedule_pipeline(layer_of(8192, 4.4e-3, Link::kPeerMemory)));
  EXPECT_FALSE(schedule_pipeline(layer_of(128, 0.5e-3, Link::kPeerMemory)));
  EXPECT_FALSE(schedule_pipeline(layer_of(8192, 4.4e-3, Link::kNone)));
  EXPECT_FALSE(schedule_pipeline(layer_of(4096, 20e-3, Link::kPeerMemory)));
  EXPECT_TRUE(schedule_pipeline(layer_of(4096, 20e-3, Link::kHostMemory)));
}

TEST(Schedule, NeverPipelinesAcrossHosts) {
  PipelineProblem problem = layer_of(4096, 2.2e-3, Link::kPeerMemory);
  problem.shape.relayed = true;
  problem.waves = 4;
  EXPECT_FALSE(schedule_pipeline(problem));
  EXPECT_FALSE(schedule_backward(problem));
}

TEST(Schedule, BackwardHoldsSmsOnlyForAsLongAsItsTransfersTake) {
  const auto quick =
      schedule_backward(layer_of(4096, 4.2e-3, Link::kPeerMemory)).value_or(BackwardSchedule{});
  EXPECT_EQ(quick.side_sms, 12);
  EXPECT_EQ(quick.expert_sms, 120);
  EXPECT_FALSE(quick.beside_gate_up);
  const auto slow = schedule_backward(layer_of(4096, 20e-3, Link::kHostMemory)).value_or(BackwardSchedule{});
  EXPECT_TRUE(slow.beside_gate_up);
  EXPECT_FALSE(schedule_backward(layer_of(128, 0.5e-3, Link::kPeerMemory)));
  EXPECT_FALSE(schedule_backward(layer_of(4096, 4.2e-3, Link::kNone)));
}

TEST(Schedule, EveryGroupIsInOneWaveAndNoWaveIsEmpty) {
  PipelineProblem problem = layer_of(1, 0, Link::kNone);
  for (problem.groups = 2; problem.groups < 200; ++problem.groups) {
    for (int count = 2; count <= kMaxWaves; ++count) {
      problem.waves = count;
      const Waves waves = schedule_pipeline(problem).value_or(Schedule{}).waves;
      ASSERT_EQ(waves.count, std::min(count, problem.groups));
      ASSERT_EQ(waves.bounds[0], 0);
      ASSERT_EQ(waves.bounds[waves.count], problem.groups);
      for (int wave = 0; wave < waves.count; ++wave) ASSERT_EQ(waves.of(waves.bounds[wave]), wave);
    }
  }
}

TEST(Schedule, KernelsThatRunTogetherStayWithinTheSms) {
  for (const Link link : {Link::kNone, Link::kPeerMemory, Link::kHostMemory}) {
    PipelineProblem problem = layer_of(4096, 2.2e-3, link);
    problem.waves = 4;
    for (problem.sms = 1; problem.sms <= 132; ++problem.sms) {
      const auto schedule = schedule_pipeline(problem);
      ASSERT_TRUE(schedule || problem.sms < 5);
      if (!schedule) continue;
      for (int wave = 0; wave < schedule->waves.count; ++wave) {
        const int experts = schedule->expert_sms(wave).value_or(0);
        const int copying = schedule->copies_beside(wave) ? schedule->copy_sms.value_or(0) : 0;
        EXPECT_GT(experts, 0);
        EXPECT_LE(experts + schedule->side_sms.value_or(0) + copying, problem.sms);
      }
    }
  }
}

}  // namespace
}  // namespace tokenyard
