// How a kernel turns an expert's id into a physical expert: one copy of an expert on one rank. From there on,
// kernels know only physical experts, and treat each as an expert that one rank owns.
//
// By default a physical expert's number is its expert's id. With a placement, or once ranks are excluded, the
// source looks each id up in a table in its window. That table is on the device, so it can change under a
// graph.
#pragma once

#include <cstdint>

#include "exchange/layout/window_layout.h"
#include "placement/replicas.h"

namespace tokenyard {

// Out of line, because a small call's time grows with the code that it has to fetch.
TY_HD_COLD std::int16_t look_up_physical(const Replicas* table, const Shape& shape, int rank, int expert,
                                         int slot) {
  const Replicas replicas = table[expert];
  if (replicas.count < 2) return replicas.first;
  // Multiples of the golden ratio fill [0, 1) evenly, and so does every second or every n-th of them.
  const std::uint32_t fraction = (static_cast<std::uint32_t>(slot / shape.top_k) + rank) * 0x9e3779b9U;
  const auto* list = reinterpret_cast<const std::int16_t*>(table + shape.experts);
  return list[replicas.first + (std::uint64_t{fraction} * replicas.count >> 32)];
}

class ExpertMap {
 public:
  TY_HD ExpertMap(const std::byte* window, const WindowLayout& layout, int rank, bool looks_up)
      : window_(window), layout_(layout), rank_(rank), looks_up_(looks_up) {}

  // The physical expert for `id`, or kUnused or kBadId. `slot` is the index among all the rank's slots in the
  // call, by which tokens are spread over an expert's replicas.
  TY_HD std::int16_t physical(std::int64_t id, int slot) const {
    const Shape& shape = layout_.shape;
    if (id < 0) return kUnused;
    if (id >= (looks_up_ ? shape.experts : shape.physical_experts)) return kBadId;
    if (!looks_up_) return static_cast<std::int16_t>(id);
    return look_up_physical(reinterpret_cast<const Replicas*>(window_ + layout_.expert_map), shape, rank_,
                            static_cast<int>(id), slot);
  }

 private:
  const std::byte* window_;
  const WindowLayout& layout_;
  int rank_;
  bool looks_up_;
};

}  // namespace tokenyard
