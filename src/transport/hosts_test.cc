#include "transport/hosts.h"

#include <gtest/gtest.h>

#include <numeric>

#include "transport/topology.h"

namespace tokenyard {
namespace {

// Each rank's host, as a letter.
std::string hosts_of(const std::vector<RankLocation>& ranks) {
  std::vector<RankLocation> received;
  received.reserve(ranks.size());
  for (const RankLocation& rank : ranks) received.push_back(RankLocation::read(rank.write()));
  std::vector<int> all(received.size());
  std::iota(all.begin(), all.end(), 0);
  const Topology topology(name_hosts(received), all, static_cast<int>(all.size()));
  std::string letters;
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    letters += static_cast<char>('a' + topology.host_of(rank));
  return letters;
}

RankLocation gpu(const char* machine, const char* name, std::set<std::string> in_reach,
                 bool on_fabric = false) {
  return {.machine = machine, .on_fabric = on_fabric, .gpu = name, .in_reach = std::move(in_reach)};
}

TEST(Hosts, AreMachinesUnlessTheUserChooses) {
  EXPECT_EQ(hosts_of({{.machine = "m"}, {.machine = "n"}, {.machine = "m"}}), "aba");
  EXPECT_EQ(hosts_of({{"a \"b\"\n", "m"}, {"", "m"}, {"a \"b\"\n", "n"}, {"a", "m"}}), "abac");
}

TEST(Hosts, GpusWithoutPeerAccessAreHostsOfTheirOwn) {
  EXPECT_EQ(hosts_of({gpu("m", "0", {"0", "1"}), gpu("m", "1", {"0", "1"}), gpu("m", "2", {"2"}),
                      gpu("m", "2", {"2"}), gpu("n", "3", {"3", "4"}), gpu("n", "4", {"3", "4"})}),
            "abccdd");
}

TEST(Hosts, AreExplained) {
  const auto says = [](const char* part, const std::vector<RankLocation>& ranks) {
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, explain_hosts(ranks));
  };
  says("share a kernel", {gpu("m", "0", {"0", "1"}), gpu("m", "1", {"0", "1"})});
  says("cannot map each other's memory", {gpu("m", "0", {"0"}), gpu("m", "1", {"1"})});
  says("several machines", {gpu("m", "0", {"0"}), gpu("n", "1", {"1"}, true)});
  says("fabric handles", {gpu("m", "0", {"0"}, true), gpu("n", "1", {"1"}, true)});
  says("names the hosts", {{"a", "m"}, {"b", "m"}});
}

TEST(Hosts, OneFabricIsOneHost) {
  EXPECT_EQ(hosts_of({gpu("m", "0", {"0"}, true), gpu("n", "1", {"1"}, true)}), "aa");
  EXPECT_EQ(hosts_of({gpu("m", "0", {"0"}, true), gpu("n", "1", {"1"}, false)}), "ab");
}

}  // namespace
}  // namespace tokenyard
