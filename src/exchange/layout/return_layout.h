// What a window has past its WindowLayout, for training. Peers write it, and the owner reads it.
//
//   section   holds
//   values    each slot's gradient, from the one rank that owns the slot
//   masks     for each inbox place, the slots whose values its rank has written
//   shares    for each inbox place, its rank's part of values that are summed. None with `invariant`
//
// All belong to a buffer of the inbox.
#pragma once

#include <cstdint>

#include "exchange/layout/window_layout.h"

namespace tokenyard {

class ReturnLayout {
 public:
  ReturnLayout() = default;

  explicit ReturnLayout(const WindowLayout& window) : shape_(window.shape), masks_(window.bytes) {
    const std::int64_t tokens = std::int64_t{shape_.max_tokens} * shape_.in_flight;
    values_ = masks_ + tokens * shape_.places() * 8;
    shares_ = values_ + tokens * shape_.top_k * 4;
    end_ = shares_ + (shape_.invariant ? 0 : tokens * shape_.places() * shape_.top_k * 4);
  }

  // Of the whole window.
  std::int64_t bytes() const { return end_; }

  // One entry per place, and one per slot.
  TY_HD std::uint64_t* masks(WindowView window, int token) const {
    return window.section<std::uint64_t>(masks_, window.row(token), shape_.places());
  }
  TY_HD float* values(WindowView window, int token) const {
    return window.section<float>(values_, window.row(token), shape_.top_k);
  }
  TY_HD float* share(WindowView window, int token, int place) const {
    return window.section<float>(shares_, window.row(token) * shape_.places() + place, shape_.top_k);
  }

  // `sum`, plus one column of the shares in these places.
  TY_HD float add_shares(float sum, WindowView window, int token, std::uint64_t places, int column) const {
    for (int place = 0; place < shape_.places(); ++place) {
      if ((places >> place & 1U) != 0) sum += share(window, token, place)[column];
    }
    return sum;
  }

 private:
  Shape shape_;
  std::int64_t masks_ = 0, values_ = 0, shares_ = 0, end_ = 0;
};

}  // namespace tokenyard
