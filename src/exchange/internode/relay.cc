#include "exchange/internode/relay.h"

#include <set>
#include <utility>

#include "core/polling_thread.h"
#include "exchange/protocol/mismatch.h"

namespace tokenyard::relay {
namespace {

std::unique_ptr<Courier> make_courier(Bootstrap& bootstrap, const ExchangeConfig& config,
                                      [[maybe_unused]] const Partners& partners,
                                      [[maybe_unused]] const ParcelLayout& parcel) {
#ifdef TOKENYARD_CUDA
  std::set<int> peers(partners.relays.begin(), partners.relays.end());
  peers.insert(partners.sources.begin(), partners.sources.end());
  if (config.device.is_cuda())
    return gpu::make_courier(bootstrap, config, {peers.begin(), peers.end()},
                             parcel.bytes[kInbox] - parcel.values);
#endif
  return cpu::make_courier(bootstrap, config);
}

}  // namespace

// A graph's branches need not run side by side. So unless a call is sized on the host, which no captured one
// is, none of its kernels waits for one on this rank's other timeline: events order them.
class Relay::RelayedSteps final : public Steps {
 public:
  RelayedSteps(Relay& relay, std::unique_ptr<Steps> host, int berth, const Context& context, bool capturing)
      : relay_(relay),
        courier_(*relay.courier_),
        host_(std::move(host)),
        berth_(berth),
        context_(context),
        capturing_(capturing) {}

  void open(const Endpoint& at, const Intent& intent) override { host_->open(at, intent); }
  void stop(const Endpoint& at, const Fault& fault) override { host_->stop(at, fault); }

  void send(const DispatchCall& call) override {
    host_->send(call);
    const Job& job = take_berth(call, call.plan ? Errand::kNewRoute : Errand::kAlongRoute,
                                outbox_offset(call.shape, kPlanes));
    courier_.run(Move::kPack, job, context_);
    post(job, courier_.fork(context_, capturing_),
         [shape = call.shape](Trip& trip) { trip.dispatch(shape); });
  }

  void meet(const DispatchCall& call) override {
    if (!berth(kOutbox).job.sized_on_host) courier_.join(berth(kOutbox).job, context_);
    host_->meet(call);
  }

  // This host's tokens first, while the others' are on their way.
  void receive(const DispatchCall& whole) override {
    Job job = berth(kOutbox).job;
    berth(kOutbox).taken = false;
    if (!job.sized_on_host) return host_->receive(whole);
    DispatchCall call = whole;
    std::vector<Pass> passes = passes_over(job, call.tokens);
    if (passes.size() == 1) {
      passes[0].begin = Pass::kOwnHost;
    } else {
      call.pass = own_host(job, false);
      host_->receive(call);
    }
    for (const Pass& pass : passes) {
      job.pass = call.pass = pass;
      run(Chore::kAwaitRows, job);
      host_->receive(call);
    }
    courier_.join(job, context_);
  }

  void weigh(const CombineCall& call, Weighing part) override { host_->weigh(call, part); }
  void send(const CombineCall& call) override { send_sums(call, Errand::kCombine); }
  void send(const ReturnCall& call) override {
    send_sums(call, call.summed ? Errand::kShares : Errand::kReturn);
  }

  void meet(const CombineCall& call) override {
    const Job& job = berth(kInbox).job;
    berth(kInbox).taken = false;
    courier_.join(job, context_);
    run(Chore::kCheckReplies, job);
    courier_.run(Move::kUnpack, job, context_);
    host_->meet(call);
  }

  void receive(const CombineCall& call) override { host_->receive(call); }
  void receive(const ReturnCall& call) override { host_->receive(call); }

 private:
  static Pass own_host(const Job& job, bool last) {
    return {job.table(job.depot.remote_of), Pass::kOwnHost, 0, last};
  }

  Berth& berth(Box box) const { return relay_.berths_[box][berth_]; }
  void run(Chore chore, const Job& job) const {
    courier_.run(chore, job, context_, relay_.config_.interrupt);
  }

