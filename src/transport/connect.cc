#include "transport/connect.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "core/checks.h"
#include "transport/cuda/link_check.h"
#include "transport/ipc_socket.h"

namespace tokenyard {
namespace {

// The random part tells containers apart, and the pid tells forks apart.
std::string process_id() {
  static const std::string name = random_name();
  return text(name, "-", ::getpid());
}

// Threads use each other's mappings, and find them here.
class Directory {
 public:
  static Directory& get() {
    static Directory directory;
    return directory;
  }

  void add(const std::string& address, const std::shared_ptr<Window>& window) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
    windows_[address] = window;
  }

  std::shared_ptr<Window> find(const std::string& address) {
    const std::scoped_lock lock(mutex_);
    return windows_[address].lock();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Window>> windows_;
};

// What a rank tells the others, so that they can map its window.
struct WindowInfo {
  std::string process;
  std::string address;
  int device = 0;
  std::string fabric;
  std::string problem;  // If it has no window.

  std::string write() const {
    return text(std::quoted(problem), " ", process, " ", address, " ", device, " ", std::quoted(fabric));
  }

  static WindowInfo read(const std::string& written) {
    WindowInfo info;
    std::istringstream(written) >> std::quoted(info.problem) >> info.process >> info.address >> info.device >>
        std::quoted(info.fabric);
    return info;
  }
};

// One try at the hosts' present paths. Each step returns why this rank cannot go on, as a clause, or nothing.
class Attempt {
 public:
  Attempt(Bootstrap& bootstrap, Device device, Hosts& hosts, const std::function<std::int64_t(int)>& bytes)
      : bootstrap_(bootstrap),
        rank_(bootstrap.rank()),
        device_(device),
        hosts_(hosts),
        topology_(hosts.topology()),
        bytes_(bytes),
        check_(device, rank_, bootstrap.size()) {}

  std::optional<Windows> run(const std::function<void(const Windows&)>& prepare) {
    std::vector<std::string> problems;
    for (const std::string& written : bootstrap_.all_gather([this] { return make_own().write(); }))
      problems.push_back(infos_.emplace_back(WindowInfo::read(written)).problem);
    if (fell_back(problems)) return std::nullopt;

    const auto prepare_after = [&](const std::string& problem) {
      if (problem.empty()) prepare(windows_);
      return problem;
    };
    const bool checked = needs_check();
    if (fell_back(
            bootstrap_.all_gather([&] { return checked ? map_and_copy() : prepare_after(map_peers()); })))
      return std::nullopt;
    if (checked && fell_back(bootstrap_.all_gather([&] { return prepare_after(compare_copies()); })))
      return std::nullopt;
    return std::move(windows_);
  }

 private:
  // The size does not depend on whether the check runs, since later windows take this one's addresses.
  std::int64_t size_of(int rank) const {
    return device_.is_cuda() ? check_.with_area(bytes_(rank)) : bytes_(rank);
  }

  bool is_local(int rank) const { return topology_.host_of(rank) == topology_.host_of(rank_); }

  // Threads that share a GPU use one mapping, so there is no link between them to check.
  bool are_linked(int one, int other) const {
    return infos_[one].process != infos_[other].process || infos_[one].device != infos_[other].device;
  }

  bool needs_check() const {
    std::map<int, int> first_by_host;
    return device_.is_cuda() && std::ranges::any_of(bootstrap_.present(), [&](int rank) {
             return are_linked(rank, first_by_host.try_emplace(topology_.host_of(rank), rank).first->second);
           });
  }

  bool fell_back(const std::vector<std::string>& problems) {
    std::vector<LinkFault> faults;
    for (const int rank : bootstrap_.present()) {
      if (!problems[rank].empty()) faults.push_back({rank, problems[rank]});
    }
    hosts_.fall_back(faults);
    return !faults.empty();
  }

  WindowInfo make_own() {
    try {
      own_ = make_window(device_, size_of(rank_), nullptr, hosts_.memory(rank_));
    } catch (const std::runtime_error& error) {
      if (!hosts_.has_other_memory(rank_)) throw;
      return {.problem = text("rank ", rank_, " has no window in host memory (", error.what(), ")")};
    }
#ifdef TOKENYARD_CUDA
    if (device_.is_cuda()) check_.write_pattern(*own_, bytes_(rank_));
#endif
    ipc_ = std::make_unique<IpcSocket>();
    Directory::get().add(ipc_->address(), own_);
    return {process_id(), ipc_->address(), device_.index, own_->fabric_handle()};
  }

