#include "exchange/runtime/stop_group.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "core/polling_thread.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard {

struct StopGroup::List {
  // A rank on its own has no peer to lose.
  static std::shared_ptr<List> of(const RankGroup& group) {
    if (group.size == 1) return std::make_shared<List>();
    static std::mutex mutex;
    // Never destroyed, since an Exchange may outlive any static.
    static auto* const lists = new std::map<std::pair<const void*, int>, std::weak_ptr<List>>();
    const std::scoped_lock lock(mutex);
    std::erase_if(*lists, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<List>& known = (*lists)[{group.store->identity(), group.rank}];
    std::shared_ptr<List> list = known.lock();
    if (!list) known = list = std::make_shared<List>();
    return list;
  }

  // Spreads the timeouts that kernels have found. A CPU call finds its own failure, and raises it at once.
  void look() const {
    for (StopGroup* entry : entries) {
      Report& report = entry->report_;
      if (!entry->on_gpu_ || entry->stopped_ || load_acquire(report.stopped) != kFailed) continue;
      if (!report.fault.mismatch && !report.fault.blamed.empty()) entry->spread(report.fault);
    }
  }

  bool needs_watching() const {
    return entries.size() > 1 && std::ranges::any_of(entries, &StopGroup::on_gpu_);
  }

  std::mutex mutex;
  std::vector<StopGroup*> entries;
  std::jthread watcher;
};

StopGroup::StopGroup(const RankGroup& group, Communicator& communicator, Timeline& timeline, bool on_gpu)
    : list_(List::of(group)),
      communicator_(communicator),
      report_(timeline.report()),
      request_(timeline.stop_request()),
      on_gpu_(on_gpu) {
  const std::scoped_lock lock(list_->mutex);
  list_->entries.push_back(this);
  if (list_->watcher.joinable() || !list_->needs_watching()) return;
  list_->watcher = start_polling_thread([list = list_.get()] {
    const std::scoped_lock looking(list->mutex);
    list->look();
  });
}

void StopGroup::set_owner(const std::shared_ptr<void>& owner) {
  const std::scoped_lock lock(list_->mutex);
  owner_ = owner;
}

std::shared_ptr<void> StopGroup::owner() const {
  const std::scoped_lock lock(list_->mutex);
  return owner_.lock();
}

void StopGroup::leave() {
  std::jthread ending;  // It is joined once the mutex is free.
  const std::scoped_lock lock(list_->mutex);
  list_->look();
  std::erase(list_->entries, this);
  if (!list_->needs_watching()) ending = std::move(list_->watcher);
}

std::vector<StopGroup::OpenExchange> StopGroup::exchanges() const { return exchanges_in(*list_); }

std::vector<StopGroup::OpenExchange> StopGroup::exchanges_on(const RankGroup& group) {
  return exchanges_in(*List::of(group));
}

std::vector<StopGroup::OpenExchange> StopGroup::exchanges_in(List& list) {
  std::vector<OpenExchange> found;
  const std::scoped_lock lock(list.mutex);
  for (const StopGroup* entry : list.entries) {
    if (auto owner = entry->owner_.lock()) found.push_back({std::move(owner), &entry->communicator_});
  }
  return found;
}

void StopGroup::begin_epoch(std::vector<int> excluded) {
  const std::scoped_lock lock(list_->mutex);
  list_->look();
  excluded_ = std::move(excluded);
  stopped_ = has_cause_ = false;
  cause_ = nullptr;
  store_release(request_.made, 0U);
}

void StopGroup::request_stop(const Fault& fault) {
  stopped_ = true;
  request_.fault = fault;
  store_release(request_.made, 1U);
}

void StopGroup::spread(const Fault& fault) {
  stopped_ = true;
  for (StopGroup* entry : list_->entries) {
    Fault left = fault;
    for (const int rank : entry->excluded_) left.blamed.remove(rank);
    if (!entry->stopped_ && left) entry->request_stop(left);
  }
}

bool StopGroup::stop_all(const PeerTimeout& error) {
  const std::scoped_lock lock(list_->mutex);
  if (cause_) return false;
  Fault fault;
  for (const int rank : error.ranks) fault.blamed.add(rank);
  if (!stopped_) spread(fault);
  for (StopGroup* entry : list_->entries) {
    if (!entry->stopped_ || entry->cause_) continue;
    entry->cause_ = std::make_exception_ptr(error);
    entry->has_cause_ = true;
  }
  return true;
}

std::exception_ptr StopGroup::cause() const {
  if (!has_cause_.load(std::memory_order_relaxed)) return nullptr;
  const std::scoped_lock lock(list_->mutex);
  return cause_;
}

void StopGroup::end_waits() {
  const std::scoped_lock lock(list_->mutex);
  if (load_acquire(request_.made) == 0) request_stop({});
}

}  // namespace tokenyard
