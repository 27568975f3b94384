// Dispatch sends tokens to the ranks that own their experts. Combine brings the weighted results back.
// Every rank makes the same calls in the same order. On a GPU, calls queue kernels on the context's stream.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"
#include "tokenyard/rank_group.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

// What becomes of the slots that do not fit a dispatch's capacity.
enum class OnOverflow : std::uint8_t {
  kRaise,  // Their tokens come back as NaN, and check() throws CapacityError.
  kDrop,   // They count as unused.
};

// What carries rows between GPUs that share no memory.
enum class GpuLink : std::uint8_t {
  kNccl,
  kNvshmem,  // For decoding: real rows alone travel even in a graph, and no call waits on the host.
};

// The ids of each rank's experts, in the order of its groups. An expert on several ranks is replicated.
using ExpertsByRank = std::vector<std::vector<int>>;

struct ExchangeConfig {
  std::int64_t num_experts = 0;
  std::int64_t top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t max_tokens = 0;
  Device device;
  double timeout = 60.0;   // Seconds that any one wait for a peer may take.
  std::optional<int> sms;  // For calls whose context sets none.
  bool invariant = false;  // Sum in slot order at the source, so that the bits do not depend on the ranks.

  std::int64_t in_flight = 1;  // Calls of each kind that may be started and not yet finished.
  OnOverflow on_overflow = OnOverflow::kRaise;

  std::function<void()> interrupt;               // Polled while the host waits. Throw to give up.
  std::function<void(const std::string&)> warn;  // If empty, warnings go to stderr.

  std::optional<GpuLink> link{};  // By default, what TOKENYARD_LINK names, or else NCCL.

  std::optional<ExpertsByRank> placement{};  // By default, as default_experts() gives them.
  bool counters = true;                      // Without them, stats() has only zeros.
  bool training = false;  // A framework's choice, on which the ranks must agree. It changes nothing here.
  std::vector<int> excluded{};  // Ranks that take no part from the start, as recover() gave them.
  bool allow_mnnvl = true;      // Whether the machines of an NVLink domain may map each other's memory.
};

// What one rank has counted. It counts nothing for itself as a peer.
struct Stats {
  std::vector<std::int64_t> rows;           // By expert: those that were routed to it on this rank.
  std::vector<std::int64_t> bytes_read;     // By peer: its tokens, in dispatches.
  std::vector<std::int64_t> bytes_written;  // By peer: sums for its tokens, in combines.
  std::vector<double> seconds_waited;       // By peer. A wait for several peers counts for each.
};

// How the weights get to their new ranks in a rebalance.
struct WeightMove {
  std::int64_t bytes_per_expert = 0;  // The ranks must agree on it.
  std::function<void()> run;  // Once they have agreed, and before the switch. It may call send_to_ranks.

  // Before `run`, for checks and allocations: if it throws on one rank, all throw at once. It returns further
  // names and values, separated by spaces, on which the ranks must agree.
  std::function<std::string()> prepare{};

  // A failure may come when some ranks have switched. With this, exclude() and recover() then switch the
  // others. The caller keeps what `run` received until then, and uses it if placement() has changed.
  bool may_finish_later = false;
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
  std::optional<std::int64_t> max_tokens;  // Its dispatch's own bound.
};

// A rank whose inputs need no gradient must still take part in the backward pass of those whose inputs do. A
// vote is one bit that travels with a call, so that it can find out. It must outlive the call, `finish`
// included.
struct Vote {
  bool own = false;
  bool any = false;  // Set by the call. A GPU would have to wait for its peers' votes, so there it is `own`.
};

// Tensors of the caller's that a dispatch fills on its way, so that no other kernel has to. They must last
// until it has finished. All but `slot_weights` need a new route.
struct DispatchOutputs {
  // int32 [local experts]: each one's slots, a running total that they are added to, and where its group
  // ends.
  std::optional<Tensor> counts, totals, ends;
  std::optional<Tensor> source_ends;  // int32 [ranks]: running sums of the tokens that came from each.
  std::optional<Tensor> topk_ids;     // A copy, of the same type.

  // With `by_token`, [capacity, top_k]: each slot's local expert in int32 or int64, or -1 if it has none
  // here, and its float32 weight. Rows past the last have -1 and 0.
  std::optional<Tensor> slot_experts, slot_weights;
  bool local_weights = false;  // Gives 0 for the slots that are not here. It needs a new route.

  // With `group_stride` and kFp8 rows whose scales are powers of two, in place of those scales: int32
  // [local experts, group_stride, hidden / 512], each holding four exponents from its lowest byte.
  std::optional<Tensor> exponents;
};

struct DispatchOptions {
  std::int64_t align = 1;                  // Each group starts at a multiple of this.
  std::optional<std::int64_t> max_tokens;  // A bound on this call's tokens, on every rank.
  std::optional<std::int64_t> capacity;    // Rows to allocate. If set, the host never waits for the counts.
  Format format = Format::kPlain;          // Quantises a plain x on its way out.
  bool round_scale = false;
  bool column_scales = false;  // Makes each block's scales contiguous down the rows.
  Vote* vote = nullptr;

