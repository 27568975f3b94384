// Dispatch sends tokens to the ranks that own their experts. Combine brings the weighted results back.
// Every rank makes the same calls in the same order. On a GPU, calls queue kernels on the context's stream.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tokenyard/context.h"
#include "tokenyard/rank_group.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct ExchangeConfig {
  std::int64_t num_experts = 0;
  std::int64_t top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t max_tokens = 0;
  Device device;
  double timeout = 60.0;   // Seconds that any one wait for a peer may take.
  std::optional<int> sms;  // For calls whose context sets none.
  bool invariant = false;  // Sum in slot order at the source, so that the bits do not depend on the ranks.

  std::function<void()> interrupt;               // Polled while the host waits. Throw to give up.
  std::function<void(const std::string&)> warn;  // If empty, warnings go to stderr.
};

// Where one dispatch put each slot. It owns its data, so it outlives any number of later calls.
struct Route {
  Groups groups;
  Tensor rows_needed;    // int32 [1]: the least capacity that holds every row.
  Tensor remote_tokens;  // int32 [1]: the tokens that this rank read from other ranks.
  std::int64_t tokens = 0;
  std::int64_t capacity = 0;

  // For the library alone.
  Tensor plan;
  std::uint64_t exchange = 0;
};

struct DispatchOptions {
  std::int64_t align = 1;                  // Each group starts at a multiple of this.
  std::optional<std::int64_t> max_tokens;  // A bound on this call's tokens, on every rank.
  std::optional<std::int64_t> capacity;    // Rows to allocate. If set, the host never waits for the counts.
};

struct Dispatched {
  Tensor rows;                    // [capacity, hidden], by expert, then source rank, token and slot.
  std::optional<Tensor> weights;  // float32 [capacity]
  Route route;
};

struct CombineOptions {
  std::optional<Tensor> weights;  // float32 [capacity]. Without them the sum is plain.
  std::optional<Tensor> out;
};

// The experts that `rank` of `size` owns: from the first number up to the second. Ranks own consecutive
// experts, and the first `num_experts % size` own one more.
std::pair<int, int> default_experts(int num_experts, int rank, int size);

class Exchange {
 public:
  // Collective over `group`.
  Exchange(const RankGroup& group, ExchangeConfig config);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Dispatched dispatch(const Tensor& x, const Tensor& topk_ids, const std::optional<Tensor>& topk_weights,
                      const DispatchOptions& options = {}, const Context& context = {});

  // Sends new values along an earlier route.
  Dispatched dispatch(const Tensor& x, const Route& route, const std::optional<Tensor>& topk_weights,
                      const Context& context = {});

  // Returns [route.tokens, hidden].
  Tensor combine(const Tensor& y, const Route& route, const CombineOptions& options = {},
                 const Context& context = {});

  // Waits for this exchange's calls and for the context's stream, and throws what the kernels found.
  void check(const Context& context = {});

  // Waits for this rank's queued calls and frees its window. Peers that still read the window keep it alive.
  void close();

  int rank() const;
  int size() const;
  const ExchangeConfig& config() const;
  std::vector<int> local_experts() const;
  std::int64_t window_bytes() const;
  void set_sms(std::optional<int> sms);

  // The SMs that a call takes if its context sets none. Threads that share a GPU divide it evenly.
  std::optional<int> default_sms() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tokenyard
