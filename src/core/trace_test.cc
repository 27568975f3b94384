// The test program attaches itself as NVTX's profiler. A build without CUDA has no ranges.
#ifdef TOKENYARD_CUDA
#include <gtest/gtest.h>
#include <nvtx3/nvToolsExt.h>

#include <string>
#include <vector>

#include "exchange/api/testing.h"

namespace {

thread_local std::vector<std::string>* seen = nullptr;

int push(const char* name) {
  if (seen != nullptr) seen->emplace_back(name);
  return 0;
}

int pop() { return push("end"); }

int attach(NvtxGetExportTableFunc_t tables) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(tables(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

}  // namespace

namespace tokenyard::testing {
namespace {

const bool kAttached = (InitializeInjectionNvtx2_fnptr = attach) != nullptr;

TEST(Trace, EveryStepHasItsRange) {
  const ExchangeConfig config{.num_experts = 2, .top_k = 1, .hidden = 4, .max_tokens = 1};
  Exchange exchange({}, config);
  std::mt19937 random(0);
  Batch batch(config, 1, random);
  std::vector<std::string> ranges, expected;
  seen = &ranges;
  const Dispatched got = exchange.start_dispatch(batch.x(), batch.topk_ids(), std::nullopt).finish();
  exchange.start_combine(got.rows.data, got.route).finish();
  seen = nullptr;
  for (const std::string call : {"tokenyard dispatch: ", "tokenyard combine: "}) {
    for (const char* step : {"open", "send", "meet", "receive"})
      expected.insert(expected.end(), {call + step, "end"});
  }
  EXPECT_EQ(ranges, expected);
}

}  // namespace
}  // namespace tokenyard::testing
#endif
