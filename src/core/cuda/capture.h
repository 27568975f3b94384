// What the library does to the graph that a stream is being captured into.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/cuda/runtime.h"

namespace tokenyard::gpu {

class Capture {
 public:
  // Nothing unless `stream` is being captured.
  static std::optional<unsigned long long> id_of(void* stream);

  explicit Capture(void* stream);

  // `object` lives until the graph, its copies and their launches have all ended.
  void keep(std::shared_ptr<void> object) const;

  // In the order of their addresses.
  std::vector<cudaGraphNode_t> nodes() const;

  // A node that records `event` at each replay. Nothing waits for it, and it waits for nothing yet.
  cudaGraphNode_t add_record(cudaEvent_t event) const;

  // Makes `node` wait for what the stream had queued, in place of `last`. Returns what it now waits for.
  std::vector<cudaGraphNode_t> move_to_end(cudaGraphNode_t node,
                                           const std::vector<cudaGraphNode_t>& last) const;

 private:
  cudaGraph_t graph_ = nullptr;
  std::vector<cudaGraphNode_t> ends_;
};

// For a scope, this thread may wait and free without spoiling a capture, whether its own or another thread's.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCaptureMode() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace tokenyard::gpu