  template <class Call>
  const Job& take_berth(const Call& call, Errand errand, int row_bytes) const {
    const Job job{.at = call.at,
                  .route = call.route,
                  .returns = ReturnLayout(call.at.layout),
                  .depot = relay_.depot_,
                  .ledger = &courier_.ledger(),
                  .errand = errand,
                  .vote = call.vote,
                  .sized_on_host = courier_.sizes_on_host(capturing_),
                  .tokens = call.tokens,
                  .row_bytes = row_bytes,
                  .berth = berth_};
    run(Chore::kAddress, job);
    return (berth(job.box()) = {true, job}).job;
  }

  template <class Body>
  void post(const Job& job, const Context& own, Body body) const {
    courier_.post(job, own,
                  [trip = Trip(job, relay_.partners_, courier_, relay_.config_.device, own), body]() mutable {
                    body(trip);
                  });
  }

  // The other hosts' sums first, so that they travel while this host's are made.
  template <class Call>
  void send_sums(Call call, Errand errand) {
    Job job = take_berth(call, errand, round_up(call.wire_bytes, 16));
    const auto trip = [format = call.format, dtype = call.y.dtype](Trip& made) {
      made.combine(format, dtype);
    };
    if (!job.sized_on_host) {
      host_->send(call);
      return post(job, courier_.fork(context_, capturing_), trip);
    }
    const Context own = courier_.fork(context_, capturing_);
    const std::vector<Pass> passes = passes_over(job, call.tokens);
    const bool single = passes.size() == 1;
    CombineCall& plain = call;
    for (const Pass& pass : passes) {
      job.pass = call.pass = single ? Pass() : Pass{pass.remote_of, pass.begin, pass.end, false};
      // A backward pass sends all its values with the first.
      pass.begin == 0 ? host_->send(call) : host_->send(plain);
      run(Chore::kPublishSums, job);
    }
    call.pass = own_host(job, true);
    if (!single) host_->send(plain);
    post(berth(kInbox).job, own, trip);
  }

  Relay& relay_;
  Courier& courier_;
  std::unique_ptr<Steps> host_;
  int berth_;
  const Context& context_;
  bool capturing_;
};

Relay::Relay(Bootstrap& bootstrap, const Endpoint& at, const Topology& topology, const ExchangeConfig& config)
    : at_(at),
      topology_(topology),
      config_(config),
      partners_{topology.relays_of(at.rank), topology.sources_of(at.rank)},
      depot_(at.layout, topology.hosts() - 1, static_cast<int>(partners_.sources.size())),
      berths_{std::vector<Berth>(depot_.berths), std::vector<Berth>(depot_.berths)},
      roll_call_(bootstrap),
      courier_(make_courier(bootstrap, config, partners_, depot_.parcel)),
      ticker_(start_ticker([this] { answer_roll_call(); })) {}

// From now on, only a stale graph can start a transfer.
Relay::~Relay() {
  courier_->finish();
  store_release(courier_->ledger().link.cancelled, 1U);
}

void Relay::answer_roll_call() {
  const auto answer = [this](const Fault& fault) {
    roll_call_.answer(suspects(fault.blamed), describe(fault.dispute));
  };
  Ledger& ledger = courier_->ledger();
  if (StopRequest* request = request_; request != nullptr && load_acquire(request->made) != 0) {
    store_release(ledger.link.cancelled, 1U);
    // With no fault this rank is closing, and its silence gets it named.
    if (request->fault) answer(request->fault);
    return;
  }
  if (load_acquire(at_.report->stopped) != 0) return answer(at_.report->fault);
  if (load_acquire(ledger.link.given_up) != 0) return answer(ledger.fault);
  if (load_acquire(ledger.link.broken) != 0) answer({.blamed = ledger.link.silent});
}

std::vector<int> Relay::at_fault() { return roll_call_.at_fault(suspects(at_.report->fault.blamed)); }

int Relay::free_berth(Box box, bool capturing) const {
  int berth = capturing ? depot_.berths / 2 : 0;
  while (berths_[box][berth].taken) ++berth;
  return berth;
}

std::unique_ptr<Steps> Relay::around(std::unique_ptr<Steps> host, int berth, const Context& context,
                                     bool capturing) {
  return std::make_unique<RelayedSteps>(*this, std::move(host), berth, context, capturing);
}

std::vector<int> Relay::suspects(const RankSet& blamed) const {
  return topology_.at_fault(blamed, topology_.host_of(at_.rank));
}

}  // namespace tokenyard::relay
