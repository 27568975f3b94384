#include "transport/connect.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "core/checks.h"
#include "transport/mailbox.h"

namespace tokenyard {
namespace {

std::shared_ptr<Window> make_window([[maybe_unused]] Device device, std::int64_t bytes,
                                    const Descriptor* shared) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return make_cuda_window(device, bytes, shared);
#endif
  return make_host_window(bytes, shared);
}

// Ranks that run under one kernel share a host, whatever their containers are called.
std::string host_id() {
  if (const char* chosen = std::getenv("TOKENYARD_HOST_ID")) return chosen;
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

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

// What a rank tells the others about itself.
struct Card {
  std::string host;
  std::string process;
  std::string address;
  int device = 0;
  std::string fabric;
  std::string gpu;

  std::string write() const {
    return text(std::quoted(host), " ", process, " ", address, " ", device, " ", std::quoted(fabric), " ",
                std::quoted(gpu));
  }

  static Card read(const std::string& written) {
    Card card;
    std::istringstream(written) >> std::quoted(card.host) >> card.process >> card.address >> card.device >>
        std::quoted(card.fabric) >> std::quoted(card.gpu);
    return card;
  }
};

void require_reachable(const std::vector<Card>& cards) {
  if (std::ranges::none_of(cards, [](const Card& card) { return card.fabric.empty(); })) return;
  for (std::size_t rank = 1; rank < cards.size(); ++rank) {
    if (cards[rank].host == cards[0].host) continue;
    throw ValueError(text("group has rank 0 on host ", std::quoted(cards[0].host), " and rank ", rank,
                          " on host ", std::quoted(cards[rank].host),
                          ", but all ranks must be on one host, or in one NVLink domain."));
  }
}

}  // namespace

Windows connect(Bootstrap& bootstrap, Device device, std::int64_t bytes,
                const std::function<void(const Windows&)>& prepare) {
  std::optional<Mailbox> mailbox;
  std::shared_ptr<Window> own;
  std::vector<Card> cards;
  const auto introduce = [&] {
    own = make_window(device, bytes, nullptr);
    Directory::get().add(mailbox.emplace().address(), own);
    return Card{host_id(), process_id(), mailbox->address(), device.index, own->fabric_handle(), own->gpu()}
        .write();
  };
  for (const std::string& written : bootstrap.all_gather(introduce)) cards.push_back(Card::read(written));
  require_reachable(cards);

  Windows windows;
  windows.by_rank.resize(cards.size());
  std::set<std::string> sharing;
  for (const Card& card : cards) {
    if (card.gpu == cards[bootstrap.rank()].gpu) sharing.insert(card.process);
  }
  windows.processes_on_device = static_cast<int>(sharing.size());
  bootstrap.all_gather([&] {
    std::map<int, std::string> strangers;
    for (int rank = 0; rank < bootstrap.size(); ++rank) {
      const Card& card = cards[rank];
#ifdef TOKENYARD_CUDA
      if (card.host != cards[bootstrap.rank()].host) {
        windows.by_rank[rank] = map_fabric_window(device, bytes, card.fabric);
        continue;
      }
#endif
      if (card.process != cards[bootstrap.rank()].process) {
        strangers[rank] = card.address;
        continue;
      }
      windows.by_rank[rank] = Directory::get().find(card.address);
      if (!windows.by_rank[rank]) throw peer_timeout(bootstrap.rank(), bootstrap.timeout(), {rank}, "set-up");
      windows.by_rank[rank]->open_to(device);
      if (card.device == device.index) windows.neighbours.push_back(rank);
    }
    if (!strangers.empty()) {
      for (const auto& [rank, shared] : mailbox->trade(bootstrap, strangers, own->share().number())) {
        windows.by_rank.at(rank) = make_window(device, bytes, &shared);
      }
    }
    prepare(windows);
    return std::string();
  });
  return windows;
}

}  // namespace tokenyard
