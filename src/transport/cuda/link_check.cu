#include <algorithm>
#include <array>
#include <random>
#include <span>

#include "core/cuda/device.cuh"
#include "transport/cuda/link_check.h"

namespace tokenyard::gpu {
namespace {

constexpr int kEntryWords = PatternCopy::kBytes / sizeof(std::uint32_t);

// A kernel, because cudaMemcpy may take another path between two GPUs.
__global__ void copy_link_pattern(const __grid_constant__ PatternCopy args) {
  await_previous_kernel();
  reinterpret_cast<uint4*>(args.to)[threadIdx.x] = reinterpret_cast<const uint4*>(args.from)[threadIdx.x];
  __threadfence_system();
}

const Kernel kCopy(copy_link_pattern);

}  // namespace

void LinkCheck::write_pattern(Window& own, std::int64_t bytes) const {
  std::vector<std::uint32_t> area(static_cast<std::size_t>(ranks_) * kEntryWords);
  std::generate_n(&area[static_cast<std::size_t>(rank_) * kEntryWords], kEntryWords,
                  std::mt19937(std::random_device()()));
  own.initialise(entry(bytes, 0), std::as_bytes(std::span(area)));
}

// It uses the stream that Window::initialise does, so set-up waits for nothing that it did not already.
void LinkCheck::copy_pattern(const Window& window, std::int64_t bytes, int owner) const {
  kCopy.launch(Queue(device_, {}), {.threads = PatternCopy::kBytes / sizeof(uint4)},
               {window.data() + entry(bytes, owner), window.data() + entry(bytes, rank_)});
}

void LinkCheck::wait() const {
  const OnDevice on(device_);
  check(cudaStreamSynchronize(nullptr),
        "Writing to the peers' windows (TOKENYARD_WINDOWS=host does without peer access)");
}

std::vector<bool> LinkCheck::arrivals(const Window& own, std::int64_t bytes) const {
  const OnDevice on(device_);
  std::vector<std::array<std::uint32_t, kEntryWords>> area(ranks_);
  check(
      cudaMemcpy(area.data(), own.data() + entry(bytes, 0), std::span(area).size_bytes(), cudaMemcpyDefault),
      "cudaMemcpy");
  std::vector<bool> arrived;
  arrived.reserve(ranks_);
  for (const auto& copy : area) arrived.push_back(copy == area[rank_]);
  return arrived;
}

}  // namespace tokenyard::gpu
