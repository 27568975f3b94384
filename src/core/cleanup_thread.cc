#include "core/cleanup_thread.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "core/worker.h"

namespace tokenyard {
namespace {

thread_local bool is_cleanup_thread = false;

// Never destroyed, since a graph may outlive any static.
struct Cleanup {
  static Cleanup& get() {
    static auto* const cleanup = new Cleanup();
    return *cleanup;
  }

  std::mutex mutex;  // Held during a release.
  bool stopped = false;
  std::vector<std::shared_ptr<void>> left;
};

}  // namespace

void release_in_background(std::shared_ptr<void> object) {
  static auto* const worker = new Worker();
  worker->run([object = std::move(object)]() mutable {
    is_cleanup_thread = true;
    Cleanup& cleanup = Cleanup::get();
    const std::scoped_lock lock(cleanup.mutex);
    if (cleanup.stopped || exiting()) cleanup.left.push_back(object);
    object.reset();
  });
}

bool on_cleanup_thread() { return is_cleanup_thread; }

void stop_cleanup_thread() {
  const std::scoped_lock lock(Cleanup::get().mutex);
  Cleanup::get().stopped = true;
}

// Its first caller has started CUDA, so this handler runs before CUDA's own.
bool exiting() {
  static std::atomic<bool> begun{false};
  [[maybe_unused]] static const int registered = std::atexit([] {
    begun = true;
    stop_cleanup_thread();
  });
  return begun;
}

}  // namespace tokenyard
