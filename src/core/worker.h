// A thread that runs jobs in the order that they were given, and ends once it has run them all.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace tokenyard {

class Worker {
 public:
  template <class Job>
  auto run(Job job) {
    const auto task = std::make_shared<std::packaged_task<decltype(job())()>>(std::move(job));
    auto result = task->get_future();
    const std::scoped_lock lock(mutex_);
    jobs_.emplace_back([task] { (*task)(); });
    changed_.notify_one();
    return result;
  }

 private:
  void work(const std::stop_token& ending) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, ending, [this] { return !jobs_.empty(); })) {
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> jobs_;
  std::jthread thread_{[this](const std::stop_token& ending) { work(ending); }};
};

}  // namespace tokenyard
