// How a ThreadGroup routes one token, on the host and the device alike.
#pragma once

#include <cmath>
#include <cstdint>

#include "router/job.h"
#include "router/ranking.h"

namespace tokenyard {

// On a GPU it is within two units in the last place, and has no branch.
TY_HD float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, value);
#else
  return 1.0F / value;
#endif
}

template <class ThreadGroup, Scoring kScoring>
class TokenRouter {
 public:
  TY_HD TokenRouter(const RouterJob& job, std::int64_t token, std::uint32_t* scratch)
      : job_(job),
        token_(token),
        keys_(scratch),
        group_keys_(scratch + job.expert_words()),
        slots_(group_keys_ + job.groups) {}

  TY_HD void run() {
    // Without a bias the logits give the order, and keep apart scores that round to the same.
    if (kScoring == Scoring::kSoftmax || !job_.bias) set_keys<false>();
    if constexpr (kScoring == Scoring::kSoftmax) find_denominator();
    if (job_.bias) set_keys<true>();
    ThreadGroup::sync();
    if (job_.groups > 0) mask_groups();
    choose();
    weigh();
    ThreadGroup::sync();
  }

 private:
  static constexpr int kBatch = 8;
  static_assert(RouterJob::kExpertUnit % (kBatch * ThreadGroup::kSize) == 0);

  // Nothing here uses what it loads, so that all of a batch's loads are in flight together.
  TY_HD void fetch(Row row, DType dtype, int first, std::uint32_t (&bits)[kBatch]) const {
    const auto at = [&](int i) {
      return std::min<unsigned>(first + i * ThreadGroup::kSize, job_.experts - 1);
    };
    if (dtype == DType::kFloat32) {
      for (int i = 0; i < kBatch; ++i) bits[i] = row.at<std::uint32_t>(at(i));
    } else {
      for (int i = 0; i < kBatch; ++i) bits[i] = row.at<std::uint16_t>(at(i));
    }
  }

  TY_HD static void widen(DType dtype, std::uint32_t (&bits)[kBatch]) {
    if (dtype == DType::kBFloat16) {
      for (std::uint32_t& value : bits) value = same_bits<std::uint32_t>(from_bfloat16(value));
    } else if (dtype == DType::kFloat16) {
      for (std::uint32_t& value : bits) value = same_bits<std::uint32_t>(from_float16(value));
    }
  }

  // Whole batches, in which experts that do not exist are masked. So nothing branches on a lane's own values.
  template <bool kBiased>
  TY_HD void set_keys() {
    TY_NO_UNROLL
    for (int batch = 0; batch < job_.experts; batch += kBatch * ThreadGroup::kSize) {
      const int first = batch + ThreadGroup::lane();
      std::uint32_t logits[kBatch];
      std::uint32_t biases[kBatch] = {};
      fetch(job_.logits.row(token_), job_.logits.dtype, first, logits);
      if constexpr (kBiased) fetch(job_.bias.row(0), job_.bias.dtype, first, biases);
      widen(job_.logits.dtype, logits);
      if constexpr (kBiased) widen(job_.bias.dtype, biases);
      for (int i = 0; i < kBatch; ++i) {
        const int expert = first + i * ThreadGroup::kSize;
        const auto logit = same_bits<float>(logits[i]);
        const SortKey key = to_key(kBiased ? score(logit) + same_bits<float>(biases[i]) : logit);
        keys_[expert] = pick(expert < job_.experts && logit != -INFINITY, key, kMasked);
        if constexpr (!kBiased) own_max_ = std::max(own_max_, key);
      }
    }
  }

  // From keys that are the logits.
  TY_HD void find_denominator() {
    max_ = from_key(key_of(ThreadGroup::max(indexed_key(own_max_, 0))));
    float sum = 0.0F;
    TY_NO_UNROLL
    for (int batch = 0; batch < job_.experts; batch += kBatch * ThreadGroup::kSize) {
      for (int i = 0; i < kBatch; ++i) {
        const SortKey key = keys_[batch + ThreadGroup::lane() + i * ThreadGroup::kSize];
        sum += expf((key == kMasked ? -INFINITY : from_key(key)) - max_);
      }
    }
    inverse_sum_ = reciprocal(ThreadGroup::sum(sum));
  }

