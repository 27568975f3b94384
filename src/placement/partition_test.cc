#include "placement/partition.h"

#include <gtest/gtest.h>

#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

TEST(ExpertPartition, DealsConsecutiveExpertsWithTheLargerSharesFirst) {
  for (int experts = 1; experts <= 40; ++experts) {
    for (int ranks = 1; ranks <= 50; ++ranks) {
      const ExpertPartition partition(experts, ranks);
      int expert = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        ASSERT_EQ(partition.count(rank), (experts + ranks - 1 - rank) / ranks);
        ASSERT_EQ(partition.group(expert - 1, rank), -1);
        for (int group = 0; group < partition.count(rank); ++group, ++expert) {
          ASSERT_EQ(partition.owner(expert), rank);
          ASSERT_EQ(partition.group(expert, rank), group);
        }
        ASSERT_EQ(partition.group(expert, rank), -1);
      }
      ASSERT_EQ(expert, experts);
    }
  }
}

TEST(ExpertPartition, FindsOwnersExactlyUpToTheLimits) {
  for (const int experts : {kMaxExperts - 1, kMaxExperts}) {
    for (int ranks = 1; ranks <= kMaxRanks; ++ranks) {
      const ExpertPartition partition(experts, ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        ASSERT_EQ(partition.owner(partition.first(rank)), rank);
        ASSERT_EQ(partition.owner(partition.first(rank + 1) - 1), rank);
      }
    }
  }
}

}  // namespace
}  // namespace tokenyard
