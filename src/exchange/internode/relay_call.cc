#include "exchange/internode/relay_call.h"

#include <algorithm>
#include <utility>

#include "core/trace.h"

namespace tokenyard::relay {
namespace {

// Of one parcel. At 50 GB/s it takes 170 µs, several times what a transfer costs to start.
constexpr int kPassBytes = 8 << 20;

// A trip has no signals to look for.
const Interrupt kNoInterrupt;

Matrix matrix_at(void* data, std::int64_t row_step, DType dtype) {
  Matrix matrix;
  matrix.data = static_cast<std::byte*>(data);
  matrix.row_step = row_step;
  matrix.column_step = size_of(dtype);
  matrix.dtype = dtype;
  return matrix;
}

}  // namespace

std::vector<Pass> passes_over(const Job& job, int tokens) {
  // With a row for each slot, the host does not know where a token's rows start.
  const int step = job.sized_on_host && !job.row_per_slot() ? kPassBytes / job.row_bytes : Pass::kEnd;
  std::vector<Pass> passes;
  int begin = 0;
  for (; tokens - begin > step; begin += step)
    passes.push_back({job.table(job.depot.remote_of), begin, begin + step, false});
  passes.push_back({job.table(job.depot.remote_of), begin, Pass::kEnd, true});
  return passes;
}

Trip::Trip(const Job& job, const Partners& partners, Courier& courier, Device device, Context own)
    : job_(job), partners_(partners), courier_(courier), device_(device), own_(std::move(own)) {
  const Shape& shape = job.at.shape();
  const ParcelHeader full{.tokens = shape.max_tokens,
                          .rows = shape.max_tokens * (job.row_per_slot() ? shape.top_k : 1)};
  sent_.assign(partners.relays.size(), full);
  arrived_.assign(partners.sources.size(), full);
}

void Trip::run(Chore chore) { courier_.run(chore, job_, own_, kNoInterrupt); }

// Headers go ahead. Returns false if the relay has given up, after which it sends nothing.
bool Trip::learn_sizes() {
  if (!job_.sized_on_host) return true;
  if (job_.given_up()) return false;
  deliver({.header = true});
  courier_.settle(own_);
  std::copy_n(job_.ledger->sent, sent_.size(), sent_.begin());
  std::copy_n(job_.ledger->arrived, arrived_.size(), arrived_.begin());
  return !job_.given_up();
}

std::vector<Pass> Trip::passes() const {
  int most = 0;
  for (const auto* headers : {&sent_, &arrived_}) {
    for (const ParcelHeader& header : *headers) most = std::max(most, header.tokens);
  }
  return passes_over(job_, most);
}

// Both ends of a parcel work out the same list. A reply's header and values go with its last rows.
Shipments Trip::shipments(bool outgoing, Parts parts) const {
  const std::vector<int>& peers = outgoing ? partners_.relays : partners_.sources;
  const Pass& pass = job_.pass;
  const int top_k = job_.at.shape().top_k;
  Shipments list;
  for (int index = 0; index < std::ssize(peers); ++index) {
    const Parcel parcel = outgoing ? job_.outgoing(index) : job_.incoming(index);
    const ParcelHeader& known = (outgoing ? sent_ : arrived_)[index];
    if (pass.begin > 0 && pass.begin >= known.tokens) continue;
    const auto add = [&](void* data, std::int64_t count, int unit, const std::int32_t* real_count) {
      if (count == 0) return;
      list.push_back({peers[index], static_cast<std::byte*>(data), round_up<std::int64_t>(count * unit, 16),
                      real_count, unit});
    };
    const bool ends = pass.end >= known.tokens;
    const bool described = job_.box() == kOutbox || !parts.rows || ends;
    if (parts.values && described) add(parcel.values(0), known.tokens, top_k * 4, &parcel.header()->tokens);
    if (parts.experts) add(parcel.experts(0), known.tokens, top_k * 2, &parcel.header()->tokens);
    if (parts.header && described) add(parcel.header(), 1, sizeof(ParcelHeader), nullptr);
    if (parts.rows)
      add(parcel.row(pass.begin), (ends ? known.rows : pass.end) - pass.begin, job_.row_bytes,
          &parcel.header()->rows);
  }
  return list;
}

// From sources to their relays.
void Trip::deliver(Parts parts) {
  courier_.transfer(shipments(true, parts), shipments(false, parts), own_);
  run(Chore::kAdmit);
}

void Trip::dispatch(const RowShape& shape) {
  const Traced range("tokenyard dispatch: relay");
  if (!learn_sizes()) return;
  const bool plan = job_.errand == Errand::kNewRoute;
  const std::int64_t slots_step = std::int64_t{job_.at.shape().top_k} * 4;
  const auto steps = make_steps(device_, own_, kNoInterrupt);
  for (const Pass& pass : passes()) {
    job_.pass = pass;
    const bool first = pass.begin == 0;
    deliver({.values = first, .experts = first && plan, .header = !job_.sized_on_host, .rows = true});
    if (first) run(Chore::kOpen);
    courier_.run(Move::kLand, job_, own_);
    for (int mirror = 0; first && mirror < std::ssize(arrived_); ++mirror) {
      const Parcel parcel = job_.incoming(mirror);
      steps->send(DispatchCall{.at = job_.mirror_end(mirror, partners_.sources[mirror]),
                               .route = job_.route_in(job_.incoming(mirror)),
                               .plan = plan,
                               .vote = arrived_[mirror].vote,
                               .relayed = true,
                               .tokens = arrived_[mirror].tokens,
                               .shape = shape,
                               .ids = matrix_at(parcel.ids(), slots_step, DType::kInt32),
                               .weights = matrix_at(parcel.values(0), slots_step, DType::kFloat32)});
    }
    run(pass.last ? Chore::kClose : Chore::kPublishRows);
  }
}

void Trip::sum(int mirror, Format format, DType dtype) {
  const int end = std::min(job_.pass.end, arrived_[mirror].tokens);
  if (end <= job_.pass.begin) return;
  make_steps(device_, own_, kNoInterrupt)
      ->receive(CombineCall{.at = job_.mirror_end(mirror, partners_.sources[mirror]),
                            .route = job_.route_in(job_.incoming(mirror)),
                            .tokens = end,
                            .format = format,
                            .relayed = true,
                            .y = matrix_at(nullptr, 0, dtype),
                            .out = matrix_at(job_.incoming(mirror).row(0), job_.row_bytes, dtype),
                            .pass = {.begin = job_.pass.begin, .last = false}});
}

void Trip::combine(Format format, DType dtype) {
  const Traced range("tokenyard combine: relay");
  if (!learn_sizes()) return;
  deliver({.experts = true, .header = !job_.sized_on_host});
  run(Chore::kOpen);
  const Parts reply{.values = job_.errand != Errand::kCombine, .header = true, .rows = true};
  for (const Pass& pass : passes()) {
    job_.pass = pass;
    run(Chore::kAwaitSums);
    if (reply.values || job_.row_per_slot()) courier_.run(Move::kGather, job_, own_);
    for (int mirror = 0; !job_.row_per_slot() && mirror < std::ssize(arrived_); ++mirror)
      sum(mirror, format, dtype);
    run(Chore::kSeal);
    courier_.transfer(shipments(false, reply), shipments(true, reply), own_);
  }
  run(Chore::kClose);
}

}  // namespace tokenyard::relay
