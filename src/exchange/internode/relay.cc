#include "exchange/internode/relay.h"

#include <set>
#include <utility>

#include "core/polling_thread.h"
#include "exchange/protocol/mismatch.h"

namespace tokenyard::internode {
namespace {

std::unique_ptr<RelayExecutor> make_relay_executor(Bootstrap& bootstrap, const ExchangeConfig& config,
                                                   [[maybe_unused]] const Partners& partners,
                                                   [[maybe_unused]] const MessageLayout& message) {
#ifdef TOKENYARD_CUDA
  std::set<int> peers(partners.relays.begin(), partners.relays.end());
  peers.insert(partners.sources.begin(), partners.sources.end());
  if (config.device.is_cuda())
    return gpu::make_relay_executor(bootstrap, config, {peers.begin(), peers.end()}, message.most_bytes());
#endif
  return cpu::make_relay_executor(bootstrap, config);
}

}  // namespace

// A graph's branches need not run side by side. So unless a call is sized on the host, which no captured one
// is, none of its kernels waits for a kernel on this rank's other stream: events order them.
class Relay::RelayedSteps final : public Steps {
 public:
  RelayedSteps(Relay& relay, std::unique_ptr<Steps> host, int staging_slot, const Context& context,
               bool capturing)
      : relay_(relay),
        executor_(*relay.executor_),
        host_(std::move(host)),
        staging_slot_(staging_slot),
        context_(context),
        capturing_(capturing) {}

  // Send opens, since the executor may run the two as one kernel. Weights at the source stay there.
  void open(const Endpoint& /*at*/, const CallInfo& /*info*/) override {}
  void share_weights(const CombineCall& /*call*/, WeightPhase /*part*/) override {}
  void stop(const Endpoint& at, const Fault& fault) override { host_->stop(at, fault); }

  void send(const DispatchCall& call) override {
    const Job& job = take_staging_slot(call, call.plan ? RelayOp::kNewRoute : RelayOp::kAlongRoute,
                                       outbox_offset(call.shape, kPlanes));
    if (!executor_.open_and_send(call)) {
      host_->open(call.at, call.info);
      host_->send(call);
    }
    run(Task::kPrepare, job);
    executor_.run(RowTask::kPack, job, context_);
    post(job, executor_.fork(context_, capturing_));
  }

  void meet(const DispatchCall& call) override {
    if (!staging_slot(kOutbox).job.sized_on_host()) executor_.join(staging_slot(kOutbox).job, context_);
    host_->meet(call);
  }

  // This host's tokens first, while the others' are on their way.
  void receive(const DispatchCall& given) override {
    Job job = staging_slot(kOutbox).job;
    staging_slot(kOutbox).taken = false;
    if (!job.sized_on_host()) return host_->receive(given);
    DispatchCall call = given;
    std::vector<Chunk> chunks = chunks_over(job, call.tokens);
    if (chunks.size() == 1) {
      chunks[0].begin = Chunk::kOwnHost;
    } else {
      call.chunk = own_host(job, false);
      host_->receive(call);
    }
    for (const Chunk& chunk : chunks) {
      job.chunk = call.chunk = chunk;
      run(Task::kAwaitRows, job);
      host_->receive(call);
    }
    executor_.join(job, context_);
  }

  void send(const CombineCall& call) override { send_sums(call, RelayOp::kCombine); }
  void send(const ReturnCall& call) override {
    send_sums(call, call.summed ? RelayOp::kShares : RelayOp::kReturn);
  }

  void meet(const CombineCall& call) override {
    const Job& job = staging_slot(kInbox).job;
    staging_slot(kInbox).taken = false;
    executor_.join(job, context_);
    run(Task::kCheckReplies, job);
    // Only the CPU's own step counts the votes.
    relay_.config_.device.is_cuda() ? run(Task::kMeetOwn, job) : host_->meet(call);
    executor_.run(RowTask::kUnpack, job, context_);
    if (call.source_weights) executor_.run(RowTask::kWeighOwnHost, job, context_);
    executor_.flush(job, context_);
  }

  void receive(const CombineCall& call) override { host_->receive(without_source_weights(call)); }
  void receive(const ReturnCall& call) override { host_->receive(call); }

 private:
  static Chunk own_host(const Job& job, bool last) {
    return {job.table(job.staging.remote_host_of), Chunk::kOwnHost, 0, last};
  }

  StagingSlot& staging_slot(Box box) const { return relay_.staging_slots_[box][staging_slot_]; }
  void run(Task task, const Job& job) const { executor_.run(task, job, context_, relay_.config_.interrupt); }

  template <class Call>
  static Call without_source_weights(Call call) {
    call.source_weights = false;
    return call;
  }

