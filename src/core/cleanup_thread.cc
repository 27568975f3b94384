#include "core/cleanup_thread.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "core/worker.h"

namespace tokenyard {
namespace {

thread_local bool on_releaser = false;

// Never destroyed, since a graph may outlive any static.
struct Releaser {
  static Releaser& get() {
    static auto* const releaser = new Releaser();
    return *releaser;
  }

  std::mutex mutex;  // Held during a release.
  bool stopped = false;
  std::vector<std::shared_ptr<void>> left;
};

}  // namespace

void release_in_background(std::shared_ptr<void> object) {
  static auto* const worker = new Worker();
  worker->run([object = std::move(object)]() mutable {
    on_releaser = true;
    Releaser& releaser = Releaser::get();
    const std::scoped_lock lock(releaser.mutex);
    if (releaser.stopped || exiting()) releaser.left.push_back(object);
    object.reset();
  });
}

bool is_releaser() { return on_releaser; }

void stop_releasing() {
  const std::scoped_lock lock(Releaser::get().mutex);
  Releaser::get().stopped = true;
}

// Its first caller has started CUDA, so this handler runs before CUDA's own.
bool exiting() {
  static std::atomic<bool> begun{false};
  [[maybe_unused]] static const int registered = std::atexit([] {
    begun = true;
    stop_releasing();
  });
  return begun;
}

}  // namespace tokenyard
