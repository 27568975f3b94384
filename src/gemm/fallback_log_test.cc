#include "gemm/fallback_log.h"

#include <gtest/gtest.h>

#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "gemm/testing.h"

namespace tokenyard {
namespace {

using namespace fakes;

std::mutex mutex;
std::vector<std::string> messages;

class Fallbacks : public ::testing::Test {
 protected:
  Fallbacks() {
    messages.clear();
    set_kernel_log([](const std::string& message) {
      const std::scoped_lock lock(mutex);
      messages.push_back(message);
    });
  }
  ~Fallbacks() override { set_kernel_log(nullptr); }

  void call(const GemmProblem& problem, const DeviceInfo& device) {
    log_.note(select_kernel(problem, device), device, problem.w.data);
  }

 private:
  FallbackLog log_;
};

TEST_F(Fallbacks, AreLoggedOnceForEachReason) {
  for (int repeat = 0; repeat < 3; ++repeat) {
    call(fake_gated_gemm(Format::kMxfp4, 260), kH100);
    call(fake_gemm(Format::kPlain, 512, 1020 + repeat), kH100);
  }
  ASSERT_EQ(messages.size(), 2U);
  EXPECT_NE(messages[0].find("portable kernel, because inner is not"), std::string::npos);
  EXPECT_NE(messages[1].find("[8, 512, 1020]"), std::string::npos);
  EXPECT_NE(messages[1].find("multiples of 16 bytes"), std::string::npos);
}

TEST_F(Fallbacks, AreNotLoggedWhereThereIsNoFasterKernel) {
  call(fake_gemm(Format::kPlain), kH100);
  call(fake_gated_gemm(Format::kMxfp4, 260), kA100);
  call(fake_gated_gemm(Format::kMxfp4, 260), {});
  EXPECT_TRUE(messages.empty());
}

TEST_F(Fallbacks, AreLoggedByOnlyOneOfManyThreads) {
  const GemmProblem problem = fake_gated_gemm(Format::kMxfp4, 260);
  std::vector<std::thread> threads(8);
  for (std::thread& thread : threads) thread = std::thread([&] { call(problem, kH100); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(messages.size(), 1U);
}

}  // namespace
}  // namespace tokenyard
