#include "exchange/runtime/launches.h"

#include <utility>

#include "core/checks.h"
#include "core/cleanup_thread.h"
#include "tokenyard/errors.h"
#include "tokenyard/graph_launcher.h"

namespace tokenyard {
namespace {

struct Launchers {
  // Never destroyed, since a graph may outlive any static.
  static Launchers& get() {
    static auto* const launchers = new Launchers();
    return *launchers;
  }

  std::mutex mutex;
  std::map<std::pair<std::uint64_t, int>, std::weak_ptr<Launches>> by_capture_and_device;
};

}  // namespace

std::shared_ptr<Launches> Launches::of(std::uint64_t capture, Device device) {
  Launchers& launchers = Launchers::get();
  const std::scoped_lock lock(launchers.mutex);
  const auto found = launchers.by_capture_and_device.find({capture, device.index});
  return found == launchers.by_capture_and_device.end() ? nullptr : found->second.lock();
}

// A graph may be destroyed while it runs.
Launches::~Launches() {
  for (const auto& [number, exchange] : exchanges_) exchange.timeline->finish();
}

void Launches::keep(std::shared_ptr<void> object) {
  const std::scoped_lock lock(mutex_);
  kept_.push_back(std::move(object));
}

void Launches::order(std::shared_ptr<CallLock> lock, std::shared_ptr<Timeline> timeline) {
  const std::scoped_lock adding(mutex_);
  const std::uint64_t number = lock->number();
  exchanges_[number] = {std::move(lock), std::move(timeline)};
  empty_ = false;
}

void Launches::run(const std::function<void()>& launch, const Context& context) const {
  // CUDA refuses a launch into a capture.
  if (exchanges_.empty() || exchanges_.begin()->second.timeline->capturing(context)) return launch();
  std::vector<std::unique_lock<CallLock>> locks;
  locks.reserve(exchanges_.size());
  for (const auto& [number, exchange] : exchanges_) {
    locks.emplace_back(*exchange.lock);
    exchange.lock->refuse_reentry();
    exchange.timeline->follow(context);
  }
  const auto mark = [&] {
    for (const auto& [number, exchange] : exchanges_) {
      exchange.timeline->mark_launch(mark_, number == exchanges_.begin()->first, context);
    }
  };
  try {
    launch();
  } catch (...) {
    mark();
    throw;
  }
  mark();
}

GraphLauncher::GraphLauncher(Device device, [[maybe_unused]] const Context& context) {
  require_supported(device);
  std::optional<std::uint64_t> capture;
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) {
    capture = gpu::capture_of(device, context);
    const auto release = [device](Launches* ended) {
      std::shared_ptr<Launches> owned(ended);
      if (!owned->empty()) gpu::release_later(device, std::move(owned));
    };
    launches_ = {new Launches(), release};
  }
#endif
  if (!capture) throw ValueError("A GraphLauncher needs a stream that is being captured.");
  Launchers& launchers = Launchers::get();
  const std::scoped_lock lock(launchers.mutex);
  std::erase_if(launchers.by_capture_and_device, [](const auto& entry) { return entry.second.expired(); });
  launchers.by_capture_and_device[{*capture, device.index}] = launches_;
}

bool GraphLauncher::empty() const { return launches_->empty(); }

void GraphLauncher::run(const std::function<void()>& launch, const Context& context) const {
  // The launch may drop the launcher.
  const std::shared_ptr<Launches> launches = launches_;
  launches->run(launch, context);
}

}  // namespace tokenyard
