// Orders the *joint* graphs of an exchange: those with calls of all its ranks that share a process and a GPU.
//
// Waiting for an event that a running graph records takes longer the more branches that graph has. So a joint
// graph records one event for all its ranks, in place of one for each, and everything waits for that too.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "transport/connect.h"

namespace tokenyard::gpu {

class JointGraphs {
 public:
  // The same for all of `windows.neighbours`, or null for a rank that has none but itself.
  static std::shared_ptr<JointGraphs> of(const Windows& windows) {
    if (windows.neighbours.size() < 2) return nullptr;
    static std::mutex mutex;
    static std::map<std::weak_ptr<Window>, std::weak_ptr<JointGraphs>, std::owner_less<>> all;
    const std::scoped_lock lock(mutex);
    std::erase_if(all, [](const auto& entry) { return entry.first.expired(); });
    std::weak_ptr<JointGraphs>& known = all[windows.by_rank[windows.neighbours[0]]];
    std::shared_ptr<JointGraphs> joint = known.lock();
    if (!joint) known = joint = std::make_shared<JointGraphs>(windows.neighbours.size());
    return joint;
  }

  explicit JointGraphs(std::size_t ranks) : ranks_(ranks) {}

  const Event& latest() const { return latest_; }

  // Before a rank's first call in the capture `id`. `record` is the node that follows its last.
  void join(const Capture& capture, std::uint64_t id, cudaGraphNode_t record) {
    const std::scoped_lock lock(mutex_);
    if (capture_ != id) {
      wait_ = capture.add_wait(latest_.get());
      capture_ = id;
      records_.clear();
    }
    capture.follow(wait_);
    records_.push_back(record);
    if (records_.size() < ranks_) return;
    capture.add_record(latest_.get(), records_);
    // Nodes cannot be removed during a capture.
    for (cudaGraphNode_t node : records_)
      check(cudaGraphEventRecordNodeSetEvent(node, unused_.get()), "cudaGraphEventRecordNodeSetEvent");
  }

 private:
  std::size_t ranks_;
  Event latest_, unused_;
  std::mutex mutex_;
  std::optional<std::uint64_t> capture_;
  cudaGraphNode_t wait_ = nullptr;
  std::vector<cudaGraphNode_t> records_;
};

}  // namespace tokenyard::gpu
