// Over NVSHMEM, kernels can use the link themselves. So all of a call's tasks up to its sends run as one
// kernel, and all from its receives on as another. Their blocks are resident together, and meet between two
// tasks.
#pragma once

#include <cstdint>

#include "exchange/internode/tasks.h"
#include "transport/nvshmem/plugin.h"

namespace tokenyard::nvshmem {

struct Step {
  enum class Kind : std::uint8_t {
    kTask,
    kRowTask,
    kFillOutbox,  // A dispatch's step send, but for its flags.
    kSend,
    kReceive
  };

  Kind kind{};
  internode::Task task{};
  internode::RowTask row_task{};
};

// The kernel's argument.
struct TaskList {
  static constexpr int kMostSteps = 12;

  int count = 0;
  Step steps[kMostSteps];
  Channels link{};
  internode::Job job;
  DispatchCall dispatch;  // For kFillOutbox.
};

static_assert(sizeof(TaskList) <= 4096, "It must fit in a kernel's arguments.");

}  // namespace tokenyard::nvshmem
