#include "transport/connect.h"

#include <iomanip>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "core/checks.h"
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

  std::string write() const { return text(process, " ", address, " ", device, " ", std::quoted(fabric)); }

  static WindowInfo read(const std::string& written) {
    WindowInfo info;
    std::istringstream(written) >> info.process >> info.address >> info.device >> std::quoted(info.fabric);
    return info;
  }
};

}  // namespace

std::shared_ptr<Window> make_window([[maybe_unused]] Device device, std::int64_t bytes,
                                    const Descriptor* shared, [[maybe_unused]] WindowMemory memory) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return make_cuda_window(device, bytes, shared, memory);
#endif
  return make_host_window(bytes, shared);
}

Windows connect(Bootstrap& bootstrap, Device device, const std::vector<RankLocation>& where,
                const Topology& topology, const std::function<std::int64_t(int)>& bytes,
                const std::function<void(const Windows&)>& prepare) {
  const auto memory = where[bootstrap.rank()].host_windows ? WindowMemory::kHost : WindowMemory::kDevice;
  std::optional<IpcSocket> ipc;
  std::shared_ptr<Window> own;
  std::vector<WindowInfo> infos;
  const auto introduce = [&] {
    own = make_window(device, bytes(bootstrap.rank()), nullptr, memory);
    Directory::get().add(ipc.emplace().address(), own);
    return WindowInfo{process_id(), ipc->address(), device.index, own->fabric_handle()}.write();
  };
  for (const std::string& written : bootstrap.all_gather(introduce))
    infos.push_back(WindowInfo::read(written));

  Windows windows{.memory = memory};
  windows.by_rank.resize(infos.size());
  std::set<std::string> sharing;
  for (const int rank : bootstrap.present()) {
    if (where[rank].gpu == where[bootstrap.rank()].gpu) sharing.insert(infos[rank].process);
  }
  windows.processes_on_device = static_cast<int>(sharing.size());
  bootstrap.all_gather([&] {
    std::map<int, std::string> other_processes;
    for (const int rank : bootstrap.present()) {
      const WindowInfo& info = infos[rank];
      if (topology.host_of(rank) != topology.host_of(bootstrap.rank())) continue;
#ifdef TOKENYARD_CUDA
      if (where[bootstrap.rank()].over_fabric(where[rank])) {
        windows.by_rank[rank] = map_fabric_window(device, bytes(rank), info.fabric);
        continue;
      }
#endif
      if (info.process != infos[bootstrap.rank()].process) {
        other_processes[rank] = info.address;
        continue;
      }
      windows.by_rank[rank] = Directory::get().find(info.address);
      if (!windows.by_rank[rank]) throw peer_timeout(bootstrap.rank(), bootstrap.timeout(), {rank}, "set-up");
      windows.by_rank[rank]->open_to(device);
      if (info.device == device.index) windows.neighbours.push_back(rank);
    }
    if (!other_processes.empty()) {
      for (const auto& [rank, shared] :
           ipc->swap_descriptors(bootstrap, other_processes, own->share().number())) {
        windows.by_rank.at(rank) = make_window(device, bytes(rank), &shared, memory);
      }
    }
    prepare(windows);
    return std::string();
  });
  return windows;
}

}  // namespace tokenyard
