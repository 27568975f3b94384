#include "exchange/pipeline/schedule.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <vector>

#include "core/checks.h"

namespace tokenyard {
namespace {

constexpr double kPeerBytesPerSecond = 350e9, kHostBytesPerSecond = 40e9;

// An SM moves about 50 GB/s, and a rank reads or writes more rows than cross the link.
constexpr int kPeerSms = 12, kHostSms = 2;

// Each wave's GEMMs start up and drain on their own. It was measured on DeepSeek-V3's experts in FP8.
constexpr double kWaveSeconds = 60e-6;

// The first wave's rows and the last one's sums cannot be hidden. That is about this many waves' traffic.
constexpr double kExposedWaves = 2.2;

// With top-8, the first three waves already need most of the tokens.
constexpr int kOutboxStages = 3;

// The share of the groups that have run when the sums begin to keep the side stream busy.
constexpr double kEarlyShare = 0.8;

constexpr int kMostChosenWaves = 16;
constexpr double kLeastGain = 1.05;

int peer_sms(const PipelineProblem& problem) { return std::clamp(problem.sms / 8 * 2, 1, kPeerSms); }

double link_seconds(const PipelineProblem& problem) {
  const double ranks = problem.shape.ranks;
  const auto tokens = static_cast<double>(problem.tokens);
  const double from_each = tokens * (1 - std::pow(1 - 1 / ranks, problem.shape.top_k));
  const auto token = static_cast<double>(problem.token_bytes), sum = static_cast<double>(problem.sum_bytes);
  if (problem.link == Link::kPeerMemory) return from_each * (ranks - 1) * (token + sum) / kPeerBytesPerSecond;
  // A rank's own window is across the link too.
  return ((tokens + from_each * ranks) * token + 2 * from_each * (ranks - 1) * sum) / kHostBytesPerSecond;
}

// 1 if no number of waves is expected to be faster.
int fastest_waves(const PipelineProblem& problem, int spare_sms) {
  if (problem.link == Link::kNone) return 1;
  const double link = link_seconds(problem);
  const double experts = problem.expert_seconds * problem.sms / (problem.sms - spare_sms);
  int best = 1;
  double least = (problem.expert_seconds + link) / kLeastGain;
  for (int waves = 2; waves <= std::min(problem.groups, kMostChosenWaves); ++waves) {
    const double exposed = std::min(kExposedWaves / waves, 1.0) * link;
    const double seconds =
        std::max(experts, link - exposed) + exposed + waves * kWaveSeconds / problem.neighbours;
    if (seconds >= least) continue;
    least = seconds;
    best = waves;
  }
  return best;
}

// The waves at both ends are short, since their traffic is not hidden. They grow only as fast as one wave's
// experts can hide the next one's rows, and shrink likewise for the sums, which are larger.
Waves split(int groups, int count) {
  constexpr double kGrowth = 2, kShrinking = 1.4, kMost = 8;
  std::vector<double> ends(count);
  for (int wave = 0; wave < count; ++wave)
    ends[wave] = std::min({std::pow(kGrowth, wave), std::pow(kShrinking, count - 1 - wave), kMost});
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  Waves waves{count};
  for (int wave = 0; wave < count; ++wave) {
    const auto end = static_cast<int>(std::lround(ends[wave] / ends.back() * groups));
    waves.bounds[wave + 1] = std::clamp(end, waves.bounds[wave] + 1, groups - (count - 1 - wave));
  }
  return waves;
}

}  // namespace

std::optional<Schedule> schedule_pipeline(const PipelineProblem& problem) {
  if (problem.shape.relayed) return std::nullopt;
  const bool on_cpu = problem.sms == 0;
  Schedule schedule;
  schedule.copies_boxes = (problem.link == Link::kHostMemory || on_cpu) && problem.shape.in_flight == 1;
  int spare = 0;
  if (!on_cpu) {
    schedule.side_sms = problem.link == Link::kPeerMemory ? peer_sms(problem) : kHostSms;
    if (schedule.copies_boxes) schedule.copy_sms = kHostSms;
    spare = *schedule.side_sms + schedule.copy_sms.value_or(0);
    if (spare >= problem.sms) return std::nullopt;
    schedule.sms = problem.sms;
  }
  const int count = std::min(problem.waves ? *problem.waves : fastest_waves(problem, spare), problem.groups);
  if (count < 2) return std::nullopt;
  schedule.waves = split(problem.groups, count);
  if (!schedule.copies_boxes) return schedule;
  schedule.outbox_stages = std::min(count, kOutboxStages);
  schedule.first_late_wave = schedule.waves.of(static_cast<int>(kEarlyShare * problem.groups));
  return schedule;
}

std::optional<BackwardSchedule> schedule_backward(const PipelineProblem& problem) {
  if (problem.shape.relayed || problem.waves == 1) return std::nullopt;
  if (problem.link == Link::kNone && !problem.waves) return std::nullopt;
  if (problem.sms == 0) return BackwardSchedule{};
  const int side = problem.link == Link::kPeerMemory ? peer_sms(problem) : 2 * kHostSms;
  if (side >= problem.sms) return std::nullopt;
  // Each half of the pass has one transfer, and GEMMs as long as the forward pass's. A third of that is
  // down's.
  const double transfer = link_seconds(problem) / 2, gemms = problem.expert_seconds;
  const double slowed = gemms * problem.sms / (problem.sms - side);
  const double beside_down = std::max(slowed / 3, transfer) + gemms * 2 / 3;
  const double beside_both = std::max(slowed, transfer);
  if (!problem.waves && (std::min(beside_down, beside_both) + kWaveSeconds) * kLeastGain > gemms + transfer)
    return std::nullopt;
  return BackwardSchedule{side, problem.sms - side, beside_both < beside_down};
}

std::optional<int> chosen_waves() {
  const char* given = std::getenv("TOKENYARD_WAVES");
  if (given == nullptr || *given == '\0') return std::nullopt;
  const std::string_view digits(given);
  int waves = 0;
  const char* end = std::from_chars(digits.begin(), digits.end(), waves).ptr;
  if (end == digits.end() && waves >= 1 && waves <= kMaxWaves) return waves;
  throw ValueError(
      text("TOKENYARD_WAVES is '", digits, "', but must be a number from 1 to ", kMaxWaves, "."));
}

}  // namespace tokenyard
