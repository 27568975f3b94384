// Whether a layer is pipelined, in which waves, and on how many SMs. It is a pure function of the sizes.
#pragma once

#include <cstdint>
#include <optional>

#include "exchange/pipeline/waves.h"

namespace tokenyard {

enum class Link : std::uint8_t {
  kNone,        // The ranks share one device's memory, or the CPU's.
  kPeerMemory,  // It is taken to be NVLink.
  kHostMemory,
};

struct PipelineProblem {
  Shape shape;
  int groups = 0;
  std::int64_t tokens = 0;  // This rank's. Its peers are taken to have as many.
  std::int64_t token_bytes = 0, sum_bytes = 0;
  double expert_seconds = 0;  // On all of `sms`.
  Link link = Link::kNone;
  int sms = 0;               // 0 on the CPU.
  int neighbours = 1;        // Ranks that share those SMs and the link, this one included.
  std::optional<int> waves;  // If the user has chosen.
};

struct Schedule {
  Waves waves;
  std::optional<int> sms, side_sms, copy_sms;  // In all, and for the side stream and the copying stream.

  // These three are for box_copies.h. The outbox has a stage for each of the first waves, and one for the
  // rest.
  bool copies_boxes = false;
  int outbox_stages = 0;
  int first_late_wave = 0;  // Before it the side stream has the time to copy the inbox too.

  // Whether the copying stream may run beside this wave's experts.
  bool copies_beside(int wave) const {
    return copies_boxes && (wave < outbox_stages - 1 || wave >= first_late_wave);
  }

  std::optional<int> expert_sms(int wave) const {
    if (!sms) return std::nullopt;
    return *sms - side_sms.value_or(0) - (copies_beside(wave) ? copy_sms.value_or(0) : 0);
  }
};

// Nothing if the layer's steps should run in a row.
std::optional<Schedule> schedule_pipeline(const PipelineProblem& problem);

// A backward pass has two transfers that can run on the side stream. Each starts beside one of down's GEMMs.
struct BackwardSchedule {
  std::optional<int> side_sms, expert_sms;
  bool beside_gate_up = false;  // Each goes on beside the GEMM of gate_up that follows.
};

// Nothing if they should run on the GEMMs' stream. `problem` is that of the forward pass.
std::optional<BackwardSchedule> schedule_backward(const PipelineProblem& problem);

// TOKENYARD_WAVES, if it is set.
std::optional<int> chosen_waves();

}  // namespace tokenyard