  TY_HD float score(float logit) const {
    if constexpr (kScoring == Scoring::kSoftmax) return expf(logit - max_) * inverse_sum_;
    if constexpr (kScoring == Scoring::kSigmoid) return reciprocal(1.0F + expf(-logit));
    return sqrtf(fmaxf(logit, 0.0F) + log1pf(expf(-fabsf(logit))));
  }

  // Each of `lanes` neighbours calls it. Masked experts add nothing, and a group of only them is masked.
  TY_HD SortKey group_key(int first, int end, int lanes) const {
    float sum = -INFINITY;
    IndexedKey entry = kAboveAll;
    TY_NO_UNROLL
    for (int taken = 0; taken < job_.group_top; ++taken) {
      entry = ThreadGroup::max_among(
          lanes, best_below<8>(entry, keys_, first + (ThreadGroup::lane() & (lanes - 1)), end, lanes));
      if (key_of(entry) == kMasked) continue;
      const float value = from_key(key_of(entry));
      sum = (taken == 0 ? 0.0F : sum) + (job_.bias ? value : score(value));
    }
    return to_key(sum);
  }

  // Masks the experts of all but the best groups. The threads split into as many parts as there are expert
  // groups, or lanes.
  TY_HD void mask_groups() {
    const int size = job_.group_size;
    int parts = 1;
    int lanes = ThreadGroup::kSize;
    int part = 0;
    for (; parts < job_.groups && lanes > 1; parts *= 2) {
      lanes /= 2;
      part = 2 * part + ((ThreadGroup::lane() & lanes) != 0 ? 1 : 0);
    }
    TY_NO_UNROLL
    for (int first = 0; first < job_.groups; first += parts) {
      const int group = first + part;
      const SortKey key = group_key(group * size, std::min((group + 1) * size, job_.experts), lanes);
      if (group < job_.groups && ThreadGroup::lane() == part * lanes) group_keys_[group] = key;
    }
    ThreadGroup::sync();
    TY_NO_UNROLL
    for (int group = part; group < job_.groups; group += parts) {
      const IndexedKey own = indexed_key(group_keys_[group], group);
      int better = 0;
      for (int other = 0; other < job_.groups; ++other)
        better += indexed_key(group_keys_[other], other) > own ? 1 : 0;
      if (better < job_.top_groups) continue;
      for (int i = ThreadGroup::lane() - part * lanes; i < size; i += lanes)
        keys_[group * size + i] = kMasked;
    }
    ThreadGroup::sync();
  }

  TY_HD void choose() {
    TopKSelector<ThreadGroup> selector(keys_, job_.experts);
    TY_NO_UNROLL
    for (int slot = 0; slot < job_.top_k; ++slot) {
      const IndexedKey entry = selector.next();
      if (ThreadGroup::lane() == 0) slots_[slot] = key_of(entry) == kMasked ? -1 : index_of(entry);
    }
    ThreadGroup::sync();
  }

  // Stores the ids, and then works out the weights in their place in `slots_`.
  TY_HD void weigh() {
    int* ids = job_.ids + token_ * job_.top_k;
    float sum = 0.0F;
    TY_NO_UNROLL
    for (int slot = ThreadGroup::lane(); slot < job_.top_k; slot += ThreadGroup::kSize) {
      const int id = ids[slot] = static_cast<int>(slots_[slot]);
      const float value = id < 0 ? 0.0F : score(job_.logits.real(token_, id));
      slots_[slot] = same_bits<std::uint32_t>(value);
      sum += value;
    }
    const float factor = job_.renormalize ? reciprocal(ThreadGroup::sum(sum) + 1e-20F) : 1.0F;
    TY_NO_UNROLL
    for (int slot = ThreadGroup::lane(); slot < job_.top_k; slot += ThreadGroup::kSize) {
      const auto value = same_bits<float>(slots_[slot]);
      job_.weights[token_ * job_.top_k + slot] = value == 0.0F ? 0.0F : value * factor * job_.scale;
    }
  }

  const RouterJob& job_;
  std::int64_t token_;
  SortKey* keys_;
  SortKey* group_keys_;
  std::uint32_t* slots_;
  SortKey own_max_ = kMasked;  // These three are the softmax's.
  float max_ = 0.0F;
  float inverse_sum_ = 0.0F;
};

}  // namespace tokenyard
