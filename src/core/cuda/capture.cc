#include "core/cuda/capture.h"

#include <algorithm>
#include <utility>

#include "core/cleanup_thread.h"

namespace tokenyard::gpu {
namespace {

struct Kept {
  Kept(Device on, std::shared_ptr<void> kept) : device(on), object(std::move(kept)) {}
  Kept(const Kept&) = delete;
  Kept& operator=(const Kept&) = delete;
  // The cleanup thread serves every device, and must not make a context on GPU 0.
  ~Kept() {
    cudaSetDevice(device.index);
    const RelaxedCaptureMode relaxed;
    object.reset();
  }

  Device device;
  std::shared_ptr<void> object;
};

void set_edge(bool present, cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
  const auto change = present ? cudaGraphAddDependencies : cudaGraphRemoveDependencies;
#if CUDART_VERSION >= 13000
  check(change(graph, &from, &to, nullptr, 1), "Ordering a graph's nodes");
#else
  check(change(graph, &from, &to, 1), "Ordering a graph's nodes");
#endif
}

}  // namespace

void release_later(Device device, std::shared_ptr<void> object) {
  release_in_background(std::make_shared<Kept>(device, std::move(object)));
}

std::optional<unsigned long long> Capture::id_of(void* stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
        "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(id);
}

Capture::Capture(void* stream) {
  auto* queue = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* ends = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
#if CUDART_VERSION >= 13000
  const auto get_info = cudaStreamGetCaptureInfo;
#else
  const auto get_info = cudaStreamGetCaptureInfo_v3;
#endif
  check(get_info(queue, &status, nullptr, &graph_, &ends, &edges, &count), "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated, "Capturing a call");
  ends_.assign(ends, ends + count);
}

void Capture::keep(std::shared_ptr<void> object) const {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  auto kept = std::make_unique<Kept>(Device::cuda(device), std::move(object));
  const auto release = [](void* ended) {
    release_in_background(std::shared_ptr<Kept>(static_cast<Kept*>(ended)));
  };
  cudaUserObject_t handle = nullptr;
  check(cudaUserObjectCreate(&handle, kept.release(), release, 1, cudaUserObjectNoDestructorSync),
        "cudaUserObjectCreate");
  const cudaError_t status = cudaGraphRetainUserObject(graph_, handle, 1, cudaGraphUserObjectMove);
  if (status != cudaSuccess) cudaUserObjectRelease(handle);
  check(status, "cudaGraphRetainUserObject");
}

std::vector<cudaGraphNode_t> Capture::nodes() const {
  std::size_t count = 0;
  check(cudaGraphGetNodes(graph_, nullptr, &count), "cudaGraphGetNodes");
  std::vector<cudaGraphNode_t> all(count);
  if (count > 0) check(cudaGraphGetNodes(graph_, all.data(), &count), "cudaGraphGetNodes");
  std::ranges::sort(all);
  return all;
}

cudaGraphNode_t Capture::add_record(cudaEvent_t event) const {
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddEventRecordNode(&node, graph_, nullptr, 0, event), "cudaGraphAddEventRecordNode");
  return node;
}

std::vector<cudaGraphNode_t> Capture::move_to_end(cudaGraphNode_t node,
                                                  const std::vector<cudaGraphNode_t>& last) const {
  for (cudaGraphNode_t from : last) set_edge(false, graph_, from, node);
  for (cudaGraphNode_t from : ends_) set_edge(true, graph_, from, node);
  return ends_;
}

}  // namespace tokenyard::gpu