  // CUDA says nothing of a GPU that this process cannot see, so only trying tells whether it can be mapped.
  std::string map_peers() {
    std::map<int, std::string> other_processes;
    std::set<std::string> sharing;
    windows_.by_rank.resize(infos_.size());
    windows_.memory = hosts_.memory(rank_);
    for (const int rank : bootstrap_.present()) {
      const WindowInfo& info = infos_[rank];
      if (hosts_.where(rank).gpu == hosts_.where(rank_).gpu) sharing.insert(info.process);
      if (!is_local(rank) || over_fabric(rank)) continue;
      if (info.process != infos_[rank_].process) {
        other_processes[rank] = info.address;
        continue;
      }
      windows_.by_rank[rank] = Directory::get().find(info.address);
      if (!windows_.by_rank[rank]) throw peer_timeout(rank_, bootstrap_.timeout(), {rank}, "set-up");
      if (info.device == device_.index) windows_.neighbours.push_back(rank);
    }
    windows_.processes_on_device = static_cast<int>(sharing.size());
    std::map<int, Descriptor> shared;
    if (!other_processes.empty())
      shared = ipc_->swap_descriptors(bootstrap_, other_processes, own_->share().number());
    for (const int rank : bootstrap_.present()) {
      try {
        if (is_local(rank)) map(rank, shared);
      } catch (const std::runtime_error& error) {
        if (!device_.is_cuda()) throw;
        return text("rank ", rank_, " cannot map the window of rank ", rank, " (", error.what(), ")");
      }
    }
    return {};
  }

  bool over_fabric(int rank) const {
    return device_.is_cuda() && hosts_.where(rank).machine != hosts_.where(rank_).machine;
  }

  void map(int rank, const std::map<int, Descriptor>& shared) {
    std::shared_ptr<Window>& window = windows_.by_rank[rank];
    if (window) return window->open_to(device_);
#ifdef TOKENYARD_CUDA
    if (over_fabric(rank)) window = map_fabric_window(device_, size_of(rank), infos_[rank].fabric);
#endif
    if (!window) window = make_window(device_, size_of(rank), &shared.at(rank), hosts_.memory(rank));
  }

  std::string map_and_copy() {
    std::string problem = map_peers();
#ifdef TOKENYARD_CUDA
    if (!problem.empty()) return problem;
    for (const int rank : bootstrap_.present()) {
      if (is_local(rank) && are_linked(rank, rank_))
        check_.copy_pattern(*windows_.by_rank[rank], bytes_(rank), rank);
    }
    check_.wait();
#endif
    return problem;
  }

  std::string compare_copies() const {
#ifdef TOKENYARD_CUDA
    const std::vector<bool> arrived = check_.arrivals(*own_, bytes_(rank_));
    for (const int rank : bootstrap_.present()) {
      if (is_local(rank) && are_linked(rank, rank_) && !arrived[rank])
        return text("a pattern that rank ", rank, " copied within the window of rank ", rank_,
                    " did not arrive");
    }
#endif
    return {};
  }

  Bootstrap& bootstrap_;
  int rank_;
  Device device_;
  Hosts& hosts_;
  Topology topology_;
  const std::function<std::int64_t(int)>& bytes_;
  gpu::LinkCheck check_;
  std::unique_ptr<IpcSocket> ipc_;
  std::shared_ptr<Window> own_;
  std::vector<WindowInfo> infos_;
  Windows windows_;
};

}  // namespace

std::shared_ptr<Window> make_window([[maybe_unused]] Device device, std::int64_t bytes,
                                    const Descriptor* shared, [[maybe_unused]] WindowMemory memory) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return make_cuda_window(device, bytes, shared, memory);
#endif
  return make_host_window(bytes, shared);
}

std::optional<Windows> connect(Bootstrap& bootstrap, Device device, Hosts& hosts,
                               const std::function<std::int64_t(int)>& bytes,
                               const std::function<void(const Windows&)>& prepare) {
  return Attempt(bootstrap, device, hosts, bytes).run(prepare);
}

}  // namespace tokenyard
