// The links that set-up chooses, on clusters that the fake driver makes up.
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>

#include "core/checks.h"
#include "core/cuda/runtime.h"
#include "tokenyard/exchange.h"
#include "transport/cuda/fake_driver/cluster.h"
#include "transport/ipc_socket.h"

namespace tokenyard::fake {
namespace {

using ::testing::IsSubstring;
using Lines = std::vector<std::string>;

// A file for each key.
class FolderStore final : public Store {
 public:
  FolderStore() { std::filesystem::create_directory(folder_); }
  ~FolderStore() override { std::filesystem::remove_all(folder_); }

  void set(const std::string& key, const std::string& value) override {
    const auto draft = folder_ / random_name();
    std::ofstream(draft) << value;
    std::filesystem::rename(draft, path_of(key));
  }

  std::optional<std::string> get(const std::string& key) override {
    std::ifstream file(path_of(key));
    return file ? std::optional(std::string(std::istreambuf_iterator(file), {})) : std::nullopt;
  }

 private:
  std::filesystem::path path_of(std::string key) const {
    std::ranges::replace(key, '/', '.');
    return folder_ / key;
  }

  std::filesystem::path folder_ = std::filesystem::temp_directory_path() / ("tokenyard-" + random_name());
};

// Rank r has GPU r. Each rank is a process, or else each machine is, with a thread for each rank.
enum class Launch : char { kSeeingAllGpus, kSeeingOneGpu, kThreads };

struct Job {
  Cluster cluster;
  Launch launch = Launch::kSeeingAllGpus;
  Lines windows{"auto"};  // TOKENYARD_WINDOWS, by rank. The last holds for the rest.
  bool allow_mnnvl = true;
  std::optional<int> lost;  // The others exclude this rank once they have set up.
};

// Sets are digits, with 'h' for host memory.
struct Outcome {
  std::string hosts;  // A letter for each rank, on which all must agree. Or the error.
  Lines mapped;       // By rank: whose memory its process has mapped.
  Lines contexts;     // By rank: where its process has had a context, by the time that it has closed.
  std::string log;
};

std::string digits(const std::set<int>& owners) {
  std::string spelled;
  for (const int owner : owners) spelled += owner == kHostMemory ? "h" : text(owner);
  return spelled;
}

void run_rank(const Job& job, const RankGroup& group, int device) {
  const auto post = [&](const char* what, const std::string& value) {
    group.store->set(text(what, group.rank), value);
  };
  std::string log, hosts;
  try {
    auto exchange = std::make_unique<Exchange>(
        group, ExchangeConfig{.num_experts = 8,
                              .top_k = 2,
                              .hidden = 64,
                              .max_tokens = 4,
                              .device = Device::cuda(device),
                              .timeout = 20,
                              .warn = [&](const std::string& line) { log += line + "\n"; },
                              .allow_mnnvl = job.allow_mnnvl});
    if (job.lost == group.rank) return;
    if (job.lost) exchange->exclude({*job.lost}, {});
    for (const int host : exchange->hosts()) hosts += host < 0 ? '-' : static_cast<char>('a' + host);
    post("mapped", digits(mapped_owners()));
    // As when a garbage collector frees it, on a thread that has never used CUDA.
    std::async(std::launch::async, [&] { exchange.reset(); }).get();
  } catch (const std::exception& error) {
    hosts = error.what();
  }
  post("hosts", hosts);
  post("log", log);
}

[[noreturn]] void run_process(const Job& job, const std::shared_ptr<Store>& store,
                              const std::vector<int>& ranks, const std::vector<int>& visible) {
  process().cluster = job.cluster;
  process().visible = visible;
  ::setenv("TOKENYARD_WINDOWS", job.windows[std::min<std::size_t>(ranks[0], job.windows.size() - 1)].c_str(),
           1);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (const int rank : ranks) {
      threads.emplace_back(run_rank, job, RankGroup{rank, static_cast<int>(job.cluster.gpus.size()), store},
                           std::ranges::find(visible, rank) - visible.begin());
    }
  }
  for (const int rank : ranks) store->set(text("contexts", rank), digits(process().contexts));
  std::_Exit(0);
}

Outcome run(const Job& job) {
  const auto store = std::make_shared<FolderStore>();
  const int size = static_cast<int>(job.cluster.gpus.size());
  std::vector<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    std::vector<int> own{rank}, machine;
    for (int other = 0; other < size; ++other) {
      if (job.cluster.gpus[other].machine == job.cluster.gpus[rank].machine) machine.push_back(other);
    }
    if (job.launch == Launch::kThreads && machine[0] != rank) continue;
    if (children.emplace_back(check_errno(::fork(), "fork")) != 0) continue;
    run_process(job, store, job.launch == Launch::kThreads ? machine : own,
                job.launch == Launch::kSeeingOneGpu ? own : machine);
  }
  for (const pid_t child : children) {
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  Outcome outcome{store->get("hosts0").value_or("")};
  for (int rank = 0; rank < size; ++rank) {
    if (job.lost == rank) continue;
    const auto posted = [&](const char* what) { return store->get(text(what, rank)).value_or(""); };
    EXPECT_TRUE(posted("hosts").ends_with(outcome.hosts)) << posted("hosts");
    outcome.mapped.push_back(posted("mapped"));
    outcome.contexts.push_back(posted("contexts"));
    outcome.log += posted("log");
  }
  return outcome;
}

const std::vector<Gpu> kOneMachine{{0}, {0}, {0}}, kTwoMachines{{0}, {0}, {1}, {1}};
const std::vector<Gpu> kOneDomain{{0, 'x'}, {0, 'x'}, {1, 'x'}, {1, 'x'}};

class AnyLaunch : public ::testing::TestWithParam<Launch> {};
INSTANTIATE_TEST_SUITE_P(SetUp, AnyLaunch,
                         ::testing::Values(Launch::kSeeingAllGpus, Launch::kSeeingOneGpu, Launch::kThreads));

TEST_P(AnyLaunch, GpusOfAMachineMapEachOther) {
  const Outcome got = run({{kTwoMachines}, GetParam()});
  EXPECT_EQ(got.hosts, "aabb");
  EXPECT_EQ(got.mapped[0], "01");
  EXPECT_EQ(got.log, "");
}

TEST_P(AnyLaunch, GpusWithoutPeerAccessShareHostMemory) {
  const Outcome got = run({{.gpus = kOneMachine, .no_peer_access = {{0, 2}, {2, 0}}}, GetParam()});
  EXPECT_EQ(got.hosts, "aaa");
  EXPECT_PRED_FORMAT2(IsSubstring, "h", got.mapped[1]);
  EXPECT_PRED_FORMAT2(IsSubstring, "pinned host memory instead", got.log);
}

TEST_P(AnyLaunch, PairThatLosesWritesMovesOnlyItsMachineToHostMemory) {
  const Outcome got = run({{.gpus = kTwoMachines, .loses_writes = {{3, 2}}}, GetParam()});
  EXPECT_EQ(got.hosts, "aabb");
  EXPECT_EQ(got.mapped[0], "01");
  EXPECT_PRED_FORMAT2(IsSubstring, "h", got.mapped[3]);
  if (GetParam() != Launch::kThreads) EXPECT_EQ(got.mapped[3].find('2'), std::string::npos);
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 3 copied within the window of rank 2 did not arrive", got.log);
  EXPECT_EQ(std::ranges::count(got.log, '\n'), 1);
}

TEST(SetUp, NetworkIsTheLastResort) {
  const Cluster lossy{.gpus = kOneMachine, .loses_writes = {{0, 1}}};
  Cluster refusing = lossy, lossier = lossy;
  refusing.shares_host_memory = false;
  lossier.loses_writes.emplace(2, kHostMemory);
  for (const Job& job : {Job{refusing}, Job{lossier}, Job{.cluster = lossy, .windows = {"device"}}}) {
    const Outcome got = run(job);
    EXPECT_EQ(got.hosts, "abc");
    EXPECT_EQ(got.mapped, (Lines{"0", "1", "2"}));
    EXPECT_PRED_FORMAT2(IsSubstring, "tokens cross the network", got.log);
  }
}

TEST(SetUp, HostWindowsCanBeChosenButOnlyByAllRanks) {
  const Outcome got = run({.cluster = {kOneDomain}, .windows = {"host"}});
  EXPECT_EQ(got.hosts, "aabb");
  EXPECT_PRED_FORMAT2(IsSubstring, "h", got.mapped[0]);
  EXPECT_EQ(got.log, "");
  EXPECT_PRED_FORMAT2(IsSubstring, "TOKENYARD_WINDOWS is 'host' on rank 0 and 'auto' on rank 1",
                      run({.cluster = {kOneMachine}, .windows = {"host", "auto"}}).hosts);
}

TEST(SetUp, ExcludingTheBadGpuBringsPeerMappingBack) {
  const Outcome got = run({.cluster = {.gpus = kOneMachine, .loses_writes = {{2, 0}}}, .lost = 2});
  EXPECT_EQ(got.hosts, "aa-");
  EXPECT_EQ(got.mapped, (Lines{"01", "01"}));
}

TEST(SetUp, EachNvlinkDomainIsAHost) {
  for (const Gpu& other : {Gpu{0, 'y', 0}, Gpu{0, 'x', 1}}) {
    const Outcome got =
        run({{{{0, 'x'}, {1, 'x'}, {2, other.cluster, other.clique}, {3, other.cluster, other.clique}}}});
    EXPECT_EQ(got.hosts, "aabb");
    EXPECT_EQ(got.mapped, (Lines{"01", "01", "23", "23"}));
    EXPECT_EQ(got.log, "");
  }
}

TEST(SetUp, NvlinkAcrossMachinesCanBeForbidden) {
  EXPECT_EQ(run({{kOneDomain}}).hosts, "aaaa");
  EXPECT_EQ(run({.cluster = {kOneDomain}, .allow_mnnvl = false}).hosts, "aabb");
}

TEST(SetUp, BrokenFabricLeavesEachMachineAHost) {
  for (const Cluster& cluster : {Cluster{.gpus = kOneDomain, .imex_answers = false},
                                 Cluster{.gpus = kOneDomain, .loses_writes = {{1, 3}}}}) {
    const Outcome got = run({cluster});
    EXPECT_EQ(got.hosts, "aabb");
    EXPECT_EQ(got.mapped, (Lines{"01", "01", "23", "23"}));
    EXPECT_PRED_FORMAT2(IsSubstring, "Each machine of that NVLink domain counts as a host", got.log);
  }
}

TEST(Contexts, AreOnlyOnTheRanksOwnGpu) {
  EXPECT_EQ(run({{kOneMachine}}).contexts, (Lines{"0", "1", "2"}));
  EXPECT_EQ(run({{.gpus = kOneMachine, .loses_writes = {{0, 1}}}}).contexts, (Lines{"0", "1", "2"}));
}

TEST(Contexts, AreOnlyOnTheRanksOwnGpuOverNccl) {
  EXPECT_EQ(run({{kTwoMachines}}).contexts, (Lines{"0", "1", "2", "3"}));
  EXPECT_EQ(run({.cluster = {kTwoMachines}, .lost = 2}).contexts, (Lines{"0", "1", "3"}));
}

TEST(Contexts, MemoryIsFreedOnItsOwnGpuWhicheverThreadLetsGo) {
  const auto free_elsewhere = [] {
    process().visible = {0, 1};
    std::async(std::launch::async, [memory = gpu::allocate(8, Device::cuda(1), nullptr)]() mutable {
      memory.reset();
    }).get();
    std::_Exit(process().freed_on == std::vector{1} && process().contexts == std::set{1} ? 0 : 1);
  };
  EXPECT_EXIT(free_elsewhere(), ::testing::ExitedWithCode(0), "");
}

TEST(SharedMemory, CanBeCappedAtASmallerGpus) {
  const auto exit_with_kib = [](const char* cap) {
    process().visible = {0};
    ::setenv("TOKENYARD_SHARED_KIB", cap, 1);
    try {
      std::_Exit(gpu::Queue(Device::cuda(0), {}).shared_bytes / 1024);
    } catch (const ValueError&) {
      std::_Exit(1);
    }
  };
  for (const auto& [cap, status] : {std::pair{"99", 99}, {"300", 227}, {"48", 1}, {"much", 1}})
    EXPECT_EXIT(exit_with_kib(cap), ::testing::ExitedWithCode(status), "");
}

}  // namespace
}  // namespace tokenyard::fake