  template <class Call>
  Job& take_staging_slot(const Call& call, RelayOp op, int row_bytes) const {
    const Sizing sizing = executor_.sizing(capturing_);
    Job job{.at = call.at,
            .route = call.route,
            .info = call.info,
            .returns = ReturnLayout(call.at.layout),
            .staging = relay_.staging_,
            .report = &executor_.report(),
            .op = op,
            .sizing = sizing,
            .vote = call.vote,
            .tokens = call.tokens,
            .max_tokens = sizing == Sizing::kFull ? call.route.max_tokens : call.at.shape().max_tokens,
            .row_bytes = row_bytes,
            .staging_slot = staging_slot_};
    job.staging.message.place_slots(job.max_tokens);
    return (staging_slot(job.box()) = {true, job}).job;
  }

  void post(const Job& job, const Context& own) const {
    executor_.post(
        job, own, [relay_call = RelayCall(job, relay_.partners_, executor_, own), box = job.box()]() mutable {
          box == kOutbox ? relay_call.dispatch() : relay_call.combine();
        });
  }

  template <class Call>
  void send_sums(const Call& call, RelayOp op) {
    Job& job = take_staging_slot(call, op, round_up(call.wire_bytes, 16));
    job.combine = call;
    if (job.sizing == Sizing::kBySender && op == RelayOp::kCombine && sends_as_task(call)) {
      run(Task::kOpenOwn, job);
      run(Task::kPrepare, job);
      executor_.run(RowTask::kSendSums, job, context_);
      run(Task::kAnnounceOwn, job);
      return post(job, executor_.fork(context_, capturing_));
    }
    host_->open(call.at, call.info);
    run(Task::kPrepare, job);
    executor_.flush(job, context_);
    if (job.sized_on_host()) return send_in_chunks(without_source_weights(call), job);
    host_->send(without_source_weights(call));
    post(job, executor_.fork(context_, capturing_));
  }

  // The other hosts' sums first, so that they travel while this host's are made.
  template <class Call>
  void send_in_chunks(Call call, Job job) {
    const Context own = executor_.fork(context_, capturing_);
    const std::vector<Chunk> chunks = chunks_over(job, call.tokens);
    const bool single = chunks.size() == 1;
    CombineCall& plain = call;
    for (const Chunk& chunk : chunks) {
      job.chunk = call.chunk = single ? Chunk() : Chunk{chunk.remote_host_of, chunk.begin, chunk.end, false};
      // A ReturnCall sends all its values with the first chunk.
      chunk.begin == 0 ? host_->send(call) : host_->send(plain);
      run(Task::kPublishSums, job);
    }
    call.chunk = own_host(job, true);
    if (!single) host_->send(plain);
    post(staging_slot(kInbox).job, own);
  }

  Relay& relay_;
  RelayExecutor& executor_;
  std::unique_ptr<Steps> host_;
  int staging_slot_;
  const Context& context_;
  bool capturing_;
};

Relay::Relay(Bootstrap& bootstrap, const Endpoint& at, const Topology& topology, const ExchangeConfig& config)
    : at_(at),
      topology_(topology),
      config_(config),
      partners_{topology.relays_of(at.rank), topology.sources_of(at.rank)},
      staging_(at.layout, topology.hosts() - 1, static_cast<int>(partners_.sources.size())),
      staging_slots_{std::vector<StagingSlot>(staging_.staging_slots),
                     std::vector<StagingSlot>(staging_.staging_slots)},
      failure_detector_(bootstrap),
      executor_(make_relay_executor(bootstrap, config, partners_, staging_.message)),
      polling_thread_(start_polling_thread([this] { report_failure(); })) {}

// From now on, only a stale graph can start a transfer.
Relay::~Relay() {
  executor_->finish();
  store_release(executor_->report().link.cancelled, 1U);
}

void Relay::report_failure() {
  const auto post = [this](const Fault& fault) {
    failure_detector_.post_suspects(suspects(fault.blamed), describe(fault.mismatch));
  };
  RelayReport& report = executor_->report();
  if (StopRequest* request = request_; request != nullptr && load_acquire(request->made) != 0) {
    store_release(report.link.cancelled, 1U);
    // With no fault this rank is closing. It posts nothing, so that the others blame it.
    if (request->fault) post(request->fault);
    return;
  }
  if (load_acquire(at_.report->stopped) != 0) return post(at_.report->fault);
  if (load_acquire(report.link.given_up) != 0) return post(report.fault);
  if (load_acquire(report.link.broken) != 0) post({.blamed = report.link.silent});
}

std::vector<int> Relay::at_fault() { return failure_detector_.at_fault(suspects(at_.report->fault.blamed)); }

int Relay::free_staging_slot(Box box, bool capturing) const {
  int staging_slot = capturing ? staging_.staging_slots / 2 : 0;
  while (staging_slots_[box][staging_slot].taken) ++staging_slot;
  return staging_slot;
}

std::unique_ptr<Steps> Relay::around(std::unique_ptr<Steps> host, int staging_slot, const Context& context,
                                     bool capturing) {
  return std::make_unique<RelayedSteps>(*this, std::move(host), staging_slot, context, capturing);
}

std::vector<int> Relay::suspects(const RankSet& blamed) const {
  return topology_.at_fault(blamed, topology_.host_of(at_.rank));
}

}  // namespace tokenyard::internode
