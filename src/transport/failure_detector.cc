#include "transport/failure_detector.h"

#include <chrono>
#include <thread>

#include "core/checks.h"

namespace tokenyard {
namespace {

constexpr std::chrono::seconds kTimeToPost{1};
constexpr double kStoreSeconds = 0.5;

}  // namespace

FailureDetector::FailureDetector(const Bootstrap& bootstrap)
    : store_(bootstrap.group().store),
      prefix_(text("tokenyard/", bootstrap.number(), "/stopped/")),
      rank_(bootstrap.rank()) {}

void FailureDetector::post(const std::string& name, const std::vector<int>& ranks) const {
  store_->set(prefix_ + name, write_ranks(ranks));
}

std::optional<std::vector<int>> FailureDetector::read(const std::string& name) const {
  const auto posted = store_->get(prefix_ + name);
  return posted ? std::optional(read_ranks(*posted)) : std::nullopt;
}

void FailureDetector::post_suspects(const std::vector<int>& suspects, const std::string& mismatch) {
  std::call_once(posted_, [&] {
    deadline_ = Waiter::Clock::now() + kTimeToPost;
    try {
      store_->limit_waits(kStoreSeconds);
      if (!mismatch.empty()) store_->set(prefix_ + "mismatch", mismatch);
      post(text(rank_), suspects);
    } catch (const std::exception&) {
      store_works_ = false;
    }
  });
}

void FailureDetector::post_verdict(const std::vector<int>& ranks) {
  post_suspects(ranks);
  if (store_works_) post("verdict", ranks);
}

std::set<int> FailureDetector::silent_among(const std::vector<int>& suspects) const {
  std::set<int> asked(suspects.begin(), suspects.end());
  std::set<int> silent = asked;
  do {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    for (std::vector<int> left(silent.begin(), silent.end()); !left.empty();) {
      const int rank = left.back();
      left.pop_back();
      const auto theirs = read(text(rank));
      if (!theirs) continue;
      silent.erase(rank);
      for (const int other : *theirs) {
        if (asked.insert(other).second) left.push_back(*silent.insert(other).first);
      }
    }
  } while (!silent.empty() && Waiter::Clock::now() < deadline_);
  return silent;
}

std::vector<int> FailureDetector::at_fault(const std::vector<int>& suspects) {
  post_suspects(suspects);
  if (!store_works_) return suspects;
  try {
    const std::set<int> silent = silent_among(suspects);
    if (const auto mismatch = store_->get(prefix_ + "mismatch")) throw MismatchError(*mismatch);
    // A rank that was only late has posted by now, but the others have already reached their verdict.
    if (silent.empty()) return read("verdict").value_or(suspects);
    std::vector<int> verdict(silent.begin(), silent.end());
    post("verdict", verdict);
    return verdict;
  } catch (const MismatchError&) {
    throw;
  } catch (const std::exception&) {
    return suspects;
  }
}

}  // namespace tokenyard