  // Group g starts at g × this, and has room for no more. The gaps hold anything. It replaces align and
  // capacity.
  std::optional<std::int64_t> group_stride{};

  // One row for each token that has a slot here, by source rank and token. It needs a capacity, and an
  // Exchange that is not invariant. The route's groups are empty, and `outputs.ends` are running sums of the
  // aligned counts.
  bool by_token = false;
  bool skip_bad_ids = false;  // An id past the last expert is an unused slot.
  DispatchOutputs outputs{};
};

// A new route, from int32 or int64 [tokens, top_k] ids, or the route of an earlier dispatch.
using Routing = std::variant<Tensor, Route>;

struct Dispatched {
  Values rows;                    // [capacity, hidden], by expert, then source rank, token and slot.
  std::optional<Tensor> weights;  // float32 [capacity]
  Route route;
};

struct CombineOptions {
  std::optional<Tensor> weights;  // [capacity]. Without them the sum is plain.
  std::optional<Tensor> out;
  Format format = Format::kPlain;  // kFp8 or kLogfmt compresses the rows that travel.
  Vote* vote = nullptr;

  // At most two, each [tokens, hidden] of y's type. A token's float32 sum starts from them, and then takes
  // each rank's rounded share. One may be `out` itself: only then does start_combine not copy it, and
  // `finish` read it.
  std::vector<Tensor> bias{};

  // float32 [tokens, top_k], in place of `weights`, for an Exchange on one host. Every rank gives them or
  // none does, and the sending half waits for the peers' to begin. A slot that is negative in `topk_ids` has
  // weight 0.
  std::optional<Tensor> topk_weights{}, topk_ids{};
};

struct Combined {
  Tensor out;
  Tensor values;  // float32 [tokens, top_k]
};

struct DispatchGradients {
  Tensor x;             // [tokens, hidden]
  Tensor topk_weights;  // float32 [tokens, top_k]. An unused slot has zero.
};

// A call whose sending half is done. It holds no SM, and its inputs are free in stream order.
template <class Result>
class Pending {
 public:
  using Step = std::function<Result(const Context&)>;

  explicit Pending(Step receive, Step reserve = {})
      : receive_(std::move(receive)), reserve_(std::move(reserve)) {}

  // Allocates the results now. They hold anything until `finish`, which returns the same tensors.
  Result reserve(const Context& context = {}) const { return reserve_(context); }

  // Call it once, in any order, from any thread and on any stream.
  Result finish(const Context& context = {}) const { return receive_(context); }

 private:
  Step receive_, reserve_;
};

// The experts that `rank` of `size` owns: from the first number up to the second. Ranks own consecutive
// experts, and the first `num_experts % size` own one more.
std::pair<int, int> default_experts(int num_experts, int rank, int size);

// Where one rank's tokens would go. An id that names no expert is an unused slot.
struct Destinations {
  Tensor tokens;  // int32 [ranks]
  Tensor slots;   // int32 [num_experts]
  Tensor wanted;  // uint8 [tokens, ranks]: 1 if the token has a slot there.
};

// For the default experts. It concerns no other rank.
Destinations destinations(const Tensor& topk_ids, int num_experts, int ranks, const Context& context = {});

// The calls that an Exchange has in common with local_exchange().
class AnyExchange {
 public:
  virtual ~AnyExchange() = default;

  virtual Dispatched dispatch(const Values& x, const Routing& routing,
                              const std::optional<Tensor>& topk_weights, const DispatchOptions& options = {},
                              const Context& context = {}) = 0;

  // Returns [route.tokens, hidden].
  virtual Tensor combine(const Tensor& y, const Route& route, const CombineOptions& options = {},
                         const Context& context = {}) = 0;

  // Sums each token's `grad_rows`, and copies each slot's entry of `grad_weights`, float32 [capacity], bit
  // for bit. It counts as a combine. backward.h has the other gradients.
  virtual DispatchGradients dispatch_backward(const Tensor& grad_rows,
                                              const std::optional<Tensor>& grad_weights, const Route& route,
                                              const Context& context = {}) = 0;

  // One of this exchange's routes again, for a framework that can keep only its plan and its sizes.
  virtual Route restore_route(const Tensor& plan, std::int64_t tokens, std::int64_t capacity) const = 0;

  // The SMs that a call takes if its context sets none. Threads that share a GPU divide it evenly.
  virtual std::optional<int> default_sms() const = 0;
};

// For a rank that owns every expert. It has no window, so making it costs nothing. Its capacity is always
// tokens × top_k, its groups are not aligned, and it takes no vote.
std::unique_ptr<AnyExchange> local_exchange(const ExchangeConfig& config);

