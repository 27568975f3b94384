// A tokenyard::Store over MPI, which must have been started with MPI_THREAD_MULTIPLE.
//
// A store's calls may come from any thread and must not wait for another rank, so they touch only this rank's
// copy. A thread sends each change to the other ranks, and keeps MPI moving while the program is elsewhere.
#pragma once

#include <mpi.h>
#include <tokenyard/rank_group.h>

#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>

class MpiStore final : public tokenyard::Store {
 public:
  // Making it and destroying it are collective.
  explicit MpiStore(MPI_Comm communicator) {
    MPI_Comm_dup(communicator, &ranks_);
    MPI_Comm_rank(ranks_, &rank_);
    MPI_Comm_size(ranks_, &size_);
    courier_ = std::thread([this] { serve(); });
  }

  ~MpiStore() override {
    closing_ = true;
    courier_.join();
    MPI_Comm_free(&ranks_);
  }

  void set(const std::string& key, const std::string& value) override {
    const std::string text = key + '\0' + value;
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      Send& send = sends_.emplace_back(Send{text});
      MPI_Issend(send.text.data(), static_cast<int>(send.text.size()), MPI_CHAR, peer, 0, ranks_,
                 &send.request);
    }
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  struct Send {
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static bool is_done(MPI_Request& request) {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }

  // A rank enters the barrier once its changes have been received, so none is on its way when all have.
  void serve() {
    while (!closing_) step();
    while (!step()) continue;
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(ranks_, &barrier);
    while (!is_done(barrier)) step();
  }

  // Returns whether all of this rank's changes have been received.
  bool step() {
    if (!receive()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const std::scoped_lock lock(mutex_);
    sends_.remove_if([](Send& send) { return is_done(send.request); });
    return sends_.empty();
  }

  bool receive() {
    int arrived = 0, bytes = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, ranks_, &arrived, &status);
    if (arrived == 0) return false;
    MPI_Get_count(&status, MPI_CHAR, &bytes);
    std::string text(bytes, '\0');
    MPI_Recv(text.data(), bytes, MPI_CHAR, status.MPI_SOURCE, 0, ranks_, MPI_STATUS_IGNORE);
    const std::size_t end_of_key = text.find('\0');
    const std::scoped_lock lock(mutex_);
    values_[text.substr(0, end_of_key)] = text.substr(end_of_key + 1);
    return true;
  }

  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0, size_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::list<Send> sends_;
  std::atomic<bool> closing_ = false;
  std::thread courier_;
};
