#include "core/deferred_errors.h"

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/device_errors.h"
#include "tokenyard/check.h"

namespace tokenyard {
namespace {

constexpr std::size_t kMostDeferred = 16;

struct Uncollected {
  using Poll = std::shared_ptr<std::function<bool()>>;

  std::atomic<DeviceErrors*> on_gpus = nullptr;
  std::mutex mutex;
  std::deque<std::exception_ptr> deferred;  // The latest first.
  std::vector<Poll> polls;

  // Never destroyed, since an Exchange may outlive any static.
  static Uncollected& get() {
    static auto* const errors = new Uncollected();
    return *errors;
  }

  void run_polls() {
    std::unique_lock lock(mutex);
    for (const Poll& poll : std::vector(polls)) {
      lock.unlock();
      const bool goes_on = (*poll)();
      lock.lock();
      if (!goes_on) std::erase(polls, poll);
    }
  }

  void throw_deferred() {
    const std::scoped_lock lock(mutex);
    if (deferred.empty()) return;
    const std::exception_ptr error = std::move(deferred.front());
    deferred.pop_front();
    std::rethrow_exception(error);
  }
};

}  // namespace

DeviceErrors* device_errors([[maybe_unused]] Device device) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) {
    static DeviceErrors* const errors = Uncollected::get().on_gpus = gpu::allocate_errors(device);
    return errors;
  }
#endif
  return nullptr;
}

void throw_found(DeviceErrors& errors) {
  if (const auto id = std::atomic_ref(errors.bad_id).exchange(0); id != 0) {
    throw RoutingError(text("topk_ids held ", id, " in a call with no exchange, but ids must be below the ",
                            errors.experts, " experts, or negative for an unused slot. ",
                            "On a GPU, the tokens that had one came back as NaN."));
  }
  if (std::atomic_ref(errors.group_outside_rows).exchange(0) != 0) {
    throw ValueError(
        "In an earlier product on a GPU, a group reached outside the rows. It was cut short, or skipped if "
        "it started below 0. Check the groups' starts and counts.");
  }
  if (std::atomic_ref(errors.groups_overlap).exchange(0) != 0) {
    throw ValueError(
        "In an earlier FP8 weight gradient on a GPU, two groups overlapped, so its result is wrong. Give "
        "each group rows of its own.");
  }
}

void defer_error(std::exception_ptr error) {
  Uncollected& errors = Uncollected::get();
  const std::scoped_lock lock(errors.mutex);
  errors.deferred.push_front(std::move(error));
  if (errors.deferred.size() > kMostDeferred) errors.deferred.pop_back();
}

void watch_errors(std::function<bool()> poll) {
  Uncollected& errors = Uncollected::get();
  const std::scoped_lock lock(errors.mutex);
  errors.polls.push_back(std::make_shared<std::function<bool()>>(std::move(poll)));
}

void check(Device device, [[maybe_unused]] const Context& context) {
  require_supported(device);
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) gpu::await_stream(device, context.stream);
#endif
  Uncollected& errors = Uncollected::get();
  if (DeviceErrors* found = errors.on_gpus) throw_found(*found);
  errors.run_polls();
  errors.throw_deferred();
}

}  // namespace tokenyard
