// Which calls go by packets. No result shows that, so these tests read the control section.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "exchange/api/exchange_impl.h"
#include "exchange/api/jobs.h"
#include "exchange/api/testing.h"

namespace tokenyard::testing {
namespace {

template <class Job>
auto run_small(Sequencer& sequencer, Job job) {
  job.prepare(sequencer, {});
  sequencer.run_small(job.call, Job::kBox, {});
  return job.result(sequencer);
}

TEST(Packets, CarryACallOnlyIfEveryRanksTokensFit) {
  struct Round {
    std::array<int, 3> tokens;
    bool by_packets;
  };
  const std::vector<Round> rounds{{{1, 0, 32}, true}, {{33, 1, 1}, false}, {{1, 1, 40}, false},
                                  {{0, 0, 0}, true},  {{2, 3, 4}, true},   {{1, 33, 1}, false}};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no rank has started.
  setenv("TOKENYARD_HOLD_SMS", "1", 1);
  on_threads(3, [&](const RankGroup& member) {
    const ExchangeConfig config{.num_experts = 5, .top_k = 2, .hidden = 9, .max_tokens = 40, .timeout = 20};
    ExchangeImpl exchange(member, config);
    Sequencer& sequencer = exchange.sequencer;
    const Control& control = sequencer.at().own().control();
    std::mt19937 random(member.rank);
    CallNumber by_packets = 0;
    for (const Round& round : rounds) {
      Batch batch(config, round.tokens[member.rank], random);
      const Dispatched got = run_small(
          sequencer,
          DispatchJob(sequencer, sequencer.at(), batch.x(), batch.topk_ids(), batch.topk_weights(), {}, {}));
      const Tensor out = run_small(
          sequencer, CombineJob(sequencer, got.rows.data, got.route, {.weights = got.weights}, false, {}));
      EXPECT_EQ(values_of(out), batch.expected([](int /*expert*/, float value) { return value; }));
      by_packets += round.by_packets ? 1 : 0;
      EXPECT_EQ(control.packet_calls[kOutbox], by_packets);
      EXPECT_EQ(control.packet_calls[kInbox], by_packets);
    }
  });
  unsetenv("TOKENYARD_HOLD_SMS");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace tokenyard::testing