class Exchange : public AnyExchange {
 public:
  // Collective over `group`.
  Exchange(const RankGroup& group, ExchangeConfig config);
  ~Exchange() override;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Dispatched dispatch(const Values& x, const Routing& routing, const std::optional<Tensor>& topk_weights,
                      const DispatchOptions& options = {}, const Context& context = {}) override;
  Tensor combine(const Tensor& y, const Route& route, const CombineOptions& options = {},
                 const Context& context = {}) override;
  DispatchGradients dispatch_backward(const Tensor& grad_rows, const std::optional<Tensor>& grad_weights,
                                      const Route& route, const Context& context = {}) override;
  Route restore_route(const Tensor& plan, std::int64_t tokens, std::int64_t capacity) const override;
  std::optional<int> default_sms() const override;

  // A combine that also brings back float32 `values`. From [capacity], each slot gets its row's, bit for bit.
  // From [capacity, top_k], each token gets the sum of its rows', which an invariant Exchange does not offer.
  Combined combine_with_values(const Tensor& y, const Tensor& values, const Route& route,
                               const CombineOptions& options = {}, const Context& context = {});

  // Dispatch and combine in two halves, with the same bits.
  Pending<Dispatched> start_dispatch(const Values& x, const Routing& routing,
                                     const std::optional<Tensor>& topk_weights,
                                     const DispatchOptions& options = {}, const Context& context = {});
  Pending<Tensor> start_combine(const Tensor& y, const Route& route, const CombineOptions& options = {},
                                const Context& context = {});

  // And dispatch_backward. `finish` still reads this rank's own share of its inputs.
  Pending<DispatchGradients> start_dispatch_backward(const Tensor& grad_rows,
                                                     const std::optional<Tensor>& grad_weights,
                                                     const Route& route, const Context& context = {});

  // Waits for this exchange's calls and for the context's stream, and throws what the kernels found.
  void check(const Context& context = {});

  // Kernels will set `status`, an int32 [1] on the device that is now zero, when they find what check()
  // throws. Call it before capturing a graph. The memory must last until the exchange closes.
  void set_status(const Tensor& status);

  // Waits like check(), and works on a stopped exchange too. `reset` starts the counts again.
  Stats stats(bool reset = false, const Context& context = {});

  // Collective among the other ranks, which go on without `ranks` and without any that a peer names. It voids
  // pending calls and routes. Graphs stay valid if there is one host.
  void exclude(const std::vector<int>& ranks, const Context& context = {});

  // After any failure: goes on without the ranks that do not call it within `timeout`, by default the
  // exchange's, and returns all that are excluded. One call does so for every open exchange that this rank
  // made on the group. A repeat with no call in between returns at once.
  std::vector<int> recover(std::optional<double> timeout = {}, const Context& context = {});

  // Collective, with no call pending. It voids routes. Graphs stay valid if each rank keeps its number of
  // experts.
  void rebalance(const ExpertsByRank& placement, const WeightMove& move = {}, const Context& context = {});

  // A dispatch whose ids name ranks, for moving weights. Returns [capacity, hidden], by source rank and
  // token.
  Tensor send_to_ranks(const Tensor& x, const Tensor& ranks, std::int64_t capacity,
                       const Context& context = {});

  // Waits for this rank's queued calls and frees its window. Peers that still read the window keep it alive.
  // Then it throws an error that nobody has collected, or without `throws` warns of it. A call that is
  // waiting, on another thread or beneath `interrupt`, ends with ValueError. Graphs give NaN from now on.
  void close(bool throws = true);

  // For a finalizer: close(false), unless graphs have captured calls. Those stay valid, and free it as they
  // go.
  void release();

  int rank() const;
  int size() const;
  const ExchangeConfig& config() const;
  std::vector<int> local_experts() const;
  const ExpertsByRank& placement() const;  // An excluded rank has no experts.
  const std::vector<int>& excluded() const;
  std::int64_t window_bytes() const;      // With its staging area, if there are several hosts.
  const std::vector<int>& hosts() const;  // Each rank's, numbered from 0, or -1 if it is excluded.
  std::int64_t network_bytes() const;  // That this rank has sent to other hosts, for itself and as a relay.
  const std::string& describe_links() const;  // Why the hosts are these and what joins them, for people.
  void set_sms(std::optional<int> sms);

  // The number of the set-up that made its present windows. It is the same on every rank, and unique on the
  // group.
  int setup() const;
  std::uint64_t epoch() const;  // It changes whenever routes become void.
  int neighbours() const;       // The ranks of this process on this device, this one included.

 private:
  friend class PipelinedRound;

  std::shared_ptr<class ExchangeImpl> impl_;
};

// What a graph held is freed on a thread of the library's, which may call stores, `warn` and tensors' owners.
// An interpreter that provides those calls this before it shuts down. Nothing is freed there afterwards.
void prepare_for_exit();

}  // namespace tokenyard
