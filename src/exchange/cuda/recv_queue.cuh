// Finds the received token with a given index straight from the peers' bitmaps, in the order of
// plan_recv_tokens. So a fused dispatch does not have to wait for that list to be written.
#pragma once

#include <cstdint>

#include "core/cuda/device.cuh"
#include "exchange/layout/plan.h"
#include "exchange/protocol/call.h"

namespace tokenyard::gpu {

// A whole warp uses it, with numbers that only grow. Each lane holds one word of a bitmap at a time.
class RecvQueue {
 public:
  __device__ explicit RecvQueue(const Endpoint& at) : at_(at) {
    load_words();
    const int ranks = at.shape().ranks;
    int most = 0;
    for (int peer = lane_index(); peer < ranks; peer += kWarp)
      most = max(most, at.metadata_from(peer).tokens()[peer]);
    words_ = ceil_div(__reduce_max_sync(kAllLanes, most), 32) * ranks;
  }

  __device__ bool find(int number, RecvToken& recv) {
    while (number >= listed_) {
      if (first_ + kWarp >= words_) return false;
      first_ += kWarp;
      load_words();
    }
    const int lane = lowest_bit(__ballot_sync(kAllLanes, number < end_));
    const std::uint32_t bits = __shfl_sync(kAllLanes, bits_, lane);
    const int from_top = __shfl_sync(kAllLanes, end_, lane) - number;
    const int bit =
        31 - __clz(static_cast<int>(__ballot_sync(kAllLanes, count_bits(bits >> lane_index()) == from_top)));
    recv = {__shfl_sync(kAllLanes, source_, lane), __shfl_sync(kAllLanes, word_, lane) * 32 + bit, 0};
    return true;
  }

  // Once `find` has returned false, these count all received tokens, and those from other ranks.
  __device__ int recv_tokens() const { return listed_; }
  __device__ int remote_tokens() const { return static_cast<int>(__reduce_add_sync(kAllLanes, remote_)); }

 private:
  __device__ void load_words() {
    const int ranks = at_.shape().ranks;
    const int index = first_ + lane_index();
    word_ = index / ranks;
    source_ = index - word_ * ranks + at_.rank + 1;
    if (source_ >= ranks) source_ -= ranks;
    bits_ = wanted_word(at_.layout, at_.metadata_from(source_), source_, word_);
    if (source_ != at_.rank) remote_ += count_bits(bits_);
    end_ = listed_ + inclusive_warp_sum(count_bits(bits_));
    listed_ = __shfl_sync(kAllLanes, end_, kWarp - 1);
  }

  const Endpoint& at_;
  int words_ = 0;
  int first_ = 0;
  int listed_ = 0;
  int remote_ = 0;
  int source_ = 0;
  int word_ = 0;
  std::uint32_t bits_ = 0;
  int end_ = 0;  // One past the index of this lane's last token.
};

}  // namespace tokenyard::gpu
