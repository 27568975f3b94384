#include "transport/hosts.h"

#include <gtest/gtest.h>

#include <numeric>

namespace tokenyard {
namespace {

Hosts make_hosts(const std::vector<RankLocation>& ranks, const char* windows = "auto") {
  std::vector<RankLocation> received;
  received.reserve(ranks.size());
  for (const RankLocation& rank : ranks) received.push_back(RankLocation::read(rank.write()));
  std::vector<int> all(received.size());
  std::iota(all.begin(), all.end(), 0);
  return {received, all, windows};
}

// Each rank's host, as a letter: a capital if its window is in host memory.
std::string letters_of(const Hosts& hosts, int ranks) {
  std::string letters;
  for (int rank = 0; rank < ranks; ++rank) {
    const char first = hosts.memory(rank) == WindowMemory::kHost ? 'A' : 'a';
    letters += static_cast<char>(first + hosts.topology().host_of(rank));
  }
  return letters;
}

std::string hosts_of(const std::vector<RankLocation>& ranks, const char* windows = "auto") {
  return letters_of(make_hosts(ranks, windows), static_cast<int>(ranks.size()));
}

RankLocation gpu(const char* machine, const char* name, std::set<std::string> out_of_reach = {}) {
  return {.machine = machine, .gpu = name, .out_of_reach = std::move(out_of_reach)};
}

RankLocation on_fabric(const char* machine, const char* name, const char* domain,
                       std::optional<std::string> chosen = {}) {
  return {std::move(chosen), machine, name, true, domain};
}

TEST(Hosts, AreMachinesUnlessTheUserChooses) {
  EXPECT_EQ(hosts_of({{.machine = "m"}, {.machine = "n"}, {.machine = "m"}}), "aba");
  EXPECT_EQ(hosts_of({{"a \"b\"\n", "m"}, {"", "m"}, {"a \"b\"\n", "n"}, {"a", "m"}}), "abac");
}

TEST(Hosts, GpusWithoutPeerAccessTakeTheNextPathThatIsAllowed) {
  const std::vector ranks{gpu("m", "0", {"2"}), gpu("m", "1", {"2"}), gpu("m", "2"),
                          gpu("m", "2"),        gpu("n", "3", {"5"}), gpu("n", "4")};
  EXPECT_EQ(hosts_of(ranks), "AAAAbb");
  EXPECT_EQ(hosts_of(ranks, "device"), "abccdd");
  EXPECT_EQ(hosts_of(ranks, "host"), "AAAABB");
}

TEST(Hosts, AreExplained) {
  const auto says = [](const char* part, const std::vector<RankLocation>& ranks) {
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, make_hosts(ranks, "device").explain());
  };
  says("share a kernel", {gpu("m", "0"), gpu("m", "1")});
  says("cannot share memory", {gpu("m", "0", {"1"}), gpu("m", "1")});
  says("several machines", {gpu("m", "0"), on_fabric("n", "1", "x")});
  says("NVLink domain", {on_fabric("m", "0", "x"), on_fabric("n", "1", "x")});
  says("names the hosts", {{"a", "m"}, {"b", "m"}});
}

TEST(Hosts, OneNvlinkDomainIsOneHost) {
  EXPECT_EQ(hosts_of({on_fabric("m", "0", "x"), on_fabric("n", "1", "x"), on_fabric("o", "2", "y")}), "aab");
  EXPECT_EQ(hosts_of({on_fabric("m", "0", "x"), gpu("m", "1"), on_fabric("n", "2", "x")}), "aab");
  EXPECT_EQ(hosts_of({on_fabric("m", "0", ""), on_fabric("n", "1", "")}), "ab");
  EXPECT_EQ(hosts_of({on_fabric("m", "0", "", "rack"), on_fabric("n", "1", "", "rack")}), "aa");
}

TEST(Hosts, FallBackOnePathAtATimeUntilNoneIsLeft) {
  Hosts hosts = make_hosts({on_fabric("m", "0", "x"), on_fabric("m", "1", "x"), on_fabric("n", "2", "x")});
  for (const char* expected : {"aab", "AAb", "abc"}) {
    hosts.fall_back({{0, "of this"}, {1, "of that"}});
    EXPECT_EQ(letters_of(hosts, 3), expected);
  }
  EXPECT_EQ(hosts.fallbacks().size(), 3);
  EXPECT_THROW(hosts.fall_back({{0, "of this"}}), std::runtime_error);
}

}  // namespace
}  // namespace tokenyard
